"""Norms and activations. A task takes one token.

The GEMMs fuse this module's helpers for the norm and the gate, and the KV cache write fuses the norm's.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from latentserve.kernels.cpu.runtime.jit import inline
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.simd.pointer import IntPointer, Pointer, is_given, row
from latentserve.kernels.cpu.simd.vector import (
    LANES,
    Vector,
    exp,
    fabs,
    fma,
    if_less,
    load,
    maximum,
    reduce_add,
    splat,
    store,
)
from latentserve.kernels.dispatch import implements
from latentserve.kernels.operands import Gate, Norm
from latentserve.kernels.ops import Ops

# The normal distribution's tail to within 1e-7, by Abramowitz and Stegun's 7.1.26.
TAIL_SCALE = 0.2316418883
TAIL_SERIES = (0.5307027145, -0.7265760135, 0.7107068705, -0.142248368, 0.127414796)


class OptionalNorm(NamedTuple):
    """A `Norm` as kernels take it. With no weight, there is no norm."""

    weight: Pointer
    bias: Pointer
    eps: float

    @classmethod
    def of(cls, norm: Norm | None) -> "OptionalNorm":
        return cls(norm.weight, norm.bias, norm.eps) if norm else cls(None, None, 0.0)


@inline
def norm_statistics(norm: OptionalNorm, x: Pointer, width: int) -> tuple[Any, Any]:
    """Return a row's mean, which is 0 for an RMSNorm, and its reciprocal standard deviation."""
    mean = np.float32(0)
    if not is_given(norm.weight):
        return mean, np.float32(1)
    if is_given(norm.bias):
        sums = splat(0)
        for c in range(0, width, LANES):
            sums += load(x + c, width - c)
        mean = reduce_add(sums) / np.float32(width)
    squares = splat(0)
    for c in range(0, width, LANES):
        centred = load(x + c, width - c, mean) - mean
        squares = fma(centred, centred, squares)
    return mean, np.float32(1 / math.sqrt(reduce_add(squares) / width + norm.eps))


@inline
def load_normed(norm: OptionalNorm, x: Pointer, c: int, count: int, mean: float, rstd: float) -> Vector:
    value = (load(x + c, count) - mean) * rstd * load(norm.weight + c, count)
    return value + load(norm.bias + c, count) if is_given(norm.bias) else value


@inline
def norm_row(norm: OptionalNorm, x: Pointer, out: Pointer, width: int) -> None:
    mean, rstd = norm_statistics(norm, x, width)
    for c in range(0, width, LANES):
        store(out + c, load_normed(norm, x, c, width - c, mean, rstd), width - c)


class NormArgs(NamedTuple):
    x: Pointer
    out: Pointer
    width: int
    norm: OptionalNorm


def norm_kernel(a: NormArgs, token: int, scratch: int) -> None:
    norm_row(a.norm, row(a.x, token), row(a.out, token), a.width)


@implements(Ops.norm)
def norm(launch: Launcher, x: Tensor, norm: Norm, out: Tensor) -> None:
    launch(norm_kernel, len(x), NormArgs(x, out, x.shape[1], OptionalNorm.of(norm)))


@inline
def logistic(x: Vector) -> Vector:
    return 1 / (1 + exp(0 - x))


@inline
def gated(gate: Gate, g: Vector, up: Vector) -> Vector:
    g = if_less(gate.limit, g, gate.limit, g)
    up = if_less(gate.limit, up, gate.limit, up)
    up = if_less(up, -gate.limit, -gate.limit, up)
    return g / (1 + exp(0 - g * (gate.slope + gate.cubic * g * g))) * (up + gate.shift)


class GateArgs(NamedTuple):
    x: Pointer
    up: Pointer
    out: Pointer
    width: int
    gate: Gate


def gate_kernel(a: GateArgs, token: int, scratch: int) -> None:
    for c in range(0, a.width, LANES):
        g = load(row(a.x, token) + c, a.width - c)
        up = load(row(a.up, token) + c, a.width - c)
        store(row(a.out, token) + c, gated(a.gate, g, up), a.width - c)


@implements(Ops.gate)
def gate(launch: Launcher, x: Tensor, up: Tensor, gate: Gate, out: Tensor) -> None:
    launch(gate_kernel, len(x), GateArgs(x, up, out, x.shape[1], gate))


class ScaleArgs(NamedTuple):
    x: Pointer
    out: Pointer
    width: int
    factor: float = 1.0
    residual: Pointer = None
    gains: Pointer = None  # if given, these take the place of `factor`
    period: int = 1
    positions: IntPointer = None


def scale_kernel(a: ScaleArgs, token: int, scratch: int) -> None:
    factor = a.gains[row(a.positions, token)[0] // a.period] if is_given(a.gains) else a.factor
    for c in range(0, a.width, LANES):
        value = load(row(a.x, token) + c, a.width - c) * factor
        if is_given(a.residual):
            value += load(row(a.residual, token) + c, a.width - c)
        store(row(a.out, token) + c, value, a.width - c)


@implements(Ops.scale)
def scale(launch: Launcher, x: Tensor, factor: float, residual: Tensor | None, out: Tensor) -> None:
    launch(scale_kernel, len(x), ScaleArgs(x, out, x.shape[1], factor=factor, residual=residual))


@implements(Ops.scale_by_position)
def scale_by_position(launch: Launcher, x: Tensor, gains: Tensor, period: int, positions: Tensor, out: Tensor) -> None:
    launch(scale_kernel, len(x), ScaleArgs(x, out, x.shape[1], gains=gains, period=period, positions=positions))


class GeluArgs(NamedTuple):
    x: Pointer
    out: Pointer
    width: int


def gelu_kernel(a: GeluArgs, token: int, scratch: int) -> None:
    for c in range(0, a.width, LANES):
        x = load(row(a.x, token) + c, a.width - c)
        magnitude = fabs(x)
        t = 1 / fma(magnitude, TAIL_SCALE, 1)
        series = splat(0)
        for coefficient in TAIL_SERIES:
            series = fma(series, t, coefficient)
        store(row(a.out, token) + c, maximum(x, 0) - magnitude * t * series * exp(x * x * -0.5), a.width - c)


@implements(Ops.gelu)
def gelu(launch: Launcher, x: Tensor, out: Tensor) -> None:
    launch(gelu_kernel, len(x), GeluArgs(x, out, x.shape[1]))


class ModulateArgs(NamedTuple):
    x: Pointer
    by: Pointer
    out: Pointer
    width: int
    one_factor: bool  # whether `by` has one value for the whole row
    sigmoid: bool


def modulate_kernel(a: ModulateArgs, token: int, scratch: int) -> None:
    for c in range(0, a.width, LANES):
        by = splat(row(a.by, token)[0]) if a.one_factor else load(row(a.by, token) + c, a.width - c)
        value = load(row(a.x, token) + c, a.width - c) * (logistic(by) if a.sigmoid else by)
        store(row(a.out, token) + c, value, a.width - c)


@implements(Ops.modulate)
def modulate(launch: Launcher, x: Tensor, by: Tensor, sigmoid: bool, out: Tensor) -> None:
    launch(modulate_kernel, len(x), ModulateArgs(x, by, out, x.shape[1], by.shape[1] == 1, sigmoid))


class CapArgs(NamedTuple):
    x: Pointer
    out: Pointer
    width: int
    limit: float


@inline
def soft_cap(x: Vector, limit: float) -> Vector:
    """Compute limit * tanh(x / limit). tanh(y) is (exp(2y) - 1) / (exp(2y) + 1)."""
    exp_2y = exp(x * (2 / limit))
    return (exp_2y - 1) / (exp_2y + 1) * limit


def cap_kernel(a: CapArgs, token: int, scratch: int) -> None:
    for c in range(0, a.width, LANES):
        store(row(a.out, token) + c, soft_cap(load(row(a.x, token) + c, a.width - c), a.limit), a.width - c)


@implements(Ops.cap)
def cap(launch: Launcher, x: Tensor, limit: float, out: Tensor) -> None:
    launch(cap_kernel, len(x), CapArgs(x, out, x.shape[1], limit))
