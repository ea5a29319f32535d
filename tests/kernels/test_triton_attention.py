"""How the Triton backend shares out attention's work, and that no way of sharing it changes a bit."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from latentserve.kernels import masks
from latentserve.kernels.batch import Batch, Chunk
from latentserve.kernels.triton.runtime import policy
from latentserve.model.layers.residual import HiddenStates
from latentserve.model.weights.source import DummySource
from tests.conftest import shared_backend
from tests.kernels.helpers import PAGE, check, paged_case, randn
from tests.model.checkpoints import write_checkpoint
from tests.model.steps import load_decoder

HEADS = {"deepseek-v3": (128, 512, 64, 1), "deepseek-v2-lite": (16, 512, 64, 1), "llama-3-8b": (32, 128, 128, 8)}


@pytest.fixture
def half(ordered_triton):
    """The backend in bf16, in which a prompt has tiles of its own."""
    return shared_backend("triton", "bfloat16")


def planned(backend, monkeypatch, model, lengths, mask=None, bucketed=False):
    """Run only the kernels that list a step's work. Returns attention's grid, its arguments and its list of items."""
    heads, rank, rope_width, groups = HEADS[model]
    start = backend.launch.start
    launches = {}

    def start_lists(function, grid, arguments):
        launches[function.__name__] = grid, arguments
        if function.__name__.startswith(("list", "schedule")):
            start(function, grid, arguments)

    chunks = [Chunk(q_len, kv_len, [0] * -(-kv_len // PAGE), mask or masks.causal()) for q_len, kv_len in lengths]
    batch = replace(Batch.build(backend, chunks, PAGE), bucketed=bucketed)
    queries = backend.empty(len(batch.slots), heads, rank + rope_width)
    cache = backend.new_cache(1, PAGE, groups * (rank + rope_width))
    with monkeypatch.context() as patch:
        patch.setattr(backend.launch, "start", start_lists)
        backend.attend_grouped(
            queries[..., :rank] if groups == 1 else None, queries[..., rank:], cache, batch, 1, groups
        )
    (programs,), arguments = launches["attend_kernel"]
    count = arguments["items"][0, 0].item()
    return programs, arguments, arguments["items"][1 : 1 + count].tolist()


@pytest.mark.parametrize(
    ("model", "long_splits", "short_splits", "turns"),
    [("deepseek-v3", 65, 1, 256), ("deepseek-v2-lite", 129, 2, 255), ("llama-3-8b", 33, 1, 768)],
)
def test_triton_gives_a_skewed_batch_only_the_work_that_it_has(
    half, monkeypatch, model, long_splits, short_splits, turns
):
    monkeypatch.setattr(half.launch, "card", policy.CARDS[90])  # the counts were worked out for its tiles
    programs, arguments, items = planned(half, monkeypatch, model, [(1, 33_000)] + [(1, 500)] * 63, bucketed=True)
    assert Counter(tile for tile, *_ in items) == {0: long_splits} | dict.fromkeys(range(1, 64), short_splits)
    assert len(items) * arguments["G"] * arguments["BLOCKS"] == turns
    assert programs == 2 * half.launch.card.multiprocessors


def test_triton_lists_no_split_that_a_window_hides(half, monkeypatch):
    _, _, items = planned(half, monkeypatch, "deepseek-v3", [(1, 9000)], masks.window(100, sinks=4))
    assert items == [[0, 0, 1, 0], [0, 1, 2, 1]]  # the sinks' split and the window's


def test_triton_keeps_tiles_whole_if_they_fill_the_card_or_the_scratch_is_full(half, monkeypatch):
    _, _, items = planned(half, monkeypatch, "llama-3-8b", [(1, 1100)] * 32)
    assert items == [[tile, 0, 2, -1] for tile in reversed(range(32))]

    monkeypatch.setattr(policy, "SCRATCH_BYTES", 3 * 32 * 128 * 2)  # three slots
    _, arguments, items = planned(half, monkeypatch, "llama-3-8b", [(1, 1100)] * 2)
    assert items == [[1, 0, 1, 0], [1, 1, 2, 1], [0, 0, 2, -1]]
    assert arguments["first_own_row"] == 3 * 32


def test_triton_lists_a_steps_work_once_for_each_mask(ordered_triton, monkeypatch):
    case = paged_case(ordered_triton, [(2, 20), (1, 9)])
    batch = Batch.build(ordered_triton, case.chunks, PAGE, [None, 5])
    expected = [case.attend(window) for window in (None, 5)] * 2

    def layers(_, batch):
        operands = case.q_latent, case.q_rope, case.cache, batch, case.scale
        return [ordered_triton.attend(*operands, window=window) for window in (None, 5) * 2]

    start = ordered_triton.launch.start
    launches = Counter()
    monkeypatch.setattr(
        ordered_triton.launch, "start", lambda *launch: launches.update([launch[0].__name__]) or start(*launch)
    )
    for steps in (1, 2):
        assert all(map(torch.equal, ordered_triton.step(layers, batch.slots, batch), expected))
        names = "list_tiles_kernel", "list_splits_kernel", "schedule_kernel", "attend_kernel"
        assert [launches[name] / steps for name in names] == [1, 2, 2, 4]


@pytest.mark.parametrize(("shape", "groups", "keys"), [((3, 20, 6), 1, 600), ((8, 16, 16), 2, 2100)], ids=str)
def test_triton_gives_a_token_the_same_bits_whole_or_divided_in_a_prompt_or_in_decode(
    half, monkeypatch, shape, groups, keys
):
    case = paged_case(half, [(1, 40), (17, keys)], shape, torch.bfloat16, groups=groups, latent_is_key=groups == 1)
    case = replace(case, q_rope=case.q_rope.float(), q_latent=case.q_latent.float() if groups == 1 else None)
    case = case.under([masks.causal(), masks.window(keys - 70, sinks=2)])
    sinks = {"sink_logits": randn(half, shape[0])} if groups > 1 else {}
    decoded = case.only(slice(17, 18), replace(case.chunks[1], q_len=1)).attend(**sinks)
    divided = case.attend(**sinks)
    monkeypatch.setattr(policy, "SHARES_OF_A_STEP", 1)
    assert torch.equal(case.attend(**sinks), divided)
    assert torch.equal(divided[17], decoded[0])


@pytest.mark.parametrize("shares", [1, 256], ids=["whole", "divided"])
def test_triton_programs_take_several_turns(ordered_triton, monkeypatch, shares):
    monkeypatch.setattr(policy, "SHARES_OF_A_STEP", shares)
    monkeypatch.setattr(ordered_triton.launch, "card", replace(ordered_triton.launch.card, multiprocessors=1))
    case = paged_case(ordered_triton, [(1, 300), (0, 5), (18, 530)], groups=3)
    check(case.under([masks.causal(), masks.causal(), masks.window(280, sinks=2)]))


def test_triton_gives_the_same_bits_beside_a_dense_mask(half):
    case = paged_case(half, [(9, 9), (20, 150)], (8, 16, 16), torch.bfloat16, groups=2, latent_is_key=False)
    beside = case.under([masks.dense(np.random.default_rng(0).random((9, 9)) < 0.5), masks.causal()])
    assert beside.batch().bias
    check(beside)
    assert torch.equal(beside.attend(out=half.empty(29, 8, 16))[9:], case.attend(out=half.empty(29, 8, 16))[9:])


def test_a_llama_layer_takes_twelve_triton_launches_in_decode(half, tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path, "llama", num_hidden_layers=1)
    config = json.loads((folder / "config.json").read_text())
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    (folder / "config.json").write_text(json.dumps(config | heads | {"hidden_size": 4096, "intermediate_size": 4096}))
    monkeypatch.setattr(DummySource, "values", lambda _, name, *shape, index=None: torch.empty(shape, dtype=half.dtype))
    decoder = load_decoder(folder, half, dummy=True)
    (layer,), (cache,) = decoder.layers, decoder.new_cache(1, PAGE)
    batch = Batch.build(half, [Chunk(1, 5, [0])] * 8, PAGE)
    launches = []
    monkeypatch.setattr(half.launch, "start", lambda function, *_: launches.append(function.__name__))
    with half.launch.one_step():
        for _ in range(2):  # the first layer also lists the step's work
            launches.clear()
            layer.forward(half, HiddenStates(half.empty(8, 4096)), batch, cache)
    assert len(launches) == 12, launches
