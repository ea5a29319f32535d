"""Weights as small integers, in a form that is the same on every processor.

A row is cut into groups of 64 inputs. Each group is *turned* by a Hadamard matrix, which spreads an outlier over all
its values, and is rounded with a scale of its own. A product's inputs are turned and rounded alike. The matrix is its
own inverse, so the two turns cancel.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from latentserve.kernels.operands import Gate

GROUP = 64
# What the 4-bit codes stand for: the 16 values that round a normal distribution with the least error.
LEVELS = (-127, -96, -75, -58, -44, -31, -18, -6, 6, 18, 31, 44, 58, 75, 96, 127)
LEVELS_SPREAD = 46.5  # that distribution's standard deviation


@dataclass(frozen=True)
class Rounded:
    """A matrix [N, C]. The depth is C, padded to whole groups."""

    # [depth / 4, N] int32 of four int8, or [depth / 8, N] of eight codes: four in the bytes' low halves, then four more
    words: Tensor
    scales: Tensor  # [depth / GROUP, N] bf16
    balance: Tensor  # [C] fp32: the weights were divided by this before the turn, and inputs are multiplied by it

    @property
    def shape(self) -> tuple[int, int]:
        return self.words.shape[1], len(self.balance)

    @property
    def bits(self) -> int:
        return 4 if len(self.words) == len(self.scales) * GROUP // 8 else 8

    def values(self) -> Tensor:
        """[N, C] fp32: the matrix that it stands for."""
        steps = self.words.T.contiguous().view(torch.int8)
        if self.bits == 4:
            fours = steps.unflatten(1, (-1, 4)).int()
            steps = torch.tensor(LEVELS)[torch.cat([fours & 15, fours >> 4 & 15], dim=2).flatten(1)]
        turned = steps.unflatten(1, (-1, GROUP)).float() @ hadamard() * self.scales.T[..., None]
        return turned.flatten(1)[:, : len(self.balance)] * self.balance


class Calibrator(Protocol):
    """What a backend offers if its rounding gains from seeing a matrix's inputs."""

    def plain_backend(self) -> Any:
        """A `Backend` that does not quantise, and gives the same bits everywhere, to find those inputs with."""

    def round(self, values: Tensor, samples: Tensor) -> Rounded:
        """values [N, C], and any number of its inputs [T, C] fp32."""

    def pack(self, matrices: Iterable[Rounded], count: int | None, gated: Gate | bool, bias: Tensor | None) -> Any:
        """A `Weight` for a stack of `count` matrices or, without a count, for a single one."""


@functools.cache
def hadamard() -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < GROUP:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / GROUP**0.5
