"""How fast the kernels run: beside this machine's ceilings, beside torch, and with work skipped or not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch

from latentserve.kernels.backend import Backend
from latentserve.kernels.cases.case import Inputs, Lengths
from latentserve.kernels.cases.catalogue import CASES, cases_of
from latentserve.kernels.cases.compare import reference_call
from latentserve.kernels.operands import Shape
from latentserve.service.diagnostics.ceilings import Ceilings
from latentserve.service.diagnostics.check import INTERPRETED_LENGTHS
from latentserve.service.diagnostics.inventory import Setting, setting
from latentserve.service.diagnostics.timing import seconds, torch_threads

LENGTHS = ((128, 1024),)
COMPARED_TOKENS = 4096
SAVINGS = {
    "8 documents of 512 tokens, against causal over the same 4,096": ("2-vec documents", "causal"),
    "causal over 4,096 tokens, against the same with the clamp off": ("causal", "causal, clamp off"),
}


@dataclass(frozen=True)
class Timing:
    kernel: str
    case: str
    backend: str
    seconds: float
    gb_per_s: float
    gflop_per_s: float
    ceiling: Literal["memory", "arithmetic"]  # whichever of the two bounds this case
    ceiling_rate: float  # in GB/s for data of this case's size, or in GFLOP/s
    ceiling_share: float  # the least time in which this machine moves those bytes or does those products, over ours
    torch_form: str
    torch_ratio: float  # torch's time over ours, on the same threads


@dataclass(frozen=True)
class BenchmarkReport(Setting):
    q_lens: list[int]
    kv_lens: list[int]
    ceilings: Ceilings
    results: list[Timing]

    @classmethod
    def of(cls, inputs: Inputs, ceilings: Ceilings, results: list[Timing]) -> "BenchmarkReport":
        q_lens, kv_lens = map(list, zip(*inputs.lengths, strict=True))
        where = setting(inputs.backend, inputs.shape)
        return cls(**where, q_lens=q_lens, kv_lens=kv_lens, ceilings=ceilings, results=results)


@dataclass(frozen=True)
class Saving:
    name: str
    seconds: float
    baseline_seconds: float
    ratio: float


def default_lengths(interpreted: bool) -> Lengths:
    """Return the batch that is timed when none is given. Triton's interpreter is too slow for the usual one."""
    return INTERPRETED_LENGTHS if interpreted else LENGTHS


def measure(ceilings: Ceilings, inputs: Inputs, kernel: str, name: str) -> Timing:
    backend, case = inputs.backend, CASES[kernel, name](inputs)
    ours, least = seconds(backend, case.call), ceilings.least_seconds(case.bytes, case.flops)
    form, set_up = case.torch_form or ("the reference", partial(reference_call, backend, case.call, torch.float32))
    with torch_threads(backend.threads):
        theirs = seconds(backend, set_up())
    by_memory = ceilings.seconds_to_move(case.bytes) >= least
    return Timing(
        kernel=kernel,
        case=name,
        backend=backend.name,
        seconds=ours,
        gb_per_s=case.bytes / ours / 1e9,
        gflop_per_s=case.flops / ours / 1e9,
        ceiling="memory" if by_memory else "arithmetic",
        ceiling_rate=(case.bytes if by_memory else case.flops) / least / 1e9,
        ceiling_share=least / ours,
        torch_form=form,
        torch_ratio=theirs / ours,
    )


def benchmark(inputs: Inputs, ceilings: Ceilings, kernels: Sequence[str]) -> Iterator[Timing]:
    for kernel, name in cases_of(kernels):
        yield measure(ceilings, replace(inputs), kernel, name)


def savings(backend: Backend, shape: Shape, seed: int) -> Iterator[Saving]:
    """What tile skipping and the clamp are worth in absorbed attention."""
    inputs = Inputs(backend, shape, [(COMPARED_TOKENS, COMPARED_TOKENS)], seed)
    for name, cases in SAVINGS.items():
        ours, baseline = (seconds(backend, CASES["attend", case](inputs).call) for case in cases)
        yield Saving(name, ours, baseline, baseline / ours)
