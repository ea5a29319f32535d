from dataclasses import replace
from itertools import product

import pytest

from latentserve.kernels.triton.runtime import policy
from latentserve.kernels.triton.runtime.policy import CARDS, Card, GemmShape, TileConfig

V3, LITE = (128, policy.key_blocks(512, 64, True)), (16, policy.key_blocks(512, 64, True))
DEFAULT, LLAMA = (9, policy.key_blocks(216, 168, True)), (4, policy.key_blocks(128, 128, False))


@pytest.mark.parametrize(
    ("width", "lead_holds", "blocks"),
    [(576, 512, (512, 64)), (384, 216, (256, 128)), (26, 20, (32, 0)), (192, 0, (128, 64)), (128, 0, (128, 0))],
)
def test_two_blocks_cover_a_width(width, lead_holds, blocks):
    assert policy.split_width(width, lead_holds) == blocks


@pytest.mark.parametrize(
    ("arch", "rows", "keys", "stages"), [(90, 64, 64, 3), (80, 32, 32, 5), (86, 32, 16, 5)], ids=str
)
def test_the_tile_shrinks_with_the_card(arch, rows, keys, stages):
    assert policy.paged_attention_config(CARDS[arch], 2, *V3) == TileConfig(rows, keys, num_warps=8, num_stages=stages)


def test_few_heads_on_wide_rows_spend_the_memory_on_keys():
    assert policy.paged_attention_config(CARDS[90], 2, *LITE) == TileConfig(16, 64, num_warps=8, num_stages=5)


def test_a_sparse_load_has_one_more_link_to_hide():
    assert policy.paged_attention_config(CARDS[80], 2, *V3, sparse=True).num_stages == 7


def test_a_card_with_room_for_one_key_tile_gives_up_the_overlap():
    assert policy.paged_attention_config(Card(86, 48 << 10), 2, *V3) == TileConfig(16, 16, num_warps=8, num_stages=3)


@pytest.mark.parametrize(("arch", "rows", "keys"), [(90, 128, 64), (80, 128, 64), (86, 128, 32)])
def test_the_expanded_tile_shrinks_with_the_card(arch, rows, keys):
    tiles = policy.expanded_attention_config(CARDS[arch], 2, 192, 128)
    assert (tiles.block_m, tiles.block_n) == (rows, keys)


def tiling(card, shape, **step):
    return policy.paged_tiling(policy.paged_attention_config(card, 2, *shape, **step), *shape)


@pytest.mark.parametrize(
    ("shape", "in_decode", "in_a_prompt", "split"),
    [(DEFAULT, 7, 7, 256), (V3, 1, 1, 512), (LITE, 1, 2, 256), (LLAMA, 16, 32, 1024)],
)
def test_tokens_fill_the_rows_that_heads_leave(shape, in_decode, in_a_prompt, split):
    decode, prompt = (tiling(CARDS[90], shape, prompt=prompt) for prompt in (False, True))
    assert (decode.q_tile, prompt.q_tile, decode.split) == (in_decode, in_a_prompt, split)


@pytest.mark.parametrize("arch", CARDS)
def test_no_step_changes_the_key_tiles_the_splits_or_the_instructions(arch):
    card = CARDS[arch]
    for heads, width, is_mla in product([1, 4, 16, 128], [16, 64, 96, 128, 256, 512], [False, True]):
        shape = heads, policy.key_blocks(width, 64 if is_mla else width, is_mla)
        steps = [{}, {"prompt": True}, {"biased": True}, {"prompt": True, "biased": True}]
        configs = [policy.paged_attention_config(card, 2, *shape, **step) for step in steps]
        assert len({card.has_wgmma and config.block_m >= 64 for config in configs}) == 1
        assert len({policy.paged_tiling(config, *shape)[1:] for config in configs}) == 1


@pytest.mark.parametrize(
    ("outputs", "tokens", "phase"),
    [(4096, 16, "decode"), (4096, 17, "batch"), (4096, 511, "batch"), (4096, 512, "prompt"), (128_256, 129, "prompt")],
)
def test_a_gemm_takes_large_tiles_once_they_give_half_of_the_card_work(outputs, tokens, phase):
    assert policy.linear_phase(CARDS[90], GemmShape(2, outputs, 4096), tokens) == phase


@pytest.mark.parametrize(("tokens", "phase"), [(256, "decode"), (257, "batch"), (2048, "batch"), (2049, "prompt")])
def test_experts_take_tiles_by_their_share_of_the_rows(tokens, phase):
    assert policy.experts_phase(GemmShape(2, 2048, 7168), assignments=8 * tokens, experts=256) == phase


@pytest.mark.parametrize(
    ("shape", "splits"),
    [
        (GemmShape(2, 576, 7168), (7, 1024)),
        (GemmShape(2, 2048, 4096), (4, 1024)),
        (GemmShape(2, 4096, 14_336), (1, 14_336)),
        (GemmShape(2, 4096, 14_336, bits=4), (8, 1792)),
        (GemmShape(2, 576, 7168, gated=True), (1, 7168)),
    ],
)
def test_only_a_narrow_matrix_is_split(shape, splits):
    assert policy.split_k(shape) == splits


def test_a_sweep_can_put_any_tiles_in_the_place_of_a_row():
    card = replace(CARDS[86], trial=("GEMM, prompt", TileConfig(32, 512, 16)))
    assert policy.linear_config(card, GemmShape(2, 4096, 4096), "prompt") == TileConfig(32, 512, 16)
    assert policy.linear_config(card, GemmShape(2, 4096, 4096), "batch") == TileConfig(64, 64, 64, num_stages=3)


@pytest.mark.parametrize(("count", "megabytes", "group"), [(10, 1, 10), (1000, 1, 256), (10, 999, 1)])
def test_groups_bound_the_scratch_but_are_never_empty(count, megabytes, group):
    assert policy.rows_within_scratch(count, megabytes << 20) == group
