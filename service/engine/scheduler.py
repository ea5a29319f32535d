"""The scheduler: which tokens each step computes. It does continuous batching, chunked prefill and preemption.

There are no prefill and decode phases. Each sequence has some uncomputed tokens and each step has a token budget, so
one batch mixes single tokens with chunks of prompts. The budget, the batch's rows and the KV cache are shared fairly
between request groups, such as the choices of one HTTP request, whatever their sizes.
"""

import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from operator import attrgetter
from typing import TypeAlias
from weakref import WeakKeyDictionary

from latentserve.service.engine.kv_cache.groups import PrefixHit
from latentserve.service.engine.kv_cache.manager import KVCacheManager, PageShortfall
from latentserve.service.engine.request import Request
from latentserve.service.engine.sequence import NOT_RUNNING, Predictions, Sequence, TokenCounts

# Given a step's decoding and prefilling sequences, the most prompt tokens that it should take.
PrefillLimit: TypeAlias = Callable[[list[Sequence], list[Sequence]], int]

MAX_OVERTAKEN = 64  # how many smaller requests may be admitted ahead of one that is waiting for pages
CHEAP_GRAMMAR_SECONDS = 0.002  # a grammar that takes longer for a token is throttled
GRAMMAR_SECONDS_PER_STEP = 0.02  # for all the sequences whose grammars are not cheap

_epochs = itertools.count()


@dataclass
class SchedulerStats:
    """Running totals, for the metrics."""

    prefix_cache_queries: int = 0  # in tokens
    prefix_cache_hits: int = 0
    preemptions: int = 0


class Scheduler:
    """Keeps the waiting and the running sequences. It works on counts and lists, and needs no model."""

    def __init__(
        self, kv_cache: KVCacheManager, max_num_batched_tokens: int, max_num_seqs: int, num_stages: int = 1
    ) -> None:
        self.kv_cache = kv_cache
        self.max_num_batched_tokens = max_num_batched_tokens
        self.max_num_seqs = min(max_num_seqs, max_num_batched_tokens)  # so that each can have a token in every step
        self.num_stages = num_stages
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []  # oldest first
        # Spans that cannot be chunked under their masks, and are past the budget. They run layerwise, between steps.
        self.layerwise_prefills: TokenCounts = {}
        self.prefill_budget = max_num_batched_tokens  # of the last step that had a prompt
        self.draining = False  # while new weights wait, no request group may start
        self.stats = SchedulerStats()
        self.started_at = WeakKeyDictionary[Request, float]()  # when each first left the queue. Any thread may read it.
        self._free_req_indices = list(reversed(range(self.max_num_seqs)))
        self._prefilled = Counter[Hashable]()  # by request group, the prompt tokens scheduled in its current prefills
        self._last_batch_id = 0

    @property
    def sequences(self) -> list[Sequence]:
        return [*self.running, *self.waiting]

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Drop a sequence, whether it waits or runs, and free what it holds."""
        if sequence.req_index == NOT_RUNNING:
            self.waiting.remove(sequence)
            self.kv_cache.forget_waiting(sequence)
            return
        self.running.remove(sequence)
        self.layerwise_prefills.pop(sequence, None)
        self.kv_cache.free(sequence)
        self._free_req_indices.append(sequence.req_index)
        sequence.req_index = NOT_RUNNING
        sequence.in_flight = False
        sequence.image_embeddings = {}

    def requeue(self, sequence: Sequence) -> None:
        """Put a running sequence back at the head of the queue. It later recomputes what the prefix cache has lost."""
        self.remove(sequence)
        self.waiting.insert(0, sequence)

    def schedule(self, prefill_limit: PrefillLimit | None = None) -> TokenCounts:
        """Choose the next step's tokens, and allocate for them. Single tokens come first, and prompts get the rest."""
        while not self.kv_cache.allocate_for_new_tokens(self.running):
            self._preempt()
        self._admit()

        decodes: list[Sequence] = []
        prefills: list[Sequence] = []
        for sequence in self._next_microbatch():
            if len(sequence.token_ids) - sequence.num_computed_tokens == 1:
                decodes.append(sequence)
            else:
                prefills.append(sequence)
        # Neighbouring rows with one LoRA adapter share the reads of its weights.
        decodes = sorted(_throttle_costly_grammars(decodes), key=attrgetter("lora"))
        num_scheduled_tokens = dict.fromkeys(decodes, 1)
        if self._prefilled:
            self._forget_finished_prefills()
        if prefills:
            num_scheduled_tokens |= self._schedule_prefills(prefills, decodes, prefill_limit)

        while not self.kv_cache.allocate_for_step(num_scheduled_tokens, self.layerwise_prefills):
            num_scheduled_tokens.pop(self._preempt(), None)
        return num_scheduled_tokens

    def allocate_lookahead(self, sequence: Sequence, num_draft_tokens: int) -> int:
        """Make room for draft tokens, and return how many fit. They take no page that a real token may soon need."""
        num_spare_pages = 0 if self.waiting else max(0, self.kv_cache.num_free_pages - len(self.running))
        return self.kv_cache.allocate_lookahead(sequence, num_draft_tokens, num_spare_pages)

    def update(self, computed: TokenCounts, predictions: Predictions) -> None:
        """Advance sequences by the tokens that a step computed, and append what those predicted."""
        for sequence, num_tokens in computed.items():
            sequence.advance(num_tokens, predictions.get(sequence, []))
            self.layerwise_prefills.pop(sequence, None)
        self.kv_cache.commit(computed)

    def audit(self) -> None:
        self.kv_cache.audit(self.sequences)

    # Choosing a step's tokens

    def _next_microbatch(self) -> list[Sequence]:
        """Return the running sequences that the next step may take.

        Pipeline parallelism has a step in flight for each stage, so a step takes only its share. A LoRA adapter that
        needs a batch to itself has one under its id, all other sequences share batch 0, and the batches take turns.
        """
        batches = defaultdict[int, list[Sequence]](list)
        for sequence in self.running:
            awaits_images = sequence.request.images and sequence.awaits_images(self.max_num_batched_tokens)
            if not (sequence.in_flight or awaits_images):
                batches[sequence.lora.id if sequence.lora.needs_own_batch else 0].append(sequence)
        later_ids = [batch_id for batch_id in batches if batch_id > self._last_batch_id]
        self._last_batch_id = min(later_ids or batches, default=0)
        ready = batches[self._last_batch_id]
        max_size = -(-len(self.running) // self.num_stages)
        if len(ready) <= max_size:
            return ready
        return sorted(ready, key=lambda sequence: sequence.num_uncomputed_tokens > 1)[:max_size]

    def _forget_finished_prefills(self) -> None:
        prefilling = {sequence.group for sequence in self.running if sequence.num_uncomputed_tokens > 1}
        for group in self._prefilled.keys() - prefilling:
            del self._prefilled[group]

    def _schedule_prefills(
        self, prefills: list[Sequence], decodes: list[Sequence], prefill_limit: PrefillLimit | None
    ) -> TokenCounts:
        """Chunked prefill: share between the prompts what the single tokens leave of the budget."""
        budget = self.max_num_batched_tokens - len(decodes)
        streaming = [sequence for sequence in decodes if len(sequence.token_ids) > sequence.num_prompt_tokens]
        if prefill_limit and streaming:
            budget = min(budget, prefill_limit(streaming, prefills))
        self.prefill_budget = max(1, budget)
        self._start_layerwise_prefills(prefills)
        chunkable = [
            sequence
            for sequence in prefills
            if sequence not in self.layerwise_prefills and _largest_chunk(sequence, self.prefill_budget)
        ]
        if not chunkable:
            return {}
        chunks = _share_prefill_budget(chunkable, budget, self._prefilled)
        for sequence, num_tokens in chunks.items():
            self._prefilled[sequence.group] += num_tokens
        return chunks

    def _start_layerwise_prefills(self, prefills: list[Sequence]) -> None:
        """Start a layerwise prefill for each sequence whose smallest chunk is past the budget.

        One starts only if it is at most half as long as each that is under way, which bounds their total memory.
        """
        for sequence in prefills:
            num_tokens = _smallest_chunk(sequence)
            is_short = all(2 * num_tokens <= other for other in self.layerwise_prefills.values())
            if num_tokens > self.prefill_budget and is_short:
                self.layerwise_prefills[sequence] = num_tokens

    # Admission and preemption

    def _preempt(self) -> Sequence:
        victim = _youngest_of_largest_group(self.running, _group_sizes(self.running))
        self.requeue(victim)
        self.stats.preemptions += 1
        return victim

    def _admit(self) -> None:
        """Start waiting sequences. Request groups with the fewest running go first, and the oldest among equals."""
        if not self.waiting:
            return
        group_sizes = _group_sizes(self.running)
        if not self._has_row_for(0, group_sizes):
            return
        upcoming = self.kv_cache.upcoming_entries(self.running)
        blocked: dict[Hashable, Sequence] = {}  # by request group, its first sequence that lacks pages
        started = time.monotonic()
        eligible = [sequence for sequence in self.waiting if sequence.group_has_started or not self.draining]
        for sequence in _in_fair_order(eligible, lambda _: 1, group_sizes):
            if sequence.group in blocked or not self._has_row_for(group_sizes[sequence.group], group_sizes):
                continue
            if self.kv_cache.should_wait(sequence, upcoming):
                continue
            hit = self.kv_cache.longest_hit(sequence)
            victims = self._victims_for(sequence, hit)
            if victims is None:
                blocked[sequence.group] = sequence
            elif not self.kv_cache.load_from_disk(sequence, started):
                for victim in victims:
                    self.requeue(victim)
                self._start(sequence, hit)
                group_sizes = _group_sizes(self.running)
                upcoming = self.kv_cache.upcoming_entries(self.running)
                for overtaken in blocked.values():
                    overtaken.times_overtaken += 1
            if blocked:
                first_blocked = next(iter(blocked.values()))
                if max(first_blocked.times_overtaken, len(blocked)) >= MAX_OVERTAKEN:
                    return

    def _has_row_for(self, group_size: int, group_sizes: Counter[Hashable]) -> bool:
        """Return whether a request group with `group_size` running sequences can start another.

        It can take a free row of the batch, or preempt a sequence of a group that has at least two more running.
        """
        return len(self.running) < self.max_num_seqs or max(group_sizes.values()) > group_size + 1

    def _victims_for(self, sequence: Sequence, hit: PrefixHit) -> list[Sequence] | None:
        """Return the sequences to preempt so that this one has a row and its pages, and each that stays a spare page.

        Returns None if larger request groups cannot give up that much and stay as large as the sequence's own.
        """
        shortfall = PageShortfall(self.kv_cache, sequence, hit)
        staying = list(self.running)
        group_sizes = _group_sizes(staying)
        victims = []
        while len(staying) >= self.max_num_seqs or shortfall.num_pages + len(staying) > 0:
            if max(group_sizes.values(), default=0) <= group_sizes[sequence.group] + 1:
                return None
            victim = _youngest_of_largest_group(staying, group_sizes)
            staying.remove(victim)
            victims.append(victim)
            group_sizes[victim.group] -= 1
            shortfall.count_as_preempted(victim)
        return victims

    def _start(self, sequence: Sequence, hit: PrefixHit) -> None:
        self.kv_cache.attach(sequence, hit)
        if not sequence.group_has_started:
            for other in self.waiting:
                other.group_has_started |= other.group == sequence.group
        self.waiting.remove(sequence)
        self.running.append(sequence)
        sequence.req_index = self._free_req_indices.pop()
        sequence.epoch = next(_epochs)
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = hit.num_computed_tokens
            self.started_at[sequence.request] = time.monotonic()
            if self.kv_cache.enable_caching:
                self.stats.prefix_cache_queries += len(sequence.token_ids)
                self.stats.prefix_cache_hits += hit.num_computed_tokens


def _group_sizes(sequences: list[Sequence]) -> Counter[Hashable]:
    return Counter(sequence.group for sequence in sequences)


def _youngest_of_largest_group(running: list[Sequence], group_sizes: Counter[Hashable]) -> Sequence:
    return max(reversed(running), key=lambda sequence: group_sizes[sequence.group])


def _in_fair_order(
    sequences: list[Sequence], cost: Callable[[Sequence], int], served: Counter[Hashable]
) -> list[Sequence]:
    """Order sequences as fair queuing does, by their virtual finish times.

    A sequence's rank is what its request group has been `served`, plus its `cost` and that of the group's earlier ones.
    """
    totals = defaultdict(int, served)
    ranks = {}
    for sequence in sequences:
        totals[sequence.group] += cost(sequence)
        ranks[sequence] = totals[sequence.group]
    return sorted(sequences, key=ranks.__getitem__)


def _throttle_costly_grammars(decodes: list[Sequence]) -> list[Sequence]:
    """Return the sequences that run in this step. Those with costly grammars take turns, and slow only each other."""
    costs = {sequence: sequence.request.grammar.token_seconds for sequence in decodes if sequence.request.grammar}
    if not costs:
        return decodes
    costly = [sequence for sequence, seconds in costs.items() if seconds > CHEAP_GRAMMAR_SECONDS]
    seconds_left = GRAMMAR_SECONDS_PER_STEP
    skipped = set()
    for sequence in sorted(costly, key=lambda sequence: -sequence.steps_skipped):
        if seconds_left > 0:
            seconds_left -= costs[sequence]
            sequence.steps_skipped = 0
        else:
            sequence.steps_skipped += 1
            skipped.add(sequence)
    return [sequence for sequence in decodes if sequence not in skipped]


def _share_prefill_budget(prefills: list[Sequence], budget: int, prefilled: Counter[Hashable]) -> TokenCounts:
    """Cut a chunk from each prompt that fits in the budget.

    Short prompts go first. The tokens that a request group has `prefilled` count towards its prompts' lengths, so many
    short prompts weigh as much as one long one. The oldest prompt has a quarter of the budget reserved, and always
    advances.
    """

    def total(sequence: Sequence) -> int:
        return prefilled[sequence.group] + sequence.num_uncomputed_tokens

    oldest, *others = prefills
    num_reserved = oldest.num_uncomputed_tokens
    if any(total(other) < total(oldest) for other in others):
        num_reserved = min(num_reserved, budget // 4)
    budget_left = budget - min(max(num_reserved, 1), budget)
    length = attrgetter("num_uncomputed_tokens")
    served = prefilled + Counter({oldest.group: num_reserved})
    chunks = {}
    for sequence in _in_fair_order(sorted(others, key=length), length, served):
        if num_tokens := _largest_chunk(sequence, budget_left):
            chunks[sequence] = num_tokens
            budget_left -= num_tokens
    chunks[oldest] = max(_smallest_chunk(oldest), _largest_chunk(oldest, budget - sum(chunks.values())))
    return chunks


def _smallest_chunk(sequence: Sequence) -> int:
    """Return the fewest tokens that a sequence can advance by. It is 1 unless its mask lets tokens see later ones."""
    start = sequence.num_computed_tokens
    return sequence.request.mask.cut_after(start + 1) - start


def _largest_chunk(sequence: Sequence, budget: int) -> int:
    """Return the most tokens within a budget that a sequence can advance by, which may be none."""
    start = sequence.num_computed_tokens
    return sequence.request.mask.cut_before(start + min(sequence.num_uncomputed_tokens, budget)) - start
