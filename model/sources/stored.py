"""A tensor in a file, before it is read."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from latentserve.kernels.blocks import Blocks

Values: TypeAlias = Tensor | Blocks


class Stored(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, index: int | None = None) -> Values:
        """With `index`, only that entry of the first axis."""


class Derived(NamedTuple):
    """One that is made from others, or from a part of one."""

    shape: tuple[int, ...]
    make: Callable[..., Values]

    def read(self, index: int | None = None) -> Values:
        return self.make() if index is None else self.make(index)


def widened(values: Values) -> Tensor:
    return values.values() if isinstance(values, Blocks) else values


def rows_of(values: Values, chosen: slice | Tensor) -> Values:
    return values.rows(chosen) if isinstance(values, Blocks) else values[chosen]


def fields_of(packed: Tensor, bits: int) -> Tensor:
    """[..., bytes] -> [..., bytes, 8 / bits] uint8: each byte's fields, lowest first."""
    data = packed.contiguous().view(torch.uint8)
    return torch.stack([data >> shift & 2**bits - 1 for shift in range(0, 8, bits)], dim=-1)
