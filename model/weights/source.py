"""A model's tensors by name, one at a time."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.blocks import Blocks

Values: TypeAlias = Tensor | Blocks


class StoredTensor(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, index: int | None = None) -> Values:
        """With `index`, only that entry of the first axis."""


class LazyTensor(NamedTuple):
    """One that is made from others, or from a part of one."""

    shape: tuple[int, ...]
    make: Callable[..., Values]

    def read(self, index: int | None = None) -> Values:
        return self.make() if index is None else self.make(index)


def dequantized(values: Values) -> Tensor:
    return values.values() if isinstance(values, Blocks) else values


def select_rows(values: Values, chosen: slice | Tensor) -> Values:
    return values.rows(chosen) if isinstance(values, Blocks) else values[chosen]


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    """[..., bytes] -> [..., bytes, 8 / bits] uint8: each byte's fields, lowest first."""
    data = packed.contiguous().view(torch.uint8)
    return torch.stack([data >> shift & 2**bits - 1 for shift in range(0, 8, bits)], dim=-1)


class WeightSource(ABC):
    quantised = False  # some of its matrices are `Blocks` that must not be rounded again

    @property
    @abstractmethod
    def digest(self) -> str:
        """Of all the values."""

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def values(self, name: str, *shape: int, index: int | None = None) -> Values:
        """Those of a tensor that must have this shape, as they are stored.

        With `index`, only that entry of its first axis.
        """

    def tensor(self, name: str, *shape: int, index: int | None = None) -> Tensor:
        return dequantized(self.values(name, *shape, index=index))

    def finish(self) -> None:  # noqa: B027
        """Call this once all has been read, and before anything made from it is used or kept."""


class DummySource(WeightSource):
    """Random bf16 weights, seeded by their names, at sizes that keep activations near 1."""

    digest = "dummy"

    def __contains__(self, name: str) -> bool:
        return False

    def values(self, name: str, *shape: int, index: int | None = None) -> Tensor:
        if name.endswith("norm.weight"):
            return torch.ones(shape)
        shape = shape if index is None else shape[1:]
        # Raw bits and one product are the same on every processor, and torch's distributions are not.
        bits = np.random.PCG64(zlib.crc32(f"{name} {index}".encode())).random_raw(-(-math.prod(shape) // 8))
        steps = torch.from_numpy(bits.view(np.int8)[: math.prod(shape)]).view(shape)
        return steps.bfloat16().add_(0.5).mul_(math.sqrt(3 / shape[-1]) / 128)
