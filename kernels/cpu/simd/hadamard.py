"""The fast Hadamard transform of 64 values, held as four vectors. `kernels/blocks.py` says what it is for."""

from typing import TypeAlias

from llvmlite import ir
from numba.extending import intrinsic

from latentserve.kernels.blocks import HADAMARD_SIZE
from latentserve.kernels.cpu.runtime.jit import inline
from latentserve.kernels.cpu.simd.pointer import Numba, Pointer
from latentserve.kernels.cpu.simd.vector import F32S, LANES, Vector, fused, load, shuffled, store, vector

Group: TypeAlias = tuple[Vector, Vector, Vector, Vector]


@intrinsic
def _butterflies(_: Numba, x: Numba) -> Numba:
    """The transform's first four stages, which stay within a vector."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        value = args[0]
        for bit in (1, 2, 4, 8):
            signs = ir.Constant(F32S, [-1.0 if i & bit else 1.0 for i in range(LANES)])
            value = fused(builder, value, signs, shuffled(builder, value, value, [i ^ bit for i in range(LANES)]))
        return value

    return vector(vector), emit


@inline
def load_group(p: Pointer, count: int) -> Group:
    """Load 64 values, with zeros past the first `count`."""
    return load(p, count), load(p + 16, count - 16), load(p + 32, count - 32), load(p + 48, count - 48)


@inline
def store_group(p: Pointer, g: Group) -> None:
    store(p, g[0])
    store(p + 16, g[1])
    store(p + 32, g[2])
    store(p + 48, g[3])


@inline
def hadamard(g: Group) -> Group:
    a = _butterflies(g[0])
    b = _butterflies(g[1])
    c = _butterflies(g[2])
    d = _butterflies(g[3])
    a, b = a + b, a - b
    c, d = c + d, c - d
    return (a + c) * 0.125, (b + d) * 0.125, (a - c) * 0.125, (b - d) * 0.125


@inline
def hadamard_in_place(p: Pointer, count: int) -> None:
    """Transform `count` values as an int8 `IntegerCache` does: in blocks of 64, then of 16, and not the last few."""
    in_large_blocks = count - count % HADAMARD_SIZE
    for c in range(0, in_large_blocks, HADAMARD_SIZE):
        store_group(p + c, hadamard(load_group(p + c, HADAMARD_SIZE)))
    for c in range(in_large_blocks, count - count % LANES, LANES):
        store(p + c, _butterflies(load(p + c)) * 0.25)


@inline
def times(g: Group, factors: Group) -> Group:
    return g[0] * factors[0], g[1] * factors[1], g[2] * factors[2], g[3] * factors[3]
