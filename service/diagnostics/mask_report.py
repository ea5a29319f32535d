"""The mask report: a mask in its 2-vec form, and the tiles that the attention kernel reports skipping under it."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from latentserve.kernels.backend import Backend
from latentserve.kernels.batch import Batch, Chunk
from latentserve.kernels.cases.case import Lengths
from latentserve.kernels.mask_picture import tile_kinds
from latentserve.kernels.masks import Mask
from latentserve.kernels.operands import FULL, PARTIAL, SKIPPED, TileProbe
from latentserve.service.diagnostics.inventory import device_name

# The tile counts depend on neither of these.
PAGE_SIZE = 16
WIDTH = 16


@dataclass(frozen=True)
class MaskBytes:
    """The memory that the mask takes as two vectors, as four, and as a matrix."""

    two_vec: int
    four_vec: int
    dense: int  # a byte for each query and key of each sequence


@dataclass(frozen=True)
class Tiles:
    skipped: int
    partial: int
    full: int
    map: list[list[int]]  # for each query tile, its sequence's key tiles: 0 skipped, 1 partial, 2 full
    hidden: list[tuple[int, int]]  # the places in the map that the kernel visits, though the bias hides all of them
    partly_hidden: list[tuple[int, int]]  # those that are full by the two vectors, though the bias hides some of them


@dataclass(frozen=True)
class KeyColumns:
    """The keys that query tiles walk over, without the causal clamp and with it."""

    unclamped: int
    clamped: int
    per_query_tile: list[int]


@dataclass(frozen=True)
class MaskReport:
    backend: str
    device: str
    interpreted: bool
    q_tile: int
    kv_tile: int
    start: list[int]
    end: list[int]
    needs_bias: bool  # the 2-vec form allows more than the mask does, so an attention bias hides the rest
    bytes: MaskBytes
    tiles: Tiles
    key_columns: KeyColumns


def report_mask(backend: Backend, lengths: Lengths, masks: Sequence[Mask], q_tile: int, kv_tile: int) -> MaskReport:
    """Describe a batch in which each sequence has its (queries, keys) from `lengths`, and its mask from `masks`."""
    chunks = [
        Chunk(q_len, kv_len, [0] * -(-kv_len // PAGE_SIZE), mask)
        for (q_len, kv_len), mask in zip(lengths, masks, strict=True)
    ]
    batch = Batch.build(backend, chunks, PAGE_SIZE)
    clamped = _probe(backend, batch, q_tile, kv_tile, clamp=True)
    unclamped = _probe(backend, batch, q_tile, kv_tile, clamp=False)
    # The probe's rows are as long as the longest sequence needs. Cut each to its own sequence's key tiles.
    row_lengths = [-(-kv_len // kv_tile) for q_len, kv_len in lengths for _ in range(0, q_len, q_tile)]
    kinds = [row[:length] for row, length in zip(clamped.kinds.tolist(), row_lengths, strict=True)]
    exact_kinds = []  # the kernel classifies a tile by the 2-vec form alone
    if batch.bias is not None:
        for chunk in chunks:
            exact_kinds += tile_kinds(chunk.mask, chunk.cached, chunk.kv_len, q_tile, kv_tile)
    end, start = batch.visible_rows[None].T.tolist()
    return MaskReport(
        backend=backend.name,
        device=device_name(backend),
        interpreted=backend.interpreted,
        q_tile=q_tile,
        kv_tile=kv_tile,
        start=start,
        end=end,
        needs_bias=batch.bias is not None,
        bytes=MaskBytes(8 * len(start), 16 * len(start), sum(queries * keys for queries, keys in lengths)),
        tiles=_count_tiles(kinds, exact_kinds),
        key_columns=KeyColumns(int(unclamped.columns.sum()), int(clamped.columns.sum()), clamped.columns.tolist()),
    )


def _count_tiles(kinds: list[list[int]], exact_kinds: list[list[int]]) -> Tiles:
    """Count the kernel's tiles. `exact_kinds` is empty, unless a bias hides more than the two vectors do."""
    hidden = []
    partly_hidden = []
    for row, exact_row in enumerate(exact_kinds):
        for column, exact in enumerate(exact_row):
            if exact == SKIPPED and kinds[row][column] != SKIPPED:
                hidden.append((row, column))
            elif exact == PARTIAL and kinds[row][column] == FULL:
                partly_hidden.append((row, column))
    counts = Counter(kind for row_kinds in kinds for kind in row_kinds)
    return Tiles(counts[SKIPPED], counts[PARTIAL], counts[FULL], kinds, hidden, partly_hidden)


def _probe(backend: Backend, batch: Batch, q_tile: int, kv_tile: int, clamp: bool) -> TileProbe:
    """Run the attention kernel on zeros, and have it record which tiles and key columns it visits."""
    backend = copy.copy(backend)
    backend.clamp = clamp
    probe = TileProbe.covering(batch.q_lens, batch.kv_lens, q_tile, kv_tile, backend.device)
    queries = torch.zeros(sum(batch.q_lens), 1, WIDTH, device=backend.device)
    backend.attend(queries, queries, backend.new_cache(1, PAGE_SIZE, 2 * WIDTH).zero_(), batch, 1.0, probe=probe)
    return probe
