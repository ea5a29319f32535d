"""Which running sequences are preempted, when slots or pages run short.

Slots and pages are shared by dominant resource fairness, which is max-min fairness over several resources: an owner's
share is the larger of its fractions of the two. Within an owner, the sequence to go has the highest `priority` number,
and is the youngest of the largest request group among those.
"""

import math
from collections import Counter
from operator import attrgetter

from latentserve.service.engine.fairness import Candidate, choose_victim, group_by
from latentserve.service.engine.kv_cache.groups import PrefixHit
from latentserve.service.engine.kv_cache.manager import KVCacheManager, PageShortfall
from latentserve.service.engine.sequence import Sequence

# An owner's only running sequence is preempted for an owner with none, if it is this many times as long as theirs.
MIN_LENGTH_RATIO = 8
MAX_PREEMPTIONS = 16  # after which it keeps its pages, so that it ends


class Shares:
    """The slots and pages that each owner holds. It is a snapshot, and changes nothing in the scheduler."""

    def __init__(self, running: list[Sequence], kv_cache: KVCacheManager, max_num_seqs: int) -> None:
        self.group_sizes = Counter(map(attrgetter("group"), running))
        self._running = list(running)
        self._kv_cache = kv_cache
        self._max_num_seqs = max_num_seqs
        self._by_owner = group_by(running, attrgetter("owner"))
        self._num_pages = kv_cache.full.num_pages_by_owner.copy()
        self._dropped_refs = Counter[int]()  # by page, those of the sequences that count as preempted
        self._too_many_pages: dict[str, int] = {}  # by owner, the smallest shortfall that preemption could not meet

    def of(self, owner: str) -> float:
        """Return an owner's dominant share."""
        return self._share(len(self._by_owner.get(owner, ())), self._num_pages[owner])

    def has_slot_for(self, sequence: Sequence) -> bool:
        """Return whether a waiting sequence can have a free slot, or preempt another for one."""
        return self._has_free_slot or self._victim_for(sequence, self.of(sequence.owner)) is not None

    def victim(self) -> Sequence:
        """Return the sequence to preempt when the running ones outgrow the pages. An owner's only one goes last."""
        return choose_victim(map(self._candidate, self._by_owner), taker_holds=0) or self._running[-1]

    def victims_for(self, sequence: Sequence, hit: PrefixHit) -> list[Sequence] | None:
        """Return the sequences to preempt so that this one has a slot and its pages, and each that stays a spare page.

        Returns None if it has no claim to that much. Ask for an owner's sequences in the queue's order, in which no
        later one has a stronger claim.
        """
        shortfall = PageShortfall(self._kv_cache, sequence, hit)
        num_lacking = shortfall.num_pages
        if self._has_room(shortfall):
            return []
        if num_lacking >= self._too_many_pages.get(sequence.owner, math.inf):
            return None
        share = self.of(sequence.owner)
        after = Shares(self._running, self._kv_cache, self._max_num_seqs)
        victims = []
        while not after._has_room(shortfall):
            victim = after._victim_for(sequence, share)
            if not victim and not share and after._has_free_slot:
                victim = after._much_longer_than(sequence)
            if not victim:
                self._too_many_pages[sequence.owner] = num_lacking
                return None
            victims.append(victim)
            shortfall.count_as_freed(after._count_as_preempted(victim))
        return victims

    @property
    def _has_free_slot(self) -> bool:
        return len(self._running) < self._max_num_seqs

    def _has_room(self, shortfall: PageShortfall) -> bool:
        return self._has_free_slot and shortfall.num_pages + len(self._running) <= 0

    def _share(self, num_slots: int, num_pages: int) -> float:
        return max(num_slots / self._max_num_seqs, num_pages / self._kv_cache.full.num_pages)

    def _victim_for(self, sequence: Sequence, share: float) -> Sequence | None:
        """Return the next sequence to make way for one whose owner has this share: another owner's, or else its own."""
        larger = [owner for owner in self._by_owner if self.of(owner) > share]
        if victim := choose_victim(map(self._candidate, larger), share):
            return victim
        if sequence.owner not in self._by_owner:
            return None
        victim = self._first_to_go(sequence.owner)
        claim = (sequence.request.priority, self.group_sizes[sequence.group] + 1)
        return victim if claim < self._rank(victim) else None

    def _much_longer_than(self, sequence: Sequence) -> Sequence | None:
        """Return the longest sequence that makes way for a short one even though it is its owner's last."""
        willing = [
            other
            for other in self._running
            if len(other.token_ids) >= MIN_LENGTH_RATIO * len(sequence.token_ids)
            and other.times_preempted < MAX_PREEMPTIONS
        ]
        return max(willing, key=lambda other: len(other.token_ids), default=None)

    def _candidate(self, owner: str) -> Candidate[Sequence]:
        victim = self._first_to_go(owner)
        num_slots_after = len(self._by_owner[owner]) - 1
        num_pages_after = self._num_pages[owner] - len(self._pages_freed_by(victim))
        return Candidate(victim, self.of(owner), self._share(num_slots_after, num_pages_after))

    def _first_to_go(self, owner: str) -> Sequence:
        return max(reversed(self._by_owner[owner]), key=self._rank)

    def _rank(self, sequence: Sequence) -> tuple[int, int]:
        return sequence.request.priority, self.group_sizes[sequence.group]

    def _pages_freed_by(self, victim: Sequence) -> list[int]:
        ref_counts = self._kv_cache.full.pool.ref_counts
        return [page for page in victim.kv.pages if ref_counts[page] == self._dropped_refs.get(page, 0) + 1]

    def _count_as_preempted(self, victim: Sequence) -> list[int]:
        """Take a sequence out of the snapshot, and return the pages that this would free."""
        freed = self._pages_freed_by(victim)
        self._dropped_refs.update(victim.kv.pages)
        self._num_pages[victim.owner] -= len(freed)
        self.group_sizes[victim.group] -= 1
        self._running.remove(victim)
        self._by_owner[victim.owner].remove(victim)
        if not self._by_owner[victim.owner]:
            del self._by_owner[victim.owner]
        return freed
