"""Who holds which page of the cache, and which pages are worth keeping for a later request."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from latentserve.service.engine.request import Token

KEPT_ALTERNATIVES = 5
SCORE = np.dtype([("id", "i4"), ("logprob", "f4")])


@dataclass
class CachedPage:
    page: int
    scores: NDArray | None = None  # [tokens, 1 + KEPT_ALTERNATIVES] SCORE: each token, then its alternatives
    on_disk: bool = False  # it was read from there or written there, so a file of its name is whole

    def keep_scores(self, tokens: Sequence[Token]) -> None:
        self.scores = np.array([[(id, logprob), *top[:KEPT_ALTERNATIVES]] for id, logprob, top in tokens], SCORE)

    def scored_tokens(self) -> list[Token]:
        assert self.scores is not None
        return [Token(id, logprob, tuple(top)) for (id, logprob), *top in self.scores.tolist()]


class PagePool:
    def __init__(self, num_pages: int, page_size: int) -> None:
        self.num_pages, self.page_size = num_pages, page_size
        self.holders = [0] * num_pages
        self.empty = list(reversed(range(num_pages)))
        self.idle: OrderedDict[int, None] = OrderedDict()  # cached pages that nobody holds, least recently used first
        self.cached: dict[bytes, CachedPage] = {}
        self.key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self.empty) + len(self.idle)

    @property
    def usage(self) -> float:
        return 1 - self.available / self.num_pages

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def allocate(self) -> int:
        if self.empty:
            page = self.empty.pop()
        else:
            page, _ = self.idle.popitem(last=False)
            del self.cached[self.key_of.pop(page)]
        self.holders[page] = 1
        return page

    def share(self, page: int) -> int:
        self.holders[page] += 1
        self.idle.pop(page, None)
        return page

    def release(self, pages: Sequence[int]) -> None:
        # Last page first, so that a prefix outlives its continuations.
        for page in reversed(pages):
            self.holders[page] -= 1
            if self.holders[page]:
                continue
            if page in self.key_of:
                self.idle[page] = None
            else:
                self.empty.append(page)

    def discard(self, page: int) -> None:
        """Release a page that is not worth keeping, so that it is the next to be used."""
        if self.holders[page] == 1 and page in self.key_of:
            del self.cached[self.key_of.pop(page)]
        self.release([page])

    def publish(self, key: bytes, page: int) -> CachedPage:
        """Offer a full page for reuse. If another with the same rows got there first, that one stays."""
        if key not in self.cached:
            self.cached[key], self.key_of[page] = CachedPage(page), key
        return self.cached[key]

    def audit(self, held: Iterable[int]) -> None:
        """`held` is every page of every live request."""
        holders, free = Counter(held), Counter([*self.empty, *self.idle])
        wrong = [p for p in range(self.num_pages) if self.holders[p] != holders[p] or free[p] != (not holders[p])]
        assert not wrong, f"pages {wrong} are lost, or free while in use"
        assert self.key_of == {entry.page: key for key, entry in self.cached.items()}
        assert self.idle.keys() <= self.key_of.keys() and not self.key_of.keys() & set(self.empty)
