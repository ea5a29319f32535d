"""A kernel is right, or raises. Each case is spoiled here, one operand and one axis at a time."""

import pytest
import torch

from latentserve.kernels.cases.case import Inputs
from latentserve.kernels.cases.catalogue import CASES
from latentserve.kernels.operands import Matrix, Norm, Shape
from tests.kernels.helpers import paged_case, randn

# Axes that may have any length.
FREE = {("cache", 0), ("indices", 1), ("token_ids", 0), ("logits", 0)}
FREE_IN = {  # by kernel, or by case
    "log_softmax": {("logits", 1)},
    "cap": {("x", 0), ("x", 1)},
    "gelu": {("x", 0), ("x", 1)},
    "by one sigmoid": {("x", 1)},
    "delta_rule": {("v", 2)},  # states are in whole strips
    "scale_by_position": {("x", 1), ("gains", 0)},
    "rotate": {("x", 1)},
    "norm": {("x", 0)},
    "linear": {("x", 0)},
    "project_k_thd": {("q_nope", 0)},
    "project_v_htr": {("mixed", 0)},
    "rotate_and_scatter": {("queries", 1), ("cache", 1)},
    "scatter": {("cache", 1)},
    "write_cache": {("cache", 1)},
    "attend_grouped": {("q_rope", 2)},  # it sets where a group's value ends
    "attend_expanded": {("values", 2)},
}
CHECKED = [(kernel, name) for kernel, name in CASES if kernel != "mask_to_bias" and "spliced" not in name]


@pytest.mark.parametrize(("kernel", "name"), CHECKED)
def test_an_operand_that_is_too_short_is_refused(backend, kernel, name):
    call = CASES[kernel, name](Inputs(backend, Shape(3, 20, 5, 6, 9), [(1, 20), (5, 19)])).call
    tensors = {argument: value for argument, value in call.arguments.items() if torch.is_tensor(value)}
    for argument, value in tensors.items():
        for axis in range(value.ndim):
            if (argument, axis) not in FREE | FREE_IN.get(name, FREE_IN.get(kernel, set())):
                short = value.narrow(axis, 0, value.shape[axis] - 1)
                with pytest.raises(ValueError, match=f"^{kernel}(_grouped)?: "):
                    call.replacing(**{argument: short})()
        with pytest.raises(ValueError, match=f"^{kernel}(_grouped)?: {argument} has shape"):
            call.replacing(**{argument: value[None, None]})()


def test_the_message_gives_the_shape_that_would_fit(backend):
    weight = backend.pack(Matrix(torch.ones(4, 6)))
    with pytest.raises(ValueError, match=r"linear: x has shape \[2, 5\], and the other operands call for \[T=2, C=6\]"):
        backend.linear(randn(backend, 2, 5), weight)


def test_a_window_that_the_batch_lacks_is_named(backend):
    case = paged_case(backend, [(2, 5)])
    with pytest.raises(ValueError, match="no mask for window=4"):
        backend.attend(case.q_latent, case.q_rope, case.cache, case.batch(), 1.0, window=4)


def test_a_last_axis_with_gaps_is_refused(tuned):
    with pytest.raises(ValueError, match="contiguous last axis"):
        tuned.norm(randn(tuned, 6, 2).T, Norm(randn(tuned, 6), 1e-6))


def test_a_gradient_is_carried_or_refused(backend):
    x = randn(backend, 2, 6).requires_grad_()
    norm = Norm(randn(backend, 6), 1e-6)
    if backend.name == "reference":
        assert backend.norm(x, norm).requires_grad
        return
    for call in (lambda: backend.norm(x, norm), lambda: backend.pack(Matrix(x)), lambda: backend.pack_heads(x[None])):
        with pytest.raises(ValueError, match="requires a gradient"):
            call()
        with torch.no_grad():
            call()
