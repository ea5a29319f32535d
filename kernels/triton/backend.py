"""The contract, met with Triton kernels. No call waits for the device, and no length causes a compilation."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

from latentserve.kernels.backend import Backend
from latentserve.kernels.batch import MAX_PROGRAMS, Batch, broadcast_mask
from latentserve.kernels.blocks import Blocks
from latentserve.kernels.caches import PagedCache
from latentserve.kernels.checks import Operands, checked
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
from latentserve.kernels.recording import Recordings, guarded
from latentserve.kernels.triton import elementwise, recurrence
from latentserve.kernels.triton import quantization as weights
from latentserve.kernels.triton.attention.expanded import attend_expanded
from latentserve.kernels.triton.attention.indexer import select_keys
from latentserve.kernels.triton.attention.paged import attend
from latentserve.kernels.triton.batch import lay_out, mask_to_bias
from latentserve.kernels.triton.gemm import embed, linear, project
from latentserve.kernels.triton.kv_cache import scatter, write_cache
from latentserve.kernels.triton.lora import low_rank
from latentserve.kernels.triton.moe import route, run_experts
from latentserve.kernels.triton.norm import apply_norm
from latentserve.kernels.triton.rope import rotate
from latentserve.kernels.triton.runtime import policy
from latentserve.kernels.triton.runtime.interpreter import InterpretingLauncher
from latentserve.kernels.triton.runtime.launch import Graph, Launcher
from latentserve.kernels.triton.runtime.numerics import INTERPRETED
from latentserve.kernels.triton.sampler import log_softmax, sample


def _output(out: Tensor | None, like: Tensor, width: int | None = None) -> Tensor:
    """`out`, or a new tensor like the given one whose last axis may have another width."""
    if out is not None:
        return out
    return like.new_empty(like.shape if width is None else (*like.shape[:-1], width))


class TritonBackend(Backend):
    name = "triton"
    quantizations = ("int8", "int4")
    interpreted = bool(INTERPRETED)

    def __init__(self, dtype: str = "auto", **options: Any) -> None:
        super().__init__(dtype, **options)
        self.launch = self.connect()
        self.graphs, self.recordings = True, Recordings[Graph](self.calls)
        if self.quantization:  # on the host, so that the weights are the cpu backend's to the bit
            from latentserve.kernels.cpu.backend import CpuBackend

            host = CpuBackend(threads=self.threads, quantization=self.quantization)
            self.rounder, self.calibrator = host.rounder, host.calibrator

    def connect(self) -> Launcher:
        """Choose the device, and return what starts kernels on it."""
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
        facts = torch.cuda.get_device_properties(self.device)
        if facts.major < 8:
            raise ValueError(
                f"The {facts.name} has compute capability {facts.major}.{facts.minor}, and the triton backend needs "
                "8.0 or later. Choose the cpu backend."
            )
        shared_memory = triton.runtime.driver.active.utils.get_device_properties(self.device.index)["max_shared_mem"]
        return Launcher(policy.Card(10 * facts.major + facts.minor, shared_memory), self.dtype, self.device)

    @property
    def bytes_per_weight(self) -> float:
        return super().bytes_per_weight if self.quantization else self.dtype.itemsize

    def step(self, forward: Callable[[Tensor, Batch], Result], token_ids: Tensor, batch: Batch) -> Result:
        if not (self.graphs and batch.bucketed):
            return forward(token_ids, batch)
        graph = self._graph(forward, token_ids, batch)
        graph.replay()
        return graph.result

    def capture(self, forward: Callable[[Tensor, Batch], Any], token_ids: Tensor, batch: Batch) -> None:
        self._graph(forward, token_ids, batch)

    def _graph(self, forward: Callable[[Tensor, Batch], Any], token_ids: Tensor, batch: Batch) -> Graph:
        capture = partial(self.launch.capture, partial(guarded, forward, token_ids, batch))
        return self.recordings.get(forward, batch, capture, token_ids.data_ptr())

    def launch_settings(self, kernel: str, heads: int, rank: int, rope_width: int) -> dict[str, Any]:
        if kernel not in ("attend", "attend_grouped"):
            return {}
        row = policy.key_blocks(rank, rope_width, latent_is_key=kernel == "attend")
        tiles = policy.paged_attention_config(self.launch.card, self.dtype.itemsize, heads, row)
        return {
            "q_tile": policy.tokens_per_query_tile(tiles, heads),
            "kv_tile": tiles.block_n,
            "split": policy.TILES_PER_SPLIT * tiles.block_n,
            "rows": tiles.block_m,
            "warps": tiles.num_warps,
            "stages": tiles.num_stages,
        }

    @checked
    def pack(self, matrix: Matrix, *, exact: bool = False) -> Matrix:
        if self.quantization and not exact:
            return self._rounded([matrix.values], None, self.quantization, matrix.gated, matrix.bias)
        return weights.pack(matrix, torch.float32 if exact else self.dtype, self.device)

    @checked
    def pack_sensitive(self, matrix: Matrix) -> Matrix:
        if self.quantization:
            return self._rounded([matrix.values], None, "int8", matrix.gated, matrix.bias)
        return self.pack(matrix)

    def pack_stack(
        self, matrices: Iterable[Tensor], count: int, *, gated: Gate | bool = False, bias: Tensor | None = None
    ) -> Matrix:
        matrices = Operands("pack_stack", self.plain_torch).pack_stack(matrices, count)
        if self.quantization:
            return self._rounded(matrices, count, self.quantization, gated, bias)
        return weights.pack_stack(matrices, count, gated, bias, self.dtype, self.device)

    def pack_blocks(
        self, matrices: Iterable[Blocks], count: int | None, *, gated: Gate | bool = False, bias: Tensor | None = None
    ) -> Matrix:
        matrices = Operands("pack_blocks", self.plain_torch).pack_blocks(matrices, count)
        return weights.pack_blocks(matrices, count, gated, bias, self.dtype, self.device)

    def pack_heads(self, weight: Tensor) -> Matrix:
        matrices = Operands("pack_heads", self.plain_torch).pack_stack(weight.mT, len(weight))
        return weights.pack_stack(matrices, len(weight), False, None, self.dtype, self.device)

    def _rounded(
        self, matrices: Iterable[Tensor], count: int | None, quantization: str, gated: Gate | bool, bias: Tensor | None
    ) -> Matrix:
        rounded = (self.rounder.nearest(matrix.cpu(), quantization) for matrix in matrices)
        return self.pack_blocks(rounded, count, gated=gated, bias=bias)

    def unpack(self, weight: Matrix) -> Matrix:
        return weight.dequantized() if isinstance(weight, weights.QuantizedMatrix) else weight

    @checked
    def embed(self, token_ids: Tensor, weight: Matrix, *, out: Tensor | None = None) -> Tensor:
        out = self.empty(len(token_ids), weight.shape[1]) if out is None else out
        return embed(self.launch, token_ids, weight, out)

    @checked
    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        return linear(self.launch, x, weight, norm, residual, _output(out, x, weight.outputs))

    @checked
    def low_rank(self, x: Tensor, bank: Bank, adapters: Tensor, total: Tensor) -> Tensor:
        return low_rank(self.launch, x, bank, adapters, total)

    @checked
    def norm(self, x: Tensor, norm: Norm, *, out: Tensor | None = None) -> Tensor:
        return apply_norm(self.launch, x, norm, _output(out, x))

    @checked
    def log_softmax(self, logits: Tensor, *, out: Tensor | None = None) -> LogProbs:
        return log_softmax(self.launch, logits, _output(out, logits))

    @checked
    def lay_out(self, seats: Seats, seated: Tensor, batch: Batch) -> None:
        lay_out(self.launch, seats, seated, batch)

    @checked
    def sample(self, logits: Tensor, logprobs: LogProbs, samplers: Samplers, places: Places, most: int) -> Tensor:
        return sample(self.launch, logits, logprobs, samplers, places, most)

    @checked
    def scale(
        self, x: Tensor, factor: float = 1.0, *, residual: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        return elementwise.apply(self.launch, x, _output(out, x), factor=factor, residual=residual)

    @checked
    def gate(self, x: Tensor, up: Tensor, gate: Gate, *, out: Tensor | None = None) -> Tensor:
        return elementwise.apply(self.launch, x, _output(out, x), gate=gate, up=up)

    @checked
    def gelu(self, x: Tensor, *, out: Tensor | None = None) -> Tensor:
        return elementwise.apply(self.launch, x, _output(out, x), gelu=True)

    @checked
    def modulate(self, x: Tensor, by: Tensor, *, sigmoid: bool = False, out: Tensor | None = None) -> Tensor:
        return elementwise.apply(self.launch, x, _output(out, x), by=by, sigmoid=sigmoid)

    @checked
    def cap(self, x: Tensor, limit: float, *, out: Tensor | None = None) -> Tensor:
        return elementwise.apply(self.launch, x, _output(out, x), limit=limit)

    @checked
    def scale_by_position(
        self, x: Tensor, gains: Tensor, period: int, positions: Tensor, *, out: Tensor | None = None
    ) -> Tensor:
        return elementwise.apply(self.launch, x, _output(out, x), gains=gains, period=period, positions=positions)

    @checked
    def rotate(self, x: Tensor, rope: Rope, positions: Tensor, *, out: Tensor | None = None) -> Tensor:
        return rotate(self.launch, x, rope, positions, _output(out, x))

    @checked
    def scatter(self, rows: Tensor, slots: Tensor, cache: PagedCache) -> None:
        scatter(self.launch, rows, slots, cache)

    @checked
    def write_cache(self, kv: Tensor, norm: Norm, rope: Rope, positions: Tensor, slots: Tensor, cache: Tensor) -> None:
        write_cache(self.launch, kv, norm, rope, positions, slots, cache)

    @checked
    def project_k_thd(self, q_nope: Tensor, w_k: Matrix, *, out: Tensor | None = None) -> Tensor:
        return project(self.launch, q_nope, w_k, _output(out, q_nope, w_k.outputs))

    @checked
    def project_v_htr(self, mixed: Tensor, w_v: Matrix, *, out: Tensor | None = None) -> Tensor:
        return project(self.launch, mixed, w_v, _output(out, mixed, w_v.outputs))

    @counted
    def mask_to_bias(
        self,
        visible: Tensor,
        shape: tuple[int, int, int, int],
        dtype: torch.dtype = torch.float32,
        *,
        max_programs: int = MAX_PROGRAMS,
    ) -> Tensor:
        return mask_to_bias(self.launch, broadcast_mask(visible, shape), self.empty(*shape, dtype=dtype), max_programs)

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
        # `support` goes unused: the heads of a block share each key tile, so no column can be left out for one.
        out = _output(out, q_rope if q_latent is None else q_latent, cache.shape[2] // groups - q_rope.shape[2])
        operands = q_latent, q_rope, cache, batch, scale, groups
        options: dict[str, Any] = {"window": window, "indices": indices, "sink_logits": sink_logits}
        return attend(self.launch, *operands, **options, lse=lse, probe=probe, clamp=self.clamp, out=out)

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
        operands, out = (queries, keys, values, batch, scale), _output(out, queries, values.shape[2])
        return attend_expanded(self.launch, *operands, window=window, lse=lse, probe=probe, clamp=self.clamp, out=out)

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
        return select_keys(self.launch, queries, head_weights, cache, batch, top_k, window)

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
        return route(self.launch, logits, router)

    @checked
    def experts(
        self,
        x: Tensor,
        routing: Routing,
        gate_up: Matrix,
        down: Matrix,
        residual: Tensor | None,
        *,
        banks: ExpertBanks | None = None,
        rows_run: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        counts = self.empty(len(down.values), dtype=torch.int32) if rows_run is None else rows_run
        return run_experts(self.launch, x, routing, gate_up, down, residual, banks, counts, _output(out, x))
