"""Multi-head latent attention.

A token leaves one cache row for all heads: a latent, and a rotated key. `kv_b_proj` would expand the latent into
each head's key and value. The absorbed form instead moves its two halves, `w_k` and `w_v`, to the query's side, and
attends over the rows as they are.
"""

from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.caches import PagedCache, read_rows
from latentserve.kernels.operands import Norm, Rope, Shape, Support
from latentserve.kernels.ops import Ops, Weight
from latentserve.model.layers.indexer import Indexer
from latentserve.model.layers.kv_cache import AttentionCache
from latentserve.model.layers.residual import HiddenStates, Norms
from latentserve.model.layers.rope import Growth, turn
from latentserve.model.spec import MlaSpec
from latentserve.model.weights.source import dequantized
from latentserve.model.weights.specs import Linear, Need, Place, Shapes, Supply, project


class Absorbed(NamedTuple):
    w_k: Weight
    w_v: Weight
    support: Support | None


@dataclass(frozen=True)
class Halves(Need):
    kv_b: Linear
    q: Linear  # whose zeros say which rope columns a head uses
    shape: Shape
    interleaved: bool

    @property
    def tensors(self) -> Shapes:
        return self.kv_b.tensors

    def load(self, supply: Supply) -> Absorbed:
        kv_b, q = (dequantized(next(need.values(supply.source))) for need in (self.kv_b, self.q))
        w_k, w_v = kv_b.unflatten(0, (self.shape.heads, -1)).split(
            [self.shape.nope_width, self.shape.value_width], dim=1
        )
        support = find_support(q, w_k, w_v, self.shape, interleaved=self.interleaved)
        return Absorbed(supply.backend.pack_heads(w_k), supply.backend.pack_heads(w_v.mT), support)


def find_support(q: Tensor, w_k: Tensor, w_v: Tensor, shape: Shape, *, interleaved: bool) -> Support | None:
    """The cache columns that each head uses, or None if all use all. w_k [H, D, R], w_v [H, V, R]."""
    rope = q.any(dim=1).unflatten(0, (shape.heads, -1))[:, shape.nope_width :]
    pairs, within_pair = (rope.unflatten(1, (-1, 2)), 2) if interleaved else (rope.unflatten(1, (2, -1)), 1)
    rotated = pairs.any(dim=within_pair, keepdim=True).expand_as(pairs).flatten(1)  # a turn mixes a pair's columns
    keys, values = torch.cat([w_k.any(dim=1), rotated], dim=1), w_v.any(dim=1)
    return None if keys.all() and values.all() else Support(keys, values)


LATENT_NORM_EPS = 1e-6  # DeepSeek's, for the norms inside attention, whatever rms_norm_eps says


@dataclass(frozen=True)
class MlaOptions:
    """Other ways to the same result."""

    expanded: bool = False  # for prompts
    spliced: bool = False  # for writing the cache


DEFAULT_MLA_OPTIONS = MlaOptions()


@dataclass(frozen=True, eq=False)
class LatentAttention:
    spec: MlaSpec
    norms: Norms
    spliced: bool
    w_in: Weight  # every projection of the layer's input: the cache row's, the queries', and the indexer's
    kv_norm: Norm
    q_norm: Norm | None
    w_q: Weight | None  # every projection of the query latent
    rope: Rope
    growth: Growth | None
    indexer: Indexer | None
    absorbed: Absorbed
    w_expand: Weight | None
    w_o: Weight

    @classmethod
    def needing(cls, spec: MlaSpec, at: Place, norms: Norms, forms: MlaOptions) -> "LatentAttention":
        (heads, rank, nope_width, rope_width, value_width, _), q_rank = spec.shape, spec.q_lora_rank
        q = at.rows("q_b_proj" if q_rank else "q_proj", heads * (nope_width + rope_width))
        of_input, of_q_latent = [at.rows("kv_a_proj_with_mqa", rank + rope_width, spec.input_bias)], [q]
        of_input.append(at.rows("q_a_proj", q_rank, spec.input_bias) if q_rank else q)
        if index := spec.indexer:
            of_input += at.rows("indexer.wk", index.width), at.rows("indexer.weights_proj", index.heads)
            of_q_latent.append(at.rows("indexer.wq_b", index.heads * index.width))
        kv_b = at.linear("kv_b_proj", heads * (nope_width + value_width), rank, precision="8 bits")
        halves: Any = Halves(kv_b, Linear((q,), q_rank or at.hidden), spec.shape, spec.rope.interleaved)
        eps = spec.norm_eps or LATENT_NORM_EPS
        return cls(
            spec=spec,
            norms=norms,
            spliced=forms.spliced,
            w_in=Linear(tuple(of_input), at.hidden),
            kv_norm=at.norm("kv_a_layernorm", rank, eps=eps),
            q_norm=at.norm("q_a_layernorm", q_rank, eps=eps) if q_rank else None,
            w_q=Linear(tuple(of_q_latent), q_rank) if q_rank else None,
            rope=at.by_position(spec.rope),
            growth=at.by_position(spec.query_growth),
            indexer=Indexer.needing(index, at / "indexer", spec.window) if index else None,
            absorbed=halves,
            w_expand=kv_b if forms.expanded and spec.window is None else None,
            w_o=at.linear("o_proj", at.hidden, heads * value_width, spec.output_bias),
        )

    def forward(self, backend: Ops, flow: HiddenStates, batch: Batch, cache: AttentionCache) -> HiddenStates:
        """x + attention(norm(x))."""
        batch = batch.for_window(self.spec.window)
        q, chosen = self._queries(backend, self.write(backend, flow.x, batch, cache), flow.chosen, batch, cache)
        turn(backend, q[..., self.spec.shape.nope_width :], self.rope, batch)
        if self.w_expand is not None and max(batch.q_lens) > 1 and batch.adapters is None:
            values = self._expand_prompts(backend, q, batch, cache.rows)
        else:
            values = self._absorbed(backend, q, batch, cache.rows, chosen)
        return flow._replace(x=self.norms.close(backend, flow.x, values.flatten(1), self.w_o), chosen=chosen)

    def write(self, backend: Ops, x: Tensor, batch: Batch, cache: AttentionCache) -> Tensor:
        """Leave the tokens' keys in the cache. Returns the rest of the input's projections."""
        batch = batch.for_window(self.spec.window)
        projected, width = project(backend, x, self.w_in, self.norms.before), self.spec.shape.row_width
        written = projected[:, :width], self.kv_norm, self.rope, batch.positions, batch.slots
        if self.spliced or not isinstance(cache.rows, Tensor):
            backend.write_cache_spliced(*written, cache.rows)
        else:
            backend.write_cache(*written, cache.rows)
        if self.indexer and self.q_norm:
            self.indexer.write(backend, projected[:, width + len(self.q_norm.weight) :], batch, cache)
        return projected[:, width:]

    def _queries(
        self, backend: Ops, q: Tensor, chosen: Tensor | None, batch: Batch, cache: AttentionCache
    ) -> tuple[Tensor, Tensor | None]:
        """From the rest of the input's projections: the queries [T, H, D + E], and the keys chosen for them, if any."""
        heads, _, nope_width, rope_width, *_ = self.spec.shape
        width = heads * (nope_width + rope_width)
        if self.q_norm:
            q_latent, for_indexer = q[:, : len(self.q_norm.weight)], q[:, len(self.q_norm.weight) :]
            q = project(backend, q_latent, self.w_q, self.q_norm)
            if self.indexer:
                chosen = self.indexer.select(backend, q[:, width:], for_indexer, batch, cache)
        if self.growth:
            self.growth.scale(backend, q[:, :width], batch)
        return q[:, :width].unflatten(1, (heads, -1)), chosen

    def _absorbed(self, backend: Ops, q: Tensor, batch: Batch, rows: PagedCache, chosen: Tensor | None) -> Tensor:
        """q [T, H, D + E] -> [T, H, V]."""
        spec, (w_k, w_v, support) = self.spec, self.absorbed
        q_nope, q_rope = q[..., : spec.shape.nope_width], q[..., spec.shape.nope_width :]
        q_latent = backend.project_k_thd(q_nope, w_k)
        mixed = backend.attend(
            q_latent, q_rope, rows, batch, spec.scale, window=spec.window, indices=chosen, support=support
        )
        return backend.project_v_htr(mixed, w_v)

    def _expanded(self, backend: Ops, q: Tensor, batch: Batch, rows: PagedCache) -> Tensor:
        """As `_absorbed`, by way of each head's own keys and values."""
        heads, rank, nope_width, rope_width, value_width, _ = self.spec.shape
        latent, k_rope = read_rows(rows, batch.key_slots()).float().split([rank, rope_width], dim=1)
        by_head = backend.linear(latent, self.w_expand).unflatten(1, (heads, -1))
        k_nope, values = by_head.split([nope_width, value_width], dim=2)
        keys = torch.cat([k_nope, k_rope[:, None].expand(-1, heads, -1)], dim=2)
        return backend.attend_expanded(q, keys, values, batch, self.spec.scale)

    def _expand_prompts(self, backend: Ops, q: Tensor, batch: Batch, rows: PagedCache) -> Tensor:
        """Prompt chunks go expanded. Single tokens stay absorbed, as one query cannot repay expanding every key."""
        results, first, row = [], 0, 0
        for is_prompt, run in groupby(batch.q_lens, key=lambda q_len: q_len > 1):
            q_lens = list(run)
            part, own = batch.part(first, first + len(q_lens)), q[row : row + sum(q_lens)]
            if is_prompt:
                results.append(self._expanded(backend, own, part, rows))
            elif len(own):
                results.append(self._absorbed(backend, own, part, rows, None))
            first, row = first + len(q_lens), row + len(own)
        return torch.cat(results)
