"""The attention metadata of one packed step: where each sequence's queries, keys and pages are, and its mask."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from latentserve.kernels.masks import Ints, Mask
from latentserve.kernels.state_indices import state_indices

MAX_PROGRAMS = 65_535  # the default cap on the grid of `mask_to_bias`


def filter_value(dtype: torch.dtype) -> float:
    """Return the bias of a hidden key. Half the lowest value stays finite when it is scaled by log2(e) for exp2."""
    return torch.finfo(dtype).min / 2


HIDDEN = filter_value(torch.float16)  # a bias this low or lower hides its key exactly, as the 2-vec mask does


def broadcast_mask(visible: Tensor, shape: tuple[int, int, int, int]) -> Tensor:
    """View a boolean mask as [B, H, Tq, Tk], aligned on the right: so rank 3 is [H, Tq, Tk]. Nothing is copied."""
    if visible.dtype != torch.bool:
        raise ValueError(f"The mask must be boolean, not {visible.dtype}.")
    sizes = zip(reversed(visible.shape), reversed(shape), strict=False)
    if not 2 <= visible.ndim <= 4 or any(size not in (1, whole) for size, whole in sizes):
        raise ValueError(
            f"A mask of shape {list(visible.shape)} does not broadcast to [B, H, Tq, Tk] = {list(shape)}. "
            "Give [Tq, Tk], [H, Tq, Tk] or all four axes; any of them may be 1."
        )
    return visible.expand(shape)


@dataclass(frozen=True)
class Bias:
    """A batch's additive attention biases, for the masks that the 2-vec form cannot express. Each has its own size.

    For sequence b, with `offset, head_stride = layout[b]`, the bias of head h, its query i and its key j is
    `values[offset + h * head_stride + i * kv_len + j]`.
    """

    values: Tensor  # [sum of sizes] fp32
    layout: Tensor  # [B, 2] int64; the offset is -1 where a sequence has no bias, the stride 0 where heads share one
    heads: frozenset[int] = frozenset()  # the head counts of the biases that differ by head


class BatchBackend(Protocol):
    """What building a batch needs of a backend."""

    device: torch.device

    def mask_to_bias(self, visible: Tensor, shape: tuple[int, int, int, int]) -> Tensor: ...


@dataclass(frozen=True)
class Chunk:
    """One sequence's part in a step: the last `q_len` of its `kv_len` tokens so far."""

    q_len: int
    kv_len: int
    pages: Sequence[int]
    mask: Mask = field(default_factory=Mask)
    positions: Ints | None = None  # [q_len] or [q_len, 3]; by default, the tokens' indices in the sequence
    read_only: int = 0  # the tokens before this index are in shared pages, and are not written again
    window_pages: Sequence[int] | None = None  # set if sliding-window layers have pages of their own

    @property
    def cached(self) -> int:
        """The number of tokens that were computed before this step."""
        return self.kv_len - self.q_len


@dataclass(frozen=True)
class Batch:
    """Sequences packed one after another, with no padding. Their query tokens are the batch's T rows."""

    q_lens: tuple[int, ...]  # on the host, so that no launch waits for the device
    kv_lens: tuple[int, ...]
    page_size: int
    cu_seqlens_q: Tensor  # [B + 1] int32: where each sequence's queries start; ends with T
    cu_seqlens_k: Tensor  # [B + 1] int32: the same for keys; ends with K
    page_table: Tensor  # [B, M] int32: each sequence's pages in order (vLLM's block table)
    slots: Tensor  # [T] int64: the cache row that each token writes, or -1 for none (vLLM's slot mapping)
    positions: Tensor  # [T, 3] int32
    visible_rows: dict[int | None, Tensor]  # the 2-vec mask by layer window, [K, 2] int32: each key's (end, start)
    bias: Bias | None
    bucketed: bool = False  # whether later batches of its shape have the same addresses, as a CUDA graph needs
    window_table: Tensor | None = None  # `page_table` and `slots` for sliding-window layers, if they have their own
    window_slots: Tensor | None = None
    moves: Tensor | None = None  # [T, 3] int32 state indices (`state_indices.py`), if a recurrence can honour the masks
    states: int = 0  # how many recurrent states those indices need
    adapters: Tensor | None = None  # [T] int32: each token's index in the LoRA banks, if any token has an adapter

    @classmethod
    def build(
        cls, backend: BatchBackend, chunks: Sequence[Chunk], page_size: int, windows: Sequence[int | None] = (None,)
    ) -> "Batch":
        """Pack `chunks` on the backend's device, with one mask for each of the layers' `windows`.

        In recurrent layers, chunk i reads and writes state i.
        """
        for chunk in chunks:
            _check_chunk(chunk, page_size)
        on_gpu = backend.device.type != "cpu"

        def on_device(values: ArrayLike, dtype: type = np.int32) -> Tensor:
            tensor = torch.from_numpy(np.asarray(values, dtype))
            return tensor.to(backend.device, non_blocking=True) if on_gpu else tensor

        q_lens = tuple(chunk.q_len for chunk in chunks)
        kv_lens = tuple(chunk.kv_len for chunk in chunks)
        windowed = [replace(chunk, pages=chunk.window_pages) for chunk in chunks if chunk.window_pages is not None]
        suits_recurrence = all(chunk.mask.document_starts for chunk in chunks)
        return cls(
            q_lens=q_lens,
            kv_lens=kv_lens,
            page_size=page_size,
            cu_seqlens_q=on_device([0, *accumulate(q_lens)]),
            cu_seqlens_k=on_device([0, *accumulate(kv_lens)]),
            page_table=on_device(_page_table(chunks)),
            slots=on_device(_slots(chunks, page_size), np.int64),
            positions=on_device(_positions(chunks)),
            visible_rows={window: on_device(pack_visible_rows(chunks, window)) for window in windows},
            bias=build_bias(backend, chunks),
            window_table=on_device(_page_table(windowed)) if windowed else None,
            window_slots=on_device(_slots(windowed, page_size), np.int64) if windowed else None,
            moves=on_device(_state_indices(chunks)) if suits_recurrence else None,
            states=len(chunks),
        )

    @classmethod
    def unpaged(cls, size: int, q_len: int, kv_len: int, visible_rows: Tensor, bias: Bias | None) -> "Batch":
        """Describe `size` equally long sequences whose keys are not in a cache, as `attend_expanded` takes them."""
        sequences = torch.arange(size + 1, dtype=torch.int32, device=visible_rows.device)
        return cls(
            q_lens=(q_len,) * size,
            kv_lens=(kv_len,) * size,
            page_size=kv_len,
            cu_seqlens_q=sequences * q_len,
            cu_seqlens_k=sequences * kv_len,
            page_table=sequences[:size, None],
            slots=sequences.new_full((), -1, dtype=torch.int64).expand(size * q_len),
            positions=sequences.new_zeros(()).expand(size * q_len, 3),
            visible_rows={None: visible_rows},
            bias=bias,
        )

    def for_window(self, window: int | None) -> "Batch":
        """Return the batch with the page table and slots of a layer that has this sliding window."""
        if window is None or self.window_table is None or self.window_slots is None:
            return self
        return replace(
            self, page_table=self.window_table, slots=self.window_slots, window_table=None, window_slots=None
        )

    # These three bounds also hold for every later batch that replays this one's recorded step.

    @property
    def key_capacity(self) -> int:
        """An upper bound on any sequence's keys."""
        return self.page_table.shape[1] * self.page_size

    @property
    def query_capacity(self) -> int:
        """An upper bound on any sequence's queries: the next power of two."""
        return 1 << (max(1, *self.q_lens) - 1).bit_length()

    def query_tile_capacity(self, q_tile: int) -> int:
        """Return an upper bound on the number of query tiles, which never cross sequences."""
        tokens = len(self.slots)
        return min(tokens, (tokens + len(self.q_lens) * (q_tile - 1)) // q_tile)

    def tensors(self) -> list[Tensor]:
        """List all its tensors, in an order that is the same for every batch of its shape."""
        required = [self.cu_seqlens_q, self.cu_seqlens_k, self.page_table, self.slots, self.positions]
        biases = [self.bias.values, self.bias.layout] if self.bias else []
        optional = self.window_table, self.window_slots, self.moves, self.adapters
        present = [tensor for tensor in optional if tensor is not None]
        return [*required, *self.visible_rows.values(), *biases, *present]

    def copied(self) -> "Batch":
        """Return a copy that stays as it is when the engine reuses this batch's buffers."""
        copies: dict[str, Any] = {name: item.clone() for name, item in vars(self).items() if isinstance(item, Tensor)}
        visible_rows = {window: rows.clone() for window, rows in self.visible_rows.items()}
        return replace(self, **copies, visible_rows=visible_rows)

    def spans(self) -> Iterator[tuple[slice, slice]]:
        """Yield each sequence's query rows and keys."""
        row = 0
        key = 0
        for q_len, kv_len in zip(self.q_lens, self.kv_lens, strict=True):
            yield slice(row, row + q_len), slice(key, key + kv_len)
            row += q_len
            key += kv_len

    def key_slots(self) -> Tensor:
        """Return the cache row of every key, [K] int64."""
        within_page = torch.arange(self.page_size, device=self.page_table.device)
        slots = (self.page_table.long()[:, :, None] * self.page_size + within_page).flatten(1)
        return torch.cat([slots[index, :length] for index, length in enumerate(self.kv_lens)])

    def part(self, first: int, last: int) -> "Batch":
        """Return the batch of the sequences `first:last`, without its state indices and LoRA adapters."""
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
            bias=self.bias and replace(self.bias, layout=self.bias.layout[first:last]),
            window_table=None if self.window_table is None else self.window_table[first:last],
            window_slots=None if self.window_slots is None else self.window_slots[rows],
        )

    def rows(self, rows: slice) -> "Batch":
        """Narrow a batch of one sequence to these queries, which still attend over all its keys."""
        q_len = rows.stop - rows.start
        return replace(
            self,
            q_lens=(q_len,),
            cu_seqlens_q=self.cu_seqlens_q.clamp(max=q_len),
            slots=self.slots[rows],
            positions=self.positions[rows],
            visible_rows={window: (mask - rows.start).clamp(0, q_len) for window, mask in self.visible_rows.items()},
            bias=self.bias and replace(self.bias, values=self.bias.values[rows.start * self.kv_lens[0] :]),
            window_slots=None if self.window_slots is None else self.window_slots[rows],
            moves=None,
            adapters=None if self.adapters is None else self.adapters[rows],
        )


def table_width(pages: int) -> int:
    """Round a page table's width up to a power of two, so that one recorded step serves many steps."""
    return max(16, 1 << (pages - 1).bit_length())


def build_bias(backend: BatchBackend, chunks: Sequence[Chunk]) -> Bias | None:
    """Build the biases of the chunks that have a dense mask. Returns None if none has."""
    layout = [(-1, 0)] * len(chunks)
    biases = []
    offset = 0
    for index, chunk in enumerate(chunks):
        if chunk.mask.dense is not None and chunk.q_len:
            visible = torch.from_numpy(chunk.mask.visible(chunk.cached, chunk.kv_len)).to(backend.device)
            biases.append(backend.mask_to_bias(visible, (1, len(visible), chunk.q_len, chunk.kv_len)).flatten())
            head_stride = chunk.q_len * chunk.kv_len if len(visible) > 1 else 0
            layout[index] = offset, head_stride
            offset += visible.numel()
    if not biases:
        return None
    heads = frozenset(len(chunk.mask.dense) for chunk in chunks if chunk.mask.dense is not None) - {1}
    return Bias(torch.cat(biases), torch.tensor(layout, device=backend.device), heads)


def _check_chunk(chunk: Chunk, page_size: int) -> None:
    if not 0 <= chunk.q_len <= chunk.kv_len <= len(chunk.pages) * page_size:
        raise ValueError(
            f"A chunk needs q_len <= kv_len <= the slots in its pages, "
            f"but has {chunk.q_len}, {chunk.kv_len} and {len(chunk.pages) * page_size}."
        )
    if chunk.positions is not None and chunk.positions.shape not in ((chunk.q_len,), (chunk.q_len, 3)):
        raise ValueError(f"A chunk of {chunk.q_len} tokens has positions of shape {chunk.positions.shape}.")


def _page_table(chunks: Sequence[Chunk]) -> list[list[int]]:
    width = table_width(max(len(chunk.pages) for chunk in chunks))
    return [[*chunk.pages, *[0] * (width - len(chunk.pages))] for chunk in chunks]


def _slots(chunks: Sequence[Chunk], page_size: int) -> list[int]:
    return [
        chunk.pages[token // page_size] * page_size + token % page_size if token >= chunk.read_only else -1
        for chunk in chunks
        for token in range(chunk.cached, chunk.kv_len)
    ]


def _positions(chunks: Sequence[Chunk]) -> Ints:
    parts = []
    for chunk in chunks:
        positions = np.arange(chunk.cached, chunk.kv_len) if chunk.positions is None else np.asarray(chunk.positions)
        parts.append(positions if positions.ndim == 2 else positions[:, None].repeat(3, axis=1))
    return np.concatenate(parts)


def _state_indices(chunks: Sequence[Chunk]) -> Ints:
    indices = []
    for state, chunk in enumerate(chunks):
        indices += state_indices(range(chunk.cached, chunk.kv_len), chunk.mask, state, state, {})
    return np.array(indices, np.int64).reshape(-1, 3)


def pack_visible_rows(chunks: Sequence[Chunk], window: int | None = None) -> Ints:
    """Convert each mask's token indices to rows of the packed batch, which also keeps the sequences apart."""
    parts = []
    first_row = 0
    for chunk in chunks:
        start, end = chunk.mask.rows(chunk.kv_len)
        if window is not None:
            end = np.minimum(end, np.arange(chunk.kv_len) + window)
        # The bounds come from an array, because `torch.compile` specialises on an integer that is given to `clip`.
        bounds = np.arange(2) * chunk.q_len + chunk.cached
        tokens = np.stack([end, start], axis=1).clip(bounds[0], bounds[1])
        parts.append(tokens + (first_row - chunk.cached))
        first_row += chunk.q_len
    return np.concatenate(parts)
