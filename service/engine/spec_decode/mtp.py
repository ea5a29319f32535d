"""The MTP proposer: greedy draft tokens from the checkpoint's own multi-token prediction head.

After every step it writes the head's keys and values, which takes two small GEMMs. The rest of the head runs only while
it has *credit*: the time that its accepted tokens have saved, less the time that it has taken. Each step adds a little
credit, so a head that does not pay is tried again now and then, at a cost of 1% of the time.
"""

import math
import time
from collections import deque
from collections.abc import Iterable
from statistics import median_low

from latentserve.service.engine.execution.model_runner import ModelRunner
from latentserve.service.engine.execution.mtp_runner import NO_PAGE
from latentserve.service.engine.execution.plan import StepPlanner
from latentserve.service.engine.kv_cache.page_pool import PAGE_SIZE
from latentserve.service.engine.scheduler import Scheduler
from latentserve.service.engine.sequence import Sequence, TokenCounts
from latentserve.service.engine.spec_decode.proposal import DraftToken, Proposal

MAX_HEAD_STEPS = 5  # before one step of the model
EXPECTED_RATE = 0.75  # the acceptance rate of a token that the head has yet to propose

# Costs and credit are in plain steps, which are the model's steps with no draft tokens.
ASSUMED_STEP_COST = 0.1  # of one of the head's steps, until it has been timed
MIN_TIMINGS = 5
CREDIT_PER_STEP = 0.01
MAX_CREDIT = 4.0  # also what the head starts with


class MtpProposer:
    """Runs the head of whichever weights a model runner has. It does nothing while they have none."""

    def __init__(self, runner: ModelRunner, planner: StepPlanner) -> None:
        """`planner` is the one that plans the runner's steps, as the head reads the same page tables."""
        self.runner = runner
        self.planner = planner
        self.credit = MAX_CREDIT
        self._step_costs = deque[float](maxlen=15)

    def commit(self, scheduled: Iterable[Sequence], computed: TokenCounts) -> None:
        """Add the tokens of the model's last step to the head's KV cache, before the sequences advance.

        `scheduled` has that step's sequences in their order. `computed` counts the tokens that each one keeps.
        """
        mtp = self.runner.mtp
        if not mtp:
            return
        inputs = self.runner.last_inputs
        previous_pages = {}
        latest_rows: dict[int, int] = {}
        first_row = 0
        for sequence, q_len in zip(scheduled, inputs.batch.q_lens, strict=False):  # the batch may be padded
            if sequence in computed:
                previous_pages[first_row] = _page_of_last_computed(sequence)
                latest_rows |= _latest_rows(sequence, computed[sequence], first_row)
            first_row += q_len
        mtp.write_kv(inputs.token_ids, inputs.batch, previous_pages)
        mtp.save_hidden_states(latest_rows)

    def is_worth_asking(self, sequence: Sequence, min_chance: float) -> bool:
        """Return whether the head should fill a sequence's proposal, in which tokens need `min_chance` to be run."""
        # A page from the prefix cache has the hidden state of its last token, and not of one before that.
        has_hidden_state = sequence.num_computed_tokens >= sequence.kv.num_shared_tokens
        return bool(self.runner.mtp) and has_hidden_state and self.credit > 0 and min_chance < EXPECTED_RATE

    def fill(
        self, proposals: dict[Sequence, Proposal], scheduler: Scheduler, num_seqs: int, plain_step_seconds: float | None
    ) -> None:
        """Run the head on each sequence's last token, and then on its own draft tokens for as long as that may pay.

        The model's step has `num_seqs` sequences. Its time is None until one has been timed.
        """
        mtp = self.runner.mtp
        assert mtp
        token_ids = {sequence: sequence.token_ids[-1] for sequence in proposals}
        previous = mtp.page_hidden[[_page_of_last_computed(sequence) for sequence in proposals]]
        for num_drafted in range(MAX_HEAD_STEPS):
            start = time.perf_counter()
            inputs = self.runner.prepare_mtp_step(self.planner.plan_mtp_step(token_ids, num_drafted))
            hidden, logprobs = mtp.predict(inputs.token_ids, inputs.batch, previous)
            best = zip(token_ids, logprobs.best.tolist(), logprobs.best_values.tolist(), strict=False)
            if plain_step_seconds:
                self._step_costs.append((time.perf_counter() - start) / plain_step_seconds)
            self.credit -= self._step_cost()

            token_ids = {}
            rows = []
            for row, (sequence, token_id, logprob) in enumerate(best):
                if math.isnan(logprob):
                    continue
                may_go_on = proposals[sequence].add(DraftToken.from_mtp_head(token_id, math.exp(logprob)))
                if may_go_on and scheduler.allocate_lookahead(sequence, num_drafted + 1) > num_drafted:
                    token_ids[sequence] = token_id
                    rows.append(row)
            if not self._next_step_pays([proposals[sequence] for sequence in token_ids], num_seqs):
                return
            previous = hidden[rows]

    def settle(self, saving: float) -> None:
        """Add a step's credit. `saving` is what the head's accepted tokens saved, less what all its rows cost."""
        self.credit = min(self.credit + saving + CREDIT_PER_STEP, MAX_CREDIT)

    def _next_step_pays(self, proposals: list[Proposal], num_seqs: int) -> bool:
        if self.credit <= 0:  # a head that is only being tried again gets one step, so that it can be tried often
            return False
        surplus = sum(max(0, EXPECTED_RATE * proposal.chance - proposal.min_chance) for proposal in proposals)
        return surplus / num_seqs > self._step_cost()

    def _step_cost(self) -> float:
        """Return the median time of the head's recent steps, as the first of each shape is mostly its recording."""
        return median_low(self._step_costs) if len(self._step_costs) >= MIN_TIMINGS else ASSUMED_STEP_COST


def _page_of_last_computed(sequence: Sequence) -> int:
    num_computed = sequence.num_computed_tokens
    return sequence.kv.pages[(num_computed - 1) // PAGE_SIZE] if num_computed else NO_PAGE


def _latest_rows(sequence: Sequence, num_tokens: int, first_row: int) -> dict[int, int]:
    """Map each page that a step's tokens fall in to the batch's row of its latest one.

    Pages from the prefix cache are left out, as they are never written.
    """
    start = sequence.num_computed_tokens
    end = start + num_tokens
    first_page = max(start, sequence.kv.num_shared_tokens) // PAGE_SIZE
    rows = {}
    for page_index in range(first_page, (end - 1) // PAGE_SIZE + 1):
        latest_token = min(end, (page_index + 1) * PAGE_SIZE) - 1
        rows[sequence.kv.pages[page_index]] = first_row + latest_token - start
    return rows
