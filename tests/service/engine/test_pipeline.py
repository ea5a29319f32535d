"""Pipeline parallelism: a model in several processes gives one process's bits."""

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
from tests.kernels.processors import NARROWER, x86_only
from tests.model.adapters import changed, nudged, trained
from tests.model.checkpoints import write_checkpoint
from tests.service.engine.speculation import always_speculating, grammar_for
from tests.service.engine.traffic import check_random_traffic
from tests.service.requests import alone, load_engine, mixed_requests, request, together, tokens


@pytest.mark.parametrize(
    ("stages", "kind", "quantization"),
    [(2, "dense", None), (3, "experts", "int4"), (3, "grouped", "int8"), (2, "hybrid", "int4")],
)
def test_stages_give_the_releases_digests(stages, kind, quantization):
    (found,) = agreements(quantization, 1, stages, [kind])
    assert found.digest == found.release


def check_traffic(folder, stages, monkeypatch):
    """Check random traffic on a pipeline, and that every stage had a step at some time."""
    engine = load_engine(folder, pipeline_parallel_size=stages, kv_cache_tokens=176, max_num_seqs=6, snapshot_gb=5e-5)
    next_result = engine.executor.next_result
    others_in_flight = []

    def count_and_wait():
        others_in_flight.append(len(engine._in_flight))
        return next_result()

    def reset_with_budget(budget, *_):
        engine.options = replace(engine.options, max_num_batched_tokens=budget)
        engine.reset()
        return engine

    engine.executor.next_result = count_and_wait
    plain = load_engine(folder, enable_prefix_caching=False, speculative_tokens=0)
    check_random_traffic(plain, reset_with_budget, monkeypatch, examples=15)
    assert max(others_in_flight) == stages - 1
    assert engine.fingerprint == plain.fingerprint
    engine.close()


@pytest.mark.parametrize(("stages", "kind"), [(3, "gemma3_text"), (2, "qwen3_next")])
def test_random_arrivals_and_hang_ups(tmp_path, monkeypatch, stages, kind):
    check_traffic(write_checkpoint(tmp_path, kind, vocab_size=300), stages, monkeypatch)


@x86_only
def test_random_traffic_with_a_stage_that_is_built_for_avx2(checkpoint, monkeypatch):
    shared_backend("cpu")  # this process keeps its own build
    processor, features = NARROWER[0]
    monkeypatch.setenv("NUMBA_CPU_NAME", processor)
    monkeypatch.setenv("NUMBA_CPU_FEATURES", features)
    check_traffic(checkpoint("glm_moe_dsa"), 2, monkeypatch)


@pytest.mark.parametrize("kind", ["experts", "gemma4_text"])
def test_layerwise_prefill_grammars_a_draft_model_lora_and_updates(checkpoint, tmp_path, kind):
    trained(checkpoint(kind), tmp_path / "a", target_modules="all-linear")
    trained(checkpoint(kind), tmp_path / "b", target_modules=["embed_tokens"], modules_to_save=["lm_head"])
    options = {"lora": [f"a={tmp_path / 'a'}"], "draft_model": str(checkpoint("dense")), "max_num_batched_tokens": 64}
    single = always_speculating(load_engine(checkpoint(kind), **options))
    staged = always_speculating(load_engine(checkpoint(kind), pipeline_parallel_size=2, **options))
    spanned = Request(tokens(500), 3, mask=masks.bidirectional(500, [[0, 500]]), prompt_logprobs=1)
    spanned = replace(spanned, return_hidden_states=True, return_prompt_ranks=True)
    requests = [spanned, spanned, request(9, max_tokens=30, grammar=grammar_for(single)), *mixed_requests(9)]
    requests = [replace(asked, adapter=["", "a", "b"][index % 3]) for index, asked in enumerate(requests)]

    assert staged.load_adapter("b", tmp_path / "b") == single.load_adapter("b", tmp_path / "b")
    assert together(staged, requests) == alone(single, requests)
    new = nudged(checkpoint(kind), tmp_path / "new")
    assert staged.update_weights(new) == single.update_weights(new)
    assert together(staged, requests) == alone(single, requests)
    with pytest.raises(ModelError, match="NaN"):
        staged.update_weights(nudged(checkpoint(kind), tmp_path / "nan", torch.nan))
    assert alone(staged, requests[:4]) == alone(single, requests[:4])
    assert staged.speculator.num_draft_tokens
    staged.close()


def test_a_fault_on_a_later_stage_changes_nothing_and_a_dropped_engine_leaves_no_process(checkpoint, tmp_path):
    children_before = set(psutil.Process().children())
    engine = load_engine(checkpoint("dense"), pipeline_parallel_size=2)
    requests = mixed_requests(2)
    expected = alone(engine, requests)
    broken = changed(
        checkpoint("dense"),
        tmp_path / "new",
        lambda name, tensor: tensor * torch.nan if name == "model.norm.weight" else tensor,
    )
    with pytest.raises(ModelError, match=r"Stage 1: .*norm.weight holds NaN"):
        engine.update_weights(broken)
    assert alone(engine, requests) == expected
    assert set(psutil.Process().children()) > children_before
    del engine
    gc.collect()
    assert set(psutil.Process().children()) <= children_before


def test_triton_on_two_cards(checkpoint):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two cards")
    single = load_engine(checkpoint("experts"), attention_backend="triton")
    staged = load_engine(checkpoint("experts"), attention_backend="triton", pipeline_parallel_size=2)
    staged.warm_up()
    requests = mixed_requests(12)
    assert together(staged, requests) == alone(single, requests)
    staged.close()


def test_layers_are_shared_out_by_memory(tmp_path, checkpoint):
    """A layer has 112 weights, and so do the embedding and the head."""
    config = {
        "model_type": "llama",
        "hidden_size": 2,
        "num_attention_heads": 1,
        "intermediate_size": 16,
        "vocab_size": 56,
        "num_hidden_layers": 10,
        "max_position_embeddings": 8,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))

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
