"""The sweep of `make gpu-check ARGS=--sweep`: each of the policy's candidate tiles, timed on the work that it is for.

It only reports. To adopt a result, move those tiles to the front of their row in `policy.CANDIDATES`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

from triton.runtime.errors import OutOfResources

from latentserve.kernels.cases.case import Case
from latentserve.kernels.triton.backend import TritonBackend
from latentserve.kernels.triton.runtime.policy import CANDIDATES, TileConfig
from latentserve.service.bench.gpu_figures import (
    REAL,
    TOY,
    Sizes,
    attention_case,
    expanded_case,
    experts_case,
    gemm_case,
    replay_seconds,
)

# The work on which each row of `CANDIDATES` is timed.
WORK: dict[str, Callable[[Sizes], Case]] = {
    "GEMM, decode": partial(gemm_case, quantization=None, phase="decode"),
    "GEMM, batch": partial(gemm_case, quantization=None, phase="batch"),
    "GEMM, prompt": partial(gemm_case, quantization=None, phase="prefill"),
    "experts, prompt": partial(experts_case, phase="prefill"),
    "quantised GEMM, decode": partial(gemm_case, quantization="int4", phase="decode"),
    "quantised GEMM, batch": partial(gemm_case, quantization="int4", phase="batch"),
    "quantised GEMM, prompt": partial(gemm_case, quantization="int4", phase="prefill"),
    "attention, few wide heads": lambda sizes: attention_case(sizes.shapes["deepseek-v2-lite"], sizes.decode),
    "attention, wide heads": lambda sizes: attention_case(sizes.shapes["deepseek-v3"], sizes.decode),
    "attention, decode": lambda sizes: attention_case(sizes.shapes["llama-3-8b"], sizes.decode),
    "attention, prompt": lambda sizes: attention_case(sizes.shapes["llama-3-8b"], [(sizes.prompt, sizes.prompt)]),
    "attention, expanded": partial(expanded_case, mask="causal"),
}


def describe(config: TileConfig) -> str:
    sides = f"{config.block_m} x {config.block_n} x {config.block_k}"
    return f"{sides}, {config.num_warps} warps, {config.num_stages} stages"


def sweep(work: str, toy: bool) -> dict[str, Any]:
    """Time one row's candidates. Returns the best, its speedup over the policy's own choice, and every time.

    Tiles that are too large for the card have no time.
    """
    case = WORK[work](TOY if toy else REAL)
    backend = cast(TritonBackend, case.call.backend)
    card = backend.launch.card
    chosen = 1e6 * replay_seconds(backend, case.call)
    microseconds = {}
    for config in CANDIDATES[work]:
        backend.launch.card = replace(card, trial=(work, config))
        try:
            microseconds[describe(config)] = 1e6 * replay_seconds(backend, case.call)
        except OutOfResources:
            continue
        finally:
            backend.launch.card = card
    best = min(microseconds, key=microseconds.__getitem__)
    return {"best": best, "times the policy's choice": chosen / microseconds[best], "microseconds": microseconds}
