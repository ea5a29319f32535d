"""Grouped-query attention (GQA), as in Llama. Multi-head and multi-query attention are its two extremes.

It runs on MLA's attention kernel, as latent attention with no `w_k` or `w_v`. A token's cache row has a group for each
KV head, in which the value takes the place of the latent, and the whole key takes that of the RoPE key:

    v_0 k_0 | v_1 k_1 | ... | v_G-1 k_G-1
"""

from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.operands import Norm
from latentserve.kernels.ops import Ops
from latentserve.model.layers.kv_cache import AttentionCache
from latentserve.model.layers.residual import BranchNorms, HiddenStates
from latentserve.model.layers.rope import RopeTables, apply_rope
from latentserve.model.spec import GqaSpec
from latentserve.model.weights.scope import WeightScope
from latentserve.model.weights.specs import LinearSpec, NormSpec, Rows, VectorSpec, merged_linear


class GqaAttention:
    """One layer's GQA, with its input norm and its residual connection."""

    def __init__(self, spec: GqaSpec, weights: WeightScope, norms: BranchNorms, ropes: RopeTables) -> None:
        self.spec = spec
        self.norms = norms
        self.heads = spec.shape.heads
        self.kv_heads = spec.shape.groups
        self.head_dim = spec.shape.value_width
        self.q_head_width = self.head_dim * (2 if spec.output_gate else 1)  # a gate's logits follow each query
        hidden_size = weights.hidden_size
        has_kv = spec.kv_source_layer is None

        q, k, v = self._qkv_rows(weights)
        self.w_q = weights.merged([q], hidden_size)
        self.w_kv = weights.load(LinearSpec((v, k), hidden_size, groups=self.kv_heads)) if has_kv else None

        across_heads = spec.qk_norm == "all heads"
        self.q_norm = self.k_norm = self.v_norm = None
        if spec.qk_norm:
            self.q_norm = weights.norm("q_norm", q.outputs if across_heads else self.head_dim)
        if spec.qk_norm and has_kv:
            self.k_norm = weights.norm("k_norm", k.outputs if across_heads else self.head_dim)
        if spec.value_norm:  # it has no learned weight
            self.v_norm = weights.load(NormSpec(VectorSpec(None, self.head_dim, offset=1.0), weights.model.norm_eps))

        self.rope = ropes.rope(spec.rope) if spec.rope else None
        self.query_scaling = ropes.query_scaling(spec.query_scaling) if spec.query_scaling else None
        self.sink_logits = weights.vector("sinks", self.heads) if spec.sink_logits else None
        self.w_o = weights.linear("o_proj", hidden_size, self.heads * self.head_dim, spec.output_bias)

    def forward(self, ops: Ops, hidden: HiddenStates, batch: Batch, cache: AttentionCache) -> HiddenStates:
        """Compute x + attention(norm(x)). New tokens read their own keys back from the cache, like any others."""
        spec = self.spec
        x = hidden.x
        batch = batch.for_window(spec.window)
        rows = self._project_kv(ops, x)

        projected = ops.empty(len(x), self.heads * self.q_head_width)
        projected = ops.linear(x, self.w_q, norm=self.norms.pre, out=projected)
        if self.query_scaling:
            self.query_scaling.apply(ops, projected, batch)
        q = projected.unflatten(1, (self.heads, self.q_head_width))[..., : self.head_dim]
        self._norm(ops, q, self.q_norm)
        self._rotate_and_cache(ops, q, rows, batch, cache)

        out = ops.attend_grouped(
            None, q, cache.rows, batch, spec.scale, self.kv_heads, window=spec.window, sink_logits=self.sink_logits
        )
        if spec.output_gate:
            gate_logits = projected.view(-1, self.q_head_width)[:, self.head_dim :]
            out = ops.modulate(out.flatten(0, 1), gate_logits, sigmoid=True)
        out = out.reshape(len(x), self.heads * self.head_dim)
        return hidden._replace(x=self.norms.project_and_add(ops, x, out, self.w_o))

    def write_kv(self, ops: Ops, x: Tensor, batch: Batch, cache: AttentionCache) -> None:
        """Write the keys and values of x [T, C] to the KV cache, unless this layer shares an earlier layer's."""
        rows = self._project_kv(ops, x)
        if rows is None:
            return
        if self.rope:
            apply_rope(ops, self._keys(rows), self.rope, batch)
        ops.scatter(rows, batch.for_window(self.spec.window).slots, cache.rows)

    def _keys(self, rows: Tensor) -> Tensor:
        return rows.unflatten(1, (self.kv_heads, -1))[..., self.head_dim :]

    def _project_kv(self, ops: Ops, x: Tensor) -> Tensor | None:
        """Return the tokens' cache rows before RoPE, or None if this layer shares an earlier layer's."""
        if self.w_kv is None:
            return None
        rows = merged_linear(ops, x, self.w_kv, self.norms.pre)
        self._norm(ops, self._keys(rows), self.k_norm)
        if self.v_norm:
            v = rows.view(-1, 2 * self.head_dim)[:, : self.head_dim]
            ops.norm(v, self.v_norm, out=v)
        return rows

    def _rotate_and_cache(self, ops: Ops, q: Tensor, rows: Tensor | None, batch: Batch, cache: AttentionCache) -> None:
        """Apply any RoPE in place, and write any rows to the KV cache."""
        if self.rope and rows is not None:
            ops.rotate_and_scatter(q, rows, self.rope, batch.positions, batch.slots, cache.rows)
        elif self.rope:
            apply_rope(ops, q, self.rope, batch)
        elif rows is not None:
            ops.scatter(rows, batch.slots, cache.rows)

    def _norm(self, ops: Ops, by_head: Tensor, norm: Norm | None) -> None:
        """Apply any QK norm, in place, to queries [T, H, E] or keys [T, G, E]."""
        vectors = by_head.view(-1, self.head_dim)
        if norm and self.spec.qk_norm == "each head":
            ops.norm(vectors, norm, out=vectors)
        elif norm:
            # A token's keys have its values between them, so they are copied together, normed, and copied back.
            copy = ops.scale(vectors, out=ops.empty(*vectors.shape))
            by_token = copy.view(len(by_head), len(norm.weight))
            normed = ops.norm(by_token, norm, out=by_token)
            ops.scale(normed.view(vectors.shape), out=vectors)

    def _qkv_rows(self, weights: WeightScope) -> list[Rows]:
        """Return where the checkpoint has the projections of the queries, the keys and the values."""
        q_width = self.heads * self.q_head_width
        kv_width = self.kv_heads * self.head_dim
        bias = self.spec.input_bias
        if self.spec.fused_qkv:
            return weights.split_rows("qkv_proj", (q_width, kv_width, kv_width), bias)
        return [
            weights.rows("q_proj", q_width, bias),
            weights.rows("k_proj", kv_width, bias),
            weights.rows("k_proj" if self.spec.k_eq_v else "v_proj", kv_width, bias),
        ]
