"""A model beside transformers in float32, on a text's first 1,024 tokens. It downloads the model, so it is no test.

python -m tests.model.perplexity TEXT_FILE DTYPE [int8 | none] [MODEL]
"""

import sys
from pathlib import Path

from latentserve.kernels.backend import get_backend
from latentserve.model.decoder import Decoder
from latentserve.model.fetch import fetch
from latentserve.model.sources import DEFAULT_MODEL, prepare
from latentserve.model.tokenizer import Tokenizer
from tests.model.checkpoints import oracle_logprobs
from tests.model.steps import run_steps


def main(text_file, dtype="auto", quantization="none", model=DEFAULT_MODEL):
    folder, quantization = prepare(model), None if quantization == "none" else quantization
    tokens = Tokenizer.load(folder).encode(Path(text_file).read_text(encoding="utf-8"))[:1024]
    following = range(len(tokens) - 1), tokens[1:]
    ours = run_steps(Decoder.load(folder, get_backend("cpu", dtype, quantization=quantization)), [tokens])[0][following]
    source = oracle_logprobs(fetch(model), tokens)[following]
    print(f"Perplexity: source {(-source.mean()).exp():.3f}, ours {(-ours.mean()).exp():.3f}")
    print(f"Mean absolute logprob difference: {(ours - source).abs().mean():.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
