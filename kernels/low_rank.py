"""LoRA weights, as every backend's `low_rank` kernel reads them.

`down` is LoRA's A and `up` its B. They stay in fp32, so that the smallest training step is not rounded away.
In shapes, R is the LoRA rank, and C and N are the matrix's inputs and outputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

COLUMNS = 64  # outputs in a strip of `up`
RANKS = 4  # a rank is padded to a multiple of this

# The int64 words of an adapter's entry in `Bank.table`, and their number. DOWN, UP and SPANS are addresses.
RANK, DOWN, DOWN_STRIDE, UP, UP_STRIDE, SPANS, ENTRY = range(7)


class WeightMemory(Protocol):
    """What storing factors needs of a backend."""

    def keep(self, tensor: Tensor) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class Factors:
    """One LoRA adapter's A and B for one matrix, or for each of the M matrices in a stack of heads or experts.

    A factor whose first axis has size 1 is shared by the whole stack.

    Where modules are fused, each output uses only its own module's ranks. So `up` is cut into strips of outputs, and a
    strip stores only the run of ranks that is not zero in it.
    """

    down: Tensor  # [M or 1, R, C]
    up: Tensor  # [M or 1, ranks of all the strips, COLUMNS]
    spans: Tensor  # [strips, 3] int32: where each strip starts in `up`, its first rank, and how many ranks it has
    outputs: int

    @classmethod
    def of(cls, down: Tensor, up: Tensor, memory: WeightMemory) -> "Factors":
        """Store the delta `up @ down`. down [M or 1, R, C], up [M or 1, N, R]."""
        outputs = up.shape[1]
        rank_padding = -down.shape[1] % RANKS
        strips = functional.pad(up.float(), (0, rank_padding, 0, -outputs % COLUMNS)).unflatten(1, (-1, COLUMNS))
        nonzero = strips.abs().amax(dim=(0, 2)) != 0  # [strips, R]
        from_first = nonzero.cumsum(dim=1) > 0
        up_to_last = nonzero.flip(1).cumsum(dim=1).flip(1) > 0
        stored = from_first & up_to_last
        counts = stored.sum(dim=1)
        spans = torch.stack([counts.cumsum(0) - counts, (~from_first).sum(dim=1), counts], dim=1).int()
        padded_down = functional.pad(down.float(), (0, 0, 0, rank_padding))
        return cls(memory.keep(padded_down), memory.keep(strips.mT[:, stored]), memory.keep(spans), outputs)

    @cached_property
    def plain_up(self) -> Tensor:
        """`up` as ordinary matrices, [M or 1, N, R]."""
        ranks = torch.arange(self.down.shape[1], device=self.up.device) - self.spans[:, 1:2]
        strips = self.up.new_zeros(len(self.up), *ranks.shape, COLUMNS)
        strips[:, (ranks >= 0) & (ranks < self.spans[:, 2:])] = self.up
        return strips.mT.flatten(1, 2)[:, : self.outputs]

    @cached_property
    def entry(self) -> tuple[int, ...]:
        """Its row of `Bank.table`. A factor that all matrices share has a stride of 0."""
        down_stride = self.down.stride(0) if len(self.down) > 1 else 0
        up_stride = self.up.stride(0) if len(self.up) > 1 else 0
        rank = self.down.shape[1]
        return rank, self.down.data_ptr(), down_stride, self.up.data_ptr(), up_stride, self.spans.data_ptr()


@dataclass(frozen=True, eq=False)
class Bank:
    """Several LoRA adapters' factors for one weight. Kernels find them by address, so making a bank copies none."""

    factors: tuple[Factors | None, ...]  # by the adapter's index, as in `Batch.adapters`
    table: Tensor  # [adapters, ENTRY] int64, with zeros for an adapter that leaves this weight alone
    shape: tuple[int, int, int, int]  # M, N, C and the largest R

    @classmethod
    def of(cls, factors: Sequence[Factors | None]) -> "Bank":
        present = [adapter for adapter in factors if adapter]
        entries = [adapter.entry if adapter else (0,) * ENTRY for adapter in factors]
        table = torch.tensor(entries, device=present[0].down.device)
        matrices = max(max(len(adapter.down), len(adapter.up)) for adapter in present)
        rank = max(adapter.entry[RANK] for adapter in present)
        return cls(tuple(factors), table, (matrices, present[0].outputs, present[0].down.shape[2], rank))


class ExpertBanks(NamedTuple):
    """The LoRA banks of a MoE layer's two GEMMs."""

    adapters: Tensor  # [T] int32: each token's index in them
    gate_up: Bank | None
    down: Bank | None
