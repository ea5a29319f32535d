"""A smaller model that runs ahead of the streams. Its cache is its own, under the same page numbers as theirs."""

import math
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from latentserve.model.decoder import Decoder
from latentserve.model.layers.kv_cache import CacheSize
from latentserve.service.engine.request import Request
from latentserve.service.engine.scheduling.sequence import Sequence
from latentserve.service.engine.speculation.guesses import Guess, drafted
from latentserve.service.engine.step.inputs import Limits
from latentserve.service.engine.step.planner import Planner, by_sequence
from latentserve.service.engine.step.runner import Runner

CATCH_UP = 256  # tokens in one of its steps, which bounds the gap that a long prompt leaves in the streams


@dataclass
class Shadow:
    """A sequence as the draft sees it: greedy, causal, and ending in the draft's own guesses."""

    own: Sequence
    agreed: int = 0  # tokens known to be the real sequence's
    pages_noted: int = 0
    settled: int = 0  # the real tokens that a recurrent draft's snapshot stands for


class Draft:
    def __init__(self, decoder: Decoder, num_pages: int, limits: Limits, vocab_size: int) -> None:
        """`vocab_size` is the served model's. Either vocabulary may be padded further than the other."""
        self.decoder, self.page_size, self.vocab_size = decoder, limits.page_size, vocab_size
        self.context, self.budget = min(limits.context, decoder.spec.max_positions), min(CATCH_UP, limits.tokens)
        self.seats, self.planner = limits.sequences, Planner(limits.sequences, decoder.spec.recurrent)
        self.runner = Runner(decoder, CacheSize(num_pages, states=2 * self.seats), limits)  # each seat has a snapshot
        self.page_keys: list[bytes | None] = [None] * num_pages  # of the rows that each page of its cache holds
        self.shadows = WeakKeyDictionary[Sequence, Shadow]()

    def follow(self, sequence: Sequence) -> int:
        """Drop wrong guesses, and take the new tokens. Returns how many tokens it must run before it can guess."""
        shadow, tokens, size = self.shadows.get(sequence), sequence.token_ids, self.page_size
        if shadow is None or shadow.own.tenancy != sequence.tenancy:
            shadow = self.shadows[sequence] = self._new_shadow(sequence)
        own, agreed = shadow.own, shadow.agreed
        while agreed < min(len(tokens), len(own.token_ids)) and own.token_ids[agreed] == tokens[agreed]:
            agreed += 1
        right = min(own.rows_cached, max(agreed, shadow.pages_noted * size), len(tokens) - 1)
        if self.planner.recurrent and right < own.rows_cached:
            right, own.resumes = shadow.settled if shadow.settled <= right else 0, self.seats + own.seat
        own.rows_cached, shadow.agreed = right, len(tokens)
        own.token_ids[agreed:] = (min(token, self.decoder.spec.vocab_size - 1) for token in tokens[agreed:])
        for page in range(shadow.pages_noted, own.rows_cached // size):
            self.page_keys[own.pages[page]], shadow.pages_noted = sequence.page_key(page, size), page + 1
        return own.owed

    def guess(self, sequences: list[Sequence]) -> dict[Sequence, Guess]:
        """One more for each that it follows, if it has caught up. Each needs room in its pages for those so far."""
        shares, real, left = {}, {}, self.budget
        for sequence in sorted(sequences, key=lambda one: self.shadows[one].own.owed):
            own = self.shadows[sequence].own
            if left and len(own.token_ids) <= self.context:
                shares[own], real[own] = min(own.owed, left), sequence
                left, end, shadow = left - shares[own], own.rows_cached + shares[own], self.shadows[sequence]
                if own.rows_cached < shadow.agreed <= end:
                    shadow.settled, own.saving = shadow.agreed, {shadow.agreed: self.seats + own.seat}
                for page in own.pages[own.rows_cached // self.page_size : (end - 1) // self.page_size + 1]:
                    self.page_keys[page] = None
        predictions, guesses = by_sequence(shares, self.runner.run(self.planner.plan(shares))) if shares else {}, {}
        for own, rows in shares.items():
            own.advance(rows, predicted := predictions.get(own, []))
            own.resumes, own.saving = None, {}
            if predicted and predicted[0].id < self.vocab_size and not math.isnan(predicted[0].logprob):
                guesses[real[own]] = drafted(predicted[0].id, math.exp(predicted[0].logprob))
        return guesses

    def _new_shadow(self, sequence: Sequence) -> Shadow:
        """It starts after the pages that already hold its rows, as those of a cached prefix may."""
        own, held = Sequence(Request([])), 0
        for page in () if self.planner.recurrent else sequence.pages:
            if self.page_keys[page] != (sequence.page_key(held, self.page_size) or b""):
                break
            held += 1
        own.seat, own.tenancy = sequence.seat, sequence.tenancy
        own.pages, own.rows_cached = sequence.pages, held * self.page_size
        return Shadow(own, pages_noted=held)
