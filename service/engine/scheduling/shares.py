"""Sharing a step's tokens fairly between groups of sequences."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import TypeAlias

from latentserve.service.engine.scheduling.sequence import Sequence

Shares: TypeAlias = dict[Sequence, int]  # how many tokens of each

CHEAP_GRAMMAR = 0.002  # seconds for a token
GRAMMAR_BUDGET = 0.02  # seconds in a step, for all the sequences whose grammars cost more


class Turns:
    """Which sequences a step may take. Each stage has a step of its own, and an adapter that is apart has too."""

    def __init__(self, stages: int) -> None:
        self.stages, self.lane = stages, 0

    def next(self, running: list[Sequence]) -> list[Sequence]:
        lanes = defaultdict[int, list[Sequence]](list)
        for sequence in running:
            if not sequence.away:
                lanes[sequence.adapter.apart and sequence.adapter.number].append(sequence)
        self.lane = min(lanes, key=lambda lane: (lane <= self.lane, lane), default=0)
        ready, most = lanes[self.lane], -(-len(running) // self.stages)
        return ready if len(ready) <= most else sorted(ready, key=lambda one: one.owed > 1)[:most]


def group_sizes(sequences: list[Sequence]) -> Counter[Hashable]:
    return Counter(sequence.group for sequence in sequences)


def interleaved(sequences: list[Sequence], cost: Callable[[Sequence], int], had: Counter[Hashable]) -> list[Sequence]:
    """Ordered by what each one's group will have had, once it and those before it are served."""
    totals, ranks = defaultdict(int, had), {}
    for sequence in sequences:
        totals[sequence.group] += cost(sequence)
        ranks[sequence] = totals[sequence.group]
    return sorted(sequences, key=ranks.__getitem__)


def take_turns(decoding: list[Sequence]) -> list[Sequence]:
    """Those that run in this step. Sequences with costly grammars take turns, so that they slow only each other."""
    costs = {one: one.request.grammar.token_seconds for one in decoding if one.request.grammar}
    if not costs:
        return decoding
    costly = sorted((one for one in costs if costs[one] > CHEAP_GRAMMAR), key=lambda one: -one.steps_sat_out)
    left, resting = GRAMMAR_BUDGET, set()
    for sequence in costly:
        if left > 0:
            left, sequence.steps_sat_out = left - costs[sequence], 0
        else:
            sequence.steps_sat_out += 1
            resting.add(sequence)
    return [sequence for sequence in decoding if sequence not in resting]


def share_out(prompts: list[Sequence], budget: int, had: Counter[Hashable]) -> Shares:
    """Short prompts go first, counting what their groups have had, so that many short ones weigh as a long one.

    The oldest has a quarter of the budget put by, and always gets to its next cut.
    """
    oldest, *others = prompts
    is_first = all(had[oldest.group] + oldest.owed <= had[other.group] + other.owed for other in others)
    reserved = oldest.owed if is_first else min(oldest.owed, budget // 4)
    shortest_first = sorted(others, key=lambda sequence: sequence.owed)
    shares, left = {}, budget - min(max(reserved, 1), budget)
    for sequence in interleaved(shortest_first, lambda one: one.owed, had + Counter({oldest.group: reserved})):
        if tokens := tokens_to_cut(sequence, left):
            shares[sequence] = tokens
            left -= tokens
    return shares | {oldest: max(tokens_to_next_cut(oldest), tokens_to_cut(oldest, budget - sum(shares.values())))}


def tokens_to_next_cut(sequence: Sequence) -> int:
    return sequence.request.mask.cut_after(sequence.rows_cached + 1) - sequence.rows_cached


def tokens_to_cut(sequence: Sequence, budget: int) -> int:
    return sequence.request.mask.cut_before(sequence.rows_cached + min(sequence.owed, budget)) - sequence.rows_cached
