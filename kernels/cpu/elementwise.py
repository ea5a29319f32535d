"""Kernels that work value by value. A task takes one token."""

from typing import Any

import torch
from torch import Tensor

from latentserve.kernels.cpu.runtime.jit import Arguments, inline, optional
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.simd.pointer import given, row
from latentserve.kernels.cpu.simd.vector import LANES, Vector, exp, fma, if_less, load, magnitude, maximum, splat, store
from latentserve.kernels.operands import Gate

# The normal distribution's tail to within 1e-7, by Abramowitz and Stegun's 7.1.26.
TAIL_SCALE, TAIL = 0.2316418883, (0.5307027145, -0.7265760135, 0.7107068705, -0.142248368, 0.127414796)


def scale_kernel(a: Arguments, token: int, scratch: int) -> None:
    factor = a.gains[row(a.positions, token)[0] // a.period] if given(a.gains) else a.factor
    for c in range(0, a.width, LANES):
        value = load(row(a.x, token) + c, a.width - c) * factor
        if given(a.residual):
            value += load(row(a.residual, token) + c, a.width - c)
        store(row(a.out, token) + c, value, a.width - c)


def scale(launch: Launcher, x: Tensor, factor: float, residual: Tensor | None, out: Tensor) -> Tensor:
    return _scale(launch, x, out, factor=factor, residual=residual)


def scale_by_position(
    launch: Launcher, x: Tensor, gains: Tensor, period: int, positions: Tensor, out: Tensor
) -> Tensor:
    return _scale(launch, x, out, gains=gains, period=period, positions=positions)


def _scale(
    launch: Launcher,
    x: Tensor,
    out: Tensor,
    *,
    factor: float = 1.0,
    residual: Tensor | None = None,
    gains: Tensor | None = None,
    period: int = 1,
    positions: Tensor | None = None,
) -> Tensor:
    by_position = {"gains": optional(gains), "period": period, "positions": optional(positions, torch.int32)}
    operands = {"x": x, "out": out, "factor": float(factor), "residual": optional(residual)}
    launch(scale_kernel, len(x), width=x.shape[1], **operands, **by_position)
    return out


def gate_arguments(gate: Gate) -> dict[str, Any]:
    """The arguments that `gated` reads."""
    return {f"gate_{name}": float(value) for name, value in vars(gate).items()}


@inline
def gated(a: Arguments, g: Vector, up: Vector) -> Vector:
    g, up = if_less(a.gate_limit, g, a.gate_limit, g), if_less(a.gate_limit, up, a.gate_limit, up)
    up = if_less(up, -a.gate_limit, -a.gate_limit, up)
    return g / (1 + exp(0 - g * (a.gate_slope + a.gate_cubic * g * g))) * (up + a.gate_shift)


def gate_kernel(a: Arguments, token: int, scratch: int) -> None:
    for c in range(0, a.width, LANES):
        g, up = load(row(a.x, token) + c, a.width - c), load(row(a.up, token) + c, a.width - c)
        store(row(a.out, token) + c, gated(a, g, up), a.width - c)


def gate(launch: Launcher, x: Tensor, up: Tensor, gate: Gate, out: Tensor) -> Tensor:
    launch(gate_kernel, len(x), x=x, up=up, out=out, width=x.shape[1], **gate_arguments(gate))
    return out


def gelu_kernel(a: Arguments, token: int, scratch: int) -> None:
    for c in range(0, a.width, LANES):
        x = load(row(a.x, token) + c, a.width - c)
        size = magnitude(x)
        t, series = 1 / fma(size, TAIL_SCALE, 1), splat(0)
        for factor in TAIL:
            series = fma(series, t, factor)
        store(row(a.out, token) + c, maximum(x, 0) - size * t * series * exp(x * x * -0.5), a.width - c)


def gelu(launch: Launcher, x: Tensor, out: Tensor) -> Tensor:
    launch(gelu_kernel, len(x), x=x, out=out, width=x.shape[1])
    return out


@inline
def logistic(x: Vector) -> Vector:
    return 1 / (1 + exp(0 - x))


def modulate_kernel(a: Arguments, token: int, scratch: int) -> None:
    for c in range(0, a.width, LANES):
        by = splat(row(a.by, token)[0]) if a.one_factor else load(row(a.by, token) + c, a.width - c)
        value = load(row(a.x, token) + c, a.width - c) * (logistic(by) if a.sigmoid else by)
        store(row(a.out, token) + c, value, a.width - c)


def modulate(launch: Launcher, x: Tensor, by: Tensor, sigmoid: bool, out: Tensor) -> Tensor:
    launch(modulate_kernel, len(x), x=x, by=by, out=out, width=x.shape[1], one_factor=by.shape[1] == 1, sigmoid=sigmoid)
    return out


def cap_kernel(a: Arguments, token: int, scratch: int) -> None:
    for c in range(0, a.width, LANES):
        growth = exp(load(row(a.x, token) + c, a.width - c) * (2 / a.limit))
        store(row(a.out, token) + c, (growth - 1) / (growth + 1) * a.limit, a.width - c)


def cap(launch: Launcher, x: Tensor, limit: float, out: Tensor) -> Tensor:
    launch(cap_kernel, len(x), x=x, out=out, width=x.shape[1], limit=float(limit))
    return out
