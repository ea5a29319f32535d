"""Writing a checkpoint's tower as an `mmproj` file, with the keys, names and layouts that llama.cpp's converter gives.

The names come from the `gguf` package's table, and the keys from its writer.
"""

import json
import re

import gguf
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from tests.model.gguf.converter import TOWER_NAMES
from tests.model.gguf_files import finish
from tests.model.vision.checkpoints import FAMILIES

SUFFIXES = ".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max"
PROJECTORS = {"idefics3": "idefics3", "gemma3": "gemma3", "qwen3_vl": "qwen3vl_merger", "qwen3_5": "qwen3vl_merger"}
RENAMES = {
    r"^model\.visual\.": "visual.",
    r"^visual\.merger\.linear_fc1": "mm.0",
    r"^visual\.merger\.linear_fc2": "mm.2",
    r"^visual\.merger\.norm": "v.post_ln",
    r"projection_weight$": "projection.weight",
    r"^model\.vision_tower\.encoder\.": "vision_model.model.",
    r"\.linear\.weight$": ".weight",
    r"position_embedding_table$": "position_embedding_table.weight",
}


def write_mmproj(folder, kind, path, matrix_type=Type.F32, swapped=False, keys=None, more=None):
    """`swapped` exchanges the names of the MLP's matrices, as the first converter did. `more` are further tensors."""
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "clip")
    _add_keys(writer, config, FAMILIES[kind].settings)
    for key, value in (keys or {}).items():
        writer.kv_data[0].pop(key, None)
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in _tensors(folder, config["vision_config"]):
        if swapped:
            name = re.sub("ffn_(up|down)", lambda match: "ffn_down" if match[1] == "up" else "ffn_up", name)
        is_matrix = values.ndim == 2 and "embd" not in name and values.shape[1] % 32 == 0
        stored = matrix_type if is_matrix else Type.F32
        writer.add_tensor(name, gguf.quantize(values.contiguous().numpy(), stored), raw_dtype=stored)
    for name, values in (more or {}).items():
        writer.add_tensor(name, values)
    finish(writer)
    return path


def _add_keys(writer, config, settings):
    vision = config["vision_config"]
    model_type = config["model_type"]
    writer.add_clip_has_vision_encoder(True)
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_image_size(vision.get("image_size", 224))
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision.get("depth") or vision["num_hidden_layers"])
    writer.add_vision_head_count(vision.get("num_heads") or vision["num_attention_heads"])
    writer.add_vision_image_mean(settings.get("image_mean", [0.0] * 3))
    writer.add_vision_image_std(settings.get("image_std", [1.0] * 3))
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_use_gelu(True)
    if model_type == "gemma4":
        writer.add_clip_vision_projector_type("gemma4v")
        return
    writer.add_clip_projector_type(PROJECTORS[model_type])
    if model_type.startswith("qwen"):
        writer.add_vision_spatial_merge_size(vision["spatial_merge_size"])
        deepstack = vision["deepstack_visual_indexes"] if model_type == "qwen3_vl" else []
        writer.add_vision_is_deepstack_layers([layer in deepstack for layer in range(vision["depth"])])
    else:
        writer.add_vision_projector_scale_factor(2)
    if model_type == "idefics3":
        writer.add_vision_preproc_image_size(settings["size"]["longest_edge"])


def _tensors(folder, vision):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 8)
    for name, values in load_file(folder / "model.safetensors").items():
        if not re.search(TOWER_NAMES, name):
            continue
        for pattern, replacement in RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if deepstack := re.fullmatch(r"visual\.deepstack_merger_list\.(\d)\.(?:linear_)?(.*)", name):
            yield f"v.deepstack.{vision['deepstack_visual_indexes'][int(deepstack[1])]}.{deepstack[2]}", values
        elif name == "visual.patch_embed.proj.weight":
            yield "v.patch_embd.weight", values[:, :, 0]
            yield "v.patch_embd.weight.1", values[:, :, 1]
        elif name.endswith("input_proj.weight"):
            yield "v.patch_embd.weight", values.unflatten(1, (vision["patch_size"], -1, 3)).permute(0, 3, 1, 2)
        else:
            values = values + 1 if "soft_emb_norm" in name else values
            yield names.get_name(name, SUFFIXES), values.reshape(values.shape or 1)
