"""A model beside transformers in float32, on a text's first 1,024 tokens. It downloads the model, so it is no test.

python -m tests.model.perplexity TEXT_FILE MODEL [SETTING,SETTING]...

Each further argument is a run, with such settings as dtype=float32, quantization=int4 and kv_cache_dtype=int8.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from latentserve.kernels.backend import get_backend
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.loader.fetch import fetch
from latentserve.model.loader.prepare import prepare, source_of
from latentserve.service.engine.machine import usable_cores
from tests.model.checkpoints import oracle_logprobs
from tests.model.steps import load_decoder, run_steps


def main(text_file, model, *runs):
    folder = prepare(model)
    tokens = Tokenizer.load(folder).encode(Path(text_file).read_text(encoding="utf-8"))[:1024]
    source = oracle(model, tokens)
    following = (range(len(tokens) - 1), tokens[1:])
    print(f"transformers: perplexity {(-source[following].mean()).exp():.3f}")
    for run in runs or ["dtype=auto"]:
        ours = logprobs(folder, tokens, **dict(setting.split("=") for setting in run.split(",")))
        print(
            f"{run}: perplexity {(-ours[following].mean()).exp():.3f},",
            f"mean absolute logprob difference {(ours - source)[following].abs().mean():.4f},",
            f"mean KL divergence {(source.exp() * (source - ours)).sum(-1).mean():.4f}",
        )


@torch.no_grad()
def oracle(model, tokens):
    """transformers widens a GGUF file's weights itself."""
    if not model.endswith(".gguf"):
        return oracle_logprobs(fetch(source_of(model)), tokens)
    loaded = AutoModelForCausalLM.from_pretrained(Path(model).parent, gguf_file=Path(model).name, dtype=torch.float32)
    return loaded(torch.tensor([tokens])).logits[0].log_softmax(dim=-1)


def logprobs(folder, tokens, dtype="auto", quantization=None, kv_cache_dtype="auto"):
    backend = get_backend("cpu", dtype, quantization=quantization, threads=usable_cores())
    return run_steps(load_decoder(folder, backend, kv_cache_dtype=kv_cache_dtype), [tokens])[0]


if __name__ == "__main__":
    main(*sys.argv[1:])
