"""Which heads attend together, and which columns of a key they need."""

import functools
from dataclasses import dataclass
from itertools import groupby
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.operands import Support

MAX_HEADS = 32  # in one group: more would push its queries and sums out of the L2 cache

Run = tuple[int, int]  # the first column, and how many


@dataclass(frozen=True)
class HeadGroups:
    table: Tensor  # [G, 5] int32: first head, heads, key columns, first value column, value columns
    key_runs: Tensor  # [G, runs, 2] int32, padded with empty runs
    heads: int  # the largest of any group, as are the next two
    key_width: int
    value_width: int

    @classmethod
    def of(cls, needs: list[tuple[list[Run], Run]], max_heads: int) -> "HeadGroups":
        """Group neighbouring heads that need the same runs of the key, and the same run of the value."""
        table, key_runs, first = [], [], 0
        most_runs = max(1, *(len(runs) for runs, _ in needs))
        for (runs, value_run), members in groupby(needs):
            end = first + len(list(members))
            for head in range(first, end, max_heads):
                table.append([head, min(max_heads, end - head), sum(count for _, count in runs), *value_run])
                key_runs.append(runs + [(0, 0)] * (most_runs - len(runs)))
            first = end
        _, heads, key_width, _, value_width = map(max, zip(*table, strict=True))
        return cls(torch.tensor(table).int(), torch.tensor(key_runs).int(), heads, key_width, value_width)


@functools.cache
def whole_keys(heads: int, key_width: int, value_width: int, shared: bool) -> HeadGroups:
    """For heads that need every column, of keys that they share or that each has to itself."""
    return HeadGroups.of([([(0, key_width)], (0, value_width))] * heads, MAX_HEADS if shared else 1)


_by_support: WeakKeyDictionary[Support, HeadGroups] = WeakKeyDictionary()


def supported(support: Support) -> HeadGroups:
    if support not in _by_support:
        needs = [(_runs(keys), _hull(_runs(values))) for keys, values in zip(support.keys, support.values, strict=True)]
        _by_support[support] = HeadGroups.of(needs, MAX_HEADS)
    return _by_support[support]


def _runs(needed: Tensor) -> list[Run]:
    edges = np.flatnonzero(np.diff(needed.numpy(), prepend=False, append=False)).reshape(-1, 2).tolist()
    return [(first, end - first) for first, end in edges]


def _hull(runs: list[Run]) -> Run:
    return (runs[0][0], sum(runs[-1]) - runs[0][0]) if runs else (0, 0)
