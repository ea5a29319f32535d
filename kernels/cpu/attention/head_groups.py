"""Which heads attend together, and which columns they need. Declared groups and a `Support` both come down to this."""

import functools
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.operands import Support

MAX_HEADS = 32  # in one group: more would push its queries and sums out of the L2 cache

Run = tuple[int, int]  # the first column, and how many


class Need(NamedTuple):
    """What one head reads."""

    source: int  # which of a cache row's groups
    keys: list[Run]  # of that group's columns, and of the query's
    values: Run


@dataclass(frozen=True)
class HeadGroups:
    table: Tensor  # [groups, 6] int32: first head, heads, source, key columns, first value column, value columns
    key_runs: Tensor  # [groups, runs, 2] int32, padded with empty runs
    heads: int  # the largest of any group, as are the next two
    key_width: int
    value_width: int

    @classmethod
    def of(cls, needs: list[Need]) -> "HeadGroups":
        """Group neighbouring heads with the same need."""
        table, key_runs, first = [], [], 0
        most_runs = max(1, *(len(need.keys) for need in needs))
        for need, members in groupby(needs):
            end, key_width = first + len(list(members)), sum(count for _, count in need.keys)
            for head in range(first, end, MAX_HEADS):
                table.append([head, min(MAX_HEADS, end - head), need.source, key_width, *need.values])
                key_runs.append(need.keys + [(0, 0)] * (most_runs - len(need.keys)))
            first = end
        _, heads, _, key_width, _, value_width = map(max, zip(*table, strict=True))
        return cls(torch.tensor(table).int(), torch.tensor(key_runs).int(), heads, key_width, value_width)


@functools.cache
def declared(heads: int, groups: int, keys: Run, value_width: int) -> HeadGroups:
    return HeadGroups.of([Need(head * groups // heads, [keys], (0, value_width)) for head in range(heads)])


_by_support: WeakKeyDictionary[Support, HeadGroups] = WeakKeyDictionary()


def supported(support: Support) -> HeadGroups:
    if support not in _by_support:
        by_head = zip(map(_runs, support.keys), map(_runs, support.values), strict=True)
        _by_support[support] = HeadGroups.of([Need(0, keys, _hull(values)) for keys, values in by_head])
    return _by_support[support]


def _runs(needed: Tensor) -> list[Run]:
    edges = np.flatnonzero(np.diff(needed.numpy(), prepend=False, append=False)).reshape(-1, 2).tolist()
    return [(first, end - first) for first, end in edges]


def _hull(runs: list[Run]) -> Run:
    return (runs[0][0], sum(runs[-1]) - runs[0][0]) if runs else (0, 0)
