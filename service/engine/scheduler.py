"""Which tokens run in each step. There are no phases: a sequence owes some tokens, and a step has a budget."""

from dataclasses import dataclass
from typing import TypeAlias

from latentserve.service.engine.page_pool import PagePool
from latentserve.service.engine.prefix_cache import PrefixCache
from latentserve.service.engine.sequence import Sequence

Plan: TypeAlias = dict[Sequence, int]  # how many tokens of each

MAX_OVERTAKEN = 64  # smaller requests that may pass one that is waiting for pages


@dataclass
class Totals:
    prefix_cache_queries: int = 0  # in tokens
    prefix_cache_hits: int = 0
    preemptions: int = 0


class Scheduler:
    def __init__(self, pool: PagePool, token_budget: int, max_sequences: int, prefix_caching: bool = True) -> None:
        self.pool, self.token_budget = pool, token_budget
        self.max_sequences = min(max_sequences, token_budget)  # so that each can have a token in every step
        self.prefixes = PrefixCache(pool, prefix_caching)
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []  # oldest first
        self.totals = Totals()

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.pool.release(sequence.pages)
        sequence.pages = []

    def plan(self) -> Plan:
        self._make_room()
        self._admit()
        plan = {sequence: 1 for sequence in self.running if sequence.owed == 1}
        if prompts := [sequence for sequence in self.running if sequence.owed > 1]:
            plan |= _share(prompts, self.token_budget - len(plan))
        return plan

    def record(self, plan: Plan) -> None:
        for sequence, tokens in plan.items():
            sequence.rows_cached += tokens
            self.prefixes.publish(sequence)

    def audit(self) -> None:
        self.pool.audit(page for sequence in (*self.running, *self.waiting) for page in sequence.pages)

    def _pages_lacking(self, sequence: Sequence) -> int:
        return self.pool.pages_for(len(sequence.token_ids)) - len(sequence.pages)

    def _allocate(self, sequence: Sequence) -> None:
        sequence.pages += [self.pool.allocate() for _ in range(self._pages_lacking(sequence))]

    def _make_room(self) -> None:
        """Give every new token a slot. If the pool runs out, the youngest go back to wait, and are run again later."""
        while sum(map(self._pages_lacking, self.running)) > self.pool.available:
            youngest = self.running[-1]
            self.remove(youngest)
            self.waiting.insert(0, youngest)
            self.totals.preemptions += 1
        for sequence in self.running:
            self._allocate(sequence)

    def _admit(self) -> None:
        if not self.waiting or len(self.running) >= self.max_sequences:
            return
        promises, blocked = self.prefixes.promises(self.running), list[Sequence]()
        for sequence in list(self.waiting):
            if self.prefixes.is_promised(sequence, promises):
                continue
            if self._start(sequence):
                promises |= self.prefixes.promises([sequence])
                for passed in blocked:
                    passed.overtaken += 1
            else:
                blocked.append(sequence)
            patience_spent = blocked and max(blocked[0].overtaken, len(blocked)) >= MAX_OVERTAKEN
            if patience_spent or len(self.running) >= self.max_sequences:
                return

    def _start(self, sequence: Sequence) -> bool:
        """Start a sequence if all its tokens fit, with a page to spare for each one that is running."""
        found = self.prefixes.match(sequence)
        in_use = sum(self.pool.holders[entry.page] > 0 for entry in found)
        if self._pages_lacking(sequence) - in_use + len(self.running) > self.pool.available:
            return False
        self.prefixes.adopt(sequence, found)
        self._allocate(sequence)
        self.waiting.remove(sequence)
        self.running.append(sequence)
        if sequence.prefix_hit is None:
            sequence.prefix_hit = sequence.rows_cached
            self.totals.prefix_cache_queries += len(sequence.token_ids) if self.prefixes.enabled else 0
            self.totals.prefix_cache_hits += sequence.rows_cached
        return True


def _share(prompts: list[Sequence], budget: int) -> Plan:
    """Short prompts go first. The oldest has a quarter of the budget put by, and always gets to its next cut."""
    oldest, *others = prompts
    reserved = oldest.owed if all(oldest.owed <= other.owed for other in others) else min(oldest.owed, budget // 4)
    plan, left = {}, budget - min(max(reserved, 1), budget)
    for sequence in sorted(others, key=lambda sequence: sequence.owed):
        if tokens := _tokens_to_cut(sequence, left):
            plan[sequence] = tokens
            left -= tokens
    next_cut = oldest.request.mask.cut_after(oldest.rows_cached + 1) - oldest.rows_cached
    return plan | {oldest: max(next_cut, _tokens_to_cut(oldest, budget - sum(plan.values())))}


def _tokens_to_cut(sequence: Sequence, budget: int) -> int:
    return sequence.request.mask.cut_before(sequence.rows_cached + min(sequence.owed, budget)) - sequence.rows_cached
