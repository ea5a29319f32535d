"""What llama.cpp's converter makes of a checkpoint: its keys, and its tensors under the `gguf` package's names."""

import json
import re

import gguf
import torch
from safetensors import safe_open
from safetensors.torch import load_file

ARCHITECTURES = {  # by the model_type
    "deepseek_v2": "deepseek2",
    "deepseek_v3": "deepseek2",
    "deepseek_v32": "deepseek32",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "glm4_moe": "glm4moe",
    "glm_moe_dsa": "glm-dsa",
    "gpt_oss": "gpt-oss",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "granitemoehybrid": "granite",
    "kimi_linear": "kimi-linear",
    "lfm2": "lfm2",
    "lfm2_moe": "lfm2moe",
    "llama": "llama",
    "minicpm3": "minicpm3",
    "ministral3": "mistral3",
    "mistral4": "mistral4",
    "olmo2": "olmo2",
    "olmo3": "olmo2",
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_5_text": "qwen35",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen3_vl_moe_text": "qwen3vlmoe",
    "qwen3_vl_text": "qwen3vl",
    "smollm3": "smollm3",
}
PERMUTES_QK = ("llama", "granite", "granitemoe", "mistral3", "smollm3")
QWEN_HYBRIDS = ("qwen35", "qwen35moe", "qwen3next")
# Fields that go into the file as they are, and the writer's method for each, after `add_`.
PLAIN_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "model_max_length": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "shared_intermediate_size": "feed_forward_length",
    "num_attention_heads": "head_count",
    "num_key_value_heads": "head_count_kv",
    "rms_norm_eps": "layer_norm_rms_eps",
    "head_dim": "key_length",
    "sliding_window": "sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "num_experts_per_token": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "n_shared_experts": "expert_shared_count",
    "num_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "qk_rope_head_dim": "rope_dimension_count",
    "index_n_heads": "indexer_head_count",
    "index_head_dim": "indexer_key_length",
    "index_topk": "indexer_top_k",
    "linear_conv_kernel_dim": "ssm_conv_kernel",
    "linear_key_head_dim": "ssm_state_size",
    "linear_num_key_heads": "ssm_group_count",
    "linear_num_value_heads": "ssm_time_step_rank",
    "linear_head_dim": "kda_head_dim",
    "attention_multiplier": "attention_scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "conv_L_cache": "shortconv_l_cache",
    "num_kv_shared_layers": "shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
}
# What the converter does to a name before it looks the name up in the package's table.
RENAMES = {
    r"correction_bias$": "correction.bias",
    r"dt_bias$": "dt_proj.bias",
    r"expert_bias$": "expert_bias.bias",
    r"(sinks|layer_scalar|experts\.\w+_proj)$": r"\1.weight",
    r"_proj_bias$": "_proj.bias",
    r"feed_forward\.experts\.w1": "mlp.experts.gate_proj",
    r"feed_forward\.experts\.w2": "mlp.experts.down_proj",
    r"feed_forward\.experts\.w3": "mlp.experts.up_proj",
    r"block_sparse_moe\.(?=\w+_proj)": "mlp.",
    r"block_sparse_moe\.input_linear": "mlp.experts.gate_up_proj",
    r"shared_mlp\.input_linear": "mlp.gate_up_proj",
    r"shared_mlp\.output_linear": "mlp.down_proj",
}
# Gemma 4's vectors that the package's table lacks, which the converter names itself.
ROUTER_SCALES = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}
# An MTP head's own modules, in DeepSeek's layer and in Qwen's `mtp`. The package names them for few architectures.
NEXTN_NAMES = {
    **{module: module for module in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    "shared_head.norm": "shared_head_norm",
    "shared_head.head": "shared_head_head",
    "mtp.fc": "eh_proj",
    "mtp.pre_fc_norm_embedding": "enorm",
    "mtp.pre_fc_norm_hidden": "hnorm",
    "mtp.norm": "shared_head_norm",
}
TOWER_NAMES = "visual|vision|connector|multi_modal_projector"


def read_config(folder):
    """Return the config of a checkpoint's text model, with the number of MTP layers that its file really has."""
    config = json.loads((folder / "config.json").read_text())
    with safe_open(folder / "model.safetensors", "pt") as file:
        names = file.keys()
    num_mtp_layers = sum(name.endswith(("eh_proj.weight", "mtp.fc.weight")) for name in names)
    return config.get("text_config", config) | {"mtp_layers_in_file": num_mtp_layers}


def add_keys(writer, config):
    """Write a config's keys. Of the RoPE scalings only YaRN is written, so a test can spell the others its way."""
    for name, key in PLAIN_KEYS.items():
        if config.get(name) is not None:
            getattr(writer, f"add_{key}")(config[name])
    if num_mtp_layers := config.get("mtp_layers_in_file"):
        writer.add_block_count(config["num_hidden_layers"] + num_mtp_layers)
        writer.add_nextn_predict_layers(num_mtp_layers)
    _add_rope(writer, config)
    if "kv_lora_rank" in config:
        _add_mla(writer, config)
    if "linear_value_head_dim" in config:
        writer.add_ssm_inner_size(config["linear_value_head_dim"] * config["linear_num_value_heads"])
    if "mamba_n_heads" in config:  # Granite 4
        writer.add_head_count_kv([config["num_key_value_heads"]] * config["num_hidden_layers"])
    if "n_routed_experts" in config or writer.arch in ("kimi-linear", "lfm2moe"):
        is_softmax = config["model_type"] in ("deepseek_v2", "mistral4")
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType["SOFTMAX" if is_softmax else "SIGMOID"])
    if config["model_type"] in ("olmo3", "gemma4_text"):
        writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in config["layer_types"]])
    if writer.arch == "gemma4":
        _add_gemma4(writer, config)


def _add_rope(writer, config):
    rope = config.get("rope_parameters")
    if not rope:
        return
    rope = rope.get("full_attention", rope)
    writer.add_rope_freq_base(rope["rope_theta"])
    if "mrope_section" in rope:
        writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    if writer.arch in ("phi3", "glm4moe", *QWEN_HYBRIDS):
        writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if "mscale_all_dim" in rope:
        writer.add_rope_scaling_yarn_log_mul(rope["mscale_all_dim"] * (0.1 if "kv_lora_rank" in config else 1))
    if "llama_4_scaling_beta" in rope:
        writer.add_attn_temperature_scale(rope["llama_4_scaling_beta"])


def _add_mla(writer, config):
    """MiniCPM3 keeps `kv_b_proj` whole. The others are stored as multi-query attention over the latent."""
    key_width = config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
    if writer.arch == "minicpm3":
        writer.add_key_length(key_width)
        return
    writer.add_head_count_kv(1)
    writer.add_key_length(config["kv_lora_rank"] + config["qk_rope_head_dim"])
    writer.add_value_length(config["kv_lora_rank"])
    writer.add_key_length_mla(key_width)
    writer.add_value_length_mla(config["v_head_dim"])


def _add_gemma4(writer, config):
    layers = range(config["num_hidden_layers"])
    by_layer = [config | config["per_layer_config"].get(str(index), {}) for index in layers]
    writer.add_head_count_kv([layer["num_key_value_heads"] for layer in by_layer])
    writer.add_key_length(_global_head_dim(config))
    writer.add_rope_dimension_count(_global_head_dim(config))
    writer.add_key_length_swa(config["head_dim"])
    writer.add_rope_dimension_count_swa(config["head_dim"])
    writer.add_rope_freq_base_swa(config["rope_parameters"]["sliding_attention"]["rope_theta"])
    if config["use_double_wide_mlp"]:
        first_sharing = len(layers) - config["num_kv_shared_layers"]
        width = config["intermediate_size"]
        writer.add_feed_forward_length([width if index < first_sharing else 2 * width for index in layers])


def _global_head_dim(config):
    return config["per_layer_config"][str(config["num_hidden_layers"] - 1)]["head_dim"]


def converted_tensors(folder, config):
    """Return a checkpoint's tensors as the converter would write them, by their names in the file."""
    architecture = ARCHITECTURES[config["model_type"]]
    by_name = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    # DeepSeek-V3.2 has GLM-5's tensors, and not every release of the package knows it.
    names = gguf.get_tensor_name_map(by_name.get(architecture, by_name["glm-dsa"]), config["num_hidden_layers"] + 1)
    mtp_layer = config["num_hidden_layers"]
    tensors = {}
    for name, values in _with_stacked_experts(load_file(folder / "model.safetensors")):
        if re.search(TOWER_NAMES, name):
            continue
        name = name.replace("language_model.", "").replace("text_model.", "")
        name = name.replace("mtp.layers.0.", f"model.layers.{mtp_layer}.")
        module = name.removeprefix(f"model.layers.{mtp_layer}.").removesuffix(".weight")
        if module in NEXTN_NAMES:
            changed = _changed_values(architecture, config, name, values)
            tensors[f"blk.{mtp_layer}.nextn.{NEXTN_NAMES[module]}.weight"] = changed
            continue
        for pattern, replacement in RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if router_scale := re.fullmatch(r"model\.layers\.(\d+)\.(router\.\w*scale)", name):
            tensors[f"blk.{router_scale[1]}.{ROUTER_SCALES[router_scale[2]]}"] = values
            continue
        for part_name, part in _changed(architecture, config, name, values):
            tensors[names.get_name(part_name, (".weight", ".bias"))] = part
    if architecture == "gemma4":  # a huge divisor stops a pair from rotating
        pairs = _global_head_dim(config) // 2
        rotating = int(pairs * config["rope_parameters"]["full_attention"]["partial_rotary_factor"])
        tensors["rope_freqs.weight"] = torch.tensor([1.0] * rotating + [1e30] * (pairs - rotating))
    return tensors


def _with_stacked_experts(tensors):
    for name, values in tensors.items():
        if ".experts.0." in name:
            siblings = (name.replace(".experts.0.", f".experts.{expert}.") for expert in range(99))
            stack = torch.stack([tensors[sibling] for sibling in siblings if sibling in tensors])
            yield name.replace(".experts.0.", ".experts."), stack
        elif not re.search(r"\.experts\.\d+\.", name):
            yield name, values


def _changed(architecture, config, name, values):
    """Yield the tensors that one becomes, still under names that the package's table knows."""
    if architecture == "gpt-oss" and ".experts." in name:  # its stacks have their inputs first
        values = values.mT if name.endswith("weight") else values
    if "gate_up_proj" in name and architecture not in ("phi3", "gemma4"):
        yield from zip(
            (name.replace("gate_up", "gate"), name.replace("gate_up", "up")),
            _split_gate_up(architecture, config, values),
            strict=True,
        )
    elif "kv_b_proj" in name and architecture != "minicpm3":
        by_head = values.unflatten(0, (config["num_attention_heads"], -1))
        k_b, v_b = by_head.split([config["qk_nope_head_dim"], config["v_head_dim"]], dim=1)
        yield name.replace("kv_b", "k_b"), k_b.mT
        yield name.replace("kv_b", "v_b"), v_b
    elif "in_proj_qkvz" in name:
        qkv, z = _split_qkvz(config, values)
        yield name.replace("qkvz", "qkv"), qkv
        yield name.replace("qkvz", "z"), z
    else:
        yield name, _changed_values(architecture, config, name, values)


def _split_gate_up(architecture, config, values):
    if architecture == "gpt-oss":  # they alternate
        return values[:, 0::2], values[:, 1::2]
    has_inputs_first = values.ndim == 3 and values.shape[-1] != config["hidden_size"]
    return (values.mT if has_inputs_first else values).chunk(2, dim=-2)


def _split_qkvz(config, values):
    """Qwen3-Next holds q, k, v and z for each group in turn. The file has all of q, k and v, and then z apart."""
    groups = config["linear_num_key_heads"]
    key_width = config["linear_key_head_dim"]
    value_width = config["linear_num_value_heads"] // groups * config["linear_value_head_dim"]
    parts = values.unflatten(0, (groups, -1)).split([key_width, key_width, value_width, value_width], dim=1)
    q, k, v, z = (part.flatten(0, 1) for part in parts)
    return torch.cat([q, k, v]), z


def _changed_values(architecture, config, name, values):
    if name.endswith("A_log"):
        values = -values.exp()
    if re.search(r"(conv1d|conv\.conv)\.weight", name):
        values = values.squeeze(1)[None, :, None] if architecture == "kimi-linear" else values.squeeze(1)
    if name.endswith("linear_attn.norm.weight"):
        return values
    if "linear_attn" in name and architecture != "qwen3next":
        return _with_tiled_value_heads(config, name, values)
    if architecture in PERMUTES_QK and re.search("[qk]_proj", name):
        return values.unflatten(0, (-1, 2, config["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
    if architecture in ("gemma3", *QWEN_HYBRIDS) and "norm" in name:
        return values + 1
    return values


def _with_tiled_value_heads(config, name, values):
    """Move the value heads from group by group to each group's first, then each group's second."""
    groups = config["linear_num_key_heads"]
    per_group = config["linear_num_value_heads"] // groups
    axis = 1 if "out_proj" in name else 0
    qk_width = 2 * groups * config["linear_key_head_dim"] if re.search("qkv|conv", name) else 0
    qk, v = values.tensor_split([qk_width], dim=axis)
    v = v.unflatten(axis, (groups, per_group, -1)).transpose(axis, axis + 1).flatten(axis, axis + 2)
    return torch.cat([qk, v], dim=axis)
