"""A request while the scheduler has it: its tokens so far, and how many of them are in the cache."""

import hashlib
import secrets
from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from latentserve.kernels.masks import FOREVER, Ints
from latentserve.service.engine.request import Request, Token
from latentserve.service.engine.scheduling.draws import GREEDY_BELOW, hashed_point
from latentserve.service.engine.scheduling.page_pool import KEPT_ALTERNATIVES


class Tuned(NamedTuple):
    """An adapter that the stages hold."""

    number: int
    digest: str
    apart: bool  # it has weights of its own, so its rows can share a step with no others


PLAIN = Tuned(0, "", apart=False)


class Sequence:
    def __init__(self, request: Request, vocab_size: int = FOREVER, adapter: Tuned = PLAIN) -> None:
        sampling = request.sampling
        self.request, self.adapter = request, adapter
        self.group = request if request.group is None else request.group
        self.token_ids = list(request.prompt)
        self.longest = len(request.prompt) + request.max_tokens  # the context may lower it
        self.seat = -1  # while it runs: its row in the device's tables
        self.tenancy = -1  # a number of its own for each time that it takes a seat
        self.away = False  # in a step that later stages are still running
        self.pages: list[int] = []
        self.window_pages: list[int] = []  # if layers with a window have their own. The first `given_back` are blank.
        self.given_back = 0
        self.parting = 0  # how many tokens it shared with a cached text, when it started
        self.resumes: int | None = None  # the slot of the state that its next row follows, if that is not its seat's
        self.marks: set[int] = set()  # after how many of its tokens a snapshot is worth keeping
        self.saving: dict[int, int] = {}  # by such a count, the slots that this step writes
        self.rolling = b""  # the key of its answer's latest snapshot
        self.rows_cached = 0
        self.shared_rows = 0  # rows in pages from the prefix cache, which it may run again but never writes
        self.pages_published = 0
        self.pages_awaited = 0  # while it waits: how many of its pages have turned up in the prefix cache
        self.restoring: Iterator[bool] | None = None  # while it waits: the reading of its pages from the disk
        self.prefix_hit: int | None = None  # the tokens that it was spared when it first started
        self.begun = False  # it, or another of its group, has started
        self.overtaken = 0
        self.steps_sat_out = 0  # since it last ran, for its grammar's cost
        self.prompt_scores: list[Token] = []  # entry i is that of prompt token i + 1
        self.scoring = request.prompt_logprobs is not None and len(request.prompt) > 1  # until all have been scored
        self.alternatives = min(request.top_logprobs, vocab_size)
        self.scored_alternatives = min(max(KEPT_ALTERNATIVES, request.prompt_logprobs or 0), vocab_size)
        self.matcher = request.grammar.matcher() if request.grammar else None
        self.penalised = bool(
            sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        )
        self._seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self._page_keys: list[bytes] = []
        self._next_position = 0 if request.positions is None else int(request.positions.max()) + 1

    @property
    def owed(self) -> int:
        return len(self.token_ids) - self.rows_cached

    @property
    def left(self) -> int:
        """The most tokens that may still be added."""
        return self.longest - len(self.token_ids)

    def advance(self, rows: int, predicted: list[Token]) -> None:
        """Count rows as cached, and take what they predicted: the scores that it lacks, and then any new tokens."""
        self.rows_cached += rows
        if self.scoring:
            lacking = len(self.request.prompt) - 1 - len(self.prompt_scores)
            self.take_scores(predicted[:lacking])
            predicted = predicted[lacking:]
        for token in predicted:
            self.token_ids.append(token.id)

    def take_scores(self, scores: list[Token]) -> None:
        self.prompt_scores += scores
        self.scoring = len(self.prompt_scores) < len(self.request.prompt) - 1

    def point(self, position: int) -> int:
        sampling = self.request.sampling
        return 0 if sampling.temperature < GREEDY_BELOW else hashed_point(self._seed, sampling.choice, position)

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
            digest = hashlib.sha256(keys[-1] if keys else self._first_key())
            for part in (
                array("q", self.token_ids[first:last]).tobytes(),
                b"" if positions is None else positions.tobytes(),
                mask.departures(first, last),
            ):
                digest.update(len(part).to_bytes(8) + part)
            keys.append(digest.digest())
        return keys[page]

    def _first_key(self) -> bytes:
        return hashlib.sha256(
            ascii([self.request.owner, self.request.cache_salt, self.adapter.digest]).encode()
        ).digest()
