"""The choice of tile sizes, warps and pipeline stages for each kernel.

For batch invariance, whatever orders a sum follows from the model's shape, the dtype and the card, and never from the
batch. Throughout, `itemsize` is the size in bytes of a GEMM's inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

WARP = 32  # threads
MIN_TILE = 16  # the smallest side of a tensor-core tile
MAX_FUSED_NORM_WIDTH = 1024  # each program of a GEMM repeats a fused norm, so wider rows get a launch of their own
FUSED_NORM_BLOCK = 64  # the columns at a time in which such a norm sums its row
PROGRAMS_TO_FILL_CARD = 128  # about one for each multiprocessor
MAX_SPLIT_K = 8
MAX_BLOCK_K = 256  # K is split at multiples of this, so that the edges are the same for all tiles
MAX_DECODE_TOKENS = 128  # a GEMM with up to this many rows is bound by reading its weights
SCRATCH_BYTES = 256 << 20  # a kernel whose scratch grows with the context takes its rows in groups of this size


@dataclass(frozen=True)
class TileConfig:
    """One program's share of a problem, and how the compiler spreads it over warps and pipeline stages."""

    block_m: int  # rows: tokens, or (token, head) pairs
    block_n: int  # columns: keys for attention, and output channels for a GEMM
    block_k: int = 1  # the input channels that a GEMM takes in each iteration
    num_warps: int = 4
    num_stages: int = 1


# The tiles that a kernel may take for each kind of work, with the preferred first. `make gpu-check` times them all, on
# the work that `service/bench/gpu_sweep.py` gives under the same name.
CANDIDATES: dict[str, tuple[TileConfig, ...]] = {
    "GEMM, decode": (
        TileConfig(16, 64, 256, num_stages=4),
        TileConfig(16, 64, 128, num_stages=6),
        TileConfig(16, 64, 128, num_stages=4),
        TileConfig(16, 64, 64, num_stages=4),
    ),
    "GEMM, batch": (
        TileConfig(64, 64, 64, num_stages=5),
        TileConfig(64, 128, 64, num_stages=4),
        TileConfig(64, 64, 64, num_stages=3),
    ),
    "GEMM, prompt": (
        TileConfig(128, 256, 64, num_warps=8, num_stages=4),
        TileConfig(128, 256, 64, num_warps=8, num_stages=3),
        TileConfig(128, 256, 32, num_warps=8, num_stages=4),
        TileConfig(128, 128, 64, num_warps=8, num_stages=3),
    ),
    "experts, prompt": (
        TileConfig(128, 128, 64, num_warps=8, num_stages=4),
        TileConfig(128, 256, 64, num_warps=8, num_stages=4),
        TileConfig(128, 128, 32, num_warps=8, num_stages=4),
    ),
    "quantised GEMM, decode": (
        TileConfig(16, 128, 256, num_stages=3),
        TileConfig(16, 128, 256, num_warps=8, num_stages=3),
        TileConfig(16, 64, 256, num_stages=3),
        TileConfig(16, 64, 128, num_stages=4),
    ),
    "quantised GEMM, batch": (
        TileConfig(64, 64, 128, num_stages=3),
        TileConfig(64, 128, 128, num_warps=8, num_stages=3),
        TileConfig(64, 64, 64, num_stages=3),
    ),
    "quantised GEMM, prompt": (
        TileConfig(256, 128, 64, num_warps=8, num_stages=3),
        TileConfig(128, 128, 64, num_warps=8, num_stages=3),
        TileConfig(64, 128, 64, num_stages=3),
    ),
    # Attention's tiles are rows by keys. "Wide" is for values of over 128 columns, such as MLA's latents.
    "attention, few wide heads": (
        TileConfig(16, 64, num_warps=8, num_stages=3),
        TileConfig(64, 64, num_warps=8, num_stages=2),
        TileConfig(16, 32, num_warps=8, num_stages=3),
        TileConfig(16, 16, num_warps=8, num_stages=3),
        TileConfig(16, 16, num_warps=8, num_stages=2),
    ),
    "attention, wide heads": (
        TileConfig(64, 64, num_warps=8, num_stages=3),
        TileConfig(64, 64, num_warps=8, num_stages=2),
        TileConfig(64, 32, num_warps=8, num_stages=3),
        TileConfig(32, 32, num_warps=8, num_stages=3),
        TileConfig(32, 64, num_warps=8, num_stages=3),
        TileConfig(32, 16, num_warps=8, num_stages=3),
        TileConfig(16, 16, num_warps=8, num_stages=3),
        TileConfig(16, 16, num_warps=8, num_stages=2),
    ),
    "attention, decode": (
        TileConfig(64, 128, num_warps=4, num_stages=3),
        TileConfig(64, 64, num_warps=4, num_stages=3),
        TileConfig(16, 64, num_warps=4, num_stages=3),
        TileConfig(16, 32, num_warps=4, num_stages=3),
    ),
    "attention, prompt": (
        TileConfig(128, 128, num_warps=8, num_stages=3),
        TileConfig(128, 64, num_warps=8, num_stages=3),
        TileConfig(64, 64, num_warps=8, num_stages=3),
        TileConfig(64, 32, num_warps=8, num_stages=3),
    ),
    "attention, expanded": (
        TileConfig(128, 64, num_warps=8, num_stages=3),
        TileConfig(128, 128, num_warps=8, num_stages=2),
        TileConfig(128, 32, num_warps=8, num_stages=3),
        TileConfig(64, 32, num_warps=4, num_stages=3),
        TileConfig(32, 16, num_warps=8, num_stages=3),
        TileConfig(16, 16, num_warps=8, num_stages=2),
    ),
}


@dataclass(frozen=True)
class Card:
    """What the choice of tiles needs to know of a GPU."""

    arch: int  # the compute capability, as in sm_90
    shared_memory: int  # the most bytes that one program may use
    multiprocessors: int = 132  # an H100's
    trial: tuple[str, TileConfig] | None = None  # a row of `CANDIDATES`, and the tiles that a sweep takes from it

    @property
    def has_wgmma(self) -> bool:
        """Whether it has Hopper's wgmma, which multiplies 64 rows from shared memory and takes one more buffer."""
        return self.arch == 90


SHARED_KIBIBYTES = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99}
CARDS = {arch: Card(arch, size << 10) for arch, size in SHARED_KIBIBYTES.items()}


LIST_CONFIG = TileConfig(block_m=1, block_n=512)  # for a walk along one list


def first_fit(card: Card, work: str, fits: Callable[[TileConfig], bool]) -> TileConfig:
    """Return the first of the `CANDIDATES` for this work that fits, or else the last, which is the smallest."""
    if card.trial and card.trial[0] == work:
        return card.trial[1]
    return next(filter(fits, CANDIDATES[work]), CANDIDATES[work][-1])


def padded(width: int, least: int = MIN_TILE) -> int:
    """Round up to a power of two, as every side of a Triton block must be."""
    return max(least, 1 << max(width - 1, 0).bit_length())


def rows_within_scratch(count: int, bytes_each: int) -> int:
    """Return how many of `count` rows to take at once, to keep their scratch within `SCRATCH_BYTES`."""
    return max(1, min(count, SCRATCH_BYTES // bytes_each))


# Kernels that work row by row


def row_config(width: int) -> TileConfig:
    """Choose tiles for a kernel that streams each row once or twice. As in the sampler, no warp may be spare."""
    block_n = min(padded(width), 1024)
    return TileConfig(block_m=4, block_n=block_n, num_warps=min(4, 4 * block_n // WARP))


def rope_config(width: int) -> TileConfig:
    """Choose tiles for RoPE, whose columns are pairs of channels."""
    return TileConfig(block_m=16, block_n=padded(width // 2))


def log_softmax_config(vocab_size: int) -> TileConfig:
    return TileConfig(block_m=1, block_n=min(padded(vocab_size), 4096), num_warps=8)


def sampler_config(vocab_size: int) -> TileConfig:
    """Choose tiles for the sampler. Its sums have 64 bits, so each thread has half as many as for log-softmax.

    It rewrites logits in place. A spare warp would hold copies of another's, and could read them already rewritten.
    """
    block_n = min(padded(vocab_size, least=WARP), 2048)
    return TileConfig(block_m=1, block_n=block_n, num_warps=min(8, block_n // WARP))


def router_config(groups: int, group_size: int) -> TileConfig:
    """Choose one warp for MoE routing, so that its many small reductions need no barrier."""
    return TileConfig(block_m=padded(groups, least=1), block_n=padded(group_size, least=1), num_warps=1)


# GEMMs


# The builds of a GEMM: for a few tokens, for a large decode batch or a short prompt, and for a long prompt.
Phase: TypeAlias = Literal["decode", "batch", "prompt"]


class GemmShape(NamedTuple):
    """What the choice of tiles needs to know of a weight."""

    itemsize: int
    outputs: int
    inputs: int
    gated: bool = False
    bits: int | None = None  # of a code, if it is quantised
    scales_pairs: bool = False  # whether it is unpacked as pairs of bf16, and never as fp32


def phases(shape: GemmShape) -> tuple[Phase, ...]:
    """List a weight's builds. One is enough in fp32, which has no tensor cores, and for a matrix of a few tiles."""
    if shape.itemsize == 4 or shape.outputs * shape.inputs < 1 << 16:
        return ("batch",)
    return "decode", "batch", "prompt"


def linear_phase(card: Card, shape: GemmShape, tokens: int) -> Phase:
    """Choose a linear layer's build. A prompt's large tiles pay once they give half of the card work."""
    if len(phases(shape)) == 1:
        return "batch"
    if tokens <= MAX_DECODE_TOKENS:
        return "decode" if tokens <= MIN_TILE else "batch"
    config = linear_config(card, shape, "prompt")
    fills_half = 2 * tokens * shape.outputs >= PROGRAMS_TO_FILL_CARD * config.block_m * config.block_n
    return "prompt" if fills_half else "batch"


def experts_phase(shape: GemmShape, assignments: int, experts: int) -> Phase:
    """Choose the experts' build by the rows that each has on average. Some have twice as many."""
    if len(phases(shape)) == 1:
        return "batch"
    if 2 * assignments <= MIN_TILE * experts:
        return "decode"
    return "batch" if 2 * assignments <= MAX_DECODE_TOKENS * experts else "prompt"


def linear_config(card: Card, shape: GemmShape, phase: Phase) -> TileConfig:
    return gemm_config(card, shape, phase, sums_splits=phase == "prompt" and split_k(shape)[0] > 1)


def experts_config(card: Card, shape: GemmShape, phase: Phase) -> TileConfig:
    config = gemm_config(card, shape, phase, kind="experts" if phase == "prompt" else "GEMM")
    return replace(config, block_m=min(config.block_m, 128))  # few experts have more rows


def gemm_config(
    card: Card, shape: GemmShape, phase: Phase, kind: str = "GEMM", sums_splits: bool = False
) -> TileConfig:
    """Choose a GEMM's tiles. A gate takes a second accumulator, and so does a sum of splits, so they halve a side."""
    least_k = 64 if shape.bits else MIN_TILE
    if shape.itemsize == 4:
        return TileConfig(32, 32, least_k, num_warps=8 if shape.bits else 4, num_stages=3)

    def trimmed(config: TileConfig) -> TileConfig:
        config = replace(config, block_k=min(config.block_k, padded(shape.inputs, least_k)))
        if not (shape.gated or sums_splits):
            return config
        if config.block_n > MIN_TILE * config.num_warps:  # each warp needs 16 outputs
            return replace(config, block_n=config.block_n // 2)
        return replace(config, block_m=min(config.block_m, 128))

    def fits(config: TileConfig) -> bool:
        config = trimmed(config)
        fits_shared_memory = _gemm_shared_memory(card, shape, phase, config) <= card.shared_memory
        return fits_shared_memory and _operands_fit_registers(card, shape, config)

    return trimmed(first_fit(card, f"{'quantised GEMM' if shape.bits else kind}, {phase}", fits))


def _weights_in_tile(shape: GemmShape, config: TileConfig) -> int:
    return config.block_n * config.block_k * (2 if shape.gated else 1)


def _operands_fit_registers(card: Card, shape: GemmShape, config: TileConfig) -> bool:
    """Return whether a GEMM's operands have room beside its sums. wgmma reads plain ones from shared memory."""
    if not shape.bits:
        return card.has_wgmma or config.block_m <= 64 or config.block_k <= 32
    weights_per_thread = _weights_in_tile(shape, config) // (WARP * config.num_warps)
    if config.block_m == MIN_TILE:
        return weights_per_thread <= (256 if shape.scales_pairs else 128)
    return card.has_wgmma or (config.block_m <= 64 and weights_per_thread <= 64)


def _gemm_shared_memory(card: Card, shape: GemmShape, phase: Phase, config: TileConfig) -> int:
    """Return a bound on the bytes of shared memory that a GEMM's loop takes."""
    weights = _weights_in_tile(shape, config)
    activations = config.block_m * config.block_k
    buffers = config.num_stages if card.has_wgmma else config.num_stages - 1
    if shape.bits:  # scales and the like take up to 3 bits a weight
        moved_between_warps = 0 if shape.scales_pairs else 2 * weights
        return buffers * (weights * (shape.bits + 3) // 8 + 2 * activations) + moved_between_warps
    if phase == "prompt":
        return buffers * 2 * (weights + activations)
    return buffers * (2 * weights + 4 * activations) + 2 * activations  # they arrive in fp32


def split_k(shape: GemmShape) -> tuple[int, int]:
    """Cut a narrow GEMM's K, so that a decode step has programs to fill the card. Returns the parts and their size.

    Half of the card can read plain weights at its full rate. Unpacking quantised ones takes all of it, twice over.
    """
    outputs_in_tile = 32 if shape.itemsize == 4 else 128 if shape.bits else 64
    programs = max(1, -(-shape.outputs // outputs_in_tile))
    wanted = 2 * PROGRAMS_TO_FILL_CARD if shape.bits else PROGRAMS_TO_FILL_CARD
    if shape.gated or 2 * programs >= wanted:
        return 1, shape.inputs
    unit = 64 if shape.itemsize == 4 else MAX_BLOCK_K
    units = max(1, -(-shape.inputs // unit))
    units_in_split = -(-units // min(MAX_SPLIT_K, wanted // programs))
    return -(-units // units_in_split), units_in_split * unit


def leaves_card_idle(tokens: int, tiles: int) -> bool:
    """Return whether a GEMM has so few tiles that each split of K is worth a program, and a launch to add them."""
    return tokens <= MAX_DECODE_TOKENS and tiles < PROGRAMS_TO_FILL_CARD


def k_width(card: Card, least_itemsize: int) -> int:
    """Return how many neighbouring inputs Triton gives a thread, in a dot of weights that are unpacked in registers.

    Without wgmma, it goes by the narrowest type that the weights are loaded from. A wrong answer costs only speed.
    """
    return 2 if card.has_wgmma else 8 // least_itemsize


def gemm_inputs_config(width: int) -> TileConfig:
    """Choose tiles for preparing a GEMM's inputs. A program has one row, so that a decode step has several."""
    block_n = min(padded(width, least=64), 2048)
    return TileConfig(block_m=1, block_n=block_n, num_warps=max(1, block_n // (8 * WARP)))


# Attention

MAX_SHORT_CHUNK = 16  # tokens: a step with a longer chunk takes a prompt's tiles
MAX_TILES_PER_SPLIT = 16  # their 4-bit numbers fill one 64-bit queue
SHARES_OF_A_STEP = 2 * PROGRAMS_TO_FILL_CARD  # a query tile with more than one share of the work is divided


def split_width(width: int, least_lead: int = 0) -> tuple[int, int]:
    """Cover `width` with two blocks, which pad less than one: a lead, and a tail that is 0 if none is needed."""
    lead = padded(max(least_lead, width // 2 + 1))
    tail = padded(width - lead) if width > lead else 0
    return lead, tail


class KeyBlocks(NamedTuple):
    """The two blocks of columns in which attention holds one KV head of a cache row. The lead starts at column 0."""

    lead: int
    tail: int
    tail_start: int
    lead_is_key: bool  # whether the lead is part of the key as well as being the value, as in MLA


def key_blocks(rank: int, rope_width: int, latent_is_key: bool) -> KeyBlocks:
    if not latent_is_key:
        return KeyBlocks(padded(rank), padded(rope_width), tail_start=rank, lead_is_key=False)
    lead, tail = split_width(rank + rope_width, least_lead=rank)
    return KeyBlocks(lead, tail, tail_start=lead, lead_is_key=True)


class Tiling(NamedTuple):
    """How attention cuts up a sequence."""

    q_tile: int  # tokens
    kv_tile: int  # keys
    block_n: int  # the keys in each dot, which differ from a key tile's only under a probe
    tiles_per_split: int = MAX_TILES_PER_SPLIT

    @property
    def split(self) -> int:
        """The keys in a split."""
        return self.tiles_per_split * self.kv_tile


def paged_attention_config(
    card: Card,
    itemsize: int,
    heads: int,
    blocks: KeyBlocks,
    prompt: bool = False,
    biased: bool = False,
    sparse: bool = False,
    int8: bool = False,
) -> TileConfig:
    """Choose tiles whose rows are (token, head) pairs. `heads` is how many share a KV head, and so a key tile.

    A prompt may get more rows than decode. For the same bits, it gets the same keys and the same kind of instruction.
    """
    row_bytes = (blocks.lead + blocks.tail) * itemsize
    query_bytes = row_bytes if blocks.lead_is_key else blocks.tail * itemsize

    def fits(config: TileConfig) -> bool:
        sums = config.block_m * (blocks.lead + config.block_n) // (config.num_warps * WARP)  # in each thread
        has_registers = sums <= (144 if _uses_wgmma(card, config) else 80)  # without wgmma, operands take registers too
        return has_registers and _fits_shared_memory(card, config, query_bytes, row_bytes)

    if itemsize == 4 or blocks.lead > 512:
        config = TileConfig(MIN_TILE, MIN_TILE, num_warps=8, num_stages=3)
        config = config if fits(config) else replace(config, num_stages=2)
    elif int8:  # its keys pass through registers to be scaled
        rows, keys = (64, 32) if card.has_wgmma else (16, 16) if blocks.lead == 512 else (32, 16)
        config = TileConfig(rows, keys, num_warps=8, num_stages=3)
    else:
        decode_work, prompt_work = _attention_work(heads, blocks)
        # Decode cannot fill 64 rows, and takes them only for wgmma.
        config = first_fit(card, decode_work, lambda tiles: fits(tiles) and (card.has_wgmma or tiles.block_m < 64))
        if biased and config.num_warps < 8:  # a tile of biases needs room beside the scores
            config = replace(config, num_warps=8, num_stages=2 if card.has_wgmma else config.num_stages)
        elif prompt and not biased and not sparse:
            config = _taller(card, prompt_work, config, fits)
    # Triton shares the stages among a chain of loads: the cache row, its page and, if sparse, the key's index.
    chained_loads = 3 if sparse else 2
    return replace(config, num_stages=1 + (config.num_stages - 1) * chained_loads)


def _attention_work(heads: int, blocks: KeyBlocks) -> tuple[str, str]:
    """Name the rows of `CANDIDATES` for decode and for a prompt."""
    if blocks.lead <= 128:
        return "attention, decode", "attention, prompt"
    if heads <= 16 and blocks.lead == 512:  # such a decode is memory-bound, so shared memory goes to keys
        return "attention, few wide heads", "attention, wide heads"
    return "attention, wide heads", "attention, wide heads"


def _taller(card: Card, work: str, decode: TileConfig, fits: Callable[[TileConfig], bool]) -> TileConfig:
    """Choose a prompt's tiles among those that give decode's bits. A sweep may time any."""

    def suits(config: TileConfig) -> bool:
        same_instructions = _uses_wgmma(card, config) == _uses_wgmma(card, decode)
        return config.block_n == decode.block_n and same_instructions and fits(config)

    config = first_fit(card, work, suits)
    return config if suits(config) or card.trial == (work, config) else decode


def paged_tiling(config: TileConfig, heads: int, blocks: KeyBlocks) -> Tiling:
    """Fill a tile's rows with tokens, and choose the split. With more heads than rows, several programs share a token.

    One sequence of 32,768 keys should fill the card. So a split has 256 keys for each program that shares it: one for
    every 64 heads in MLA, and about as many as there are KV heads in GQA.
    """
    split = 256 * padded(heads // 64, least=1) if blocks.lead_is_key else 1024
    tiles_per_split = min(split // config.block_n, MAX_TILES_PER_SPLIT)
    return Tiling(max(1, config.block_m // heads), config.block_n, config.block_n, tiles_per_split)


def expanded_attention_config(
    card: Card, itemsize: int, key_width: int, value_width: int, biased: bool = False
) -> TileConfig:
    """Choose tiles whose rows are the tokens of one head."""
    query_bytes = sum(split_width(key_width)) * itemsize
    key_bytes = query_bytes + padded(value_width) * itemsize

    def fits(config: TileConfig) -> bool:
        has_registers = itemsize == 2 or config.block_n == MIN_TILE  # with no tensor cores, operands pass through them
        bias_bytes = 2 * config.block_n if biased else 0  # of a row, on their way between register layouts
        return has_registers and _fits_shared_memory(card, config, query_bytes + bias_bytes, key_bytes)

    return first_fit(card, "attention, expanded", fits)


def _uses_wgmma(card: Card, config: TileConfig) -> bool:
    return card.has_wgmma and config.block_m >= 64


def _fits_shared_memory(card: Card, config: TileConfig, query_bytes: int, key_bytes: int) -> bool:
    """Return whether shared memory holds the queries and the pipeline's key tiles."""
    uses_wgmma = _uses_wgmma(card, config)
    key_buffers = config.num_stages if uses_wgmma else config.num_stages - 1
    # Unless each warp has rows of its own, the probabilities pass through on their way to the PV dot.
    has_own_rows = config.block_m >= MIN_TILE * config.num_warps and uses_wgmma
    probability_bytes = 0 if has_own_rows else 2 * config.block_m * config.block_n
    tile_bytes = config.block_m * query_bytes + key_buffers * config.block_n * key_bytes
    return tile_bytes + probability_bytes + 2048 <= card.shared_memory  # the last is for page numbers and row sums


def persistent_programs(card: Card, most_turns: int) -> int:
    """Return the grid of a kernel whose programs take turns at a list, of a length that only the device knows."""
    return min(most_turns, 2 * card.multiprocessors)


def rows_merged_at_once(config: TileConfig, width: int) -> int:
    """Return how many of its rows a program adds to their running total at a time: 32 values for each thread."""
    return min(config.block_m, 32 * config.num_warps * WARP // width)


def merge_config(width: int) -> TileConfig:
    """Choose few (token, head) pairs for each program, so that one long sequence's merge is spread widely."""
    return TileConfig(block_m=max(1, 512 // padded(width)), block_n=padded(width))


def head_rows_config(width: int) -> TileConfig:
    """Choose tiles whose rows are whole (token, head) pairs, as many as give each thread 16 values."""
    return TileConfig(block_m=max(1, 2048 // padded(width)), block_n=padded(width))


def indexer_config(itemsize: int, heads: int) -> TileConfig:
    """Choose tiles whose rows are the index heads of one token."""
    if itemsize == 4:
        return TileConfig(block_m=padded(heads), block_n=MIN_TILE, num_warps=8)
    return TileConfig(block_m=padded(heads), block_n=64, num_stages=5)
