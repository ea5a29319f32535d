"""The kernel benchmark. It compares each kernel with the roofline and with torch, and measures tile skipping."""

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
from latentserve.service.diagnostics.check import INTERPRETED_LENGTHS
from latentserve.service.diagnostics.inventory import RunInfo, run_info
from latentserve.service.diagnostics.timing import Ceilings, seconds, torch_threads

LENGTHS = ((128, 1024),)  # the queries and keys of each sequence, when none are given
COMPARED_TOKENS = 4096
# Pairs of attention cases: one that skips work, and its baseline.
SAVINGS = {
    "8 documents of 512 tokens, against causal over the same 4,096": ("2-vec documents", "causal"),
    "causal over 4,096 tokens, against the same with the clamp off": ("causal", "causal, clamp off"),
}


@dataclass(frozen=True)
class Timing:
    """The speed of one kernel in one of its cases."""

    kernel: str
    case: str
    backend: str
    seconds: float
    gb_per_s: float
    gflop_per_s: float
    ceiling: Literal["memory", "arithmetic"]  # whichever of the two bounds this case
    ceiling_rate: float  # in GB/s for data of this case's size, or in GFLOP/s
    ceiling_share: float  # the roofline's bound on this case's time, divided by the measured time
    torch_form: str  # what torch ran for the same result
    torch_ratio: float  # torch's time over ours, on the same threads


@dataclass(frozen=True)
class BenchmarkReport(RunInfo):
    q_lens: list[int]
    kv_lens: list[int]
    ceilings: Ceilings
    results: list[Timing]

    @classmethod
    def of(cls, inputs: Inputs, ceilings: Ceilings, results: list[Timing]) -> "BenchmarkReport":
        q_lens, kv_lens = map(list, zip(*inputs.lengths, strict=True))
        info = run_info(inputs.backend, inputs.shape)
        return cls(**info, q_lens=q_lens, kv_lens=kv_lens, ceilings=ceilings, results=results)


@dataclass(frozen=True)
class Saving:
    name: str
    seconds: float
    baseline_seconds: float
    ratio: float


def default_lengths(interpreted: bool) -> Lengths:
    """Return the batch that is timed when none is given. Triton's interpreter is too slow for the usual one."""
    return INTERPRETED_LENGTHS if interpreted else LENGTHS


def time_case(ceilings: Ceilings, inputs: Inputs, kernel: str, case_name: str) -> Timing:
    backend = inputs.backend
    case = CASES[kernel, case_name](inputs)
    our_seconds = seconds(backend, case.call)
    reference_form = ("the reference", partial(reference_call, backend, case.call, torch.float32))
    torch_form, make_torch_call = case.torch_form or reference_form
    with torch_threads(backend.threads):
        torch_seconds = seconds(backend, make_torch_call())
    least_seconds = ceilings.least_seconds(case.bytes, case.flops)
    memory_bound = ceilings.seconds_to_move(case.bytes) >= least_seconds
    return Timing(
        kernel=kernel,
        case=case_name,
        backend=backend.name,
        seconds=our_seconds,
        gb_per_s=case.bytes / our_seconds / 1e9,
        gflop_per_s=case.flops / our_seconds / 1e9,
        ceiling="memory" if memory_bound else "arithmetic",
        ceiling_rate=(case.bytes if memory_bound else case.flops) / least_seconds / 1e9,
        ceiling_share=least_seconds / our_seconds,
        torch_form=torch_form,
        torch_ratio=torch_seconds / our_seconds,
    )


def benchmark(inputs: Inputs, ceilings: Ceilings, kernels: Sequence[str]) -> Iterator[Timing]:
    """Time each case of the kernels, yielding after each so that the engine can take a step."""
    for kernel, case_name in cases_of(kernels):
        yield time_case(ceilings, replace(inputs), kernel, case_name)  # a copy starts its random numbers afresh


def savings(backend: Backend, shape: Shape, seed: int) -> Iterator[Saving]:
    """Measure what tile skipping and the causal clamp are worth in absorbed attention."""
    inputs = Inputs(backend, shape, [(COMPARED_TOKENS, COMPARED_TOKENS)], seed)
    for name, (case_name, baseline_name) in SAVINGS.items():
        case_seconds = seconds(backend, CASES["attend", case_name](inputs).call)
        baseline_seconds = seconds(backend, CASES["attend", baseline_name](inputs).call)
        yield Saving(name, case_seconds, baseline_seconds, baseline_seconds / case_seconds)
