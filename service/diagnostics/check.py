"""Checking the kernels on this machine. Each of their cases runs beside the reference in float64."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from latentserve.kernels.backend import Backend
from latentserve.kernels.cases.case import Inputs
from latentserve.kernels.cases.catalogue import CASES, cases_of
from latentserve.kernels.cases.compare import compare, relative_tolerance
from latentserve.kernels.operands import Shape
from latentserve.service.diagnostics.inventory import RunInfo, run_info

# The queries and keys of each sequence: a decode step over several splits, a later prefill chunk, and a whole prompt.
LENGTHS = ((1, 1100), (40, 75), (17, 17))
INTERPRETED_LENGTHS = ((1, 70), (5, 19))


@dataclass(frozen=True)
class CheckResult:
    kernel: str
    case: str
    backend: str
    max_abs_error: float | None
    tolerance: float | None
    passed: bool
    problem: str | None = None  # a failure that `max_abs_error` does not show, such as an exception or a NaN


@dataclass(frozen=True)
class CheckReport(RunInfo):
    passed: bool
    results: list[CheckResult]

    @classmethod
    def of(cls, backend: Backend, shape: Shape, results: list[CheckResult]) -> "CheckReport":
        return cls(**run_info(backend, shape), passed=all(result.passed for result in results), results=results)


def check(backend: Backend, shape: Shape, kernels: Sequence[str], seed: int = 0) -> Iterator[CheckResult]:
    """Check each case of the kernels, yielding after each so that the engine can take a step."""
    lengths = INTERPRETED_LENGTHS if backend.interpreted else LENGTHS
    for kernel, case_name in cases_of(kernels):
        yield _check_case(Inputs(backend, shape, lengths, seed), kernel, case_name)


def _check_case(inputs: Inputs, kernel: str, case_name: str) -> CheckResult:
    backend = inputs.backend
    try:
        case = CASES[kernel, case_name](inputs)
        _, difference = compare(backend, case.call)
    except Exception as error:  # a kernel that raises is a finding, and the others are still worth checking
        return CheckResult(kernel, case_name, backend.name, None, None, False, f"{type(error).__name__}: {error}")
    tolerance = relative_tolerance(backend, case) * difference.magnitude
    if difference.error is None:
        problem = "A result is NaN or infinite."
    elif difference.wrong_integers:
        problem = f"{difference.wrong_integers} indices or counters differ from the reference's."
    else:
        problem = None
    passed = not problem and (difference.error or 0) <= tolerance
    return CheckResult(kernel, case_name, backend.name, difference.error, tolerance, passed, problem)
