"""The layouts of a paged KV cache. Each holds rows [pages, page_size, G * (R + E)]; the simplest is a plain tensor."""

from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

HEADROOM = (1 + 2**-8) / 127  # a scale is the absmax times this, so that its rounding to bf16 clips nothing
TRANSPOSED_PAGE_SIZE = 16


@dataclass(frozen=True)
class Int8Cache:
    """An int8 KV cache. Each token has one scale for each group's latent, and another for its rope key."""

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
class TransposedKeyCache:
    """The CPU's cache for grouped-query attention (GQA), which a decode step can read without transposing it.

    A group's part of a page is one block of memory: its keys, transposed so that SIMD lanes run across
    tokens, and then its values.
    """

    blocks: Tensor  # [pages, G, 16 * (R + E)] bf16
    rank: int  # R

    @property
    def groups(self) -> int:
        return self.blocks.shape[1]

    @property
    def shape(self) -> torch.Size:
        return torch.Size(
            [len(self.blocks), TRANSPOSED_PAGE_SIZE, self.groups * self.blocks.shape[2] // TRANSPOSED_PAGE_SIZE]
        )

    @property
    def values(self) -> Tensor:
        """A view of the values, [pages, 16, G, R]."""
        return (
            self.blocks[..., -TRANSPOSED_PAGE_SIZE * self.rank :]
            .unflatten(2, (TRANSPOSED_PAGE_SIZE, -1))
            .transpose(1, 2)
        )

    @property
    def keys(self) -> Tensor:
        """A view of the keys, [pages, 16, G, E / 2, 2]. A pair of columns lies beside the same pair of the next key."""
        return (
            self.blocks[..., : -TRANSPOSED_PAGE_SIZE * self.rank]
            .unflatten(2, (-1, TRANSPOSED_PAGE_SIZE, 2))
            .movedim(3, 1)
        )

    def read(self, slots: Tensor) -> Tensor:
        at = slots // TRANSPOSED_PAGE_SIZE, slots % TRANSPOSED_PAGE_SIZE
        return torch.cat([self.values[at], self.keys[at].flatten(2)], dim=2).flatten(1)

    def write(self, rows: Tensor, slots: Tensor) -> None:
        at = slots // TRANSPOSED_PAGE_SIZE, slots % TRANSPOSED_PAGE_SIZE
        values, keys = rows.bfloat16().unflatten(1, (self.groups, -1)).tensor_split([self.rank], dim=2)
        self.values[at] = values
        self.keys[at] = keys.unflatten(2, (-1, 2))


PagedCache: TypeAlias = Tensor | Int8Cache | TransposedKeyCache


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
