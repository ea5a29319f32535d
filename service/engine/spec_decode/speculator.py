"""Speculative decoding: choosing a step's draft tokens, and verifying them.

Logits are batch-invariant, and a token's random draw is a hash of its index. So there is no rejection sampling: each
token is sampled as usual, a draft token is accepted if it equals that sample, and the answer is the same to the bit
whatever was proposed. A step takes as many draft tokens as promise the most tokens a second, which may be none.
"""

import math
import time
from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import accumulate, chain, starmap
from statistics import median_low
from typing import NamedTuple
from weakref import WeakKeyDictionary

from latentserve.kernels.batch import table_width
from latentserve.service.engine.execution.plan import NO_DRAFT_TOKENS, DraftTokens
from latentserve.service.engine.kv_cache.page_pool import PAGE_SIZE
from latentserve.service.engine.scheduler import CHEAP_GRAMMAR_SECONDS, Scheduler
from latentserve.service.engine.sequence import Predictions, Sequence, TokenCounts
from latentserve.service.engine.spec_decode.draft_model import DraftModelProposer
from latentserve.service.engine.spec_decode.mtp import MtpProposer
from latentserve.service.engine.spec_decode.ngram import NgramProposer
from latentserve.service.engine.spec_decode.proposal import AcceptanceRates, DraftToken, Proposal

DRAFT_COUNTS = (1, 2, 3, 5, 7, 11, 15, 23, 31)  # the draft tokens in a step. Few choices make few shapes to record.
MIN_SPEEDUP = 1.03  # the least expected speedup over a plain step, which is one with no draft tokens

# When the draft model is asked
GOOD_NGRAM_RATE = 0.7  # an n-gram this likely to be accepted needs no draft model, and no MTP head
MAX_DRAFT_MODEL_STEPS = 11
DRAFT_TOKEN_WORTH = 0.4  # of a sequence's share of a step: what a draft token saves, if those before it are accepted
CATCH_UP_TOKENS_PER_STEP = 10  # prompt tokens that the draft model computes in the time of one of its decode steps
ASSUMED_DRAFT_MODEL_COST = 0.1  # in plain steps, until it has been timed

# How a step's cost is learned
RECORDING_COST = 1.5  # the steps' worth of extra time that the first step of a shape takes
MAX_LOG_ERROR = 0.3  # errors are clipped to this, as a larger one is likely noise from the operating system
MIN_LEARNING_RATE = 0.05


class StepCostModel:
    """What more rows add to a step's time, learned from the steps themselves.

    A machine's speed drifts, and steps slow down as their sequences grow. So it learns only from the ratio of two
    consecutive steps.
    """

    def __init__(self, fixed_cost_in_rows: int) -> None:
        """Until steps are timed, a step's time is taken to be proportional to its rows plus `fixed_cost_in_rows`."""
        self._fixed_cost_in_rows = fixed_cost_in_rows
        self._log_times = {1: 0.0}  # by a step's rows, up to a common term
        self._num_timings = Counter[int]()
        self._previous: tuple[int, int, float] | None = None  # the last step's sequences, rows and seconds
        self._recorded_shapes: set[Hashable] = set()
        self._forgone_gains: dict[Hashable, float] = {}

    def ratio(self, num_rows: int, num_plain_rows: int) -> float:
        """Return how many times as long a step with `num_rows` takes as one with `num_plain_rows`."""
        return max(1.0, math.exp(self._log_time(num_rows) - self._log_time(num_plain_rows)))

    def is_worth_recording(self, shape: Hashable, gain: float) -> bool:
        """Return whether to run a step of this shape, which would save `gain` plain steps of time.

        A new shape is used only once the gains that were forgone add up to the cost of recording it.
        """
        if shape in self._recorded_shapes:
            return True
        self._forgone_gains[shape] = self._forgone_gains.get(shape, 0) + gain
        return self._forgone_gains[shape] >= RECORDING_COST

    def observe(self, shape: Hashable, num_seqs: int, num_rows: int, seconds: float) -> None:
        if shape not in self._recorded_shapes:  # its time is mostly that of the recording
            self._recorded_shapes.add(shape)
            self._previous = None
            return
        if self._previous:
            previous_seqs, previous_rows, previous_seconds = self._previous
            if previous_seqs == num_seqs and previous_rows != num_rows:
                self._learn(num_rows, previous_rows, seconds / previous_seconds)
        self._previous = (num_seqs, num_rows, seconds)

    def _learn(self, num_rows: int, other_rows: int, time_ratio: float) -> None:
        """Move the estimates for two sizes of step towards their measured ratio."""
        log_times = {rows: self._log_time(rows) for rows in (num_rows, other_rows)}
        error = math.log(time_ratio) - (log_times[num_rows] - log_times[other_rows])
        error = max(-MAX_LOG_ERROR, min(error, MAX_LOG_ERROR))
        for rows, correction in ((num_rows, error), (other_rows, -error)):
            self._num_timings[rows] += 1
            learning_rate = max(1 / (self._num_timings[rows] + 1), MIN_LEARNING_RATE)
            self._log_times[rows] = log_times[rows] + learning_rate * correction

    def _log_time(self, num_rows: int) -> float:
        if num_rows in self._log_times:
            return self._log_times[num_rows]
        nearest = min(self._log_times, key=lambda known: abs(known - num_rows))
        fixed = self._fixed_cost_in_rows
        return self._log_times[nearest] + math.log((fixed + num_rows) / (fixed + nearest))


@dataclass
class SequenceState:
    """What speculation keeps about one sequence."""

    ngram: NgramProposer = field(default_factory=NgramProposer)
    rates: AcceptanceRates = field(default_factory=AcceptanceRates)
    disabled: bool = False


class Speculation(NamedTuple):
    """What was proposed for one step, and the part of it that runs."""

    proposals: dict[Sequence, Proposal]
    drafts: dict[Sequence, DraftTokens]


class Speculator:
    """Gathers draft tokens from n-grams, grammars and any draft model or MTP head, and runs those that may pay."""

    def __init__(
        self,
        max_draft_tokens: int | None,
        max_num_rows: int,
        costs: StepCostModel,
        draft_model: DraftModelProposer | None,
        mtp: MtpProposer | None,
    ) -> None:
        """A step has at most `max_draft_tokens` for each sequence, and `max_num_rows` tokens in all."""
        assert not (draft_model and mtp), "a draft model takes the place of an MTP head"
        self.max_draft_tokens = DRAFT_COUNTS[-1] if max_draft_tokens is None else max_draft_tokens
        self.max_num_rows = max_num_rows
        self.costs = costs
        self.draft_model = draft_model
        self.mtp = mtp
        self.num_draft_tokens = 0  # that were run
        self.num_accepted_tokens = 0
        self._states = WeakKeyDictionary[Sequence, SequenceState]()
        self._plain_step_seconds = deque[float](maxlen=5)
        self._draft_model_seconds = deque[float](maxlen=15)

    def propose(self, num_scheduled_tokens: TokenCounts, scheduler: Scheduler) -> Speculation:
        """Choose a step's draft tokens. A step that has a prompt has no time to spare, and gets none."""
        num_seqs = len(num_scheduled_tokens)
        max_count = min(self.max_num_rows - num_seqs, self.max_draft_tokens * num_seqs)
        counts = [count for count in DRAFT_COUNTS if count <= max_count]
        if not counts or not _is_decode_only(num_scheduled_tokens):
            return Speculation({}, {})
        slowdowns = {count: self.costs.ratio(num_seqs + count, num_seqs) for count in counts}
        # Below this chance of acceptance, no count of draft tokens reaches `MIN_SPEEDUP`.
        min_chance = min(num_seqs * (MIN_SPEEDUP * slowdown - 1) / count for count, slowdown in slowdowns.items())

        proposals = {}
        unfilled = {}
        for sequence in num_scheduled_tokens:
            if proposal := self._new_proposal(sequence, counts[-1], min_chance):
                proposals[sequence] = proposal
                if not self._propose_from_ngrams(sequence, proposal):
                    unfilled[sequence] = proposal
        if unfilled and self.mtp:
            plain_step_seconds = median_low(self._plain_step_seconds) if self._plain_step_seconds else None
            self.mtp.fill(unfilled, scheduler, num_seqs, plain_step_seconds)
        elif unfilled:
            self._propose_from_draft_model(unfilled, scheduler, num_seqs, min_chance)
        for sequence, proposal in proposals.items():
            proposal.add_forced_tokens()
            num_fitting = scheduler.allocate_lookahead(sequence, len(proposal.chances))
            del proposal.chances[num_fitting:]

        drafts = {}
        for sequence, count in self._choose_counts(num_scheduled_tokens, proposals, slowdowns).items():
            proposal = proposals[sequence]
            token_ids = [draft.id for draft in proposal.drafts[:count]]
            drafts[sequence] = DraftTokens(token_ids, proposal.grammar_bitmasks[:count])
        return Speculation(proposals, drafts)

    def verify(
        self, num_scheduled_tokens: TokenCounts, speculation: Speculation, predictions: Predictions, seconds: float
    ) -> TokenCounts:
        """Accept each sequence's draft tokens up to the first that differs from the sampled token.

        Returns how many tokens of each sequence count as computed, and cuts `predictions` down to what those gave. A
        sequence is left out of both if its step must be run again.
        """
        computed = dict(num_scheduled_tokens)
        for sequence, drafts in speculation.drafts.items():
            if sequence in computed:
                computed[sequence] += len(drafts.token_ids)
        if self.max_draft_tokens and computed and _is_decode_only(num_scheduled_tokens):
            num_rows = sum(computed.values())
            self.costs.observe(_recording_shape(computed), len(computed), num_rows, seconds)
            self._plain_step_seconds.append(seconds / self.costs.ratio(num_rows, len(computed)))

        for sequence, proposal in speculation.proposals.items():
            if sequence not in num_scheduled_tokens:
                continue
            draft_ids = speculation.drafts.get(sequence, NO_DRAFT_TOKENS).token_ids
            predicted = predictions[sequence]
            num_accepted = 0
            while num_accepted < len(draft_ids) and draft_ids[num_accepted] == predicted[num_accepted].id:
                num_accepted += 1
            del predicted[num_accepted + 1 :]
            if draft_ids and any(math.isnan(token.logprob) for token in predicted):
                # A rejected token's NaN can reach the rows before it, so only a plain step can tell whose it is.
                self._states[sequence].disabled = True
                del computed[sequence], predictions[sequence]
                continue
            computed[sequence] = num_accepted + 1
            proposal.rates.learn(proposal.drafts, (token.id for token in predicted))
            self.num_draft_tokens += len(draft_ids)
            self.num_accepted_tokens += num_accepted
        if self.mtp and speculation.proposals:
            self.mtp.settle(self._saving_from_mtp_head(speculation, computed, len(num_scheduled_tokens)))
        return computed

    def _saving_from_mtp_head(self, speculation: Speculation, computed: TokenCounts, num_seqs: int) -> float:
        """Return the plain steps of time that the head's accepted tokens saved, less its rows' share of this step's."""
        num_draft_rows = 0
        num_head_rows = 0
        num_accepted = 0
        for sequence, drafts in speculation.drafts.items():
            num_draft_rows += len(drafts.token_ids)
            for place, draft in enumerate(speculation.proposals[sequence].drafts[: len(drafts.token_ids)], start=1):
                if draft.category.proposer == "mtp head":
                    num_head_rows += 1
                    num_accepted += place < computed.get(sequence, 0)
        if not (num_head_rows and num_seqs):
            return 0
        extra_time = self.costs.ratio(num_seqs + num_draft_rows, num_seqs) - 1
        return num_accepted / num_seqs - extra_time * num_head_rows / num_draft_rows

    def _new_proposal(self, sequence: Sequence, max_count: int, min_chance: float) -> Proposal | None:
        """Return an empty proposal, or None if the sequence may have no draft token."""
        state = self._states.get(sequence)
        if state is None:
            state = self._states[sequence] = SequenceState()
        max_tokens = min(max_count, self.max_draft_tokens, sequence.num_remaining_tokens - 1)
        grammar = sequence.request.grammar
        if max_tokens < 1 or state.disabled or (grammar and grammar.token_seconds > CHEAP_GRAMMAR_SECONDS):
            return None
        return Proposal(state.rates, max_tokens, min_chance, sequence.matcher)

    def _propose_from_ngrams(self, sequence: Sequence, proposal: Proposal) -> bool:
        """Fill a proposal by n-gram lookup. Returns False, and adds nothing, to leave it to a draft model or a head."""
        drafts = starmap(DraftToken.from_ngram, self._states[sequence].ngram.propose(sequence.token_ids))
        first = next(drafts, None)
        if self.mtp:
            has_another_proposer = self.mtp.is_worth_asking(sequence, proposal.min_chance)
        else:
            has_another_proposer = self._draft_model_pays(sequence, proposal.min_chance)
        if has_another_proposer and not (first and proposal.rates.of(first) >= GOOD_NGRAM_RATE):
            return False
        if first:
            proposal.extend(chain([first], drafts))
        return True

    def _draft_model_cost(self) -> float:
        """Return the time of one of the draft model's steps, in plain steps of the served model."""
        if len(self._draft_model_seconds) < 5:
            return ASSUMED_DRAFT_MODEL_COST
        return median_low(self._draft_model_seconds) / median_low(self._plain_step_seconds)

    def _draft_model_pays(self, sequence: Sequence, min_chance: float) -> bool:
        """Return whether the rest of an answer can repay the draft model's steps, and its catching up."""
        draft_model = self.draft_model
        if not draft_model or not self._plain_step_seconds or len(sequence.token_ids) >= draft_model.max_model_len:
            return False
        cost = self._draft_model_cost()
        saving = DRAFT_TOKEN_WORTH * (1 - min_chance)
        if cost >= saving:
            return False
        catch_up_steps = draft_model.sync(sequence) / CATCH_UP_TOKENS_PER_STEP
        return cost * catch_up_steps < saving * sequence.num_remaining_tokens

    def _propose_from_draft_model(
        self, proposals: dict[Sequence, Proposal], scheduler: Scheduler, num_seqs: int, min_chance: float
    ) -> None:
        """Run the draft model a token at a time, for as long as its next step is likely to save more than it costs."""
        assert self.draft_model
        going_on = list(proposals)
        for count in range(1, MAX_DRAFT_MODEL_STEPS + 1):
            going_on = [sequence for sequence in going_on if scheduler.allocate_lookahead(sequence, count) == count]
            surplus = sum(max(0, proposals[sequence].chance - min_chance) for sequence in going_on)
            if not going_on or DRAFT_TOKEN_WORTH * surplus / num_seqs < self._draft_model_cost():
                return
            start = time.perf_counter()
            drafts = self.draft_model.propose(going_on)
            if drafts:
                self._draft_model_seconds.append(time.perf_counter() - start)
            going_on = [sequence for sequence, draft in drafts.items() if proposals[sequence].add(draft)]

    def _choose_counts(
        self, num_scheduled_tokens: TokenCounts, proposals: dict[Sequence, Proposal], slowdowns: dict[int, float]
    ) -> Counter[Sequence]:
        """Return how much of each proposal to run: the likeliest tokens, as many as give the most for the time."""
        num_seqs = len(num_scheduled_tokens)
        offered = [(chance, sequence) for sequence, proposal in proposals.items() for chance in proposal.chances]
        offered.sort(key=lambda offer: -offer[0])
        expected_tokens = list(accumulate((chance for chance, _ in offered), initial=num_seqs))  # by the count taken
        speedups = {
            count: expected_tokens[count] / num_seqs / slowdown
            for count, slowdown in slowdowns.items()
            if count <= len(offered)
        }
        for count in sorted(speedups, key=lambda count: -speedups[count]):
            if speedups[count] <= MIN_SPEEDUP:
                break
            chosen = Counter(sequence for _, sequence in offered[:count])
            shape = _recording_shape({sequence: 1 + chosen[sequence] for sequence in num_scheduled_tokens})
            if self.costs.is_worth_recording(shape, gain=(speedups[count] - 1) * slowdowns[count]):
                return chosen
        return Counter()


def _is_decode_only(num_scheduled_tokens: TokenCounts) -> bool:
    return all(
        sequence.num_prompt_tokens <= sequence.num_computed_tokens == len(sequence.token_ids) - 1
        for sequence in num_scheduled_tokens
    )


def _recording_shape(num_tokens: TokenCounts) -> Hashable:
    """Return all that a backend's recording of a step depends on."""
    max_kv_len = max(sequence.num_computed_tokens + count for sequence, count in num_tokens.items())
    query_capacity_bits = (max(num_tokens.values()) - 1).bit_length()
    return len(num_tokens), sum(num_tokens.values()), query_capacity_bits, table_width(-(-max_kv_len // PAGE_SIZE))
