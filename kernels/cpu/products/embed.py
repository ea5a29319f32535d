"""Looking up rows of a packed matrix, which a tied head shares."""

import torch
from torch import Tensor

from latentserve.kernels.blocks import HADAMARD_SIZE
from latentserve.kernels.cpu.products.fp8_product import SCALE_BYTES, Fp8Records, record_at
from latentserve.kernels.cpu.products.groups import load_group, store_group, times, turn
from latentserve.kernels.cpu.products.packing import Packed
from latentserve.kernels.cpu.products.record_tile import open_group
from latentserve.kernels.cpu.products.records import STRAND, Records
from latentserve.kernels.cpu.products.slabs import slab_of
from latentserve.kernels.cpu.runtime.jit import Arguments, Regions, floats, optional
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.runtime.target import REGISTER_LANES, SLAB
from latentserve.kernels.cpu.simd.pointer import cast, given, row
from latentserve.kernels.cpu.simd.tile import TWO


def embed_kernel(a: Arguments, token: int, scratch: int) -> None:
    slab, column = divmod(a.homes[a.token_ids[token]], SLAB)
    w, column, out = row(slab_of(a, 0, slab), column // TWO), column % TWO, row(a.out, token)
    for k in range(a.width):
        at = (k // 2 * TWO + column) * 2 + 1 - k % 2 if a.pairs else k * TWO + column
        out[k] = w[at] if slab < a.stored_slabs else 0


def embed_fp8_kernel(a: Arguments, token: int, scratch: int) -> None:
    slab, column = divmod(a.homes[a.token_ids[token]], SLAB)
    strand, column, out = row(slab_of(a, 0, slab), column // TWO), column % TWO, row(a.out, token)
    for k in range(a.width):
        record = record_at(a, strand, k)
        codes = cast(record + SCALE_BYTES, "float8_e4m3fn")
        out[k] = codes[k % a.block * TWO + column] * cast(record, "float32")[column] if slab < a.stored_slabs else 0


def embed_blocks_kernel(a: Arguments, token: int, scratch: int) -> None:
    slab, column = divmod(a.homes[a.token_ids[token]], SLAB)
    out, values, opened, width = row(a.out, token), floats(scratch), floats(scratch) + a.opened_at, a.records.group
    lane = column % STRAND  # with no stride, `opened` holds one strand's record
    levels = cast(opened + (STRAND * (1 + a.records.has_offsets) + lane), "int8")
    for c in range(0, a.width, width):
        if slab < a.stored_slabs:
            open_group(a.records, slab_of(a, 0, slab), c // width, column - column % REGISTER_LANES, opened)
        for k in range(width):
            level = (levels[k // 4 * 4 * STRAND + k % 4] - a.records.raised + 128) % 256 - 128
            values[k] = opened[lane] * level if slab < a.stored_slabs else 0
            if a.records.has_offsets and slab < a.stored_slabs:
                values[k] += opened[STRAND + lane]
        if a.records.turned:
            store_group(values, times(turn(load_group(values, HADAMARD_SIZE)), load_group(a.balance + c, a.width - c)))
        for k in range(min(width, a.width - c)):
            out[a.order[c + k] if given(a.order) else c + k] = values[k]


def embed(launch: Launcher, token_ids: Tensor, weight: Packed, out: Tensor) -> Tensor:
    operands = {"token_ids": token_ids, "out": out, "w": weight.streams, "homes": weight.homes}
    sizes = {"stored_slabs": weight.values.shape[2], "width": weight.shape[-1], "strands": weight.format.strands}
    if isinstance(format := weight.format, Records):
        scratch = Regions(values=HADAMARD_SIZE, opened=format.open.size // 4)
        own = {"records": format, "balance": optional(weight.balance), "order": optional(weight.order, torch.int32)}
        launch(embed_blocks_kernel, len(token_ids), scratch.size, **scratch.starts, **operands, **sizes, **own)
    elif isinstance(format, Fp8Records):
        launch(embed_fp8_kernel, len(token_ids), **operands, **sizes, block=format.block)
    else:
        launch(embed_kernel, len(token_ids), **operands, **sizes, pairs=format.pairs)
    return out
