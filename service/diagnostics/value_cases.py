"""Cases for the kernels that work value by value."""

from latentserve.kernels.operands import GELU
from latentserve.service.diagnostics.case import Case, size
from latentserve.service.diagnostics.inputs import POSITIONS, Inputs
from latentserve.service.diagnostics.twin import Call

PERIODS = 8


def scale(given: Inputs) -> Case:
    x, residual = given.normal(2, given.tokens, given.hidden)
    return Case(Call.of(given.backend, "scale", x, 0.3, residual=residual), 3 * size(x), precision="float32")


def gate(given: Inputs) -> Case:
    x, up = given.normal(2, given.tokens, given.hidden)
    return Case(Call.of(given.backend, "gate", x, up, GELU), 3 * size(x), precision="float32")


def gelu(given: Inputs) -> Case:
    x = 3 * given.normal(given.tokens, given.hidden)
    return Case(Call.of(given.backend, "gelu", x), 2 * size(x), precision="float32")


def modulate(given: Inputs, *, one_factor: bool) -> Case:
    x, by = given.normal(2, given.tokens, given.hidden)
    call = Call.of(given.backend, "modulate", x, by[:, :1] if one_factor else by, sigmoid=one_factor)
    return Case(call, (2 if one_factor else 3) * size(x), precision="float32")


def cap(given: Inputs) -> Case:
    x = 20 * given.normal(given.tokens, given.hidden)
    return Case(Call.of(given.backend, "cap", x, 30.0), 2 * size(x), precision="float32")


def scale_by_position(given: Inputs) -> Case:
    x, positions = given.normal(given.tokens, given.hidden), given.integers(0, POSITIONS, given.tokens, 3)
    call = Call.of(given.backend, "scale_by_position", x, given.normal(PERIODS), POSITIONS // PERIODS, positions)
    return Case(call, 2 * size(x), precision="float32")
