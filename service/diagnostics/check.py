"""Are the kernels right on this machine? Each case runs beside the reference in float64."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from latentserve.kernels.backend import Backend
from latentserve.kernels.cases.case import Inputs
from latentserve.kernels.cases.catalogue import CASES, cases_of
from latentserve.kernels.cases.compare import compare, relative_tolerance
from latentserve.kernels.operands import Shape
from latentserve.service.diagnostics.inventory import Setting, setting

LENGTHS = ((1, 1100), (40, 75), (17, 17))  # a decode step over several splits, a later chunk, and a whole prompt
INTERPRETED_LENGTHS = ((1, 70), (5, 19))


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
            _, difference = compare(backend, case.call)
        except Exception as error:  # a kernel that raises is a finding, and the others are still worth checking
            yield CheckResult(kernel, name, backend.name, None, None, False, f"{type(error).__name__}: {error}")
            continue
        tolerance = relative_tolerance(backend, case) * difference.magnitude
        problem = None
        if difference.wrong_integers:
            problem = f"{difference.wrong_integers} indices or counters differ from the reference's."
        if difference.error is None:
            problem = "A result is NaN or infinite."
        passed = not problem and (difference.error or 0) <= tolerance
        yield CheckResult(kernel, name, backend.name, difference.error, tolerance, passed, problem)
