"""Reusing the pages, and the scores, of a prefix that some request has already run."""

from typing import NamedTuple

from latentserve.service.engine.scheduling.page_pool import KEPT_ALTERNATIVES, CachedPage, PagePool
from latentserve.service.engine.scheduling.restoring import Disk, Restorer
from latentserve.service.engine.scheduling.sequence import Sequence
from latentserve.service.engine.scheduling.snapshots import Snapshots
from latentserve.service.engine.scheduling.window_pages import WindowPages


class Promises(NamedTuple):
    pages: set[tuple[bytes, bool]]  # the one that each sequence will publish next, and whether with scores
    snapshots: set[bytes]


class PrefixCache:
    def __init__(
        self, pool: PagePool, enabled: bool, windows: WindowPages | None, snapshots: Snapshots | None, disk: Disk | None
    ) -> None:
        self.pool, self.enabled, self.windows, self.snapshots, self.disk = pool, enabled, windows, snapshots, disk
        self.restorer = Restorer(disk, pool, windows, snapshots) if disk else None

    def _key(self, sequence: Sequence, page: int) -> bytes | None:
        return sequence.page_key(page, self.pool.page_size) if self.enabled else None

    def _entry(self, sequence: Sequence, page: int) -> CachedPage | None:
        return self.pool.cached.get(self._key(sequence, page) or b"")

    def match(self, sequence: Sequence) -> list[CachedPage]:
        """The cached pages that the sequence can start with."""
        found: list[CachedPage] = []
        while entry := self._entry(sequence, len(found)):
            found.append(entry)
        if not self.windows:
            return found
        sequence.parting, scored = len(found) * self.pool.page_size, self._scored(sequence, found)
        usable = since = 0  # the windows' pages are all there from the page `since`
        for count, key in enumerate(self._keys(sequence, found), start=1):
            if key not in self.windows.pool.cached:
                since = count
            elif since <= self.windows.first_needed(self._start(sequence, count, scored)):
                usable = count
        return found[:usable]

    def adopt(self, sequence: Sequence, found: list[CachedPage]) -> None:
        size, scored = self.pool.page_size, self._scored(sequence, found)
        sequence.pages = [self.pool.share(entry.page) for entry in found]
        sequence.shared_rows, sequence.rows_cached = len(found) * size, self._start(sequence, len(found), scored)
        if self.snapshots:
            self.snapshots.adopt(sequence)
        sequence.pages_published = sequence.rows_cached // size
        if sequence.scoring and scored > len(sequence.prompt_scores):
            scores = [token for entry in found[: (scored + 1) // size] for token in entry.scored_tokens()]
            sequence.take_scores(scores[len(sequence.prompt_scores) :])
        if self.windows:
            self.windows.adopt(sequence, self._keys(sequence, found))

    def _keys(self, sequence: Sequence, found: list[CachedPage]) -> list[bytes]:
        return [self._key(sequence, page) or b"" for page in range(len(found))]

    def _scored(self, sequence: Sequence, found: list[CachedPage]) -> int:
        """How many of its prompt's scores these pages have."""
        size, reusable = self.pool.page_size, sequence.scoring and _can_reuse_scores(sequence)
        within = found[: len(sequence.request.prompt) // size] if reusable else []
        return next((page for page, entry in enumerate(within) if entry.scores is None), len(within)) * size - 1

    def _start(self, sequence: Sequence, pages: int, scored: int) -> int:
        """On so many cached pages: the last cut before the first row whose output it needs."""
        rows = pages * self.pool.page_size
        first, scores = min(rows, len(sequence.token_ids) - 1), max(min(scored, rows - 1), len(sequence.prompt_scores))
        if sequence.scoring and scores < len(sequence.request.prompt) - 1:
            first = min(first, scores)
        return sequence.request.mask.cut_before(first)

    def publish(self, sequence: Sequence) -> None:
        size = self.pool.page_size
        for page in range(sequence.pages_published, sequence.rows_cached // size):
            if key := self._key(sequence, page):
                entry = self.pool.publish(key, sequence.pages[page])
                if self.disk:
                    self.disk.save("full", self.pool, key)
                if entry.scores is None and len(sequence.prompt_scores) >= (page + 1) * size - 1:
                    entry.keep_scores(sequence.prompt_scores[max(0, page * size - 1) : (page + 1) * size - 1])
                if self.windows and page >= sequence.given_back:
                    self.windows.pool.publish(key, sequence.window_pages[page])
        sequence.pages_published = sequence.rows_cached // size

    def promises(self, running: list[Sequence]) -> Promises:
        coming = ((self._key(sequence, sequence.pages_published), sequence.scoring) for sequence in running)
        pages = {(key, scored) for key, scoring in coming if key for scored in (False, scoring)}
        return Promises(pages, self.snapshots.coming(running) if self.snapshots and self.enabled else set())

    def is_promised(self, sequence: Sequence, promises: Promises) -> bool:
        """Whether the first thing that a sequence lacks is on its way. Choices of one prompt then share its work."""
        if sequence.scoring and not _can_reuse_scores(sequence):
            return False
        while entry := self._entry(sequence, sequence.pages_awaited):
            if sequence.scoring and entry.scores is None:
                break
            sequence.pages_awaited += 1
        if self.snapshots and self.snapshots.awaited(sequence, sequence.pages_awaited) in promises.snapshots:
            return True
        return (self._key(sequence, sequence.pages_awaited), sequence.scoring) in promises.pages


def _can_reuse_scores(sequence: Sequence) -> bool:
    return (sequence.request.prompt_logprobs or 0) <= KEPT_ALTERNATIVES
