"""Qwen3-Next and Qwen3.5, in which three layers of four are Gated DeltaNet, and the fourth is gated attention."""

import math
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from latentserve.model.config import Config
from latentserve.model.errors import ModelError
from latentserve.model.families.common import (
    gqa_model,
    num_layers,
    with_full_attention_every,
    with_recurrent_layers,
)
from latentserve.model.families.qwen import with_qwen_moe
from latentserve.model.families.rope import rope_settings, with_rope
from latentserve.model.gguf.metadata import (
    Architecture,
    ConfigDict,
    GgufModel,
)
from latentserve.model.gguf.tensors import as_a_log, as_conv_weight, reshaped, with_columns, with_rows
from latentserve.model.spec import (
    FULL_ATTENTION,
    LINEAR_ATTENTION,
    DeltaNetSpec,
    MlpSpec,
    ModelSpec,
)
from latentserve.model.weights.source import StoredTensor

DEFAULTS = {
    "head_dim": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


def qwen3_5_text(config: Config) -> ModelSpec:
    return _hybrid(with_rope(config.with_defaults(mrope_section=[11, 11, 10]), mrope_interleaved=True), "apart")


def qwen3_5_moe_text(config: Config) -> ModelSpec:
    # No layer is dense, so its config has no intermediate_size, and any will do.
    config = config.with_overrides(
        intermediate_size=1, norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=None
    )
    return _with_moe(qwen3_5_text(config), config)


def qwen3_next(config: Config) -> ModelSpec:
    layout = config.choice("linear_layout", "by group", "apart")  # our own field: llama.cpp's converter splits modules
    return _with_moe(_hybrid(config, layout), config.with_defaults(norm_topk_prob=True))


def _hybrid(config: Config, layout: Literal["apart", "by group"]) -> ModelSpec:
    config = with_rope(config, partial_rotary_factor=rope_settings(config).number("partial_rotary_factor", 0.25))
    config = config.with_defaults(**DEFAULTS)
    config.expect("hidden_act", "silu", "swish")
    config.expect("output_gate_type", "silu", "swish")
    config.expect("attn_output_gate", True)
    # Qwen3-Next has an MTP head that its config does not mention.
    config = config.with_defaults(num_nextn_predict_layers=config.integer("mtp_num_hidden_layers", 1, least=0))
    with_types = with_full_attention_every(config.integer("full_attention_interval", 4), config, LINEAR_ATTENTION)
    types = with_types.choices("layer_types", num_layers(config), LINEAR_ATTENTION, FULL_ATTENTION)
    delta_net = DeltaNetSpec(
        conv_kernel_size=config.integer("linear_conv_kernel_dim"),
        heads=config.integer("linear_num_value_heads"),
        groups=config.integer("linear_num_key_heads"),
        key_width=config.integer("linear_key_head_dim"),
        value_width=config.integer("linear_value_head_dim"),
        layout=layout,
    )
    if delta_net.heads % delta_net.groups:
        raise config.error("linear_num_key_heads", f"must divide the {delta_net.heads} value heads")
    spec = gqa_model(config.with_overrides(layer_types=None, sliding_window=None), partial_rope=True)
    spec = with_recurrent_layers(spec.with_mixers(qk_norm="each head", output_gate=True), config, types, delta_net)
    return replace(spec, norm_offset=1.0).with_names(skipped=[r"^(model\.)?mtp\."])


def _with_moe(spec: ModelSpec, config: Config) -> ModelSpec:
    shared = MlpSpec(config.integer("shared_expert_intermediate_size"))
    spec = with_qwen_moe(spec, config).with_experts(shared=shared, shared_gate=True)
    return spec.with_names({r"\.shared_expert\.": ".shared_experts."})


GGUF_NAMES = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_ba": "linear_attn.in_proj_ba",
    "attn_qkv_gate": "linear_attn.in_proj_qkv_z",  # `_split_projections` takes this and the next apart
    "ssm_beta_alpha": "linear_attn.in_proj_b_a",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_dt": "linear_attn.dt_bias",  # Ollama's
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}


def _gguf_hybrid(model: GgufModel) -> ConfigDict:
    keys = model.keys
    value_heads = keys.integer("ssm.time_step_rank")
    keys.expect("ssm.v_head_reordered", model.architecture != "qwen3next")  # Ollama's key: see `_regroup_value_heads`
    mrope_section = keys.integers("rope.dimension_sections")[:3] or None
    has_attention = model.layers_have("attn_output.weight")
    return {
        "layer_types": [FULL_ATTENTION if attends else LINEAR_ATTENTION for attends in has_attention],
        "linear_conv_kernel_dim": keys.get("ssm.conv_kernel"),
        "linear_key_head_dim": keys.get("ssm.state_size"),
        "linear_value_head_dim": keys.integer("ssm.inner_size") // value_heads,
        "linear_num_key_heads": keys.get("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_layout": "by group" if any(model.layers_have("ssm_in.weight")) else "apart",
        "shared_expert_intermediate_size": keys.get("expert_shared_feed_forward_length"),
        "mlp_only_layers": model.dense_layers,
        "rope_parameters": model.rope(partial_rotary_factor=model.rotary_fraction(), mrope_section=mrope_section),
    }


def _restore_tensor(model: GgufModel, name: str, tensor: StoredTensor) -> dict[str, StoredTensor]:
    if name.endswith("conv1d.weight"):
        tensor = as_conv_weight(tensor)
    elif name.endswith("shared_expert_gate.weight"):
        tensor = reshaped(tensor, 1, math.prod(tensor.shape))
    elif name.endswith("A_log"):
        tensor = as_a_log(reshaped(tensor, math.prod(tensor.shape)))
    if not name.startswith("linear_attn."):
        return {name: tensor}
    parts = _split_projections(model, name, tensor)
    return {part_name: _regroup_value_heads(model, part_name, part) for part_name, part in parts.items()}


def _split_projections(model: GgufModel, name: str, tensor: StoredTensor) -> dict[str, StoredTensor]:
    """Split a tensor that holds two input projections, unless the whole layer is in the "by group" layout."""
    projections = name.removeprefix("linear_attn.in_proj_").removesuffix(".weight")
    rows = torch.arange(tensor.shape[0])
    if projections in ("qkv_z", "b_a"):
        second_width = model.keys.integer("ssm.inner_size" if projections == "qkv_z" else "ssm.time_step_rank")
        parts = dict(zip(projections.split("_"), rows.tensor_split([-second_width]), strict=True))
    elif projections == "ba" and not any(model.layers_have("ssm_in.weight")):
        by_group = _by_head(model, name, rows, model.keys.integer("ssm.group_count"), 2)
        parts = {"b": by_group[:, 0].flatten(), "a": by_group[:, 1].flatten()}
    else:
        return {name: tensor}
    return {f"linear_attn.in_proj_{part}.weight": with_rows(tensor, indices) for part, indices in parts.items()}


def _regroup_value_heads(model: GgufModel, name: str, tensor: StoredTensor) -> StoredTensor:
    """Restore the published order of the value heads, in which those that share a key head are neighbours.

    Qwen3.5's GGUF files have the first value head of every key head, then the second of every one, and so on.
    """
    heads = model.keys.integer("ssm.time_step_rank")
    groups = model.keys.integer("ssm.group_count")
    if model.architecture == "qwen3next" or heads == groups or name.endswith("norm.weight"):
        return tensor
    heads_are_columns = "out_proj" in name
    qk_width = 2 * groups * model.keys.integer("ssm.state_size")
    first_value = qk_width if "qkv" in name or "conv" in name else 0
    indices = torch.arange(tensor.shape[-1 if heads_are_columns else 0])
    values = _by_head(model, name, indices[first_value:], heads // groups, groups).transpose(0, 1)
    order = torch.cat([indices[:first_value], values.flatten()])
    return with_columns(tensor, order) if heads_are_columns else with_rows(tensor, order)


def _by_head(model: GgufModel, name: str, indices: Tensor, *counts: int) -> Tensor:
    """View indices as [*counts, the rest], or refuse the tensor if they do not divide so."""
    if not len(indices) or not all(counts) or len(indices) % math.prod(counts):
        raise ModelError(f"{model.keys.path}: {name} cannot be shared evenly among the heads that the file names.")
    return indices.view(*counts, -1)


MODEL_TYPES = {"qwen3_5_moe_text": qwen3_5_moe_text, "qwen3_5_text": qwen3_5_text, "qwen3_next": qwen3_next}
GGUF_ARCHITECTURES = {
    "qwen35": Architecture("qwen3_5_text", _gguf_hybrid, GGUF_NAMES, _restore_tensor, norm_offset=1.0),
    "qwen35moe": Architecture("qwen3_5_moe_text", _gguf_hybrid, GGUF_NAMES, _restore_tensor, norm_offset=1.0),
    "qwen3next": Architecture("qwen3_next", _gguf_hybrid, GGUF_NAMES, _restore_tensor, norm_offset=1.0),
}
