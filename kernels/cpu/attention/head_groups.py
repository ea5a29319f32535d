"""Which heads attend together in one task, and which columns of the cache they read.

Under GQA those are the heads of one KV head. Under MLA they are all the heads, unless a `Support` says that some read
fewer columns, as in a converted model.
"""

import functools
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.blocks import HADAMARD_SIZE
from latentserve.kernels.cpu.simd.vector import LANES
from latentserve.kernels.operands import Support

MAX_HEADS = 32  # the most in one group, as more would push its queries and accumulators out of the L2 cache

Run: TypeAlias = tuple[int, int]  # consecutive columns: the first, and how many


class HeadColumns(NamedTuple):
    """What one head reads."""

    kv_head: int  # which of a cache row's G groups
    keys: list[Run]  # the columns of that KV head that it scores, which number the query's columns too
    values: Run


class Strips(NamedTuple):
    """How the integer GEMMs cut a row's latent and its rope key into strips of columns.

    The cuts do not depend on which columns a head reads, so skipping those where its query is zero changes no bit.
    """

    rank: int
    rope_width: int
    width: int
    uses_hadamard: bool

    def fit(self, columns: HeadColumns) -> HeadColumns:
        """Return a head's columns with at most one run of keys in each strip.

        The Hadamard transform mixes the columns of a block, so it needs whole blocks. Without it a run of keys still
        takes whole vectors, so that a query's norm is summed in the same lanes.
        """
        block = HADAMARD_SIZE if self.uses_hadamard else LANES
        keys = []
        for part_start, part_end in ((0, self.rank), (self.rank, self.rank + self.rope_width)):
            for start in range(part_start, part_end, self.width):
                keys.append(_whole_blocks(columns.keys, start, min(start + self.width, part_end), block))
        values = _whole_blocks([columns.values], 0, self.rank, block) if self.uses_hadamard else columns.values
        return HeadColumns(columns.kv_head, [(first, count) for first, count in keys if count], values)


@dataclass(frozen=True)
class HeadGroups:
    """Runs of neighbouring heads that read the same columns, as tables for the kernel."""

    table: Tensor  # [groups, 6] int32: first head, heads, KV head, key columns, first value column, value columns
    key_runs: Tensor  # [groups, runs, 2] int32, padded with empty runs
    heads: int  # the largest of any group, as are the next two
    key_width: int
    value_width: int

    @classmethod
    def of(cls, by_head: list[HeadColumns], strips: Strips | None) -> "HeadGroups":
        if strips:
            by_head = [strips.fit(columns) for columns in by_head]
        max_runs = max(1, *(len(columns.keys) for columns in by_head))
        table = []
        key_runs = []
        first = 0
        for columns, members in groupby(by_head):
            end = first + len(list(members))
            key_width = sum(count for _, count in columns.keys)
            for head in range(first, end, MAX_HEADS):
                table.append([head, min(MAX_HEADS, end - head), columns.kv_head, key_width, *columns.values])
                key_runs.append(columns.keys + [(0, 0)] * (max_runs - len(columns.keys)))
            first = end
        _, heads, _, key_width, _, value_width = map(max, zip(*table, strict=True))
        return cls(torch.tensor(table).int(), torch.tensor(key_runs).int(), heads, key_width, value_width)


@functools.cache
def by_kv_head(
    heads: int, kv_heads: int, keys: tuple[Run, ...], value_width: int, strips: Strips | None = None
) -> HeadGroups:
    """Group the heads that share a KV head."""
    by_head = [HeadColumns(head * kv_heads // heads, list(keys), (0, value_width)) for head in range(heads)]
    return HeadGroups.of(by_head, strips)


_by_support: WeakKeyDictionary[Support, dict[Strips | None, HeadGroups]] = WeakKeyDictionary()


def by_support(support: Support, strips: Strips | None) -> HeadGroups:
    """Group the heads for which the same columns matter."""
    known = _by_support.setdefault(support, {})
    if strips not in known:
        runs = zip(map(_runs, support.keys), map(_runs, support.values), strict=True)
        known[strips] = HeadGroups.of([HeadColumns(0, keys, _covering(values)) for keys, values in runs], strips)
    return known[strips]


def _runs(needed: Tensor) -> list[Run]:
    """List the runs of true values in a boolean vector."""
    edges = np.flatnonzero(np.diff(needed.numpy(), prepend=False, append=False)).reshape(-1, 2).tolist()
    return [(first, end - first) for first, end in edges]


def _covering(runs: list[Run]) -> Run:
    """Return the shortest run that covers all of these."""
    return (runs[0][0], sum(runs[-1]) - runs[0][0]) if runs else (0, 0)


def _whole_blocks(runs: list[Run], start: int, end: int, size: int) -> Run:
    """Cover the runs' columns from `start` up to `end` with whole blocks of a size, which are counted from `start`."""
    blocks = [(first, min(size, end - first)) for first in range(start, end, size)]
    return _covering([block for block in blocks if any(_overlap(block, run) for run in runs)])


def _overlap(a: Run, b: Run) -> bool:
    return max(a[0], b[0]) < min(sum(a), sum(b))
