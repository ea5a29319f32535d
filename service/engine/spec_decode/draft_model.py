"""The draft model proposer (`--draft-model`): a smaller model that decodes greedily ahead of the served one.

It has a KV cache of its own, with the same page numbers as the served model's, so it allocates nothing.
"""

import math
from dataclasses import dataclass
from typing import cast
from weakref import WeakKeyDictionary

from latentserve.model.decoder import Decoder
from latentserve.model.layers.kv_cache import CacheSize
from latentserve.service.engine.execution.input_batch import StepLimits
from latentserve.service.engine.execution.model_runner import ModelRunner
from latentserve.service.engine.execution.plan import StepPlanner
from latentserve.service.engine.execution.readout import RunnerOutput
from latentserve.service.engine.request import Request
from latentserve.service.engine.sequence import Sequence, TokenCounts
from latentserve.service.engine.spec_decode.proposal import DraftToken

MAX_TOKENS_PER_STEP = 256  # this bounds how long streams stall while the draft model prefills a long prompt


@dataclass
class DraftState:
    """How far the draft model has got with one of the served model's sequences, which is its target."""

    sequence: Sequence  # greedy and causal. It has the target's tokens, and then draft tokens.
    num_verified_tokens: int = 0  # the leading tokens that are known to equal the target's
    num_keyed_pages: int = 0  # the leading pages whose keys are in the proposer's `_page_keys`
    num_snapshot_tokens: int = 0  # the verified tokens that a recurrent draft model's snapshot stands for


class DraftModelProposer:
    """Runs the draft model, in the engine's own process."""

    def __init__(self, decoder: Decoder, num_pages: int, limits: StepLimits, target_vocab_size: int) -> None:
        """Either model's vocabulary may be padded further than the other's."""
        self.decoder = decoder
        self.target_vocab_size = target_vocab_size
        self.page_size = limits.page_size
        self.max_num_seqs = limits.max_num_seqs
        self.max_model_len = min(limits.max_model_len, decoder.spec.max_positions)
        self.token_budget = min(MAX_TOKENS_PER_STEP, limits.max_num_tokens)
        self.planner = StepPlanner(limits.max_num_seqs, decoder.spec.recurrent)
        self.runner = ModelRunner(decoder, CacheSize(num_pages, states=2 * limits.max_num_seqs), limits)
        self.states = WeakKeyDictionary[Sequence, DraftState]()  # by target
        self._page_keys: list[bytes | None] = [None] * num_pages  # the prefix cache key of what each page holds

    def sync(self, target: Sequence) -> int:
        """Drop rejected draft tokens, and append the target's new tokens.

        Returns how many tokens the draft model must compute before it can propose one.
        """
        state = self.states.get(target)
        if state is None or state.sequence.epoch != target.epoch:
            state = self.states[target] = self._new_state(target)
        sequence = state.sequence

        num_equal = state.num_verified_tokens
        num_comparable = min(len(target.token_ids), len(sequence.token_ids))
        while num_equal < num_comparable and sequence.token_ids[num_equal] == target.token_ids[num_equal]:
            num_equal += 1
        max_token_id = self.decoder.spec.vocab_size - 1
        sequence.token_ids[num_equal:] = (min(token_id, max_token_id) for token_id in target.token_ids[num_equal:])
        state.num_verified_tokens = len(target.token_ids)

        num_right = max(num_equal, state.num_keyed_pages * self.page_size)
        num_kept = min(sequence.num_computed_tokens, num_right, len(target.token_ids) - 1)
        if self.planner.recurrent and num_kept < sequence.num_computed_tokens:  # a state goes back only to a snapshot
            num_kept = state.num_snapshot_tokens if state.num_snapshot_tokens <= num_kept else 0
            sequence.kv.initial_state = self._snapshot_slot(sequence)
        sequence.num_computed_tokens = num_kept

        for page_index in range(state.num_keyed_pages, num_kept // self.page_size):
            self._page_keys[sequence.kv.pages[page_index]] = target.page_key(page_index, self.page_size)
            state.num_keyed_pages = page_index + 1
        return sequence.num_uncomputed_tokens

    def propose(self, targets: list[Sequence]) -> dict[Sequence, DraftToken]:
        """Run one step, and return one more draft token for each target that it has caught up with.

        Each target must have been through `sync`, and have room in its pages for its draft tokens so far.
        """
        num_scheduled_tokens: TokenCounts = {}
        scheduled_targets = []
        budget_left = self.token_budget
        for target in sorted(targets, key=lambda target: self.states[target].sequence.num_uncomputed_tokens):
            state = self.states[target]
            if budget_left and len(state.sequence.token_ids) <= self.max_model_len:
                num_tokens = min(state.sequence.num_uncomputed_tokens, budget_left)
                self._prepare(state, num_tokens)
                num_scheduled_tokens[state.sequence] = num_tokens
                scheduled_targets.append(target)
                budget_left -= num_tokens
        if not num_scheduled_tokens:
            return {}

        sampled = cast(RunnerOutput, self.runner.execute(self.planner.plan(num_scheduled_tokens))).sampled
        drafts = {}
        for target, sequence, tokens in zip(scheduled_targets, num_scheduled_tokens, sampled, strict=True):
            sequence.advance(num_scheduled_tokens[sequence], tokens)
            sequence.kv.initial_state = None
            sequence.kv.new_snapshots = {}
            if tokens and tokens[0].id < self.target_vocab_size and not math.isnan(tokens[0].logprob):
                drafts[target] = DraftToken.from_draft_model(tokens[0].id, math.exp(tokens[0].logprob))
        return drafts

    def _prepare(self, state: DraftState, num_tokens: int) -> None:
        """Plan a snapshot after the last verified token, and forget the keys of the pages that will be written."""
        sequence = state.sequence
        start = sequence.num_computed_tokens
        end = start + num_tokens
        if start < state.num_verified_tokens <= end:
            state.num_snapshot_tokens = state.num_verified_tokens
            sequence.kv.new_snapshots = {state.num_verified_tokens: self._snapshot_slot(sequence)}
        for page in sequence.kv.pages[start // self.page_size : (end - 1) // self.page_size + 1]:
            self._page_keys[page] = None

    def _snapshot_slot(self, sequence: Sequence) -> int:
        return self.max_num_seqs + sequence.req_index

    def _new_state(self, target: Sequence) -> DraftState:
        """Return a target's first state. It skips pages that the draft model has filled, as after a prefix hit."""
        num_pages = 0
        if not self.planner.recurrent:
            for page in target.kv.pages:
                key = target.page_key(num_pages, self.page_size)
                if key is None or self._page_keys[page] != key:
                    break
                num_pages += 1
        sequence = Sequence(Request([]))
        sequence.req_index = target.req_index
        sequence.epoch = target.epoch
        sequence.kv.pages = target.kv.pages  # the same list, so that it grows with the target's
        sequence.num_computed_tokens = num_pages * self.page_size
        return DraftState(sequence, num_keyed_pages=num_pages)
