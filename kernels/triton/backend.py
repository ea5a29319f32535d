"""The GPU backend, on Triton kernels. No call waits for the device, and no new sequence length recompiles a kernel."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

from latentserve.kernels.backend import Backend, Result
from latentserve.kernels.batch import Batch
from latentserve.kernels.blocks import Blocks
from latentserve.kernels.caches import PagedCache
from latentserve.kernels.dispatch import Shapes, kernels_in
from latentserve.kernels.operands import Gate, Matrix, Rope
from latentserve.kernels.recording import Recordings, run_without_torch_ops
from latentserve.kernels.triton import batch, elementwise, gemm, kv_cache, lora, moe, norm, recurrence, rope, sampler
from latentserve.kernels.triton import quantization as weights
from latentserve.kernels.triton.attention import expanded, indexer, paged
from latentserve.kernels.triton.runtime import policy
from latentserve.kernels.triton.runtime.interpreter import InterpretingLauncher
from latentserve.kernels.triton.runtime.launch import Graph, Launcher
from latentserve.kernels.triton.runtime.numerics import INTERPRETED


class TritonBackend(Backend):
    """A backend that runs on one NVIDIA GPU, with CUDA graphs, or else in Triton's interpreter."""

    name = "triton"
    kernels = kernels_in(
        batch, elementwise, expanded, gemm, indexer, kv_cache, lora, moe, norm, paged, recurrence, rope, sampler
    )
    quantizations = ("int8", "int4")
    graphs = True
    interpreted = bool(INTERPRETED)

    def __init__(self, dtype: str = "auto", **options: Any) -> None:
        super().__init__(dtype, **options)
        self.launch = self.connect()
        self.recordings = Recordings[Graph](self.calls)
        if self.quantization:  # weights are quantised on the host, so that they are the cpu backend's to the bit
            from latentserve.kernels.cpu.backend import CpuBackend

            host = CpuBackend(threads=self.threads, quantization=self.quantization)
            self.quantizer = host.quantizer
            self.calibrator = host.calibrator

    def connect(self) -> Launcher:
        """Choose the device, and return the launcher that starts kernels on it."""
        if self.interpreted:
            return InterpretingLauncher(policy.CARDS[90], self.dtype, self.device)
        try:
            torch.cuda.init()
        except (AssertionError, RuntimeError) as error:  # a build without CUDA asserts
            cause = " ".join(str(error).split()).rstrip(".")
            raise ValueError(
                f"The triton backend found no usable GPU ({cause}). It needs a card, and a driver for CUDA "
                f"{torch.version.cuda or 12}. Give it those, choose the cpu backend, or unset TRITON_INTERPRET."
            ) from error
        self.device = torch.device("cuda", torch.cuda.current_device())
        gpu = torch.cuda.get_device_properties(self.device)
        if gpu.major < 8:
            raise ValueError(
                f"The {gpu.name} has compute capability {gpu.major}.{gpu.minor}, and the triton backend needs "
                "8.0 or later. Choose the cpu backend."
            )
        shared_memory = triton.runtime.driver.active.utils.get_device_properties(self.device.index)["max_shared_mem"]
        card = policy.Card(10 * gpu.major + gpu.minor, shared_memory, gpu.multi_processor_count)
        return Launcher(card, self.dtype, self.device)

    @property
    def bytes_per_weight(self) -> float:
        return super().bytes_per_weight if self.quantization else self.dtype.itemsize

    def run_kernel(self, kernel: Callable[..., Any], arguments: dict[str, Any]) -> None:
        kernel(self.launch, **arguments)

    def step(self, forward: Callable[[Tensor, Batch], Result], token_ids: Tensor, batch: Batch) -> Result:
        if not (self.graphs and batch.bucketed):
            with self.launch.one_step():
                return forward(token_ids, batch)
        graph = self._graph(forward, token_ids, batch)
        graph.replay()
        return graph.result

    def capture(self, forward: Callable[[Tensor, Batch], Any], token_ids: Tensor, batch: Batch) -> None:
        self._graph(forward, token_ids, batch)

    def _graph(self, forward: Callable[[Tensor, Batch], Any], token_ids: Tensor, batch: Batch) -> Graph:
        """Return the CUDA graph for this batch's shape, capturing it if this is the first time."""
        capture = partial(self.launch.capture, partial(run_without_torch_ops, forward, token_ids, batch))
        with self.launch.one_step():
            return self.recordings.get(forward, batch, capture, token_ids.data_ptr())

    def rotate_and_scatter(
        self, queries: Tensor, rows: Tensor, rope: Rope, positions: Tensor, slots: Tensor, cache: PagedCache
    ) -> None:
        """Fuse the op's three launches, unless the rows must be quantised."""
        if not isinstance(cache, Tensor):
            super().rotate_and_scatter(queries, rows, rope, positions, slots, cache)
            return
        queries, keys = self.rotated_columns(queries, rows, rope, positions, slots, cache)
        self.calls["rotate_and_scatter"] += 1
        kv_cache.rotate_and_scatter(self.launch, queries, keys, rows, rope, positions, slots, cache)

    def launch_settings(self, kernel: str, heads: int, rank: int, rope_width: int) -> dict[str, Any]:
        if kernel not in ("attend", "attend_grouped"):
            return {}
        row = policy.key_blocks(rank, rope_width, latent_is_key=kernel == "attend")
        tiles = policy.paged_attention_config(self.launch.card, self.dtype.itemsize, heads, row)
        tiling = policy.paged_tiling(tiles, heads, row)
        return {
            "q_tile": tiling.q_tile,
            "kv_tile": tiles.block_n,
            "split": tiling.split,
            "rows": tiles.block_m,
            "warps": tiles.num_warps,
            "stages": tiles.num_stages,
        }

    def pack(self, matrix: Matrix, *, exact: bool = False) -> Matrix:
        Shapes(self, "pack").matrix(matrix)
        if self.quantization and not exact:
            return self._pack_quantized([matrix.values], None, self.quantization, matrix.gated, matrix.bias)
        return weights.pack(matrix, torch.float32 if exact else self.dtype, self.device)

    def pack_sensitive(self, matrix: Matrix) -> Matrix:
        Shapes(self, "pack_sensitive").matrix(matrix)
        if self.quantization:
            return self._pack_quantized([matrix.values], None, "int8", matrix.gated, matrix.bias)
        return self.pack(matrix)

    def pack_stack(
        self, matrices: Iterable[Tensor], count: int, *, gated: Gate | bool = False, bias: Tensor | None = None
    ) -> Matrix:
        matrices = Shapes(self, "pack_stack").stack(matrices, count)
        if self.quantization:
            return self._pack_quantized(matrices, count, self.quantization, gated, bias)
        return weights.pack_stack(matrices, count, gated, bias, self.dtype, self.device)

    def pack_blocks(
        self, matrices: Iterable[Blocks], count: int | None, *, gated: Gate | bool = False, bias: Tensor | None = None
    ) -> Matrix:
        matrices = Shapes(self, "pack_blocks").quantized_stack(matrices, count)
        return weights.pack_blocks(matrices, count, gated, bias, self.launch)

    def pack_heads(self, weight: Tensor) -> Matrix:
        matrices = Shapes(self, "pack_heads").stack(weight.mT, len(weight))
        return weights.pack_stack(matrices, len(weight), False, None, self.dtype, self.device)

    def _pack_quantized(
        self, matrices: Iterable[Tensor], count: int | None, quantization: str, gated: Gate | bool, bias: Tensor | None
    ) -> Matrix:
        quantized = (self.quantizer.nearest(matrix.cpu(), quantization) for matrix in matrices)
        return self.pack_blocks(quantized, count, gated=gated, bias=bias)

    def unpack(self, weight: Matrix) -> Matrix:
        return weight.dequantized() if isinstance(weight, weights.QuantizedMatrix) else weight
