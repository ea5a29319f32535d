"""Hub ids, through the hub's own client."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download

from latentserve.kernels.progress import PROGRESS, describe_progress
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.errors import ModelError
from latentserve.model.families.registry import read_model_spec
from latentserve.model.load import load
from latentserve.model.loader.checkpoint import Checkpoint, files_for_part
from latentserve.model.loader.convert import convert
from latentserve.model.loader.names import DEFAULT_MODEL, DEFAULT_SOURCE
from latentserve.model.loader.prepare import prepare, prepare_tokenizer, source_of
from latentserve.model.pipeline import ModelPart
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.engines import Engines
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.request import Request
from tests.conftest import shared_backend
from tests.model.adapters import write_adapter
from tests.model.checkpoints import CHATML, edit_json, load_oracle, write_checkpoint, write_llama, write_tokenizer
from tests.model.encoders import write_encoder
from tests.model.hub import FIRST, SECOND

REPO = "maker/tiny"


@pytest.mark.parametrize(("repo", "model_type"), [(DEFAULT_SOURCE, "llama"), (DEFAULT_MODEL, "deepseek_v3")])
def test_only_the_default_model_is_converted_and_a_second_start_makes_no_network_call(hub, repo, model_type):
    write_llama(hub.files)
    folder = prepare(repo)
    assert folder.is_relative_to(hub.cache)
    assert read_model_spec(folder).model_type == model_type
    assert (hub.cache / "converted").exists() == (repo == DEFAULT_MODEL)
    hub.asked.clear()
    assert prepare(repo) == prepare(repo, weights=False) == folder
    assert hub.asked == []


@pytest.mark.parametrize("repo", [REPO, DEFAULT_MODEL])
def test_weights_are_downloaded_only_when_wanted(hub, repo):
    write_llama(hub.files)
    assert read_model_spec(prepare(repo, weights=False)).layer_indices.stop == 2
    assert "model.safetensors" not in hub.asked
    assert (prepare(repo) / "model.safetensors").exists()


def test_a_download_that_stopped_between_shards_is_finished(hub, checkpoint):
    load_oracle(checkpoint("dense")).save_pretrained(hub.files, max_shard_size="100KB")
    shards = sorted(path.name for path in write_tokenizer(hub.files).glob("*.safetensors"))
    hub.before = lambda name: 503 if name == shards[1] and hub.asked.count(name) > 1 else None
    with pytest.raises(ModelError, match="status 503"):
        prepare(REPO)
    hub.before = lambda name: None
    assert sorted(path.name for path in prepare(REPO).glob("*.safetensors")) == shards


@pytest.mark.parametrize("repo", [REPO, DEFAULT_MODEL])
def test_a_copy_in_the_standard_cache_is_used_and_what_it_lacks_is_named_and_then_fetched(hub, repo, caplog):
    write_llama(hub.files)
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        hf_hub_download(source_of(repo), name)
    hub.asked.clear()
    hub.go_down()
    assert Tokenizer.load(prepare(repo)).chat_template is None
    assert "lacks generation_config.json, tokenizer_config.json" in caplog.text
    hub.before = lambda name: None
    assert Tokenizer.load(prepare(repo)).chat_template == CHATML
    assert "model.safetensors" not in hub.asked and not (hub.cache / "downloads").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_damaged_download_is_fetched_again(hub, name):
    write_llama(hub.files)
    (prepare(REPO) / name).write_bytes((hub.files / name).read_bytes()[:-9])
    assert (prepare(REPO) / name).read_bytes() == (hub.files / name).read_bytes()


def test_a_tokenizer_that_a_mirror_once_lacked_is_asked_for_again(hub):
    write_llama(hub.files)
    hub.before = lambda name: 404 if name == "tokenizer.json" and hub.asked.count(name) == 1 else None
    assert [Tokenizer.load(prepare(REPO)) is None for _ in range(2)] == [True, False]


def test_all_files_are_of_one_revision(hub):
    write_llama(hub.files)
    write_llama(hub.files.with_name(SECOND), num_hidden_layers=1)
    hub.before = lambda name: hub.refs.update(main=SECOND) if name == "tokenizer.json" else None
    assert (prepare(REPO) / "model.safetensors").read_bytes() == (hub.files / "model.safetensors").read_bytes()
    hub.refs["v2"] = SECOND
    for repo in (REPO, DEFAULT_MODEL):
        assert [read_model_spec(prepare(repo, revision)).layer_indices.stop for revision in ("v2", FIRST)] == [1, 2]
    with pytest.raises(ModelError, match="no branch, tag or commit 'v3'"):
        prepare(REPO, "v3")


def test_a_refusal_and_offline_mode_are_told_apart(hub, monkeypatch):
    write_llama(hub.files)
    hub.before = lambda name: 403
    with pytest.raises(ModelError, match=r"^Cannot get config.json of maker/tiny: .*status 403. Check HF_TOKEN.*$"):
        prepare(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE is set"):
        prepare(REPO)


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, {}, "bitsandbytes"),
        ({"vocab_size": 10**12}, {}, r"take 384000.0 GB, and [\d.]+ GB of memory is free"),
        ({}, {"max_model_len": 5000}, "past the model's 1024"),
        ({}, {"chat_template": "missing.jinja"}, "Cannot read missing.jinja"),
    ],
)
def test_what_cannot_fit_or_run_is_refused_before_its_weights_are_downloaded(hub, changes, options, cause):
    edit_json(write_checkpoint(hub.files, "experts") / "config.json", **changes)
    with pytest.raises(ModelError, match=cause):
        Engine.load(REPO, attention_backend="reference", **options)
    assert set(hub.asked) <= {"config.json", "hf_quant_config.json"}


def test_weights_that_the_disk_cannot_hold_are_refused(hub, monkeypatch):
    write_llama(hub.files)
    usage = shutil.disk_usage(hub.files)._replace(free=100_000)
    monkeypatch.setattr("shutil.disk_usage", lambda path: usage)
    with pytest.raises(ModelError, match="Make room"):
        prepare(REPO)


@pytest.mark.parametrize("on_hub", [True, False])
def test_an_adapter_is_called_what_it_is(hub, on_hub):
    hub.files.mkdir(parents=True)
    (hub.files / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "maker/base"}))
    with pytest.raises(ModelError, match=r"is a peft adapter\. Serve maker/base, .* --lora"):
        prepare(REPO if on_hub else str(hub.files))


def test_a_tokenizer_may_come_from_elsewhere(hub, tmp_path):
    folder = write_checkpoint(tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    assert Engine.load(str(folder), attention_backend="reference").tokenizer is None
    hub.files.mkdir(parents=True)
    write_tokenizer(hub.files)
    for name in (REPO, str(hub.files)):
        assert Engine.load(str(folder), attention_backend="reference", tokenizer=name).tokenizer.chat_template == CHATML
    with pytest.raises(ModelError, match=r"which has no tokenizer\.json"):
        Engine.load(str(folder), attention_backend="reference", tokenizer=str(folder))


@pytest.mark.parametrize("name", ["", "./missing", "/no/such/folder", "two words", "maker/a--b"])
def test_a_name_that_is_neither_folder_nor_hub_id_is_refused(hub, name):
    with pytest.raises(ModelError, match="not a folder, a GGUF file or a hub id"):
        prepare(name)
    assert hub.asked == []


def test_starts_at_the_same_time_convert_once(hub, caplog):
    write_llama(hub.files)
    caplog.set_level("INFO", "latentserve")
    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(prepare, [DEFAULT_MODEL] * 3))) == 1
    assert caplog.text.count("Saved the converted model") == 1


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_damaged_or_killed_conversion_is_made_again(hub, name):
    write_llama(hub.files)
    path = prepare(DEFAULT_MODEL) / name
    whole = path.read_bytes()
    abandoned = shutil.copytree(path.parent, path.parent.with_name("model.0123.partial"))
    path.write_bytes(whole[:-9])
    assert (prepare(DEFAULT_MODEL) / name).read_bytes() == whole
    assert not abandoned.exists()
    path.write_bytes(b"")
    shutil.rmtree(hub.cache / "downloads")
    hub.go_down()
    with pytest.raises(ModelError, match=r"The conversion in .* is damaged.*status 503"):
        prepare(DEFAULT_MODEL)


def test_the_default_model_as_the_first_release_kept_it_is_served_with_no_download(hub):
    place = hub.cache / "converted/HuggingFaceTB--SmolLM2-135M-Instruct/model"
    shutil.copytree(Path(__file__).parents[2] / "released/format-1", place)
    assert (prepare(DEFAULT_MODEL), hub.asked) == (place, [])


def test_a_busy_hub_is_asked_again_and_a_download_shows_its_progress(hub, monkeypatch):
    write_llama(hub.files)
    hub.before = lambda name: 429 if hub.asked.count(name) < 3 else None
    told = []
    advance = PROGRESS.advance
    monkeypatch.setattr(PROGRESS, "advance", lambda *step: advance(*step) or told.append(describe_progress()))
    assert (prepare(REPO) / "model.safetensors").exists()
    assert "Downloading model.safetensors: 100%." in told and not describe_progress()


def test_a_cache_folder_that_cannot_be_made_is_named(hub):
    write_llama(hub.files)
    hub.cache.write_text("a file")
    with pytest.raises(ModelError, match="LATENTSERVE_CACHE_DIR"):
        prepare(DEFAULT_MODEL)


def test_the_default_model_knows_its_commit_and_takes_an_adapter_for_its_source(hub, tmp_path):
    adapter, merged = write_adapter(write_llama(hub.files), tmp_path)
    convert(str(merged), tmp_path / "converted")
    adapted = Engine.load(lora=str(adapter), dtype="float32")
    expected = Engine.load(tmp_path / "converted", dtype="float32")
    ours, theirs = (engine.generate([Request([5, 6, 7], 8)])[0].tokens for engine in (adapted, expected))
    assert [token.logprob for token in ours] == pytest.approx([token.logprob for token in theirs], abs=1e-4)
    assert adapted.weights.registry.origin.commit == FIRST


def test_a_part_downloads_only_its_own_shards(hub, tmp_path):
    load_oracle(write_llama(tmp_path / "whole")).save_pretrained(hub.files, max_shard_size="70KB")
    spec = read_model_spec(hub.files)
    shards = json.loads((hub.files / "model.safetensors.index.json").read_text())["weight_map"]
    part = ModelPart(range(1, 2), has_embedding=False, has_lm_head=True)
    folder = prepare(REPO, files=partial(files_for_part, spec, part))
    wanted = {file for name, file in shards.items() if not re.search(r"layers\.0|embed", name)}
    assert {path.name for path in folder.glob("*.safetensors")} == wanted < set(shards.values())
    assert len(load(spec, Checkpoint(folder, spec, part), shared_backend("reference"), part=part).layers) == 1


def test_an_embedder_is_downloaded_with_the_files_that_say_how_to_pool(hub):
    write_encoder(hub.files, "qwen3", {"pooling_mode": "lasttoken"})
    for _ in range(2):
        spec = Engines.load(EngineOptions(REPO, attention_backend="reference")).encoders["embedding"].encoder.spec
        assert (spec.pooling, spec.normalized) == ("lasttoken", True)
        hub.go_down()


@pytest.mark.parametrize("has_usual", [False, True])
def test_another_vocabulary_file_is_downloaded_only_in_the_place_of_the_usual_one(hub, has_usual):
    (write_llama(hub.files) / "tekken.json").write_text("{}")
    if not has_usual:
        (hub.files / "tokenizer.json").unlink()
    for folder in (prepare_tokenizer("maker/other"), prepare(REPO)):
        assert (folder / "tekken.json").exists() != has_usual


def test_modelopts_config_is_here_before_the_model_is_vetted(hub):
    (write_llama(hub.files) / "hf_quant_config.json").write_text("{}")
    seen = []
    prepare(REPO, weights=False, check_config=lambda folder: seen.extend(path.name for path in folder.iterdir()))
    assert sorted(seen) == ["config.json", "hf_quant_config.json"]
