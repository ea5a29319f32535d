"""Are the kernels right on this machine? Each case runs beside the reference in float64."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from latentserve.kernels.backend import Backend
from latentserve.kernels.operands import Shape
from latentserve.service.diagnostics.catalogue import CASES, cases_of
from latentserve.service.diagnostics.inputs import Inputs
from latentserve.service.diagnostics.inventory import Setting, setting
from latentserve.service.diagnostics.twin import compare

LENGTHS = ((1, 1100), (40, 75), (17, 17))  # a decode step over several splits, a later chunk, and a whole prompt
INTERPRETED_LENGTHS = ((1, 70), (5, 19))

# Times the largest expected value. For 16-bit types that is one unit in its last place at least, and two at most.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2**-7, torch.float16: 2**-10}
INT8_TOLERANCE = 2**-6  # two of its 127 steps: quantised weights meet inputs that are rounded to int8


@dataclass(frozen=True)
class CheckResult:
    kernel: str
    case: str
    backend: str
    max_abs_error: float | None
    tolerance: float | None
    passed: bool
    problem: str | None = None  # a fault that the error does not show


@dataclass(frozen=True)
class CheckReport(Setting):
    passed: bool
    results: list[CheckResult]

    @classmethod
    def of(cls, backend: Backend, shape: Shape, results: list[CheckResult]) -> "CheckReport":
        return cls(**setting(backend, shape), passed=all(result.passed for result in results), results=results)


def check(backend: Backend, shape: Shape, kernels: Sequence[str], seed: int = 0) -> Iterator[CheckResult]:
    lengths = INTERPRETED_LENGTHS if backend.interpreted else LENGTHS
    for kernel, name in cases_of(kernels):
        try:
            case = CASES[kernel, name](Inputs(backend, shape, lengths, seed))
            _, difference = compare(case.call)
        except Exception as error:  # a kernel that raises is a finding, and the others are still worth checking
            yield CheckResult(kernel, name, backend.name, None, None, False, f"{type(error).__name__}: {error}")
            continue
        relative = {"exact": 0, "float32": TOLERANCES[torch.float32], "dtype": TOLERANCES[backend.dtype]}
        relative["weights"] = INT8_TOLERANCE if backend.quantization else relative["dtype"]
        tolerance, problem = relative[case.precision] * difference.magnitude, None
        if difference.wrong_integers:
            problem = f"{difference.wrong_integers} indices or counters differ from the reference's."
        if difference.error is None:
            problem = "A result is NaN or infinite."
        passed = not problem and (difference.error or 0) <= tolerance
        yield CheckResult(kernel, name, backend.name, difference.error, tolerance, passed, problem)
