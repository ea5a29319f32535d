import gc
import shutil
import weakref
from dataclasses import replace

import pytest
import torch

from latentserve.model.errors import ModelError
from latentserve.model.loader.convert import convert
from latentserve.model.weights.files import Safetensor
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.request import Completion, Request
from tests.model.adapters import nudged, write_adapter
from tests.model.checkpoints import edit_json, load_oracle, oracle_logprobs, write_llama
from tests.service.requests import alone, bits, mixed_requests, request, run, tokens

REQUESTS = mixed_requests(6)


def load(folder, **options):
    return Engine.load(str(folder), **{"threads": 1, "dtype": "bfloat16", "kv_cache_tokens": 2048} | options)


def state(engine):
    return engine.fingerprint.name, list(map(bits, run(engine, REQUESTS)))


@pytest.mark.parametrize(("kind", "quantization"), [("experts", None), ("qwen3", "int8"), ("dense", "int4")])
def test_an_update_gives_a_fresh_engines_bits_and_frees_the_old_weights(checkpoint, tmp_path, kind, quantization):
    engine = load(checkpoint(kind), quantization=quantization)
    before, old = state(engine), weakref.ref(engine.decoder)
    name = engine.update_weights(new := nudged(checkpoint(kind), tmp_path / "new"))
    assert before != state(engine) == state(load(new, quantization=quantization))
    gc.collect()
    assert (name, old()) == (engine.fingerprint.name, None)


@pytest.mark.parametrize("cache", ["auto", "int8"])
def test_a_converted_model_takes_its_source_and_can_go_back(tmp_path, cache):
    convert(str(source := write_llama(tmp_path / "llama")), tmp_path / "converted")
    engine = load(tmp_path / "converted", kv_cache_dtype=cache)
    before = state(engine)
    engine.update_weights(new := nudged(source, tmp_path / "new"))
    assert state(engine) == state(load(new, kv_cache_dtype=cache))
    engine.update_weights(tmp_path / "converted")
    assert state(engine) == before


def test_running_requests_finish_on_the_old_weights_and_waiting_ones_start_on_the_new(checkpoint, tmp_path):
    engine, new = load(checkpoint("dense"), max_num_seqs=1), nudged(checkpoint("dense"), tmp_path / "new")
    first = request(40, prompt_logprobs=0, group="one answer")
    requests, old_name = [first, replace(first), request(40, prompt_logprobs=0)], engine.fingerprint.name
    completions, names = {one: Completion(one) for one in requests}, {}
    for count, event in enumerate(engine.stream(requests)):
        completions[event.request].add(event)
        names[event.request] = event.fingerprint
        if count == 0:
            new_name = engine.update_weights(new)
    expected = alone(load(checkpoint("dense")), requests[:2]) + alone(load(new), requests[2:])
    assert list(map(bits, completions.values())) == expected and expected[0] != expected[2]
    assert [names[one] for one in requests] == [old_name, old_name, new_name]


def test_updates_leave_nothing_in_the_cache_folder(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("latentserve.model.digest.cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr("latentserve.model.digest.LEAST_NOTED", 0)
    engine = load(checkpoint("dense"))
    before = set((tmp_path / "cache").rglob("*"))
    engine.update_weights(nudged(checkpoint("dense"), tmp_path / "new"))
    engine.update_weights(write_adapter(checkpoint("dense"), tmp_path)[0])
    assert before and set((tmp_path / "cache").rglob("*")) == before


def test_a_failed_update_changes_nothing(checkpoint, tmp_path):
    engine, cut = load(checkpoint("dense")), nudged(checkpoint("dense"), tmp_path / "cut")
    before, weights = state(engine), cut / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    cases = {cut: "model.safetensors", checkpoint("yarn"): "another rope", tmp_path / "none": "not a folder"}
    for folder, words in (cases | {nudged(checkpoint("dense"), tmp_path / "nan", torch.nan): "NaN"}).items():
        with pytest.raises(ModelError, match=words):
            engine.update_weights(folder)
    assert state(engine) == before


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
    engine, ids = load(checkpoint(kind), dtype="float32", lora=str(adapter)), tokens(30)
    (scored,) = run(engine, [Request(ids, 0, prompt_logprobs=0)])
    expected = oracle_logprobs(merged, ids)[range(29), ids[1:]]
    torch.testing.assert_close(torch.tensor([one.logprob for one in scored.prompt_scores]), expected, atol=1e-3, rtol=0)
    before = state(engine)
    engine.update_weights(adapter)
    assert state(engine) == before
    engine.update_weights(merged)
    engine.update_weights(adapter)
    assert state(engine) == state(load(merged, dtype="float32", lora=str(adapter))) != before


@pytest.mark.parametrize("setting", [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"peft_type": "IA3"}])
def test_a_peft_setting_that_we_lack_is_refused_by_name(checkpoint, tmp_path, setting):
    with pytest.raises(ModelError, match=min(setting)):
        load(checkpoint("dense"), lora=str(write_adapter(checkpoint("dense"), tmp_path, **setting)[0]))


def test_an_adapter_for_another_model_is_refused(checkpoint, tmp_path):
    with pytest.raises(ModelError, match=r"lora_B.* has shape"):
        load(checkpoint("dense")).update_weights(write_adapter(checkpoint("llama"), tmp_path)[0])


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("starting", [False, True])
def test_a_file_that_is_replaced_meanwhile_fails_the_load(checkpoint, tmp_path, monkeypatch, sharded, starting):
    engine, read, folder = load(checkpoint("dense")), Safetensor.read, tmp_path / "model"
    before = state(engine)
    load_oracle(checkpoint("dense")).save_pretrained(folder, max_shard_size="100KB" if sharded else "1GB")
    last = max(folder.glob("*.safetensors"))
    later = [shutil.copy(last, tmp_path / "later")]

    def read_as_a_trainer_saves(*arguments):
        if later:
            later.pop().rename(last)
        return read(*arguments)

    monkeypatch.setattr(Safetensor, "read", read_as_a_trainer_saves)
    with pytest.raises(ModelError, match=f"{last.name} changed while it was being loaded"):
        load(folder) if starting else engine.update_weights(folder)
    assert state(engine) == before


def test_the_fingerprint_covers_the_end_tokens_in_use(checkpoint, tmp_path):
    engine, new = load(checkpoint("dense")), nudged(checkpoint("dense"), tmp_path / "new")
    edit_json(new / "generation_config.json", eos_token_id=[2, 77])
    fresh = load(new)
    assert engine.update_weights(new) != fresh.fingerprint.name
    assert (engine.end_tokens, fresh.end_tokens) == ({2}, {2, 77})


def test_a_card_that_runs_out_of_memory_refuses_the_update(checkpoint, monkeypatch):
    def run_out(*_, **__):
        raise torch.OutOfMemoryError

    engine = load(checkpoint("dense"))
    monkeypatch.setattr(engine.decoder.backend, "pack", run_out)
    with pytest.raises(ModelError, match="Memory ran out"):
        engine.update_weights(checkpoint("dense"))
