"""Launching a product with packed weights: linear layers, the THD and HTR projections, and experts."""

from typing import Any

import torch
from torch import Tensor

from latentserve.kernels.cpu.elementwise import gate_arguments
from latentserve.kernels.cpu.products.float_product import STRIP, float_product_kernel
from latentserve.kernels.cpu.products.fp8_product import Fp8Records, fp8_product_kernel
from latentserve.kernels.cpu.products.integer_product import PANEL, integer_product_kernel
from latentserve.kernels.cpu.products.packing import Floats, Packed
from latentserve.kernels.cpu.products.records import Records
from latentserve.kernels.cpu.rows import norm_arguments
from latentserve.kernels.cpu.runtime.jit import Absent, Regions, optional
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.runtime.target import SLAB, STREAMS
from latentserve.kernels.operands import Norm

BLOCK_ROWS = 192
STAGED_BYTES = 768 << 10  # a block has fewer rows if they would take more, so that they stay in the L2 cache


def block_rows(weight: Packed) -> int:
    format = weight.format
    most, each = (BLOCK_ROWS // 2, 1) if isinstance(format, Records) else (BLOCK_ROWS, 2 if format.pairs else 4)
    return min(most, max(2, round(STAGED_BYTES / (max(1, weight.shape[-1]) * each) / 6)) * 6)


def _staging(format: Floats | Fp8Records) -> dict[str, Absent]:
    """The types that a float product's inputs are rounded to, and held in."""
    return {"rounding": Absent(format.inputs), "staging": Absent(torch.bfloat16 if format.pairs else torch.float32)}


def matmul(
    launch: Launcher,
    x: Tensor,
    weight: Packed,
    out: Tensor,
    *,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    blocks: Tensor | None = None,
    gather: Tensor | None = None,
) -> Tensor:
    """x [T, C] by one matrix, or x [T, H, C] by one for each head.

    For experts, `blocks` [n, 3] lists (matrix, first row, rows) of `out`, and `gather` names each one's row of `x`.
    """
    format, inputs, stored = weight.format, weight.shape[-1], weight.values.shape[2]
    depth, most = inputs + -inputs % format.block, block_rows(weight) + 1
    stride = depth + -depth % 32 + 16  # of staged floats. It is an odd number of lines, so rows do not collide.
    own: dict[str, Any]
    if isinstance(format, Records):
        kernel, groups = integer_product_kernel, most * depth // format.group
        parts = {
            "staged": most * depth // 4,
            "scales": groups,
            "starts": groups,
            "totals": groups,
            "line": 2 * depth,
        }
        opened = STREAMS * PANEL // format.group * format.open.size // 4
        scratch = Regions(held=1, sums=most * SLAB, opened=opened, **parts)
        own = {"w": weight.streams, "records": format}
        own |= {"balance": optional(weight.balance), "order": optional(weight.order, torch.int32)}
    elif isinstance(format, Fp8Records):
        kernel, sums = fp8_product_kernel, most * SLAB
        scratch = Regions(held=1, sums=sums, block_sums=sums, scales=SLAB, staged=most * stride, strip=STRIP * SLAB)
        own = {"w": weight.streams, "apart": weight.streams.stride(0), "stride": stride, "block": format.block}
        own |= _staging(format)
    else:
        kernel = float_product_kernel
        scratch = Regions(held=1, sums=most * SLAB, staged=most * stride, strip=STRIP * SLAB)
        own = {"w": weight.streams.view(torch.int32) if format.pairs and inputs else weight.streams, "stride": stride}
        own |= {"apart": own["w"].stride(0)}
        own |= _staging(format)
        plain = out.dtype == torch.float32 and residual is None and weight.bias is None and not weight.gated
        own |= {"plain": plain, "out_stride": out.stride(0)}  # whether sums may be built where they belong
    rows = out.shape[0]
    row_blocks, tasks_each = -(-rows // block_rows(weight)), max(1, stored // max(1, 512 // max(1, inputs)))
    launch(
        kernel,
        tasks_each * (row_blocks * weight.spans.shape[0] if blocks is None else len(blocks)),
        scratch.size,
        **scratch.starts,
        **own,
        x=x,
        out=out,
        residual=optional(residual),
        **norm_arguments(norm),
        strands=format.strands,
        spans=weight.spans,
        places=weight.places,
        bias=optional(weight.bias),
        gated=bool(weight.gated),
        **gate_arguments(weight.gate),
        blocks=optional(blocks, torch.int32),
        gather=optional(gather, torch.int32),
        rows=rows,
        row_blocks=row_blocks,
        block_rows=-(-rows // max(1, 6 * row_blocks)) * 6,
        inputs=inputs,
        depth=depth,
        stored=stored,
        zero=weight.spans.shape[1] - stored,
        parts=tasks_each,
    )
    return out
