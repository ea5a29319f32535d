"""A paged cache of int8 values, with one scale for each group's latent and another for its rope key."""

from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

HEADROOM = (1 + 2**-8) / 127  # a scale is a part's largest size times this, so that its rounding to bf16 clips nothing


@dataclass(frozen=True)
class Int8Cache:
    steps: Tensor  # [pages, page_size, G * (R + E)] int8
    scales: Tensor  # [pages, page_size, G, 2] bf16. A step times its scale is exact in fp32.
    rank: int  # R

    @classmethod
    def empty(
        cls, pages: int, page_size: int, groups: int, rank: int, rope_width: int, device: torch.device
    ) -> "Int8Cache":
        steps = torch.empty(pages, page_size, groups * (rank + rope_width), dtype=torch.int8, device=device)
        return cls(steps, steps.new_empty(pages, page_size, groups, 2, dtype=torch.bfloat16), rank)

    @property
    def shape(self) -> torch.Size:
        return self.steps.shape

    @property
    def groups(self) -> int:
        return self.scales.shape[2]

    def __len__(self) -> int:
        return len(self.steps)


PagedCache: TypeAlias = Tensor | Int8Cache


def read_rows(cache: PagedCache, slots: Tensor) -> Tensor:
    """[slots, width] the values in either kind of cache, in plain torch."""
    if isinstance(cache, Tensor):
        return cache.flatten(0, 1)[slots]
    steps, scales = cache.steps.flatten(0, 1)[slots].unflatten(1, (cache.groups, -1)), cache.scales.flatten(0, 1)[slots]
    is_rope = torch.arange(steps.shape[2], device=steps.device) >= cache.rank
    return (steps * scales.float()[..., is_rope.long()]).flatten(1)


def write_rows(rows: Tensor, slots: Tensor, cache: Int8Cache) -> None:
    """Round rows [slots, width] into the cache, in plain torch."""
    parts = rows.float().unflatten(1, (cache.groups, -1)).tensor_split([cache.rank], dim=2)
    scales = [(part.abs().amax(dim=2, keepdim=True) * HEADROOM).bfloat16() for part in parts]
    steps = torch.cat([part / scale for part, scale in zip(parts, scales, strict=True)], dim=2)
    cache.steps.flatten(0, 1)[slots] = steps.nan_to_num(0, 0, 0).round().flatten(1).to(torch.int8)
    cache.scales.flatten(0, 1)[slots] = torch.cat(scales, dim=2)
