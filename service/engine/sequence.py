"""A request while the scheduler has it: its tokens so far, and how many of them are in the cache."""

import hashlib
from array import array

import numpy as np

from latentserve.kernels.masks import Ints
from latentserve.service.engine.request import Request, Token


class Sequence:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.group = request if request.group is None else request.group
        self.token_ids = list(request.prompt)
        self.pages: list[int] = []
        self.rows_cached = 0
        self.shared_rows = 0  # rows in pages from the prefix cache, which it may run again but never writes
        self.pages_published = 0
        self.pages_awaited = 0  # while it waits: how many of its pages have turned up in the prefix cache
        self.prefix_hit: int | None = None  # the tokens that it was spared when it first started
        self.overtaken = 0
        self.steps_sat_out = 0  # since it last ran, for its grammar's cost
        self.prompt_scores: list[Token] = []  # entry i is that of prompt token i + 1
        self._page_keys: list[bytes] = []
        self._next_position = 0 if request.positions is None else int(request.positions.max()) + 1

    @property
    def owed(self) -> int:
        return len(self.token_ids) - self.rows_cached

    @property
    def generated(self) -> int:
        return len(self.token_ids) - len(self.request.prompt)

    @property
    def scoring(self) -> bool:
        """Whether some prompt tokens are still to be scored."""
        return self.request.prompt_logprobs is not None and len(self.prompt_scores) < len(self.request.prompt) - 1

    def positions(self, first: int, last: int) -> Ints | None:
        """Those of the tokens from `first` up to `last`, or None if they are simply their places."""
        if (given := self.request.positions) is None:
            return None
        later = np.arange(max(first, len(given)), last) - len(given) + self._next_position
        return np.concatenate([given[first:last], later if given.ndim == 1 else later[:, None].repeat(3, axis=1)])

    def page_key(self, page: int, page_size: int) -> bytes | None:
        """A digest of all that a page's rows depend on: tokens, positions and visibility, up to the next cut.

        None until the page is full.
        """
        if (page + 1) * page_size > len(self.token_ids):
            return None
        mask, keys = self.request.mask, self._page_keys
        while len(keys) <= page:
            first, last = mask.cut_after(len(keys) * page_size), mask.cut_after((len(keys) + 1) * page_size)
            positions = self.positions(first, last)
            digest = hashlib.sha256(keys[-1] if keys else b"")
            for part in (
                array("q", self.token_ids[first:last]).tobytes(),
                b"" if positions is None else positions.tobytes(),
                mask.departures(first, last),
            ):
                digest.update(len(part).to_bytes(8) + part)
            keys.append(digest.digest())
        return keys[page]
