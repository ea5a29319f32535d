"""A model's tensors by name, one at a time."""

import math
import zlib
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from latentserve.model.sources.stored import Values, widened


class Source(ABC):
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
        return widened(self.values(name, *shape, index=index))

    def finish(self) -> None:  # noqa: B027
        """Call this once all has been read, and before anything made from it is used or kept."""


class Dummy(Source):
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
