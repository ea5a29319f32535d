"""One packed step: where each sequence's queries, keys and pages are, and who sees whom."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from latentserve.kernels.bias import Bias
from latentserve.kernels.masks import Ints, Mask

if TYPE_CHECKING:
    from latentserve.kernels.backend import Backend


@dataclass(frozen=True)
class Chunk:
    """A sequence's part in a step: its last `q_len` tokens out of `kv_len` so far."""

    q_len: int
    kv_len: int
    pages: Sequence[int]
    mask: Mask = field(default_factory=Mask)
    positions: Ints | None = None  # [q_len] or [q_len, 3]; by default, the tokens' places in the sequence
    read_only: int = 0  # the tokens before this one are in shared pages, and are not written again

    @property
    def cached(self) -> int:
        return self.kv_len - self.q_len


@dataclass(frozen=True)
class Batch:
    q_lens: tuple[int, ...]  # on the host, so that no launch waits for the device
    kv_lens: tuple[int, ...]
    page_size: int
    cu_seqlens_q: Tensor  # [B + 1] int32: where each sequence's queries start; ends with T
    cu_seqlens_k: Tensor  # [B + 1] int32: the same for keys; ends with K
    page_table: Tensor  # [B, M] int32: each sequence's pages in order
    slots: Tensor  # [T] int64: the cache row that each token writes, or -1 for none
    positions: Tensor  # [T, 3] int32
    visible_rows: dict[int | None, Tensor]  # by a layer's window, [K, 2] int32: the (end, start) of a key's rows
    bias: Bias | None

    @classmethod
    def build(
        cls, backend: "Backend", chunks: Sequence[Chunk], page_size: int, windows: Sequence[int | None] = (None,)
    ) -> "Batch":
        """Pack `chunks` on the backend's device, with one mask for each of the layers' `windows`."""
        for chunk in chunks:
            if not 0 <= chunk.q_len <= chunk.kv_len <= len(chunk.pages) * page_size:
                raise ValueError(
                    f"A chunk needs q_len <= kv_len <= the room in its pages, "
                    f"but has {chunk.q_len}, {chunk.kv_len} and {len(chunk.pages) * page_size}."
                )

        def on_device(values: ArrayLike, dtype: type = np.int32) -> Tensor:
            return torch.from_numpy(np.asarray(values, dtype)).to(backend.device, non_blocking=True)

        q_lens, kv_lens = tuple(chunk.q_len for chunk in chunks), tuple(chunk.kv_len for chunk in chunks)
        page_table = _page_table(chunks)
        return cls(
            q_lens=q_lens,
            kv_lens=kv_lens,
            page_size=page_size,
            cu_seqlens_q=on_device([0, *accumulate(q_lens)]),
            cu_seqlens_k=on_device([0, *accumulate(kv_lens)]),
            page_table=on_device(page_table),
            slots=on_device(_slots(chunks, page_table, page_size), np.int64),
            positions=on_device(_positions(chunks)),
            visible_rows={window: on_device(_visible_rows(chunks, window)) for window in windows},
            bias=_bias(backend, chunks),
        )

    def tensors(self) -> list[Tensor]:
        biases = [self.bias.values, self.bias.layout] if self.bias else []
        places = [self.cu_seqlens_q, self.cu_seqlens_k, self.page_table, self.slots, self.positions]
        return [*places, *self.visible_rows.values(), *biases]

    def spans(self) -> Iterator[tuple[slice, slice]]:
        """Each sequence's query rows and keys."""
        row = key = 0
        for q_len, kv_len in zip(self.q_lens, self.kv_lens, strict=True):
            yield slice(row, row + q_len), slice(key, key + kv_len)
            row, key = row + q_len, key + kv_len

    def key_slots(self) -> Tensor:
        """[K] int64: the cache row of every key."""
        within = torch.arange(self.page_size, device=self.page_table.device)
        slots = (self.page_table.long()[:, :, None] * self.page_size + within).flatten(1)
        return torch.cat([slots[index, :length] for index, length in enumerate(self.kv_lens)])

    def part(self, first: int, last: int) -> "Batch":
        """The batch of the sequences from `first` up to `last`."""
        rows = slice(sum(self.q_lens[:first]), sum(self.q_lens[:last]))
        keys = slice(sum(self.kv_lens[:first]), sum(self.kv_lens[:last]))
        return Batch(
            q_lens=self.q_lens[first:last],
            kv_lens=self.kv_lens[first:last],
            page_size=self.page_size,
            cu_seqlens_q=self.cu_seqlens_q[first : last + 1] - rows.start,
            cu_seqlens_k=self.cu_seqlens_k[first : last + 1] - keys.start,
            page_table=self.page_table[first:last],
            slots=self.slots[rows],
            positions=self.positions[rows],
            visible_rows={window: visible[keys] - rows.start for window, visible in self.visible_rows.items()},
            bias=self.bias and Bias(self.bias.values, self.bias.layout[first:last]),
        )


def _page_table(chunks: Sequence[Chunk]) -> Ints:
    # A power of two keeps the table's shape, and so a recorded step, the same for many steps.
    longest = max(len(chunk.pages) for chunk in chunks)
    table = np.zeros((len(chunks), max(16, 1 << (longest - 1).bit_length())), np.int64)
    for row, chunk in zip(table, chunks, strict=True):
        row[: len(chunk.pages)] = chunk.pages
    return table


def _slots(chunks: Sequence[Chunk], page_table: Ints, page_size: int) -> Ints:
    tokens = np.concatenate([np.arange(chunk.cached, chunk.kv_len) for chunk in chunks])
    owners = np.repeat(np.arange(len(chunks)), [chunk.q_len for chunk in chunks])
    written = tokens >= np.array([chunk.read_only for chunk in chunks])[owners]
    return np.where(written, page_table[owners, tokens // page_size] * page_size + tokens % page_size, -1)


def _positions(chunks: Sequence[Chunk]) -> Ints:
    packed, row = np.empty((sum(chunk.q_len for chunk in chunks), 3), np.int64), 0
    for chunk in chunks:
        given = np.arange(chunk.cached, chunk.kv_len) if chunk.positions is None else chunk.positions
        packed[row : row + chunk.q_len] = given if given.ndim == 2 else given[:, None]
        row += chunk.q_len
    return packed


def _visible_rows(chunks: Sequence[Chunk], window: int | None) -> Ints:
    """Turn each mask's token numbers into rows of the packed batch, which also keeps the sequences apart."""
    parts, row = [], 0
    for chunk in chunks:
        start, end = chunk.mask.rows(chunk.kv_len)
        if window is not None:
            end = np.minimum(end, np.arange(chunk.kv_len) + window)
        bounds = np.empty((chunk.kv_len, 2), np.int64)
        bounds[:, 0], bounds[:, 1] = end, start
        parts.append(np.minimum(np.maximum(bounds, chunk.cached), chunk.kv_len) + (row - chunk.cached))
        row += chunk.q_len
    return np.concatenate(parts)


def _bias(backend: "Backend", chunks: Sequence[Chunk]) -> Bias | None:
    layout, biases, offset = [(-1, 0)] * len(chunks), [], 0
    for index, chunk in enumerate(chunks):
        if chunk.mask.dense is not None and chunk.q_len:
            visible = torch.from_numpy(chunk.mask.visible(chunk.cached, chunk.kv_len)).to(backend.device)
            biases.append(backend.mask_to_bias(visible, (1, len(visible), chunk.q_len, chunk.kv_len)).flatten())
            layout[index] = offset, chunk.q_len * chunk.kv_len if len(visible) > 1 else 0
            offset += visible.numel()
    return Bias(torch.cat(biases), torch.tensor(layout, device=backend.device)) if biases else None
