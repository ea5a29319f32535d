"""The CPU backend: vectorised Numba kernels on a team of threads."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from latentserve.kernels.backend import Backend
from latentserve.kernels.batch import MAX_PROGRAMS, Batch, broadcast_mask
from latentserve.kernels.blocks import OWN_FORMS, Blocks
from latentserve.kernels.caches import TRANSPOSED_PAGE_SIZE, Int8Cache, PagedCache, TransposedKeyCache
from latentserve.kernels.checks import Operands, checked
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
from latentserve.kernels.ops import Result, counted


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
        self.rounder = Rounder(self.launch)
        self.calibrator = self.rounder if self.quantization == "int4" else None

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
            rounded = (self.rounder.nearest(matrix, quantization) for matrix in matrices)
            return self.pack_blocks(rounded, count, gated=gated, bias=bias)
        first = next(matrices := iter(matrices))
        format = Floats(self.dtype, self.dtype, self.pairs)
        if exact or self.dtype == torch.float32:
            format = Floats(first.dtype if first.itemsize == 2 else torch.float32, torch.float32)
        return packing.pack(chain([first], matrices), count, format, self.arena, gated, bias)

    @checked
    def pack(self, matrix: Matrix, *, exact: bool = False) -> Packed:
        return self._pack([matrix.values], None, self.quantization, matrix.gated, matrix.bias, exact)

    @checked
    def pack_sensitive(self, matrix: Matrix) -> Packed:
        return self._pack([matrix.values], None, self.quantization and "int8", matrix.gated, matrix.bias)

    def pack_stack(
        self, matrices: Iterable[Tensor], count: int, *, gated: Gate | bool = False, bias: Tensor | None = None
    ) -> Packed:
        matrices = Operands("pack_stack", self.plain_torch).pack_stack(matrices, count)
        return self._pack(matrices, count, self.quantization, gated, bias)

    def pack_blocks(
        self, matrices: Iterable[Blocks], count: int | None, *, gated: Gate | bool = False, bias: Tensor | None = None
    ) -> Packed:
        first = next(matrices := Operands("pack_blocks", self.plain_torch).pack_blocks(matrices, count))
        format = Fp8Records(first.form, self.dtype, self.pairs) if first.form.fp8 else Records(first.form)
        return packing.pack(chain([first], matrices), count, format, self.arena, gated, bias)

    def pack_heads(self, weight: Tensor) -> Packed:
        # These are a small part of the weights, and every score passes through them, so they are not quantised.
        return self._pack(
            Operands("pack_heads", self.plain_torch).pack_stack(weight.mT, len(weight)), len(weight), None
        )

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

    def result(self, out: Tensor | None, dtype: torch.dtype, *shape: int) -> Tensor:
        return self.empty(*shape, dtype=dtype) if out is None else out

    def launch_settings(self, kernel: str, heads: int, rank: int, rope_width: int) -> dict[str, Any]:
        settings: dict[str, Any] = {"threads": self.threads, "lanes": target.REGISTER_LANES}
        if kernel in ("attend", "attend_grouped", "attend_expanded"):
            together = 1 if kernel == "attend_expanded" else min(heads, head_groups.MAX_HEADS)
            settings |= {"q_tile": attend.ROWS // together, "kv_tile": attend.KV_TILE}
            settings["split"] = attend.KV_TILE * attend.TILES_IN_SPLIT
        elif kernel in ("linear", "project_k_thd", "project_v_htr", "experts"):
            settings |= {"block_rows": matmul.BLOCK_ROWS, "slab": target.SLAB, "bf16_dot": self.pairs}
        return settings

    @prepared
    @checked
    def embed(self, token_ids: Tensor, weight: Packed, *, out: Tensor | None = None) -> Tensor:
        out = self.result(out, torch.float32, len(token_ids), weight.shape[-1])
        return embed(self.launch, token_ids, weight, out)

    @prepared
    @checked
    def linear(
        self,
        x: Tensor,
        weight: Packed,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        out = self.result(out, x.dtype, len(x), weight.outputs)
        return matmul.matmul(self.launch, x, weight, out, norm=norm, residual=residual)

    @checked
    def low_rank(self, x: Tensor, bank: Bank, adapters: Tensor, total: Tensor) -> Tensor:
        return low_rank(self.launch, x, bank, adapters, total)

    @checked
    def norm(self, x: Tensor, norm: Norm, *, out: Tensor | None = None) -> Tensor:
        return rows.norm(self.launch, x, norm, self.result(out, x.dtype, *x.shape))

    @checked
    def log_softmax(self, logits: Tensor, *, out: Tensor | None = None) -> LogProbs:
        return rows.log_softmax(self.launch, logits, self.result(out, logits.dtype, *logits.shape))

    @checked
    def lay_out(self, seats: Seats, seated: Tensor, batch: Batch) -> None:
        layout.lay_out(self.launch, seats, seated, batch)

    @checked
    def sample(self, logits: Tensor, logprobs: LogProbs, samplers: Samplers, places: Places, most: int) -> Tensor:
        return sampling.sample(self.launch, logits, logprobs, samplers, places, most)

    @checked
    def scale(
        self, x: Tensor, factor: float = 1.0, *, residual: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        return elementwise.scale(self.launch, x, factor, residual, self.result(out, x.dtype, *x.shape))

    @checked
    def gate(self, x: Tensor, up: Tensor, gate: Gate, *, out: Tensor | None = None) -> Tensor:
        return elementwise.gate(self.launch, x, up, gate, self.result(out, x.dtype, *x.shape))

    @checked
    def gelu(self, x: Tensor, *, out: Tensor | None = None) -> Tensor:
        return elementwise.gelu(self.launch, x, self.result(out, x.dtype, *x.shape))

    @checked
    def modulate(self, x: Tensor, by: Tensor, *, sigmoid: bool = False, out: Tensor | None = None) -> Tensor:
        return elementwise.modulate(self.launch, x, by, sigmoid, self.result(out, x.dtype, *x.shape))

    @checked
    def cap(self, x: Tensor, limit: float, *, out: Tensor | None = None) -> Tensor:
        return elementwise.cap(self.launch, x, limit, self.result(out, x.dtype, *x.shape))

    @checked
    def scale_by_position(
        self, x: Tensor, gains: Tensor, period: int, positions: Tensor, *, out: Tensor | None = None
    ) -> Tensor:
        return elementwise.scale_by_position(
            self.launch, x, gains, period, positions, self.result(out, x.dtype, *x.shape)
        )

    @checked
    def rotate(self, x: Tensor, rope: Rope, positions: Tensor, *, out: Tensor | None = None) -> Tensor:
        return rope_kernels.rotate(self.launch, x, rope, positions, self.result(out, x.dtype, *x.shape))

    @checked
    def scatter(self, rows: Tensor, slots: Tensor, cache: PagedCache) -> None:
        cache_write.scatter(self.launch, rows, slots, cache)

    @checked
    def write_cache(self, kv: Tensor, norm: Norm, rope: Rope, positions: Tensor, slots: Tensor, cache: Tensor) -> None:
        cache_write.write_cache(self.launch, kv, norm, rope, positions, slots, cache)

    @prepared
    @checked
    def project_k_thd(self, q_nope: Tensor, w_k: Packed, *, out: Tensor | None = None) -> Tensor:
        out = self.result(out, q_nope.dtype, len(q_nope), w_k.shape[0], w_k.outputs)
        return matmul.matmul(self.launch, q_nope, w_k, out)

    @prepared
    @checked
    def project_v_htr(self, mixed: Tensor, w_v: Packed, *, out: Tensor | None = None) -> Tensor:
        out = self.result(out, mixed.dtype, len(mixed), w_v.shape[0], w_v.outputs)
        return matmul.matmul(self.launch, mixed, w_v, out)

    @counted
    def mask_to_bias(
        self,
        visible: Tensor,
        shape: tuple[int, int, int, int],
        dtype: torch.dtype = torch.float32,
        *,
        max_programs: int = MAX_PROGRAMS,
    ) -> Tensor:
        return rows.mask_to_bias(self.launch, broadcast_mask(visible, shape), dtype, max_programs)

    @checked
    def attend_grouped(
        self,
        q_latent: Tensor | None,
        q_rope: Tensor,
        cache: PagedCache,
        batch: Batch,
        scale: float,
        groups: int,
        *,
        window: int | None = None,
        indices: Tensor | None = None,
        support: Support | None = None,
        sink_logits: Tensor | None = None,
        lse: Tensor | None = None,
        probe: TileProbe | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        options: dict[str, Any] = {"window": window, "indices": indices, "lse": lse, "probe": probe}
        (tokens, heads, rope_width), width = q_rope.shape, cache.shape[2] // groups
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
        out = self.result(out, (q_rope if q_latent is None else q_latent).dtype, tokens, heads, rank)
        operands = (q_latent, q_rope), keys, values, needs, batch, scale
        return attend.attend(
            self.launch, *operands, paged=True, clamp=self.clamp, sink_logits=sink_logits, out=out, **options
        )

    @checked
    def attend_expanded(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        batch: Batch,
        scale: float,
        *,
        window: int | None = None,
        lse: Tensor | None = None,
        probe: TileProbe | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        _, heads, width = queries.shape
        needs = head_groups.declared(heads, keys.shape[1], (0, width), values.shape[2])
        out = self.result(out, queries.dtype, len(queries), heads, values.shape[2])
        operands = (None, queries), keys[:, None], values[:, None], needs, batch, scale
        options: dict[str, Any] = {"window": window, "indices": None, "lse": lse, "probe": probe, "out": out}
        return attend.attend(self.launch, *operands, paged=False, clamp=self.clamp, **options)

    @checked
    def select_keys(
        self,
        queries: Tensor,
        head_weights: Tensor,
        cache: Tensor,
        batch: Batch,
        top_k: int,
        *,
        window: int | None = None,
    ) -> Tensor:
        return indexer.select_keys(self.launch, queries, head_weights, cache, batch, top_k, window)

    @checked
    def convolve(
        self, x: Tensor, taps: Tensor, states: Tensor, batch: Batch, *, bias: Tensor | None = None, silu: bool = False
    ) -> Tensor:
        return recurrence.convolve(self.launch, x, taps, states, batch, bias, silu)

    @checked
    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, forget: Tensor, write: Tensor, decay: Decay, states: Tensor, batch: Batch
    ) -> Tensor:
        return recurrence.delta_rule(self.launch, q, k, v, forget, write, decay, states, batch)

    @checked
    def route(self, logits: Tensor, router: Router) -> Routing:
        return experts.route(self.launch, logits, router)

    @checked
    def experts(
        self,
        x: Tensor,
        routing: Routing,
        gate_up: Packed,
        down: Packed,
        residual: Tensor | None,
        *,
        banks: ExpertBanks | None = None,
        rows_run: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        out = self.result(out, x.dtype, *x.shape)
        return experts.experts(self.launch, x, routing, gate_up, down, residual, banks, rows_run, out)
