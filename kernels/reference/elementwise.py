"""Reference kernels that work on each token by itself: norms, activations and RoPE."""

import math

import torch
from torch import Tensor

from latentserve.kernels.dispatch import implements
from latentserve.kernels.operands import Gate, Norm, Rope
from latentserve.kernels.ops import Ops


def at_least_fp32(x: Tensor) -> Tensor:
    """Return `x` in fp32, or in float64 if it already is."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def normed(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is not None:
        x = x - x.mean(dim=-1, keepdim=True)
    y = x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + norm.eps) * norm.weight
    return y if norm.bias is None else y + norm.bias


def gated(g: Tensor, up: Tensor, gate: Gate) -> Tensor:
    g = g.clamp(max=gate.limit)
    up = up.clamp(-gate.limit, gate.limit)
    return g * torch.sigmoid(gate.slope * g + gate.cubic * g**3) * (up + gate.shift)


def rotated(x: Tensor, rope: Rope, positions: Tensor) -> Tensor:
    by_frequency = positions[:, None] if positions.ndim == 1 else positions[:, rope.axes]
    frequencies = torch.arange(len(rope.axes), device=x.device)
    cos = rope.table[by_frequency, 0, frequencies][:, None]
    sin = rope.table[by_frequency, 1, frequencies][:, None]
    a, b = (x[..., 0::2], x[..., 1::2]) if rope.interleaved else x.chunk(2, dim=-1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1 if rope.interleaved else -2).flatten(-2)


@implements(Ops.norm)
def norm(x: Tensor, norm: Norm, out: Tensor) -> None:
    out.copy_(normed(at_least_fp32(x), norm))


@implements(Ops.scale)
def scale(x: Tensor, factor: float, residual: Tensor | None, out: Tensor) -> None:
    out.copy_(factor * at_least_fp32(x) + (0 if residual is None else residual))


@implements(Ops.gate)
def gate(x: Tensor, up: Tensor, gate: Gate, out: Tensor) -> None:
    out.copy_(gated(at_least_fp32(x), at_least_fp32(up), gate))


@implements(Ops.gelu)
def gelu(x: Tensor, out: Tensor) -> None:
    out.copy_(at_least_fp32(x) * (1 + torch.erf(at_least_fp32(x) / math.sqrt(2))) / 2)


@implements(Ops.modulate)
def modulate(x: Tensor, by: Tensor, sigmoid: bool, out: Tensor) -> None:
    out.copy_(at_least_fp32(x) * (at_least_fp32(by).sigmoid() if sigmoid else by))


@implements(Ops.cap)
def cap(x: Tensor, limit: float, out: Tensor) -> None:
    out.copy_(limit * torch.tanh(at_least_fp32(x) / limit))


@implements(Ops.scale_by_position)
def scale_by_position(x: Tensor, gains: Tensor, period: int, positions: Tensor, out: Tensor) -> None:
    out.copy_(at_least_fp32(x) * gains[positions[:, :1] // period])


@implements(Ops.rotate)
def rotate(x: Tensor, rope: Rope, positions: Tensor, out: Tensor) -> None:
    out.copy_(rotated(at_least_fp32(x), rope, positions))
