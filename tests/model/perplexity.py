"""A model beside transformers in float32, on a text's first 1,024 tokens. It downloads the model, so it is no test.

python -m tests.model.perplexity TEXT_FILE MODEL [dtype=float32] [quantization=int4] [kv_cache_dtype=int8]
"""

import sys
from pathlib import Path

from latentserve.kernels.backend import get_backend
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.sources.fetch import fetch
from latentserve.model.sources.prepare import prepare
from tests.model.checkpoints import oracle_logprobs
from tests.model.steps import load_decoder, run_steps


def main(text_file, model, dtype="auto", quantization=None, kv_cache_dtype="auto"):
    folder, backend = prepare(model), get_backend("cpu", dtype, quantization=quantization)
    tokens = Tokenizer.load(folder).encode(Path(text_file).read_text(encoding="utf-8"))[:1024]
    ours = run_steps(load_decoder(folder, backend, kv_cache_dtype=kv_cache_dtype), [tokens])[0]
    source, following = oracle_logprobs(fetch(model), tokens), (range(len(tokens) - 1), tokens[1:])
    print(f"Perplexity: source {(-source[following].mean()).exp():.3f}, ours {(-ours[following].mean()).exp():.3f}")
    print(f"Mean absolute logprob difference: {(ours - source)[following].abs().mean():.4f}")
    print(f"Mean KL divergence: {(source.exp() * (source - ours)).sum(-1).mean():.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:3], **dict(setting.split("=") for setting in sys.argv[3:]))
