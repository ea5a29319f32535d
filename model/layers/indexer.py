"""DeepSeek-V3.2's indexer: a light attention that picks the keys which the real one reads."""

from dataclasses import dataclass, replace

from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.operands import Norm, Rope
from latentserve.kernels.ops import Ops
from latentserve.model.layers.kv_cache import AttentionCache
from latentserve.model.layers.rope import turn
from latentserve.model.spec import IndexerSpec
from latentserve.model.weights.specs import Place

NORM_EPS = 1e-6


@dataclass(frozen=True, eq=False)
class Indexer:
    """Its projections share their inputs with attention's, so they are rows of attention's matrices."""

    spec: IndexerSpec
    key_norm: Norm
    rope: Rope
    window: int | None

    @classmethod
    def needing(cls, spec: IndexerSpec, at: Place, window: int | None) -> "Indexer":
        key_norm = replace(at.norm("k_norm", spec.width, eps=NORM_EPS), bias=at.vector("k_norm.bias", spec.width))
        return cls(spec, key_norm, at.by_position(spec.rope), window)

    def write(self, backend: Ops, key_and_weights: Tensor, batch: Batch, cache: AttentionCache) -> None:
        """key_and_weights [T, Di + Hi]."""
        assert cache.index_keys is not None
        keys = backend.norm(key_and_weights[:, : self.spec.width], self.key_norm)
        turn(backend, keys[:, None], self.rope, batch)
        backend.scatter(keys, batch.slots, cache.index_keys)

    def select(
        self, backend: Ops, queries: Tensor, key_and_weights: Tensor, batch: Batch, cache: AttentionCache
    ) -> Tensor:
        """queries [T, Hi * Di] -> [T, top_k]."""
        assert cache.index_keys is not None
        queries, head_weights = queries.unflatten(1, (self.spec.heads, -1)), key_and_weights[:, self.spec.width :]
        turn(backend, queries, self.rope, batch)
        return backend.select_keys(queries, head_weights, cache.index_keys, batch, self.spec.top_k, window=self.window)
