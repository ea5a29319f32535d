"""Every op that a model may call, declared once: its signature, its checks and the shapes of its outputs.

Each backend has a kernel for each op: `reference/` in plain torch, `cpu/` in Numba, and `triton/`. `dispatch.py` binds
them, and `cases/` has example calls. Shapes use one legend throughout the project:

    B sequences     T query tokens    K keys, of all sequences    H heads    G groups of heads (KV heads)
    R latent rank   D query width without rope    E rope width    V value width
    C input channels    N output channels

Tensors are fp32, bf16 or fp16, and sums are fp32. A tensor may be any view whose last axis is contiguous. An op writes
into `out` if it is given, and otherwise returns a new tensor, of its first argument's type unless it says otherwise.
Operands that do not fit together raise `ValueError`, before a kernel could read past them. The values in index tensors
are trusted.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from latentserve.kernels.batch import MAX_PROGRAMS, Batch, broadcast_mask
from latentserve.kernels.caches import TRANSPOSED_PAGE_SIZE, Int8Cache, IntegerCache, PagedCache
from latentserve.kernels.dispatch import OPS, Axis, Op, Shapes, op
from latentserve.kernels.dispatch import Weight as Weight
from latentserve.kernels.low_rank import Bank, ExpertBanks
from latentserve.kernels.operands import (
    STRIP,
    TAPS,
    Decay,
    Gate,
    LogProbs,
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


class Ops(ABC):
    """What a forward pass sees. A `Backend` runs the ops, and an `Interceptor` stands in front of one."""

    device = torch.device("cpu")
    plain_torch = False  # whether its kernels take any strides and carry gradients, as only the reference's do

    @abstractmethod
    def dispatch(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one call of an op. Every op goes through here."""

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Allocate a buffer for ops to write. Within `Backend.step`, buffers must come from here."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    @property
    def free_rows(self) -> int:
        """The batch size up to which a step is bound by memory bandwidth, and so takes about as long as for one token.

        On a CPU it is the rows of a GEMM's register tile, and on a GPU about the roofline's ridge point.
        """
        return 6 if self.device.type == "cpu" else 256

    # Embeddings, GEMMs and norms

    @op()
    def embed(self, token_ids: Tensor, weight: Weight, *, out: Tensor | None = None) -> Tensor:
        """Look up rows of a packed [N, C] matrix. token_ids [T] int32 -> [T, C] fp32."""
        shapes = Shapes(self, "embed")
        shapes.tensor("token_ids", token_ids, "T")
        shapes.fit("weight", weight.shape, "N", "C")
        return shapes.output(out, torch.float32, "T", "C")

    @op()
    def linear(
        self,
        x: Tensor,
        weight: Weight,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Compute residual + gate(norm(x) @ weight.T + bias). x [T, C], residual [T, N] -> [T, N].

        The packed weight carries any bias and gated activation. A gated one gives half as many outputs as it has rows.
        """
        shapes = Shapes(self, "linear")
        shapes.fit("weight", weight.shape, "N", "C")
        shapes.tensor("x", x, "T", "C")
        _check_norm(shapes, norm, "C")
        shapes.tensor("residual", residual, "T", weight.outputs)
        return shapes.output(out, x.dtype, "T", weight.outputs)

    @op(mutates=("total",), in_place=True)
    def low_rank(self, x: Tensor, bank: Bank, adapters: Tensor, total: Tensor) -> Tensor:
        """Add each token's LoRA delta to a GEMM's result, in place. adapters [T] int32 index the bank.

        x [T, C], or [T] int32 for an embedding, and total [T, N]; or x [T, H, C] and total [T, H, N]. Both are fp32.
        """
        shapes = Shapes(self, "low_rank")
        shapes.fit("bank", bank.shape, "H", "N", "C", "R")
        rows = ("T", "H") if x.ndim == 3 else ("T",)
        x_axes = (*rows, "C") if x.is_floating_point() else ("T",)
        shapes.tensor("x", x, *x_axes)
        shapes.tensor("adapters", adapters, "T")
        shapes.tensor("total", total, *rows, "N")
        return total

    @op()
    def norm(self, x: Tensor, norm: Norm, *, out: Tensor | None = None) -> Tensor:
        """Apply an RMSNorm or a LayerNorm. x [T, C] -> [T, C]. `out` may be `x`."""
        shapes = _check_alike(self, "norm", x=x)
        _check_norm(shapes, norm, "C")
        return shapes.output(out, x.dtype, "T", "C")

    # Elementwise ops. Each takes x [T, C], and `out` may be `x`.

    @op()
    def scale(
        self, x: Tensor, factor: float = 1.0, *, residual: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Compute residual + factor * x."""
        return _check_alike(self, "scale", x=x, residual=residual).output(out, x.dtype, "T", "C")

    @op()
    def gate(self, x: Tensor, up: Tensor, gate: Gate, *, out: Tensor | None = None) -> Tensor:
        """Apply a gated activation, such as SwiGLU, to gates x and up-projections [T, C] from separate GEMMs."""
        return _check_alike(self, "gate", x=x, up=up).output(out, x.dtype, "T", "C")

    @op()
    def gelu(self, x: Tensor, *, out: Tensor | None = None) -> Tensor:
        """Apply the exact GELU: x times the normal distribution's mass below x."""
        return _check_alike(self, "gelu", x=x).output(out, x.dtype, "T", "C")

    @op()
    def modulate(self, x: Tensor, by: Tensor, *, sigmoid: bool = False, out: Tensor | None = None) -> Tensor:
        """Compute x * by, or x * sigmoid(by). `by` is [T, C] or [T, 1]."""
        shapes = _check_alike(self, "modulate", x=x)
        shapes.tensor("by", by, "T", 1 if by.shape[-1] == 1 else "C")
        return shapes.output(out, x.dtype, "T", "C")

    @op()
    def cap(self, x: Tensor, limit: float, *, out: Tensor | None = None) -> Tensor:
        """Soft-cap logits: limit * tanh(x / limit)."""
        return _check_alike(self, "cap", x=x).output(out, x.dtype, "T", "C")

    @op()
    def scale_by_position(
        self, x: Tensor, gains: Tensor, period: int, positions: Tensor, *, out: Tensor | None = None
    ) -> Tensor:
        """Compute x * gains[position // period]. positions [T, 3] int32, of which the first column is read."""
        shapes = _check_alike(self, "scale_by_position", x=x)
        shapes.tensor("gains", gains, "periods")
        shapes.tensor("positions", positions, "T", 3)
        return shapes.output(out, x.dtype, "T", "C")

    # RoPE and the KV cache

    @op()
    def rotate(self, x: Tensor, rope: Rope, positions: Tensor, *, out: Tensor | None = None) -> Tensor:
        """Apply RoPE, leaving each pair in its place. x [T, H, E], positions [T] or [T, 3] int32. `out` may be `x`."""
        shapes = Shapes(self, "rotate")
        shapes.tensor("x", x, "T", "H", 2 * rope.axes.shape[0])
        _check_rope(shapes, rope, positions)
        return shapes.output(out, x.dtype, *x.shape)

    @op(mutates=("cache",))
    def scatter(self, rows: Tensor, slots: Tensor, cache: PagedCache) -> None:
        """Round rows [T, width] into the KV cache's slots [T]. A slot of -1 is skipped."""
        shapes = Shapes(self, "scatter")
        shapes.tensor("rows", rows, "T", "width")
        shapes.tensor("slots", slots, "T")
        _check_cache(shapes, cache, "page_size")

    @op(mutates=("cache",))
    def write_cache(
        self, kv: Tensor, norm: Norm, rope: Rope, positions: Tensor, slots: Tensor, cache: PagedCache
    ) -> None:
        """MLA's fused cache write: split kv [T, R + E], norm the latent, rotate the key and scatter both."""
        shapes = Shapes(self, "write_cache")
        _check_norm(shapes, norm, "R")
        shapes.tensor("kv", kv, "T", shapes.sizes["R"] + 2 * rope.axes.shape[0])
        _check_rope(shapes, rope, positions)
        if isinstance(cache, Int8Cache):
            raise shapes.refusal("an Int8Cache needs each row whole. Use write_cache_spliced.")
        shapes.tensor("slots", slots, "T")
        shapes.sizes["width"] = kv.shape[1]
        _check_cache(shapes, cache, "page_size")
        if isinstance(cache, IntegerCache):
            shapes.fit("the cache's groups and rank", (cache.groups, cache.rank), 1, "R")

    def write_cache_spliced(
        self, kv: Tensor, norm: Norm, rope: Rope, positions: Tensor, slots: Tensor, cache: PagedCache
    ) -> None:
        """The unfused `write_cache` (`--cache-write spliced`): three separate ops, each of which a trace can show."""
        rank = len(norm.weight)
        rows = self.empty(*kv.shape)
        self.norm(kv[:, :rank], norm, out=rows[:, :rank])
        self.rotate(kv[:, None, rank:], rope, positions, out=rows[:, None, rank:])
        self.scatter(rows, slots, cache)

    @op(mutates=("cache", "queries", "rows"), composite=True)
    def rotate_and_scatter(
        self, queries: Tensor, rows: Tensor, rope: Rope, positions: Tensor, slots: Tensor, cache: PagedCache
    ) -> None:
        """GQA's cache write: rotate queries [T, H, E] and the keys in rows [T, G * (R + E)] in place, and scatter rows.

        Each of G groups has a value and then a key, with R = E. Under partial RoPE, only a head's first columns rotate.
        """
        for heads in self.rotated_columns(queries, rows, rope, positions, slots, cache):
            self.rotate(heads, rope, positions, out=heads)
        self.scatter(rows, slots, cache)

    def rotated_columns(
        self, queries: Tensor, rows: Tensor, rope: Rope, positions: Tensor, slots: Tensor, cache: PagedCache
    ) -> tuple[Tensor, Tensor]:
        """Check the operands of `rotate_and_scatter`, and return views of what it rotates in the queries and keys."""
        shapes = Shapes(self, "rotate_and_scatter")
        shapes.tensor("queries", queries, "T", "H", "E")
        shapes.tensor("rows", rows, "T", "width")
        shapes.tensor("slots", slots, "T")
        _check_rope(shapes, rope, positions)
        _check_cache(shapes, cache, "page_size")
        head_width = queries.shape[2]
        rope_width = 2 * len(rope.axes)
        if rope_width > head_width or rows.shape[1] % (2 * head_width):
            raise shapes.refusal(
                f"heads of {head_width} do not fit rows of {rows.shape[1]} and a RoPE of {rope_width}."
            )
        keys = rows.unflatten(1, (rows.shape[1] // (2 * head_width), 2 * head_width))[..., head_width:]
        return queries[..., :rope_width], keys[..., :rope_width]

    # Attention

    @op()
    def project_k_thd(self, q_nope: Tensor, w_k: Weight, *, out: Tensor | None = None) -> Tensor:
        """Project MLA's queries into latent space. q_nope [T, H, D], w_k [H, D, R] -> [T, H, R]."""
        shapes = Shapes(self, "project_k_thd")
        shapes.fit("w_k", w_k.shape, "H", "R", "D")
        shapes.tensor("q_nope", q_nope, "T", "H", "D")
        return shapes.output(out, q_nope.dtype, "T", "H", "R")

    @op()
    def project_v_htr(self, mixed: Tensor, w_v: Weight, *, out: Tensor | None = None) -> Tensor:
        """Project MLA's attention output out of latent space. mixed [T, H, R], w_v [H, R, V] -> [T, H, V]."""
        shapes = Shapes(self, "project_v_htr")
        shapes.fit("w_v", w_v.shape, "H", "V", "R")
        shapes.tensor("mixed", mixed, "T", "H", "R")
        return shapes.output(out, mixed.dtype, "T", "H", "V")

    @op()
    def mask_to_bias(
        self,
        visible: Tensor,
        shape: tuple[int, int, int, int],
        dtype: torch.dtype = torch.float32,
        *,
        max_programs: int = MAX_PROGRAMS,
    ) -> Tensor:
        """Give 0 where `visible` is true, else `filter_value(dtype)`. visible broadcasts to shape = [B, H, Tq, Tk]."""
        shapes = Shapes(self, "mask_to_bias")
        shapes.last_tensor = broadcast_mask(visible, shape)
        return shapes.output(None, dtype, *shape)

    @op(mutates=("lse", "probe"), composite=True)
    def attend(
        self, q_latent: Tensor, q_rope: Tensor, cache: PagedCache, batch: Batch, scale: float, **options: Any
    ) -> Tensor:
        """MLA's absorbed attention, which is `attend_grouped` with one group: a cache row is the key of every head."""
        return self.attend_grouped(q_latent, q_rope, cache, batch, scale, 1, **options)

    @op(mutates=("lse", "probe"), settings=("clamp",))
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
        """Paged attention. q_latent [T, H, R], q_rope [T, H, E], cache [pages, page_size, G * (R + E)] -> [T, H, R].

        A cache row holds a latent and a rope key for each group, and head h reads group `h * G // H`. The latent is
        the value and, if there is a `q_latent`, part of the key. Without one, this is grouped-query attention (GQA).

        The mask is `batch.visible_rows[window]`, and `batch.bias` is added to the scores. With `indices` from
        `select_keys`, only those keys are read. A `support` needs `groups` to be 1. `sink_logits` [H] fp32 are
        attention sinks: one more score in each row, whose value is zeros. `lse` [T, H] fp32 receives the natural
        log-sum-exp, and a `probe` records the tiles that are visited.

        A row that sees no key gives zeros, and an `lse` of -inf.
        """
        shapes = Shapes(self, "attend_grouped")
        shapes.sizes["T"] = sum(batch.q_lens)
        shapes.tensor("q_rope", q_rope, "T", "H", "E")
        shapes.tensor("q_latent", q_latent, "T", "H", "R")
        _check_cache(shapes, cache, batch.page_size)
        _check_groups(shapes, groups)
        rank = shapes.sizes.setdefault("R", max(1, cache.shape[2] // groups - q_rope.shape[2]))
        shapes.fit("cache", cache.shape, "pages", batch.page_size, groups * (rank + q_rope.shape[2]))
        if not isinstance(cache, Tensor):
            shapes.fit("the cache's groups and rank", (cache.groups, cache.rank), groups, rank)
        if isinstance(cache, IntegerCache) and cache.transposed:
            cuts_pages = probe and probe.kv_tile % TRANSPOSED_PAGE_SIZE
            if q_latent is not None or indices is not None or cuts_pages:
                raise shapes.refusal("a transposed cache is read by whole pages, with no q_latent. Use new_cache.")
        if support:
            shapes.fit("support.keys", support.keys.shape, "H", cache.shape[2])
            shapes.fit("support.values", support.values.shape, "H", "R")
            shapes.fit("groups, with a support,", (groups,), 1)
        shapes.tensor("indices", indices, "T", "top_k")
        shapes.tensor("sink_logits", sink_logits, "H")
        shapes.tensor("lse", lse, "T", "H")
        _check_mask(shapes, batch, window)
        _check_probe(shapes, probe, batch, indices)
        return shapes.output(out, (q_rope if q_latent is None else q_latent).dtype, "T", "H", "R")

    @op(mutates=("lse", "probe"), settings=("clamp",))
    def attend_expanded(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        batch: Batch,
        scale: float,
        *,
        q_latent: Tensor | None = None,
        window: int | None = None,
        softcap: float | None = None,
        sink_logits: Tensor | None = None,
        lse: Tensor | None = None,
        probe: TileProbe | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Attention without pages. queries [T, H, D + E], keys [K, G, D + E], values [K, G, V] -> [T, H, V].

        If the sequences are equally long, an operand may instead have an axis for them, as in queries [B, T / B, H, D].

        With a `q_latent` [T, H, V], a value is also part of its key, as in absorbed MLA and FlashAttention-3's `qv`.
        Otherwise a `softcap` may turn each scaled score into `softcap * tanh(score / softcap)`, before the bias is
        added. The other options are those of `attend_grouped`.
        """
        shapes = Shapes(self, "attend_expanded")
        _check_sequences(shapes, "queries", queries, batch.q_lens, "H", "width")
        _check_sequences(shapes, "keys", keys, batch.kv_lens, "G", "width")
        _check_sequences(shapes, "values", values, batch.kv_lens, "G", "V")
        if q_latent is not None:
            _check_sequences(shapes, "q_latent", q_latent, batch.q_lens, "H", "V")
        if keys.dtype != values.dtype:
            raise shapes.refusal(f"the keys are {keys.dtype} and the values {values.dtype}. Give them one type.")
        if softcap is not None and (q_latent is not None or not 0 < softcap < math.inf):
            raise shapes.refusal(f"softcap is {softcap}, but must be above 0, finite, and without a q_latent.")
        num_tokens = sum(batch.q_lens)
        _check_groups(shapes, shapes.sizes["G"])
        shapes.tensor("sink_logits", sink_logits, "H")
        shapes.tensor("lse", lse, num_tokens, "H")
        _check_mask(shapes, batch, window)
        _check_probe(shapes, probe, batch, None)
        return shapes.output(out, queries.dtype, num_tokens, "H", "V")

    @op()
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
        """The sparse-attention indexer. queries [T, Hi, Di], head_weights [T, Hi], cache [pages, page_size, Di].

        A key scores `sum_h w_h * Hi ** -0.5 * relu(Di ** -0.5 * q_h . k)`. Returns [T, top_k] int32: each token's
        best visible keys, numbered within its sequence, in rising order, and then -1s. Ties go to the lower index.
        """
        shapes = Shapes(self, "select_keys")
        shapes.tensor("queries", queries, sum(batch.q_lens), "Hi", "Di")
        shapes.tensor("head_weights", head_weights, len(queries), "Hi")
        shapes.tensor("cache", cache, "pages", batch.page_size, "Di")
        _check_mask(shapes, batch, window)
        return shapes.output(None, torch.int32, len(queries), top_k)

    # Recurrent layers. The state indices in `batch.moves` say which of the S fp32 states each token reads and writes.

    @op(mutates=("states",))
    def convolve(
        self, x: Tensor, taps: Tensor, states: Tensor, batch: Batch, *, bias: Tensor | None = None, silu: bool = False
    ) -> Tensor:
        """A causal depthwise convolution with taps [4, C], oldest first. x [T, C], states [S, 3, C] -> [T, C]."""
        shapes = Shapes(self, "convolve")
        shapes.tensor("x", x, sum(batch.q_lens), "C")
        shapes.tensor("taps", taps, TAPS, "C")
        shapes.tensor("bias", bias, "C")
        _check_states(shapes, states, batch, TAPS - 1, "C")
        return shapes.output(None, x.dtype, *x.shape)

    @op(mutates=("states",))
    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, forget: Tensor, write: Tensor, decay: Decay, states: Tensor, batch: Batch
    ) -> Tensor:
        """The gated delta rule. q and k [T, G, D], v [T, H, V], forget [T, H, 1 or D], write [T, H] -> [T, H, V].

        `forget` and `write` are the logits of the forget gate (alpha) and the write gate (beta). Head h has a state
        matrix M [D, V], and reads group `h * G // H` of q and k, which are L2-normalised. For each token:

            M *= exp(-rate * softplus(forget + bias))
            M += outer(k, sigmoid(write) * (v - k @ M))
            result = q @ M / sqrt(D)

        `states` [S, H, ceil(V / 16), D, 16] holds the matrices in strips of columns.
        """
        shapes = Shapes(self, "delta_rule")
        shapes.tensor("q", q, sum(batch.q_lens), "G", "D")
        shapes.tensor("k", k, *q.shape)
        shapes.tensor("v", v, len(q), "H", "V")
        _check_groups(shapes, q.shape[1])
        shapes.tensor("forget", forget, len(q), "H", 1 if forget.shape[-1] == 1 else "D")
        shapes.tensor("write", write, len(q), "H")
        shapes.tensor("decay.rates", decay.rates, "H")
        shapes.tensor("decay.bias", decay.bias, *forget.shape[1:])
        _check_states(shapes, states, batch, "H", -(-v.shape[2] // STRIP), "D", STRIP)
        return shapes.output(None, q.dtype, *v.shape)

    # Mixture of experts (MoE)

    @op()
    def route(self, logits: Tensor, router: Router) -> Routing:
        """Choose each token's experts and their weights. logits [T, experts] fp32."""
        shapes = Shapes(self, "route")
        shapes.tensor("logits", logits, "T", "experts")
        shapes.tensor("router.bias", router.bias, "experts")
        shapes.tensor("router.gains", router.gains, "experts")
        group_size, left_over = divmod(logits.shape[1], router.groups)
        if left_over or router.top_groups > router.groups or router.top_k > group_size * router.top_groups:
            chosen = f"{router.top_k} in {router.top_groups} of {router.groups} groups"
            raise shapes.refusal(f"the router cannot choose {chosen} from {logits.shape[1]} experts.")
        return Routing(
            experts=shapes.output(None, torch.int32, "T", router.top_k),
            weights=shapes.output(None, _at_least_fp32(logits), "T", router.top_k),
        )

    @op(mutates=("rows_run",))
    def experts(
        self,
        x: Tensor,
        routing: Routing,
        gate_up: Weight,
        down: Weight,
        residual: Tensor | None,
        *,
        banks: ExpertBanks | None = None,
        rows_run: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Add to the residual the weighted outputs of each token's experts, in the routing's order. x [T, C] -> [T, C].

        Tokens are grouped by expert. `rows_run` [experts] int32 receives the number of rows that each expert ran.
        `banks` add LoRA deltas to the two GEMMs as `low_rank` does, the first before its gate.
        """
        shapes = Shapes(self, "experts")
        shapes.fit("gate_up", gate_up.shape, "experts", 2 * gate_up.outputs, "C")
        shapes.fit("down", down.shape, "experts", "C", gate_up.outputs)
        shapes.tensor("x", x, "T", "C")
        shapes.tensor("residual", residual, "T", "C")
        shapes.tensor("routing.experts", routing.experts, "T", "top_k")
        shapes.tensor("routing.weights", routing.weights, "T", "top_k")
        shapes.tensor("rows_run", rows_run, "experts")
        if banks:
            shapes.tensor("banks.adapters", banks.adapters, "T")
            for bank, weight in ((banks.gate_up, gate_up), (banks.down, down)):
                if bank:
                    shapes.fit("a bank", bank.shape[:3], *weight.shape)
        return shapes.output(out, x.dtype, "T", "C")

    # Preparing a step's inputs, and sampling from its logits

    @op(mutates=("batch",))
    def lay_out(self, seats: Seats, seated: Tensor, batch: Batch) -> None:
        """Fill in the batch's `page_table`, `slots` and `visible_rows` on the device, as `Batch.build` would.

        seated [B] int32 gives each sequence's `req_index`, its row in `seats`. A sequence with no keys only pads the
        batch, and writes nothing.
        """
        shapes = Shapes(self, "lay_out")
        shapes.tensor("seated", seated, len(batch.q_lens))
        shapes.fields(
            "seats", seats, "max_num_seqs", pages=("max_num_seqs", "M"), mask_rows=("max_num_seqs", "keys", 2)
        )

    @op()
    def log_softmax(self, logits: Tensor, *, out: Tensor | None = None) -> LogProbs:
        """Compute logprobs, and each row's argmax. logits [T, N] fp32. `out` may be `logits`."""
        shapes = Shapes(self, "log_softmax")
        shapes.tensor("logits", logits, "T", "N")
        return LogProbs(
            values=shapes.output(out, logits.dtype, "T", "N"),
            best=shapes.output(None, torch.int32, "T"),
            best_values=shapes.output(None, _at_least_fp32(logits), "T"),
        )

    @op()
    def sample(self, logits: Tensor, logprobs: LogProbs, samplers: Samplers, places: Places, most: int) -> Tensor:
        """Sample a token for each row of logits [T, N] fp32, which it may overwrite.

        `samplers` has each sequence's sampling parameters, and `places` each row's metadata. `most` is the largest
        number of top logprobs that any row may ask for (vLLM's `max_num_logprobs`).

        The logit bias, the penalties and the grammar's bitmask come first. Next are temperature, top-k, top-p and
        min-p, with ties to the lower id. The row's draw picks from the remaining tokens' cumulative mass, in id order.

        Returns [T, 1 + most, 2] int32: the token, and then up to `most` top logprobs by rising id. Each entry is a
        token id and the fp32 bits of its value in `logprobs.values`. An unused entry is (-1, 0), as is the first when
        no token is allowed. A row of NaN gives `logprobs.best` alone.
        """
        shapes = Shapes(self, "sample")
        shapes.tensor("logits", logits, "T", "N")
        shapes.tensor("logprobs.values", logprobs.values, "T", "N")
        shapes.tensor("logprobs.best", logprobs.best, "T")
        shapes.tensor("logprobs.best_values", logprobs.best_values, "T")
        per_request = "max_num_seqs"
        shapes.fields("samplers", samplers, per_request, history=(per_request, "tokens"), bias=(per_request, "N"))
        shapes.fields("places", places, "T", allowed=("rows", -(-logits.shape[1] // 32)))
        return shapes.output(None, torch.int32, "T", 1 + most, 2)


KERNELS = tuple(OPS)  # the ops' names


def _at_least_fp32(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def _check_alike(ops: Ops, name: str, **tensors: Tensor | None) -> Shapes:
    """Start the checks of an op whose tensors are all [T, C]."""
    shapes = Shapes(ops, name)
    for operand, tensor in tensors.items():
        shapes.tensor(operand, tensor, "T", "C")
    return shapes


def _check_norm(shapes: Shapes, norm: Norm | None, width: str) -> None:
    if norm:
        shapes.tensor("norm.weight", norm.weight, width)
        shapes.tensor("norm.bias", norm.bias, width)


def _check_rope(shapes: Shapes, rope: Rope, positions: Tensor) -> None:
    shapes.fit("rope.table", rope.table.shape, "positions", 2, rope.axes.shape[0])
    axes: tuple[Axis, ...] = ("T",) if positions.ndim == 1 else ("T", 3)
    shapes.fit("positions", positions.shape, *axes)


def _check_cache(shapes: Shapes, cache: PagedCache, page_size: Axis) -> None:
    if isinstance(cache, IntegerCache):
        shapes.fit("cache", cache.shape, "pages", page_size, "width")
    elif isinstance(cache, Int8Cache):
        shapes.tensor("cache", cache.codes, "pages", page_size, "width")
        shapes.tensor("cache.scales", cache.scales, "pages", page_size, "G", 2)
    else:
        shapes.tensor("cache", cache, "pages", page_size, "width")


def _check_sequences(shapes: Shapes, name: str, tensor: Tensor, lengths: tuple[int, ...], *axes: Axis) -> None:
    """Check a tensor of sequences that are packed along its first axis or, if they are equally long, stacked."""
    if tensor.ndim == len(axes) + 2 and len(set(lengths)) == 1:
        shapes.tensor(name, tensor, len(lengths), lengths[0], *axes)
    else:
        shapes.tensor(name, tensor, sum(lengths), *axes)


def _check_groups(shapes: Shapes, groups: int) -> None:
    if groups < 1 or shapes.sizes["H"] % groups:
        raise shapes.refusal(f"{shapes.sizes['H']} heads cannot be shared evenly among {groups} groups.")


def _check_mask(shapes: Shapes, batch: Batch, window: int | None) -> None:
    if window not in batch.visible_rows:
        raise shapes.refusal(f"the batch has no mask for window={window}. Name it in Batch.build's `windows`.")
    if batch.bias and batch.bias.heads - {shapes.sizes.get("H")}:
        raise shapes.refusal(f"a dense mask for {max(batch.bias.heads)} heads does not fit these queries.")


def _check_probe(shapes: Shapes, probe: TileProbe | None, batch: Batch, indices: Tensor | None) -> None:
    if not probe:
        return
    num_keys = max(batch.kv_lens) if indices is None else min(max(batch.kv_lens), indices.shape[1])
    q_tile = probe.q_tile if indices is None else 1
    num_q_tiles = sum(-(-length // q_tile) for length in batch.q_lens)
    needed = [num_q_tiles, -(-num_keys // probe.kv_tile), 2]
    if any(size < least for size, least in zip(probe.visits.shape, needed, strict=True)):
        raise shapes.refusal(f"probe.visits has shape {list(probe.visits.shape)}, and needs {needed}.")


def _check_states(shapes: Shapes, states: Tensor, batch: Batch, *axes: Axis) -> None:
    shapes.tensor("states", states, "S", *axes)
    if batch.moves is None:
        raise shapes.refusal("a recurrence can honour only a causal mask, or one of packed documents.")
    if len(states) < batch.states or not states.is_contiguous() or states.itemsize < 4:
        raise shapes.refusal(f"states must be contiguous fp32, with {batch.states} slots at least.")
