"""Rewriting a tiny checkpoint in a quantised format, beside a copy that holds the same values as floats."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.model.checkpoints import edit_json

# Sizes that groups of 32 inputs divide.
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
MLA = SIZES | {
    "moe_intermediate_size": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
    "q_lora_rank": 32,
}


def rewrite(folder, dequantized_folder, config, quantize):
    """Quantise `folder` in place, and return its values by name.

    `quantize(name, weight)` returns the tensors to store and the values that they stand for, or None to leave it be.
    """
    torch.manual_seed(0)
    stored = {}
    values = load_file(folder / "model.safetensors")
    for name, weight in values.items():
        parts, values[name] = quantize(name, weight) or ({name: weight}, weight)
        stored |= parts
    shutil.copytree(folder, dequantized_folder)
    for target, tensors in ((dequantized_folder, values), (folder, stored)):
        copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        save_file(copies, target / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config=config)
    return values
