"""The CPU backend: it packs weights for this processor, and runs its kernels on a thread pool."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from latentserve.kernels.backend import Backend, Result
from latentserve.kernels.batch import Batch
from latentserve.kernels.blocks import OWN_FORMS, Blocks
from latentserve.kernels.caches import IntegerCache, PagedCache
from latentserve.kernels.cpu import batch, elementwise, kv_cache, lora, moe, recurrence, sampler
from latentserve.kernels.cpu.attention import head_groups, indexer, paged
from latentserve.kernels.cpu.gemm import linear, packing
from latentserve.kernels.cpu.gemm.fp8 import Fp8Layout
from latentserve.kernels.cpu.gemm.packing import FloatLayout, Packed
from latentserve.kernels.cpu.gemm.quantize import input_statistics, quantize
from latentserve.kernels.cpu.gemm.records import IntegerLayout
from latentserve.kernels.cpu.runtime import target
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.runtime.prepared import PreparedCall, prepared, run_and_prepare
from latentserve.kernels.cpu.runtime.team import Team
from latentserve.kernels.dispatch import Shapes, kernels_in
from latentserve.kernels.file_blocks import Quantized
from latentserve.kernels.operands import Gate, Matrix
from latentserve.kernels.ops import Ops


class Quantizer:
    """Quantises matrices to our own int8 and int4, for any backend. It is also the `Calibrator` of int4."""

    def __init__(self, launch: Launcher) -> None:
        self.launch = launch

    def nearest(self, values: Tensor, quantization: str) -> Blocks:
        """Round each weight to the nearest level, with no calibration."""
        return quantize(self.launch, values, OWN_FORMS[quantization])

    def plain_backend(self) -> Backend:
        return CpuBackend("bfloat16", threads=self.launch.threads)

    def round(self, values: Tensor, samples: Tensor) -> Blocks:
        return quantize(self.launch, values, OWN_FORMS["int4"], input_statistics(self.launch, samples))


class CpuBackend(Backend):
    """A batch-invariant backend for x86 and Arm processors."""

    name = "cpu"
    kernels = kernels_in(batch, elementwise, indexer, kv_cache, linear, lora, moe, paged, recurrence, sampler)
    quantizations = ("int8", "int4")

    embed = prepared(Ops.embed)
    linear = prepared(Ops.linear)
    project_k_thd = prepared(Ops.project_k_thd)
    project_v_htr = prepared(Ops.project_v_htr)

    def __init__(self, dtype: str = "auto", *, team_class: type[Team] = Team, **options: Any) -> None:
        super().__init__(dtype, **options)
        self.pairs = target.BF16_DOT and self.dtype == torch.bfloat16  # whether weights are packed for the bf16 dot
        self.launch = Launcher(team_class(self.threads), self.calls)
        self.prepared: dict[Any, PreparedCall] = {}
        self.arena = packing.Arena()
        self.quantizer = Quantizer(self.launch)
        self.calibrator = self.quantizer if self.quantization == "int4" else None

    # Running ops

    def run_kernel(self, kernel: Callable[..., Any], arguments: dict[str, Any]) -> None:
        kernel(self.launch, **arguments)

    def step(self, forward: Callable[[Tensor, Batch], Result], token_ids: Tensor, batch: Batch) -> Result:
        return self.launch.step(forward, token_ids, batch)

    def call(self, function: Callable[..., Tensor], tensors: Sequence[Tensor | None], *settings: Hashable) -> Tensor:
        inputs = [tensor for tensor in tensors if tensor is not None]
        addresses = [tensor.data_ptr() for tensor in inputs]
        aliases = tuple(map(addresses.index, addresses))
        layouts = [None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]
        key = function, settings, aliases, *layouts
        if found := self.prepared.get(key):
            return found.run(self.launch, inputs)
        return run_and_prepare(self.launch, partial(function, self, *tensors, *settings), inputs, self.prepared, key)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.launch.empty(*shape, dtype=dtype)

    def launch_settings(self, kernel: str, heads: int, rank: int, rope_width: int) -> dict[str, Any]:
        settings: dict[str, Any] = {"threads": self.threads, "lanes": target.REGISTER_LANES}
        if kernel in ("attend", "attend_grouped", "attend_expanded"):
            heads_in_task = 1 if kernel == "attend_expanded" else min(heads, head_groups.MAX_HEADS)
            settings["q_tile"] = paged.ROWS // heads_in_task
            settings["kv_tile"] = paged.KV_TILE
            settings["split"] = paged.KV_TILE * paged.TILES_PER_SPLIT
        elif kernel in ("linear", "project_k_thd", "project_v_htr", "experts"):
            settings |= {"block_rows": linear.BLOCK_ROWS, "panel": target.PANEL, "bf16_dot": self.pairs}
        return settings

    # Packing weights

    def pack(self, matrix: Matrix, *, exact: bool = False) -> Packed:
        Shapes(self, "pack").matrix(matrix)
        return self._pack([matrix.values], None, None if exact else self.quantization, matrix.gated, matrix.bias, exact)

    def pack_sensitive(self, matrix: Matrix) -> Packed:
        Shapes(self, "pack_sensitive").matrix(matrix)
        return self._pack([matrix.values], None, self.quantization and "int8", matrix.gated, matrix.bias)

    def pack_stack(
        self, matrices: Iterable[Tensor], count: int, *, gated: Gate | bool = False, bias: Tensor | None = None
    ) -> Packed:
        return self._pack(Shapes(self, "pack_stack").stack(matrices, count), count, self.quantization, gated, bias)

    def pack_heads(self, weight: Tensor) -> Packed:
        # These are a small part of the weights, and every score passes through them, so they are not quantised.
        return self._pack(Shapes(self, "pack_heads").stack(weight.mT, len(weight)), len(weight), quantization=None)

    def pack_blocks(
        self,
        matrices: Iterable[Quantized],
        count: int | None,
        *,
        gated: Gate | bool = False,
        bias: Tensor | None = None,
    ) -> Packed:
        checked = Shapes(self, "pack_blocks").quantized_stack(matrices, count)
        first = next(checked)
        layout = Fp8Layout(first.form, self.dtype, self.pairs) if first.form.fp8 else IntegerLayout(first.form)
        return packing.pack(self.launch, chain([first], checked), count, layout, self.arena, gated, bias)

    pack_file_blocks = pack_blocks  # the same pass that fills the panels unpacks the structs

    def _pack(
        self,
        matrices: Iterable[Tensor],
        count: int | None,
        quantization: str | None,
        gated: Gate | bool = False,
        bias: Tensor | None = None,
        exact: bool = False,
    ) -> Packed:
        if quantization:
            quantized = (self.quantizer.nearest(matrix, quantization) for matrix in matrices)
            return self.pack_blocks(quantized, count, gated=gated, bias=bias)
        matrices = iter(matrices)
        first = next(matrices)
        if exact or self.dtype == torch.float32:
            layout = FloatLayout(stored=first.dtype if first.itemsize == 2 else torch.float32, inputs=torch.float32)
        else:
            layout = FloatLayout(stored=self.dtype, inputs=self.dtype, pairs=self.pairs)
        return packing.pack(self.launch, chain([first], matrices), count, layout, self.arena, gated, bias)

    def begin_load(self) -> None:
        self.arena = packing.Arena()

    def keep(self, tensor: Tensor) -> Tensor:
        return self.arena.take(*tensor.shape, dtype=tensor.dtype).copy_(tensor)

    def opened(self, weight: Packed) -> Packed:
        return weight.opened

    def unpack(self, weight: Packed) -> Matrix:
        return packing.unpack(weight)

    # Allocating KV caches

    def new_cache(self, pages: int, page_size: int, width: int) -> Tensor:
        # Rows that lay a power of two apart would all fall in a few sets of the processor's caches.
        gap = target.CACHE_LINE // self.dtype.itemsize if width * self.dtype.itemsize % 2048 == 0 else 0
        return super().new_cache(pages, page_size, width + gap)[..., :width]

    def new_grouped_cache(
        self, pages: int, page_size: int, groups: int, rank: int, rope_width: int, int8: bool = False
    ) -> PagedCache:
        """int16 takes the place of bf16: it is as small, more accurate, and faster to multiply."""
        if not int8 and self.dtype != torch.bfloat16:
            return super().new_grouped_cache(pages, page_size, groups, rank, rope_width)
        dtype = torch.int8 if int8 else torch.int16
        return IntegerCache.empty(pages, page_size, groups, rank, rope_width, dtype)
