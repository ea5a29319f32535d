"""Choosing a step's guesses, and checking them.

A token's logits do not depend on the rows beside it, and its draw is a hash of its place. So each place is sampled as
usual, a guess is right if it equals that sample, and the answer is the plain one whatever is guessed.
"""

import math
import time
from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import accumulate, chain, starmap
from statistics import median_low
from weakref import WeakKeyDictionary

from latentserve.kernels.batch import table_width
from latentserve.service.engine.scheduling.scheduler import Predictions, Scheduler
from latentserve.service.engine.scheduling.sequence import Sequence
from latentserve.service.engine.scheduling.shares import CHEAP_GRAMMAR, Shares
from latentserve.service.engine.sizing import PAGE_SIZE
from latentserve.service.engine.speculation.draft import Draft
from latentserve.service.engine.speculation.guesses import Odds, matched
from latentserve.service.engine.speculation.lookup import Lookup
from latentserve.service.engine.speculation.proposal import Proposal
from latentserve.service.engine.speculation.row_costs import RowCosts
from latentserve.service.engine.step.planner import NONE, Guesses

COUNTS = (1, 2, 3, 5, 7, 11, 15, 23, 31)  # of guesses in a step. Few counts make few shapes to record.
MARGIN = 1.03  # by which guessing must promise to beat a plain step
GOOD_MATCH = 0.7  # a chance at which the draft is not asked
MOST_DRAFTED = 11
DRAFT_WORTH = 0.4  # of a stream's share of a step: what its next drafted token saves, if those before it are right
PROMPT_TOKENS_IN_A_STEP = 10  # that the draft reads in the time of one of its steps


@dataclass
class Guesser:
    """What is kept for one request."""

    lookup: Lookup = field(default_factory=Lookup)
    odds: Odds = field(default_factory=Odds)
    barred: bool = False


class Speculator:
    def __init__(self, most: int | None, rows: int, costs: RowCosts, draft: Draft | None) -> None:
        """A step has at most `most` guesses for each stream, and `rows` rows."""
        self.most, self.rows, self.costs, self.draft = COUNTS[-1] if most is None else most, rows, costs, draft
        self.guessers = WeakKeyDictionary[Sequence, Guesser]()
        self.proposals: dict[Sequence, Proposal] = {}  # of the latest step
        self.step_seconds, self.draft_seconds = deque[float](maxlen=5), deque[float](maxlen=15)
        self.guessed = self.accepted = 0

    def guess(self, shares: Shares, scheduler: Scheduler) -> dict[Sequence, Guesses]:
        """For a step of streams alone, as one with a prompt has no time to spare. It leaves its `proposals`."""
        streams, self.proposals = len(shares), {}
        counts = [count for count in COUNTS if count <= min(self.rows - streams, self.most * streams)]
        if not counts or not _only_streams(shares):
            return {}
        ratios = {count: self.costs.ratio(streams + count, streams) for count in counts}
        least_chance = min(streams * (MARGIN * ratio - 1) / count for count, ratio in ratios.items())
        wanting = [sequence for sequence in shares if self._propose(sequence, counts[-1], least_chance)]
        if self.draft:
            self._draft(self.draft, wanting, scheduler, streams, least_chance)
        for sequence, proposal in self.proposals.items():
            proposal.extend(())
            del proposal.chances[scheduler.reserve(sequence, len(proposal.chances)) :]
        chosen = (
            (self.proposals[sequence], sequence, count) for sequence, count in self._choose(shares, ratios).items()
        )
        return {
            one: Guesses([guess.token for guess in own.guesses[:count]], own.allowed[:count])
            for own, one, count in chosen
        }

    def verify(
        self,
        shares: Shares,
        proposals: dict[Sequence, Proposal],
        guesses: dict[Sequence, Guesses],
        predictions: Predictions,
        seconds: float,
    ) -> Shares:
        """The rows whose tokens were right. `predictions` are cut down to theirs."""
        rows = {sequence: count + len(guesses.get(sequence, NONE).token_ids) for sequence, count in shares.items()}
        if self.most and shares and _only_streams(shares):
            self.costs.observe(_shape(rows), len(rows), total := sum(rows.values()), seconds)
            self.step_seconds.append(seconds / self.costs.ratio(total, len(rows)))
        for sequence in filter(shares.__contains__, proposals):
            guessed, predicted, right = guesses.get(sequence, NONE).token_ids, predictions[sequence], 0
            while right < len(guessed) and guessed[right] == predicted[right].id:
                right += 1
            del predicted[right + 1 :]
            rows[sequence] = right + 1
            if guessed and any(math.isnan(token.logprob) for token in predicted):
                # A wrong guess's NaN can reach the rows before it, so only a plain step can tell whose it is.
                self.guessers[sequence].barred = True
                del rows[sequence], predictions[sequence]
                continue
            proposals[sequence].odds.learn(proposals[sequence].guesses, (token.id for token in predicted))
            self.guessed, self.accepted = self.guessed + len(guessed), self.accepted + right
        return rows

    def _propose(self, sequence: Sequence, most: int, least_chance: float) -> bool:
        """From the sequence's own text. Returns whether that is left to the draft."""
        guesser = self.guessers.get(sequence) or self.guessers.setdefault(sequence, Guesser())
        most, grammar = min(most, self.most, sequence.left - 1), sequence.request.grammar
        if most < 1 or guesser.barred or (grammar and grammar.token_seconds > CHEAP_GRAMMAR):
            return False
        proposal = self.proposals[sequence] = Proposal(guesser.odds, most, least_chance, sequence.matcher)
        matches = starmap(matched, guesser.lookup.continuation(sequence.token_ids))
        first = next(matches, None)
        if self._may_draft(sequence, least_chance) and not (first and guesser.odds.of(first) >= GOOD_MATCH):
            return True
        proposal.extend(chain([first], matches) if first else ())
        return False

    def _draft_share(self) -> float:
        """Of a plain step, for one of the draft's."""
        return median_low(self.draft_seconds) / median_low(self.step_seconds) if len(self.draft_seconds) > 4 else 0.1

    def _may_draft(self, sequence: Sequence, least_chance: float) -> bool:
        """Whether the rest of the answer can repay the draft's steps, and its catching up."""
        if not self.draft or not self.step_seconds or len(sequence.token_ids) >= self.draft.context:
            return False
        share, saved = self._draft_share(), DRAFT_WORTH * (1 - least_chance)
        return share < saved and share * self.draft.follow(sequence) / PROMPT_TOKENS_IN_A_STEP < saved * sequence.left

    def _draft(
        self, draft: Draft, wanting: list[Sequence], scheduler: Scheduler, streams: int, least_chance: float
    ) -> None:
        for drafted in range(MOST_DRAFTED):
            wanting = [sequence for sequence in wanting if scheduler.reserve(sequence, drafted + 1) > drafted]
            saved = sum(max(0, self.proposals[sequence].chance - least_chance) for sequence in wanting) / streams
            if not wanting or DRAFT_WORTH * saved < self._draft_share():
                return
            start, guesses = time.perf_counter(), draft.guess(wanting)
            if guesses:
                self.draft_seconds.append(time.perf_counter() - start)
            wanting = [sequence for sequence, guess in guesses.items() if self.proposals[sequence].add(guess)]

    def _choose(self, shares: Shares, ratios: dict[int, float]) -> Counter[Sequence]:
        """How many of each proposal to run: the likeliest guesses, as many as give the most tokens for the time."""
        offered = [(chance, sequence) for sequence, proposal in self.proposals.items() for chance in proposal.chances]
        offered.sort(key=lambda guess: -guess[0])
        tokens = list(accumulate((chance for chance, _ in offered), initial=len(shares)))
        speeds = {
            count: tokens[count] / len(shares) / ratio for count, ratio in ratios.items() if count <= len(offered)
        }
        ranked = sorted((count for count in speeds if speeds[count] > MARGIN), key=lambda count: -speeds[count])
        for count in ranked:
            chosen = Counter(sequence for _, sequence in offered[:count])
            shape = _shape({sequence: 1 + chosen[sequence] for sequence in shares})
            if self.costs.affords(shape, (speeds[count] - 1) * ratios[count]):
                return chosen
        return Counter()


def _only_streams(shares: Shares) -> bool:
    return all(one.owed == 1 and len(one.token_ids) > len(one.request.prompt) for one in shares)


def _shape(shares: Shares) -> Hashable:
    """What a backend's recording of the step depends on."""
    pages = max(-(-(sequence.rows_cached + rows) // PAGE_SIZE) for sequence, rows in shares.items())
    return len(shares), sum(shares.values()), (max(shares.values()) - 1).bit_length(), table_width(pages)
