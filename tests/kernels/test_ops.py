"""An op's declaration reaches every backend, the cases and the interceptors, with no list to keep in step."""

import pytest
import torch

from latentserve.kernels import dispatch
from latentserve.kernels.backend import missing_methods
from latentserve.kernels.cases.case import Inputs
from latentserve.kernels.cases.catalogue import CASES, COMPILED, cases_of
from latentserve.kernels.cases.compare import compare, relative_tolerance
from latentserve.kernels.dispatch import implements, op
from latentserve.kernels.interceptor import Interceptor
from latentserve.kernels.operands import Shape
from latentserve.kernels.ops import KERNELS, Ops, Weight
from latentserve.model.lora.interceptor import LoRAInterceptor
from tests.conftest import shared_backend

SHAPE = Shape(3, 20, 5, 6, 9)
LENGTHS = [(1, 20), (5, 19)]


def test_a_backend_has_a_kernel_for_every_op(backend):
    assert missing_methods(type(backend)) == []


def test_every_op_has_a_diagnostic_case_and_a_compiled_one():
    assert {kernel for kernel, _ in cases_of(KERNELS)} == set(KERNELS)
    assert [COMPILED[kernel].kernel for kernel in KERNELS] == list(KERNELS)


def test_a_kernel_whose_parameters_are_not_its_ops_is_refused():
    with pytest.raises(TypeError, match=r"implements cap, so must take \['limit', 'out', 'x'\]"):
        implements(Ops.cap)(lambda launch, x, out: None)


@pytest.mark.parametrize(("kernel", "name"), [key for key, recipe in CASES.items() if not recipe.diagnostic])
def test_the_cases_that_the_diagnostics_leave_out_match_the_reference(tuned, kernel, name):
    case = CASES[kernel, name](Inputs(tuned, SHAPE, LENGTHS))
    _, difference = compare(tuned, case.call)
    assert difference.magnitude > 0
    assert difference.error <= relative_tolerance(tuned, case) * difference.magnitude


def test_an_interceptor_sees_every_op_with_its_arguments():
    class Echo(Interceptor):
        def intercept(self, call):
            return call

    backend = shared_backend("reference")
    for kernel, recipe in COMPILED.items():
        call = recipe(Inputs(backend, SHAPE, LENGTHS)).call
        seen = getattr(Echo(backend), call.method)(**call.arguments)
        assert (seen.backend, seen.method, seen.arguments.keys()) == (backend, call.method, call.arguments.keys()), (
            kernel
        )


def test_lora_refuses_a_new_op_that_reads_a_weight(monkeypatch):
    monkeypatch.setitem(dispatch.OPS, "new_gemm", None)  # so that the declaration is undone

    class WithNewOp(LoRAInterceptor):
        @op()
        def new_gemm(self, x: torch.Tensor, weight: Weight) -> torch.Tensor: ...

    backend = shared_backend("reference")
    with pytest.raises(NotImplementedError, match="new_gemm reads a weight"):
        WithNewOp(backend, backend.opened, {}, torch.zeros(1)).new_gemm(torch.ones(1, 2), object())
