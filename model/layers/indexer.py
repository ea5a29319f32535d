"""DeepSeek sparse attention's lightning indexer (V3.2): a cheap attention that picks the keys which MLA reads."""

from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.ops import Ops
from latentserve.model.layers.kv_cache import AttentionCache
from latentserve.model.layers.rope import RopeTables, apply_rope
from latentserve.model.spec import IndexerSpec
from latentserve.model.weights.scope import WeightScope

KEY_NORM_EPS = 1e-6


class Indexer:
    """An indexer of Hi heads of width Di. Its projections share MLA's inputs, so `MlaAttention`'s GEMMs compute them.

    Both methods take `projected` [T, Di + Hi]: each token's one index key, and then its weight for each head.
    """

    def __init__(self, spec: IndexerSpec, weights: WeightScope, ropes: RopeTables, window: int | None) -> None:
        self.spec = spec
        self.window = window
        self.key_norm = weights.norm("k_norm", spec.width, eps=KEY_NORM_EPS, bias=True)
        self.rope = ropes.rope(spec.rope)

    def write_keys(self, ops: Ops, projected: Tensor, batch: Batch, cache: AttentionCache) -> None:
        """Norm and rotate the tokens' index keys, and write them to the cache."""
        assert cache.index_keys is not None
        keys = ops.norm(projected[:, : self.spec.width], self.key_norm)
        apply_rope(ops, keys[:, None], self.rope, batch)
        ops.scatter(keys, batch.slots, cache.index_keys)

    def select(self, ops: Ops, q: Tensor, projected: Tensor, batch: Batch, cache: AttentionCache) -> Tensor:
        """Pick each token's best keys. q [T, Hi * Di] -> their indices [T, top_k]."""
        assert cache.index_keys is not None
        q = q.unflatten(1, (self.spec.heads, -1))
        apply_rope(ops, q, self.rope, batch)
        head_weights = projected[:, self.spec.width :]
        return ops.select_keys(q, head_weights, cache.index_keys, batch, self.spec.top_k, window=self.window)
