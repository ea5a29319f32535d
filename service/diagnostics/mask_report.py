"""What a mask is as two vectors, and what it makes the attention kernel skip, by the kernel's own count."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from latentserve.kernels.backend import Backend
from latentserve.kernels.batch import Batch, Chunk
from latentserve.kernels.masks import Mask
from latentserve.kernels.operands import FULL, PARTIAL, SKIPPED, TileProbe
from latentserve.service.diagnostics.inventory import device_name
from latentserve.service.diagnostics.settings import Lengths

PAGE = WIDTH = 16  # the counts depend on neither


@dataclass(frozen=True)
class MaskBytes:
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
    needs_bias: bool  # two vectors only enclose this mask, and a bias hides the rest
    bytes: MaskBytes
    tiles: Tiles
    key_columns: KeyColumns


def report_mask(backend: Backend, lengths: Lengths, masks: Sequence[Mask], q_tile: int, kv_tile: int) -> MaskReport:
    chunks = [Chunk(q, keys, [0] * -(-keys // PAGE), mask) for (q, keys), mask in zip(lengths, masks, strict=True)]
    batch = Batch.build(backend, chunks, PAGE)
    clamped, unclamped = (_probe(backend, batch, q_tile, kv_tile, clamp) for clamp in (True, False))
    widths = [-(-keys // kv_tile) for queries, keys in lengths for _ in range(0, queries, q_tile)]
    kinds = [row[:width] for row, width in zip(clamped.kinds.tolist(), widths, strict=True)]
    skipped, partial, full = (sum(row.count(kind) for row in kinds) for kind in (SKIPPED, PARTIAL, FULL))
    hidden, partly_hidden = [], []
    biased_chunks = [] if batch.bias is None else chunks
    for i, row in enumerate(row for chunk in biased_chunks for row in _true_kinds(chunk, q_tile, kv_tile)):
        hidden += [(i, j) for j, kind in enumerate(row) if kind == SKIPPED and kinds[i][j] != SKIPPED]
        partly_hidden += [(i, j) for j, kind in enumerate(row) if kind == PARTIAL and kinds[i][j] == FULL]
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
        tiles=Tiles(skipped, partial, full, kinds, hidden, partly_hidden),
        key_columns=KeyColumns(int(unclamped.columns.sum()), int(clamped.columns.sum()), clamped.columns.tolist()),
    )


def _true_kinds(chunk: Chunk, q_tile: int, kv_tile: int) -> list[list[int]]:
    """Class each tile by the whole mask, where the kernel classes it by the two vectors."""
    (visible,) = chunk.mask.visible(chunk.kv_len - chunk.q_len, chunk.kv_len)

    def by_tile(operation: np.ufunc) -> np.ndarray:
        by_query_tile = operation.reduceat(visible, range(0, chunk.q_len, q_tile))
        return operation.reduceat(by_query_tile, range(0, chunk.kv_len, kv_tile), axis=1)

    return np.select([by_tile(np.logical_and), by_tile(np.logical_or)], [FULL, PARTIAL], SKIPPED).tolist()


def _probe(backend: Backend, batch: Batch, q_tile: int, kv_tile: int, clamp: bool) -> TileProbe:
    backend = copy.copy(backend)
    backend.clamp = clamp
    probe = TileProbe.covering(batch.q_lens, batch.kv_lens, q_tile, kv_tile, backend.device)
    queries = torch.zeros(sum(batch.q_lens), 1, WIDTH, device=backend.device)
    backend.attend(queries, queries, backend.new_cache(1, PAGE, 2 * WIDTH).zero_(), batch, 1.0, probe=probe)
    return probe
