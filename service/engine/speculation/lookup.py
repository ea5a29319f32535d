"""The longest earlier match of a sequence's last tokens, found in time that does not grow with the sequence."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

LENGTHS = (1, 2, 3, 5, 8, 16)  # of the runs of tokens that are indexed
MEASURED = 32  # a match that is found is compared this far back. One that is followed grows without limit.
ENTRIES_EACH = 16  # at least, for each token, so that few runs share one
ONE_BY_ONE = 48  # more new tokens than this are indexed together
MULTIPLIER, WORD = 0x9E3779B97F4A7C15, 2**64 - 1


class Lookup:
    def __init__(self) -> None:
        self.ends = np.zeros(0, np.int32)  # by a run's hash, where it last ended
        self.known = 0  # tokens
        self.source = self.length = 0  # the match ends before `source`

    def continuation(self, tokens: list[int]) -> Iterator[tuple[int, int]]:
        """Each token that followed the match, with the match's length so far. At the sequence's end, it repeats."""
        if self.known < len(tokens):
            self._update(tokens)
        period, step = len(tokens) - self.source, 0
        while self.length:
            yield tokens[self.source + step % period], self.length + step
            step += 1

    def _update(self, tokens: list[int]) -> None:
        end = len(tokens)
        if self.length and tokens[self.known :] == tokens[self.source : self.source + end - self.known]:
            self.source, self.length = self.source + end - self.known, self.length + end - self.known
        else:
            self.length = 0
        if len(self.ends) < ENTRIES_EACH * end:
            self.ends, self.known = np.zeros(1 << (ENTRIES_EACH * end).bit_length(), np.int32), 0
        if end - self.known > ONE_BY_ONE:
            self._index_together(tokens, self.known + 1, end)
        else:
            for place in range(self.known + 1, end):
                self.ends[self._entries_at(tokens, place)] = place
        entries = self._entries_at(tokens, end)
        for source in dict.fromkeys(self.ends[entries].tolist()) if self.length < MEASURED else ():
            if (length := _matching(tokens, source)) > self.length:
                self.source, self.length = source, length
        self.ends[entries], self.known = end, end

    def _entries_at(self, tokens: list[int], end: int) -> list[int]:
        return list(self._entries(lambda back: tokens[end - back] if back <= end else 0))

    def _index_together(self, tokens: list[int], first: int, end: int) -> None:
        before = tokens[max(0, first - LENGTHS[-1]) : end - 1]
        padded = np.array([0] * max(0, LENGTHS[-1] - first) + before, np.uint64)
        for entries in self._entries(lambda back: padded[LENGTHS[-1] - back :][: end - first]):
            np.maximum.at(self.ends, entries, np.arange(first, end, dtype=np.int32))

    def _entries(self, token_back: Callable[[int], Any]) -> Iterator[Any]:
        """For each of `LENGTHS`, the entry of the run that ends at one place, or at each of an array of places."""
        hashed, shift = 0, 65 - len(self.ends).bit_length()
        for back in range(1, LENGTHS[-1] + 1):
            hashed = (hashed + token_back(back) + 1) * MULTIPLIER & WORD
            if back in LENGTHS:
                yield hashed >> shift


def _matching(tokens: list[int], source: int) -> int:
    length, most = 0, min(source, MEASURED)
    while length < most and tokens[source - 1 - length] == tokens[-1 - length]:
        length += 1
    return length
