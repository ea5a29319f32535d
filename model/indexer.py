"""DeepSeek-V3.2's indexer: a light attention that picks the keys which the real one reads."""

from dataclasses import dataclass

from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.contract import Backend
from latentserve.kernels.operands import Norm, Rope
from latentserve.model.cache import LayerCache
from latentserve.model.config import IndexerConfig


@dataclass(frozen=True, eq=False)
class Indexer:
    """Its projections share their inputs with attention's, so they are rows of attention's matrices."""

    config: IndexerConfig
    key_norm: Norm
    rope: Rope
    window: int | None

    def write(self, backend: Backend, key_and_weights: Tensor, batch: Batch, cache: LayerCache) -> None:
        """key_and_weights [T, Di + Hi]."""
        assert cache.index_keys is not None
        keys = backend.norm(key_and_weights[:, : self.config.width], self.key_norm)
        self._turn(backend, keys[:, None], batch)
        backend.scatter(keys, batch.slots, cache.index_keys)

    def select(
        self, backend: Backend, queries: Tensor, key_and_weights: Tensor, batch: Batch, cache: LayerCache
    ) -> Tensor:
        """queries [T, Hi * Di] -> [T, top_k]."""
        assert cache.index_keys is not None
        queries, head_weights = queries.unflatten(1, (self.config.heads, -1)), key_and_weights[:, self.config.width :]
        self._turn(backend, queries, batch)
        return backend.select_keys(
            queries, head_weights, cache.index_keys, batch, self.config.top_k, window=self.window
        )

    def _turn(self, backend: Backend, vectors: Tensor, batch: Batch) -> None:
        turning = vectors[..., : 2 * len(self.rope.axes)]
        backend.rotate(turning, self.rope, batch.positions, out=turning)
