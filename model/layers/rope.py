"""The cosines and sines of a model's ropes, and the scales of its queries, by position."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.operands import Rope
from latentserve.kernels.ops import Ops
from latentserve.model.portable_math import cos_and_sin, log
from latentserve.model.spec import QueryGrowth, RopeSpec

POSITIONS_AT_ONCE = 1024  # keeps the float64 scratch small


class RopeTables:
    """Rows are worked out only as far as they are needed. The rest is address space, which costs a CPU nothing."""

    def __init__(self, max_positions: int, device: torch.device) -> None:
        self.max_positions, self.device, self.filled = max_positions, device, 0
        self._ropes: dict[RopeSpec, Rope] = {}

    def __getitem__(self, spec: RopeSpec) -> Rope:
        if spec not in self._ropes:
            pairs = len(spec.frequencies)
            axes = torch.tensor(spec.axes or [0] * pairs, dtype=torch.int32, device=self.device)
            with torch.inference_mode(False):  # or it could not be added to outside that mode
                table = torch.empty(self.max_positions, 2, pairs, device=self.device)
            self._ropes[spec] = Rope(table, axes, spec.interleaved)
            self._fill(spec, 0, self.filled)
        return self._ropes[spec]

    def cover(self, positions: int) -> None:
        """Make every table hold at least so many positions."""
        wanted = min(positions + -positions % POSITIONS_AT_ONCE, self.max_positions)
        for spec in self._ropes:
            self._fill(spec, self.filled, wanted)
        self.filled = max(self.filled, wanted)

    def _fill(self, spec: RopeSpec, begin: int, end: int) -> None:
        for first in range(begin, end, POSITIONS_AT_ONCE):
            last = min(first + POSITIONS_AT_ONCE, end)
            turns = np.stack(cos_and_sin(np.arange(first, last)[:, None] * np.array(spec.frequencies)), 1)
            self._ropes[spec].table[first:last] = torch.from_numpy(turns * spec.attention_factor)

    def growth(self, spec: QueryGrowth) -> "Growth":
        gains = [1 + spec.rate * log(1 + periods) for periods in range(-(-self.max_positions // spec.period))]
        return Growth(torch.tensor(gains, device=self.device), spec.period)


@dataclass(frozen=True, eq=False)
class Growth:
    gains: Tensor
    period: int

    def scale(self, backend: Ops, queries: Tensor, batch: Batch) -> None:
        """Where they lie. queries [T, C]."""
        backend.scale_by_position(queries, self.gains, self.period, batch.positions, out=queries)


def turn(backend: Ops, vectors: Tensor, rope: Rope, batch: Batch) -> None:
    """Rotate the first columns of vectors [T, H, W], where they lie."""
    turning = vectors[..., : 2 * len(rope.axes)]
    backend.rotate(turning, rope, batch.positions, out=turning)
