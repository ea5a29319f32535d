"""Attention masks over one sequence: building, checking and composing them, and converting them to the 2-vec form.

The 2-vec form is FlashMask's: token `i` sees token `j` when `start[j] <= i < end[j]`. A mask is given for a prompt, and
extends to generated tokens by itself. Each sees what the prompt's last token sees and the tokens since, except that a
window keeps sliding. `&` and `|` hold for those tokens too.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from numbers import Integral
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:  # the scheduler uses masks, and imports no torch
    from torch import Tensor, device

FOREVER = 2**30  # a row past any context
ADDITIVE_HIDDEN = -1e4  # the mildest value that libraries add to hide a key
MAX_WRITTEN_SINKS = 2**16  # how many sinks `&` may write out, key by key, past the masks' length

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
MaskMod = Callable[["Tensor", "Tensor", "Tensor", "Tensor"], "Tensor"]  # FlexAttention's: (b, h, q_idx, kv_idx)


class MaskError(ValueError):
    """A mask of the wrong shape or range. `entry` names the part at fault, such as `spans[2]`."""

    def __init__(self, entry: str, problem: str) -> None:
        super().__init__(f"{entry} {problem}")
        self.entry = entry


@dataclass(frozen=True, eq=False, repr=False)
class Mask:
    """One sequence's mask. The default is causal, and the functions of this module build the others."""

    start: Ints = field(default_factory=lambda: np.arange(0))  # [n] for the first n keys; later keys are causal
    end: Ints = field(default_factory=lambda: np.arange(0))  # [n]
    window: int | None = None
    sinks: int = 0  # under a window, the first tokens that stay visible (attention sinks)
    dense: Bools | None = None  # [H or 1, n, n], only if the 2-vec form cannot express it
    end_by_head: Ints | None = None  # [H, n], only if a dense mask's heads lose a key at different generated tokens
    extra_keys: int = 0  # how many entries of `start` and `end` lie past `length`, as two windows' sinks may

    @property
    def length(self) -> int:
        """The number of tokens that the mask was built for, or 0 if it suits any number, as a window does."""
        return len(self.start) - self.extra_keys

    @property
    def form(self) -> Literal["2-vec", "dense"]:
        """How the kernels take the mask. A dense one costs a bias for each query and key."""
        return "2-vec" if self.dense is None else "dense"

    def __and__(self, other: "Mask") -> "Mask":
        """A token sees what both masks show it."""
        return _intersection(self, other) if isinstance(other, Mask) else NotImplemented

    def __or__(self, other: "Mask") -> "Mask":
        """A token sees what either mask shows it."""
        return _union(self, other) if isinstance(other, Mask) else NotImplemented

    def __repr__(self) -> str:
        parts = [self.form, f"{self.length} tokens" if self.length else "any length"]
        if self.dense is not None and len(self.dense) > 1:
            parts.append(f"{len(self.dense)} heads")
        if self.window is not None:
            parts.append(f"window={self.window}")
        if self.sinks:
            parts.append(f"sinks={self.sinks}")
        if self.window is None and not self.length:
            parts.append("causal")
        return f"<Mask: {', '.join(parts)}>"

    def to_svg(self, tokens: int | None = None) -> str:
        """Draw the mask over `tokens` tokens, by default its own, with queries down and keys across."""
        from latentserve.kernels.mask_picture import draw

        return draw(self, tokens)

    def _repr_svg_(self) -> str:
        """Jupyter shows this in place of the `repr`."""
        return self.to_svg()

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

    def visible(self, first_row: int, num_keys: int) -> Bools:
        """Write out what the tokens from `first_row` up to `num_keys` see, as booleans [H or 1, rows, num_keys]."""
        start, end = self.rows(num_keys)
        tokens = np.arange(first_row, num_keys)
        seen = ((start <= tokens[:, None]) & (tokens[:, None] < end))[None]
        if self.dense is not None:
            heads, length, _ = self.dense.shape
            dense_rows = np.minimum(tokens - length, -1)  # from the end. A generated token takes the last row.
            seen = seen.repeat(heads, axis=0)
            seen[:, :, :length] &= self.dense[:, dense_rows, :num_keys]
            if self.end_by_head is not None:
                seen[:, :, :length] &= tokens[:, None] < self.end_by_head[:, None, :num_keys]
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
        slides = ((len(tokens) < ends) & (ends < FOREVER)).any()
        return frozenset([0, *ends.tolist()]) if is_packed and not slides else None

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
        digest = hashlib.sha256(repr((self.dense.shape, self.window, self.sinks, self.extra_keys)).encode())
        for part in (np.packbits(self.dense), self.end, self.end_by_head):
            if part is not None:
                digest.update(part.tobytes())
        return digest.digest()


def causal() -> Mask:
    """Each token sees itself and the tokens before it."""
    return Mask()


def window(size: int, sinks: int = 0) -> Mask:
    """Each token sees the last `size` tokens, itself included, and the first `sinks`."""
    _check_count("size", size, least=1)
    _check_count("sinks", sinks, least=0)
    return Mask(window=min(size, FOREVER), sinks=min(sinks, FOREVER))


def bidirectional(length: int, spans: Sequence[Sequence[int]]) -> Mask:
    """The mask is causal, except that the tokens within each `[begin, end)` all see each other."""
    _check_count("length", length, least=0)
    max_spans = max(length, 64)
    if len(spans) > max_spans:
        raise MaskError("spans", f"has {len(spans)} entries. The limit for {length} tokens is {max_spans}.")
    for index, span in enumerate(spans):
        if len(span) != 2 or not 0 <= span[0] < span[1] <= length:
            raise MaskError(f"spans[{index}]", f"is {list(span)}, but needs 0 <= begin < end <= {length} tokens.")
    begins, ends = _as_integers("spans", np.asarray(spans).ravel()).reshape(-1, 2).T
    start = np.full(length, FOREVER)
    np.minimum.at(start, ends - 1, begins)
    earliest_begin = np.minimum.accumulate(start[::-1])[::-1]
    return rows(np.minimum(earliest_begin, np.arange(length)), np.full(length, length))


def documents(length: int, starts: Sequence[int]) -> Mask:
    """Each token sees causally within its own document. The first document starts at 0, listed or not."""
    _check_count("length", length, least=0)
    for index, (previous, begin) in enumerate(pairwise([-1, *starts])):
        if not previous < begin < length:
            raise MaskError(f"starts[{index}]", f"is {begin}, but starts must rise, from 0 to at most {length - 1}.")
    tokens = np.arange(length)
    ends = np.append(_as_integers("starts", starts), length)
    return rows(tokens, ends[np.searchsorted(ends, tokens, "right")])


def rows(start: Sequence[int] | Ints, end: Sequence[int] | Ints) -> Mask:
    """Build a mask from the 2-vec form itself, over as many tokens as there are entries."""
    length = len(start)
    if len(end) != length:
        raise MaskError("end", f"has {len(end)} entries and start has {length}.")
    first = _as_integers("start", start)
    last = _as_integers("end", end)
    for name, values in (("start", first), ("end", last)):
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
    return _from_visible(seen.reshape(-1, length, length), np.array(FOREVER), causal())


def from_function(
    mask_mod: MaskMod, length: int, *, heads: int | None = None, batch: int = 0, device: "device | str" = "cpu"
) -> Mask:
    """Build a mask from FlexAttention's `mask_mod(b, h, q_idx, kv_idx)`. It takes the 2-vec form if it can.

    A function that reads `h` needs `heads`. `batch` is its `b`, and `device` is where the tensors that it captures are.
    """
    from latentserve.kernels.mask_mod import MaskFunction

    _check_count("length", length, least=1)
    _check_count("batch", batch, least=0)
    if heads is not None:
        _check_count("heads", heads, least=1)
    function = MaskFunction(mask_mod, length, batch, device)
    if not function.reads_head():
        heads = 1
    elif heads is None:
        raise MaskError("heads", "is needed, because the mask_mod reads its head.")
    runs = function.find_runs(heads)
    return dense(function.write_out(heads)) if runs is None else rows(*runs)


def _as_integers(entry: str, values: ArrayLike) -> Ints:
    """Return a vector of integers as int64, because `FOREVER` would wrap round in a narrow type."""
    array = np.asarray(values)
    if array.ndim != 1:
        raise MaskError(entry, f"has shape {list(array.shape)}, and needs one axis.")
    if array.size and array.dtype.kind not in "iu":
        raise MaskError(entry, f"holds values of type {array.dtype}, and needs integers.")
    return array.astype(np.int64, copy=False)


def _as_booleans(values: NDArray) -> Bools:
    """Return a new array, so that the caller may change its own."""
    if values.dtype == np.bool_:
        return values.copy()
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
    _check_count("length", length, least=0)
    if len(limits) > length:
        raise MaskError("limits", f"has {len(limits)} entries for {length} tokens.")
    for index, limit in enumerate(limits):
        if not 0 <= limit <= length:
            raise MaskError(f"limits[{index}]", f"is {limit}, outside 0 to {length}.")
    keys = np.arange(length)
    every_limit = np.concatenate([keys[: length - len(limits)] + 1, _as_integers("limits", limits)])
    if (np.diff(every_limit) < 0).any():
        return dense(keys < every_limit[:, None])
    return rows(np.searchsorted(every_limit, keys, "right"), np.full(length, length))


def _check_count(entry: str, value: int, least: int) -> None:
    if not isinstance(value, Integral) or value < least:
        raise MaskError(entry, f"is {value!r}, and needs an integer of at least {least}.")


def enclosing_runs(seen: Bools) -> tuple[Ints, Ints, bool]:
    """Find the rows that enclose those which see each key, and whether every head sees the key from all of them.

    seen [H, rows, keys] gives `start` and `end`, [keys] each. Both are 0 for a key that no row sees.
    """
    heads, num_rows, _ = seen.shape
    by_any_head = np.logical_or.reduce(seen) if heads > 1 else seen[0]
    start = by_any_head.argmax(axis=0)
    end = np.where(by_any_head.any(axis=0), num_rows - by_any_head[::-1].argmax(axis=0), 0)
    return start, end, bool(np.count_nonzero(seen) == heads * (end - start).sum())


def _from_visible(seen: Bools, last_ends: Ints, later: Mask) -> Mask:
    """Build the mask whose prompt is `seen` [H, n, n], in the 2-vec form if it can be.

    A key that the last token sees stays visible up to its row in `last_ends` [H or 1, n]. Keys past n follow `later`.
    """
    length = seen.shape[-1]
    start, end, is_exact = enclosing_runs(seen)
    head_ends = np.where(seen[:, -1], last_ends, end)
    end = head_ends.max(axis=0)
    heads_differ = bool((seen[:, -1] & (head_ends != end)).any())
    later_start, later_end = later.rows(max(length, len(later.start)))
    start = np.append(start, later_start[length:])
    end = np.append(end, later_end[length:])
    enclosing = _from_vectors(start, end, length, later.window, later.sinks)
    if heads_differ:
        return replace(enclosing, dense=seen, end_by_head=head_ends)
    if is_exact:
        return enclosing
    return replace(enclosing, dense=seen[:1] if (seen == seen[0]).all() else seen)


def _from_vectors(start: Ints, end: Ints, length: int, window: int | None, sinks: int) -> Mask:
    """Build a mask from vectors whose runs may be empty, or go on past the prompt."""
    unseen = start >= end
    start = np.where(unseen, FOREVER, start)
    end = np.where(unseen, FOREVER, np.minimum(end, FOREVER))
    return Mask(start, end, window, sinks, extra_keys=len(start) - length)


def _intersection(first: Mask, second: Mask) -> Mask:
    length = _common_length(first, second)
    num_keys = max(len(first.start), len(second.start))
    narrow, wide = sorted((first, second), key=lambda mask: (mask.window or math.inf, mask.sinks))
    if wide.window is not None and wide.sinks < narrow.sinks:
        # Some of the narrow window's sinks slide out of the wide one, which only the vectors can say.
        if narrow.sinks > max(num_keys, MAX_WRITTEN_SINKS):
            problem = f"is {narrow.sinks}. Beside a wider window with fewer sinks, the limit is {MAX_WRITTEN_SINKS}."
            raise MaskError("sinks", problem)
        num_keys = max(num_keys, narrow.sinks)
    first_start, first_end = first.rows(num_keys)
    second_start, second_end = second.rows(num_keys)
    start = np.maximum(first_start, second_start)
    end = np.minimum(first_end, second_end)
    enclosing = _from_vectors(start, end, length, narrow.window, narrow.sinks)
    if first.dense is None and second.dense is None:
        return enclosing
    return _compose_written_out(first, second, np.minimum, enclosing)


def _union(first: Mask, second: Mask) -> Mask:
    length = _common_length(first, second)
    num_keys = max(len(first.start), len(second.start))
    size = None
    sinks = 0
    if first.window is not None and second.window is not None:
        size = max(first.window, second.window)
        sinks = max(first.sinks, second.sinks)
    first_start, first_end = first.rows(num_keys)
    second_start, second_end = second.rows(num_keys)
    first_sees = first_start < first_end
    second_sees = second_start < second_end
    start = np.minimum(np.where(first_sees, first_start, FOREVER), np.where(second_sees, second_start, FOREVER))
    end = np.maximum(np.where(first_sees, first_end, 0), np.where(second_sees, second_end, 0))
    enclosing = _from_vectors(start, end, length, size, sinks)
    has_gap = first_sees & second_sees & ((first_end < second_start) | (second_end < first_start))
    if first.dense is None and second.dense is None and not has_gap.any():
        return enclosing
    return _compose_written_out(first, second, np.maximum, enclosing)


def _common_length(first: Mask, second: Mask) -> int:
    if first.length and second.length and first.length != second.length:
        raise MaskError("length", f"is {first.length} in one mask and {second.length} in the other.")
    return first.length or second.length


def _compose_written_out(first: Mask, second: Mask, operation: np.ufunc, enclosing: Mask) -> Mask:
    """Compose two masks as arrays. `operation` is the minimum for `&` and the maximum for `|`."""
    length = enclosing.length
    first_seen, first_ends = _write_out(first, length)
    second_seen, second_ends = _write_out(second, length)
    if len({len(first_seen), len(second_seen)} - {1}) > 1:
        raise MaskError("visible", f"has {len(first_seen)} heads in one mask and {len(second_seen)} in the other.")
    return _from_visible(operation(first_seen, second_seen), operation(first_ends, second_ends), enclosing)


def _write_out(mask: Mask, length: int) -> tuple[Bools, Ints]:
    """Return what `length` tokens see, and up to which row each head goes on seeing the last token's keys."""
    seen = mask.visible(0, length)
    _, end = mask.rows(length)
    ends = end if mask.end_by_head is None else mask.end_by_head
    return seen, np.where(seen[:, -1], np.minimum(ends, FOREVER), 0)
