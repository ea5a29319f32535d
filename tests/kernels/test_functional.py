"""`functional.attention` and `functional.mla`, against torch's SDPA in float64."""

import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounter
from torch._subclasses import FakeTensorMode
from torch.nn.functional import scaled_dot_product_attention

from latentserve.kernels import functional, masks
from latentserve.kernels.backend import BACKENDS, DTYPES
from tests.conftest import shared_backend
from tests.kernels.helpers import assert_near

EXAMPLES = {"reference": 60, "cpu": 150, "triton": 12}  # Triton's interpreter is slow
LONGEST = {"reference": 150, "cpu": 500, "triton": 80}


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def sdpa(query, key, value, mask=None, scale=None):
    """SDPA in float64. Like ours, it gives zeros for a query that sees no key."""
    if mask is not None:
        mask = mask.cpu() if mask.dtype == torch.bool else mask.cpu().double()
        mask = mask.expand(*query.shape[:3], key.shape[2])
    operands = (operand.cpu().double() for operand in (query, key, value))
    return scaled_dot_product_attention(*operands, mask, scale=scale, enable_gqa=True)


def expanded_mla(q_nope, q_rope, latent, k_rope, w_k, w_v, mask, scale):
    q_nope, q_rope, latent, k_rope, w_k, w_v = (x.cpu().double() for x in (q_nope, q_rope, latent, k_rope, w_k, w_v))
    k_nope = torch.einsum("bkr,hdr->bhkd", latent, w_k)
    key = torch.cat([k_nope, k_rope[:, None].expand(-1, len(w_k), -1, -1)], dim=-1)
    return sdpa(torch.cat([q_nope, q_rope], dim=-1), key, torch.einsum("bkr,hrv->bhkv", latent, w_v), mask, scale)


@st.composite
def strided(draw, shape, dtype, device, spread=1.0):
    """Random values with their axes in any order in memory, and with NaN around and between them."""
    order = draw(
        st.sampled_from([range(len(shape)), [1, 0, *range(2, len(shape))]]) | st.permutations(range(len(shape)))
    )
    steps = [draw(st.sampled_from([1, 1, 1, 2])) for _ in shape]
    margins = [draw(st.sampled_from([0, 0, 3])) for _ in shape]
    sizes = [size * step + 2 * margin for size, step, margin in zip(shape, steps, margins, strict=True)]
    whole = torch.full([sizes[axis] for axis in order], math.nan, dtype=dtype, device=device)
    parts = (slice(m, m + size * step, step) for size, step, m in zip(shape, steps, margins, strict=True))
    view = whole.permute(*np.argsort(order).tolist())[tuple(parts)]
    return view.copy_(spread * randn(*shape, seed=draw(st.integers(0, 1000))))


@st.composite
def simple_mask(draw, length):
    """A `Mask`, and what it stands for, written out from its definition."""
    q = torch.arange(length)[:, None]
    k = torch.arange(length)
    kind = draw(st.sampled_from(["causal", "window", "documents", "bidirectional", "dense"]))
    if kind == "causal":
        return masks.causal(), k <= q
    if kind == "window":
        size = draw(st.integers(1, length))
        sinks = draw(st.integers(0, 3))
        return masks.window(size, sinks), (k <= q) & ((q - k < size) | (k < sinks))
    if kind == "documents":
        starts = sorted(draw(st.sets(st.integers(0, length - 1), max_size=5)))
        document = torch.bucketize(k, torch.tensor(starts, dtype=torch.int64), right=True)
        return masks.documents(length, starts), (k <= q) & (document[:, None] == document)
    if kind == "bidirectional":
        begin = draw(st.integers(0, length - 1))
        end = draw(st.integers(begin + 1, length))
        inside = (begin <= k) & (k < end)
        return masks.bidirectional(length, [(begin, end)]), (k <= q) | (inside[:, None] & inside)
    visible = randn(length, length, seed=draw(st.integers(0, 1000))) > 0
    return masks.dense(visible.numpy()), visible


@st.composite
def composed_mask(draw, length):
    mask, visible = draw(simple_mask(length))
    for _ in range(draw(st.integers(0, 2))):
        other, other_visible = draw(simple_mask(length))
        if draw(st.booleans()):
            mask, visible = mask & other, visible & other_visible
        else:
            mask, visible = mask | other, visible | other_visible
    return mask, visible


@st.composite
def any_mask(draw, batch, heads, q_len, kv_len, device):
    """A mask in one of the forms that the functions take, and the tensor that SDPA takes for it."""
    form = draw(st.sampled_from(["mask", "mask", "list", "none", "boolean", "additive"]))
    if form == "none":
        return None, None
    if form == "mask":
        mask, visible = draw(composed_mask(kv_len))
        return mask, visible[kv_len - q_len :]
    if form == "list":
        entries, visible = zip(*(draw(composed_mask(kv_len)) for _ in range(batch)), strict=True)
        return list(entries), torch.stack(visible)[:, None, kv_len - q_len :]
    shape = [draw(st.sampled_from([size, 1])) for size in (batch, heads, q_len, kv_len)][draw(st.integers(0, 2)) :]
    values = randn(*shape, seed=draw(st.integers(0, 1000))).to(device)
    tensor = values > -0.5 if form == "boolean" else values.masked_fill(values < -1, -math.inf)
    return tensor, tensor


def lengths(data, name):
    kv_len = data.draw(st.integers(1, 70) | st.integers(1, LONGEST[name]))
    return data.draw(st.sampled_from([1, kv_len]) | st.integers(1, kv_len)), kv_len


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("name", BACKENDS)
def test_attention_equals_sdpa_in_float64(name, dtype):
    device = shared_backend(name).device

    @settings(max_examples=EXAMPLES[name])
    @given(st.data())
    def check(data):
        batch, groups, heads_per_group = (data.draw(st.integers(1, 3)) for _ in range(3))
        heads = groups * heads_per_group
        q_len, kv_len = lengths(data, name)
        width, value_width = (data.draw(st.sampled_from([1, 7, 16, 40, 64, 130])) for _ in range(2))
        query = data.draw(strided((batch, heads, q_len, width), dtype, device))
        key = data.draw(strided((batch, groups, kv_len, width), dtype, device))
        value = data.draw(strided((batch, groups, kv_len, value_width), dtype, device))
        mask, sdpa_mask = data.draw(any_mask(batch, heads, q_len, kv_len, device))
        scale = data.draw(st.sampled_from([None, 0.05]))
        actual = functional.attention(query, key, value, mask, scale=scale, backend=name)
        assert actual.dtype == dtype
        assert_near(actual, sdpa(query, key, value, sdpa_mask, scale), dtype)

    check()


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("name", BACKENDS)
def test_mla_equals_sdpa_in_float64_over_expanded_keys(name, dtype):
    device = shared_backend(name).device

    @settings(max_examples=EXAMPLES[name] // 2)
    @given(st.data())
    def check(data):
        batch = data.draw(st.integers(1, 3))
        heads = data.draw(st.sampled_from([1, 3, 4] + [35] * (name != "triton")))
        q_len, kv_len = lengths(data, name)
        nope_width, rope_width, rank, value_width = (data.draw(st.sampled_from([3, 16, 24, 70])) for _ in range(4))
        operands = (
            data.draw(strided((batch, heads, q_len, nope_width), dtype, device)),
            data.draw(strided((batch, heads, q_len, rope_width), dtype, device)),
            data.draw(strided((batch, kv_len, rank), dtype, device)),
            data.draw(strided((batch, kv_len, rope_width), dtype, device)),
            data.draw(strided((heads, nope_width, rank), dtype, device, rank**-0.5)),
            data.draw(strided((heads, rank, value_width), dtype, device, rank**-0.5)),
        )
        mask, sdpa_mask = data.draw(any_mask(batch, heads, q_len, kv_len, device))
        scale = (nope_width + rope_width) ** -0.5
        actual = functional.mla(*operands, mask, scale=scale, backend=name)
        assert actual.dtype == dtype
        assert_near(actual, expanded_mla(*operands, sdpa_mask, scale), dtype)

    check()


def qkv(batch=2, heads=4, groups=2, q_len=20, kv_len=70, width=16, dtype=torch.float32, seed=0, device="cpu"):
    shapes = (batch, heads, q_len, width), (batch, groups, kv_len, width), (batch, groups, kv_len, width)
    return [randn(*shape, dtype=dtype, seed=seed + index).to(device) for index, shape in enumerate(shapes)]


def mla_operands(batch=2, q_len=5, kv_len=40):
    shapes = (batch, 3, q_len, 8), (batch, 3, q_len, 4), (batch, kv_len, 16), (batch, kv_len, 4), (3, 8, 16), (3, 16, 6)
    return [randn(*shape, seed=seed) / 2 for seed, shape in enumerate(shapes)]


def test_soft_caps_and_sinks_follow_their_formulas(backend):
    query, key, value = qkv(groups=4)
    sinks = 2 * randn(4)
    bias = randn(20, 70)
    scores = 1.5 * torch.tanh(query.double() @ key.double().mT / 1.5) + bias
    with_sinks = torch.cat([scores, sinks.view(4, 1, 1).expand(2, 4, 20, 1)], dim=-1)
    expected = with_sinks.softmax(dim=-1)[..., :-1] @ value.double()
    query, key, value, bias, sinks = (tensor.to(backend.device) for tensor in (query, key, value, bias, sinks))
    actual = functional.attention(query, key, value, bias, scale=1, softcap=1.5, sinks=sinks, backend=backend.name)
    assert_near(actual, expected)


def test_cross_attention_may_have_more_queries_than_keys(backend):
    operands = qkv(q_len=50, kv_len=9, device=backend.device)
    assert_near(functional.attention(*operands, backend=backend.name), sdpa(*operands))


@pytest.mark.parametrize("empty", ["batch", "q_len", "kv_len"])
def test_an_empty_axis_gives_zeros_of_the_right_shape(backend, empty):
    query, key, value = qkv(**{empty: 0}, device=backend.device)
    assert torch.equal(functional.attention(query, key, value, backend=backend.name), torch.zeros_like(query))


def test_keys_that_are_shared_by_a_batch_need_no_copy():
    query, key, value = qkv()
    key, value = (tensor[:1].expand(2, -1, -1, -1) for tensor in (key, value))
    assert_near(functional.attention(query, key, value), sdpa(query, key, value))


def test_a_repeated_call_reads_its_own_tensors_and_mask():
    """Calls of one shape share their launches, whichever of their tensors are the same one."""
    causal = torch.ones(30, 30).tril().bool()
    for seed in range(3):
        x, y, z = qkv(groups=4, q_len=30, kv_len=30, seed=3 * seed)
        for operands in ((x, x, x), (x, y, z), (x, x, y), (z, y, y)):
            assert_near(functional.attention(*operands, masks.causal()), sdpa(*operands, causal))
            assert_near(functional.attention(*operands, masks.window(4)), sdpa(*operands, causal.triu(-3)))
            assert_near(functional.attention(*operands, causal.triu(-seed)), sdpa(*operands, causal.triu(-seed)))


def test_a_call_keeps_none_of_its_tensors():
    operands = qkv(kv_len=71)
    operands.append(functional.attention(*operands, masks.causal()))
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in operands]
    del operands
    assert [storage() for storage in storages] == [None] * 4


@pytest.mark.parametrize(("groups", "width"), [(2, 40), (4, 128)], ids=["grouped-query", "multi-head"])
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_a_token_has_the_same_bits_in_decode_in_any_batch_and_on_any_number_of_threads(dtype, groups, width, request):
    query, key, value = qkv(batch=3, groups=groups, q_len=900, kv_len=900, width=width, dtype=dtype)
    mask = masks.window(500, sinks=2)
    whole = functional.attention(query, key, value, mask)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(3)
    assert torch.equal(functional.attention(query, key, value, mask), whole)
    for end in (1, 385, 900):
        decoded = functional.attention(query[1:2, :, end - 1 : end], key[1:2, :, :end], value[1:2, :, :end], mask)
        assert torch.equal(decoded, whole[1:2, :, end - 1 : end])


def test_threads_may_call_at_once():
    problems = [qkv(seed=3 * seed) for seed in range(4)] * 20
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda operands: functional.attention(*operands), problems))
    for operands, result in zip(problems, results, strict=True):
        assert_near(result, sdpa(*operands))


@pytest.mark.parametrize("bias", [None, randn(20, 70), randn(2, 1, 1, 70) > 0], ids=["none", "additive", "boolean"])
def test_opcheck_passes_attention(bias):
    torch.library.opcheck(torch.ops.latentserve.attention, (*qkv(), None, bias, randn(4), None, 30.0, "auto"))


def test_opcheck_passes_mla():
    torch.library.opcheck(torch.ops.latentserve.mla, (*mla_operands(), None, None, 0.3, "auto"))


def test_a_compiled_function_is_one_graph_and_follows_its_mask_and_its_lengths():
    def both(query, key, value, latent_operands, mask):
        return functional.attention(query, key, value, mask) + 1, functional.mla(*latent_operands, mask, scale=0.3) + 1

    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    checkerboard = masks.dense(np.add.outer(np.arange(70), np.arange(70)) % 2 == 0)
    two_documents = [masks.documents(70, [starts]) for starts in (30, 60)]
    for mask, kv_len in [
        *((masks.window(5), kv_len) for kv_len in (70, 71, 72)),
        *((mask, 70) for mask in (masks.window(9), *two_documents, two_documents, checkerboard)),
    ]:
        arguments = *qkv(kv_len=kv_len), mla_operands(kv_len=kv_len), mask
        torch.testing.assert_close(compiled(*arguments), both(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize(
    "mask_for",
    [
        lambda length: masks.window(length - 20, sinks=2),
        lambda length: masks.documents(length, [length - 8]),
        lambda length: masks.dense(np.random.default_rng(0).random((length, length)) > 0.5),
    ],
    ids=["window", "documents", "dense"],
)
def test_one_compiled_graph_serves_every_length_and_batch_size(mask_for):
    torch.compiler.reset()
    counter = CompileCounter()
    compiled = torch.compile(functional.attention, fullgraph=True, dynamic=True, backend=counter)
    for step in range(3):
        arguments = *qkv(batch=5 + step, q_len=9 + step, kv_len=40 + step), mask_for(40 + step)
        assert torch.equal(compiled(*arguments), functional.attention(*arguments))
    assert counter.frame_count == 1


def test_an_exported_program_keeps_its_mask_or_is_refused():
    mask = masks.documents(70, [60])

    class Attention(torch.nn.Module):
        def forward(self, query, key, value):
            return functional.attention(query, key, value, mask)

    operands = tuple(qkv())
    assert torch.equal(torch.export.export(Attention(), operands).module()(*operands), Attention()(*operands))
    with pytest.raises(Exception, match="Export with strict=False"):
        torch.export.export(Attention(), operands, strict=True)


def test_a_call_with_fake_tensors_leaves_its_mask_fit_for_real_ones():
    operands = qkv(q_len=70)
    mask = masks.causal()
    with FakeTensorMode() as mode:
        functional.attention(*map(mode.from_tensor, operands), mask)
    assert_near(functional.attention(*operands, mask), sdpa(*operands, torch.ones(70, 70).tril().bool()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_casts_the_operands_and_not_the_bias(dtype):
    def both(query, key, value, *latent_operands):
        return functional.attention(query, key, value, bias), functional.mla(*latent_operands, scale=0.3)

    bias = randn(20, 70)
    query, key, value = qkv()
    operands = query, key, value.to(dtype), *mla_operands()  # RoPE leaves a model's queries and keys in fp32
    expected = both(*(operand.to(dtype) for operand in operands))
    with torch.autocast("cpu", dtype):
        for function in (both, torch.compile(both, fullgraph=True, backend="aot_eager")):
            torch.testing.assert_close(function(*operands), expected, rtol=0, atol=0)


def test_a_forward_mode_gradient_is_refused():
    query, key, value = qkv()
    with torch.no_grad(), pytest.raises(ValueError, match="key has a forward-mode gradient"):
        torch.func.jvp(lambda key: functional.attention(query, key, value), (key,), (key,))


def test_a_tensor_that_needs_a_gradient_is_refused(backend):
    query, key, value = qkv(device=backend.device)
    with pytest.raises(ValueError, match=r"key requires a gradient.*torch.no_grad"):
        functional.attention(query, key.requires_grad_(), value, backend=backend.name)
    with torch.no_grad():
        assert_near(functional.attention(query, key, value, backend=backend.name), sdpa(query, key, value))
    *operands, w_v = mla_operands()
    with pytest.raises(ValueError, match="w_v requires a gradient"):
        functional.mla(*operands, torch.nn.Parameter(w_v), scale=1)


QUERY, KEY, VALUE = qkv()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": QUERY[0]}, r"query has shape \[4, 20, 16\], and needs the axes \[B, H, T, D\]"),
        ({"key": KEY[..., :8]}, r"key has shape \[2, 2, 70, 8\].*D=16"),
        ({"value": VALUE[:, :, :9]}, r"value has shape \[2, 2, 9, 16\].*K=70"),
        ({"query": QUERY[:, :3]}, "3 heads cannot be shared evenly among 2"),
        ({"value": VALUE.half()}, "one type, but .* value is torch.float16"),
        ({"query": QUERY.double()}, "queries are torch.float64"),
        ({"mask": torch.ones(20, 71).bool()}, r"\[20, 71\] does not broadcast"),
        ({"mask": torch.ones(20, 70).long()}, "The mask is torch.int64"),
        ({"mask": [masks.causal()] * 3}, "3 masks for 2 batch entries"),
        ({"mask": np.ones((20, 70), bool)}, "The mask is a ndarray"),
        ({"mask": masks.dense(randn(3, 70, 70) > 0)}, "mask has 3 heads, and the queries have 4"),
        ({"mask": True}, "The mask is a bool"),
        ({"mask": masks.causal(), "key": KEY[:, :, :9], "value": VALUE[:, :, :9]}, "20 queries and 9 keys"),
        ({"sinks": randn(3)}, r"sinks has shape \[3\]"),
        ({"softcap": 0.0}, "softcap is 0.0"),
        ({"backend": "cuda"}, "Unknown backend 'cuda'"),
    ],
)
def test_bad_operands_are_refused_with_their_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        functional.attention(**{"query": QUERY, "key": KEY, "value": VALUE} | changes)
