"""GGUF files, written with its makers' package as llama.cpp's converter writes them."""

import json
import re

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

Type = gguf.GGMLQuantizationType
ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "deepseek_v3": gguf.MODEL_ARCH.DEEPSEEK2,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "qwen3_5_text": gguf.MODEL_ARCH.QWEN35,
    "granitemoehybrid": gguf.MODEL_ARCH.GRANITE,
    "lfm2": gguf.MODEL_ARCH.LFM2,
}
KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "head_count",
    "num_key_value_heads": "head_count_kv",
    "rms_norm_eps": "layer_norm_rms_eps",
    "head_dim": "key_length",
    "sliding_window": "sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_local_experts": "expert_count",
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "v_head_dim": "value_length_mla",
    "qk_head_dim": "key_length_mla",
    "qk_rope_head_dim": "rope_dimension_count",
    "linear_conv_kernel_dim": "ssm_conv_kernel",
    "linear_key_head_dim": "ssm_state_size",
    "linear_num_key_heads": "ssm_group_count",
    "linear_num_value_heads": "ssm_time_step_rank",
    "attention_multiplier": "attention_scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "shared_intermediate_size": "feed_forward_length",
    "conv_L_cache": "shortconv_l_cache",
}
OFFSET_NORMS = ("gemma3_text", "qwen3_5_text")
FLOAT_PLACES = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "MXFP4": ()}  # of the fp16 numbers in a block
FLOAT_PLACES |= dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2))


def random_bytes(kind, *shape, seed=0):
    """A tensor of any type, whose values are about as large as a tiny model's. The package quantises only to a few."""
    (weights, size), chance = gguf.GGML_QUANT_SIZES[kind], np.random.default_rng(seed)
    blocks = chance.integers(256, size=(*shape[:-1], shape[-1] // weights, size), dtype=np.uint8)
    if kind == Type.MXFP4:
        blocks[..., 0] = chance.integers(119, 122, blocks.shape[:-1])
    floats = [blocks[..., at : at + 2].view(np.float16) for at in FLOAT_PLACES.get(kind.name, (0,))]
    for own in floats:
        own[...] = chance.choice([-1, 1], own.shape) * chance.uniform(0.5, 1, own.shape)
    spread = gguf.dequantize(blocks.reshape(*shape[:-1], -1), kind).std() * shape[-1] ** 0.5
    for own in floats:
        own /= spread
    return blocks.reshape(*shape[:-1], -1)


def write_gguf(folder, path, kind_of=lambda name: Type.F32, pre="gpt-2", shards=1, keys=None, more=None):
    """A tensor that is not to be F32 is drawn afresh. Returns the first shard, and the tensors that it stands for.

    `keys` change the architecture's own, where None takes one out, and `more` are further tensors.
    """
    config = json.loads((folder / "config.json").read_text())
    architecture, tensors = ARCHITECTURES[config["model_type"]], dict(converted(folder, config))
    each = -(-len(tensors) // shards) if shards > 1 else 0
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture], split_max_tensors=each)
    for name, key in KEYS.items():
        if config.get(name) is not None:
            getattr(writer, f"add_{key}")(config[name])
    rope = config["rope_parameters"]
    writer.add_rope_freq_base(rope.get("full_attention", rope)["rope_theta"])
    if "linear_value_head_dim" in config:
        writer.add_ssm_inner_size(config["linear_value_head_dim"] * config["linear_num_value_heads"])
        writer.add_rope_dimension_count(config["head_dim"] // 4)
        writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    if "n_routed_experts" in config:
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    if "mamba_n_heads" in config:
        writer.add_head_count_kv([config["num_key_value_heads"]] * config["num_hidden_layers"])
    for key, value in (keys or {}).items():
        writer.kv_data[0].pop(f"{writer.arch}.{key}", None)
        if value is not None:
            writer.add_key_value(f"{writer.arch}.{key}", value, gguf.GGUFValueType.get_type(value))
    _add_tokenizer(writer, folder, config["vocab_size"], pre)
    for name, (data, kind) in (more or {}).items():
        writer.add_tensor(name, data, raw_dtype=kind)
    names, held = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"]), {}
    for seed, (name, values) in enumerate(tensors.items()):
        own = names.get_name(name, (".weight", ".bias"))
        kind = kind_of(own) if values.ndim > 1 and not re.search("gate_inp|conv1d", own) else Type.F32
        data = values.contiguous().numpy() if kind == Type.F32 else random_bytes(kind, *values.shape, seed=seed)
        writer.add_tensor(own, data, raw_dtype=kind)
        held[own] = data, kind
    _finish(writer)
    return writer.format_shard_names(path)[0], held


def widened_copy(source, held, path):
    """The same model, as the package widens it."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.", "split.")):
            writer.add_key_value(name, field.contents(), *field.types)
    for name, (data, kind) in held.items():
        writer.add_tensor(name, gguf.dequantize(data, kind))
    _finish(writer)
    return path


def converted(folder, config):
    tensors, kind = load_file(folder / "model.safetensors"), config["model_type"]
    for name, values in tensors.items():
        if expert := re.search(r"experts\.(\d+)\.", name):
            if expert[1] == "0":
                alike = (name.replace(expert[0], f"experts.{number}.") for number in range(99))
                yield (
                    name.replace(expert[0], "experts."),
                    torch.stack([tensors[own] for own in alike if own in tensors]),
                )
        elif "kv_b_proj" in name:
            halves = values.unflatten(0, (config["num_attention_heads"], -1)).split(
                [config["qk_nope_head_dim"], config["v_head_dim"]], dim=1
            )
            yield name.replace("kv_b", "k_b"), halves[0].mT
            yield name.replace("kv_b", "v_b"), halves[1]
        elif "linear_attn" in name:
            yield name.replace("dt_bias", "dt_proj.bias"), _tiled(name, values, config)
        elif "shared_mlp" in name:
            parts = ("gate", "up") if "input" in name else ("down",)
            for part, rows in zip(parts, values.chunk(len(parts)), strict=True):
                yield re.sub(r"shared_mlp\.\w+", f"mlp.{part}_proj", name), rows
        elif kind in ("llama", "granitemoehybrid") and re.search("[qk]_proj", name):
            yield name, values.unflatten(0, (-1, 2, config["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
        else:
            yield (
                name.replace("correction_bias", "correction.bias"),
                values.squeeze(1) if "conv.conv.w" in name else values + (kind in OFFSET_NORMS and "norm" in name),
            )


def _tiled(name, values, config):
    """Value heads go from group by group to each group's first, then each group's second."""
    groups, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    values = -values.exp() if name.endswith("A_log") else values.squeeze(1) if "conv1d" in name else values
    axis, keys = int("out_proj" in name), 2 * groups * config["linear_key_head_dim"] * bool(re.search("qkv|conv", name))
    if name.endswith("norm.weight"):
        return values
    kept, moved = values.tensor_split([keys], dim=axis)
    moved = moved.unflatten(axis, (groups, heads // groups, -1)).transpose(axis, axis + 1).flatten(axis, axis + 2)
    return torch.cat([kept, moved], dim=axis)


def _add_tokenizer(writer, folder, size, pre):
    saved = json.loads((folder / "tokenizer.json").read_text())
    tokens = sorted(saved["model"]["vocab"], key=saved["model"]["vocab"].get)
    added, unused = len(saved["added_tokens"]), size - len(tokens)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens + [f"[PAD{number}]" for number in range(unused)])
    writer.add_token_types([3] * added + [1] * (len(tokens) - added) + [5] * unused)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def _finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
