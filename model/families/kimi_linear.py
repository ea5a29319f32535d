"""Kimi Linear: delta nets with a decay for each channel, beside MLA with no rope."""

from latentserve.model.config import Config
from latentserve.model.families.common import latent, layer_count, with_deepseeks_experts, with_recurrent
from latentserve.model.families.lfm2 import NUMBERED_PARTS
from latentserve.model.families.qwen_hybrid import LINEAR
from latentserve.model.families.rope import FULL
from latentserve.model.spec import DeltaNetSpec, ModelSpec, RopeSpec

SPELLINGS = {  # DeepSeek's name for each setting, its others, and its default
    "max_position_embeddings": (("model_max_length",), 1 << 20),
    "norm_topk_prob": (("moe_renormalize",), True),
    "n_group": (("num_expert_group",), 1),
    "n_routed_experts": (("num_experts", "num_local_experts"), 256),
    "num_experts_per_tok": (("num_experts_per_token",), 8),
    "n_shared_experts": (("num_shared_experts",), 1),
}
DEFAULTS = {"topk_group": 1, "routed_scaling_factor": 2.446, "first_k_dense_replace": 1, "rms_norm_eps": 1e-5}


def kimi_linear(config: Config) -> ModelSpec:
    for name, (others, default) in SPELLINGS.items():
        config = config.fixing(**{name: next((config.get(own) for own in (*others, name) if own in config), default)})
    config.choice("hidden_act", "silu")
    config.choice("mla_use_nope", True)
    config.choice("moe_router_activation_func", "sigmoid")
    own = config.section("linear_attn_config")
    heads = own.integer("num_heads", config.integer("linear_num_heads", 32))
    width = own.integer("head_dim", config.integer("linear_head_dim", 128))
    taps = own.integer("short_conv_kernel_size", config.integer("linear_conv_kernel_dim", 4))
    delta = DeltaNetSpec(taps=taps, heads=heads, groups=heads, key_width=width, value_width=width, layout="low rank")
    plain = config.assuming(**DEFAULTS).fixing(layer_types=None, rope_scaling=None, rope_parameters=None)
    spec = with_deepseeks_experts(latent(plain), plain, "sigmoid")
    still = RopeSpec((0.0,) * (spec.shape.rope_width // 2), 1.0, None, interleaved=False)
    spec = with_recurrent(spec.with_mixers(rope=still), config, _kinds(config, own), delta)
    return spec.with_names({r"\.block_sparse_moe\.": ".mlp.", r"\.forget_gate\.": ".", **NUMBERED_PARTS})


def _kinds(config: Config, own: Config) -> list[str]:
    layers = range(layer_count(config))
    if "layer_types" in config:
        return config.choices("layer_types", len(layers), LINEAR, FULL)
    full = [number - 1 for number in own.integers("full_attn_layers")] if "full_attn_layers" in own else layers[4::4]
    return [FULL if layer in full else LINEAR for layer in layers]
