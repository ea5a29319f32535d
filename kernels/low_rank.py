"""Adapters' factors, as every backend reads them. They stay in fp32, which keeps a training step of any size."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from latentserve.kernels.memory import Memory

COLUMNS, RANKS = 64, 4  # outputs in a strip; a rank is a multiple of the second
RANK, DOWN, DOWN_STRIDE, UP, UP_STRIDE, SPANS, ENTRY = range(7)  # the words of an entry in a bank's table


@dataclass(frozen=True, eq=False)
class Factors:
    """One adapter's change to a matrix, or to each of a stack's M. A factor with one entry serves them all.

    Where modules are fused, each output has only its own module's ranks, so a strip of `up` keeps only those in use.
    """

    down: Tensor  # [M or 1, R, C]
    up: Tensor  # [M or 1, ranks of all the strips, COLUMNS]
    spans: Tensor  # [strips, 3] int32: where each starts in `up`, its first rank, and how many it has
    outputs: int

    @classmethod
    def of(cls, down: Tensor, up: Tensor, memory: Memory) -> "Factors":
        """The change `up @ down`. down [M or 1, R, C], up [M or 1, N, R]."""
        outputs, spare = up.shape[1], -down.shape[1] % RANKS
        strips = functional.pad(up.float(), (0, spare, 0, -outputs % COLUMNS)).unflatten(1, (-1, COLUMNS))
        used = strips.abs().amax(dim=(0, 2)) != 0
        begun = used.cumsum(dim=1) > 0
        kept = begun & (used.flip(1).cumsum(dim=1).flip(1) > 0)
        counts = kept.sum(dim=1)
        spans = torch.stack([counts.cumsum(0) - counts, (~begun).sum(dim=1), counts], dim=1).int()
        down, up = functional.pad(down.float(), (0, 0, 0, spare)), strips.mT[:, kept]
        return cls(memory.keep(down), memory.keep(up), memory.keep(spans), outputs)

    @cached_property
    def plain_up(self) -> Tensor:
        """[M or 1, N, R]."""
        ranks = torch.arange(self.down.shape[1], device=self.up.device) - self.spans[:, 1:2]
        strips = self.up.new_zeros(len(self.up), *ranks.shape, COLUMNS)
        strips[:, (ranks >= 0) & (ranks < self.spans[:, 2:])] = self.up
        return strips.mT.flatten(1, 2)[:, : self.outputs]

    @cached_property
    def entry(self) -> tuple[int, ...]:
        down, up = ((one.data_ptr(), one.stride(0) * (len(one) > 1)) for one in (self.down, self.up))
        return self.down.shape[1], *down, *up, self.spans.data_ptr()


@dataclass(frozen=True, eq=False)
class Bank:
    """Several adapters' factors for one weight. Kernels find them by their addresses, so making one copies none."""

    factors: tuple[Factors | None, ...]  # by an adapter's place
    table: Tensor  # [places, ENTRY] int64, with zeros where there are none
    shape: tuple[int, int, int, int]  # M, N, C and the largest R

    @classmethod
    def of(cls, factors: Sequence[Factors | None]) -> "Bank":
        given = [one for one in factors if one]
        table = torch.tensor([one.entry if one else (0,) * ENTRY for one in factors], device=given[0].down.device)
        matrices, rank = max(max(len(one.down), len(one.up)) for one in given), max(one.entry[RANK] for one in given)
        return cls(tuple(factors), table, (matrices, given[0].outputs, given[0].down.shape[2], rank))


class ExpertBanks(NamedTuple):
    adapters: Tensor  # [T] int32: each token's place in them
    gate_up: Bank | None
    down: Bank | None
