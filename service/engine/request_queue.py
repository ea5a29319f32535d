"""The scheduler's waiting sequences, kept so that finding the next to start does not look at them all."""

import itertools
from collections import OrderedDict, deque
from collections.abc import Container, Hashable, Iterator, Mapping
from typing import TypeAlias

from latentserve.service.engine.sequence import Sequence

Groups: TypeAlias = OrderedDict[Hashable, deque[Sequence]]  # by request group, oldest first


class RequestQueue:
    """Waiting sequences by owner, then by priority, and then by request group. Any thread may ask for its length."""

    def __init__(self) -> None:
        self._sequences: dict[Sequence, None] = {}
        self._by_owner = OrderedDict[str, dict[int, Groups]]()

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences)

    @property
    def owners(self) -> list[str]:
        """The owners that have a waiting sequence, from the one whose turn is next."""
        return list(self._by_owner)

    def add(self, sequence: Sequence, *, at_head: bool = False) -> None:
        """Queue a sequence behind, or else ahead of, its owner's others of the same priority."""
        self._sequences[sequence] = None
        by_priority = self._by_owner.setdefault(sequence.owner, {})
        groups = by_priority.setdefault(sequence.request.priority, OrderedDict())
        members = groups.setdefault(sequence.group, deque())
        if at_head:
            members.appendleft(sequence)
            groups.move_to_end(sequence.group, last=False)
        else:
            members.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        del self._sequences[sequence]
        by_priority = self._by_owner[sequence.owner]
        groups = by_priority[sequence.request.priority]
        groups[sequence.group].remove(sequence)
        if not groups[sequence.group]:
            del groups[sequence.group]
        if not groups:
            del by_priority[sequence.request.priority]
        if not by_priority:
            del self._by_owner[sequence.owner]

    def end_turn(self, owner: str) -> None:
        """Move an owner behind the others."""
        if owner in self._by_owner:
            self._by_owner.move_to_end(owner)

    def group_of(self, sequence: Sequence) -> Iterator[Sequence]:
        """Yield the waiting sequences of a waiting sequence's request group."""
        for groups in self._by_owner[sequence.owner].values():
            yield from groups.get(sequence.group, ())

    def in_order(
        self, owner: str, group_sizes: Mapping[Hashable, int], skipped: Container[Hashable]
    ) -> Iterator[Sequence]:
        """Yield an owner's sequences by priority, and then round-robin from the groups that have the fewest running.

        Between two sequences, the caller may change the queue, and may add request groups to `skipped`.
        """
        by_priority = self._by_owner.get(owner, {})
        for priority in sorted(by_priority):
            yield from _round_robin(by_priority.get(priority, OrderedDict()), group_sizes, skipped)


def _round_robin(groups: Groups, sizes: Mapping[Hashable, int], skipped: Container[Hashable]) -> Iterator[Sequence]:
    """Yield a sequence from each group in each round. A group sits out a round for each of its running sequences."""
    remaining = list(groups)
    members: dict[Hashable, Iterator[Sequence]] = {}
    for round_index in itertools.count():
        unfinished = []
        for group in remaining:
            if group in skipped:
                continue
            if round_index >= sizes.get(group, 0):
                if group not in members:
                    members[group] = iter(list(groups.get(group, ())))
                sequence = next(members[group], None)
                if sequence is None:
                    continue
                yield sequence
            unfinished.append(group)
        if not unfinished:
            return
        remaining = unfinished
