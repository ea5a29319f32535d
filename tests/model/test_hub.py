"""Hub ids, against a stand-in for the hub's download call."""

import shutil
from types import SimpleNamespace

import httpx
import pytest
from huggingface_hub import errors

from latentserve.model.config import ModelConfig, ModelError
from latentserve.model.sources import prepare
from tests.model.checkpoints import edit_json, load_oracle, write_checkpoint, write_llama, write_tokenizer

REPO, COMMIT = "maker/tiny", "a" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = SimpleNamespace(files=tmp_path / "remote", cache=tmp_path / "cache", asked=[], down_from=None)
    hub.not_found = errors.EntryNotFoundError("no such file")

    def download(repo, name, cache_dir):
        hub.asked.append(name)
        if hub.down_from in hub.asked:
            raise errors.LocalEntryNotFoundError("no route")
        if not (hub.files / name).exists():
            raise hub.not_found
        home = cache_dir / "models--maker--tiny"
        for folder in (home / "refs", home / "snapshots" / COMMIT):
            folder.mkdir(parents=True, exist_ok=True)
        (home / "refs" / "main").write_text(COMMIT)
        return shutil.copy(hub.files / name, home / "snapshots" / COMMIT)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setenv("LATENTSERVE_CACHE_DIR", str(hub.cache))
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    for name in ("HF_HOME", "HF_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    return hub


@pytest.mark.parametrize("write", [write_llama, write_checkpoint])
def test_a_second_start_makes_no_network_call(hub, write):
    write(hub.files)
    folder = prepare(REPO)
    assert folder.is_relative_to(hub.cache)
    assert ModelConfig.read(folder).model_type == "deepseek_v3"
    hub.asked.clear()
    assert prepare(REPO) == prepare(REPO, weights=False) == folder
    assert hub.asked == []


@pytest.mark.parametrize("write", [write_llama, write_checkpoint])
def test_weights_are_downloaded_only_when_wanted(hub, write):
    write(hub.files)
    assert ModelConfig.read(prepare(REPO, weights=False)).num_layers == 2
    assert "model.safetensors" not in hub.asked
    assert (prepare(REPO) / "model.safetensors").exists()


def test_a_download_that_stopped_between_shards_is_finished(hub, checkpoint):
    load_oracle(checkpoint("dense")).save_pretrained(hub.files, max_shard_size="100KB")
    shards = sorted(path.name for path in write_tokenizer(hub.files).glob("*.safetensors"))
    hub.down_from = shards[1]
    with pytest.raises(ModelError):
        prepare(REPO)
    hub.down_from = None
    assert sorted(path.name for path in prepare(REPO).glob("*.safetensors")) == shards


def test_a_mirrors_plain_404_for_an_optional_file_is_no_outage(hub):
    response = httpx.Response(404, request=httpx.Request("HEAD", "/chat_template.jinja"))
    hub.not_found = errors.LocalEntryNotFoundError("cannot locate the file")
    hub.not_found.__cause__ = errors.HfHubHTTPError("404", response=response)
    write_checkpoint(hub.files)
    assert (prepare(REPO) / "tokenizer.json").exists()


def test_no_network_and_no_copy_is_one_line_of_advice(hub):
    hub.down_from = "config.json"
    with pytest.raises(ModelError, match=r"^Cannot get maker/tiny from the hub.*connect once.*$"):
        prepare(REPO)


def test_a_model_that_cannot_run_is_refused_before_its_weights_are_downloaded(hub):
    edit_json(write_checkpoint(hub.files) / "config.json", quantization_config={"quant_method": "fp8"})
    with pytest.raises(ModelError, match="fp8"):
        prepare(REPO)
    assert hub.asked == ["config.json"]


@pytest.mark.parametrize("name", ["", "./missing", "/no/such/folder", "two words", "maker/a--b"])
def test_a_name_that_is_neither_folder_nor_hub_id_is_refused(hub, name):
    with pytest.raises(ModelError, match="not a folder or a hub id"):
        prepare(name)
    assert hub.asked == []
