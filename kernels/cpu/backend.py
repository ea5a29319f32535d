"""The CPU backend: vectorised Numba kernels on a team of threads."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from latentserve.kernels.backend import Backend, Result, counted
from latentserve.kernels.batch import Batch
from latentserve.kernels.bias import MAX_PROGRAMS, broadcast_mask
from latentserve.kernels.cpu import attention, experts, head_groups, indexer, matmul, packing, rows, target
from latentserve.kernels.cpu import rope as rope_kernels
from latentserve.kernels.cpu.launcher import Launcher
from latentserve.kernels.cpu.packing import Format, Packed
from latentserve.kernels.operands import LogProbs, Matrix, Norm, Rope, Router, Routing, Support, TileProbe


class CpuBackend(Backend):
    name = "cpu"
    quantizations = ("int8",)

    def __init__(self, dtype: str = "auto", **options: Any) -> None:
        super().__init__(dtype, **options)
        self.inputs = torch.float32 if dtype == "auto" and not target.BF16_DOT else self.dtype
        self.pairs = target.BF16_DOT and self.inputs == torch.bfloat16
        self.launch = Launcher(self.threads)
        self.arena = packing.Arena()

    def format_for(self, given: torch.dtype, exact: bool, quantizable: bool) -> Format:
        if self.quantization and quantizable and not exact:
            return Format(torch.int8, torch.float32)
        if exact or self.inputs == torch.float32:
            return Format(given if given.itemsize == 2 else torch.float32, torch.float32)
        return Format(self.inputs, self.inputs, self.pairs)

    def pack(self, matrix: Matrix, *, exact: bool = False) -> Packed:
        format = self.format_for(matrix.values.dtype, exact, quantizable=True)
        return packing.pack([matrix.values], None, format, self.arena, matrix.gated, matrix.bias)

    def pack_stack(self, matrices: Iterable[Tensor], count: int, *, gated: bool = False) -> Packed:
        matrices = iter(matrices)
        first = next(matrices)
        format = self.format_for(first.dtype, exact=False, quantizable=True)
        return packing.pack(chain([first], matrices), count, format, self.arena, gated)

    def pack_heads(self, weight: Tensor) -> Packed:
        # These are a small part of the weights, and every score passes through them, so they are not quantised.
        format = self.format_for(weight.dtype, exact=False, quantizable=False)
        return packing.pack(weight.mT, len(weight), format, self.arena, gated=False)

    def unpack(self, weight: Packed) -> Matrix:
        return packing.unpack(weight)

    def new_cache(self, pages: int, page_size: int, width: int) -> Tensor:
        return (
            packing.on_huge_pages(pages * page_size * width * self.dtype.itemsize)
            .view(self.dtype)
            .view(pages, page_size, width)
        )

    def step(self, forward: Callable[[Tensor, Batch], Result], token_ids: Tensor, batch: Batch) -> Result:
        return self.launch.step(forward, token_ids, batch, self.calls)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.launch.empty(*shape, dtype=dtype)

    def result(self, out: Tensor | None, dtype: torch.dtype, *shape: int) -> Tensor:
        if out is not None and out.shape != shape:
            raise ValueError(f"`out` has shape {list(out.shape)}, and the result {list(shape)}.")
        return self.empty(*shape, dtype=dtype) if out is None else out

    def launch_settings(self, kernel: str, heads: int, rank: int, rope_width: int) -> dict[str, Any]:
        settings: dict[str, Any] = {"threads": self.threads, "lanes": target.LANES}
        if kernel in ("attend", "attend_expanded"):
            together = min(heads, head_groups.MAX_HEADS) if kernel == "attend" else 1
            settings |= {"q_tile": attention.ROWS // together, "kv_tile": attention.KV_TILE}
            settings["split"] = attention.KV_TILE * attention.TILES_IN_SPLIT
        elif kernel in ("linear", "project_k_thd", "project_v_htr", "experts"):
            settings |= {"block_rows": matmul.BLOCK_ROWS, "slab": packing.SLAB, "bf16_dot": self.pairs}
        return settings

    @counted
    def embed(self, token_ids: Tensor, weight: Packed, *, out: Tensor | None = None) -> Tensor:
        out = self.result(out, torch.float32, len(token_ids), weight.shape[-1])
        return matmul.embed(self.launch, token_ids, weight, out)

    @counted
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

    @counted
    def norm(self, x: Tensor, norm: Norm, *, out: Tensor | None = None) -> Tensor:
        return rows.norm(self.launch, x, norm, self.result(out, x.dtype, *x.shape))

    @counted
    def log_softmax(self, logits: Tensor, *, out: Tensor | None = None) -> LogProbs:
        return rows.log_softmax(self.launch, logits, self.result(out, logits.dtype, *logits.shape))

    @counted
    def rotate(self, x: Tensor, rope: Rope, positions: Tensor, *, out: Tensor | None = None) -> Tensor:
        return rope_kernels.rotate(self.launch, x, rope, positions, self.result(out, x.dtype, *x.shape))

    @counted
    def scatter(self, rows: Tensor, slots: Tensor, cache: Tensor) -> None:
        rope_kernels.scatter(self.launch, rows, slots, cache)

    @counted
    def write_cache(self, kv: Tensor, norm: Norm, rope: Rope, positions: Tensor, slots: Tensor, cache: Tensor) -> None:
        rope_kernels.write_cache(self.launch, kv, norm, rope, positions, slots, cache)

    @counted
    def project_k_thd(self, q_nope: Tensor, w_k: Packed, *, out: Tensor | None = None) -> Tensor:
        out = self.result(out, q_nope.dtype, len(q_nope), w_k.shape[0], w_k.outputs)
        return matmul.matmul(self.launch, q_nope, w_k, out)

    @counted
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

    @counted
    def attend(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: Tensor,
        batch: Batch,
        scale: float,
        *,
        window: int | None = None,
        indices: Tensor | None = None,
        support: Support | None = None,
        lse: Tensor | None = None,
        probe: TileProbe | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        (_, heads, rank), width = q_latent.shape, cache.shape[2]
        if rank + q_rope.shape[2] != width:
            raise ValueError(f"The queries are {rank} + {q_rope.shape[2]} wide, and the cache's rows {width}.")
        groups = head_groups.supported(support) if support else head_groups.whole_keys(heads, width, rank, shared=True)
        keys = cache.view(-1, 1, width).as_strided((len(cache) * cache.shape[1], 1, width), (width, 0, 1))
        out = self.result(out, q_latent.dtype, sum(batch.q_lens), heads, rank)
        options: dict[str, Any] = {"window": window, "indices": indices, "lse": lse, "probe": probe, "out": out}
        return attention.attend(
            self.launch, (q_latent, q_rope), keys, keys, groups, batch, scale, paged=True, clamp=self.clamp, **options
        )

    @counted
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
        groups = head_groups.whole_keys(heads, width, values.shape[2], shared=False)
        out = self.result(out, queries.dtype, sum(batch.q_lens), heads, values.shape[2])
        options: dict[str, Any] = {"window": window, "indices": None, "lse": lse, "probe": probe, "out": out}
        return attention.attend(
            self.launch,
            (queries, queries),
            keys,
            values,
            groups,
            batch,
            scale,
            paged=False,
            clamp=self.clamp,
            **options,
        )

    @counted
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

    @counted
    def route(self, logits: Tensor, router: Router) -> Routing:
        return experts.route(self.launch, logits, router)

    @counted
    def experts(
        self,
        x: Tensor,
        routing: Routing,
        gate_up: Packed,
        down: Packed,
        residual: Tensor,
        *,
        rows_run: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        out = self.result(out, x.dtype, *x.shape)
        return experts.experts(self.launch, x, routing, gate_up, down, residual, rows_run, out)
