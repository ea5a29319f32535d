"""The scheduler's one view of the KV cache: allocation and prefix caching over every group, above the disk tier."""

from collections import Counter
from collections.abc import Collection, Hashable
from itertools import chain

from latentserve.model.layers.kv_cache import CacheSize
from latentserve.model.spec import ModelSpec
from latentserve.service.engine.kv_cache.disk import DiskKVStore, DiskTier
from latentserve.service.engine.kv_cache.groups import (
    FullAttentionGroup,
    KVCacheGroup,
    PrefixHit,
    RecurrentStateGroup,
    SlidingWindowGroup,
    longest_window,
    needs_uncached_scores,
)
from latentserve.service.engine.kv_cache.page_pool import PAGE_SIZE
from latentserve.service.engine.sequence import KVAllocation, Sequence, TokenCounts


class KVCacheManager:
    """Gives sequences their pages.

    A running sequence has full-attention pages for all of its tokens, computed or not, so admission and preemption go
    by that group. The other groups allocate a step at a time.
    """

    def __init__(
        self,
        full: FullAttentionGroup,
        *others: KVCacheGroup,
        enable_caching: bool = True,
        disk_store: DiskKVStore | None = None,
    ) -> None:
        self.full = full
        self.others = others
        self.groups = (full, *others)
        self.page_size = full.page_size
        self.enable_caching = enable_caching
        for group in self.groups:
            group.enable_caching = enable_caching
        self._disk = DiskTier(disk_store, full, others) if disk_store else None
        self._num_pages_seen: dict[Sequence, int] = {}  # how many of each waiting sequence's pages were found cached

    @classmethod
    def for_model(
        cls, spec: ModelSpec, pages: CacheSize, max_num_seqs: int, enable_caching: bool, disk_store: DiskKVStore | None
    ) -> "KVCacheManager":
        """Return a manager with a group for each way in which this model's layers cache."""
        others: list[KVCacheGroup] = []
        if pages.windowed:
            others.append(SlidingWindowGroup(pages.windowed, PAGE_SIZE, longest_window(spec)))
        if spec.recurrent:
            others.append(RecurrentStateGroup(pages.states, PAGE_SIZE, max_num_seqs))
        full = FullAttentionGroup(pages.full, PAGE_SIZE)
        return cls(full, *others, enable_caching=enable_caching, disk_store=disk_store)

    @property
    def num_free_pages(self) -> int:
        return self.full.pool.num_free

    @property
    def usage(self) -> float:
        """The share of pages that sequences hold, in the fullest group."""
        return max(group.usage for group in self.groups)

    # Starting a sequence

    def longest_hit(self, sequence: Sequence) -> PrefixHit:
        """Look a waiting sequence up in the prefix cache."""
        hit = PrefixHit()
        for group in self.groups:
            hit = group.longest_hit(sequence, hit)
        return hit

    def upcoming_entries(self, running: list[Sequence]) -> set[Hashable]:
        """Return ids for what the running sequences will soon add to the prefix cache, for `should_wait`."""
        return set().union(*(group.upcoming(running) for group in self.groups))

    def should_wait(self, sequence: Sequence, upcoming: set[Hashable]) -> bool:
        """Return whether a running sequence is about to cache the next page or snapshot that a waiting one needs.

        Waiting for it lets sequences with a common prefix, such as the choices of one prompt, compute that prefix once.
        """
        if needs_uncached_scores(sequence) or sequence.next_output_row == 0:  # it computes its whole prompt anyway
            return False
        num_pages = self._num_pages_seen.get(sequence, 0)
        while self.full.has_page_for(sequence, num_pages):
            num_pages += 1
        self._num_pages_seen[sequence] = num_pages
        return any(group.awaited(sequence, num_pages) in upcoming for group in self.groups)

    def load_from_disk(self, sequence: Sequence, started: float) -> bool:
        """Read some of a waiting sequence's pages from the disk. Returns whether there were any to read.

        `started` is when this step's admissions began, by `time.monotonic`. They share one time limit for reading.
        """
        return self._disk is not None and self._disk.load(sequence, started)

    def attach(self, sequence: Sequence, hit: PrefixHit) -> None:
        """Start a sequence from its hit, with pages for the rest of its tokens. `PageShortfall` says if they fit."""
        self.forget_waiting(sequence)
        sequence.num_computed_tokens = hit.num_computed_tokens
        for group in self.groups:
            group.attach(sequence, hit)
        self.full.allocate(sequence, len(sequence.token_ids))

    # Running it

    def allocate_for_new_tokens(self, running: list[Sequence]) -> bool:
        """Give every token a full-attention page. If there are too few, do nothing and return False."""
        page_size = self.page_size
        lengths = {
            sequence: len(sequence.token_ids)
            for sequence in running
            if len(sequence.token_ids) > len(sequence.kv.pages) * page_size
        }
        return not lengths or _allocate_all([self.full], lengths)

    def allocate_for_step(self, *scheduled: TokenCounts) -> bool:
        """Allocate a step's sliding-window pages and snapshots. If they do not fit, do nothing and return False."""
        if not self.others:
            return True
        counts = chain.from_iterable(map(dict.items, scheduled))
        lengths = {sequence: sequence.num_computed_tokens + num_tokens for sequence, num_tokens in counts}
        return _allocate_all(self.others, lengths)

    def allocate_lookahead(self, sequence: Sequence, num_draft_tokens: int, max_new_pages: int) -> int:
        """Make room for draft tokens after a sequence's own. Returns how many of them fit."""
        capacity = (len(sequence.kv.pages) + max_new_pages) * self.page_size
        num_tokens = min(len(sequence.token_ids) + num_draft_tokens, capacity)
        for group in self.groups:
            num_tokens = group.allocate_lookahead(sequence, num_tokens)
        return num_tokens - len(sequence.token_ids)

    def commit(self, computed: TokenCounts) -> None:
        """Cache what a step has filled. The sequences have advanced by these counts already."""
        for group in self.groups:
            group.commit(computed)
        if self._disk:
            self._disk.commit(computed)

    def free(self, sequence: Sequence) -> None:
        """Free a running sequence's pages. Those that are cached stay so until they are evicted."""
        if self._disk:
            self._disk.save(sequence)
        for group in self.groups:
            group.free(sequence)
        sequence.kv = KVAllocation()

    def forget_waiting(self, sequence: Sequence) -> None:
        """Drop what is kept about a sequence that leaves the queue."""
        self._num_pages_seen.pop(sequence, None)
        if self._disk:
            self._disk.cancel_load(sequence)

    def reset_prefix_cache(self) -> None:
        """Forget every cached page and score, as new weights require. No sequence may be running or waiting."""
        for group in self.groups:
            group.reset()

    def evict_all(self) -> None:
        """Empty the prefix cache in memory. Running sequences keep their pages."""
        for group in self.groups:
            group.pool.evict_all()
        self._num_pages_seen.clear()

    def audit(self, sequences: list[Sequence]) -> None:
        """Assert that these sequences, and no others, hold the pages that are not free."""
        for group in self.groups:
            group.pool.audit(chain(range(group.num_reserved_pages), *map(group.held_pages, sequences)))
        owned_pages = {(sequence.owner, page) for sequence in sequences for page in sequence.kv.pages}
        assert dict(self.full.num_pages_by_owner) == Counter(owner for owner, _ in owned_pages)


class PageShortfall:
    """How many pages a waiting sequence lacks to start, as the scheduler considers preempting others for it."""

    def __init__(self, kv_cache: KVCacheManager, sequence: Sequence, hit: PrefixHit) -> None:
        pool = kv_cache.full.pool
        self._ref_counts = pool.ref_counts
        self._shared = {pool.cached[key].page for key in hit.keys}
        num_needed = kv_cache.full.num_pages_needed(sequence, len(sequence.token_ids))
        num_held_by_others = sum(pool.ref_counts[page] > 0 for page in self._shared)
        self.num_pages = num_needed - num_held_by_others - pool.num_free  # below 0 if there are pages to spare

    def count_as_freed(self, pages: list[int]) -> None:
        self.num_pages -= sum(page not in self._shared for page in pages)


def _allocate_all(groups: Collection[KVCacheGroup], lengths: dict[Sequence, int]) -> bool:
    """Allocate for so many tokens of each sequence, in all of these groups or in none."""
    for group in groups:
        if sum(map(group.num_pages_needed, lengths, lengths.values())) > group.pool.num_free:
            return False
    for group in groups:
        for sequence, num_tokens in lengths.items():
            group.allocate(sequence, num_tokens)
    return True
