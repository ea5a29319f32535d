"""The architectures with recurrent layers: their configs, and the tensors that llama.cpp's converter reshapes."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from latentserve.kernels.blocks import Blocks
from latentserve.model.errors import ModelError
from latentserve.model.families.qwen_hybrid import LINEAR
from latentserve.model.families.rope import FULL
from latentserve.model.gguf.metadata import ConfigDict, GgufModel
from latentserve.model.portable_math import log
from latentserve.model.weights.source import LazyTensor, StoredTensor, Values, dequantized, select_rows

QWEN_NAMES = {
    **{f"attn_{name}": f"linear_attn.in_proj_{own}" for name, own in (("qkv", "qkv"), ("gate", "z"))},
    **{f"ssm_{name}": f"linear_attn.in_proj_{own}" for name, own in (("beta", "b"), ("alpha", "a"), ("in", "qkvz"))},
    "attn_qkv_gate": "linear_attn.in_proj_qkv_z",
    "ssm_beta_alpha": "linear_attn.in_proj_b_a",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_dt": "linear_attn.dt_bias",  # Ollama's
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
KIMI_NAMES = {
    **{f"ssm_conv1d_{part}": f"self_attn.{part}_conv1d" for part in "qkv"},
    **{f"ssm_{part}": f"self_attn.{part}_proj" for part in ("f_a", "f_b", "g_a", "g_b")},
    "ssm_beta": "self_attn.b_proj",
    "ssm_a": "self_attn.A_log",
    "ssm_dt.bias": "self_attn.dt_bias",
    "ssm_norm": "self_attn.o_norm",
}
LFM2_NAMES = {f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")}


def qwen_config(model: GgufModel) -> ConfigDict:
    own, heads = model.own, model.own.integer("ssm.time_step_rank")
    own.choice("ssm.v_head_reordered", model.architecture != "qwen3next")  # Ollama's key: see `_untiled`
    sections = {"mrope_section": own.integers("rope.dimension_sections")[:3] or None}
    turned = (own.integer("rope.dimension_count") + 0.5) / model.head_width
    return {
        "layer_types": [FULL if attends else LINEAR for attends in model.having("attn_output.weight")],
        "linear_conv_kernel_dim": own.get("ssm.conv_kernel"),
        "linear_key_head_dim": own.get("ssm.state_size"),
        "linear_value_head_dim": own.integer("ssm.inner_size") // heads,
        "linear_num_key_heads": own.get("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_layout": "by group" if any(model.having("ssm_in.weight")) else "apart",
        "shared_expert_intermediate_size": own.get("expert_shared_feed_forward_length"),
        "mlp_only_layers": [layer for layer, dense in enumerate(model.having("ffn_up.weight")) if dense],
        "rope_parameters": model.rope(partial_rotary_factor=min(1, turned), **sections),
    }


def lfm2_config(model: GgufModel) -> ConfigDict:
    return {
        "layer_types": [FULL if attends else "conv" for attends in model.having("attn_output.weight")],
        "norm_eps": model.own.get("attention.layer_norm_rms_epsilon"),
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": model.own.get("shortconv.l_cache"),
        "conv_bias": any(model.having("shortconv.conv.bias")),
        "num_experts": model.own.get("expert_count"),
        "num_dense_layers": sum(model.having("ffn_up.weight")),
        "routed_scaling_factor": model.own.get("expert_weights_scale") or None,
        "use_expert_bias": any(model.having("exp_probs_b.bias")),
    }


def kimi_config(model: GgufModel) -> ConfigDict:
    """Beside DeepSeek's. The converter does not note that the router's weights are normalised."""
    model.own.choice("kda.safe_gate", False)
    return {
        "layer_types": [LINEAR if recurs else FULL for recurs in model.having("ssm_a")],
        "linear_num_heads": model.own.get("attention.head_count"),
        "linear_head_dim": model.own.get("kda.head_dim"),
        "linear_conv_kernel_dim": model.own.get("ssm.conv_kernel"),
        "norm_topk_prob": model.own.flag("expert_weights_norm", True),
    }


def restored(model: GgufModel, name: str, stored: StoredTensor) -> dict[str, StoredTensor]:
    """A layer's tensor, which has its published name. Some stand for two."""
    if name.endswith(("conv1d.weight", "conv.conv.weight")):
        stored = _reshaped(stored, math.prod(stored.shape[:-1]), 1, stored.shape[-1])
    elif name.endswith("shared_expert_gate.weight"):
        stored = _reshaped(stored, 1, math.prod(stored.shape))
    elif name.endswith("A_log"):
        heads = math.prod(stored.shape)
        stored = _changed(_reshaped(stored, *((heads,) if "linear_attn" in name else (1, 1, heads, 1))), _logarithms)
    if not name.startswith("linear_attn."):
        return {name: stored}
    return {own: _untiled(model, own, part) for own, part in _apart(model, name, stored).items()}


def _apart(model: GgufModel, name: str, stored: StoredTensor) -> dict[str, StoredTensor]:
    rows, module = torch.arange(stored.shape[0]), name.removeprefix("linear_attn.in_proj_").removesuffix(".weight")
    parts: dict[str, Tensor] = {}
    if module in ("qkv_z", "b_a"):
        last = model.own.integer("ssm.inner_size" if module == "qkv_z" else "ssm.time_step_rank")
        parts = dict(zip(module.split("_"), rows.tensor_split([-last]), strict=True))
    elif module == "ba" and not any(model.having("ssm_in.weight")):
        by_group = _by_head(model, name, rows, model.own.integer("ssm.group_count"), 2)
        parts = {"b": by_group[:, 0].flatten(), "a": by_group[:, 1].flatten()}
    return {f"linear_attn.in_proj_{own}.weight": _rows(stored, some) for own, some in parts.items()} or {name: stored}


def _untiled(model: GgufModel, name: str, stored: StoredTensor) -> StoredTensor:
    """In Qwen3.5's files, the value heads are each group's first, then each group's second, and so on."""
    heads, groups = model.own.integer("ssm.time_step_rank"), model.own.integer("ssm.group_count")
    if model.architecture == "qwen3next" or heads == groups or name.endswith("norm.weight"):
        return stored
    by_input, keys = "out_proj" in name, 2 * groups * model.own.integer("ssm.state_size")
    places, first = torch.arange(stored.shape[-1 if by_input else 0]), keys if "qkv" in name or "conv" in name else 0
    order = torch.cat(
        [places[:first], _by_head(model, name, places[first:], heads // groups, groups).transpose(0, 1).flatten()]
    )
    return _changed(stored, partial(_columns, order=order)) if by_input else _rows(stored, order)


def _by_head(model: GgufModel, name: str, places: Tensor, *counts: int) -> Tensor:
    if not len(places) or not all(counts) or len(places) % math.prod(counts):
        raise ModelError(f"{model.own.path}: {name} cannot be shared evenly among the heads that the file names.")
    return places.view(*counts, -1)


def _changed(stored: StoredTensor, change: Callable[[Values], Values], *shape: int) -> StoredTensor:
    return LazyTensor(shape or stored.shape, lambda: change(stored.read()))


def _reshaped(stored: StoredTensor, *shape: int) -> StoredTensor:
    return _changed(stored, lambda values: dequantized(values).reshape(shape), *shape)


def _rows(stored: StoredTensor, rows: Tensor) -> StoredTensor:
    return _changed(stored, partial(select_rows, chosen=rows), len(rows), *stored.shape[1:])


def _columns(values: Values, order: Tensor) -> Values:
    if isinstance(values, Blocks):
        return replace(values, order=order.argsort().int())
    return values[:, order]


def _logarithms(values: Values) -> Tensor:
    """The converter stores minus their exponentials."""
    rates = -dequantized(values)
    return torch.tensor([log(rate) if rate >= 0 else math.nan for rate in rates.flatten().tolist()]).view(rates.shape)
