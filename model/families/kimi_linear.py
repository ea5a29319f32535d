"""Kimi Linear: Kimi Delta Attention, a DeltaNet with a decay for each channel, beside MLA with no RoPE."""

import math

from latentserve.model.config import Config
from latentserve.model.families.common import (
    MIXTRAL_MLP_NAMES,
    mla_model,
    num_layers,
    with_deepseek_moe,
    with_recurrent_layers,
)
from latentserve.model.families.deepseek import gguf_mla, gguf_moe
from latentserve.model.gguf.metadata import (
    SIGMOID,
    Architecture,
    ConfigDict,
    GgufModel,
)
from latentserve.model.gguf.tensors import as_a_log, as_conv_weight, reshaped
from latentserve.model.spec import (
    FULL_ATTENTION,
    LINEAR_ATTENTION,
    DeltaNetSpec,
    ModelSpec,
    RopeSpec,
)
from latentserve.model.weights.source import StoredTensor

# For DeepSeek's name of each setting: Kimi's names for it, which win, and its default.
SPELLINGS = {
    "max_position_embeddings": (("model_max_length",), 1 << 20),
    "norm_topk_prob": (("moe_renormalize",), True),
    "n_group": (("num_expert_group",), 1),
    "n_routed_experts": (("num_experts", "num_local_experts"), 256),
    "num_experts_per_tok": (("num_experts_per_token",), 8),
    "n_shared_experts": (("num_shared_experts",), 1),
}
DEFAULTS = {"topk_group": 1, "routed_scaling_factor": 2.446, "first_k_dense_replace": 1, "rms_norm_eps": 1e-5}
NAMES = {r"\.block_sparse_moe\.": ".mlp.", r"\.forget_gate\.": ".", **MIXTRAL_MLP_NAMES}


def kimi_linear(config: Config) -> ModelSpec:
    for name, (kimi_names, default) in SPELLINGS.items():
        config = config.with_overrides(**{name: config.get(config.first_given(*kimi_names, name), default)})
    config.expect("hidden_act", "silu")
    config.expect("mla_use_nope", True)
    config.expect("moe_router_activation_func", "sigmoid")
    linear = config.section("linear_attn_config")
    heads = linear.integer("num_heads", config.integer("linear_num_heads", 32))
    head_dim = linear.integer("head_dim", config.integer("linear_head_dim", 128))
    delta_net = DeltaNetSpec(
        conv_kernel_size=linear.integer("short_conv_kernel_size", config.integer("linear_conv_kernel_dim", 4)),
        heads=heads,
        groups=heads,
        key_width=head_dim,
        value_width=head_dim,
        layout="low rank",
    )
    all_mla = config.with_defaults(**DEFAULTS).with_overrides(layer_types=None, rope_scaling=None, rope_parameters=None)
    spec = with_deepseek_moe(mla_model(all_mla), all_mla, "sigmoid")
    no_rotation = RopeSpec((0.0,) * (spec.shape.rope_width // 2), 1.0, None, interleaved=False)
    spec = with_recurrent_layers(spec.with_mixers(rope=no_rotation), config, _layer_types(config, linear), delta_net)
    return spec.with_names(NAMES)


def _layer_types(config: Config, linear: Config) -> list[str]:
    layers = range(num_layers(config))
    if "layer_types" in config:
        return config.choices("layer_types", len(layers), LINEAR_ATTENTION, FULL_ATTENTION)
    if "full_attn_layers" in linear:
        full_layers = [number - 1 for number in linear.integers("full_attn_layers")]  # they count from 1
    else:
        full_layers = list(layers[4::4])
    return [FULL_ATTENTION if index in full_layers else LINEAR_ATTENTION for index in layers]


GGUF_NAMES = {
    **{f"ssm_conv1d_{part}": f"self_attn.{part}_conv1d" for part in "qkv"},
    **{f"ssm_{part}": f"self_attn.{part}_proj" for part in ("f_a", "f_b", "g_a", "g_b")},
    "ssm_beta": "self_attn.b_proj",
    "ssm_a": "self_attn.A_log",
    "ssm_dt.bias": "self_attn.dt_bias",
    "ssm_norm": "self_attn.o_norm",
}


def _gguf_kimi_linear(model: GgufModel) -> ConfigDict:
    keys = model.keys
    keys.expect("expert_gating_func", SIGMOID)
    config = gguf_mla(model) | gguf_moe(model)
    keys.expect("kda.safe_gate", False)
    return config | {
        "layer_types": [LINEAR_ATTENTION if is_kda else FULL_ATTENTION for is_kda in model.layers_have("ssm_a")],
        "linear_num_heads": keys.get("attention.head_count"),
        "linear_head_dim": keys.get("kda.head_dim"),
        "linear_conv_kernel_dim": keys.get("ssm.conv_kernel"),
        "norm_topk_prob": keys.flag("expert_weights_norm", True),  # the converter leaves the key out
        "num_local_experts": None,
    }


def _restore_tensor(model: GgufModel, name: str, tensor: StoredTensor) -> dict[str, StoredTensor]:
    if name.endswith("conv1d.weight"):
        tensor = as_conv_weight(tensor)
    elif name.endswith("A_log"):
        tensor = as_a_log(reshaped(tensor, 1, 1, math.prod(tensor.shape), 1))
    return {name: tensor}


MODEL_TYPES = {"kimi_linear": kimi_linear}
GGUF_ARCHITECTURES = {"kimi-linear": Architecture("kimi_linear", _gguf_kimi_linear, GGUF_NAMES, _restore_tensor)}
