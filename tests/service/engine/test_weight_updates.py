"""Switching a running engine to a trainer's new checkpoint or adapter."""

import copy
import gc
import shutil
import weakref
from dataclasses import replace

import pytest
import torch

from latentserve.model.encoders.encoder import EncoderInput
from latentserve.model.errors import ModelError
from latentserve.model.loader.convert import convert
from latentserve.model.weights.files import Safetensor
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.request import Completion, Request
from tests.model.adapters import changed, nudged, write_adapter
from tests.model.checkpoints import edit_json, load_oracle, oracle_logprobs, write_llama
from tests.model.encoders import write_encoder
from tests.service.requests import alone, bits, load_engine, mixed_requests, request, run, together, tokens

REQUESTS = mixed_requests(6)


def behaviour(engine):
    """Return an engine's fingerprint, and its answers to some requests."""
    return engine.fingerprint.name, together(engine, REQUESTS)


def in_bf16(source, folder):
    """Copy a checkpoint as most models are published: in bf16, but for the norms."""
    return changed(source, folder, lambda name, tensor: tensor if "norm" in name else tensor.bfloat16())


def two_adapters(model, folder):
    return [write_adapter(model, folder / str(alpha), lora_alpha=alpha)[0] for alpha in (8, 16)]


@pytest.mark.parametrize(("kind", "quantization"), [("experts", None), ("qwen3", "int8"), ("dense", "int4")])
def test_an_update_gives_a_fresh_engines_bits_and_frees_the_old_weights(checkpoint, tmp_path, kind, quantization):
    engine = load_engine(checkpoint(kind), quantization=quantization)
    before = behaviour(engine)
    old_decoder = weakref.ref(engine.decoder)
    old_memory = weakref.ref(engine.decoder.backend.arena.rest.untyped_storage())  # its last block
    new = nudged(checkpoint(kind), tmp_path / "new")
    assert engine.update_weights(new) == engine.fingerprint.name
    assert before != behaviour(engine) == behaviour(load_engine(new, quantization=quantization))
    gc.collect()
    assert old_decoder() is None and old_memory() is None


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
def test_a_converted_model_takes_its_source_and_can_go_back(tmp_path, kv_cache_dtype):
    source = write_llama(tmp_path / "llama")
    convert(str(source), tmp_path / "converted")
    engine = load_engine(tmp_path / "converted", kv_cache_dtype=kv_cache_dtype)
    before = behaviour(engine)
    new = nudged(source, tmp_path / "new")
    engine.update_weights(new)
    assert behaviour(engine) == behaviour(load_engine(new, kv_cache_dtype=kv_cache_dtype))
    engine.update_weights(tmp_path / "converted")
    assert behaviour(engine) == before


def test_running_requests_finish_on_the_old_weights_and_waiting_ones_start_on_the_new(checkpoint, tmp_path):
    engine = load_engine(checkpoint("dense"), max_num_seqs=1)
    new = nudged(checkpoint("dense"), tmp_path / "new")
    old_name = engine.fingerprint.name
    first = request(40, prompt_logprobs=0, group="one answer")
    requests = [first, replace(first), request(40, prompt_logprobs=0)]
    completions = {asked: Completion(asked) for asked in requests}
    names = {}
    for count, event in enumerate(engine.stream(requests)):
        completions[event.request].add(event)
        names[event.request] = event.fingerprint
        if count == 0:
            new_name = engine.update_weights(new)
    expected = alone(load_engine(checkpoint("dense")), requests[:2]) + alone(load_engine(new), requests[2:])
    assert list(map(bits, completions.values())) == expected
    assert expected[0] != expected[2]
    assert [names[asked] for asked in requests] == [old_name, old_name, new_name]


def test_updates_leave_nothing_in_the_cache_folder(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("latentserve.model.digest.cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr("latentserve.model.digest.MIN_CACHED_BYTES", 0)
    engine = load_engine(checkpoint("dense"))
    before = set((tmp_path / "cache").rglob("*"))
    engine.update_weights(nudged(checkpoint("dense"), tmp_path / "new"))
    engine.update_weights(write_adapter(checkpoint("dense"), tmp_path)[0])
    assert before
    assert set((tmp_path / "cache").rglob("*")) == before


def test_a_failed_update_changes_nothing(checkpoint, tmp_path):
    engine = load_engine(checkpoint("dense"))
    before = behaviour(engine)
    weights = nudged(checkpoint("dense"), tmp_path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    messages = {
        tmp_path / "cut": "model.safetensors",
        checkpoint("yarn"): "another rope",
        tmp_path / "none": "not a folder",
        nudged(checkpoint("dense"), tmp_path / "nan", torch.nan): "NaN",
    }
    for folder, message in messages.items():
        with pytest.raises(ModelError, match=message):
            engine.update_weights(folder)
    assert behaviour(engine) == before


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("at_start", [False, True])
def test_a_file_that_is_replaced_meanwhile_fails_the_load(checkpoint, tmp_path, monkeypatch, sharded, at_start):
    engine = load_engine(checkpoint("dense"))
    before = behaviour(engine)
    folder = tmp_path / "model"
    load_oracle(checkpoint("dense")).save_pretrained(folder, max_shard_size="100KB" if sharded else "1GB")
    last = max(folder.glob("*.safetensors"))
    replacement = shutil.copy(last, tmp_path / "replacement")
    read = Safetensor.read

    def read_as_a_trainer_saves(*arguments):
        if replacement.exists():
            replacement.rename(last)
        return read(*arguments)

    monkeypatch.setattr(Safetensor, "read", read_as_a_trainer_saves)
    load = load_engine if at_start else engine.update_weights
    with pytest.raises(ModelError, match=f"{last.name} changed while it was being loaded"):
        load(folder)
    assert behaviour(engine) == before


def test_the_fingerprint_covers_the_end_tokens_in_use(checkpoint, tmp_path):
    engine = load_engine(checkpoint("dense"))
    new = nudged(checkpoint("dense"), tmp_path / "new")
    edit_json(new / "generation_config.json", eos_token_id=[2, 77])
    fresh = load_engine(new)
    assert engine.update_weights(new) != fresh.fingerprint.name
    assert (engine.end_tokens, fresh.end_tokens) == ({2}, {2, 77})


def test_a_gpu_that_runs_out_of_memory_refuses_the_update(checkpoint, monkeypatch):
    def run_out(*_, **__):
        raise torch.OutOfMemoryError

    engine = load_engine(checkpoint("dense"))
    monkeypatch.setattr(engine.decoder.backend, "pack", run_out)
    with pytest.raises(ModelError, match="Memory ran out"):
        engine.update_weights(checkpoint("dense"))


# Precision


def test_one_adamw_step_at_1e_6_moves_the_logprobs_as_it_moves_the_trainers(checkpoint, tmp_path):
    ids = tokens(200)
    published = in_bf16(checkpoint("llama"), tmp_path / "published")
    engine = Engine.load(published, threads=1, kv_cache_tokens=256, enable_weight_updates=True)
    policy = copy.deepcopy(load_oracle(published))
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-6)

    def trainers_logprob():
        return policy(torch.tensor([ids])).logits[0].log_softmax(-1)[range(199), ids[1:]].sum()

    def engines_logprob():
        return sum(run(engine, [Request(ids, 0, prompt_logprobs=0)])[0].prompt_logprobs[1:])

    engines_before = engines_logprob()
    trainers_before = trainers_logprob()
    trainers_before.neg().backward()
    optimizer.step()
    policy.save_pretrained(tmp_path / "stepped")
    engine.update_weights(tmp_path / "stepped")
    assert engines_logprob() - engines_before == pytest.approx((trainers_logprob() - trainers_before).item(), rel=0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_update_is_rounded_only_if_a_flag_asks(checkpoint, tmp_path, dtype):
    finer = changed(checkpoint("dense"), tmp_path / "finer", lambda _, tensor: (1.05 * tensor).to(dtype))
    engine = load_engine(checkpoint("dense"), dtype="auto")
    before = engine.fingerprint.name
    with pytest.raises(ModelError, match=rf"{dtype} weights.*--dtype float32"):
        engine.update_weights(finer)
    assert engine.fingerprint.name == before
    assert engine.update_weights(in_bf16(finer, tmp_path / "bf16")) != before
    for flags in ({"dtype": "bfloat16"}, {"dtype": "auto", "quantization": "int8"}):
        fresh = load_engine(finer, **flags)
        assert load_engine(checkpoint("dense"), **flags).update_weights(finer) == fresh.fingerprint.name


def test_taking_updates_leaves_an_embedders_vectors_as_they_are(checkpoint, tmp_path):
    def vectors(**flags):
        engine = load_engine(checkpoint("dense"), dtype="auto", embedding_model=encoder, **flags)
        return engine.encoders["embedding"].encode([EncoderInput(tokens(9))]).tolist()

    encoder = write_encoder(tmp_path, "qwen3", {"pooling_mode": "lasttoken"})
    assert vectors() == vectors(enable_weight_updates=True)


# With LoRA adapters


@pytest.mark.parametrize(
    ("kind", "scale", "settings"),
    [
        ("dense", 2, {}),
        ("qwen2", 4, {"use_rslora": True}),
        ("llama", 3, {"alpha_pattern": {".*_proj|embed_tokens": 12}}),
    ],
)
def test_an_adapter_is_its_merged_checkpoint_and_replaces_the_last_on_the_served_one(
    checkpoint, tmp_path, kind, scale, settings
):
    adapter, merged = write_adapter(checkpoint(kind), tmp_path, scale=scale, **settings)
    engine = load_engine(checkpoint(kind), dtype="float32", lora=str(adapter))
    ids = tokens(30)
    (scored,) = run(engine, [Request(ids, 0, prompt_logprobs=0)])
    expected = oracle_logprobs(merged, ids)[range(29), ids[1:]]
    torch.testing.assert_close(torch.tensor(scored.prompt_logprobs[1:]), expected, atol=1e-3, rtol=0)
    before = behaviour(engine)
    engine.update_weights(adapter)
    assert behaviour(engine) == before
    engine.update_weights(merged)
    engine.update_weights(adapter)
    assert behaviour(engine) == behaviour(load_engine(merged, dtype="float32", lora=str(adapter))) != before


def test_a_new_checkpoint_gets_the_bare_adapter_of_the_flags_and_no_other(checkpoint, tmp_path):
    flagged, posted = two_adapters(checkpoint("dense"), tmp_path)
    new = nudged(checkpoint("dense"), tmp_path / "new")
    engine = load_engine(checkpoint("dense"), lora=str(flagged))
    fresh = load_engine(new, lora=str(flagged))
    requests = [request(20)]
    assert engine.update_weights(new) == fresh.fingerprint.name
    assert alone(engine, requests) == alone(fresh, requests) != alone(load_engine(new), requests)
    assert engine.update_weights(posted) != engine.update_weights(new) == fresh.fingerprint.name
    edit_json(flagged / "adapter_config.json", lora_alpha=3)
    with pytest.raises(ModelError, match=r"adapter of --lora .* now holds another"):
        engine.update_weights(new)
    assert engine.update_weights(flagged) == engine.update_weights(new) != fresh.fingerprint.name


@pytest.mark.parametrize("changes", [("unload", "update"), ("update", "unload"), ("replace", "update")], ids=str)
def test_a_queued_request_keeps_its_adapter_through_an_update(checkpoint, tmp_path, changes):
    first, second = two_adapters(checkpoint("dense"), tmp_path)
    new = nudged(checkpoint("dense"), tmp_path / "new")
    engine = load_engine(checkpoint("dense"), lora=[f"a={first}"], max_num_seqs=1)
    actions = {
        "unload": lambda: engine.unload_adapter("a"),
        "replace": lambda: engine.load_adapter("a", second),
        "update": lambda: engine.update_weights(new),
    }
    running = request(20, seed=1)
    adapted = request(20, adapter="a")
    plain = request(20)
    expected = alone(engine, [running, adapted]) + alone(load_engine(new), [plain])
    completions = {asked: Completion(asked) for asked in (running, adapted, plain)}
    for count, event in enumerate(engine.stream(completions)):
        completions[event.request].add(event)
        if count == 0:
            for change in changes:
                actions[change]()
    assert list(map(bits, completions.values())) == expected
