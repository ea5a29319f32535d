import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from latentserve.model.errors import ModelError
from latentserve.model.families.registry import read_model_spec
from latentserve.model.loader.fetch import fetch
from latentserve.model.lora.peft import PeftAdapter
from latentserve.model.vision.load import find_tower
from latentserve.model.vision.tower import VisionTower, tower_bytes
from latentserve.model.weights.source import DummySource
from tests.conftest import shared_backend
from tests.model.checkpoints import edit_json
from tests.model.vision.checkpoints import FAMILIES, picture
from tests.model.vision.steps import encode, load_tower

PUBLISHED_NAMES = {
    "idefics3": "model.vision_model.encoder.layers.1.self_attn.out_proj.bias",
    "qwen3_vl": "model.visual.deepstack_merger_list.1.linear_fc2.weight",
    "qwen3_5": "model.visual.blocks.1.attn.qkv.weight",
    "gemma3": "vision_tower.vision_model.encoder.layers.1.mlp.fc1.weight",
    "gemma4": "model.vision_tower.encoder.layers.1.self_attn.q_proj.linear.weight",
}


@pytest.fixture
def copy_of(vision_checkpoint, tmp_path):
    return lambda kind: shutil.copytree(vision_checkpoint(kind), tmp_path / kind)


def rewrite_weights(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors")


@pytest.mark.parametrize("kind", PUBLISHED_NAMES)
def test_the_tiny_checkpoints_have_the_published_names(vision_checkpoint, kind):
    assert PUBLISHED_NAMES[kind] in load_file(vision_checkpoint(kind) / "model.safetensors")


def test_a_tower_is_sized_from_its_config(vision_checkpoint):
    folder = vision_checkpoint("idefics3")
    spec = find_tower(str(folder), None, folder, weights=False).spec
    embeddings = 32 * 48 + 16 * 32  # of patches and of positions
    matrices = 2 * (4 * 32 * 32 + 2 * 32 * 40) + 48 * 128  # of two blocks and the projector
    assert tower_bytes(spec, shared_backend("cpu", "bfloat16")) == 2 * (embeddings + matrices)
    in_int8 = 2 * embeddings + matrices * 66 // 64
    assert tower_bytes(spec, shared_backend("cpu", "bfloat16", quantization="int4")) == in_int8


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3", "gemma4"])
def test_any_quantization_holds_a_tower_in_int8(vision_checkpoint, kind):
    backends = [shared_backend("cpu", "bfloat16", quantization=name) for name in (None, "int8", "int4")]
    plain, int8, int4 = (encode(load_tower(vision_checkpoint(kind), backend), picture(30, 20)) for backend in backends)
    assert torch.equal(int4, int8)
    assert 0 < (int8 - plain).norm() < 0.1 * plain.norm()


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_dummy_tower_warms_up_and_encodes(vision_checkpoint, kind):
    folder = vision_checkpoint(kind)
    spec = find_tower(str(folder), None, folder, weights=False).spec
    tower = VisionTower.load(spec, DummySource(), shared_backend("cpu"))
    tower.warm_up()
    assert encode(tower, picture(30, 20)).std() > 0.1


def test_the_digest_covers_the_weights_and_the_processor(vision_checkpoint, copy_of):
    backend = shared_backend("cpu")
    folder = copy_of("idefics3")
    digests = [load_tower(folder, backend).digest]
    assert digests == [load_tower(vision_checkpoint("idefics3"), backend).digest]
    edit_json(folder / "preprocessor_config.json", resample=2)
    digests.append(load_tower(folder, backend).digest)
    rewrite_weights(folder, lambda tensors: tensors | {PUBLISHED_NAMES["idefics3"]: torch.zeros(32)})
    assert len({*digests, load_tower(folder, backend).digest}) == 3


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "preprocessor_config.json: No such file"),
        (
            lambda folder: edit_json(folder / "preprocessor_config.json", do_pan_and_scan=True),
            "do_pan_and_scan is true",
        ),
        (lambda folder: edit_json(folder / "config.json", model_type="mistral3"), 'model_type is "mistral3"'),
        (
            lambda folder: rewrite_weights(folder, lambda all: {k: v for k, v in all.items() if "language" in k}),
            "hold no vision tower",
        ),
    ],
)
def test_a_tower_that_cannot_run_is_left_out_with_a_warning(copy_of, caplog, damage, message):
    folder = copy_of("gemma3")
    damage(folder)
    with caplog.at_level(logging.WARNING, "latentserve"):
        assert find_tower(str(folder), None, folder) is None
    assert "will see no images" in caplog.text and message in caplog.text


def test_a_tensor_that_the_tower_would_not_read_is_refused(copy_of):
    folder = copy_of("qwen3_5")
    rewrite_weights(folder, lambda tensors: tensors | {"model.visual.blocks.0.gate": torch.ones(1)})
    with pytest.raises(ModelError, match=r"hold vision\.layers\.0\.gate"):
        load_tower(folder, shared_backend("cpu"))


def test_an_adapters_factors_for_the_tower_are_named_in_a_warning(vision_checkpoint, tmp_path, caplog):
    modules = "language_model.layers.0.mlp.up_proj", "visual.blocks.0.attn.qkv"
    factors = {
        f"base_model.model.model.{name}.lora_{part}.weight": torch.ones(2, 2) for name in modules for part in "AB"
    }
    save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    with caplog.at_level(logging.WARNING, "latentserve"):
        PeftAdapter(tmp_path, read_model_spec(vision_checkpoint("qwen3_vl")).naming, lambda name: True)
    assert "2 factors are not applied, such as model.visual.blocks.0.attn.qkv.lora_A.weight" in caplog.text


def test_the_processors_config_and_the_towers_own_shard_are_downloaded(vision_checkpoint, hub):
    shutil.copytree(vision_checkpoint("qwen3_5"), hub.files)
    tensors = load_file(hub.files / "model.safetensors")
    shards = {name: "tower.safetensors" if "visual" in name else "text.safetensors" for name in tensors}
    for shard in set(shards.values()):
        save_file({name: tensors[name].clone() for name in shards if shards[name] == shard}, hub.files / shard)
    (hub.files / "model.safetensors").unlink()
    (hub.files / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))

    folder = fetch("someone/tiny", weights=False)
    assert find_tower("someone/tiny", None, folder, weights=False).spec.processor.max_pixels == 2048
    assert "tower.safetensors" not in hub.downloaded
    files = find_tower("someone/tiny", None, folder)
    VisionTower.load(files.spec, files.open(), shared_backend("cpu"))
    assert "text.safetensors" not in hub.downloaded
