"""What is stored in the cache is checked against its digest, and is made again if it differs."""

import hashlib
import shutil

import pytest
from huggingface_hub import hf_hub_download

from latentserve.model.errors import ModelError
from latentserve.model.loader.manifest import MANIFEST
from latentserve.model.loader.names import DEFAULT_MODEL, DEFAULT_SOURCE
from latentserve.model.loader.prepare import RELEASED_WEIGHTS, prepare
from tests.model.checkpoints import edit_json, write_checkpoint, write_llama
from tests.model.gguf_files import write_gguf
from tests.model.hub import FIRST

REPO = "maker/tiny"
WEIGHTS = "model.safetensors"


def zero_some(path):
    """Overwrite some values near the end, so that the size and the header stay right. Returns the former bytes."""
    whole = path.read_bytes()
    path.write_bytes(whole[:-5000] + bytes(4000) + whole[-1000:])
    assert path.read_bytes() != whole
    return whole


@pytest.mark.parametrize("model", [REPO, DEFAULT_MODEL])
def test_zeros_inside_stored_weights_are_repaired(hub, monkeypatch, model):
    monkeypatch.setattr("latentserve.model.digest.MIN_CACHED_BYTES", 0)
    write_llama(hub.files)
    whole = zero_some(prepare(model) / WEIGHTS)
    assert (prepare(model) / WEIGHTS).read_bytes() == whole
    hub.asked.clear()
    assert prepare(model) and hub.asked == []


def test_a_damaged_source_is_not_converted(hub):
    write_llama(hub.files)
    whole = (prepare(DEFAULT_MODEL) / WEIGHTS).read_bytes()
    shutil.rmtree(hub.cache / "converted")
    zero_some(next(hub.cache.glob(f"downloads/*/snapshots/*/{WEIGHTS}")))
    assert (prepare(DEFAULT_MODEL) / WEIGHTS).read_bytes() == whole


def test_without_the_hub_damaged_weights_are_refused(hub):
    write_llama(hub.files)
    zero_some(prepare(REPO) / WEIGHTS)
    hub.go_down()
    with pytest.raises(ModelError, match=rf"{WEIGHTS} is damaged\. .*status 503"):
        prepare(REPO)


def test_a_conversion_without_a_manifest_is_held_to_the_released_digest(hub, monkeypatch):
    write_llama(hub.files)
    weights = prepare(DEFAULT_MODEL) / WEIGHTS
    monkeypatch.setitem(RELEASED_WEIGHTS, FIRST, hashlib.sha256(weights.read_bytes()).hexdigest())
    weights.with_name(MANIFEST).unlink()
    written = weights.stat().st_mtime_ns
    assert prepare(DEFAULT_MODEL) and weights.stat().st_mtime_ns == written
    weights.with_name(MANIFEST).unlink()
    whole = zero_some(weights)
    assert prepare(DEFAULT_MODEL) and weights.read_bytes() == whole


def test_a_cut_template_is_downloaded_again_by_its_git_digest(hub):
    sha256 = hub.etag
    hub.etag = lambda data: (
        "e14536b0a551129c82d794643807ddd72bf31f6b" if data.startswith(b"{{") else sha256(data)
    )  # git hash-object
    (write_llama(hub.files) / "chat_template.jinja").write_text("{{ messages }} and more")
    template = prepare(REPO) / "chat_template.jinja"
    assert hub.downloaded.count(template.name) == 1
    template.write_text("{{ messages }}")
    assert prepare(REPO) and template.read_text() == "{{ messages }} and more"


def test_a_config_that_was_edited_in_the_shared_cache_is_kept(hub):
    for path in write_llama(hub.files).iterdir():
        hf_hub_download(DEFAULT_SOURCE, path.name)
    config = prepare(DEFAULT_SOURCE) / "config.json"
    edit_json(config, max_position_embeddings=77)
    edited = config.read_text()
    assert prepare(DEFAULT_SOURCE) and config.read_text() == edited


def test_a_mirror_whose_etags_are_not_digests_is_asked_twice_and_later_damage_is_still_found(hub):
    hub.etag = lambda data: hashlib.blake2s(data).hexdigest()
    write_llama(hub.files)
    assert prepare(REPO) == prepare(REPO) and hub.downloaded.count(WEIGHTS) == 2
    whole = zero_some(prepare(REPO) / WEIGHTS)
    assert (prepare(REPO) / WEIGHTS).read_bytes() == whole


@pytest.fixture
def gguf(hub, tmp_path):
    (hub.files / "F32").mkdir(parents=True)
    source = write_checkpoint(tmp_path / "source", "llama", rope_parameters={"rope_theta": 500.0})
    write_gguf(source, hub.files / "F32/tiny-F32.gguf", shards=2)
    return prepare(f"{REPO}:F32")


def test_zeros_inside_a_downloaded_gguf_shard_are_repaired(gguf):
    whole = zero_some(shard := gguf / "00001.gguf")
    assert prepare(f"{REPO}:F32") and shard.read_bytes() == whole


def test_a_cut_or_missing_file_that_was_derived_from_a_gguf_is_made_again(gguf):
    whole = {path: path.read_bytes() for path in gguf.iterdir()}
    for name in ("config.json", "tokenizer.json", MANIFEST, "00000.gguf"):
        (path := gguf / name).unlink()
        if path.suffix != ".gguf":
            path.write_bytes(whole[path][:-9])
        assert {path: path.read_bytes() for path in prepare(f"{REPO}:F32").iterdir()} == whole
