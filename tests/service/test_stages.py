"""A model in several processes gives one process's bits."""

import gc
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import psutil
import pytest
import torch

from latentserve.kernels import masks
from latentserve.model.errors import ModelError
from latentserve.model.families.registry import read_model_spec
from latentserve.service.diagnostics.same_bits import agreements
from latentserve.service.engine.memory_plan import partition_layers
from latentserve.service.engine.pipeline.link import Link
from latentserve.service.engine.request import Request
from tests.conftest import shared_backend
from tests.kernels.test_cpu import NARROWER, x86_only
from tests.model.adapters import changed, nudged, trained
from tests.model.checkpoints import write_checkpoint
from tests.service.requests import alone, bits, mixed_requests, request, run, tokens
from tests.service.test_speculation import eager, grammar_for
from tests.service.test_updates import load
from tests.service.traffic import check_random_traffic


@pytest.mark.parametrize(
    ("stages", "kind", "quantization"),
    [(2, "dense", None), (3, "experts", "int4"), (3, "grouped", "int8"), (2, "hybrid", "int4")],
)
def test_stages_give_the_releases_digests(stages, kind, quantization):
    (found,) = agreements(quantization, 1, stages, [kind])
    assert found.digest == found.release


def check_traffic(folder, stages, monkeypatch):
    engine = load(folder, pipeline_parallel_size=stages, kv_cache_tokens=176, max_num_seqs=6, snapshot_gb=5e-5)
    flights, land = [], engine._collect
    engine._collect = lambda flight: flights.append(len(engine._in_flight)) or land(flight)

    def again(budget, *_):
        engine.options = replace(engine.options, max_num_batched_tokens=budget)
        engine.reset()
        return engine

    solitary = load(folder, enable_prefix_caching=False, speculative_tokens=0)
    check_random_traffic(solitary, again, monkeypatch, examples=15)
    assert (max(flights), engine.fingerprint) == (stages - 1, solitary.fingerprint)
    engine.close()


@pytest.mark.parametrize(("stages", "kind"), [(3, "gemma3_text"), (2, "qwen3_next")])
def test_random_arrivals_and_hang_ups(tmp_path, monkeypatch, stages, kind):
    check_traffic(write_checkpoint(tmp_path, kind, vocab_size=300), stages, monkeypatch)


@x86_only
def test_the_same_with_a_stage_that_is_built_for_avx2(checkpoint, monkeypatch):
    shared_backend("cpu")  # this process keeps its own build
    monkeypatch.setenv("NUMBA_CPU_NAME", NARROWER[0][0])
    monkeypatch.setenv("NUMBA_CPU_FEATURES", NARROWER[0][1])
    check_traffic(checkpoint("glm_moe_dsa"), 2, monkeypatch)


@pytest.mark.parametrize("kind", ["experts", "gemma4_text"])
def test_ties_schemas_drafts_adapters_and_updates(checkpoint, tmp_path, kind):
    trained(checkpoint(kind), tmp_path / "a", target_modules="all-linear")
    trained(checkpoint(kind), tmp_path / "b", target_modules=["embed_tokens"], modules_to_save=["lm_head"])
    options = {"lora": [f"a={tmp_path / 'a'}"], "draft_model": str(checkpoint("dense")), "max_num_batched_tokens": 64}
    one, staged = engines = [eager(load(checkpoint(kind), pipeline_parallel_size=n, **options)) for n in (1, 2)]
    tied = Request(tokens(500), 3, mask=masks.bidirectional(500, [[0, 500]]), prompt_logprobs=1)
    asked = [tied, tied, request(9, max_tokens=30, grammar=grammar_for(one)), *mixed_requests(9)]
    asked = [replace(own, adapter=["", "a", "b"][index % 3]) for index, own in enumerate(asked)]
    new = nudged(checkpoint(kind), tmp_path / "new")
    for change in (lambda own: own.load_adapter("b", tmp_path / "b"), lambda own: own.update_weights(new)):
        assert len(set(map(change, engines))) == 1
        assert list(map(bits, run(staged, asked))) == alone(one, asked)
    with pytest.raises(ModelError, match="NaN"):
        staged.update_weights(nudged(checkpoint(kind), tmp_path / "nan", torch.nan))
    assert staged.speculator.num_draft_tokens and alone(staged, asked[:4]) == alone(one, asked[:4])
    staged.close()


def test_a_fault_on_a_later_stage_changes_nothing_and_a_dropped_engine_leaves_no_process(checkpoint, tmp_path):
    before = set(psutil.Process().children())
    engine, asked = load(checkpoint("dense"), pipeline_parallel_size=2), mixed_requests(2)
    expected, folder = alone(engine, asked), tmp_path / "new"
    changed(checkpoint("dense"), folder, lambda name, own: own * (torch.nan if name == "model.norm.weight" else 1))
    with pytest.raises(ModelError, match=r"Stage 1: .*norm.weight holds NaN"):
        engine.update_weights(folder)
    assert alone(engine, asked) == expected and set(psutil.Process().children()) > before
    del engine
    gc.collect()
    assert set(psutil.Process().children()) <= before


def test_triton_on_two_cards(checkpoint):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two cards")
    one, two = (load(checkpoint("experts"), pipeline_parallel_size=n, attention_backend="triton") for n in (1, 2))
    two.warm_up()
    assert list(map(bits, run(two, asked := mixed_requests(12)))) == alone(one, asked)
    two.close()


def test_layers_are_shared_out_by_memory(tmp_path, checkpoint):
    """A layer has 112 weights, and so do the embedding and the head."""
    config = {
        "model_type": "llama",
        "hidden_size": 2,
        "num_attention_heads": 1,
        "intermediate_size": 16,
        "vocab_size": 56,
    }
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 10, "max_position_embeddings": 8}))

    def parts(*memories, folder=tmp_path):
        return list(map(str, partition_layers(read_model_spec(folder), shared_backend("cpu"), memories)))

    assert parts(1, 1) == ["the embedding and layers 0 to 4", "layers 5 to 9 and the head"]
    assert parts(1, 3, 2) == ["the embedding and layers 0 to 0", "layers 1 to 6", "layers 7 to 9 and the head"]
    with pytest.raises(ModelError, match="3 stages at most"):  # its last layers read the first ones' keys
        parts(1, 1, 1, 1, folder=checkpoint("gemma4_text"))


def test_a_lost_stage_aborts_the_transfers_between_cards():
    """NCCL needs two cards, so a mock stands for its group. The link's own connections are real."""
    store = torch.distributed.HashStore()
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda rank: Link(store, rank, 2, "127.0.0.1", torch.device("cpu")), range(2))
    first._nccl_group = Mock()
    second._heartbeat_group = Mock(**{"recv.side_effect": RuntimeError("connection reset")})
    assert first.ended.result(timeout=30) == "Stage 1 has stopped, or cannot be reached."
    first.close()
    second.close()
    first._nccl_group.abort.assert_called_once_with()
