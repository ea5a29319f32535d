"""The CPU backend: vectorised Numba kernels on a team of threads."""

import sys
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from latentserve.kernels.backend import Backend, Result
from latentserve.kernels.batch import Batch, broadcast_mask
from latentserve.kernels.blocks import OWN_FORMS, Blocks
from latentserve.kernels.caches import TRANSPOSED_PAGE_SIZE, Int8Cache, PagedCache, TransposedKeyCache
from latentserve.kernels.cpu import elementwise, recurrence, rows, sampling
from latentserve.kernels.cpu.attention import attend, cache_write, head_groups, indexer, layout
from latentserve.kernels.cpu.attention import rope as rope_kernels
from latentserve.kernels.cpu.products import experts, matmul, packing
from latentserve.kernels.cpu.products.embed import embed
from latentserve.kernels.cpu.products.fp8_product import Fp8Records
from latentserve.kernels.cpu.products.low_rank import low_rank
from latentserve.kernels.cpu.products.moments import moments
from latentserve.kernels.cpu.products.packing import Floats, Packed
from latentserve.kernels.cpu.products.quantize import round_matrix
from latentserve.kernels.cpu.products.records import Records
from latentserve.kernels.cpu.runtime import target
from latentserve.kernels.cpu.runtime.direct import prepared
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.dispatch import Shapes, implements, kernels_in
from latentserve.kernels.low_rank import Bank, ExpertBanks
from latentserve.kernels.operands import (
    Decay,
    Gate,
    LogProbs,
    Matrix,
    Norm,
    Places,
    Rope,
    Router,
    Routing,
    Samplers,
    Seats,
    Support,
    TileProbe,
)
from latentserve.kernels.ops import Ops


class Rounder:
    """Rounds matrices to our own forms, for any backend."""

    def __init__(self, launch: Launcher) -> None:
        self.launch = launch

    def plain_backend(self) -> Backend:
        return CpuBackend("bfloat16", threads=self.launch.threads)

    def nearest(self, values: Tensor, quantization: str) -> Blocks:
        return round_matrix(self.launch, values, OWN_FORMS[quantization])

    def round(self, values: Tensor, samples: Tensor) -> Blocks:
        return round_matrix(self.launch, values, OWN_FORMS["int4"], moments(self.launch, samples))


class CpuBackend(Backend):
    name = "cpu"
    quantizations = ("int8", "int4")

    def __init__(self, dtype: str = "auto", **options: Any) -> None:
        super().__init__(dtype, **options)
        self.pairs = target.BF16_DOT and self.dtype == torch.bfloat16
        self.launch = Launcher(self.threads, self.calls)
        self.arena = packing.Arena()
        self.quantizer = Rounder(self.launch)
        self.calibrator = self.quantizer if self.quantization == "int4" else None

    def _pack(
        self,
        matrices: Iterable[Tensor],
        count: int | None,
        quantization: str | None,
        gated: Gate | bool = False,
        bias: Tensor | None = None,
        exact: bool = False,
    ) -> Packed:
        if quantization and not exact:
            rounded = (self.quantizer.nearest(matrix, quantization) for matrix in matrices)
            return self.pack_blocks(rounded, count, gated=gated, bias=bias)
        first = next(matrices := iter(matrices))
        format = Floats(self.dtype, self.dtype, self.pairs)
        if exact or self.dtype == torch.float32:
            format = Floats(first.dtype if first.itemsize == 2 else torch.float32, torch.float32)
        return packing.pack(chain([first], matrices), count, format, self.arena, gated, bias)

    def pack(self, matrix: Matrix, *, exact: bool = False) -> Packed:
        Shapes(self, "pack").matrix(matrix)
        return self._pack([matrix.values], None, self.quantization, matrix.gated, matrix.bias, exact)

    def pack_sensitive(self, matrix: Matrix) -> Packed:
        Shapes(self, "pack_sensitive").matrix(matrix)
        return self._pack([matrix.values], None, self.quantization and "int8", matrix.gated, matrix.bias)

    def pack_stack(
        self, matrices: Iterable[Tensor], count: int, *, gated: Gate | bool = False, bias: Tensor | None = None
    ) -> Packed:
        matrices = Shapes(self, "pack_stack").stack(matrices, count)
        return self._pack(matrices, count, self.quantization, gated, bias)

    def pack_blocks(
        self, matrices: Iterable[Blocks], count: int | None, *, gated: Gate | bool = False, bias: Tensor | None = None
    ) -> Packed:
        first = next(matrices := Shapes(self, "pack_blocks").quantized_stack(matrices, count))
        format = Fp8Records(first.form, self.dtype, self.pairs) if first.form.fp8 else Records(first.form)
        return packing.pack(chain([first], matrices), count, format, self.arena, gated, bias)

    def pack_heads(self, weight: Tensor) -> Packed:
        # These are a small part of the weights, and every score passes through them, so they are not quantised.
        return self._pack(Shapes(self, "pack_heads").stack(weight.mT, len(weight)), len(weight), None)

    def keep(self, tensor: Tensor) -> Tensor:
        return self.arena.take(*tensor.shape, dtype=tensor.dtype).copy_(tensor)

    def opened(self, weight: Packed) -> Packed:
        return weight.opened

    def unpack(self, weight: Packed) -> Matrix:
        return packing.unpack(weight)

    def new_cache(self, pages: int, page_size: int, width: int) -> Tensor:
        """Rows that lie a power of two apart would all fall in a few sets of the processor's caches."""
        gap = 64 // self.dtype.itemsize if width * self.dtype.itemsize % 2048 == 0 else 0
        return super().new_cache(pages, page_size, width + gap)[..., :width]

    def new_grouped_cache(self, pages: int, page_size: int, groups: int, rank: int, rope_width: int) -> PagedCache:
        if self.dtype != torch.bfloat16 or page_size != TRANSPOSED_PAGE_SIZE or rope_width % 4:
            return super().new_grouped_cache(pages, page_size, groups, rank, rope_width)
        return TransposedKeyCache(torch.empty(pages, groups, page_size * (rank + rope_width), dtype=self.dtype), rank)

    def step(self, forward: Callable[[Tensor, Batch], Result], token_ids: Tensor, batch: Batch) -> Result:
        return self.launch.step(forward, token_ids, batch)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.launch.empty(*shape, dtype=dtype)

    def run_kernel(self, kernel: Callable[..., Any], arguments: dict[str, Any]) -> None:
        kernel(self.launch, **arguments)

    def launch_settings(self, kernel: str, heads: int, rank: int, rope_width: int) -> dict[str, Any]:
        settings: dict[str, Any] = {"threads": self.threads, "lanes": target.REGISTER_LANES}
        if kernel in ("attend", "attend_grouped", "attend_expanded"):
            together = 1 if kernel == "attend_expanded" else min(heads, head_groups.MAX_HEADS)
            settings |= {"q_tile": attend.ROWS // together, "kv_tile": attend.KV_TILE}
            settings["split"] = attend.KV_TILE * attend.TILES_IN_SPLIT
        elif kernel in ("linear", "project_k_thd", "project_v_htr", "experts"):
            settings |= {"block_rows": matmul.BLOCK_ROWS, "slab": target.SLAB, "bf16_dot": self.pairs}
        return settings

    embed = prepared(Ops.embed)
    linear = prepared(Ops.linear)
    project_k_thd = prepared(Ops.project_k_thd)
    project_v_htr = prepared(Ops.project_v_htr)


@implements(Ops.embed)
def _embed(launch: Launcher, token_ids: Tensor, weight: Packed, *, out: Tensor) -> Any:
    return embed(launch, token_ids, weight, out)


@implements(Ops.linear)
def _linear(
    launch: Launcher,
    x: Tensor,
    weight: Packed,
    *,
    norm: Norm | None,
    residual: Tensor | None,
    out: Tensor,
) -> Any:
    return matmul.matmul(launch, x, weight, out, norm=norm, residual=residual)


@implements(Ops.low_rank)
def _low_rank(launch: Launcher, x: Tensor, bank: Bank, adapters: Tensor, total: Tensor) -> Any:
    return low_rank(launch, x, bank, adapters, total)


@implements(Ops.norm)
def _norm(launch: Launcher, x: Tensor, norm: Norm, *, out: Tensor) -> Any:
    return rows.norm(launch, x, norm, out)


@implements(Ops.log_softmax)
def _log_softmax(launch: Launcher, logits: Tensor, out: LogProbs) -> Any:
    return rows.log_softmax(launch, logits, out)


@implements(Ops.lay_out)
def _lay_out(launch: Launcher, seats: Seats, seated: Tensor, batch: Batch) -> None:
    layout.lay_out(launch, seats, seated, batch)


@implements(Ops.sample)
def _sample(
    launch: Launcher, logits: Tensor, logprobs: LogProbs, samplers: Samplers, places: Places, most: int, out: Tensor
) -> Any:
    return sampling.sample(launch, logits, logprobs, samplers, places, most, out)


@implements(Ops.scale)
def _scale(launch: Launcher, x: Tensor, factor: float, *, residual: Tensor | None, out: Tensor) -> Any:
    return elementwise.scale(launch, x, factor, residual, out)


@implements(Ops.gate)
def _gate(launch: Launcher, x: Tensor, up: Tensor, gate: Gate, *, out: Tensor) -> Any:
    return elementwise.gate(launch, x, up, gate, out)


@implements(Ops.gelu)
def _gelu(launch: Launcher, x: Tensor, *, out: Tensor) -> Any:
    return elementwise.gelu(launch, x, out)


@implements(Ops.modulate)
def _modulate(launch: Launcher, x: Tensor, by: Tensor, *, sigmoid: bool, out: Tensor) -> Any:
    return elementwise.modulate(launch, x, by, sigmoid, out)


@implements(Ops.cap)
def _cap(launch: Launcher, x: Tensor, limit: float, *, out: Tensor) -> Any:
    return elementwise.cap(launch, x, limit, out)


@implements(Ops.scale_by_position)
def _scale_by_position(
    launch: Launcher, x: Tensor, gains: Tensor, period: int, positions: Tensor, *, out: Tensor
) -> Any:
    return elementwise.scale_by_position(launch, x, gains, period, positions, out)


@implements(Ops.rotate)
def _rotate(launch: Launcher, x: Tensor, rope: Rope, positions: Tensor, *, out: Tensor) -> Any:
    return rope_kernels.rotate(launch, x, rope, positions, out)


@implements(Ops.scatter)
def _scatter(launch: Launcher, rows: Tensor, slots: Tensor, cache: PagedCache) -> None:
    cache_write.scatter(launch, rows, slots, cache)


@implements(Ops.write_cache)
def _write_cache(
    launch: Launcher, kv: Tensor, norm: Norm, rope: Rope, positions: Tensor, slots: Tensor, cache: Tensor
) -> None:
    cache_write.write_cache(launch, kv, norm, rope, positions, slots, cache)


@implements(Ops.project_k_thd)
def _project_k_thd(launch: Launcher, q_nope: Tensor, w_k: Packed, *, out: Tensor) -> Any:
    return matmul.matmul(launch, q_nope, w_k, out)


@implements(Ops.project_v_htr)
def _project_v_htr(launch: Launcher, mixed: Tensor, w_v: Packed, *, out: Tensor) -> Any:
    return matmul.matmul(launch, mixed, w_v, out)


@implements(Ops.mask_to_bias)
def _mask_to_bias(
    launch: Launcher,
    visible: Tensor,
    shape: tuple[int, int, int, int],
    dtype: torch.dtype,
    *,
    max_programs: int,
    out: Tensor,
) -> Any:
    return rows.mask_to_bias(launch, broadcast_mask(visible, shape), dtype, max_programs, out)


@implements(Ops.attend_grouped)
def _attend_grouped(
    launch: Launcher,
    q_latent: Tensor | None,
    q_rope: Tensor,
    cache: PagedCache,
    batch: Batch,
    scale: float,
    groups: int,
    *,
    window: int | None,
    indices: Tensor | None,
    support: Support | None,
    sink_logits: Tensor | None,
    lse: Tensor | None,
    probe: TileProbe | None,
    clamp: bool,
    out: Tensor,
) -> Any:
    options: dict[str, Any] = {"window": window, "indices": indices, "lse": lse, "probe": probe}
    (_, heads, rope_width), width = q_rope.shape, cache.shape[2] // groups
    rank = width - rope_width
    scored = (rank, rope_width) if q_latent is None else (0, width)
    if isinstance(cache, Int8Cache):
        options["scales"], cache = cache.scales.flatten(0, 1), cache.codes
    if isinstance(cache, TransposedKeyCache):
        keys = (
            cache.blocks[..., : TRANSPOSED_PAGE_SIZE * rope_width]
            .unflatten(2, (TRANSPOSED_PAGE_SIZE, -1))
            .transpose(1, 2)
        )
        values, scored, options["turned"] = cache.values, (0, rope_width), True
    else:
        keys = values = cache.unflatten(2, (groups, width))
    needs = head_groups.supported(support) if support else head_groups.declared(heads, groups, scored, rank)
    operands = (q_latent, q_rope), keys, values, needs, batch, scale
    return attend.attend(launch, *operands, paged=True, clamp=clamp, sink_logits=sink_logits, out=out, **options)


@implements(Ops.attend_expanded)
def _attend_expanded(
    launch: Launcher,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    scale: float,
    *,
    window: int | None,
    lse: Tensor | None,
    probe: TileProbe | None,
    clamp: bool,
    out: Tensor,
) -> Any:
    _, heads, width = queries.shape
    needs = head_groups.declared(heads, keys.shape[1], (0, width), values.shape[2])
    operands = (None, queries), keys[:, None], values[:, None], needs, batch, scale
    options: dict[str, Any] = {"window": window, "indices": None, "lse": lse, "probe": probe, "out": out}
    return attend.attend(launch, *operands, paged=False, clamp=clamp, **options)


@implements(Ops.select_keys)
def _select_keys(
    launch: Launcher,
    queries: Tensor,
    head_weights: Tensor,
    cache: Tensor,
    batch: Batch,
    top_k: int,
    *,
    window: int | None,
    out: Tensor,
) -> Any:
    return indexer.select_keys(launch, queries, head_weights, cache, batch, top_k, window, out)


@implements(Ops.convolve)
def _convolve(
    launch: Launcher,
    x: Tensor,
    taps: Tensor,
    states: Tensor,
    batch: Batch,
    *,
    bias: Tensor | None,
    silu: bool,
    out: Tensor,
) -> Any:
    return recurrence.convolve(launch, x, taps, states, batch, bias, silu, out)


@implements(Ops.delta_rule)
def _delta_rule(
    launch: Launcher,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    forget: Tensor,
    write: Tensor,
    decay: Decay,
    states: Tensor,
    batch: Batch,
    out: Tensor,
) -> Any:
    return recurrence.delta_rule(launch, q, k, v, forget, write, decay, states, batch, out)


@implements(Ops.route)
def _route(launch: Launcher, logits: Tensor, router: Router, out: Routing) -> Any:
    return experts.route(launch, logits, router, out)


@implements(Ops.experts)
def _experts(
    launch: Launcher,
    x: Tensor,
    routing: Routing,
    gate_up: Packed,
    down: Packed,
    residual: Tensor | None,
    *,
    banks: ExpertBanks | None,
    rows_run: Tensor | None,
    out: Tensor,
) -> Any:
    return experts.experts(launch, x, routing, gate_up, down, residual, banks, rows_run, out)


CpuBackend.kernels = kernels_in(sys.modules[__name__])
