"""Weight sources, which give a model's tensors one at a time, under their Hugging Face names."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.blocks import Blocks
from latentserve.kernels.file_blocks import FileBlocks, Quantized

Values: TypeAlias = Tensor | Quantized  # a tensor's values as they are stored: as floats, or block-quantised


def dequantized(values: Values) -> Tensor:
    return values if isinstance(values, Tensor) else values.values()


def unpacked(values: Values) -> Tensor | Blocks:
    return values.unpacked() if isinstance(values, FileBlocks) else values


def select_rows(values: Values, rows: slice | Tensor) -> Values:
    return values[rows] if isinstance(values, Tensor) else values.rows(rows)


class StoredTensor(Protocol):
    """A tensor in a file, before it is read."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, index: int | None = None) -> Values:
        """Read the tensor or, with `index`, only that entry of its first axis."""


class LazyTensor(NamedTuple):
    """A `StoredTensor` that is computed, when it is read, from one or more others."""

    shape: tuple[int, ...]
    compute: Callable[..., Values]  # takes the index, if the tensor is ever read with one

    def read(self, index: int | None = None) -> Values:
        return self.compute() if index is None else self.compute(index)


class WeightSource(ABC):
    """Where weight specs get their tensors. `loader/checkpoint.py` has the usual one."""

    quantized = False  # some matrices are quantised already, and their codes must be kept

    @property
    @abstractmethod
    def digest(self) -> str:
        """A digest of all the weights, for the fingerprint and for cache keys."""

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def values(self, name: str, *shape: int, index: int | None = None) -> Values:
        """Read a tensor that must have this shape, as it is stored. `index` picks one entry of its first axis."""

    def tensor(self, name: str, *shape: int, index: int | None = None) -> Tensor:
        """Read a tensor as `values` does, and dequantise it."""
        return dequantized(self.values(name, *shape, index=index))

    def finish(self) -> None:  # noqa: B027
        """Run the checks that need all reads to be over. Call it before anything that was read is used or kept."""


class DummySource(WeightSource):
    """Random bf16 weights for `--load-format dummy`, seeded by their names and scaled to keep activations near 1."""

    digest = "dummy"

    def __contains__(self, name: str) -> bool:
        return False

    def values(self, name: str, *shape: int, index: int | None = None) -> Tensor:
        if name.endswith("norm.weight"):
            return torch.ones(shape)
        if index is not None:
            shape = shape[1:]
        count = math.prod(shape)
        # Raw bits and one multiplication are the same on every processor, and torch's distributions are not.
        words = np.random.PCG64(zlib.crc32(f"{name} {index}".encode())).random_raw(-(-count // 8))
        levels = torch.from_numpy(words.view(np.int8)[:count]).view(shape)
        return levels.bfloat16().add_(0.5).mul_(math.sqrt(3 / shape[-1]) / 128)
