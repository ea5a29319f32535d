"""The part of a backend's contract that lays out memory: weights, and caches."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from latentserve.kernels.blocks import OWN_FORMS, Blocks
from latentserve.kernels.caches import PagedCache
from latentserve.kernels.operands import Gate, Matrix

Weight: TypeAlias = Any  # a matrix in the layout of the backend that packed it


class Memory(ABC):
    device = torch.device("cpu")
    dtype: torch.dtype
    quantization: str | None

    @property
    def bytes_per_weight(self) -> float:
        """The least that a packed weight takes. A model that cannot fit is refused before it is downloaded."""
        return OWN_FORMS[self.quantization].bytes_per_weight if self.quantization in OWN_FORMS else 2

    @abstractmethod
    def pack(self, matrix: Matrix, *, exact: bool = False) -> Weight:
        """Lay out one [N, C] matrix. An `exact` one is never quantised, and neither it nor its input is rounded."""

    def pack_sensitive(self, matrix: Matrix) -> Weight:
        """`pack` for a matrix that needs 8 bits at least, as the vocabulary does."""
        return self.pack(matrix)

    @abstractmethod
    def pack_stack(
        self, matrices: Iterable[Tensor], count: int, *, gated: Gate | bool = False, bias: Tensor | None = None
    ) -> Weight:
        """Lay out `count` [N, C] matrices, one for each expert. They are read one at a time, to bound memory."""

    def pack_blocks(
        self, matrices: Iterable[Blocks], count: int | None, *, gated: Gate | bool = False, bias: Tensor | None = None
    ) -> Weight:
        """Lay out a stack of matrices of one form or, without a `count`, a single one. This widens them."""
        values = map(Blocks.values, matrices)
        if count is None:
            return self.pack(Matrix(next(values), bias, gated))
        return self.pack_stack(values, count, gated=gated, bias=bias)

    def pack_heads(self, weight: Tensor) -> Weight:
        """Lay out `w_k` [H, D, R] or `w_v` [H, R, V]."""
        return self.pack_stack(weight.mT, len(weight))

    def keep(self, tensor: Tensor) -> Tensor:
        """Put a plain tensor where weights are."""
        return tensor.contiguous().to(self.device)

    def opened(self, weight: Weight) -> Weight:
        """A gated weight, sharing its memory, whose product is the gates and then the up-projections."""
        return replace(weight, opened=True)

    @abstractmethod
    def unpack(self, weight: Weight) -> Matrix:
        """The values that a packed weight stands for, after any rounding."""

    def new_cache(self, pages: int, page_size: int, width: int) -> Tensor:
        """[pages, page_size, width]. A slot may hold anything, NaN included, until it is written."""
        return torch.empty(pages, page_size, width, dtype=self.dtype, device=self.device)

    def new_grouped_cache(self, pages: int, page_size: int, groups: int, rank: int, rope_width: int) -> PagedCache:
        """One that only `scatter` writes, and only `attend_grouped` reads, with no `q_latent` or `indices`."""
        return self.new_cache(pages, page_size, groups * (rank + rope_width))
