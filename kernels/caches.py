"""The layouts of a paged KV cache. Each holds rows [pages, page_size, G * (R + E)]; the simplest is a plain tensor.

A token's row has G groups, each a latent of R values and a rope key of E. MLA has one group. GQA has one for each KV
head, whose value takes the latent's place, and whose key the rope key's.
"""

import math
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from latentserve.kernels.blocks import HADAMARD_SIZE, hadamard

HEADROOM = (1 + 2**-8) / 127  # an int8 scale is the absmax times this, so that its rounding to bf16 clips nothing
INT16_NORM = 32_000  # the Euclidean norm of a vector of int16 codes. No dot product of two such can pass 2 ** 31.
SMALL_HADAMARD_SIZE = 16
TRANSPOSED_PAGE_SIZE = 16
OVERREAD = 256  # the codes that a kernel may read past the end of a row, and multiply by zero


@dataclass(frozen=True)
class Int8Cache:
    """The int8 KV cache of the Triton and reference backends.

    Each token has one scale for each group's latent, and another for its rope key.
    """

    codes: Tensor  # [pages, page_size, G * (R + E)] int8
    scales: Tensor  # [pages, page_size, G, 2] bf16. A code times its scale is exact in fp32.
    rank: int  # R

    @classmethod
    def empty(
        cls, pages: int, page_size: int, groups: int, rank: int, rope_width: int, device: torch.device
    ) -> "Int8Cache":
        codes = torch.empty(pages, page_size, groups * (rank + rope_width), dtype=torch.int8, device=device)
        return cls(codes, codes.new_empty(pages, page_size, groups, 2, dtype=torch.bfloat16), rank)

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def groups(self) -> int:
        return self.scales.shape[2]

    def read(self, slots: Tensor) -> Tensor:
        codes = self.codes.flatten(0, 1)[slots].unflatten(1, (self.groups, -1))
        is_rope = torch.arange(codes.shape[2], device=codes.device) >= self.rank
        return (codes * self.scales.flatten(0, 1)[slots].float()[..., is_rope.long()]).flatten(1)

    def write(self, rows: Tensor, slots: Tensor) -> None:
        parts = rows.float().unflatten(1, (self.groups, -1)).tensor_split([self.rank], dim=2)
        scales = [(part.abs().amax(dim=2, keepdim=True) * HEADROOM).bfloat16() for part in parts]
        codes = torch.cat([part / scale for part, scale in zip(parts, scales, strict=True)], dim=2)
        self.codes.flatten(0, 1)[slots] = codes.nan_to_num(0, 0, 0).round().flatten(1).to(torch.int8)
        self.scales.flatten(0, 1)[slots] = torch.cat(scales, dim=2)


@dataclass(frozen=True)
class IntegerCache:
    """The CPU's KV cache, in int16 or int8, whose codes attention multiplies as they are.

    A group's part of a page is one block of memory. Each token has one scale for each group's latent, and another for
    its rope key. In int16 a scale brings the vector's norm to `INT16_NORM`. In int8 the vector is first
    Hadamard-transformed, which spreads its outliers, and a scale brings its absmax to 127.

    A dot product instruction takes a 32-bit word of codes in each lane. Under MLA the latent is both key and value, so
    a block holds each token's row, which the kernel rearranges. Under GQA a block is `transposed`, and read as it is:

        values [page_size / word, R, word]        keys [E / word, page_size, word]
    """

    codes: Tensor  # [pages, G, page_size, R + E] int16 or int8, unless it is transposed
    scales: Tensor  # [pages, G, page_size, 2] bf16
    rank: int  # R
    transposed: bool

    @classmethod
    def empty(
        cls, pages: int, page_size: int, groups: int, rank: int, rope_width: int, dtype: torch.dtype
    ) -> "IntegerCache":
        shape = pages, groups, page_size, rank + rope_width
        codes = torch.empty(math.prod(shape) + OVERREAD, dtype=dtype)[:-OVERREAD].view(shape)
        scales = torch.empty(pages, groups, page_size, 2, dtype=torch.bfloat16)
        transposed = groups > 1 and page_size == TRANSPOSED_PAGE_SIZE and rope_width % 4 == 0
        return cls(codes, scales, rank, transposed)

    @property
    def shape(self) -> torch.Size:
        pages, groups, page_size, width = self.codes.shape
        return torch.Size([pages, page_size, groups * width])

    @property
    def groups(self) -> int:
        return self.codes.shape[1]

    @property
    def uses_hadamard(self) -> bool:
        return self.codes.dtype == torch.int8

    def read(self, slots: Tensor) -> Tensor:
        codes = self.codes.flatten(2)[self._index(slots)].float().tensor_split([self.rank], dim=2)
        page, within = self._split(slots)
        scales = self.scales[page, :, within].float().split(1, dim=2)
        parts = [self._transformed(part) * scale for part, scale in zip(codes, scales, strict=True)]
        return torch.cat(parts, dim=2).flatten(1)

    def write(self, rows: Tensor, slots: Tensor) -> None:
        by_group = rows.double().unflatten(1, (self.groups, -1))
        parts = [self._transformed(part) for part in by_group.tensor_split([self.rank], dim=2)]
        scales = [self._scale_of(part).bfloat16() for part in parts]
        codes = torch.cat([part / scale for part, scale in zip(parts, scales, strict=True)], dim=2)
        self.codes.flatten(2)[self._index(slots)] = codes.nan_to_num(0, 0, 0).round().to(self.codes.dtype)
        page, within = self._split(slots)
        self.scales[page, :, within] = torch.cat(scales, dim=2)

    def _split(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        page_size = self.codes.shape[2]
        return slots // page_size, slots % page_size

    def _index(self, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the page, the group and the place in their block of each code of these slots, [slots, G, R + E]."""
        _, groups, page_size, width = self.codes.shape
        places = torch.arange(page_size * width)
        if self.transposed:
            word = 4 // self.codes.itemsize
            values = places[: page_size * self.rank].view(-1, self.rank, word).mT.flatten(0, 1)
            keys = places[page_size * self.rank :].view(-1, page_size, word).transpose(0, 1).flatten(1)
            places = torch.cat([values, keys], dim=1)
        page, within = self._split(slots)
        return page[:, None, None], torch.arange(groups)[:, None], places.view(page_size, 1, width)[within]

    def _scale_of(self, vectors: Tensor) -> Tensor:
        if self.codes.dtype == torch.int8:
            return vectors.abs().amax(dim=2, keepdim=True) * HEADROOM
        return vectors.norm(dim=2, keepdim=True) / INT16_NORM

    def _transformed(self, vectors: Tensor) -> Tensor:
        """Apply the cache's Hadamard transform, if it has one. The transform is its own inverse.

        It takes the columns in blocks of 64 and then of 16, and leaves the last few as they are.
        """
        if not self.uses_hadamard:
            return vectors
        parts = []
        for size in (HADAMARD_SIZE, SMALL_HADAMARD_SIZE):
            blocks, vectors = vectors.tensor_split([vectors.shape[2] // size * size], dim=2)
            parts += [block @ hadamard(size).to(block.dtype) for block in blocks.split(size, dim=2) if block.shape[2]]
        return torch.cat([*parts, vectors], dim=2)


PagedCache: TypeAlias = Tensor | Int8Cache | IntegerCache


def read_rows(cache: PagedCache, slots: Tensor) -> Tensor:
    """Read the rows at these slots, [slots, width], in plain torch."""
    return cache.flatten(0, 1)[slots] if isinstance(cache, Tensor) else cache.read(slots)


def write_rows(rows: Tensor, slots: Tensor, cache: PagedCache) -> None:
    """Round rows [slots, width] into the cache, in plain torch."""
    if isinstance(cache, Tensor):
        cache.flatten(0, 1)[slots] = rows.to(cache.dtype)
    else:
        cache.write(rows, slots)


def tensors_of(cache: PagedCache) -> list[Tensor]:
    """List the tensors that a cache is made of. The first axis of each is the page."""
    return [cache] if isinstance(cache, Tensor) else [part for part in vars(cache).values() if isinstance(part, Tensor)]
