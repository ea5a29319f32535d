"""Reference-counted pages (vLLM's blocks). Cached pages that nobody holds are evicted least recently used first."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from latentserve.service.engine.request import Token
from latentserve.service.engine.sequence import CACHED_TOP_LOGPROBS

PAGE_SIZE = 16  # tokens
SCORE_DTYPE = np.dtype([("id", "i4"), ("logprob", "f4")])


@dataclass
class CachedPage:
    """An entry of the prefix cache: a full page and, if a request has scored them, its tokens' logprobs."""

    page: int
    scores: NDArray | None = None  # [tokens, 1 + CACHED_TOP_LOGPROBS]: each token, and then the likeliest ones
    on_disk: bool = False  # it was read from the disk or written there, so its file, if still there, is intact

    def store_scores(self, tokens: Sequence[Token]) -> None:
        rows = [[(token.id, token.logprob), *token.top[:CACHED_TOP_LOGPROBS]] for token in tokens]
        self.scores = np.array(rows, SCORE_DTYPE)

    def scored_tokens(self) -> list[Token]:
        assert self.scores is not None
        return [Token(token_id, logprob, tuple(top)) for (token_id, logprob), *top in self.scores.tolist()]


class PagePool:
    """Hands out page numbers. Each page is held, or evictable (cached and not held), or empty."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.ref_counts = [0] * num_pages
        self.empty = list(reversed(range(num_pages)))
        self.evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.cached: dict[bytes, CachedPage] = {}
        self.key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self.empty) + len(self.evictable)

    def allocate(self) -> int:
        """Take an empty page, or else evict a cached one."""
        if self.empty:
            page = self.empty.pop()
        else:
            page, _ = self.evictable.popitem(last=False)
            del self.cached[self.key_of.pop(page)]
        self.ref_counts[page] = 1
        return page

    def share(self, key: bytes) -> int:
        """Take a reference to the cached page that has this key."""
        page = self.cached[key].page
        self.ref_counts[page] += 1
        self.evictable.pop(page, None)
        return page

    def free(self, pages: Sequence[int]) -> None:
        """Drop a reference to each page. The last goes first, so that a prefix outlives its continuations."""
        for page in reversed(pages):
            self.ref_counts[page] -= 1
            if self.ref_counts[page]:
                continue
            if page in self.key_of:
                self.evictable[page] = None
            else:
                self.empty.append(page)

    def discard(self, page: int) -> None:
        """Free a page that is not worth caching, so that it is the next to be allocated."""
        if self.ref_counts[page] == 1 and page in self.key_of:
            del self.cached[self.key_of.pop(page)]
        self.free([page])

    def cache(self, key: bytes, page: int) -> CachedPage:
        """Add a full page to the prefix cache. If another has its key already, that one stays."""
        if key not in self.cached:
            self.cached[key] = CachedPage(page)
            self.key_of[page] = key
        return self.cached[key]

    def evict_all(self) -> None:
        """Forget every key. A page that is held stays so, and is empty once it is freed."""
        self.cached.clear()
        self.key_of.clear()
        self.empty += self.evictable
        self.evictable.clear()

    def audit(self, held: Iterable[int]) -> None:
        """Assert that the pool's counts agree with `held`, which has a page once for each of its holders."""
        holders = Counter(held)
        free = Counter([*self.empty, *self.evictable])
        wrong = [
            page
            for page in range(self.num_pages)
            if self.ref_counts[page] != holders[page] or free[page] != (not holders[page])
        ]
        assert not wrong, f"pages {wrong} are lost, or free while in use"
        assert self.key_of == {entry.page: key for key, entry in self.cached.items()}
        assert self.evictable.keys() <= self.key_of.keys()
        assert not self.key_of.keys() & set(self.empty)
