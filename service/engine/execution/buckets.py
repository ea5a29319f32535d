"""The few shapes that steps are padded to on a GPU, so that warm-up can capture a CUDA graph for every one.

A bucket has as many sequences as tokens, some of them empty. So one graph serves plain decoding, speculative decoding
and the scoring of short prompts alike.
"""

from typing import NamedTuple

from latentserve.kernels.batch import table_width

GEMM_ROWS = 64  # the rows of a GEMM's tile, so padding up to a multiple of this costs little
MIN_PAGES = 64  # the narrowest page table
PAGES_GROWTH = 4  # each width of page table is this many times the one before


class Bucket(NamedTuple):
    """The padded shape of a step."""

    tokens: int
    pages: int  # the width of the page table


def padded_tokens(tokens: int) -> int:
    """Round up to a power of two or, past one tile of rows, to whole tiles."""
    if tokens > GEMM_ROWS:
        return tokens + -tokens % GEMM_ROWS
    return 1 << (tokens - 1).bit_length()


def bucket_for(tokens: int, pages: int, max_pages: int) -> Bucket:
    """Return the smallest bucket for a step whose longest sequence has `pages` of the context's `max_pages`."""
    width = MIN_PAGES
    while width < pages:
        width *= PAGES_GROWTH
    return Bucket(padded_tokens(tokens), min(width, table_width(max_pages)))


def all_buckets(max_tokens: int, max_pages: int) -> list[Bucket]:
    """Return every bucket, with the largest first, as later graphs can then reuse its memory."""
    token_counts = {padded_tokens(tokens) for tokens in range(1, max_tokens + 1)}
    widths = {bucket_for(1, pages, max_pages).pages for pages in range(1, max_pages + 1)}
    return sorted((Bucket(tokens, width) for tokens in token_counts for width in widths), reverse=True)
