"""`&`, `|`, `from_function` and a mask's picture, against plain boolean arrays."""

import operator
import re
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import and_masks, create_mask

from latentserve.kernels import mask_mod, masks
from latentserve.kernels.batch import Batch, Chunk
from latentserve.kernels.mask_picture import tile_kinds
from latentserve.kernels.operands import FULL, PARTIAL, SKIPPED, Seats

GENERATED = 14  # more than any window here, so that each has slid past the prompt
HEADS = 2


def with_generated(prompt):
    """Extend [H, n, n]: a generated token sees what the last prompt token sees, and the tokens since."""
    heads, length, _ = prompt.shape
    seen = np.tile(np.tri(length + GENERATED, dtype=bool), (heads, 1, 1))
    seen[:, :length, :length] = prompt
    seen[:, length:, :length] = prompt[:, -1:]
    return seen


def random_leaf(random, length):
    """Return a mask, and its array over the prompt and the generated tokens, made without it."""
    query, key = np.indices((length, length))
    match random.choice(["causal", "window", "window", "window", "documents", "span", "rows", "dense", "heads"]):
        case "causal":
            return masks.causal(), np.tri(length + GENERATED, dtype=bool)[None]
        case "window":
            size, sinks = random.integers([1, 0], [7, 6]).tolist()
            query, key = np.indices((length + GENERATED,) * 2)
            return masks.window(size, sinks), ((key <= query) & ((query - key < size) | (key < sinks)))[None]
        case "documents":
            begins = random.random(length) < 0.3
            document = begins.cumsum()
            mask = masks.documents(length, np.flatnonzero(begins))
            prompt = (key <= query) & (document[query] == document[key])
        case "span":
            begin, end = np.sort(random.choice(length + 1, 2, replace=False))
            mask = masks.bidirectional(length, [(begin, end)])
            prompt = (key <= query) | ((begin <= query) & (key < end))
        case "rows":
            start, end = np.sort(random.integers(0, length + 1, (2, length)), axis=0)
            mask = masks.rows(start, end)
            prompt = (start <= query) & (query < end)
        case kind:
            prompt = random.random((HEADS if kind == "heads" else 1, length, length)) < 0.6
            mask = masks.dense(prompt)
    return mask, with_generated(prompt.reshape(-1, length, length))


def random_mask(random, length, depth=3):
    if depth == 0 or random.random() < 0.2:
        return random_leaf(random, length)
    operation = random.choice([operator.and_, operator.or_])
    first, first_seen = random_mask(random, length, depth - 1)
    second, second_seen = random_mask(random, length, depth - 1)
    return operation(first, second), operation(first_seen, second_seen)


def two_vectors_can_say(seen):
    runs = np.diff(seen[0].astype(int), axis=0, prepend=0).clip(min=0).sum(axis=0)
    return (seen == seen[0]).all() and (runs <= 1).all()


@pytest.mark.parametrize("seed", range(4))
def test_composed_masks_equal_composed_arrays(seed):
    random = np.random.default_rng(seed)
    for _ in range(300):
        length = int(random.integers(1, 10))
        mask, seen = random_mask(random, length, depth=random.integers(1, 4))
        total = length + GENERATED
        num_keys = random.integers(1, total + 1)
        first_row = random.integers(num_keys)
        assert (mask.visible(0, total) == seen).all()
        assert (mask.visible(first_row, num_keys) == seen[:, first_row:num_keys, :num_keys]).all()
        assert mask.form == ("2-vec" if two_vectors_can_say(seen) else "dense")
        assert mask.length in (0, length)
        cuts = [point for point in range(total + 1) if not seen[:, :point, point:].any()]
        assert sorted({mask.cut_before(point) for point in range(total + 1)}) == cuts
        if mask.document_starts is not None:
            document = np.isin(np.arange(total), list(mask.document_starts)).cumsum()
            assert (seen == np.tril(document[:, None] == document)).all()


@pytest.mark.parametrize("length", [2, 3, 5])
def test_masks_share_a_cache_key_only_while_their_tokens_see_the_same(length):
    random = np.random.default_rng(length)
    seen_by_key = {}
    shared = 0
    for _ in range(500):
        mask, seen = random_mask(random, length, depth=2)
        chain = ()
        for first, last in pairwise(sorted({mask.cut_after(point) for point in range(0, length + GENERATED, 2)})):
            chain += (last, mask.cache_key(first, last))
            shared += chain in seen_by_key
            assert (seen_by_key.setdefault(chain, seen[:, :last, :last]) == seen[:, :last, :last]).all()
    assert shared > 500


def test_lay_out_gives_composed_masks_their_rows_past_the_prompt(backend):
    random = np.random.default_rng(0)
    drawn = (random_mask(random, 9, depth=2) for _ in range(100))
    cases = [(mask, seen[0]) for mask, seen in drawn if mask.form == "2-vec" and mask.window and mask.length][:4]
    total = 9 + GENERATED

    def ints(values):
        return torch.tensor(np.array(values), dtype=torch.int32, device=backend.device)

    seats = Seats(
        pages=ints([[0, 0]] * 4),
        read_only=ints([0] * 4),
        window=ints([mask.window for mask, _ in cases]),
        sinks=ints([mask.sinks for mask, _ in cases]),
        mask_length=ints([9] * 4),
        mask_rows=ints([np.stack([mask.end, mask.start], axis=1) for mask, _ in cases]),
    )
    batch = Batch.build(backend, [Chunk(total, total, [0, 0])] * 4, 16)
    backend.lay_out(seats, ints(range(4)), batch)
    for (_, seen), (rows, keys) in zip(cases, batch.spans(), strict=True):
        end, start = batch.visible_rows[None][keys].T.cpu().numpy()
        row = np.arange(rows.start, rows.stop)[:, None]
        assert (seen == ((start <= row) & (row < end))).all()


def peak_bytes(build):
    tracemalloc.start()
    try:
        return build(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_two_vectors_compose_and_draw_in_linear_memory():
    length = 100_000
    packed = masks.documents(length, range(0, length, 1000))
    spans = masks.bidirectional(length, [(10, 500)])
    picture, peak = peak_bytes(lambda: ((masks.window(64, 4) & packed | spans) & packed).to_svg())
    assert "2-vec, 100000 tokens" in picture
    assert peak < 300 * length


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: masks.documents(4, [2]) & masks.documents(5, [2]), "length is 4 in one mask and 5"),
        (lambda: masks.dense(np.eye(4).reshape(4, 2, 2)) | masks.dense([np.eye(2), np.tri(2)]), "4 heads.* 2 in"),
        (lambda: masks.window(4, 10**9) & masks.window(8), "sinks is 1000000000"),
        (lambda: masks.window(2.5), "size is 2.5"),
        (lambda: masks.documents(4, [1.5]), "starts holds values of type float64"),
        (lambda: masks.bidirectional(4, [(0, 1.5)]), "spans holds values of type float64"),
        (lambda: masks.key_limits(4, [1.5]), "limits holds values of type float64"),
        (lambda: masks.rows([[0, 1], [0, 1]], [[2, 2], [2, 2]]), r"start has shape \[2, 2\]"),
        (lambda: masks.from_function(lambda b, h, q, kv: q >= kv, 0), "length is 0"),
        (lambda: masks.from_function(lambda b, h, q, kv: q - kv, 4), "returns torch.int64"),
        (lambda: masks.from_function(lambda b, h, q, kv: True, 4), "returns bool"),
        (lambda: masks.from_function(lambda b, h, q, kv: (q >= kv) | (h > 5), 4), "heads is needed"),
    ],
)
def test_what_cannot_be_built_is_refused(build, message):
    with pytest.raises(masks.MaskError, match=message):
        build()


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint64])
def test_rows_take_integers_of_any_width(dtype):
    mask = masks.rows(np.arange(5, dtype=dtype), np.full(5, 5, dtype))
    assert (mask.visible(0, 7) == np.tri(7)).all()


def test_a_dense_mask_does_not_change_with_its_array():
    visible = np.array([[1, 0, 0], [0, 1, 0], [1, 0, 1]], bool)
    expected = visible.copy()
    mask = masks.dense(visible)
    visible[:] = True
    assert (mask.visible(0, 3) == expected).all()


DOCUMENT = torch.tensor([[0] * 9 + [1] * 14, [0] * 3 + [1] * 10 + [2] * 10])
WINDOWS = torch.tensor([2, 5, 9])


def causal(b, h, q, kv):
    return q >= kv


@pytest.mark.parametrize(
    ("function", "form"),
    [
        (causal, "2-vec"),
        (lambda b, h, q, kv: b >= 0, "2-vec"),
        (lambda b, h, q, kv: kv % 3 == 0, "2-vec"),
        (lambda b, h, q, kv: (q - kv).abs() < 4, "2-vec"),
        (and_masks(causal, lambda b, h, q, kv: DOCUMENT[b][q] == DOCUMENT[b, kv]), "2-vec"),
        (lambda b, h, q, kv: (q >= kv) & (h < 3), "2-vec"),
        (lambda b, h, q, kv: (q >= kv) & (q - kv < WINDOWS[h]), "dense"),
        (lambda b, h, q, kv: (q >= kv) | ((kv == 22) & (q == 0)), "dense"),
    ],
)
def test_a_mask_mod_gives_flex_attentions_mask(function, form, monkeypatch):
    monkeypatch.setattr(mask_mod, "BLOCK_PAIRS", 150)
    mask = masks.from_function(function, 23, heads=3, batch=1)
    expected = create_mask(function, 2, 3, 23, 23, "cpu")[1].numpy()
    assert (mask.visible(0, 23 + GENERATED) == with_generated(expected)).all()
    assert mask.form == form


def test_a_mask_mod_that_two_vectors_can_say_is_never_written_out():
    length = 4096
    masks.from_function(causal, 1)  # its imports take memory too
    mask, peak = peak_bytes(lambda: masks.from_function(lambda b, h, q, kv: (q >= kv) & (q < kv + 100), length))
    assert (mask.start[7], mask.end[7]) == (7, 107)
    assert peak < length**2 / 4


def test_tiles_are_classified_by_the_exact_mask():
    random = np.random.default_rng(0)
    for _ in range(100):
        mask, seen = random_mask(random, 9, depth=1)
        q_tile, kv_tile, first_row = random.integers(1, 6, 3)
        for row, kinds in zip(
            range(first_row, 12, q_tile), tile_kinds(mask, first_row, 12, q_tile, kv_tile), strict=True
        ):
            tiles = np.split(seen[:, row : min(row + q_tile, 12), :12], range(kv_tile, 12, kv_tile), axis=2)
            assert kinds == [FULL if tile.all() else PARTIAL if tile.any() else SKIPPED for tile in tiles]


def test_a_mask_describes_and_draws_itself():
    assert repr(masks.causal()) == "<Mask: 2-vec, any length, causal>"
    assert repr(masks.window(4, 1) & masks.documents(9, [3])) == "<Mask: 2-vec, 9 tokens, window=4, sinks=1>"
    by_head = masks.dense([np.eye(2), np.tri(2)])
    assert repr(by_head) == "<Mask: dense, 2 tokens, 2 heads>"
    cells = [re.findall(r"M(\d+ \d+)", path) for path in re.findall("<path.*", by_head._repr_svg_())]
    assert cells == [["0 0", "10 10"], ["0 10"], ["10 0"]]
