"""Multi-head latent attention (MLA), as in DeepSeek-V2 and V3.

A token leaves one row in the KV cache, which all heads share: its normed latent c [R], then its rotated key k_rope [E].
`kv_b_proj` holds two matrices for each head, w_k [D, R] and w_v [V, R], that would expand the latent:

    key = [w_k @ c, k_rope]                value = w_v @ c

The *expanded* form computes those keys and values, and runs ordinary multi-head attention. The *absorbed* form, which
is the default, moves both matrices out of the loop over keys, and so attends over the cache's rows as they are:

    q_latent   = w_k.T @ q_nope                                   project_k_thd
    score_j    = scale * (q_latent . c_j + q_rope . k_rope_j)     attend
    out_latent = sum over j of softmax(score)_j * c_j             attend
    out        = w_v @ out_latent                                 project_v_htr

Shapes: T tokens, C hidden size, H heads, R `kv_lora_rank`, D `qk_nope_head_dim`, E `qk_rope_head_dim`, V `v_head_dim`.
"""

from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.backend import Backend
from latentserve.kernels.batch import Batch
from latentserve.kernels.caches import Int8Cache, PagedCache, read_rows
from latentserve.kernels.operands import Shape, Support
from latentserve.kernels.ops import Ops, Weight
from latentserve.model.layers.indexer import Indexer
from latentserve.model.layers.kv_cache import AttentionCache
from latentserve.model.layers.residual import BranchNorms, HiddenStates
from latentserve.model.layers.rope import RopeTables, apply_rope
from latentserve.model.spec import MLA_NORM_EPS, MlaSpec
from latentserve.model.weights.scope import WeightScope
from latentserve.model.weights.source import WeightSource, dequantized
from latentserve.model.weights.specs import LinearSpec, TensorShapes, WeightSpec, merged_linear


@dataclass(frozen=True)
class MlaOptions:
    """Alternative ways to compute MLA, which `--prefill-form` and `--cache-write` choose."""

    expanded: bool = False  # prompt chunks take the expanded form
    spliced: bool = False  # whether the cache write is unfused, as separate norm, rotate and scatter ops


DEFAULT_MLA_OPTIONS = MlaOptions()


class MlaAttention:
    """One layer's MLA, with its input norm and its residual connection.

    Projections that share an input are one GEMM. Their outputs are, in order and where the model has them:

        w_in, of the layer's input:   kv_a_proj_with_mqa | q_a_proj, or else q_proj | indexer.wk | indexer.weights_proj
        w_q, of the query latent:     q_b_proj | indexer.wq_b
    """

    def __init__(
        self, spec: MlaSpec, weights: WeightScope, norms: BranchNorms, ropes: RopeTables, options: MlaOptions
    ) -> None:
        heads, kv_lora_rank, nope_width, rope_width, value_width, _ = spec.shape
        q_lora_rank = spec.q_lora_rank
        hidden_size = weights.hidden_size
        norm_eps = spec.norm_eps or MLA_NORM_EPS
        self.spec = spec
        self.norms = norms
        self.spliced = options.spliced
        self.q_width = heads * (nope_width + rope_width)

        kv_a = weights.rows("kv_a_proj_with_mqa", kv_lora_rank + rope_width, spec.input_bias)
        q = weights.rows("q_b_proj" if q_lora_rank else "q_proj", self.q_width)
        from_input = [kv_a, weights.rows("q_a_proj", q_lora_rank, spec.input_bias) if q_lora_rank else q]
        from_q_latent = [q]
        if spec.indexer:
            from_input.append(weights.rows("indexer.wk", spec.indexer.width))
            from_input.append(weights.rows("indexer.weights_proj", spec.indexer.heads))
            from_q_latent.append(weights.rows("indexer.wq_b", spec.indexer.heads * spec.indexer.width))
        self.w_in = weights.merged(from_input, hidden_size)
        self.kv_norm = weights.norm("kv_a_layernorm", kv_lora_rank, eps=norm_eps)
        self.q_norm = weights.norm("q_a_layernorm", q_lora_rank, eps=norm_eps) if q_lora_rank else None
        self.w_q = weights.merged(from_q_latent, q_lora_rank) if q_lora_rank else None

        self.rope = ropes.rope(spec.rope)
        self.query_scaling = ropes.query_scaling(spec.query_scaling) if spec.query_scaling else None
        self.indexer = Indexer(spec.indexer, weights / "indexer", ropes, spec.window) if spec.indexer else None

        kv_b_rows = weights.rows("kv_b_proj", heads * (nope_width + value_width))
        kv_b = LinearSpec((kv_b_rows,), kv_lora_rank, precision="8 bits")
        q_proj = LinearSpec((q,), q_lora_rank or hidden_size)
        self.absorbed = weights.load(AbsorbedWeightsSpec(kv_b, q_proj, spec.shape, spec.rope.interleaved))
        self.w_kv_b = weights.load(kv_b) if options.expanded and spec.window is None else None
        self.w_o = weights.linear("o_proj", hidden_size, heads * value_width, spec.output_bias)

    def forward(self, ops: Ops, hidden: HiddenStates, batch: Batch, cache: AttentionCache) -> HiddenStates:
        """Compute x + attention(norm(x)). New tokens read their own keys back from the cache, like any others."""
        batch = batch.for_window(self.spec.window)
        projected = self.write_kv(ops, hidden.x, batch, cache)

        if q_lora_rank := self.spec.q_lora_rank:
            q = merged_linear(ops, projected[:, :q_lora_rank], self.w_q, self.q_norm)
        else:
            q = projected
        topk_indices = hidden.topk_indices  # a sparse layer with no indexer reuses the picks of an earlier layer
        if self.indexer:
            topk_indices = self.indexer.select(ops, q[:, self.q_width :], projected[:, q_lora_rank:], batch, cache)

        q = q[:, : self.q_width]
        if self.query_scaling:
            self.query_scaling.apply(ops, q, batch)
        q = q.unflatten(1, (self.spec.shape.heads, -1))
        apply_rope(ops, q[..., self.spec.shape.nope_width :], self.rope, batch)

        if self.w_kv_b is not None and max(batch.q_lens) > 1 and batch.adapters is None:
            out = self._attend_expanding_prompts(ops, q, batch, cache.rows)
        else:
            out = self._attend_absorbed(ops, q, batch, cache.rows, topk_indices)
        x = self.norms.project_and_add(ops, hidden.x, out.flatten(1), self.w_o)
        return hidden._replace(x=x, topk_indices=topk_indices)

    def write_kv(self, ops: Ops, x: Tensor, batch: Batch, cache: AttentionCache) -> Tensor:
        """Project x [T, C] by `w_in`, and write the tokens' rows to the KV cache. Returns `w_in`'s other outputs."""
        batch = batch.for_window(self.spec.window)
        projected = merged_linear(ops, x, self.w_in, self.norms.pre)
        row_width = self.spec.shape.row_width
        kv = projected[:, :row_width]
        rest = projected[:, row_width:]
        if self.spliced or isinstance(cache.rows, Int8Cache):  # no fused kernel writes that layout
            ops.write_cache_spliced(kv, self.kv_norm, self.rope, batch.positions, batch.slots, cache.rows)
        else:
            ops.write_cache(kv, self.kv_norm, self.rope, batch.positions, batch.slots, cache.rows)
        if self.indexer:
            self.indexer.write_keys(ops, rest[:, self.spec.q_lora_rank :], batch, cache)
        return rest

    def _attend_absorbed(
        self, ops: Ops, q: Tensor, batch: Batch, cache: PagedCache, topk_indices: Tensor | None = None
    ) -> Tensor:
        """Attend in latent space, over the cache's rows as they are. q [T, H, D + E] -> [T, H, V]."""
        w_k, w_v, support = self.absorbed
        spec = self.spec
        q_nope = q[..., : spec.shape.nope_width]
        q_rope = q[..., spec.shape.nope_width :]
        q_latent = ops.project_k_thd(q_nope, w_k)
        out_latent = ops.attend(
            q_latent, q_rope, cache, batch, spec.scale, window=spec.window, indices=topk_indices, support=support
        )
        return ops.project_v_htr(out_latent, w_v)

    def _attend_expanded(self, ops: Ops, q: Tensor, batch: Batch, cache: PagedCache) -> Tensor:
        """Expand every cached latent into each head's key and value, and attend. q [T, H, D + E] -> [T, H, V]."""
        heads, kv_lora_rank, nope_width, rope_width, value_width, _ = self.spec.shape
        latent, k_rope = read_rows(cache, batch.key_slots()).float().split([kv_lora_rank, rope_width], dim=1)
        kv = ops.linear(latent, self.w_kv_b).unflatten(1, (heads, -1))
        k_nope, v = kv.split([nope_width, value_width], dim=2)
        k = torch.cat([k_nope, k_rope[:, None].expand(-1, heads, -1)], dim=2)
        return ops.attend_expanded(q, k, v, batch, self.spec.scale)

    def _attend_expanding_prompts(self, ops: Ops, q: Tensor, batch: Batch, cache: PagedCache) -> Tensor:
        """Run prefill chunks expanded and decode tokens absorbed, as one query cannot repay expanding every key."""
        outputs = []
        first_sequence = 0
        first_token = 0
        for is_prefill, run in groupby(batch.q_lens, key=lambda q_len: q_len > 1):
            q_lens = list(run)
            sub_batch = batch.part(first_sequence, first_sequence + len(q_lens))
            queries = q[first_token : first_token + sum(q_lens)]
            if is_prefill:
                outputs.append(self._attend_expanded(ops, queries, sub_batch, cache))
            elif len(queries):
                outputs.append(self._attend_absorbed(ops, queries, sub_batch, cache))
            first_sequence += len(q_lens)
            first_token += len(queries)
        return torch.cat(outputs)


class AbsorbedWeights(NamedTuple):
    """The two halves of `kv_b_proj`, packed for the absorbed form."""

    w_k: Weight  # [H, D, R]
    w_v: Weight  # [H, R, V]
    support: Support | None


@dataclass(frozen=True)
class AbsorbedWeightsSpec(WeightSpec[AbsorbedWeights]):
    """Splits `kv_b_proj` by head into `w_k` and `w_v`."""

    kv_b: LinearSpec
    q_proj: LinearSpec  # read only for its zeros, which say which RoPE columns a head uses
    shape: Shape
    rope_interleaved: bool

    @property
    def tensors(self) -> TensorShapes:
        return self.kv_b.tensors

    def load(self, source: WeightSource, backend: Backend) -> AbsorbedWeights:
        kv_b = dequantized(next(self.kv_b.values(source))).unflatten(0, (self.shape.heads, -1))
        w_k, w_v = kv_b.split([self.shape.nope_width, self.shape.value_width], dim=1)
        w_q = dequantized(next(self.q_proj.values(source)))
        return AbsorbedWeights(backend.pack_heads(w_k), backend.pack_heads(w_v.mT), self._find_support(w_q, w_k, w_v))

    def _find_support(self, w_q: Tensor, w_k: Tensor, w_v: Tensor) -> Support | None:
        """Return the cache columns that each head uses, or None if every head uses all. w_k [H, D, R], w_v [H, V, R].

        In a model converted from GQA, a head's weights are zero outside its own group's columns, which a kernel skips.
        """
        rope_used = w_q.any(dim=1).unflatten(0, (self.shape.heads, -1))[:, self.shape.nope_width :]
        # A rotation mixes the two columns of a pair, so a head that uses either uses both.
        pair_axis = 2 if self.rope_interleaved else 1
        pairs = rope_used.unflatten(1, (-1, 2) if self.rope_interleaved else (2, -1))
        rope_used = pairs.any(dim=pair_axis, keepdim=True).expand_as(pairs).flatten(1)
        key_columns = torch.cat([w_k.any(dim=1), rope_used], dim=1)
        value_columns = w_v.any(dim=1)
        if key_columns.all() and value_columns.all():
            return None
        return Support(key_columns, value_columns)
