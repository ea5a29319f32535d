"""Tile sizes, warps and pipeline depths.

They follow from the model's shape, the dtype and the card, and never from the batch: a different tile could sum in a
different order. `itemsize` is the size in bytes of a product's inputs.
"""

from dataclasses import dataclass
from typing import NamedTuple

from latentserve.kernels.blocks import HADAMARD_SIZE

WARP = 32  # threads
MIN_TILE = 16  # the smallest side of a tensor-core product
TILES_PER_SPAN = 16  # key tiles are classified this many at a time: their 4-bit numbers fill one 64-bit queue
FUSED_NORM_WIDTH = 1024  # each program of a product repeats a fused norm, so wider rows get a launch of their own
FULL_CARD = 128  # programs, about one for each multiprocessor
MAX_DEPTH_SPLITS = 8
SHORT_CHUNK = 16  # tokens. Up to so many, attention gives each split of the keys a program of its own.
SCRATCH_BYTES = 256 << 20  # a kernel whose scratch grows with the context takes its rows in groups of this size


@dataclass(frozen=True)
class Card:
    arch: int  # the compute capability, as in sm_90
    shared_memory: int  # the most bytes that one program may use

    @property
    def warp_groups(self) -> bool:
        """Hopper multiplies 64 rows at a time straight from shared memory, which takes one more buffer."""
        return self.arch == 90


KIBIBYTES = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99}
CARDS = {arch: Card(arch, size << 10) for arch, size in KIBIBYTES.items()}


@dataclass(frozen=True)
class Tiles:
    """One program's share of a problem, and how the compiler spreads it."""

    rows: int
    columns: int  # keys for attention, output channels for a product
    depth: int = 1  # the input channels that a product takes in each step
    warps: int = 4
    stages: int = 1


FLAT_TILES = Tiles(rows=1, columns=512)  # for a walk along one list


def padded(width: int, least: int = MIN_TILE) -> int:
    """The next power of two, as every side of a Triton block must be."""
    return max(least, 1 << max(width - 1, 0).bit_length())


def cover(width: int, lead_holds: int = 0) -> tuple[int, int]:
    """Two blocks that cover `width` with less padding than one: a lead, and a tail that is 0 if none is needed."""
    lead = padded(max(lead_holds, width // 2 + 1))
    return lead, padded(width - lead) if width > lead else 0


class RowCover(NamedTuple):
    """The two blocks in which attention holds one group of a cache row. The lead starts at column 0."""

    lead: int
    tail: int
    tail_at: int
    lead_is_key: bool  # as well as the value


def cover_row(rank: int, rope_width: int, latent_is_key: bool) -> RowCover:
    if not latent_is_key:
        return RowCover(padded(rank), padded(rope_width), rank, False)
    lead, tail = cover(rank + rope_width, rank)
    return RowCover(lead, tail, lead, True)


def row_tiles(width: int) -> Tiles:
    """For kernels that stream each row once or twice."""
    return Tiles(rows=4, columns=min(padded(width), 1024))


def rope_tiles(width: int) -> Tiles:
    """Columns are pairs of channels."""
    return Tiles(rows=16, columns=padded(width // 2))


def vocabulary_tiles(width: int) -> Tiles:
    """For a reduction over one very long row."""
    return Tiles(rows=1, columns=min(padded(width), 4096), warps=8)


def sampling_tiles(width: int) -> Tiles:
    """The sampler's sums are of 64 bits, so each thread has half as many.

    It rewrites logits in place. A spare warp would hold copies of another's, and could read them already rewritten.
    """
    columns = min(padded(width, least=WARP), 2048)
    return Tiles(rows=1, columns=columns, warps=min(8, columns // WARP))


def depth_splits(tiles: Tiles, outputs: int, inputs: int, gated: bool) -> int:
    """Into how many parts a narrow product's depth is cut, so that a decode step has programs to fill the card."""
    most = min(MAX_DEPTH_SPLITS, FULL_CARD // max(1, -(-outputs // tiles.columns)), inputs // (4 * tiles.depth))
    return 1 if gated else max(1, most)


def product_tiles(card: Card, itemsize: int, outputs: int, inputs: int, gated: bool) -> Tiles:
    if itemsize == 4:
        return Tiles(rows=32, columns=32, depth=MIN_TILE, stages=3)
    # A decode step has one tile of rows, so only narrow tiles spread a small matrix over the card.
    columns = 32 if outputs < 2048 else 64 if gated or outputs < 8192 else 128
    stages = 4 if card.shared_memory > 128 << 10 else 3
    return Tiles(rows=64, columns=columns, depth=min(padded(inputs), 64), warps=4, stages=stages)


def widening_tiles(plain: Tiles) -> Tiles:
    """Weights in blocks pass through registers, a turned group at a time."""
    return Tiles(plain.rows, min(plain.columns, 64), HADAMARD_SIZE, warps=8, stages=3)


def absorbed_tiles(
    card: Card, itemsize: int, heads: int, row: RowCover, sparse: bool = False, int8: bool = False
) -> Tiles:
    """Rows are (token, head) pairs of one group of `heads`, all of which share each key tile."""
    if itemsize == 4 or row.lead > 512:
        shapes = [(16, 16)]
    elif int8 and not card.warp_groups:  # its keys pass through registers to be scaled
        shapes = [(16, 16)] if row.lead == 512 else [(32, 16)]
    elif heads <= 16 and row.lead == 512:
        shapes = [(16, 64), (16, 32), (16, 16)]  # such a decode step waits for memory, so the room goes to keys
    else:
        shapes = [(64, 32), (32, 32), (32, 16)] if card.warp_groups else [(32, 32), (32, 16)]
    # Triton shares the stages among a chain of loads: the cache row, its page and, if sparse, the key's number.
    chain, row_bytes = 3 if sparse else 2, (row.lead + row.tail) * itemsize
    for rows, keys in shapes:
        if _fits(card, rows, keys, row_bytes, row_bytes):
            return Tiles(rows, keys, warps=8, stages=1 + 2 * chain)
    return Tiles(MIN_TILE, MIN_TILE, warps=8, stages=1 + chain)


def expanded_tiles(card: Card, itemsize: int, key_width: int, value_width: int) -> Tiles:
    """Rows are the tokens of one head. Each warp owns 16 of them, so the softmax needs no barrier."""
    query_bytes = sum(cover(key_width)) * itemsize
    key_bytes = query_bytes + padded(value_width) * itemsize
    for rows, keys, warps in [(128, 64, 8), (64, 32, 4)] if itemsize == 2 else [(32, 16, 8)]:
        if _fits(card, rows, keys, query_bytes, key_bytes):
            return Tiles(rows, keys, warps=warps, stages=3)
    return Tiles(MIN_TILE, MIN_TILE, warps=8, stages=2)


def _fits(card: Card, rows: int, keys: int, query_bytes: int, key_bytes: int) -> bool:
    """Is there room for the queries, and for enough key tiles to load one while another is in use?"""
    buffers = 3 if card.warp_groups and rows >= 64 else 2
    # Beside them: a tile of biases or weights on its way between register layouts, and the page numbers.
    return rows * query_bytes + buffers * keys * key_bytes + 2 * rows * keys + 4096 <= card.shared_memory


def latent_tiles(rank: int) -> Tiles:
    """Rows are (token, head) pairs, as many as give each thread 16 values."""
    return Tiles(rows=max(1, 2048 // padded(rank)), columns=padded(rank))


def indexer_tiles(itemsize: int, heads: int) -> Tiles:
    """Rows are the index heads of one token."""
    if itemsize == 4:
        return Tiles(rows=padded(heads), columns=MIN_TILE, warps=8)
    return Tiles(rows=padded(heads), columns=64, stages=5)


def router_tiles(groups: int, group_size: int) -> Tiles:
    """One warp, so that the many small reductions need no barrier."""
    return Tiles(rows=padded(groups, least=1), columns=padded(group_size, least=1), warps=1)


def tokens_per_tile(tiles: Tiles, heads: int) -> int:
    """The tokens in a query tile of absorbed attention. With more heads than rows, several programs share one."""
    return max(1, tiles.rows // heads)


def group_size(count: int, bytes_each: int) -> int:
    """How many of `count` items to take at once, to keep their scratch within `SCRATCH_BYTES`."""
    return max(1, min(count, SCRATCH_BYTES // bytes_each))
