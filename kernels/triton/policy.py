"""Tile sizes, warps and pipeline depths.

They follow from the model's shape, the dtype and the card, and never from the batch: a different tile could sum in a
different order. `itemsize` is the size in bytes of a product's inputs.
"""

from dataclasses import dataclass

MIN_TILE = 16  # the smallest side of a tensor-core product
TILES_PER_SPAN = 16  # key tiles are classified this many at a time: their 4-bit numbers fill one 64-bit queue
SCRATCH_BYTES = 256 << 20  # a kernel whose scratch grows with the context takes its rows in groups of this size


@dataclass(frozen=True)
class Card:
    arch: int  # the compute capability, as in sm_90
    shared_memory: int  # the most bytes that one program may use


CARDS = {card.arch: card for card in (Card(80, 166_912), Card(86, 101_376), Card(89, 101_376), Card(90, 232_448))}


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


def row_tiles(width: int) -> Tiles:
    """For kernels that stream each row once or twice."""
    return Tiles(rows=4, columns=min(padded(width), 1024))


def rope_tiles(width: int) -> Tiles:
    """Columns are pairs of channels."""
    return Tiles(rows=16, columns=padded(width // 2))


def vocabulary_tiles(width: int) -> Tiles:
    """For a reduction over one very long row."""
    return Tiles(rows=1, columns=min(padded(width), 4096), warps=8)


def product_tiles(card: Card, itemsize: int, outputs: int, inputs: int, gated: bool) -> Tiles:
    if itemsize == 4:
        return Tiles(rows=32, columns=32, depth=MIN_TILE, stages=3)
    # A decode step has one tile of rows, so only narrow tiles spread a small matrix over the card.
    columns = 32 if outputs < 2048 else 64 if gated or outputs < 8192 else 128
    stages = 4 if card.shared_memory > 128 << 10 else 3
    return Tiles(rows=64, columns=columns, depth=min(padded(inputs), 64), warps=4, stages=stages)


def absorbed_tiles(card: Card, itemsize: int, heads: int, rank: int, rope_width: int) -> Tiles:
    """Rows are (token, head) pairs, all of which share each key tile."""
    if itemsize == 4:
        return Tiles(rows=16, columns=16, warps=8, stages=1)
    return Tiles(rows=32, columns=32, warps=8, stages=3)


def merge_tiles(rank: int) -> Tiles:
    """Rows are (token, head) pairs, as many as give each thread 16 values."""
    return Tiles(rows=max(1, 2048 // padded(rank)), columns=padded(rank))


def expanded_tiles(card: Card, itemsize: int, key_width: int, value_width: int) -> Tiles:
    """Rows are the tokens of one head."""
    if itemsize == 4:
        return Tiles(rows=32, columns=16, warps=8, stages=2)
    return Tiles(rows=128, columns=64, warps=8, stages=2)


def indexer_tiles(itemsize: int, heads: int) -> Tiles:
    """Rows are the index heads of one token."""
    return Tiles(rows=padded(heads), columns=64 if itemsize == 2 else 16, stages=3)


def router_tiles(groups: int, group_size: int) -> Tiles:
    """One warp, so that the many small reductions need no barrier."""
    return Tiles(rows=padded(groups, least=1), columns=padded(group_size, least=1), warps=1)


def tokens_per_tile(tiles: Tiles, heads: int) -> int:
    """The tokens in a query tile of absorbed attention. With more heads than rows, several programs share one."""
    return max(1, tiles.rows // heads)


def group_size(count: int, bytes_each: int) -> int:
    """How many of `count` items to take at once, to keep their scratch within `SCRATCH_BYTES`."""
    return max(1, min(count, SCRATCH_BYTES // bytes_each))
