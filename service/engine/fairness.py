"""Max-min fairness: the rule by which owners share everything in the server.

An owner that wants less than an even share gets all that it wants, and the others split the rest evenly. How many
requests an owner sends, and their priorities, decide only how its own share is spent. The rule has two forms:

- What is held, such as slots, pages, memory and places in the queue, is taken back from the owner that holds most.
  That is `choose_victim`.
- What is used up, such as a step's tokens and an encoder's time, goes to the owner that has had least. That is
  `FairQueue`.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterable
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


class Candidate(NamedTuple, Generic[Item]):
    """The request that an owner would lose first."""

    victim: Item
    held: float  # by its owner
    held_after: float  # by its owner, without the victim


def choose_victim(candidates: Iterable[Candidate[Item]], taker_holds: float = -math.inf) -> Item | None:
    """Return the candidate of the owner that holds most, or None if no owner can spare one.

    An owner can spare it if it would still hold more than the taker holds now. So nothing is taken back and forth.
    """
    sparable = [candidate for candidate in candidates if candidate.held_after > taker_holds]
    return max(sparable, key=attrgetter("held")).victim if sparable else None


class FairQueue(Generic[Key]):
    """Fair queuing in virtual time: it counts the service that each key has had, and the least served goes next.

    A key that arrives starts level with those that are backlogged, less `burst`. So an idle key saves up no more than
    that, and a busy one owes nothing for what it used while it was alone.
    """

    def __init__(self, burst: float = 0) -> None:
        self._burst = burst
        self._virtual_time = 0.0
        self._served: dict[Key, float] = {}

    def served(self, key: Key) -> float:
        return self._served.get(key, self._virtual_time - self._burst)

    def least_served(self, keys: Iterable[Key]) -> Key:
        return min(keys, key=self.served)

    def charge(self, key: Key, amount: float, backlogged: Collection[Key]) -> None:
        """Count service that a key has had. `backlogged` has all the keys that still want more."""
        served = self._served | {other: self.served(other) for other in backlogged}
        served[key] = self.served(key) + amount
        if key not in backlogged:  # time passes for the others, so that a stream of newcomers cannot starve them
            self._virtual_time += amount / (len(backlogged) + 1)
        if backlogged:
            self._virtual_time = max(self._virtual_time, min(map(served.__getitem__, backlogged)))
        start = self._virtual_time - self._burst
        self._served = {other: total for other, total in served.items() if total > start or other in backlogged}


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Return the items under their keys, in the order that they came in."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
