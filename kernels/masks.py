"""Attention masks over one sequence: building them, checking them, and converting them to the 2-vec form.

The 2-vec form is FlashMask's: token `i` sees token `j` when `start[j] <= i < end[j]`. A mask is given for a prompt, and
extends to generated tokens by itself. Each sees what the prompt's last token sees and the tokens since, except that a
window keeps sliding.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

FOREVER = 2**30  # a row past any context
ADDITIVE_HIDDEN = -1e4  # the mildest value that libraries add to hide a key

Ints = NDArray[np.int64]


class MaskError(ValueError):
    """A mask of the wrong shape or range. `entry` names the part at fault, such as `spans[2]`."""

    def __init__(self, entry: str, problem: str) -> None:
        super().__init__(f"{entry} {problem}")
        self.entry = entry


@dataclass(frozen=True, eq=False)
class Mask:
    """One sequence's mask. The default is causal, and the functions of this module build the others."""

    start: Ints = field(default_factory=lambda: np.arange(0))  # [n] for the first n keys; later keys are causal
    end: Ints = field(default_factory=lambda: np.arange(0))  # [n]
    window: int | None = None
    sinks: int = 0  # under a window, the first tokens that stay visible (attention sinks)
    dense: NDArray[np.bool_] | None = None  # [H or 1, n, n], only if the 2-vec form cannot express it

    def rows(self, num_keys: int) -> tuple[Ints, Ints]:
        """Return `start` and `end` for `num_keys` keys. Under a dense mask they enclose the rows that see a key."""
        start = np.arange(num_keys)
        end = np.full(num_keys, FOREVER)
        if self.window is not None:
            end[self.sinks :] = start[self.sinks :] + self.window
        given = min(len(self.start), num_keys)
        start[:given] = self.start[:given]
        end[:given] = self.end[:given]
        return start, end

    def visible(self, first_row: int, num_keys: int) -> NDArray[np.bool_]:
        """Write out what the tokens from `first_row` up to `num_keys` see, as booleans [H or 1, rows, num_keys]."""
        start, end = self.rows(num_keys)
        tokens = np.arange(first_row, num_keys)
        seen = ((start <= tokens[:, None]) & (tokens[:, None] < end))[None]
        if self.dense is not None:
            heads, length, _ = self.dense.shape
            seen = seen.repeat(heads, axis=0)
            seen[:, :, :length] &= self.dense[:, np.minimum(tokens, length - 1), :num_keys]
        return seen

    @cached_property
    def cuts(self) -> Ints:
        """Where chunked prefill may cut the prompt: the points, both ends included, that no earlier token sees past."""
        earliest = np.minimum.accumulate(np.append(self.start, len(self.start))[::-1])[::-1]
        return np.flatnonzero(earliest >= np.arange(len(earliest)))

    @cached_property
    def document_starts(self) -> frozenset[int] | None:
        """The tokens at which a recurrent state restarts, or None if the mask is neither causal nor of documents."""
        if self.window is not None or self.dense is not None:
            return None
        ends = np.unique(self.end)
        tokens = np.arange(len(self.start))
        next_end = np.append(ends, FOREVER)[np.searchsorted(ends, tokens, "right")]
        is_packed = (self.start == tokens).all() and (self.end == next_end).all()
        return frozenset([0, *ends.tolist()]) if is_packed else None

    def cut_before(self, point: int) -> int:
        """Return the last cut at or before `point`."""
        return point if point >= len(self.start) else int(self.cuts[np.searchsorted(self.cuts, point, "right") - 1])

    def cut_after(self, point: int) -> int:
        """Return the first cut at or after `point`."""
        return point if point >= len(self.start) else int(self.cuts[np.searchsorted(self.cuts, point)])

    def cache_key(self, first_row: int, last_row: int) -> bytes:
        """Return the mask's part of a prefix caching key: how the rows between two `cuts` differ from causal ones.

        Earlier rows are left out, as the hash already covers them. The result is empty if there is no difference.
        """
        if self.dense is not None:
            return self._dense_digest
        if self.window is None and not len(self.start):
            return b""
        start, end = self.rows(last_row)
        keys = np.arange(last_row)
        opens = (start != keys) & ((keys >= first_row) | ((first_row <= start) & (start < last_row)))
        closes = (first_row <= end) & (end < last_row)
        changes = np.stack([keys, np.minimum(start, last_row), np.minimum(end, last_row)], axis=1)
        return changes[opens | closes].tobytes()

    @cached_property
    def _dense_digest(self) -> bytes:
        assert self.dense is not None
        return hashlib.sha256(repr(self.dense.shape).encode() + np.packbits(self.dense).tobytes()).digest()


def causal() -> Mask:
    """Each token sees itself and the tokens before it."""
    return Mask()


def window(size: int, sinks: int = 0) -> Mask:
    """Each token sees the last `size` tokens, itself included, and the first `sinks`."""
    if size < 1:
        raise MaskError("size", f"is {size}, but a window holds at least the token itself.")
    if sinks < 0:
        raise MaskError("sinks", f"is {sinks}, but it cannot be negative.")
    return Mask(window=min(size, FOREVER), sinks=min(sinks, FOREVER))


def bidirectional(length: int, spans: Sequence[Sequence[int]]) -> Mask:
    """The mask is causal, except that the tokens within each `[begin, end)` all see each other."""
    max_spans = max(length, 64)
    if len(spans) > max_spans:
        raise MaskError("spans", f"has {len(spans)} entries. The limit for {length} tokens is {max_spans}.")
    start = np.full(length, FOREVER)
    for index, span in enumerate(spans):
        if len(span) != 2 or not 0 <= span[0] < span[1] <= length:
            raise MaskError(f"spans[{index}]", f"is {list(span)}, but needs 0 <= begin < end <= {length} tokens.")
        start[span[1] - 1] = min(start[span[1] - 1], span[0])
    earliest_begin = np.minimum.accumulate(start[::-1])[::-1]
    return rows(np.minimum(earliest_begin, np.arange(length)), np.full(length, length))


def documents(length: int, starts: Sequence[int]) -> Mask:
    """Each token sees causally within its own document. The first document starts at 0, listed or not."""
    for index, (previous, begin) in enumerate(pairwise([-1, *starts])):
        if not previous < begin < length:
            raise MaskError(f"starts[{index}]", f"is {begin}, but starts must rise, from 0 to at most {length - 1}.")
    tokens = np.arange(length)
    ends = np.array([*starts, length])
    return rows(tokens, ends[np.searchsorted(ends, tokens, "right")])


def rows(start: Sequence[int] | Ints, end: Sequence[int] | Ints) -> Mask:
    """Build a mask from the 2-vec form itself, over as many tokens as there are entries."""
    length = len(start)
    if len(end) != length:
        raise MaskError("end", f"has {len(end)} entries and start has {length}.")
    first = np.asarray(start)
    last = np.asarray(end)
    for name, values in (("start", first), ("end", last)):
        if length and values.dtype.kind not in "iu":
            raise MaskError(name, f"holds values of type {values.dtype}, and needs integers.")
        for key in np.flatnonzero((values < 0) | (values > length)):
            raise MaskError(f"{name}[{key}]", f"is {values[key]}, outside 0 to {length}.")
    for key in np.flatnonzero(last < first):
        raise MaskError(f"end[{key}]", f"is {last[key]}, before start[{key}], which is {first[key]}.")
    unseen = first == last
    return Mask(np.where(unseen, FOREVER, first), np.where(unseen | (last == length), FOREVER, last))


def dense(visible: ArrayLike) -> Mask:
    """Build a mask from any `[query, key]` or `[head, query, key]` array. It takes the 2-vec form if it can.

    It holds true and false, or 1 and 0, or is additive: 0 where a key is visible, and minus infinity where not.
    """
    seen = _as_booleans(np.asarray(visible))
    if seen.ndim not in (2, 3) or seen.shape[-1] != seen.shape[-2] or not seen.size:
        raise MaskError("visible", f"has shape {list(seen.shape)}, not [tokens, tokens] or [heads, tokens, tokens].")
    length = seen.shape[-1]
    seen = seen.reshape(-1, length, length)
    by_any_head = np.logical_or.reduce(seen)
    start = by_any_head.argmax(axis=0)
    enclosing = rows(start, np.where(by_any_head.any(axis=0), length - by_any_head[::-1].argmax(axis=0), start))
    if (enclosing.visible(0, length) == seen).all():
        return enclosing
    return Mask(enclosing.start, enclosing.end, dense=seen[:1] if (seen == seen[0]).all() else seen)


def _as_booleans(values: NDArray) -> NDArray[np.bool_]:
    if values.dtype == np.bool_:
        return values
    zeros = values == 0
    if values.dtype.kind == "f" and values.size and zeros.all():
        raise MaskError("visible", "holds only 0.0, which could show every key or none. Give true and false.")
    if (zeros | (values == 1)).all():
        return ~zeros
    if values.dtype.kind in "if" and (zeros | (values <= ADDITIVE_HIDDEN)).all():
        return zeros
    raise MaskError("visible", "must hold true and false, or 1 and 0, or 0 and minus infinity. It cannot be a bias.")


def key_limits(length: int, limits: Sequence[int]) -> Mask:
    """The last `len(limits)` of `length` tokens each see the keys below their own limit. Earlier ones are causal."""
    if len(limits) > length:
        raise MaskError("limits", f"has {len(limits)} entries for {length} tokens.")
    for index, limit in enumerate(limits):
        if not 0 <= limit <= length:
            raise MaskError(f"limits[{index}]", f"is {limit}, outside 0 to {length}.")
    keys = np.arange(length)
    every_limit = np.concatenate([keys[: length - len(limits)] + 1, np.asarray(limits, dtype=np.int64)])
    if (np.diff(every_limit) < 0).any():
        return dense(keys < every_limit[:, None])
    return rows(np.searchsorted(every_limit, keys, "right"), np.full(length, length))
