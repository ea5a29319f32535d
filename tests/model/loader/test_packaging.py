"""One model under the several names and layouts in which its weights and adapters are published."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from latentserve.model.errors import ModelError
from latentserve.model.families.registry import read_model_spec
from tests.model.adapters import assert_adapter_as_in_peft, changed, trained
from tests.model.checkpoints import edit_json, load_oracle, oracle_logprobs, write_checkpoint
from tests.model.gguf_files import write_gguf
from tests.model.steps import assert_near, random_tokens, reference_logprobs

TOKENS = random_tokens(16)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("latentserve.model.loader.gguf.cache_folder", lambda: tmp_path / "cache")


def text_form(source, folder, prefix):
    """The text model of a Qwen3.5 checkpoint, with its tensors under `prefix`."""
    shutil.copytree(source, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text())["text_config"]))
    tensors = load_file(source / "model.safetensors")
    kept = {
        name.replace("model.language_model.", prefix): tensor
        for name, tensor in tensors.items()
        if "visual" not in name
    }
    save_file(kept, folder / "model.safetensors")
    return folder


def test_a_text_model_that_kept_its_multimodal_names_loads(checkpoint, tmp_path):
    source = checkpoint("qwen3_5")
    folder = text_form(source, tmp_path / "text", "model.language_model.")
    assert read_model_spec(folder).model_type == "qwen3_5_text"
    assert_near(reference_logprobs(folder, TOKENS), oracle_logprobs(source, TOKENS))


def test_an_adapter_for_a_multimodal_class_fits_the_text_model_and_its_gguf(checkpoint, tmp_path):
    model = trained(checkpoint("qwen3_5"), tmp_path / "adapter", target_modules="all-linear")
    saved = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert any("visual" in name for name in saved) and any("language_model" in name for name in saved)
    text = text_form(checkpoint("qwen3_5"), tmp_path / "text", "model.")
    for base in (text, write_gguf(text, tmp_path / "text.gguf")[0]):
        assert_adapter_as_in_peft(base, tmp_path / "adapter", model)


def test_an_adapter_for_granite_4_fits_the_gguf_that_splits_its_mlp(checkpoint, tmp_path):
    source = checkpoint("granitemoehybrid")
    model = trained(source, tmp_path / "adapter", target_modules="all-linear")
    for base in (source, write_gguf(source, tmp_path / "dense.gguf")[0]):
        assert_adapter_as_in_peft(base, tmp_path / "adapter", model)


@pytest.mark.parametrize("width", [20, 24])  # at 24, gate_up_proj is square
@pytest.mark.parametrize("inputs_first", [True, False])
def test_qwen3_vls_experts_load_either_way_round(tmp_path, width, inputs_first):
    source = write_checkpoint(tmp_path / "source", "qwen3_vl_moe", moe_intermediate_size=width)
    state = load_oracle(source).state_dict()

    def stored(name, tensor):
        if ".experts." not in name:
            return tensor
        return (state[name].mT if inputs_first else state[name]).contiguous()

    assert_near(reference_logprobs(changed(source, tmp_path / "copy", stored), TOKENS), oracle_logprobs(source, TOKENS))


@pytest.mark.parametrize("layer_types", [["attention", "mamba"], ["linear_attention", "full_attention"], None])
def test_granite_4_with_mamba_layers_is_refused_from_its_config(checkpoint, tmp_path, layer_types):
    shutil.copy(checkpoint("granitemoehybrid") / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", layer_types=layer_types)
    with pytest.raises(ModelError, match="lacks Mamba-2 layers"):
        read_model_spec(tmp_path)


@pytest.mark.parametrize(("kind", "epsilon"), [("glm4_moe_lite", 1e-5), ("glm_moe_dsa", 1e-5), ("experts", 1e-6)])
def test_the_norms_inside_mla_take_their_makers_epsilon(checkpoint, tmp_path, kind, epsilon):
    """The latents are made so small that the epsilon shows."""
    folder = changed(
        checkpoint(kind), tmp_path / kind, lambda name, tensor: tensor / 300 if "_a_proj" in name else tensor
    )
    for name, module in load_oracle(folder).named_modules():
        if name.endswith("_a_layernorm"):
            module.variance_epsilon = epsilon
    assert_near(reference_logprobs(folder, TOKENS), oracle_logprobs(folder, TOKENS))
