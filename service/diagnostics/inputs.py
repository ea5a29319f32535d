"""Seeded random operands for one model shape and one batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from latentserve.kernels import masks
from latentserve.kernels.backend import Backend
from latentserve.kernels.batch import Batch, Chunk
from latentserve.kernels.caches import Int8Cache, PagedCache, read_rows, tensors_of, write_rows
from latentserve.kernels.masks import Mask
from latentserve.kernels.operands import Norm, Rope, Shape
from latentserve.service.diagnostics.settings import Lengths

PAGE = 16
POSITIONS = 512


@dataclass(frozen=True)
class Inputs:
    backend: Backend
    shape: Shape
    lengths: Lengths
    seed: int = 0

    @cached_property
    def generator(self) -> torch.Generator:
        return torch.Generator(self.backend.device).manual_seed(self.seed)

    @property
    def tokens(self) -> int:
        return sum(queries for queries, _ in self.lengths)

    @property
    def keys(self) -> int:
        return sum(keys for _, keys in self.lengths)

    @property
    def hidden(self) -> int:
        """The width of the layers around attention. A shape does not give it, so it is taken from the values'."""
        return min(self.shape.heads * self.shape.value_width, 2048)

    def stored(self, *shape: int, scale: float = 1) -> Tensor:
        """Normal values in the backend's own type."""
        values = torch.empty(shape, dtype=self.backend.dtype, device=self.backend.device)
        return values.normal_(0, scale, generator=self.generator)

    def normal(self, *shape: int) -> Tensor:
        """fp32, as between a model's kernels, but with values that the backend's type holds without rounding."""
        return self.stored(*shape).float()

    def matrix(self, *shape: int) -> Tensor:
        """[.., N, C], which keeps normal inputs normal."""
        return self.stored(*shape, scale=max(shape[-1], 1) ** -0.5)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator, device=self.backend.device).int()

    def norm(self, width: int, *, bias: bool = False) -> Norm:
        return Norm(1 + self.normal(width) / 8, 1e-6, self.normal(width) if bias else None)

    def rope(self, axes: int) -> tuple[Rope, Tensor]:
        """Rope with neighbouring pairs and [T] positions or, for three axes, with halves and [T, 3]."""
        pairs = torch.arange(self.shape.rope_width // 2, device=self.backend.device)
        angles = torch.arange(POSITIONS, device=pairs.device)[:, None] * 10_000 ** -(pairs / len(pairs))
        rope = Rope(torch.stack([angles.cos(), angles.sin()], dim=1), (pairs % axes).int(), interleaved=axes == 1)
        return rope, self.integers(0, POSITIONS, self.tokens, axes).squeeze(1)

    def batch(self, mask: Callable[[int], Mask] = lambda _: masks.causal(), window: int | None = None) -> Batch:
        """On shuffled pages, with a mask made for each sequence's length."""
        free = torch.randperm(self._pages, generator=self.generator, device=self.backend.device).tolist()
        chunks = [
            Chunk(queries, keys, [free.pop() for _ in range(math.ceil(keys / PAGE))], mask(keys))
            for queries, keys in self.lengths
        ]
        return Batch.build(self.backend, chunks, PAGE, [window])

    def cache(self, batch: Batch, rows: Tensor) -> Tensor:
        """A cache with rows [K, width] in the batch's slots, and NaN in all the others."""
        cache = self.backend.new_cache(self._pages, PAGE, rows.shape[1]).fill_(math.nan)
        cache.flatten(0, 1)[batch.key_slots()] = rows.to(cache.dtype)
        return cache

    def grouped_cache(self, batch: Batch, rows: Tensor, rank: int) -> PagedCache:
        """The same in the backend's layout for grouped-query attention. rows [K, G, R + E]."""
        empty = self.backend.new_grouped_cache(self._pages, PAGE, rows.shape[1], rank, rows.shape[2] - rank)
        return copied_into(empty, self.cache(batch, rows.flatten(1)))

    @property
    def _pages(self) -> int:
        return 1 + sum(math.ceil(keys / PAGE) for _, keys in self.lengths)


def copied_into(target: PagedCache, cache: PagedCache) -> PagedCache:
    slots = torch.arange(cache.shape[0] * cache.shape[1], device=tensors_of(cache)[0].device)
    write_rows(read_rows(cache, slots), slots, target)
    return target


def as_int8(cache: PagedCache, groups: int, rank: int) -> PagedCache:
    """The same rows, rounded. A slot of NaN has scales of NaN."""
    (pages, page_size, width), device = cache.shape, tensors_of(cache)[0].device
    return copied_into(Int8Cache.empty(pages, page_size, groups, rank, width // groups - rank, device), cache)
