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
    """A `mask_mod` over the `length` tokens of one batch entry."""

    mask_mod: MaskMod
    length: int
    batch: int
    device: torch.device | str

    def reads_head(self) -> bool:
        """Tell whether the function's result is computed from `h`, without calling it for any head but 0."""

        def at_head_zero(b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return self._call(h * 0, query, key)

        # vmap broadcasts a result along each axis that it was not computed from.
        return create_mask(at_head_zero, 1, 2, 1, 1, self.device).stride(1) != 0

    def find_runs(self, heads: int) -> tuple[Ints, Ints] | None:
        """Return the `start` and `end` of the queries that see each key, or None if two vectors cannot say it."""
        start = np.empty(self.length, np.int64)
        end = np.empty(self.length, np.int64)
        for keys in key_blocks(heads * self.length, self.length):
            start[keys], end[keys], is_exact = enclosing_runs(self._evaluate(heads, keys))
            if not is_exact:
                return None
        return start, end

    def write_out(self, heads: int) -> Bools:
        """Return what each query sees, [heads, queries, keys]."""
        seen = np.empty((heads, self.length, self.length), np.bool_)
        for keys in key_blocks(heads * self.length, self.length):
            seen[:, :, keys] = self._evaluate(heads, keys)
        return seen

    def _evaluate(self, heads: int, keys: slice) -> Bools:
        """Return [heads, queries, keys]. A key's queries are adjacent in memory, because its run is sought in them."""

        def transposed(b: Tensor, h: Tensor, key: Tensor, query: Tensor) -> Tensor:
            return self._call(h, query, key + keys.start)

        (seen,) = create_mask(transposed, 1, heads, keys.stop - keys.start, self.length, self.device)
        return seen.contiguous().cpu().numpy().swapaxes(1, 2)

    def _call(self, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        batch = torch.tensor(self.batch, device=self.device)
        seen = self.mask_mod(batch, head, query, key)
        if not isinstance(seen, Tensor) or seen.dtype != torch.bool or seen.ndim:
            found = f"{seen.dtype} of shape {list(seen.shape)}" if isinstance(seen, Tensor) else type(seen).__name__
            raise MaskError("mask_mod", f"returns {found}, and must return a tensor that holds one boolean.")
        return seen


def key_blocks(pairs_per_key: int, num_keys: int) -> list[slice]:
    """Split the keys into blocks whose part of a mask is small enough to write out."""
    size = max(1, BLOCK_PAIRS // max(1, pairs_per_key))
    return [slice(first, min(first + size, num_keys)) for first in range(0, num_keys, size)]
