"""Which tokens run in each step. There are no phases: a sequence owes some tokens, and a step has a budget.

Slots, pages and the budget are shared between groups, such as the choices of one HTTP request, whatever their size.
"""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TypeAlias
from weakref import WeakKeyDictionary

from latentserve.service.engine.request import Request, Token
from latentserve.service.engine.scheduling.page_pool import CachedPage, PagePool
from latentserve.service.engine.scheduling.prefix_cache import PrefixCache
from latentserve.service.engine.scheduling.restoring import Disk
from latentserve.service.engine.scheduling.sequence import Sequence
from latentserve.service.engine.scheduling.shares import (
    Shares,
    Turns,
    group_sizes,
    interleaved,
    share_out,
    take_turns,
    tokens_to_cut,
    tokens_to_next_cut,
)
from latentserve.service.engine.scheduling.snapshots import Snapshots
from latentserve.service.engine.scheduling.window_pages import WindowPages

Predictions: TypeAlias = dict[Sequence, list[Token]]  # the scores of prompt tokens, and then new tokens
Allowance: TypeAlias = Callable[[list[Sequence], list[Sequence]], int]  # prompt tokens, given the streams and prompts

TENANCIES = itertools.count()
MAX_OVERTAKEN = 64  # smaller requests that may pass one that is waiting for pages


@dataclass
class Totals:
    prefix_cache_queries: int = 0  # in tokens
    prefix_cache_hits: int = 0
    preemptions: int = 0


class Scheduler:
    def __init__(
        self,
        pool: PagePool,
        token_budget: int,
        max_sequences: int,
        prefix_caching: bool = True,
        windows: WindowPages | None = None,
        snapshots: Snapshots | None = None,
        disk: Disk | None = None,
        stages: int = 1,
    ) -> None:
        self.pool, self.windows, self.snapshots, self.token_budget = pool, windows, snapshots, token_budget
        self.max_sequences = min(max_sequences, token_budget)  # so that each can have a token in every step
        self.prefixes = PrefixCache(pool, prefix_caching, windows, snapshots, disk)
        self.turns = Turns(stages)
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []  # oldest first
        self.free_seats = list(reversed(range(self.max_sequences)))
        self.prompt_tokens_had = Counter[Hashable]()  # by each group, since it last had no prompt to read
        self.totals = Totals()
        self.started_at = WeakKeyDictionary[Request, float]()  # when each first left the queue. Any thread may read it.
        # Tokens that a mask ties together, where they are more than a step's budget. They run beside the steps' plans.
        self.ties: Shares = {}
        self.prompt_budget = token_budget  # of the last plan
        self.holding_back = False  # groups that have not begun, for new weights

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.seat < 0:
            self.waiting.remove(sequence)
            return
        if self.prefixes.restorer:
            self.prefixes.restorer.save_all(sequence)
        self.running.remove(sequence)
        self.ties.pop(sequence, None)
        self.free_seats.append(sequence.seat)
        self.pool.release(sequence.pages)
        sequence.seat, sequence.pages, sequence.away = -1, [], False
        if self.windows:
            self.windows.release(sequence)
        if self.snapshots:
            self.snapshots.release(sequence)

    def schedule(self, allowance: Allowance | None = None) -> Shares:
        self._make_room()
        self._admit()
        singles, prompts = list[Sequence](), list[Sequence]()
        for sequence in self.turns.next(self.running):
            (singles if len(sequence.token_ids) - sequence.rows_cached == 1 else prompts).append(sequence)
        shares = dict.fromkeys(sorted(take_turns(singles), key=lambda one: one.adapter), 1)  # neighbours share factors
        reading = (one.group for one in self.running if len(one.token_ids) - one.rows_cached > 1)
        had = self.prompt_tokens_had = Counter({group: self.prompt_tokens_had[group] for group in reading})
        if prompts:
            budget = self.token_budget - len(shares)
            if allowance and (streams := [one for one in shares if len(one.token_ids) > len(one.request.prompt)]):
                budget = min(budget, allowance(streams, prompts))
            self.prompt_budget = max(1, budget)
            self._set_ties_aside(prompts)
            fitting = [one for one in prompts if one not in self.ties and tokens_to_cut(one, self.prompt_budget)]
            for sequence, tokens in share_out(fitting, budget, had).items() if fitting else ():
                shares[sequence] = tokens
                had[sequence.group] += tokens
        if self.windows:
            self._give_window_pages(self.windows, shares)
        self.plan_snapshots(shares)
        return shares

    def plan_snapshots(self, shares: Shares) -> None:
        if self.snapshots:
            for sequence, rows in shares.items():
                self.snapshots.plan(sequence, rows)

    def reserve(self, sequence: Sequence, guesses: int) -> int:
        """Find slots for up to so many guesses, and return how many. Every sequence keeps a page to grow into."""
        lacking = self.pool.pages_for(len(sequence.token_ids) + guesses) - len(sequence.pages)
        spare = 0 if self.waiting else self.pool.available - len(self.running)
        sequence.pages += [self.pool.allocate() for _ in range(min(lacking, spare))]
        pages = len(sequence.pages)
        if self.windows:
            self.windows.grow(sequence, len(sequence.token_ids) + guesses)
            pages = min(pages, len(sequence.window_pages))
        return min(guesses, pages * self.pool.page_size - len(sequence.token_ids))

    def record(self, shares: Shares, predictions: Predictions) -> None:
        size = self.pool.page_size
        for sequence, rows in shares.items():
            sequence.advance(rows, predictions.get(sequence, []))
            self.ties.pop(sequence, None)
            if sequence.rows_cached // size > sequence.pages_published:
                self.prefixes.publish(sequence)
            if self.windows:
                self.windows.slide(sequence)
            if self.snapshots:
                self.snapshots.publish(sequence)
            if self.prefixes.restorer and 0 <= sequence.rows_cached - len(sequence.request.prompt) < rows:
                self.prefixes.restorer.save_all(sequence)

    @property
    def usage(self) -> float:
        """The share of pages that sequences hold: of the kind that is scarcer, if there are two."""
        return max(self.pool.usage, self.windows.usage if self.windows else 0)

    @property
    def has_begun(self) -> bool:
        """Whether any sequence is left of a group of which one has started."""
        return any(sequence.begun for sequence in (*self.running, *self.waiting))

    def start_afresh(self) -> None:
        """Forget every cached page and score. No sequence may have begun."""
        self.pool = PagePool(self.pool.num_pages, self.pool.page_size)
        if self.windows:
            self.windows = WindowPages(self.windows.pool.num_pages, self.pool.page_size, self.windows.window)
        if self.snapshots:
            self.snapshots = Snapshots(self.snapshots.pool.num_pages, self.snapshots.seats, self.pool.page_size)
        self.prefixes = PrefixCache(self.pool, self.prefixes.enabled, self.windows, self.snapshots, self.prefixes.disk)
        self.holding_back = False
        for sequence in self.waiting:
            sequence.pages_awaited, sequence.restoring = 0, None

    def audit(self) -> None:
        self.pool.audit(page for sequence in (*self.running, *self.waiting) for page in sequence.pages)
        if self.windows:
            self.windows.audit([*self.running, *self.waiting])
        if self.snapshots:
            self.snapshots.audit([*self.running, *self.waiting])

    def _set_ties_aside(self, prompts: list[Sequence]) -> None:
        """One joins those under way only if it is at most half as long as any, which bounds their memory."""
        for sequence in prompts:
            tokens = tokens_to_next_cut(sequence)
            if tokens > self.prompt_budget and all(2 * tokens <= other for other in self.ties.values()):
                self.ties[sequence] = tokens

    def _pages_lacking(self, sequence: Sequence) -> int:
        return self.pool.pages_for(len(sequence.token_ids)) - len(sequence.pages)

    def _allocate(self, sequence: Sequence) -> None:
        sequence.pages += [self.pool.allocate() for _ in range(self._pages_lacking(sequence))]

    def put_back(self, sequence: Sequence) -> None:
        """It waits, and later runs again whatever has left the prefix cache."""
        self.remove(sequence)
        self.waiting.insert(0, sequence)

    def _make_room(self) -> None:
        """Give every new token a slot. If the pool runs out, the youngest of the largest group go back to wait."""
        size = self.pool.page_size
        growing = [sequence for sequence in self.running if len(sequence.token_ids) > len(sequence.pages) * size]
        while sum(map(self._pages_lacking, growing)) > self.pool.available:
            self._preempt()
            growing = [sequence for sequence in growing if sequence.seat >= 0]
        for sequence in growing:
            self._allocate(sequence)

    def _give_window_pages(self, windows: WindowPages, shares: Shares) -> None:
        ends = {one: one.rows_cached + tokens for one, tokens in (shares | self.ties).items()}
        while sum(windows.lacking(*end) for end in ends.items()) > windows.pool.available:
            ends.pop(gone := self._preempt(), None)
            shares.pop(gone, None)
        for end in ends.items():
            windows.grow(*end)

    def _preempt(self) -> Sequence:
        sizes = group_sizes(self.running)
        self.put_back(youngest := max(reversed(self.running), key=lambda sequence: sizes[sequence.group]))
        self.totals.preemptions += 1
        return youngest

    def _admit(self) -> None:
        """Groups with the fewest running go first, and the oldest among equals."""
        if not self.waiting or not self._has_slot(0, sizes := group_sizes(self.running)):
            return
        promises, blocked = self.prefixes.promises(self.running), dict[Hashable, Sequence]()
        restorer, began = self.prefixes.restorer, time.monotonic()
        ready = [sequence for sequence in self.waiting if sequence.begun or not self.holding_back]
        for sequence in interleaved(ready, lambda _: 1, sizes):
            if sequence.group in blocked or not self._has_slot(sizes[sequence.group], sizes):
                continue
            if self.prefixes.is_promised(sequence, promises):
                continue
            found = self.prefixes.match(sequence)
            if (displaced := self._to_displace(sequence, found)) is None:
                blocked[sequence.group] = sequence
            elif not (restorer and restorer.is_restoring(sequence, began)):
                for other in displaced:
                    self.put_back(other)
                self._start(sequence, found)
                sizes, promises = group_sizes(self.running), self.prefixes.promises(self.running)
                for passed in blocked.values():
                    passed.overtaken += 1
            if blocked and max(next(iter(blocked.values())).overtaken, len(blocked)) >= MAX_OVERTAKEN:
                return

    def _has_slot(self, own: int, sizes: Counter[Hashable]) -> bool:
        """Whether a group with `own` running can have a slot: a free one, or one from a group with two more."""
        return len(self.running) < self.max_sequences or max(sizes.values()) > own + 1

    def _to_displace(self, sequence: Sequence, found: list[CachedPage]) -> list[Sequence] | None:
        """Who must leave for a sequence to have a slot and its pages, with a page to spare for each one that stays.

        None if larger groups cannot give that much and stay as large as its own.
        """
        holders, shared = self.pool.holders, {entry.page for entry in found}
        lacking = self._pages_lacking(sequence) - sum(holders[page] > 0 for page in shared) - self.pool.available
        staying, leaving, released = list(self.running), list[Sequence](), Counter[int]()
        sizes = group_sizes(staying)
        while len(staying) >= self.max_sequences or lacking + len(staying) > 0:
            if max(sizes.values(), default=0) <= sizes[sequence.group] + 1:
                return None
            youngest = max(reversed(staying), key=lambda other: sizes[other.group])
            staying.remove(youngest)
            leaving.append(youngest)
            sizes[youngest.group] -= 1
            released.update(youngest.pages)
            lacking -= sum(released[page] == holders[page] and page not in shared for page in youngest.pages)
        return leaving

    def _start(self, sequence: Sequence, found: list[CachedPage]) -> None:
        self.prefixes.adopt(sequence, found)
        self._allocate(sequence)
        for other in () if sequence.begun else self.waiting:
            other.begun |= other.group == sequence.group
        self.waiting.remove(sequence)
        self.running.append(sequence)
        sequence.seat, sequence.tenancy, sequence.restoring = self.free_seats.pop(), next(TENANCIES), None
        if sequence.prefix_hit is None:
            sequence.prefix_hit, self.started_at[sequence.request] = sequence.rows_cached, time.monotonic()
            self.totals.prefix_cache_queries += len(sequence.token_ids) if self.prefixes.enabled else 0
            self.totals.prefix_cache_hits += sequence.rows_cached
