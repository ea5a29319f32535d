"""The parts of attention's inner loop: its arguments, its scratch, and the online softmax.

A *row* is a (token, head) pair of a query tile. Key tiles cover *indices* in a sequence's list of keys. An index is the
key's own number, except under sparse attention, where the list is the token's chosen keys.
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

from latentserve.kernels.cpu.batch import BatchView
from latentserve.kernels.cpu.runtime.arguments import Constant
from latentserve.kernels.cpu.runtime.jit import inline
from latentserve.kernels.cpu.simd.pointer import IntPointer, Pointer, row
from latentserve.kernels.cpu.simd.small_gemm import Strided
from latentserve.kernels.cpu.simd.transpose import KEY_BLOCK
from latentserve.kernels.cpu.simd.vector import LANES, exp, fma, lane, load, maximum, reduce_max, splat, store

# A row's softmax state, by the offsets of its parts.
ROW_MAX = 0  # a vector with the largest score in every lane
ROW_SUM = LANES  # a vector of the probabilities' sums, lane by lane
ACC = 2 * LANES  # the weighted sum of the values
NO_MAX = -1e30  # finite, so that an empty state is rescaled by exp(0) and not by exp(-inf + inf)


class Plan(NamedTuple):
    """How the work is cut up and where its results go. The attention kernel and the merge kernel share it."""

    tiles: Pointer  # from `list_query_tiles`
    groups: Pointer  # `HeadGroups.table`
    num_groups: int
    splits: int
    partials: Pointer  # [tiles * splits * groups, rows * state_stride], if each split is a task of its own
    state_stride: int
    out: Pointer
    out_width: int
    lse: Pointer
    sink_logits: Pointer
    uses_hadamard: bool  # whether the values are stored transformed, which the output must undo


class AttentionScratch(NamedTuple):
    """The regions of a thread's scratch. The offsets are int64 lists over this key tile and the next."""

    staged_for: int  # which query tile and band `queries` holds. As the first word, it names none when a launch starts.
    key_range: int  # three int32: that query tile's `KeyRange`
    key_offsets: int
    value_offsets: int
    scale_offsets: int
    scales: int  # [2, pitch] of an `IntegerCache`: the latents', and then the rope keys'
    prefetched: int  # `Prefetch.progress`
    starts: int  # [pitch]: the first row that sees each key of the tile, from the 2-vec mask
    ends: int  # [pitch]: one past the last row that sees it
    alphas: int  # [rows]: the factor by which this tile rescales each row's state
    queries: int  # [band, rows, query_stride]
    strip: int  # some columns of the tile's keys or values, as the GEMM reads them
    scores: int  # [rows, pitch]: scores, and then probabilities
    prob_codes: int  # [rows, pitch]: the quantised probabilities
    prob_scales: int  # [rows]
    merged: int  # [band, rows, state_stride]: the softmax state of all splits so far
    split: int  # [band, rows, state_stride]: the softmax state of the current split


class TileGemms(Constant):
    """The two GEMMs with a key tile, for one type of cache. `floats.py` and `integers.py` have them."""

    transposed = False  # as `IntegerCache.transposed`
    stage_queries: ClassVar[Callable[..., None]]
    qk: ClassVar[Callable[..., None]]
    pv: ClassVar[Callable[..., None]]

    @property
    def key_strip(self) -> int:
        """The most columns of the keys that are staged at once."""
        raise NotImplementedError


class AttentionArgs(NamedTuple):
    plan: Plan
    batch: BatchView
    gemms: TileGemms
    q_latent: Pointer
    q_rope: Pointer
    rank: int  # the number of key columns that `q_latent` multiplies
    # Without pages, each sequence may lie further on than if they were packed. These are `sequence_gap`s.
    q_latent_gap: int
    q_rope_gap: int
    scale: float
    softcap: float  # 0 for none
    keys: Pointer  # [pages, G, columns], pointing at each page's first row
    values: Pointer  # in the same form as `keys`
    values_apart: bool  # whether keys and values are two tensors, and not the columns of one cache row
    scales: Pointer  # `IntegerCache.scales`
    key_columns: int
    key_page_stride: int  # without pages, this and `value_page_stride` are `sequence_gap`s too
    key_row_stride: int
    value_page_stride: int
    value_row_stride: int
    scale_page_stride: int
    key_runs: Pointer  # `HeadGroups.key_runs`
    num_runs: int
    indices: IntPointer  # [T, top_k], under sparse attention
    top_k: int
    visits: IntPointer  # `TileProbe.visits`
    clamp: bool
    whole_vectors: bool  # whether each 16 keys of a tile lie together in one page
    kv_tile: int
    pitch: int  # `kv_tile`, padded to whole blocks of keys
    query_stride: int
    max_rows: int  # the most (token, head) pairs in any `Work`
    band: int  # how many head groups one task takes
    num_bands: int
    regions: AttentionScratch


class Work(NamedTuple):
    """One query tile with one group of heads."""

    sequence: int
    first: int  # the tile's tokens, as rows of the batch
    end: int
    rows: int
    first_row: int  # among the staged queries and the states. It is 0 until the work is `narrowed`.
    group: int
    # The group's row of `HeadGroups.table`
    first_head: int
    heads: int
    kv_head: int
    key_width: int
    first_value: int
    value_width: int


@inline
def find_work(plan: Plan, tile: int, group: int) -> Work:
    t = row(plan.tiles, tile)
    g = row(plan.groups, group)
    return Work(t[0], t[1], t[2], (t[2] - t[1]) * g[1], 0, group, g[0], g[1], g[2], g[3], g[4], g[5])


@inline
def token_and_head(w: Work, r: int) -> tuple[int, int]:
    return w.first + r // w.heads, w.first_head + r % w.heads


@inline
def copy_scaled(source: Pointer, count: int, factor: float, target: Pointer) -> None:
    """Copy `count` values, times `factor`. Up to a vector's length after them is overwritten with zeros."""
    for c in range(0, count, LANES):
        store(target + c, load(source + c, count - c) * factor)


@inline
def copy_query_run(a: AttentionArgs, w: Work, r: int, index: int, target: Pointer) -> int:
    """Copy one of the group's runs of columns from a row's query, times the softmax scale. Returns its length."""
    token, head = token_and_head(w, r)
    first = row(a.key_runs, w.group, index)[0]
    count = row(a.key_runs, w.group, index)[1]
    from_latent = max(0, min(count, a.rank - first))
    q_latent = row(a.q_latent, token, head) + w.sequence * a.q_latent_gap
    q_rope = row(a.q_rope, token, head) + w.sequence * a.q_rope_gap
    copy_scaled(q_latent + first, from_latent, a.scale, target)
    copy_scaled(q_rope + max(0, first - a.rank), count - from_latent, a.scale, target + from_latent)
    return count


# The online softmax


@inline
def clear_states(states: Pointer, rows: int, stride: int) -> None:
    for r in range(rows):
        store(states + (r * stride + ROW_MAX), splat(NO_MAX))
        for i in range(ROW_SUM, stride, LANES):
            store(states + (r * stride + i), splat(0))


@inline
def softmax_step(states: Strided, scores: Strided, rows: int, count: int, alphas: Pointer) -> None:
    """Turn a tile's scores into probabilities, update `row_max` and `row_sum`, and leave `acc`'s factors in `alphas`.

    Each stage goes through all rows before the next begins, so that their long chains of operations overlap.
    """
    first_state, state_stride = states
    first_scores, pitch = scores
    for r in range(rows):
        state = first_state + r * state_stride
        row_scores = first_scores + r * pitch
        row_max = load(state + ROW_MAX)
        for block in range(0, count, KEY_BLOCK):
            for j in range(0, KEY_BLOCK, LANES):
                row_max = maximum(row_max, load(row_scores + (block + j)))
        row_max = reduce_max(row_max)
        alphas[r] = state[ROW_MAX] - lane(row_max, 0)
        store(state + ROW_MAX, row_max)
    for r in range(0, rows, LANES):
        store(alphas + r, exp(load(alphas + r, rows - r)))
    for r in range(rows):
        state = first_state + r * state_stride
        row_scores = first_scores + r * pitch
        row_max = load(state + ROW_MAX)
        row_sum = load(state + ROW_SUM) * alphas[r]
        for block in range(0, count, KEY_BLOCK):
            for j in range(0, KEY_BLOCK, LANES):
                probs = exp(load(row_scores + (block + j)) - row_max)
                store(row_scores + (block + j), probs)
                row_sum += probs
        store(state + ROW_SUM, row_sum)


@inline
def merge_states(states: Pointer, others: Pointer, rows: int, stride: int) -> None:
    """Merge `others` into `states`. If either is empty, the result is exactly the other."""
    for r in range(rows):
        state = states + r * stride
        other = others + r * stride
        row_max = maximum(load(state + ROW_MAX), load(other + ROW_MAX))
        alpha = exp(load(state + ROW_MAX) - row_max)
        other_alpha = exp(load(other + ROW_MAX) - row_max)
        store(state + ROW_MAX, row_max)
        for i in range(ROW_SUM, stride, LANES):
            store(state + i, fma(load(other + i), other_alpha, load(state + i) * alpha))
