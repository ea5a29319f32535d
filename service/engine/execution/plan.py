"""A step as plain data (vLLM's `SchedulerOutput`), so a model runner in any process needs no `Sequence`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from latentserve.kernels.masks import FOREVER, Ints, Mask
from latentserve.kernels.state_indices import no_state_indices, state_indices
from latentserve.model.layers.kv_cache import NULL_PAGE
from latentserve.model.vision.spec import VisionSpec
from latentserve.service.engine.grammar.matcher import Bitmask
from latentserve.service.engine.request import SAMPLING_OPTIONS, OutputName, Token
from latentserve.service.engine.sequence import Predictions, Sequence, TokenCounts
from latentserve.service.engine.validation import MAX_BIAS

# What a plan says of each token that is to be sampled or scored: its row of logits, and fields of `Places`.
SAMPLE_COLUMNS = ("row", "seat", "length", "given", "alternatives", "grammar")
TO_BE_SAMPLED = -1  # in the `given` column, where a prompt token that is only scored has its id
NO_GRAMMAR = -1


class RowWrite(NamedTuple):
    """A run of values for one request's row of one of the `InputBatch`'s tensors."""

    tensor: str
    values: ArrayLike
    req_index: int
    offset: int = 0


class OutputRows(NamedTuple):
    """The rows of the batch whose hidden states or logits one sequence is to get."""

    start: int
    end: int
    names: list[OutputName]


@dataclass(frozen=True)
class StepPlan:
    """All that the model runner needs for one step."""

    # For each sequence
    req_indices: list[int] = field(default_factory=list)
    num_computed_tokens: list[int] = field(default_factory=list)
    num_scheduled_tokens: list[int] = field(default_factory=list)  # with its draft tokens
    num_samples: list[int] = field(default_factory=list)
    lora_ids: list[int] = field(default_factory=list)  # 0 for none

    # Custom positions and dense masks, keyed by the sequence's index in the lists above
    positions: dict[int, Ints] = field(default_factory=dict)
    dense_masks: dict[int, Mask] = field(default_factory=dict)

    # For each token
    token_ids: list[int] = field(default_factory=list)
    state_indices: list[list[int]] = field(default_factory=list)  # if the model has recurrent layers

    # The embedding override: the batch's rows that are image tokens, and the vision tower's output for them
    image_rows: list[int] = field(default_factory=list)
    image_embeddings: list[Tensor] = field(default_factory=list)  # in runs. Only the first pipeline stage gets them.

    # What has changed in the `InputBatch` since the last plan
    writes: list[RowWrite] = field(default_factory=list)
    logit_biases: dict[int, dict[int, float]] = field(default_factory=dict)  # by `req_index`, and then by token id

    # For each token that is to be sampled or scored
    samples: list[tuple[int, ...]] = field(default_factory=list)  # as in `SAMPLE_COLUMNS`
    draws: list[int] = field(default_factory=list)
    grammar_bitmasks: list[Bitmask] = field(default_factory=list)  # a sample's `grammar` is an index into these

    # What few requests ask for
    output_rows: dict[int, OutputRows] = field(default_factory=dict)  # by the sequence's index
    logprob_token_ids: dict[int, list[int]] = field(default_factory=dict)  # by the sample's index
    ranked_samples: dict[int, int] = field(default_factory=dict)  # from a sample's index to its sequence's

    @property
    def needs_readout(self) -> bool:
        """Whether the host needs more of this step than the sampler gives."""
        return bool(self.output_rows or self.logprob_token_ids or self.ranked_samples)


class DraftTokens(NamedTuple):
    """The tokens that speculative decoding runs after a sequence's last. They may be rejected."""

    token_ids: list[int]
    grammar_bitmasks: list[Bitmask]  # what the grammar, if there is one, allows after each


NO_DRAFT_TOKENS = DraftTokens([], [])


@dataclass
class SentRow:
    """What the planner has already written to one row of the `InputBatch`."""

    epoch: int = -1
    num_pages: int = 0
    num_window_pages: int = 0
    num_freed_window_pages: int = 0
    num_tokens: int = 0
    biased_token_ids: Collection[int] = ()  # of the last sequence in this row that had a logit bias


class StepPlanner:
    """Turns scheduled sequences into plans. A plan holds only changes, so one runner must get all of one planner's."""

    def __init__(self, max_num_seqs: int, recurrent: bool, vision: VisionSpec | None = None) -> None:
        self.recurrent = recurrent
        self._images_are_causal_in_full_attention = vision is not None and vision.bidirectional == "window layers"
        self._sent = [SentRow() for _ in range(max_num_seqs)]

    def plan(self, num_scheduled_tokens: TokenCounts, drafts: Mapping[Sequence, DraftTokens] | None = None) -> StepPlan:
        plan = StepPlan()
        for index, (sequence, num_tokens) in enumerate(num_scheduled_tokens.items()):
            draft = drafts.get(sequence, NO_DRAFT_TOKENS) if drafts else NO_DRAFT_TOKENS
            start = sequence.num_computed_tokens
            end = start + num_tokens + len(draft.token_ids)
            self._add_row_writes(plan, sequence, draft)
            plan.req_indices.append(sequence.req_index)
            plan.num_computed_tokens.append(start)
            plan.num_scheduled_tokens.append(end - start)
            plan.num_samples.append(_add_samples(plan, sequence, end, draft))
            plan.lora_ids.append(sequence.lora.id)
            if sequence.next_output_row < end:
                row_offset = len(plan.token_ids) - start
                names = sequence.request.row_outputs
                plan.output_rows[index] = OutputRows(row_offset + sequence.next_output_row, row_offset + end, names)
            if sequence.request.images:
                _add_image_embeddings(plan, sequence, num_tokens)
            plan.token_ids.extend(sequence.token_ids[start : start + num_tokens] + draft.token_ids)
            if (positions := sequence.positions(start, end)) is not None:
                plan.positions[index] = positions
            if sequence.request.mask.dense is not None:
                plan.dense_masks[index] = sequence.request.mask
            if self.recurrent:
                plan.state_indices.extend(_state_indices(sequence, start, start + num_tokens))
                plan.state_indices.extend(no_state_indices(len(draft.token_ids)))
        return plan

    def plan_mtp_step(self, token_ids: Mapping[Sequence, int], num_drafted: int) -> StepPlan:
        """Plan a step of the MTP head, in which each sequence has one token, `num_drafted` places after its last."""
        plan = StepPlan()
        for index, (sequence, token_id) in enumerate(token_ids.items()):
            start = sequence.num_computed_tokens + num_drafted
            self._add_row_writes(plan, sequence, NO_DRAFT_TOKENS)
            plan.req_indices.append(sequence.req_index)
            plan.num_computed_tokens.append(start)
            plan.num_scheduled_tokens.append(1)
            plan.token_ids.append(token_id)
            if (positions := sequence.positions(start, start + 1)) is not None:
                plan.positions[index] = positions
        if self.recurrent:
            plan.state_indices.extend(no_state_indices(len(token_ids)))
        return plan

    def _add_row_writes(self, plan: StepPlan, sequence: Sequence, draft: DraftTokens) -> None:
        """Add what the sequence's row lacks. It is written whole when the sequence starts, and then only added to."""
        req_index = sequence.req_index
        kv = sequence.kv
        sent = self._sent[req_index]
        if sent.epoch != sequence.epoch:
            sent = self._sent[req_index] = SentRow(sequence.epoch, biased_token_ids=sent.biased_token_ids)
            settings = _row_settings(sequence)
            if sequence.request.images and self._images_are_causal_in_full_attention:
                settings["full_attention_mask_length"] = 0
            plan.writes.extend(RowWrite(name, value, req_index) for name, value in settings.items())
            if given := sequence.request.sampling.logit_bias:
                biases = {token_id: -np.inf if bias < -MAX_BIAS else bias for token_id, bias in given.items()}
                plan.logit_biases[req_index] = dict.fromkeys(sent.biased_token_ids, 0.0) | biases
                sent.biased_token_ids = list(biases)
        if sent.num_pages < len(kv.pages):
            plan.writes.append(RowWrite("pages", kv.pages[sent.num_pages :], req_index, sent.num_pages))
            sent.num_pages = len(kv.pages)
        if kv.window_pages:
            num_nulls = min(kv.num_freed_window_pages, sent.num_window_pages) - sent.num_freed_window_pages
            if num_nulls > 0:
                nulls = [NULL_PAGE] * num_nulls
                plan.writes.append(RowWrite("window_pages", nulls, req_index, sent.num_freed_window_pages))
            if new_pages := kv.window_pages[sent.num_window_pages :]:
                plan.writes.append(RowWrite("window_pages", new_pages, req_index, sent.num_window_pages))
            sent.num_window_pages = len(kv.window_pages)
            sent.num_freed_window_pages = kv.num_freed_window_pages
        if sequence.has_penalties:
            new_tokens = sequence.token_ids[sent.num_tokens :] + draft.token_ids
            plan.writes.append(RowWrite("history", new_tokens, req_index, sent.num_tokens))
            sent.num_tokens = len(sequence.token_ids)


def predictions_by_sequence(num_scheduled_tokens: TokenCounts, sampled: list[list[Token]]) -> Predictions:
    """Match a step's result to its sequences. Those with nothing sampled or scored are left out."""
    return {sequence: tokens for sequence, tokens in zip(num_scheduled_tokens, sampled, strict=True) if tokens}


def accepted_state_indices(plan: StepPlan, num_scheduled_tokens: TokenCounts, computed: TokenCounts) -> list[list[int]]:
    """Return state indices for replaying a plan, so that recurrent states advance over accepted draft tokens only."""
    indices = []
    for (sequence, num_real), num_planned in zip(num_scheduled_tokens.items(), plan.num_scheduled_tokens, strict=True):
        start = sequence.num_computed_tokens
        num_kept = computed.get(sequence, num_real)
        indices += no_state_indices(num_real)
        indices += _state_indices(sequence, start + num_real, start + num_kept)
        indices += no_state_indices(num_planned - num_kept)
    return indices


def _state_indices(sequence: Sequence, start: int, end: int) -> list[list[int]]:
    source = sequence.req_index
    if sequence.kv.initial_state is not None and start == sequence.num_computed_tokens:
        source = sequence.kv.initial_state
    tokens = range(start, end)
    return state_indices(tokens, sequence.request.mask, source, sequence.req_index, sequence.kv.new_snapshots)


def _row_settings(sequence: Sequence) -> dict[str, ArrayLike]:
    """Return what is written once to a sequence's row, by the names of the `InputBatch`'s tensors."""
    mask = sequence.request.mask
    sampling = sequence.request.sampling
    # An option with no upper limit must still fit an int32.
    settings = {name: min(getattr(sampling, name), FOREVER) for name in SAMPLING_OPTIONS}
    if sampling.is_greedy:
        settings["temperature"] = 0
    return settings | {
        "prompt_length": sequence.num_prompt_tokens,
        "penalised": sequence.has_penalties,
        "biased": bool(sampling.logit_bias),
        "read_only": sequence.kv.num_shared_tokens,
        "window": mask.window or FOREVER,
        "sinks": mask.sinks,
        "mask_length": len(mask.start),
        "full_attention_mask_length": len(mask.start),
        "mask_rows": np.stack([mask.end, mask.start], axis=1),
    }


def _add_image_embeddings(plan: StepPlan, sequence: Sequence, num_tokens: int) -> None:
    """Add the embeddings of a chunk's image tokens. Call this before the chunk's tokens are added to the plan."""
    start = sequence.num_computed_tokens
    for image in sequence.upcoming_images(num_tokens):
        first, last = np.searchsorted(image.token_indices, [start, start + num_tokens])
        if first < last:
            plan.image_rows.extend((image.token_indices[first:last] - start + len(plan.token_ids)).tolist())
            plan.image_embeddings.append(sequence.image_embeddings[image.digest][first:last])


def _add_samples(plan: StepPlan, sequence: Sequence, end: int, draft: DraftTokens) -> int:
    """Add a sample for each prompt token being scored, for the next token, and for the one after each draft token.

    Call this before the sequence's tokens and its count of samples are added to the plan. Returns that count.
    """
    num_before = len(plan.samples)
    req_index = sequence.req_index
    # The token at `index` is predicted from the one before it, which is the batch's row `row_offset + index`.
    row_offset = len(plan.token_ids) - sequence.num_computed_tokens - 1
    if sequence.needs_prompt_scores:
        num_top = sequence.num_prompt_top_logprobs
        for index in range(len(sequence.prompt_scores) + 1, min(end + 1, sequence.num_prompt_tokens)):
            if sequence.request.return_prompt_ranks:
                plan.ranked_samples[len(plan.samples)] = len(plan.num_samples)
            plan.samples.append((row_offset + index, req_index, index, sequence.token_ids[index], num_top, NO_GRAMMAR))
            plan.draws.append(0)
    for num_drafted, index in enumerate(range(len(sequence.token_ids), end + 1)):
        grammar = NO_GRAMMAR
        if sequence.matcher:
            grammar = len(plan.grammar_bitmasks)
            bitmask = draft.grammar_bitmasks[num_drafted - 1] if num_drafted else sequence.matcher.bitmask()
            plan.grammar_bitmasks.append(bitmask)
        if sequence.request.logprob_token_ids:
            plan.logprob_token_ids[len(plan.samples)] = list(sequence.request.logprob_token_ids)
        plan.samples.append((row_offset + index, req_index, index, TO_BE_SAMPLED, sequence.num_top_logprobs, grammar))
        plan.draws.append(sequence.draw(index))
    return len(plan.samples) - num_before
