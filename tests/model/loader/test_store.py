"""`pull`, `list`, `rm` and `serve --dry-run`, against a hub on loopback."""

import re

import pytest
from huggingface_hub import hf_hub_download

from latentserve.model.loader.names import DEFAULT_MODEL, DEFAULT_SOURCE
from latentserve.model.loader.prepare import prepare
from latentserve.service.engine import machine
from tests.model.checkpoints import edit_json, write_checkpoint, write_llama
from tests.model.gguf_files import Type, write_gguf
from tests.service.command_line import run

REPO = "maker/tiny"


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(("repo", "stored"), [(REPO, "download .*, int4"), (DEFAULT_MODEL, "conversion .*, int4")])
def test_a_pulled_model_starts_offline_is_listed_and_is_removed(hub, repo, stored):
    write_llama(hub.files)
    assert "No model is stored" in run("list")[1]
    assert run("pull", repo, "--quantization", "int4")[0] == 0
    hub.go_down()
    assert run("generate", "Hi", "--model", repo, "--quantization", "int4", "--max-tokens", 1)[0] == 0
    assert re.search(f"{repo} +{stored}", run("list")[1])
    assert run("rm", repo)[0] == 0
    if repo == DEFAULT_MODEL:
        assert "Removed the download" in run("rm", DEFAULT_SOURCE)[1]
    assert [path for path in files_in(hub.cache) if path.suffix in (".safetensors", ".zip", ".json")] == []
    status, output = run("rm", repo)
    assert status == 1 and "Nothing is stored" in output


def test_rm_never_touches_a_users_folder(hub, tmp_path):
    before = files_in(folder := write_llama(tmp_path / "folder"))
    assert run("pull", folder, "--quantization", "int4")[0] == 0
    assert re.search(f"{folder} +int4", run("list")[1])
    assert "Removed the int4" in run("rm", f"{folder}/")[1]
    assert files_in(folder) == before and list(hub.cache.glob("int4/*")) == []


def test_rm_leaves_the_shared_cache_unless_told(hub):
    for path in write_llama(hub.files).iterdir():
        hf_hub_download(REPO, path.name, cache_dir=hub.standard)
    assert "shared cache" in run("list")[1]
    assert "Kept the download" in run("rm", REPO)[1] and list(hub.standard.glob("models--*"))
    assert "Removed the download" in run("rm", REPO, "--yes")[1] and not list(hub.standard.glob("models--*"))


@pytest.fixture
def large(hub):
    """SmolLM2-1.7B's sizes: 1,711,276,032 weights in matrices, and 199,680 bytes of cache, with scales, a token."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24, "vocab_size": 49152}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 64, "tie_word_embeddings": True}
    edit_json(write_llama(hub.files) / "config.json", **sizes, **heads)
    return hub


def test_a_dry_run_sizes_a_model_from_its_config_alone(large, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 8 * 10**9)
    status, output = run("serve", REPO, "--dry-run", "--kv-cache-tokens", 10_000)
    assert status == 0 and re.search(
        r"Weights +3.42 GB\s+Cache, once its 10,000 .* 2.00 GB\s+Together +5.42 GB", output
    )
    assert "model.safetensors" not in large.asked


def test_a_model_that_does_not_fit_is_told_what_would_and_can_still_be_pulled(large, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 15 * 10**8)
    status, output = run("serve", REPO, "--dry-run")
    assert status == 1 and "Add --quantization int4, for 1.0 GB" in output
    assert run("pull", REPO)[0] == 0


@pytest.mark.parametrize(
    ("place", "name"),
    [
        ("converted/my-finetune", "my-finetune"),
        ("converted/me--finetune/model", "me/finetune"),
        ("downloads/models--me--finetune", "me/finetune"),
        ("gguf/mine", "mine"),
    ],
)
def test_rm_leaves_a_folder_that_the_user_keeps_in_the_cache(hub, place, name):
    (write_llama(folder := hub.cache / place) / "00000.gguf").touch()
    before = files_in(folder)
    assert "No model is stored" in run("list")[1]
    status, output = run("rm", name, "--yes")
    assert status == 1 and "Nothing is stored" in output
    assert files_in(folder) == before


def test_rm_leaves_what_the_user_put_beside_the_conversion(hub):
    write_llama(hub.files)
    conversion = prepare(DEFAULT_MODEL)
    before = files_in(write_llama(conversion.with_name("my-finetune")))
    assert f"converted from {DEFAULT_SOURCE}, which is still stored" in run("rm", DEFAULT_MODEL)[1]
    assert files_in(conversion.parent) == before


def test_rm_takes_one_gguf_type_alone(hub, tmp_path):
    source = write_checkpoint(tmp_path / "source", "llama", rope_parameters={"rope_theta": 500.0})
    (hub.files / "F32").mkdir(parents=True)
    write_gguf(source, hub.files / "F32/tiny-F32.gguf", shards=2)
    write_gguf(source, hub.files / "tiny-F16.gguf", lambda name: Type.F16)
    removed = prepare(f"{REPO}:F32")
    kept = prepare(f"{REPO}:F16")
    assert re.search(rf"{REPO} +download .* \(F16, F32\)", run("list")[1])
    assert "Nothing is stored" in run("rm", f"{REPO}:Q8_0")[1]
    assert f"Removed the download of {REPO}:f32" in run("rm", f"{REPO}:f32")[1]
    (blob,) = hub.cache.glob("downloads/*/blobs/*")
    assert blob.read_bytes() == (hub.files / "tiny-F16.gguf").read_bytes() and not removed.exists()
    hub.go_down()
    assert prepare(f"{REPO}:F16") == kept
    assert run("rm", f"{REPO}:F16")[0] == 0 and "No model is stored" in run("list")[1]
    before = files_in(hub.files)
    derived = prepare(f"{hub.files}:F16")
    assert run("rm", f"{hub.files}:F16")[0] == 0
    assert files_in(hub.files) == before and not derived.exists()
