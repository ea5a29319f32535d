"""A checkpoint's MTP head gives transformers' logits, changes no bit of an answer, and stops when it does not pay."""

import functools
import json
import logging
import math
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from latentserve.model.families.registry import read_model_spec
from latentserve.service.engine import machine
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.memory_plan import mtp_weight_bytes
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.request import Request, Sampling
from latentserve.service.engine.spec_decode.ngram import NgramProposer
from latentserve.service.engine.spec_decode.speculator import StepCostModel
from latentserve.service.engine.weights.mtp import with_mtp_head
from tests.conftest import shared_backend
from tests.model.adapters import changed, nudged, write_adapter
from tests.model.checkpoints import edit_json, write_tokenizer
from tests.model.gguf_files import write_gguf
from tests.model.mtp_heads import ModelWithHead, cycling_text, transformers_head
from tests.model.steps import assert_near, load_decoder
from tests.service.command_line import run as run_command
from tests.service.engine.speculation import always_speculating, grammar_for, propose_from, without_pacing
from tests.service.requests import (
    MASKS,
    RECURRENT_MASKS,
    alone,
    bits,
    load_engine,
    mixed_requests,
    output_ids,
    request,
    run,
    together,
    tokens,
    whole_texts,
)

SETTINGS = {
    "experts": {"q_lora_rank": 20},
    "low_rank": {"first_k_dense_replace": 3},
    "glm_moe_dsa": {"indexer_types": ["full", "shared", "full"], "rms_norm_eps": 1e-6},
    "glm4_moe_lite": {"rms_norm_eps": 1e-6},
    "qwen3_next": {"mlp_only_layers": []},
}
HEAD_STEP_COST = 0.15  # in plain steps: a layer and the LM head, of a model with about a dozen layers


class Published(NamedTuple):
    oracle: ModelWithHead
    folder: Path


class HeadStep(NamedTuple):
    text: list  # the sequence's tokens
    drafts: list  # those of the head's earlier steps
    logprobs: torch.Tensor


class FixedCosts(StepCostModel):
    """A draft token's row costs what it does in a dense model on a CPU, whatever the clock says."""

    def observe(self, shape, num_seqs, num_rows, seconds):
        self._recorded_shapes.add(shape)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    @functools.cache
    def write(kind):
        folder = tmp_path_factory.mktemp(kind)
        oracle = ModelWithHead(folder / "source", kind, **SETTINGS.get(kind, {}))
        return Published(oracle, oracle.save(folder / "published"))

    return write


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return ModelWithHead(folder / "source", "low_rank", num_layers=1).train(120).save(folder / "published")


def without_tensors(source, folder, prefix):
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors")
    save_file({name: tensors[name] for name in tensors if not name.startswith(prefix)}, folder / "model.safetensors")
    return folder


def always_asking_the_head(engine):
    engine.speculator.mtp._step_cost = lambda: 0.0
    return always_speculating(engine)


def with_fixed_costs(engine):
    engine.speculator.costs = FixedCosts(12)
    engine.speculator.mtp._step_cost = lambda: HEAD_STEP_COST
    return without_pacing(engine)


def note_head_steps(engine):
    """Return a list that gets a `HeadStep` for each row that the head computes."""
    steps = []
    rows = []
    drafts = {}
    plan_mtp_step = engine.planner.plan_mtp_step
    mtp = engine.executor.runner.mtp
    predict = mtp.predict

    def note_rows(token_ids, num_drafted):
        for sequence, token_id in token_ids.items():
            drafts[sequence] = [*drafts[sequence], token_id] if num_drafted else []
        rows[:] = [(list(sequence.token_ids), drafts[sequence]) for sequence in token_ids]
        return plan_mtp_step(token_ids, num_drafted)

    def note_logprobs(*inputs):
        output = predict(*inputs)
        logprobs = output.logprobs.values.cpu().clone()
        steps.extend(HeadStep(*row, values) for row, values in zip(rows, logprobs, strict=False))
        return output

    engine.planner.plan_mtp_step = note_rows
    mtp.predict = note_logprobs
    return steps


def poison_head_cache(engine):
    mtp = engine.executor.runner.mtp
    for tensor in (*mtp.cache.tensors, mtp.page_hidden[:-1]):
        tensor.fill_(math.nan if tensor.is_floating_point() else 77)


def head_steps(engine, requests):
    """Run requests one after another, and return the head's steps for them."""
    steps = note_head_steps(always_asking_the_head(engine))
    alone(engine, requests)
    assert steps
    return steps


def assert_same_steps(actual, expected):
    """Check the head's logprobs to the bit, wherever both runs asked it."""
    known = {(*step.text, None, *step.drafts): step.logprobs for step in expected}
    pairs = [(step.logprobs, known.get((*step.text, None, *step.drafts))) for step in actual]
    assert sum(other is not None for _, other in pairs) > len(actual) / 2
    assert all(other is None or torch.equal(logprobs, other) for logprobs, other in pairs)


# The head's logits


@pytest.mark.parametrize("kind", ["experts", "glm4_moe"])
def test_the_heads_logits_are_those_of_transformers_mtp_model(published, kind):
    folder = published(kind).folder
    expected = transformers_head(folder)
    engine = load_engine(folder, dtype="float32", max_num_batched_tokens=12)
    poison_head_cache(engine)
    steps = head_steps(engine, [request(1), request(29, max_tokens=8)])
    for step in steps:
        if not step.drafts:
            assert_near(step.logprobs, expected(step.text))


@pytest.mark.parametrize(
    "kind", ["experts", "v32", "glm4_moe_lite", "glm_moe_dsa", "qwen3_5", "qwen3_5_moe_text", "qwen3_next"]
)
def test_each_familys_head_goes_on_from_its_own_draft_tokens(published, kind):
    oracle, folder = published(kind)
    steps = head_steps(load_engine(folder, dtype="float32"), [request(14, max_tokens=5)])
    assert max(len(step.drafts) for step in steps) >= 1
    for step in steps:
        assert_near(step.logprobs, oracle.head_logprobs(step.text, step.drafts)[-1])


def test_the_reference_backend_runs_the_head(published):
    oracle, folder = published("low_rank")
    engine = load_engine(folder, attention_backend="reference", dtype="float32", kv_cache_tokens=64)
    for step in head_steps(engine, [request(5, max_tokens=3)]):
        assert_near(step.logprobs, oracle.head_logprobs(step.text, step.drafts)[-1])


@pytest.mark.parametrize(("kind", "options"), [("experts", {"kv_cache_dtype": "int8"}), ("qwen3_5", {})])
def test_the_heads_logits_survive_chunks_prefix_hits_rejections_and_preemption(published, monkeypatch, kind, options):
    folder = published(kind).folder
    # The second prompt leaves the first at a page's edge, and the third is the whole of its cached pages.
    prompts = [tokens(70), tokens(32) + tokens(9, seed=1), tokens(48), tokens(31, seed=2)]
    requests = [Request(prompt, 40, ignore_eos=True) for prompt in prompts]
    plain = load_engine(folder, enable_prefix_caching=False, **options)
    expected = head_steps(plain, requests)
    texts = whole_texts(requests, alone(plain, requests))

    engine = load_engine(folder, kv_cache_tokens=10 * 16, max_num_batched_tokens=21, **options)
    poison_head_cache(engine)
    steps = note_head_steps(always_asking_the_head(engine))
    propose_from(monkeypatch, texts, error_rate=0.3)
    known = NgramProposer.propose  # it is silent at times, so that the head runs after accepted draft tokens
    monkeypatch.setattr(NgramProposer, "propose", lambda *args: known(*args) if len(args[1]) % 3 else iter(()))
    run(engine, requests[:1])
    completions = run(engine, requests)
    assert completions[1].cached_tokens and completions[2].cached_tokens
    assert engine.scheduler.stats.preemptions and engine.speculator.num_accepted_tokens
    assert_same_steps(steps, expected)


def test_a_layerwise_prefill_fills_the_heads_cache(published):
    folder = published("experts").folder
    requests = [request(80, mask="bidirectional")]
    engine = load_engine(folder, max_num_batched_tokens=8)
    poison_head_cache(engine)
    steps = note_head_steps(always_asking_the_head(engine))
    run(engine, [request(3, seed=1, max_tokens=30), *requests])  # the other's steps run between its pieces
    assert_same_steps([step for step in steps if len(step.text) > 80], head_steps(load_engine(folder), requests))


def test_pages_from_the_disk_bring_the_heads_rows(published, tmp_path):
    folder = published("experts").folder
    first = load_engine(folder, prefix_cache_dir=tmp_path)
    expected = head_steps(first, [request(40)])
    first.disk_store.flush(60)
    second = load_engine(folder, prefix_cache_dir=tmp_path)
    poison_head_cache(second)
    assert_same_steps(head_steps(second, [request(40)]), expected)
    assert second.scheduler.stats.prefix_cache_hits == 32


@pytest.mark.parametrize("kind", ["experts", "glm4_moe", "glm_moe_dsa", "qwen3_5_moe_text"])
def test_a_gguf_files_head_gives_its_sources_logits(published, tmp_path, kind):
    oracle, folder = published(kind)
    file, written = write_gguf(folder, tmp_path / "tiny.gguf")
    assert {"blk.2.nextn.eh_proj.weight", "blk.2.attn_norm.weight"} < set(written)
    for step in head_steps(load_engine(file, dtype="float32"), [request(14, max_tokens=4)]):
        assert_near(step.logprobs, oracle.head_logprobs(step.text, step.drafts)[-1])


def test_triton_runs_the_head_from_graphs_that_warm_up_captured(published, ordered_triton, monkeypatch):
    oracle, folder = published("low_rank")
    options = EngineOptions(kv_cache_tokens=64, max_model_len=32)
    engine = Engine(with_mtp_head(load_decoder(folder, ordered_triton), folder, options), None, options)
    engine.executor.capture_graphs()
    monkeypatch.setattr(ordered_triton.launch, "capture", lambda _: pytest.fail("a request waited for a capture"))
    steps = note_head_steps(always_asking_the_head(engine))
    run(engine, [request(2 + seed, seed, max_tokens=4) for seed in range(3)])  # three rows are padded to four
    assert len(steps) > 3
    for step in steps:
        assert_near(step.logprobs, oracle.head_logprobs(step.text, step.drafts)[-1])


# Answers


@pytest.mark.parametrize(
    ("kind", "options"),
    [("experts", {"quantization": "int4"}), ("v32", {}), ("qwen3_5_moe_text", {"quantization": "int8"})],
)
def test_a_head_changes_no_bit_and_no_fingerprint(published, kind, options):
    folder = published(kind).folder
    plain = load_engine(folder, speculative_method="ngram", **options)
    engine = load_engine(folder, kv_cache_tokens=320, **options)
    assert engine.decoder.mtp_head and not plain.decoder.mtp_head
    assert engine.fingerprint == plain.fingerprint
    requests = mixed_requests(12, RECURRENT_MASKS if "qwen" in kind else tuple(MASKS))
    requests += [request(9, positions=np.arange(9) * 3), request(5, max_tokens=30, grammar=grammar_for(plain))]
    steps = note_head_steps(always_asking_the_head(engine))
    assert together(engine, requests) == alone(plain, requests)
    assert len(steps) > 50 and not any(step.logprobs.isnan().any() for step in steps)


def test_a_head_of_nan_fails_nothing(published, tmp_path):
    source = published("experts").folder
    folder = changed(source, tmp_path / "nan", lambda name, tensor: tensor * math.nan if "hnorm" in name else tensor)
    engine = load_engine(folder)
    steps = note_head_steps(always_asking_the_head(engine))
    assert alone(engine, [request(5)]) == alone(load_engine(source, speculative_tokens=0), [request(5)])
    assert steps[0].logprobs.isnan().all()


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.4, seed=1)], ids=["greedy", "sampled"])
def test_a_trained_head_gives_over_1_8_tokens_a_step_on_new_text(trained, sampling):
    plain = load_engine(trained, speculative_tokens=0)
    engine = with_fixed_costs(load_engine(trained))
    for num_prompt_tokens, num_cached in ((33, 0), (32, 32), (36, 32)):
        text = cycling_text(3, 20)
        asked = Request(text[:num_prompt_tokens], 60, sampling)
        num_accepted_before = engine.speculator.num_accepted_tokens
        (answer,) = run(engine, [asked])
        assert bits(answer) == alone(plain, [asked])[0]
        assert min(answer.cached_tokens + 1, 32) == max(num_cached, 1)  # a whole prompt's last token is run again
        assert len({*asked.prompt, *output_ids(answer)}) == num_prompt_tokens + 60  # so no n-gram could propose one
        num_steps = 60 - (engine.speculator.num_accepted_tokens - num_accepted_before)
        assert 60 / num_steps > 1.8


def test_a_useless_head_costs_under_3_percent(published, monkeypatch):
    monkeypatch.setattr(NgramProposer, "propose", lambda *_: iter(()))
    engine = with_fixed_costs(load_engine(published("experts").folder))
    steps = note_head_steps(engine)
    alone(engine, [request(20, seed, max_tokens=25) for seed in range(24)])  # answers too short to learn from
    num_plain_steps = 24 * 25
    cost = len(steps) * HEAD_STEP_COST + engine.speculator.num_draft_tokens / 13  # `FixedCosts` has 13 rows to a step
    assert 0.005 < cost / num_plain_steps < 0.02  # the rest is for its keys and values
    assert steps[-1].text[:20] in [tokens(20, seed) for seed in (22, 23)]  # it is still tried


def test_a_prompt_costs_the_head_two_gemms_and_no_attention(published):
    def op_counts(**options):
        engine = load_engine(published("experts").folder, **options)
        run(engine, [request(100, max_tokens=1)])
        return engine.decoder.backend.calls

    extra = op_counts() - op_counts(speculative_method="ngram")
    assert extra.keys() <= {"embed", "norm", "linear", "write_cache", "rotate", "scatter"}
    assert extra["linear"] == 2


def test_a_head_comes_back_once_it_is_useful(trained):
    engine = with_fixed_costs(load_engine(trained))
    alone(engine, [request(20, seed, max_tokens=60, sampling=Sampling(50.0, seed=seed)) for seed in range(2)])
    assert engine.speculator.mtp.credit < 0.1
    events = list(engine.stream([Request(cycling_text(0, 7, 10), 85)]))
    assert sum(event.guessed for event in events[-20:]) > 12


# Loading


def test_a_lora_adapter_is_served_with_the_base_models_head(published, tmp_path):
    folder = published("low_rank").folder
    adapter, _ = write_adapter(without_tensors(folder, tmp_path / "headless", "model.layers.2."), tmp_path)
    requests = [request(20, adapter="tuned"), request(20)]
    plain = load_engine(folder, lora=f"tuned={adapter}", speculative_tokens=0)
    engine = load_engine(folder, lora=f"tuned={adapter}")
    steps = note_head_steps(always_asking_the_head(engine))
    assert together(engine, requests) == alone(plain, requests)
    base, tuned = steps[:2]  # a step's rows are in the order of their adapters
    assert torch.equal(base.logprobs, head_steps(load_engine(folder), requests[1:])[0].logprobs)
    assert tuned.logprobs.isfinite().all() and not torch.equal(tuned.logprobs, base.logprobs)


def test_new_weights_bring_their_own_head_or_none(published, tmp_path):
    folder = published("low_rank").folder
    headless = without_tensors(folder, tmp_path / "headless", "model.layers.2.")
    engine = load_engine(folder, enable_weight_updates=True)
    expected = alone(engine, [request(20)])

    engine.update_weights(headless)
    assert not engine.decoder.mtp_head and alone(engine, [request(20)]) == expected
    engine.update_weights(later := nudged(folder, tmp_path / "later"))
    assert_same_steps(head_steps(engine, [request(20)]), head_steps(load_engine(later), [request(20)]))

    started_without = load_engine(headless, enable_weight_updates=True)
    started_without.update_weights(folder)
    assert not started_without.decoder.mtp_head


def test_an_int4_archive_serves_with_a_head_and_without(published, tmp_path, caplog):
    caplog.set_level(logging.INFO, "latentserve")
    folder = shutil.copytree(published("low_rank").folder, tmp_path / "model")
    load_engine(folder, quantization="int4", speculative_method="ngram")
    assert load_engine(folder, quantization="int4").decoder.mtp_head
    assert caplog.text.count("Quantising the weights") == 1


def test_warm_up_runs_the_whole_head(published):
    engine = load_engine(published("experts").folder)
    steps = note_head_steps(engine)
    engine.warm_up()
    assert steps


def test_a_head_that_lacks_a_tensor_is_left_out(published, tmp_path, caplog):
    folder = without_tensors(published("qwen3_5").folder, tmp_path / "model", "mtp.fc.")
    assert not load_engine(folder).decoder.mtp_head
    assert "The MTP head is left out" in caplog.text and "eh_proj.weight" in caplog.text


def test_a_head_in_a_shard_of_its_own_is_found(published, tmp_path):
    source = published("qwen3_5").folder
    folder = shutil.copytree(source, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(source / "model.safetensors")
    shards = {name: "mtp.safetensors" if name.startswith("mtp.") else "rest.safetensors" for name in tensors}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_same_steps(head_steps(load_engine(folder), [request(5)]), head_steps(load_engine(source), [request(5)]))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"prefill_form": "expanded"}, "--prefill-form expanded"),
        ({"draft_model": "dense"}, "--draft-model takes its place"),
        ({"pipeline_parallel_size": 2}, "pipeline stages"),
    ],
)
def test_a_head_that_cannot_be_used_is_left_out_with_a_reason(published, checkpoint, caplog, options, reason):
    caplog.set_level(logging.INFO, "latentserve")
    options = {name: checkpoint(value) if name == "draft_model" else value for name, value in options.items()}
    engine = load_engine(published("experts").folder, **options)
    try:
        assert not engine.decoder.mtp_head and reason in caplog.text
        assert len(run(engine, [request(5)])[0].tokens) == 6
    finally:
        engine.close()


def test_the_memory_plan_counts_the_heads_cache(published, monkeypatch):
    folder = published("experts").folder
    monkeypatch.setattr(machine, "free_memory", lambda device: 4 * 240 * 1600)
    # A token takes 76 bytes in each of two layers. In the head it takes as much, and a 16th of 48 fp32 values.
    assert load_engine(folder, kv_cache_tokens=None).executor.runner.pages.full == 1600 // 16
    assert load_engine(folder, kv_cache_tokens=None, speculative_tokens=0).executor.runner.pages.full == 157


def test_a_dry_run_counts_a_head_that_fits(published, tmp_path, monkeypatch):
    shutil.copy(published("low_rank").folder / "config.json", tmp_path)
    write_tokenizer(tmp_path)
    edit_json(tmp_path / "config.json", hidden_size=4096, intermediate_size=8192)

    def head_size(free_bytes, *flags):
        monkeypatch.setattr(machine, "free_memory", lambda device: free_bytes)
        status, output = run_command("serve", tmp_path, "--dry-run", "--kv-cache-tokens", 64, *flags)
        assert status == 0
        return re.findall(r"MTP head, if the files have one +(.*B)", output)

    # In bf16, its MLP takes 6 * 4096 * 8192 bytes, its projection 4 * 4096 * 4096, and its attention 0.8 MB.
    assert head_size(10**9) == ["0.27 GB"]
    assert head_size(10**9, "--speculative-method", "ngram") == []
    assert head_size(9 * 10**8) == []  # the model takes 410 MB, and the head may have half of the rest


def test_a_head_that_a_quantised_checkpoint_leaves_alone_is_sized_in_16_bits(published, tmp_path):
    shutil.copy(published("qwen3_5_moe_text").folder / "config.json", tmp_path)
    sizes = []
    for left_alone in (["mtp*"], []):
        settings = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": left_alone}
        edit_json(tmp_path / "config.json", quantization_config=settings)
        sizes.append(mtp_weight_bytes(read_model_spec(tmp_path), shared_backend("cpu")))
    tensors = load_file(published("qwen3_5_moe_text").folder / "model.safetensors")
    in_head = [tensor for name, tensor in tensors.items() if name.startswith("mtp.") and tensor.ndim > 1]
    assert sizes[0] == sum(2 * tensor.numel() for tensor in in_head) > 2 * sizes[1]
