import pytest

from latentserve.kernels.triton.runtime import policy
from latentserve.kernels.triton.runtime.policy import CARDS, Card, TileConfig

V3, LITE = (128, policy.key_blocks(512, 64, True)), (16, policy.key_blocks(512, 64, True))
DEFAULT, LLAMA = (9, policy.key_blocks(216, 168, True)), (4, policy.key_blocks(128, 128, False))


@pytest.mark.parametrize(
    ("width", "lead_holds", "blocks"),
    [(576, 512, (512, 64)), (384, 216, (256, 128)), (26, 20, (32, 0)), (192, 0, (128, 64)), (128, 0, (128, 0))],
)
def test_two_blocks_cover_a_width(width, lead_holds, blocks):
    assert policy.split_width(width, lead_holds) == blocks


@pytest.mark.parametrize(("arch", "rows", "keys"), [(90, 64, 32), (80, 32, 32), (86, 32, 16)])
def test_the_tile_shrinks_with_the_card(arch, rows, keys):
    assert policy.paged_attention_config(CARDS[arch], 2, *V3) == TileConfig(rows, keys, num_warps=8, num_stages=5)


def test_few_heads_on_wide_rows_spend_the_memory_on_keys():
    assert policy.paged_attention_config(CARDS[90], 2, *LITE) == TileConfig(16, 64, num_warps=8, num_stages=5)


def test_a_sparse_load_has_one_more_link_to_hide():
    assert policy.paged_attention_config(CARDS[90], 2, *V3, sparse=True) == TileConfig(
        64, 32, num_warps=8, num_stages=7
    )


def test_a_card_with_room_for_one_key_tile_gives_up_the_overlap():
    assert policy.paged_attention_config(Card(86, 48 << 10), 2, *V3) == TileConfig(16, 16, num_warps=8, num_stages=3)


@pytest.mark.parametrize(("arch", "rows", "keys"), [(90, 128, 64), (80, 128, 64), (86, 64, 32)])
def test_the_expanded_tile_shrinks_with_the_card(arch, rows, keys):
    tiles = policy.expanded_attention_config(CARDS[arch], 2, 192, 128)
    assert (tiles.block_m, tiles.block_n) == (rows, keys)


@pytest.mark.parametrize(("shape", "tokens"), [(DEFAULT, 7), (V3, 1), (LLAMA, 16)])
def test_tokens_fill_the_rows_that_heads_leave(shape, tokens):
    assert policy.tokens_per_query_tile(policy.paged_attention_config(CARDS[90], 2, *shape), shape[0]) == tokens


@pytest.mark.parametrize(("outputs", "columns"), [(576, 32), (7168, 64), (49_152, 128)])
def test_a_small_matrix_gets_narrow_tiles(outputs, columns):
    assert policy.gemm_config(CARDS[90], 2, outputs, 576, gated=False).block_n == columns


@pytest.mark.parametrize(("count", "megabytes", "group"), [(10, 1, 10), (1000, 1, 256), (10, 999, 1)])
def test_groups_bound_the_scratch_but_are_never_empty(count, megabytes, group):
    assert policy.rows_within_scratch(count, megabytes << 20) == group
