import functools
import logging
import shutil
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from latentserve.model.errors import ModelError
from latentserve.model.loader.fetch import fetch
from latentserve.model.vision.load import find_tower
from latentserve.model.vision.tower import VisionTower
from tests.conftest import shared_backend
from tests.model.gguf_files import write_gguf
from tests.model.steps import assert_near
from tests.model.vision.checkpoints import FAMILIES, oracle_image_logprobs, picture
from tests.model.vision.converter import write_mmproj
from tests.model.vision.steps import encode, image_logprobs

REPO = "someone/tiny-GGUF"


@pytest.fixture(scope="module")
def text_file(vision_checkpoint, tmp_path_factory):
    @functools.cache
    def convert(kind):
        return write_gguf(vision_checkpoint(kind), tmp_path_factory.mktemp(kind) / "tiny-2B-F32.gguf")[0]

    return convert


def found(model, **options):
    return find_tower(str(model), None, fetch(str(model)), **options)


def loaded(files):
    return VisionTower.load(files.spec, files.open(), shared_backend("cpu"))


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_gguf_file_and_the_mmproj_beside_it_match_transformers(vision_checkpoint, text_file, tmp_path, kind):
    source = vision_checkpoint(kind)
    file = shutil.copy(text_file(kind), tmp_path)
    audio = {"a.blk.0.attn_q.weight": np.zeros((2, 2), np.float32)}
    write_mmproj(source, kind, tmp_path / "mmproj-F32.gguf", more=audio)
    files = found(file)
    if kind.startswith("gemma4"):  # the file has no budget, and the published one is slow here
        assert files.spec.processor.max_tokens == 280
        files = files._replace(spec=replace(files.spec, processor=replace(files.spec.processor, max_tokens=70)))
    text = f"The capital{FAMILIES[kind].marker} is Paris"
    images = [picture(44, 37)]
    _, expected = oracle_image_logprobs(source, kind, text, images)
    _, logprobs = image_logprobs(fetch(file), loaded(files), text, images)
    assert_near(logprobs, expected)


@pytest.mark.parametrize("options, tolerance", [({"swapped": True}, 0), ({"matrix_type": Type.Q8_0}, 0.1)])
def test_older_and_quantised_files_give_the_same_embeddings(vision_checkpoint, text_file, tmp_path, options, tolerance):
    source = vision_checkpoint("idefics3")
    embeddings = []
    for name, given in {"plain.gguf": {}, "other.gguf": options}.items():
        mmproj = write_mmproj(source, "idefics3", tmp_path / name, **given)
        embeddings.append(encode(loaded(found(text_file("idefics3"), mmproj=str(mmproj))), picture(40, 30)))
    assert_near(*embeddings, tolerance)


@pytest.mark.parametrize(
    "names, chosen",
    [
        (["mmproj-F32.gguf", "mmproj-BF16.gguf", "mmproj-Q8_0.gguf"], "mmproj-BF16.gguf"),
        (["mmproj-BF16.gguf", "mmproj-Tiny-2B-Q8_0.gguf"], "mmproj-Tiny-2B-Q8_0.gguf"),
        (["tiny-2B.mmproj-Q8_0.gguf", "tiny-2B.mmproj-f16.gguf"], "tiny-2B.mmproj-f16.gguf"),
        (["mmproj-model-f16-2B.gguf", "mmproj-other-2B-BF16.gguf"], "mmproj-model-f16-2B.gguf"),
        (["mmproj-other-2B-BF16.gguf"], None),
    ],
)
def test_the_file_that_has_the_models_name_is_chosen(vision_checkpoint, text_file, tmp_path, names, chosen):
    shutil.copy(text_file("idefics3"), tmp_path)
    for name in names:
        write_mmproj(vision_checkpoint("idefics3"), "idefics3", tmp_path / name)
    files = found(tmp_path)
    assert (files and files.open().path.name) == chosen


@pytest.mark.parametrize(
    "kind, options, message",
    [
        ("gemma3", {}, 'projector_type is "gemma3", but the model is a qwen3_vl_text'),
        ("qwen3_5", {}, "Qwen3-VL's tower has such layers"),
        ("qwen3_vl", {"keys": {"clip.projector_type": "pixtral"}}, "reads only gemma3, gemma4v, idefics3"),
        ("qwen3_vl", {"keys": {"clip.vision.projection_dim": 64}}, "embeddings are 48 wide"),
        ("qwen3_vl", {"keys": {"clip.vision.is_deepstack_layers": 3}}, "is_deepstack_layers is 3"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_if_named_and_else_left_out(
    vision_checkpoint, text_file, tmp_path, caplog, kind, options, message
):
    file = shutil.copy(text_file("qwen3_vl"), tmp_path)
    write_mmproj(vision_checkpoint(kind), kind, tmp_path / "mmproj-F32.gguf", **options)
    with pytest.raises(ModelError, match=message):
        found(file, mmproj="mmproj-F32.gguf")
    with caplog.at_level(logging.WARNING, "latentserve"):
        assert found(file) is None
    assert message in caplog.text


def test_what_is_no_whole_mmproj_file_is_refused(vision_checkpoint, text_file, tmp_path):
    source = vision_checkpoint("idefics3")
    file = text_file("idefics3")
    extra = write_mmproj(source, "idefics3", tmp_path / "a.gguf", more={"v.class_embd": np.zeros(32, np.float32)})
    deeper = write_mmproj(source, "idefics3", tmp_path / "b.gguf", keys={"clip.vision.block_count": 3})
    (tmp_path / "short.gguf").write_bytes(extra.read_bytes()[:-100])
    for mmproj, message in {
        extra: "class_embd', which its metadata does not call for",
        deeper: "lacks vision.layers.2",
        tmp_path / "short.gguf": "cut short",
        tmp_path / "absent.gguf": "which is no file",
        file: "that of an mmproj file is clip",
    }.items():
        with pytest.raises(ModelError, match=message):
            loaded(found(file, mmproj=str(mmproj)))
    with pytest.raises(ModelError, match="--mmproj is for a GGUF file"):
        found(source, mmproj=str(extra))


def test_one_mmproj_is_downloaded_with_the_model_and_then_found_offline(vision_checkpoint, text_file, hub):
    hub.files.mkdir(parents=True)
    shutil.copy(text_file("idefics3"), hub.files)
    for name in ("mmproj-F32.gguf", "mmproj-F16.gguf"):
        write_mmproj(vision_checkpoint("idefics3"), "idefics3", hub.files / name)
    assert found(f"{REPO}:F32", weights=False) is None
    assert found(f"{REPO}:F32").open().path.name == "mmproj-F16.gguf"
    assert [name for name in hub.downloaded if "mmproj" in name] == ["mmproj-F16.gguf"]
    assert found(f"{REPO}:F32", mmproj="mmproj-F32.gguf").open().path.name == "mmproj-F32.gguf"
    hub.go_down()
    assert found(f"{REPO}:F32").open().path.name == "mmproj-F16.gguf"


def test_a_repository_with_no_mmproj_is_asked_once(text_file, hub):
    hub.files.mkdir(parents=True)
    shutil.copy(text_file("idefics3"), hub.files)
    assert found(f"{REPO}:F32") is None
    hub.downloaded.clear()
    assert found(f"{REPO}:F32") is None
    assert not hub.downloaded
