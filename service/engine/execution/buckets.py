"""The few shapes that steps are padded to on a GPU, so that warm-up can capture a CUDA graph for every one.

A decode bucket has as many sequences as tokens, some of them empty. So one graph serves plain decoding, speculative
decoding and the scoring of short prompts alike. A step in which only some rows are sampled takes a prompt bucket, whose
graph stops before the LM head.
"""

from typing import NamedTuple

from latentserve.kernels.batch import table_width

GEMM_ROWS = 64  # the rows of a GEMM's tile, so padding up to a multiple of this costs little
PROMPT_GEMM_ROWS = 256  # the same for a prompt's tiles
MAX_PROMPT_TOKENS = 2048  # a larger step keeps a card busy for longer than Python takes to launch it
MIN_PAGES = 64  # the narrowest page table
PAGES_GROWTH = 4  # each width of page table is this many times the one before


class Bucket(NamedTuple):
    """The padded shape of a step."""

    tokens: int
    pages: int  # the width of the page table
    sequences: int
    is_prompt: bool = False

    def padding(self, tokens: int, sequences: int) -> list[int]:
        """Return the token counts of the sequences, with no keys, that fill this bucket after a step's own."""
        spare_tokens = self.tokens - tokens
        counts = [spare_tokens] if self.is_prompt and spare_tokens else [1] * spare_tokens
        return counts + [0] * (self.sequences - sequences - len(counts))


def padded_tokens(tokens: int, tile: int = GEMM_ROWS) -> int:
    """Round up to a power of two or, past one tile of rows, to whole tiles."""
    if tokens > tile:
        return tokens + -tokens % tile
    return 1 << (tokens - 1).bit_length()


def decode_bucket(tokens: int, pages: int, max_pages: int) -> Bucket:
    """Return the smallest bucket for a step whose longest sequence has `pages` of the context's `max_pages`."""
    width = MIN_PAGES
    while width < pages:
        width *= PAGES_GROWTH
    tokens = padded_tokens(tokens)
    return Bucket(tokens, min(width, table_width(max_pages)), sequences=tokens)


def decode_buckets(max_tokens: int, max_pages: int) -> list[Bucket]:
    """Return every decode bucket, with the largest first, as later graphs can then reuse its memory."""
    token_counts = {padded_tokens(tokens) for tokens in range(1, max_tokens + 1)}
    widths = {decode_bucket(1, pages, max_pages).pages for pages in range(1, max_pages + 1)}
    return sorted((Bucket(tokens, width, tokens) for tokens in token_counts for width in widths), reverse=True)


def prompt_buckets(max_tokens: int, max_sequences: int, max_pages: int) -> list[Bucket]:
    """Return every prompt bucket, with the largest first. All have the widest page table."""
    token_counts = {padded_tokens(tokens, PROMPT_GEMM_ROWS) for tokens in range(1, MAX_PROMPT_TOKENS + 1)}
    return [  # one more sequence than a step may have holds the padding
        Bucket(tokens, table_width(max_pages), min(tokens, max_sequences + 1), is_prompt=True)
        for tokens in sorted(token_counts, reverse=True)
        if tokens <= max_tokens
    ]
