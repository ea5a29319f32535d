"""KV cache groups: layers that cache in the same way share a page pool, and one interface manages all three ways.

Full attention keeps a page for every 16 tokens. Sliding-window attention frees the pages that fall behind its window.
Recurrent layers keep one state for each sequence, and prefix caching resumes from a few snapshots of it.

A *score* is a prompt token's logprob with its top logprobs. Cached pages keep their tokens' scores, so that a request
with `prompt_logprobs` can have a prefix hit too.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import ClassVar
from weakref import WeakKeyDictionary

from latentserve.model.layers.kv_cache import NULL_PAGE
from latentserve.model.spec import ModelSpec
from latentserve.service.engine.kv_cache.page_pool import PagePool
from latentserve.service.engine.sequence import Sequence, TokenCounts, has_cacheable_scores

# A chat's next turn may diverge from this prompt so many tokens before its end, as when a template drops reasoning.
WINDOW_SLACK = 64
SNAPSHOT_SLACK = 32
MAX_RECOMPUTED_TOKENS = 48  # computing so many again is cheaper than keeping another snapshot
SNAPSHOT_INTERVAL = 4096  # prompt tokens


@dataclass(frozen=True)
class PrefixHit:
    """What a waiting sequence can take from the prefix cache."""

    keys: tuple[bytes, ...] = ()  # of the pages that it shares
    num_computed_tokens: int = 0  # where it resumes. It may compute the last shared tokens again, for their logits.
    num_scores: int = 0  # how many of its prompt's scores those pages hold
    num_matched_tokens: int = 0  # the length of its longest cached prefix, even if a group cannot resume there


class KVCacheGroup(ABC):
    """The pages of the layers that cache in one way."""

    name: ClassVar[str]

    def __init__(self, num_pages: int, page_size: int, num_reserved_pages: int = 0) -> None:
        self.num_pages = num_pages
        self.page_size = page_size
        self.num_reserved_pages = num_reserved_pages  # the first pages, which are never free
        self.enable_caching = True
        self.reset()

    def reset(self) -> None:
        """Forget every cached page. This makes a new pool, as the disk's writer may still be reading the old one."""
        self.pool = PagePool(self.num_pages)
        for _ in range(self.num_reserved_pages):
            self.pool.allocate()

    @property
    def usage(self) -> float:
        """The share of the pages that sequences hold."""
        return 1 - self.pool.num_free / (self.num_pages - self.num_reserved_pages)

    def key(self, sequence: Sequence, page_index: int) -> bytes:
        """Return the key of a sequence's page. If the page cannot be cached, the key is empty and matches nothing."""
        if not self.enable_caching or page_index < 0:
            return b""
        return sequence.page_key(page_index, self.page_size) or b""

    @abstractmethod
    def longest_hit(self, sequence: Sequence, hit: PrefixHit) -> PrefixHit:
        """Return the longest hit that this group can resume from, given that of the groups before it."""

    @abstractmethod
    def attach(self, sequence: Sequence, hit: PrefixHit) -> None:
        """Give a starting sequence its share of the cached pages."""

    @abstractmethod
    def num_pages_needed(self, sequence: Sequence, num_tokens: int) -> int:
        """Return how many more pages a sequence must have before its first `num_tokens` can be computed."""

    @abstractmethod
    def allocate(self, sequence: Sequence, num_tokens: int) -> None:
        """Allocate pages for a sequence's first `num_tokens`, or as many of those pages as are free."""

    @abstractmethod
    def allocate_lookahead(self, sequence: Sequence, num_tokens: int) -> int:
        """Allocate for `num_tokens`, of which the last are draft tokens. Returns how many of them all have room."""

    @abstractmethod
    def commit(self, computed: TokenCounts) -> None:
        """Cache what a step has filled. The sequences have advanced by these counts already."""

    @abstractmethod
    def free(self, sequence: Sequence) -> None:
        """Free all that a running sequence holds."""

    @abstractmethod
    def held_pages(self, sequence: Sequence) -> list[int]:
        """Return the pages to which a sequence holds a reference."""

    @abstractmethod
    def first_page_needed(self, num_hit_pages: int) -> int:
        """Return the index of the first page that must be cached in this group, for a hit of so many pages."""

    def max_hit_pages(self, sequence: Sequence) -> int:
        """Return the most pages that a sequence's prefix hit can have in this group."""
        return len(sequence.token_ids) // self.page_size

    def upcoming(self, running: list[Sequence]) -> set[Hashable]:
        """Return ids for the entries that running sequences will soon cache, and that are worth waiting for."""
        return set()

    def awaited(self, sequence: Sequence, num_cached_pages: int) -> Hashable:
        """Return the id, as in `upcoming`, of the next entry that a waiting sequence lacks."""
        return None

    def filled_pages(self, sequence: Sequence, num_new_tokens: int) -> range:
        """Return the indices of the pages that a sequence's last computed tokens have filled."""
        end = sequence.num_computed_tokens
        return range((end - num_new_tokens) // self.page_size, end // self.page_size)

    def _grow(self, page_table: list[int], num_tokens: int) -> None:
        for _ in range(min(self._shortfall(page_table, num_tokens), self.pool.num_free)):
            page_table.append(self.pool.allocate())

    def _shortfall(self, page_table: list[int], num_tokens: int) -> int:
        return max(0, -(-num_tokens // self.page_size) - len(page_table))

    def _truncate_hit(self, sequence: Sequence, hit: PrefixHit, num_pages: int) -> PrefixHit:
        """Return a hit cut down to its first `num_pages` pages."""
        num_scores = max(0, min(hit.num_scores, num_pages * self.page_size - 1))
        num_computed_tokens = self._resume_index(sequence, num_pages, num_scores)
        return replace(hit, keys=hit.keys[:num_pages], num_computed_tokens=num_computed_tokens, num_scores=num_scores)

    def _resume_index(self, sequence: Sequence, num_pages: int, num_scores: int) -> int:
        """Return the index of the token from which a sequence must compute, given a hit of so many pages and scores.

        It is the first token that is not cached or whose outputs are needed, moved back to where the mask lets a chunk
        start.
        """
        num_tokens = num_pages * self.page_size
        first_needed = min(num_tokens, len(sequence.token_ids) - 1, sequence.next_output_row)
        num_scores = max(min(num_scores, num_tokens - 1), len(sequence.prompt_scores))
        if sequence.needs_prompt_scores and num_scores < sequence.num_prompt_tokens - 1:
            first_needed = min(first_needed, num_scores)
        return sequence.request.mask.cut_before(first_needed)


class FullAttentionGroup(KVCacheGroup):
    """Layers that see every earlier token. Every model has this group, and it also caches prompts' logprobs."""

    name = "full"

    def reset(self) -> None:
        super().reset()
        self.num_pages_by_owner = Counter[str]()  # that its sequences hold. A page that they share counts once.

    def longest_hit(self, sequence: Sequence, hit: PrefixHit) -> PrefixHit:
        """Find the longest cached prefix. This group is asked first, and the others can only shorten its hit."""
        keys: list[bytes] = []
        while (key := self.key(sequence, len(keys))) in self.pool.cached:
            keys.append(key)
        num_scores = self._count_scored_pages(sequence, keys) * self.page_size - 1  # the first token has no score
        found = PrefixHit(tuple(keys), num_scores=num_scores, num_matched_tokens=len(keys) * self.page_size)
        return self._truncate_hit(sequence, found, len(keys))

    def attach(self, sequence: Sequence, hit: PrefixHit) -> None:
        num_free = self.pool.num_free
        sequence.kv.pages = [self.pool.share(key) for key in hit.keys]
        self._count_pages(sequence.owner, num_free)
        sequence.kv.num_shared_tokens = len(hit.keys) * self.page_size
        if hit.num_scores > len(sequence.prompt_scores):
            scored_keys = hit.keys[: (hit.num_scores + 1) // self.page_size]
            scores = [token for key in scored_keys for token in self.pool.cached[key].scored_tokens()]
            sequence.add_prompt_scores(scores[len(sequence.prompt_scores) :])

    def num_pages_needed(self, sequence: Sequence, num_tokens: int) -> int:
        return self._shortfall(sequence.kv.pages, num_tokens)

    def allocate(self, sequence: Sequence, num_tokens: int) -> None:
        if num_tokens > len(sequence.kv.pages) * self.page_size:
            num_free = self.pool.num_free
            self._grow(sequence.kv.pages, num_tokens)
            self._count_pages(sequence.owner, num_free)

    def allocate_lookahead(self, sequence: Sequence, num_tokens: int) -> int:
        self.allocate(sequence, num_tokens)
        return min(num_tokens, len(sequence.kv.pages) * self.page_size)

    def commit(self, computed: TokenCounts) -> None:
        for sequence, num_tokens in computed.items():
            if sequence.num_computed_tokens % self.page_size < num_tokens:  # in most decode steps, no page fills
                for page_index in self.filled_pages(sequence, num_tokens):
                    self._cache_page(sequence, page_index)

    def free(self, sequence: Sequence) -> None:
        num_free = self.pool.num_free
        self.pool.free(sequence.kv.pages)
        self._count_pages(sequence.owner, num_free)

    def held_pages(self, sequence: Sequence) -> list[int]:
        return sequence.kv.pages

    def first_page_needed(self, num_hit_pages: int) -> int:
        return 0

    def upcoming(self, running: list[Sequence]) -> set[Hashable]:
        """Return the key of the page that each sequence fills next, paired with whether it will have scores."""
        entries: set[Hashable] = set()
        for sequence in running:
            if key := self.key(sequence, sequence.num_computed_tokens // self.page_size):
                entries.update([(key, False), (key, sequence.needs_prompt_scores)])
        return entries

    def awaited(self, sequence: Sequence, num_cached_pages: int) -> Hashable:
        return self.key(sequence, num_cached_pages), sequence.needs_prompt_scores

    def has_page_for(self, sequence: Sequence, page_index: int) -> bool:
        """Return whether one of a sequence's pages is cached, with its scores if the sequence needs them."""
        entry = self.pool.cached.get(self.key(sequence, page_index))
        return entry is not None and (entry.scores is not None or not sequence.needs_prompt_scores)

    def _count_pages(self, owner: str, num_free_before: int) -> None:
        """Put a change in the free pages down to an owner. That is exact, as no two owners share a page."""
        self.num_pages_by_owner[owner] += num_free_before - self.pool.num_free
        if not self.num_pages_by_owner[owner]:
            del self.num_pages_by_owner[owner]

    def _cache_page(self, sequence: Sequence, page_index: int) -> None:
        if key := self.key(sequence, page_index):
            entry = self.pool.cache(key, sequence.kv.pages[page_index])
            first_score = page_index * self.page_size - 1
            end_score = first_score + self.page_size
            if entry.scores is None and len(sequence.prompt_scores) >= end_score:
                entry.store_scores(sequence.prompt_scores[max(0, first_score) : end_score])

    def _count_scored_pages(self, sequence: Sequence, keys: list[bytes]) -> int:
        """Count the first of these cached pages that have scores which the sequence can use."""
        if not sequence.needs_prompt_scores or needs_uncached_scores(sequence):
            return 0
        prompt_keys = keys[: sequence.num_prompt_tokens // self.page_size]
        unscored = (index for index, key in enumerate(prompt_keys) if self.pool.cached[key].scores is None)
        return next(unscored, len(prompt_keys))


class SlidingWindowGroup(KVCacheGroup):
    """Layers with a sliding window. A sequence gets pages as it reaches them, and frees those that it has passed.

    A prefix hit needs one window of pages before its end. So besides the pages that a sequence holds when it finishes,
    a window's worth stays cached at the end of its prompt, and where it diverged from a cached text.
    """

    name = "windowed"

    def __init__(self, num_pages: int, page_size: int, window: int) -> None:
        """`window` is the longest sliding window of any layer."""
        super().__init__(num_pages, page_size, num_reserved_pages=NULL_PAGE + 1)
        self.window = window
        self._diverged_at: dict[Sequence, int] = {}  # the length of each sequence's cached prefix when it started

    def longest_hit(self, sequence: Sequence, hit: PrefixHit) -> PrefixHit:
        longest = 0
        run_start = 0  # every page from this one on is cached
        for num_pages, key in enumerate(hit.keys, start=1):
            if key not in self.pool.cached:
                run_start = num_pages
            elif run_start <= self._first_visible_page(self._resume_index(sequence, num_pages, hit.num_scores)):
                longest = num_pages
        return self._truncate_hit(sequence, hit, longest)

    def attach(self, sequence: Sequence, hit: PrefixHit) -> None:
        first = min(self._first_visible_page(hit.num_computed_tokens), len(hit.keys))
        sequence.kv.window_pages = [NULL_PAGE] * first + [self.pool.share(key) for key in hit.keys[first:]]
        sequence.kv.num_freed_window_pages = first
        self._diverged_at[sequence] = hit.num_matched_tokens

    def num_pages_needed(self, sequence: Sequence, num_tokens: int) -> int:
        return self._shortfall(sequence.kv.window_pages, num_tokens)

    def allocate(self, sequence: Sequence, num_tokens: int) -> None:
        self._grow(sequence.kv.window_pages, num_tokens)

    def allocate_lookahead(self, sequence: Sequence, num_tokens: int) -> int:
        self.allocate(sequence, num_tokens)
        return min(num_tokens, len(sequence.kv.window_pages) * self.page_size)

    def commit(self, computed: TokenCounts) -> None:
        for sequence, num_tokens in computed.items():
            kv = sequence.kv
            for page_index in self.filled_pages(sequence, num_tokens):
                if page_index >= kv.num_freed_window_pages and (key := self.key(sequence, page_index)):
                    self.pool.cache(key, kv.window_pages[page_index])
            for page_index in range(kv.num_freed_window_pages, self._first_visible_page(sequence.num_computed_tokens)):
                if self._is_worth_caching(sequence, page_index):
                    self.pool.free([kv.window_pages[page_index]])
                else:
                    self.pool.discard(kv.window_pages[page_index])
                kv.window_pages[page_index] = NULL_PAGE
                kv.num_freed_window_pages = page_index + 1

    def free(self, sequence: Sequence) -> None:
        self.pool.free(self.held_pages(sequence))
        del self._diverged_at[sequence]

    def held_pages(self, sequence: Sequence) -> list[int]:
        return sequence.kv.window_pages[sequence.kv.num_freed_window_pages :]

    def first_page_needed(self, num_hit_pages: int) -> int:
        return self._first_visible_page(num_hit_pages * self.page_size - 1)

    def _first_visible_page(self, token_index: int) -> int:
        """Return the index of the first page that this token, or any later one, can see."""
        return max(0, token_index - self.window + 1) // self.page_size

    def _is_worth_caching(self, sequence: Sequence, page_index: int) -> bool:
        """Return whether a page that has left the window is likely to be part of a later hit."""
        if page_index < sequence.kv.num_shared_tokens // self.page_size:
            return True
        return any(
            self._first_visible_page(end - WINDOW_SLACK) <= page_index < end // self.page_size
            for end in (sequence.num_prompt_tokens, self._diverged_at[sequence])
        )


class RecurrentStateGroup(KVCacheGroup):
    """Recurrent layers. A page here is a slot for one state: each `req_index` has one, and the rest hold snapshots.

    A snapshot is cached under the key of the page at whose end it was taken, and a prefix hit can resume only from one.
    States are large, so snapshots are few: near a prompt's end, where a sequence diverged from a cached text, at long
    intervals, and at the latest page of an answer.
    """

    name = "states"

    def __init__(self, num_slots: int, page_size: int, max_num_seqs: int) -> None:
        super().__init__(num_slots, page_size, num_reserved_pages=max_num_seqs)
        self._snapshot_points: dict[Sequence, set[int]] = {}  # the token counts at which one is worth keeping
        # The key of each answer's newest snapshot. An entry outlasts its sequence's preemption.
        self._latest_key = WeakKeyDictionary[Sequence, bytes]()

    @property
    def usage(self) -> float:
        """The usage is always 0, as no sequence ever waits for a slot."""
        return 0

    def longest_hit(self, sequence: Sequence, hit: PrefixHit) -> PrefixHit:
        """Move the hit's resume point back to the latest snapshot. The sequence still shares all of the hit's pages."""
        num_tokens = self._round_down(hit.num_computed_tokens)
        while num_tokens and self._key_at(sequence, num_tokens) not in self.pool.cached:
            num_tokens -= self.page_size
        return replace(hit, num_computed_tokens=num_tokens)

    def attach(self, sequence: Sequence, hit: PrefixHit) -> None:
        start = hit.num_computed_tokens
        if start:
            sequence.kv.initial_state = self.pool.share(self._key_at(sequence, start))
        points = {self._round_down(sequence.num_prompt_tokens - SNAPSHOT_SLACK)}
        points.update(range(SNAPSHOT_INTERVAL, sequence.num_prompt_tokens, SNAPSHOT_INTERVAL))
        diverged_at = self._round_down(self._resume_index(sequence, len(hit.keys), hit.num_scores))
        if diverged_at - start > MAX_RECOMPUTED_TOKENS:
            points.add(diverged_at)
        self._snapshot_points[sequence] = {point for point in points if point > start}

    def num_pages_needed(self, sequence: Sequence, num_tokens: int) -> int:
        """Return 0, as a sequence can run without taking any snapshot."""
        return 0

    def allocate(self, sequence: Sequence, num_tokens: int) -> None:
        points = self._snapshot_points[sequence]
        latest_point = self._round_down(num_tokens)
        if latest_point > sequence.num_prompt_tokens:
            points = points | {latest_point}
        for point in sorted(points - sequence.kv.new_snapshots.keys()):
            if sequence.num_computed_tokens < point <= num_tokens and self.pool.num_free:
                sequence.kv.new_snapshots[point] = self.pool.allocate()

    def allocate_lookahead(self, sequence: Sequence, num_tokens: int) -> int:
        """Allocate nothing, as draft tokens write no state."""
        return num_tokens

    def commit(self, computed: TokenCounts) -> None:
        for sequence in computed:
            for point, slot in sequence.kv.new_snapshots.items():
                self._cache_snapshot(sequence, point, slot)
            self.pool.free(self.held_pages(sequence))
            sequence.kv.initial_state = None
            sequence.kv.new_snapshots = {}

    def free(self, sequence: Sequence) -> None:
        self.pool.free(self.held_pages(sequence))
        del self._snapshot_points[sequence]

    def held_pages(self, sequence: Sequence) -> list[int]:
        slots = list(sequence.kv.new_snapshots.values())
        if sequence.kv.initial_state is not None:
            slots.append(sequence.kv.initial_state)
        return slots

    def first_page_needed(self, num_hit_pages: int) -> int:
        return num_hit_pages - 1

    def max_hit_pages(self, sequence: Sequence) -> int:
        """Leave out the last token: it must be computed for its logits, and a state cannot go back a token."""
        return (len(sequence.token_ids) - 1) // self.page_size

    def upcoming(self, running: list[Sequence]) -> set[Hashable]:
        keys = (
            self._key_at(sequence, point)
            for sequence in running
            for point in self._snapshot_points[sequence]
            if point > sequence.num_computed_tokens
        )
        return {key for key in keys if key}

    def awaited(self, sequence: Sequence, num_cached_pages: int) -> Hashable:
        return self.key(sequence, min(num_cached_pages, self.max_hit_pages(sequence)) - 1)

    def _cache_snapshot(self, sequence: Sequence, point: int, slot: int) -> None:
        """Cache a snapshot. Of those that are taken as an answer grows, only the newest is kept."""
        key = self._key_at(sequence, point)
        if not key or self.pool.cache(key, slot).page != slot or point in self._snapshot_points[sequence]:
            return
        previous_key = self._latest_key.get(sequence, b"")
        if previous_key in self.pool.cached:
            self.pool.discard(self.pool.share(previous_key))
        self._latest_key[sequence] = key

    def _key_at(self, sequence: Sequence, num_tokens: int) -> bytes:
        return self.key(sequence, num_tokens // self.page_size - 1)

    def _round_down(self, num_tokens: int) -> int:
        return num_tokens // self.page_size * self.page_size


def longest_window(spec: ModelSpec) -> int:
    """Return the longest sliding window of any layer, or 0."""
    return max(window or 0 for window in spec.windows)


def needs_uncached_scores(sequence: Sequence) -> bool:
    """Return whether a sequence's prompt needs more top logprobs than the prefix cache keeps, or ranks."""
    return sequence.needs_prompt_scores and not has_cacheable_scores(sequence.request)
