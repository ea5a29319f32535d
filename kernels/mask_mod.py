"""Evaluating a FlexAttention `mask_mod`, a block of keys at a time, to find its 2-vec form in linear memory."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_mask

from latentserve.kernels.masks import Bools, Ints, MaskError, MaskMod, enclosing_runs

BLOCK_PAIRS = 2**21  # of a query and a key, over all heads. The function's temporaries take 8 bytes for each.


@dataclass(frozen=True)
class MaskFunction:
    """A `mask_mod` for one batch entry. Query 0 and key 0 here are the function's `first_query` and `first_key`."""

    mask_mod: MaskMod
    batch: int
    device: torch.device | str
    first_query: int = 0
    first_key: int = 0

    def reads_head(self) -> bool:
        """Tell whether the function's result is computed from `h`, without calling it for any head but 0."""

        def at_head_zero(b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return self._call(h * 0, query, key)

        # vmap broadcasts a result along each axis that it was not computed from.
        return create_mask(at_head_zero, 1, 2, 1, 1, self.device).stride(1) != 0

    def find_runs(self, heads: int, num_queries: int, num_keys: int) -> tuple[Ints, Ints] | None:
        """Return the `start` and `end` of the queries that see each key, or None if two vectors cannot say it."""
        start = np.empty(num_keys, np.int64)
        end = np.empty(num_keys, np.int64)
        for keys in _key_blocks(heads, num_queries, num_keys):
            start[keys], end[keys], is_exact = enclosing_runs(self._evaluate(heads, num_queries, keys))
            if not is_exact:
                return None
        return start, end

    def write_out(self, heads: int, num_queries: int, num_keys: int) -> Bools:
        """Return what each query sees, [heads, queries, keys]."""
        seen = np.empty((heads, num_queries, num_keys), np.bool_)
        for keys in _key_blocks(heads, num_queries, num_keys):
            seen[:, :, keys] = self._evaluate(heads, num_queries, keys)
        return seen

    def _evaluate(self, heads: int, num_queries: int, keys: slice) -> Bools:
        """Return [heads, queries, keys]. A key's queries are adjacent in memory, because its run is sought in them."""

        def transposed(b: Tensor, h: Tensor, key: Tensor, query: Tensor) -> Tensor:
            return self._call(h, query, key + keys.start)

        (seen,) = create_mask(transposed, 1, heads, keys.stop - keys.start, num_queries, self.device)
        return seen.contiguous().cpu().numpy().swapaxes(1, 2)

    def _call(self, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        batch = torch.tensor(self.batch, device=self.device)
        seen = self.mask_mod(batch, head, query + self.first_query, key + self.first_key)
        if not isinstance(seen, Tensor) or seen.dtype != torch.bool or seen.ndim:
            found = f"{seen.dtype} of shape {list(seen.shape)}" if isinstance(seen, Tensor) else type(seen).__name__
            raise MaskError("mask_mod", f"returns {found}, and must return a tensor that holds one boolean.")
        return seen


def _key_blocks(heads: int, num_queries: int, num_keys: int) -> list[slice]:
    size = max(1, BLOCK_PAIRS // (heads * num_queries))
    return [slice(first, min(first + size, num_keys)) for first in range(0, num_keys, size)]
