"""Rotary position embeddings (RoPE) at run time: their tables, and the scaling of queries by position.

`families/rope.py` works out the frequencies from a config.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.operands import Rope
from latentserve.kernels.ops import Ops
from latentserve.model.portable_math import cos_and_sin, log
from latentserve.model.spec import QueryScalingSpec, RopeSpec

POSITIONS_AT_ONCE = 1024  # keeps the float64 scratch small


@dataclass(frozen=True, eq=False)
class QueryScaling:
    """A `QueryScalingSpec` as a table of gains, one for each `period` positions."""

    gains: Tensor
    period: int

    def apply(self, ops: Ops, q: Tensor, batch: Batch) -> None:
        """Scale queries [T, width] in place."""
        ops.scale_by_position(q, self.gains, self.period, batch.positions, out=q)


class RopeTables:
    """The tables by position that a model's layers share.

    Cosines and sines are computed only as far as `fill_up_to` asks. On a CPU the untouched rest takes no memory.
    """

    def __init__(self, max_positions: int, device: torch.device) -> None:
        self.max_positions = max_positions
        self.device = device
        self.num_filled = 0  # how many positions have been computed
        self._ropes: dict[RopeSpec, Rope] = {}
        self._query_scalings: dict[QueryScalingSpec, QueryScaling] = {}

    def rope(self, spec: RopeSpec) -> Rope:
        if spec not in self._ropes:
            pairs = len(spec.frequencies)
            axes = torch.tensor(spec.axes or [0] * pairs, dtype=torch.int32, device=self.device)
            with torch.inference_mode(False):  # otherwise `fill_up_to` could not write to it outside that mode
                table = torch.empty(self.max_positions, 2, pairs, device=self.device)
            self._ropes[spec] = Rope(table, axes, spec.interleaved)
            self._fill(spec, 0, self.num_filled)
        return self._ropes[spec]

    def query_scaling(self, spec: QueryScalingSpec) -> QueryScaling:
        if spec not in self._query_scalings:
            periods = range(-(-self.max_positions // spec.period))
            gains = torch.tensor([1 + spec.rate * log(1 + period) for period in periods], device=self.device)
            self._query_scalings[spec] = QueryScaling(gains, spec.period)
        return self._query_scalings[spec]

    def fill_up_to(self, positions: int) -> None:
        """Fill every table for at least this many positions."""
        rounded_up = positions + -positions % POSITIONS_AT_ONCE
        end = min(rounded_up, self.max_positions)
        for spec in self._ropes:
            self._fill(spec, self.num_filled, end)
        self.num_filled = max(self.num_filled, end)

    def _fill(self, spec: RopeSpec, begin: int, end: int) -> None:
        for start in range(begin, end, POSITIONS_AT_ONCE):
            stop = min(start + POSITIONS_AT_ONCE, end)
            angles = np.arange(start, stop)[:, None] * np.array(spec.frequencies)
            rows = np.stack(cos_and_sin(angles), axis=1) * spec.attention_factor
            self._ropes[spec].table[start:stop] = torch.from_numpy(rows)


def apply_rope(ops: Ops, vectors: Tensor, rope: Rope, batch: Batch) -> None:
    """Rotate vectors [T, H, width] in place. Under partial RoPE, only their first columns rotate."""
    rotated = vectors[..., : 2 * len(rope.axes)]
    ops.rotate(rotated, rope, batch.positions, out=rotated)
