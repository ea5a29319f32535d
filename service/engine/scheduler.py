"""The scheduler: which tokens each step computes. It does continuous batching, chunked prefill and preemption.

There are no prefill and decode phases. Each sequence has some uncomputed tokens and each step has a token budget, so
one batch mixes single tokens with chunks of prompts. The budget, the batch's slots and the KV cache are shared between
owners by max-min fairness. An owner's share goes to its lowest `priority` first, and is split evenly between request
groups, such as the choices of one HTTP request, whatever their sizes.
"""

import heapq
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal, TypeAlias
from weakref import WeakKeyDictionary

from latentserve.service.engine.fairness import FairQueue, group_by
from latentserve.service.engine.kv_cache.groups import PrefixHit
from latentserve.service.engine.kv_cache.manager import KVCacheManager
from latentserve.service.engine.preemption import Shares
from latentserve.service.engine.request import Request
from latentserve.service.engine.request_queue import RequestQueue
from latentserve.service.engine.sequence import NOT_RUNNING, Predictions, Sequence, TokenCounts

# Given a step's decoding sequences, some of its prefilling ones and the number of all of those, the most prompt tokens
# that it should take.
PrefillLimit: TypeAlias = Callable[[list[Sequence], list[Sequence], int], int]

MAX_OVERTAKEN = 64  # how many smaller requests may be admitted ahead of one that is waiting for pages
MAX_BLOCKED = 64  # how many requests that lack pages a step looks past, for smaller ones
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
        self.waiting = RequestQueue()
        self.running: list[Sequence] = []  # oldest first
        # Spans that cannot be chunked under their masks, and are past the budget. They run layerwise, between steps.
        self.layerwise_prefills: TokenCounts = {}
        self.prefill_budget = max_num_batched_tokens  # of the last step that had a prompt
        self.draining = False  # while new weights wait, no request group may start
        self.stats = SchedulerStats()
        self.started_at = WeakKeyDictionary[Request, float]()  # when each first left the queue. Any thread may read it.
        self._free_req_indices = list(reversed(range(self.max_num_seqs)))
        self._prefilled = Counter[Hashable]()  # by request group, the prompt tokens scheduled in its current prefills
        self._prefill_queue = FairQueue[str](burst=max_num_batched_tokens)  # of owners, in prompt tokens
        self._grammar_queue = FairQueue[str]()  # of owners, in the seconds of their costly grammars
        self._may_admit = False  # whether a waiting sequence might start. If not, a step does not look at the queue.
        self._last_batch_id = 0

    @property
    def sequences(self) -> list[Sequence]:
        return [*self.running, *self.waiting]

    @property
    def owners(self) -> list[str]:
        """The owners that have a running or a waiting sequence."""
        return list(dict.fromkeys([*map(attrgetter("owner"), self.running), *self.waiting.owners]))

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)
        self._may_admit = True

    def remove(self, sequence: Sequence) -> None:
        """Drop a sequence, whether it waits or runs, and free what it holds."""
        self._may_admit = True
        if sequence.req_index == NOT_RUNNING:
            self.waiting.remove(sequence)
            self.kv_cache.forget_waiting(sequence)
            return
        self.running.remove(sequence)
        self.waiting.end_turn(sequence.owner)
        self.layerwise_prefills.pop(sequence, None)
        self.kv_cache.free(sequence)
        self._free_req_indices.append(sequence.req_index)
        sequence.req_index = NOT_RUNNING
        sequence.in_flight = False
        sequence.image_embeddings = {}

    def requeue(self, sequence: Sequence) -> None:
        """Put a running sequence at the head of its owner's queue. It recomputes what the prefix cache loses."""
        self.remove(sequence)
        self.waiting.add(sequence, at_head=True)

    def schedule(self, prefill_limit: PrefillLimit | None = None) -> TokenCounts:
        """Choose the next step's tokens, and allocate for them. Single tokens come first, and prompts get the rest."""
        while not self.kv_cache.allocate_for_new_tokens(self.running):
            self._preempt(self._shares().victim())
        if self._may_admit or self.draining:
            self._admit()

        decodes: list[Sequence] = []
        prefills: list[Sequence] = []
        for sequence in self._next_microbatch():
            if len(sequence.token_ids) - sequence.num_computed_tokens == 1:
                decodes.append(sequence)
            else:
                prefills.append(sequence)
        # Neighbouring rows with one LoRA adapter share the reads of its weights.
        decodes = sorted(self._throttle_costly_grammars(decodes), key=attrgetter("lora"))
        num_scheduled_tokens = dict.fromkeys(decodes, 1)
        if self._prefilled:
            self._forget_finished_prefills()
        if prefills:
            num_scheduled_tokens |= self._schedule_prefills(prefills, decodes, prefill_limit)

        while not self.kv_cache.allocate_for_step(num_scheduled_tokens, self.layerwise_prefills):
            victim = self._shares().victim()
            self._preempt(victim)
            num_scheduled_tokens.pop(victim, None)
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

    def _throttle_costly_grammars(self, decodes: list[Sequence]) -> list[Sequence]:
        """Return the sequences that run in this step. Those with costly grammars take turns, and slow no others."""
        costs = {sequence: sequence.request.grammar.token_seconds for sequence in decodes if sequence.request.grammar}
        if not costs:
            return decodes
        costly = [sequence for sequence, seconds in costs.items() if seconds > CHEAP_GRAMMAR_SECONDS]
        costly.sort(key=lambda sequence: (sequence.request.priority, -sequence.steps_skipped))
        queues = group_by(costly, attrgetter("owner"))
        seconds_left = GRAMMAR_SECONDS_PER_STEP
        while queues and seconds_left > 0:
            owner = self._grammar_queue.least_served(queues)
            sequence = queues[owner].pop(0)
            sequence.steps_skipped = 0
            seconds_left -= costs[sequence]
            self._grammar_queue.charge(owner, costs[sequence], backlogged=queues)
            if not queues[owner]:
                del queues[owner]
        skipped = set(itertools.chain(*queues.values()))
        for sequence in skipped:
            sequence.steps_skipped += 1
        return [sequence for sequence in decodes if sequence not in skipped]

    def _schedule_prefills(
        self, prefills: list[Sequence], decodes: list[Sequence], prefill_limit: PrefillLimit | None
    ) -> TokenCounts:
        """Chunked prefill: share between the prompts what the single tokens leave of the budget.

        The owner that has had the fewest prompt tokens takes what it can use, and leaves the rest to the next.
        """
        streaming = [sequence for sequence in decodes if len(sequence.token_ids) > sequence.num_prompt_tokens]

        def budget_for(sequences: list[Sequence]) -> int:
            budget = self.max_num_batched_tokens - len(decodes)
            if prefill_limit and streaming:
                budget = min(budget, prefill_limit(streaming, sequences, len(prefills)))
            return max(1, budget)

        self.prefill_budget = budget_for(prefills)
        by_owner = group_by(prefills, attrgetter("owner"))
        queues = []  # each has the prompts of one owner and one priority
        for owner in sorted(by_owner, key=self._prefill_queue.served):
            by_priority = group_by(by_owner[owner], attrgetter("request.priority"))
            queues += [by_priority[priority] for priority in sorted(by_priority)]
        chunks: TokenCounts = {}
        fraction_left = 1.0  # of the budget, which has fewer tokens for prompts whose tokens are deep in their contexts
        for sequences in queues:
            self._start_layerwise_prefills(sequences, backlogged=by_owner)
            whole_budget = budget_for(sequences) if len(queues) > 1 else self.prefill_budget
            new_chunks = self._cut_chunks(sequences, int(fraction_left * whole_budget))
            fraction_left -= sum(new_chunks.values()) / whole_budget
            chunks |= new_chunks
        backlogged = {
            sequence.owner for sequence in prefills if chunks.get(sequence, 0) < sequence.num_uncomputed_tokens
        }
        for owner, sequences in group_by(chunks, attrgetter("owner")).items():
            self._prefill_queue.charge(owner, sum(map(chunks.__getitem__, sequences)), backlogged)
        return chunks

    def _cut_chunks(self, prefills: list[Sequence], budget: int) -> TokenCounts:
        """Share a budget between prompts of one owner and one priority."""
        if budget <= 0:
            return {}
        chunkable = [
            sequence
            for sequence in prefills
            if sequence not in self.layerwise_prefills and _largest_chunk(sequence, budget)
        ]
        if not chunkable:
            return {}
        chunks = _share_prefill_budget(chunkable, budget, self._prefilled)
        for sequence, num_tokens in chunks.items():
            self._prefilled[sequence.group] += num_tokens
        return chunks

    def _start_layerwise_prefills(self, prefills: list[Sequence], backlogged: Collection[str]) -> None:
        """Start a layerwise prefill for each sequence whose smallest chunk is past the budget.

        One starts only if it is at most half as long as each that is under way, which bounds their total memory.
        """
        for sequence in prefills:
            num_tokens = _smallest_chunk(sequence)
            is_short = all(2 * num_tokens <= other for other in self.layerwise_prefills.values())
            if num_tokens > self.prefill_budget and is_short:
                self.layerwise_prefills[sequence] = num_tokens
                self._prefill_queue.charge(sequence.owner, num_tokens, backlogged)

    # Admission and preemption

    def _shares(self) -> Shares:
        return Shares(self.running, self.kv_cache, self.max_num_seqs)

    def _preempt(self, victim: Sequence) -> None:
        self.requeue(victim)
        self.stats.preemptions += 1

    def _admit(self) -> None:
        """Start waiting sequences, each from the owner with the smallest share. Owners with equal shares take turns."""
        self._may_admit = self.draining
        if not self.waiting:
            return
        start_time = time.monotonic()
        shares = self._shares()
        upcoming = None
        # By owner and then by request group, the first sequence that lacks pages.
        blocked = defaultdict[str, dict[Hashable, Sequence]](dict)
        turns = itertools.count()
        heap: list[tuple[float, int, Iterator[Sequence]]] = []  # each owner's share, turn and waiting sequences
        for owner in self.waiting.owners:
            queue = self.waiting.in_order(owner, shares.group_sizes, skipped=blocked[owner])
            heapq.heappush(heap, (shares.of(owner), next(turns), queue))
        max_blocked = MAX_BLOCKED / len(heap)  # for each owner
        while heap:
            _, turn, queue = heapq.heappop(heap)
            sequence = next((sequence for sequence in queue if sequence.group_has_started or not self.draining), None)
            if not sequence or not shares.has_slot_for(sequence):
                continue
            if upcoming is None:
                upcoming = self.kv_cache.upcoming_entries(self.running)
            outcome = self._try_to_start(sequence, shares, upcoming, start_time)
            if outcome == "lacks pages":
                blocked[sequence.owner][sequence.group] = sequence
                if sequence.times_overtaken >= MAX_OVERTAKEN:
                    return  # pages are saved up for it. Owners with smaller shares have had their turns.
            else:
                self._may_admit = True  # the shares have changed, or the prefix cache soon will
            if outcome == "started":
                shares = self._shares()
                upcoming = None
                turn = next(turns)
                for overtaken in itertools.chain(*map(dict.values, blocked.values())):
                    overtaken.times_overtaken += 1
            if len(blocked[sequence.owner]) < max_blocked:
                heapq.heappush(heap, (shares.of(sequence.owner), turn, queue))

    def _try_to_start(
        self, sequence: Sequence, shares: Shares, upcoming: set[Hashable], start_time: float
    ) -> Literal["started", "lacks pages", "awaits prefix"]:
        """Start a sequence that can have a slot, and preempt those that make way for it."""
        if self.kv_cache.should_wait(sequence, upcoming):
            return "awaits prefix"
        hit = self.kv_cache.longest_hit(sequence)
        victims = shares.victims_for(sequence, hit)
        if victims is None:
            return "lacks pages"
        if self.kv_cache.load_from_disk(sequence, start_time):
            return "awaits prefix"
        for victim in victims:
            self._preempt(victim)
            victim.times_preempted += 1
        self._start(sequence, hit)
        return "started"

    def _start(self, sequence: Sequence, hit: PrefixHit) -> None:
        self.kv_cache.attach(sequence, hit)
        if not sequence.group_has_started:
            for other in self.waiting.group_of(sequence):
                other.group_has_started = True
        self.waiting.remove(sequence)
        self.waiting.end_turn(sequence.owner)
        self.running.append(sequence)
        sequence.req_index = self._free_req_indices.pop()
        sequence.epoch = next(_epochs)
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = hit.num_computed_tokens
            self.started_at[sequence.request] = time.monotonic()
            if self.kv_cache.enable_caching:
                self.stats.prefix_cache_queries += len(sequence.token_ids)
                self.stats.prefix_cache_hits += hit.num_computed_tokens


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
