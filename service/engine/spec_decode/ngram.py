"""The n-gram proposer (prompt lookup decoding): it proposes what followed an earlier match of the last tokens.

N-grams are found through a hash table, so a search takes no longer as the sequence grows.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

NGRAM_SIZES = (1, 2, 3, 5, 8, 16)
MAX_NGRAM_SIZE = NGRAM_SIZES[-1]
MAX_COMPARED = 32  # how far back a new match is compared. A match that later tokens extend grows without limit.
BUCKETS_PER_TOKEN = 16  # the least size of the hash table, so that few n-grams collide
MAX_INDEXED_SINGLY = 48  # more new tokens than this are indexed with numpy
HASH_MULTIPLIER = 0x9E3779B97F4A7C15
UINT64_MASK = 2**64 - 1


class NgramProposer:
    """Proposes for one sequence, whose tokens only grow. A match is kept until it breaks or a longer is found."""

    def __init__(self) -> None:
        self._table = np.zeros(0, np.int32)  # by an n-gram's hash, where it last ended
        self._num_indexed = 0  # tokens
        self._match_end = 0
        self._match_length = 0

    def propose(self, tokens: list[int]) -> Iterator[tuple[int, int]]:
        """Yield each token that followed the match, with the match's length so far.

        On reaching the sequence's end it cycles through the same tokens, so the caller must stop it.
        """
        if self._num_indexed < len(tokens):
            self._update(tokens)
        period = len(tokens) - self._match_end
        num_proposed = 0
        while self._match_length:
            yield tokens[self._match_end + num_proposed % period], self._match_length + num_proposed
            num_proposed += 1

    def _update(self, tokens: list[int]) -> None:
        """Index the new tokens, and find the best match that ends with the last of them."""
        end = len(tokens)
        self._follow_match(tokens)
        if len(self._table) < BUCKETS_PER_TOKEN * end:
            self._table = np.zeros(1 << (BUCKETS_PER_TOKEN * end).bit_length(), np.int32)
            self._num_indexed = 0
        if end - self._num_indexed > MAX_INDEXED_SINGLY:
            self._index_many(tokens, self._num_indexed + 1, end)
        else:
            for ngram_end in range(self._num_indexed + 1, end):
                self._table[self._buckets_at(tokens, ngram_end)] = ngram_end

        buckets = self._buckets_at(tokens, end)
        if self._match_length < MAX_COMPARED:
            for candidate_end in dict.fromkeys(self._table[buckets].tolist()):
                length = _match_length(tokens, candidate_end)
                if length > self._match_length:
                    self._match_end = candidate_end
                    self._match_length = length
        self._table[buckets] = end
        self._num_indexed = end

    def _follow_match(self, tokens: list[int]) -> None:
        """Lengthen the match if the new tokens go on as it does, and drop it if not."""
        num_new = len(tokens) - self._num_indexed
        if self._match_length and tokens[self._num_indexed :] == tokens[self._match_end : self._match_end + num_new]:
            self._match_end += num_new
            self._match_length += num_new
        else:
            self._match_length = 0

    def _buckets_at(self, tokens: list[int], end: int) -> list[int]:
        return list(self._buckets(lambda back: tokens[end - back] if back <= end else 0))

    def _index_many(self, tokens: list[int], first_end: int, stop: int) -> None:
        """Index the n-grams that end from `first_end` up to `stop`."""
        padding = [0] * max(0, MAX_NGRAM_SIZE - first_end)
        padded = np.array(padding + tokens[max(0, first_end - MAX_NGRAM_SIZE) : stop - 1], np.uint64)
        ends = np.arange(first_end, stop, dtype=np.int32)
        for buckets in self._buckets(lambda back: padded[MAX_NGRAM_SIZE - back :][: len(ends)]):
            np.maximum.at(self._table, buckets, ends)

    def _buckets(self, token_back: Callable[[int], Any]) -> Iterator[Any]:
        """Yield the hash table's index for the n-gram of each size.

        `token_back(n)` returns the token n places before the n-gram's end, or an array of them to hash many at once.
        """
        shift = 65 - len(self._table).bit_length()
        hashed = 0
        for back in range(1, MAX_NGRAM_SIZE + 1):
            hashed = (hashed + token_back(back) + 1) * HASH_MULTIPLIER & UINT64_MASK
            if back in NGRAM_SIZES:
                yield hashed >> shift


def _match_length(tokens: list[int], end: int) -> int:
    """Count the tokens before `end` that equal the sequence's last ones."""
    limit = min(end, MAX_COMPARED)
    length = 0
    while length < limit and tokens[end - 1 - length] == tokens[-1 - length]:
        length += 1
    return length
