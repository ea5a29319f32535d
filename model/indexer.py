"""DeepSeek-V3.2's indexer: a light attention that picks the keys which the real one reads."""

from dataclasses import dataclass

from torch import Tensor

from latentserve.kernels.backend import Backend
from latentserve.kernels.batch import Batch
from latentserve.kernels.operands import Norm, Rope
from latentserve.model.config import IndexerConfig


@dataclass(frozen=True, eq=False)
class Indexer:
    """Its projections share their inputs with attention's, so they are rows of attention's matrices."""

    config: IndexerConfig
    key_norm: Norm
    rope: Rope
    window: int | None

    def select(self, backend: Backend, queries: Tensor, key_and_weights: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        """Cache the new keys, and choose. queries [T, Hi * Di], key_and_weights [T, Di + Hi] -> [T, top_k]."""
        heads, width = self.config.heads, self.config.width
        queries = queries.unflatten(1, (heads, width))
        keys = backend.norm(key_and_weights[:, :width], self.key_norm)
        for vectors in (queries, keys[:, None]):
            turning = vectors[..., : 2 * len(self.rope.axes)]
            backend.rotate(turning, self.rope, batch.positions, out=turning)
        backend.scatter(keys, batch.slots, cache)
        head_weights = key_and_weights[:, width:]
        return backend.select_keys(queries, head_weights, cache, batch, self.config.top_k, window=self.window)
