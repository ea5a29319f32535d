"""Every kernel in plain torch, written to be read. Given float64 inputs, it works in float64.

torch's products change their order with the batch, so this backend is outside the same-bits promise.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from latentserve.kernels.backend import Backend
from latentserve.kernels.batch import MAX_PROGRAMS, Batch, broadcast_mask, filter_value
from latentserve.kernels.blocks import Blocks
from latentserve.kernels.caches import PagedCache, read_rows, write_rows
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
from latentserve.kernels.ops import counted
from latentserve.kernels.reference import attention, layout, recurrence, sampling
from latentserve.kernels.reference.low_rank import change


@dataclass(frozen=True, kw_only=True)
class InBlocks(Matrix):
    """A matrix or a stack that is widened each time that it is used. Its `values` have a shape and no memory."""

    matrices: tuple[Blocks, ...]


def plain(weight: Matrix) -> Matrix:
    if not isinstance(weight, InBlocks):
        return weight
    values = torch.stack([matrix.values() for matrix in weight.matrices]).view(weight.shape)
    return Matrix(values, weight.bias, weight.gated, weight.opened)


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def deliver(result: Tensor, like: Tensor, out: Tensor | None) -> Tensor:
    return result.to(like.dtype) if out is None else out.copy_(result)


def gated(g: Tensor, up: Tensor, gate: Gate) -> Tensor:
    g, up = g.clamp(max=gate.limit), up.clamp(-gate.limit, gate.limit)
    return g * torch.sigmoid(gate.slope * g + gate.cubic * g**3) * (up + gate.shift)


def multiply(x: Tensor, matrix: Matrix, added: Tensor | float = 0.0) -> Tensor:
    y = x @ plain(matrix).values.to(x.dtype).T + added
    if matrix.bias is not None:
        y = y + matrix.bias
    if matrix.gate:
        gates, up = y.chunk(2, dim=-1)
        y = gated(gates, up, matrix.gate)
    return y


def one_of(stack: Matrix, index: int) -> Matrix:
    values = stack.matrices[index].values() if isinstance(stack, InBlocks) else stack.values[index]
    return Matrix(values, None if stack.bias is None else stack.bias[index], stack.gated)


def normed(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is not None:
        x = x - x.mean(dim=-1, keepdim=True)
    y = x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + norm.eps) * norm.weight
    return y if norm.bias is None else y + norm.bias


def rotated(x: Tensor, rope: Rope, positions: Tensor) -> Tensor:
    places = positions[:, None] if positions.ndim == 1 else positions[:, rope.axes]
    frequencies = torch.arange(len(rope.axes), device=x.device)
    cos, sin = rope.table[places, 0, frequencies][:, None], rope.table[places, 1, frequencies][:, None]
    a, b = (x[..., 0::2], x[..., 1::2]) if rope.interleaved else x.chunk(2, dim=-1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1 if rope.interleaved else -2).flatten(-2)


def store_rows(rows: Tensor, slots: Tensor, cache: PagedCache) -> None:
    write_rows(rows[slots >= 0], slots[slots >= 0], cache)


def best(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


class ReferenceBackend(Backend):
    name = "reference"
    plain_torch = True

    @property
    def bytes_per_weight(self) -> float:
        return 4

    @checked
    def pack(self, matrix: Matrix, *, exact: bool = False) -> Matrix:
        bias = None if matrix.bias is None else wide(matrix.bias).to(self.device)
        return Matrix(wide(matrix.values).to(self.device), bias, matrix.gated)

    def pack_stack(
        self, matrices: Iterable[Tensor], count: int, *, gated: Gate | bool = False, bias: Tensor | None = None
    ) -> Matrix:
        return self.pack(Matrix(torch.stack(list(matrices)), bias, gated))

    def pack_blocks(
        self, matrices: Iterable[Blocks], count: int | None, *, gated: Gate | bool = False, bias: Tensor | None = None
    ) -> Matrix:
        """FP8 and NVFP4 keep their size, as the largest models come in them. Others are widened once, for speed."""
        first = next(matrices := Operands("pack_blocks", self.plain_torch).pack_blocks(matrices, count))
        matrices = chain([first], matrices)
        if not (first.form.fp8 or first.form.fp8_factors):
            return super().pack_blocks(matrices, count, gated=gated, bias=bias)
        kept = (
            matrix.with_parts({name: self.keep(part) for name, part in matrix.parts.items()}) for matrix in matrices
        )
        shape = first.shape if count is None else (count, *first.shape)
        bias = None if bias is None else self.keep(wide(bias))
        return InBlocks(torch.empty(shape, device="meta"), bias, gated, matrices=tuple(kept))

    def unpack(self, weight: Matrix) -> Matrix:
        return plain(weight)

    @checked
    def embed(self, token_ids: Tensor, weight: Matrix, *, out: Tensor | None = None) -> Tensor:
        rows = weight.matrices[0].rows(token_ids).values() if isinstance(weight, InBlocks) else weight.values[token_ids]
        return deliver(rows, rows, out)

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
        y = multiply(normed(wide(x), norm) if norm else wide(x), weight)
        return deliver(y if residual is None else residual + y, x, out)

    @checked
    def low_rank(self, x: Tensor, bank: Bank, adapters: Tensor, total: Tensor) -> Tensor:
        if total.ndim == 2:
            return total.add_(change(x, bank, adapters))
        for head in range(total.shape[1]):
            total[:, head] += change(x[:, head], bank, adapters, head)
        return total

    @checked
    def norm(self, x: Tensor, norm: Norm, *, out: Tensor | None = None) -> Tensor:
        return deliver(normed(wide(x), norm), x, out)

    @checked
    def log_softmax(self, logits: Tensor, *, out: Tensor | None = None) -> LogProbs:
        largest, values = logits.argmax(dim=-1).int(), logits.log_softmax(dim=-1)
        return LogProbs(deliver(values, logits, out), largest, values.amax(dim=-1))

    @checked
    def lay_out(self, seats: Seats, seated: Tensor, batch: Batch) -> None:
        layout.lay_out(seats, seated, batch)

    @checked
    def sample(self, logits: Tensor, logprobs: LogProbs, samplers: Samplers, places: Places, most: int) -> Tensor:
        return sampling.sample(logits, logprobs, samplers, places, most)

    @checked
    def scale(
        self, x: Tensor, factor: float = 1.0, *, residual: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        return deliver(factor * wide(x) + (0 if residual is None else residual), x, out)

    @checked
    def gate(self, x: Tensor, up: Tensor, gate: Gate, *, out: Tensor | None = None) -> Tensor:
        return deliver(gated(wide(x), wide(up), gate), x, out)

    @checked
    def gelu(self, x: Tensor, *, out: Tensor | None = None) -> Tensor:
        return deliver(wide(x) * (1 + torch.erf(wide(x) / math.sqrt(2))) / 2, x, out)

    @checked
    def modulate(self, x: Tensor, by: Tensor, *, sigmoid: bool = False, out: Tensor | None = None) -> Tensor:
        return deliver(wide(x) * (wide(by).sigmoid() if sigmoid else by), x, out)

    @checked
    def cap(self, x: Tensor, limit: float, *, out: Tensor | None = None) -> Tensor:
        return deliver(limit * torch.tanh(wide(x) / limit), x, out)

    @checked
    def scale_by_position(
        self, x: Tensor, gains: Tensor, period: int, positions: Tensor, *, out: Tensor | None = None
    ) -> Tensor:
        return deliver(wide(x) * gains[positions[:, :1] // period], x, out)

    @checked
    def rotate(self, x: Tensor, rope: Rope, positions: Tensor, *, out: Tensor | None = None) -> Tensor:
        return deliver(rotated(wide(x), rope, positions), x, out)

    @checked
    def scatter(self, rows: Tensor, slots: Tensor, cache: PagedCache) -> None:
        store_rows(rows, slots, cache)

    @checked
    def write_cache(self, kv: Tensor, norm: Norm, rope: Rope, positions: Tensor, slots: Tensor, cache: Tensor) -> None:
        latent, k_rope = wide(kv).tensor_split([len(norm.weight)], dim=-1)
        store_rows(torch.cat([normed(latent, norm), rotated(k_rope[:, None], rope, positions)[:, 0]], -1), slots, cache)

    @checked
    def project_k_thd(self, q_nope: Tensor, w_k: Matrix, *, out: Tensor | None = None) -> Tensor:
        return deliver(torch.einsum("thd,hrd->thr", wide(q_nope), w_k.values.to(wide(q_nope))), q_nope, out)

    @checked
    def project_v_htr(self, mixed: Tensor, w_v: Matrix, *, out: Tensor | None = None) -> Tensor:
        return deliver(torch.einsum("thr,hvr->thv", wide(mixed), w_v.values.to(wide(mixed))), mixed, out)

    @counted
    def mask_to_bias(
        self,
        visible: Tensor,
        shape: tuple[int, int, int, int],
        dtype: torch.dtype = torch.float32,
        *,
        max_programs: int = MAX_PROGRAMS,
    ) -> Tensor:
        hidden = ~broadcast_mask(visible, shape)
        return torch.zeros(shape, dtype=dtype, device=visible.device).masked_fill(hidden, filter_value(dtype))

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
        queries = wide(q_rope if q_latent is None else torch.cat([q_latent, q_rope], dim=-1))
        rows = read_rows(cache, batch.key_slots()).unflatten(1, (groups, -1)).to(queries.dtype)
        keys, values = rows[..., -queries.shape[-1] :], rows[..., : -q_rope.shape[-1]]
        mixed, totals = attention.attend(queries, keys, values, batch, scale, window, indices, probe, self.clamp)
        if sink_logits is not None:
            mixed, totals = mixed * torch.sigmoid(totals - sink_logits)[..., None], totals.logaddexp(sink_logits)
        if lse is not None:
            lse.copy_(totals)
        return deliver(mixed, q_rope if q_latent is None else q_latent, out)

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
        q = wide(queries)
        mixed, totals = attention.attend(q, keys.to(q), values.to(q), batch, scale, window, None, probe, self.clamp)
        if lse is not None:
            lse.copy_(totals)
        return deliver(mixed, queries, out)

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
        q = wide(queries)
        keys = cache.flatten(0, 1)[batch.key_slots()]
        return attention.select_keys(q, head_weights.to(q), keys.to(q), batch, top_k, window)

    @checked
    def convolve(
        self, x: Tensor, taps: Tensor, states: Tensor, batch: Batch, *, bias: Tensor | None = None, silu: bool = False
    ) -> Tensor:
        return recurrence.convolve(wide(x), taps, states, batch, bias, silu).to(x.dtype)

    @checked
    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, forget: Tensor, write: Tensor, decay: Decay, states: Tensor, batch: Batch
    ) -> Tensor:
        operands = wide(q), wide(k), wide(v), wide(forget), wide(write)
        return recurrence.delta_rule(*operands, decay, states, batch).to(q.dtype)

    @checked
    def route(self, logits: Tensor, router: Router) -> Routing:
        scores = logits.sigmoid() if router.scoring == "sigmoid" else logits.softmax(dim=-1)
        grouped = (scores + router.bias).unflatten(-1, (router.groups, -1))
        leaders = grouped.gather(-1, best(grouped, 2 if router.scoring == "sigmoid" else 1)).sum(dim=-1)
        closed = torch.ones_like(leaders, dtype=torch.bool).scatter(-1, best(leaders, router.top_groups), False)
        experts = best(grouped.masked_fill(closed[..., None], -math.inf).flatten(1), router.top_k)
        weights = scores.gather(-1, experts)
        if router.normalize:
            weights = weights / (weights.sum(dim=-1, keepdim=True) + 1e-20)
        return Routing(experts.int(), weights * router.scale * (1 if router.gains is None else router.gains[experts]))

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
        total = torch.zeros_like(wide(x)) if residual is None else wide(residual).clone()
        adapters, first, second = banks or (routing.experts, None, None)
        for expert in range(len(down.values)):
            tokens, places = torch.where(routing.experts == expert)
            if len(tokens):
                rows, own = wide(x[tokens]), adapters[tokens]
                inner = multiply(rows, one_of(gate_up, expert), change(rows, first, own, expert))
                results = multiply(inner, one_of(down, expert), change(inner, second, own, expert))
                total[tokens] += results * routing.weights[tokens, places, None]
            if rows_run is not None:
                rows_run[expert] = len(tokens)
        return deliver(total, x, out)
