"""Reusing the pages, and the scores, of a prefix that some request has already run."""

from collections.abc import Iterable

from latentserve.service.engine.page_pool import KEPT_ALTERNATIVES, CachedPage, PagePool
from latentserve.service.engine.sequence import Sequence


class PrefixCache:
    def __init__(self, pool: PagePool, enabled: bool) -> None:
        self.pool, self.enabled = pool, enabled

    def _key(self, sequence: Sequence, page: int) -> bytes | None:
        return sequence.page_key(page, self.pool.page_size) if self.enabled else None

    def _entry(self, sequence: Sequence, page: int) -> CachedPage | None:
        return self.pool.cached.get(self._key(sequence, page) or b"")

    def match(self, sequence: Sequence) -> list[CachedPage]:
        """The cached pages that the sequence starts with."""
        found: list[CachedPage] = []
        while entry := self._entry(sequence, len(found)):
            found.append(entry)
        return found

    def adopt(self, sequence: Sequence, found: list[CachedPage]) -> None:
        """Start a sequence on these pages, at the last cut before the first row whose output it needs."""
        size = self.pool.page_size
        sequence.pages = [self.pool.share(entry.page) for entry in found]
        sequence.shared_rows = len(found) * size
        first_needed = min(sequence.shared_rows, len(sequence.token_ids) - 1)
        if sequence.scoring and _can_reuse_scores(sequence):
            scores = []
            for entry in found[: len(sequence.request.prompt) // size]:
                if entry.scores is None:
                    break
                scores += entry.scored_tokens()
            sequence.take_scores(scores[len(sequence.prompt_scores) :])
        if sequence.scoring:
            first_needed = min(first_needed, len(sequence.prompt_scores))
        sequence.rows_cached = sequence.request.mask.cut_before(first_needed)
        sequence.pages_published = sequence.rows_cached // size

    def publish(self, sequence: Sequence) -> None:
        size = self.pool.page_size
        for page in range(sequence.pages_published, sequence.rows_cached // size):
            if key := self._key(sequence, page):
                entry = self.pool.publish(key, sequence.pages[page])
                if entry.scores is None and len(sequence.prompt_scores) >= (page + 1) * size - 1:
                    entry.keep_scores(sequence.prompt_scores[max(0, page * size - 1) : (page + 1) * size - 1])
        sequence.pages_published = sequence.rows_cached // size

    def promises(self, running: Iterable[Sequence]) -> set[tuple[bytes | None, bool]]:
        """The page that each sequence will publish next, and whether with scores."""
        coming = ((self._key(sequence, sequence.pages_published), sequence.scoring) for sequence in running)
        return {(key, scored) for key, scoring in coming if key for scored in (False, scoring)}

    def is_promised(self, sequence: Sequence, promises: set[tuple[bytes | None, bool]]) -> bool:
        """Whether the first page that a sequence lacks is on its way. Choices of one prompt then share its work."""
        if sequence.scoring and not _can_reuse_scores(sequence):
            return False
        while entry := self._entry(sequence, sequence.pages_awaited):
            if sequence.scoring and entry.scores is None:
                break
            sequence.pages_awaited += 1
        return (self._key(sequence, sequence.pages_awaited), sequence.scoring) in promises


def _can_reuse_scores(sequence: Sequence) -> bool:
    return (sequence.request.prompt_logprobs or 0) <= KEPT_ALTERNATIVES
