"""Grouped-query attention: latent attention with several groups in a cache row, and no `w_k` or `w_v`.

A group's latent is its value, and its rope key is its whole key.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.operands import Norm, Rope
from latentserve.kernels.ops import Ops, Weight
from latentserve.model.layers.kv_cache import AttentionCache
from latentserve.model.layers.residual import HiddenStates, Norms
from latentserve.model.layers.rope import Growth, turn
from latentserve.model.spec import GqaSpec
from latentserve.model.weights.specs import Linear, Normed, Place, Rows, project


@dataclass(frozen=True, eq=False)
class GroupedAttention:
    spec: GqaSpec
    norms: Norms
    w_q: Weight
    w_kv: Weight | None  # its outputs are a cache row: each group's value, and then its key
    q_norm: Norm | None
    k_norm: Norm | None
    v_norm: Norm | None
    rope: Rope | None
    growth: Growth | None
    sink_logits: Tensor | None
    w_o: Weight

    @classmethod
    def needing(cls, spec: GqaSpec, at: Place, norms: Norms) -> "GroupedAttention":
        (heads, width, *_, groups), writes = spec.shape, spec.borrows is None
        q, k, v = _projections(spec, at)
        across, normed = spec.qk_norm == "all heads", spec.qk_norm is not None
        unweighted: Any = Normed(at.vector(None, width, offset=1.0), at.eps)
        return cls(
            spec=spec,
            norms=norms,
            w_q=Linear((q,), at.hidden),
            w_kv=Linear((v, k), at.hidden, groups=groups) if writes else None,
            q_norm=at.norm("q_norm", q.outputs if across else width) if normed else None,
            k_norm=at.norm("k_norm", k.outputs if across else width) if normed and writes else None,
            v_norm=unweighted if spec.value_norm else None,
            rope=at.by_position(spec.rope),
            growth=at.by_position(spec.query_growth),
            sink_logits=at.vector("sinks", heads) if spec.sink_logits else None,
            w_o=at.linear("o_proj", at.hidden, heads * width, spec.output_bias),
        )

    def forward(self, backend: Ops, flow: HiddenStates, batch: Batch, cache: AttentionCache) -> HiddenStates:
        """x + attention(norm(x))."""
        spec, x, (heads, width, *_, groups) = self.spec, flow.x, self.spec.shape
        batch, each = batch.for_window(spec.window), width * (1 + spec.output_gate)
        self.write(backend, x, batch, cache)
        q = backend.linear(x, self.w_q, norm=self.norms.before, out=backend.empty(len(x), heads * each))
        if self.growth:
            self.growth.scale(backend, q, batch)
        placed = self._place(backend, q.unflatten(1, (heads, each))[..., :width], self.q_norm, batch)
        options: dict[str, Any] = {"window": spec.window, "sink_logits": self.sink_logits}
        mixed = backend.attend_grouped(None, placed, cache.rows, batch, spec.scale, groups, **options)
        if spec.output_gate:
            mixed = backend.modulate(mixed.flatten(0, 1), q.view(-1, each)[:, width:], sigmoid=True)
        return flow._replace(x=self.norms.close(backend, x, mixed.reshape(len(x), heads * width), self.w_o))

    def write(self, backend: Ops, x: Tensor, batch: Batch, cache: AttentionCache) -> None:
        """Leave the tokens' values and keys in the cache, unless an earlier layer has."""
        if self.w_kv is None:
            return
        _, width, *_, groups = self.spec.shape
        rows = project(backend, x, self.w_kv, self.norms.before)
        self._place(backend, rows.unflatten(1, (groups, -1))[..., width:], self.k_norm, batch)
        if self.v_norm:
            values = rows.view(-1, 2 * width)[:, :width]
            backend.norm(values, self.v_norm, out=values)
        backend.scatter(rows, batch.for_window(self.spec.window).slots, cache.rows)

    def _place(self, backend: Ops, by_head: Tensor, norm: Norm | None, batch: Batch) -> Tensor:
        """Norm and rotate the heads where they lie. by_head [T, H or G, E]."""
        each = by_head.view(-1, by_head.shape[2])
        if norm and self.spec.qk_norm == "each head":
            backend.norm(each, norm, out=each)
        elif norm:  # a token's keys have its values between them, so they are first set side by side
            together = backend.scale(each, out=backend.empty(*each.shape)).view(len(by_head), len(norm.weight))
            backend.scale(backend.norm(together, norm, out=together).view(each.shape), out=each)
        if self.rope:
            turn(backend, by_head, self.rope, batch)
        return by_head


def _projections(spec: GqaSpec, at: Place) -> list[Rows]:
    """Of the queries, the keys and the values."""
    heads, width, *_, groups = spec.shape
    counts = heads * width * (1 + spec.output_gate), groups * width, groups * width
    if spec.fused:
        return at.parts("qkv_proj", counts, spec.input_bias)
    names = "qkk" if spec.keys_as_values else "qkv"
    return [at.rows(f"{name}_proj", count, spec.input_bias) for name, count in zip(names, counts, strict=True)]
