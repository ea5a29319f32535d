"""Rope: turning pairs of values by their token's position."""

from typing import Any

from torch import Tensor

from latentserve.kernels.cpu.runtime.jit import Arguments, floats, inline
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.simd.pointer import Pointer, row
from latentserve.kernels.cpu.simd.vector import LANES, load, store
from latentserve.kernels.operands import Rope


def rope_arguments(rope: Rope, positions: Tensor) -> dict[str, Any]:
    return {
        "table": rope.table,
        "axes": rope.axes,
        "interleaved": rope.interleaved,
        "pairs": len(rope.axes),
        "positions": positions,
        "three_axes": positions.ndim == 2,
    }


@inline
def angles(a: Arguments, token: int, scratch: int) -> tuple[Pointer, Pointer]:
    """The cosine and sine of each frequency at the token's position."""
    cos, sin, position = floats(scratch), floats(scratch) + a.pairs, row(a.positions, token)
    for i in range(a.pairs):
        place = position[a.axes[i] if a.three_axes else 0]
        cos[i], sin[i] = row(a.table, place, 0)[i], row(a.table, place, 1)[i]
    return cos, sin


@inline
def turn(a: Arguments, x: Pointer, out: Pointer, cos: Pointer, sin: Pointer) -> None:
    if a.interleaved:
        for i in range(a.pairs):
            first, second = x[2 * i], x[2 * i + 1]
            out[2 * i], out[2 * i + 1] = first * cos[i] - second * sin[i], second * cos[i] + first * sin[i]
    else:
        for i in range(0, a.pairs, LANES):
            count = a.pairs - i
            firsts, seconds = load(x + i, count), load(x + (a.pairs + i), count)
            cosines, sines = load(cos + i, count), load(sin + i, count)
            store(out + i, firsts * cosines - seconds * sines, count)
            store(out + (a.pairs + i), seconds * cosines + firsts * sines, count)


def rotate_kernel(a: Arguments, token: int, scratch: int) -> None:
    cos, sin = angles(a, token, scratch)
    for head in range(a.heads):
        turn(a, row(a.x, token, head), row(a.out, token, head), cos, sin)


def rotate(launch: Launcher, x: Tensor, rope: Rope, positions: Tensor, out: Tensor) -> Tensor:
    launch(rotate_kernel, len(x), x.shape[2], x=x, out=out, heads=x.shape[1], **rope_arguments(rope, positions))
    return out
