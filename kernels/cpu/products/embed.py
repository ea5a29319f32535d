"""Looking up rows of a packed matrix, which a tied head shares."""

import torch
from torch import Tensor

from latentserve.kernels.cpu.products.groups import load_group, store_group, times, turn
from latentserve.kernels.cpu.products.integer_product import PITCH, SCALES, record_bytes
from latentserve.kernels.cpu.products.packing import SLAB, Packed
from latentserve.kernels.cpu.runtime.jit import Arguments, floats, inline, optional
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.simd.byte_tile import ZERO
from latentserve.kernels.cpu.simd.pointer import Pointer, cast, given, holds, row
from latentserve.kernels.rounding import GROUP, LEVELS


@inline
def integer_at(w: Pointer, k: int) -> int:
    """Step k of the column whose words start at `w`."""
    if holds(w, "int8"):
        return (w[k // 4 * PITCH + k % 4] - ZERO + 128) % 256 - 128
    return LEVELS[w[k // 8 * PITCH + k % 4] >> k % 8 // 4 * 4 & 15]


def embed_kernel(a: Arguments, token: int, scratch: int) -> None:
    slab, column = divmod(a.homes[a.token_ids[token]], SLAB)
    w, out, group = row(a.w, 0, slab), row(a.out, token), floats(scratch)
    if slab >= a.stored_slabs:
        for k in range(a.width):
            out[k] = 0
    elif given(a.balance):
        for c in range(0, a.width, GROUP):
            record = cast(w, a.integers) + c // GROUP * record_bytes(a.integers)
            for k in range(GROUP):
                group[k] = integer_at(record + (SCALES + 4 * column), k) * cast(record, "bfloat16")[column]
            store_group(group, times(turn(load_group(group, GROUP)), load_group(a.balance + c, a.width - c)))
            for k in range(min(GROUP, a.width - c)):
                out[c + k] = group[k]
    else:
        for k in range(a.width):
            out[k] = w[(k // 2 * SLAB + column) * 2 + 1 - k % 2 if a.pairs else k * SLAB + column]


def embed(launch: Launcher, token_ids: Tensor, weight: Packed, out: Tensor) -> Tensor:
    launch(
        embed_kernel,
        len(token_ids),
        GROUP,
        token_ids=token_ids,
        out=out,
        w=weight.values,
        integers=optional(None, weight.format.stored if weight.format.integer else torch.int8),
        balance=optional(weight.balance),
        homes=weight.homes,
        pairs=weight.format.pairs,
        stored_slabs=weight.values.shape[1],
        width=weight.shape[-1],
    )
    return out
