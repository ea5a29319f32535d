"""The CPU's int16 and int8 KV caches, and attention over them."""

import copy
import math
from dataclasses import replace

import pytest
import torch

from latentserve.kernels import masks
from latentserve.kernels.caches import Int8Cache, read_rows
from latentserve.kernels.cpu.attention.head_groups import HeadColumns, Strips
from latentserve.kernels.operands import Support
from tests.conftest import shared_backend
from tests.kernels.helpers import PAGE, paged_case, randn

both_types = pytest.mark.parametrize("int8", [False, True], ids=["int16", "int8"])
BF16_ROUNDING = 2**-9 / 3**0.5  # the least root-mean-square relative error of rounding to bf16


@pytest.fixture
def cpu():
    return shared_backend("cpu", "auto")


def on_integer_cache(case, int8):
    """Move a case's keys into the backend's own cache, whose other slots hold the worst codes and NaN scales."""
    rope_width = case.q_rope.shape[2]
    groups = case.groups or 1
    rank = case.cache.shape[2] // groups - rope_width
    cache = case.backend.new_grouped_cache(len(case.cache), PAGE, groups, rank, rope_width, int8)
    cache.codes.fill_(torch.iinfo(cache.codes.dtype).min)
    cache.scales.fill_(math.nan)
    case.backend.scatter(torch.cat(case.keys), case.batch().key_slots(), cache)
    return replace(case, cache=cache)


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def test_an_int16_row_has_a_norm_of_32000_in_each_latent_and_rope_key(cpu):
    cache = cpu.new_grouped_cache(1, PAGE, groups=2, rank=2, rope_width=2)
    cache.codes.fill_(9)
    rows = torch.tensor([[150.0, -200, 0, 0.9765625, 0, 0, math.nan, 1], [1.0] * 8])
    cpu.scatter(rows, torch.tensor([5, -1]), cache)
    assert cache.codes[0, :, 5].flatten()[:6].tolist() == [19_200, -25_600, 0, 32_000, 0, 0]
    assert cache.scales[0, :, 5].flatten().nan_to_num(-1).tolist() == [2**-7, 2**-15, 0, -1]
    assert (cache.codes[0, :, [4, 6, 15]] == 9).all()


def test_an_int8_row_spreads_an_outlier_over_its_block(cpu):
    cache = cpu.new_grouped_cache(1, PAGE, groups=1, rank=64, rope_width=19, int8=True)
    row = torch.zeros(1, 83)
    row[0, [1, 64, 82]] = torch.tensor([8 * 126.5, 4 * 126.5, 3])
    cpu.scatter(row, torch.tensor([0]), cache)
    assert cache.codes[0, 0, 0].tolist() == [126, -126] * 32 + [126] * 16 + [0, 0, 3]
    assert read_rows(cache, torch.tensor([0]))[0, [0, 1, 64, 82]].tolist() == [0, 8 * 126, 4 * 126, 3]


@both_types
@pytest.mark.parametrize(
    ("shape", "groups"), [((16, 512, 64), None), ((3, 21, 7), None), ((10, 64, 64), 10), ((14, 80, 136), 2)]
)
def test_attention_is_near_float64_and_has_the_same_bits_for_few_rows_and_for_many(cpu, int8, shape, groups):
    case = paged_case(cpu, [(40, 450), (1, 17)], shape, groups=groups, latent_is_key=not groups)
    case = on_integer_cache(case, int8)
    together = case.attend()
    assert relative_error(together, case.expected()[0]) < (0.02 if int8 else BF16_ROUNDING / 2)
    for first, end in (39, 40), (38, 40), (3, 8):
        alone = case.only(slice(first, end), replace(case.chunks[0], q_len=end - first, kv_len=410 + end))
        assert torch.equal(alone.attend(), together[first:end])


@both_types
@pytest.mark.parametrize(("shape", "groups"), [((4, 21, 20), 2), ((14, 80, 264), 2)])
def test_a_transposed_cache_has_the_rows_and_the_bits_of_a_plain_one(cpu, int8, shape, groups):
    case = on_integer_cache(paged_case(cpu, [(9, 131)], shape, groups=groups, latent_is_key=False), int8)
    assert case.cache.transposed
    plain = replace(copy.deepcopy(case.cache), transposed=False)
    slots = case.batch().key_slots()
    cpu.scatter(case.keys[0], slots, plain)
    assert torch.equal(read_rows(case.cache, slots), read_rows(plain, slots))
    assert torch.equal(case.attend(), replace(case, cache=plain).attend())
    with pytest.raises(ValueError, match="a transposed cache is read by whole pages"):
        case.attend(probe=case.probe(8, 24))


@both_types
def test_windows_sparse_keys_and_other_tiles(cpu, int8):
    case = on_integer_cache(paged_case(cpu, [(5, 200)]), int8)
    tolerance = 0.02 if int8 else BF16_ROUNDING / 2
    assert relative_error(case.attend(probe=case.probe(2, 24)), case.expected()[0]) < tolerance
    windowed = case.under([masks.window(70)])
    assert relative_error(windowed.attend(), windowed.expected()[0]) < tolerance
    chosen = torch.arange(0, 190, 2).int().expand(5, -1).contiguous()
    visible = torch.zeros(5, 200, dtype=torch.bool).scatter(1, chosen.long(), True)
    assert relative_error(case.attend(indices=chosen), case.expected([visible])[0]) < tolerance


@both_types
def test_skipping_the_columns_outside_a_support_changes_no_bit(cpu, int8):
    case = on_integer_cache(paged_case(cpu, [(9, 130)], (3, 300, 240)), int8)
    values = torch.arange(300) // 100 == torch.arange(3)[:, None]
    heads = torch.arange(3)[:, None]
    keys = torch.cat([values & (heads == 1), torch.arange(240) % 120 // 40 == heads], dim=1)
    case = replace(case, q_latent=case.q_latent * keys[:, :300], q_rope=case.q_rope * keys[:, 300:])
    assert torch.equal(case.attend(support=Support(keys, values)) * values, case.attend() * values)


def test_only_int8_reads_whole_hadamard_blocks():
    """These are the columns of a head of the default model."""
    head = HeadColumns(0, keys=[(72, 8), (272, 56)], values=(80, 64))
    assert Strips(216, 168, 128, uses_hadamard=False).fit(head) == HeadColumns(0, [(64, 16), (264, 64)], (80, 64))
    assert Strips(216, 168, 256, uses_hadamard=True).fit(head) == HeadColumns(0, [(64, 64), (216, 128)], (64, 128))


@both_types
@pytest.mark.parametrize("size", [1e-15, 1.0, 1e15])
def test_no_attention_sum_can_overflow_or_saturate(cpu, int8, size):
    """Each sum is at its bound: queries are parallel to the keys, and a whole tile has one column's largest code."""
    one_hot = torch.eye(576)[[0, 512]].sum(0)  # in int8, the Hadamard transform makes it flat
    signs = randn(cpu, 576).sign()
    for vector in one_hot, -one_hot, torch.ones(576), -torch.ones(576), signs:
        case = paged_case(cpu, [(1, 129)], (2, 512, 64))
        queries = torch.stack([vector, -vector])[None] / size
        case = replace(
            case, keys=[vector.expand(129, -1) * size], q_latent=queries[..., :512], q_rope=queries[..., 512:]
        )
        lse = cpu.empty(1, 2)
        actual = on_integer_cache(case, int8).attend(lse=lse)
        expected, expected_lse = case.expected()
        assert relative_error(actual.double(), expected) < (0.02 if int8 else 1e-3)
        assert relative_error(lse, expected_lse) < (0.02 if int8 else 1e-3)


def test_a_long_flat_tail_of_probabilities_is_not_rounded_away(cpu):
    """Key 0 has half the mass, and each of 7,000 others has 1 / 14,000."""
    case = paged_case(cpu, [(1, 7001)], (1, 2, 2), groups=1, latent_is_key=False)
    keys = torch.tensor([[0.0, 1, 0, 0]]).repeat(7001, 1)
    keys[0] = torch.tensor([1, 0, math.log(7000), 0])
    case = replace(case, keys=[keys], q_rope=torch.tensor([[[1.0, 0]]]), scale=1.0)
    assert on_integer_cache(case, int8=False).attend().flatten().tolist() == pytest.approx([0.5, 0.5], abs=2e-3)
    assert on_integer_cache(case, int8=True).attend().flatten().tolist() == pytest.approx([0.5, 0.5], abs=2e-2)


def test_another_backends_int8_cache_is_refused(cpu):
    case = paged_case(cpu, [(1, 1)])
    with pytest.raises(ValueError, match="laid out for another backend"):
        replace(case, cache=Int8Cache.empty(4, PAGE, 1, 20, 6, cpu.device)).attend()
