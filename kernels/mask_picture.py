"""A mask's tiles, each hidden, partly visible or wholly visible, and their picture as an SVG."""

from html import escape

import numpy as np

from latentserve.kernels.masks import Mask, MaskError
from latentserve.kernels.operands import FULL, PARTIAL, SKIPPED

MAX_CELLS = 64  # on a side. In a longer mask, a cell is a tile of several tokens.
MAX_DEFAULT_TOKENS = 2**20  # for a mask that suits any length
FILLS = {FULL: 'fill="#2563b8"', PARTIAL: 'fill="#2563b8" opacity=".5"', SKIPPED: 'fill="#8893a5" opacity=".22"'}


def tile_kinds(mask: Mask, first_row: int, num_keys: int, q_tile: int, kv_tile: int) -> list[list[int]]:
    """Classify the tiles of the tokens from `first_row` up to `num_keys` by the exact mask, over all its heads."""
    start, end = mask.rows(num_keys)
    visible = None if mask.dense is None else mask.visible(first_row, num_keys)
    first_keys = np.arange(0, num_keys, kv_tile)
    kinds = []
    for first in range(first_row, num_keys, q_tile):
        last = min(first + q_tile, num_keys)
        if visible is None:
            seen_by_all = (start <= first) & (last <= end)
            seen_by_any = np.maximum(start, first) < np.minimum(end, last)
        else:
            rows = visible[:, first - first_row : last - first_row]
            seen_by_all = np.logical_and.reduce(rows, axis=(0, 1))
            seen_by_any = np.logical_or.reduce(rows, axis=(0, 1))
        is_full = np.logical_and.reduceat(seen_by_all, first_keys)
        is_visited = np.logical_or.reduceat(seen_by_any, first_keys)
        kinds.append(np.select([is_full, is_visited], [FULL, PARTIAL], SKIPPED).tolist())
    return kinds


def draw(mask: Mask, tokens: int | None) -> str:
    """Return the SVG of `Mask.to_svg`."""
    if tokens is None:
        enough_to_slide = mask.sinks + 3 * (mask.window or 0)
        tokens = mask.length or min(max(8, enough_to_slide), MAX_DEFAULT_TOKENS)
    if tokens < 1:
        raise MaskError("tokens", f"is {tokens}, and a picture needs at least 1.")
    tile = -(-tokens // MAX_CELLS)
    kinds = np.array(tile_kinds(mask, 0, tokens, tile, tile))
    pixels = min(18 * len(kinds), 384)
    side = 10 * len(kinds)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{pixels}" height="{pixels}" viewBox="0 0 {side} {side}">',
        f"<title>{escape(repr(mask))}</title>",
    ]
    for kind, fill in FILLS.items():
        if cells := "".join(f"M{10 * column} {10 * row}h9v9h-9z" for row, column in np.argwhere(kinds == kind)):
            lines.append(f'<path {fill} d="{cells}"/>')
    return "\n".join([*lines, "</svg>\n"])
