"""The default model's trained weights through the compiled kernels, beside the `cpu` backend: `make ptx-model`.

The prompt's step is launched from Python, and the second token's is a graph that is captured and replayed. Both
backends round to bf16 in their own ways. So the yardstick is how far that rounding takes the `cpu` backend from fp32.
"""

import sys
import time

import typer

from tests.emulator.driver import install

TOP_LOGPROBS = 20
ALLOWED_ERRORS = 2  # the most by which the two backends may differ, in multiples of the yardstick


def generate(prompt, backend, dtype):
    """Return the two tokens, and the logprobs of the prompt's tokens and of the likeliest at each generated place."""
    from latentserve.service.engine.engine import Engine
    from latentserve.service.engine.request import Request

    engine = Engine.load(attention_backend=backend, dtype=dtype, kv_cache_tokens=64, speculative_tokens=0)
    request = Request(engine.tokenizer.encode(prompt), 2, top_logprobs=TOP_LOGPROBS, prompt_logprobs=0, ignore_eos=True)
    start = time.perf_counter()
    (completion,) = engine.generate([request])
    chosen = ", ".join(f"{token.logprob:.4f}" for token in completion.tokens)
    print(f"{backend}, {dtype}: {completion.text!r} with logprobs {chosen}, in {time.perf_counter() - start:.0f} s")
    logprobs = {("prompt", place): value for place, value in enumerate(completion.prompt_logprobs[1:])}
    for place, token in enumerate(completion.tokens):
        logprobs |= {(place, token_id): value for token_id, value in token.top}
    return [token.id for token in completion.tokens], logprobs


def largest_difference(first, second):
    return max(abs(first[key] - second[key]) for key in first.keys() & second.keys())


def main(arch: int = 90, prompt: str = "The capital of France is"):
    install(arch)
    _, exact = generate(prompt, "cpu", "float32")
    cpu_tokens, cpu = generate(prompt, "cpu", "bfloat16")
    emulated_tokens, emulated = generate(prompt, "triton", "bfloat16")
    yardstick = largest_difference(cpu, exact)
    difference = largest_difference(emulated, cpu)
    print(f"The triton backend ran in a PTX emulator for sm_{arch}, and not on a GPU. Largest logprob differences:")
    print(f"  triton from cpu      {difference:.4f}")
    print(f"  triton from float32  {largest_difference(emulated, exact):.4f}")
    print(f"  cpu from float32     {yardstick:.4f}")
    if emulated_tokens != cpu_tokens or difference > ALLOWED_ERRORS * yardstick:
        sys.exit("The backends disagree by more than bf16's error.")


if __name__ == "__main__":
    typer.run(main)
