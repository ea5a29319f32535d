"""Qwen3-Next and Qwen3.5, in which three layers of four are gated delta nets."""

from dataclasses import replace
from typing import Literal

from latentserve.model.config import Config
from latentserve.model.families.common import grouped, layer_count, with_recurrent
from latentserve.model.families.qwen import with_qwens_experts
from latentserve.model.families.rope import FULL, rope_settings, with_rope
from latentserve.model.spec import DeltaNetSpec, MlpSpec, ModelSpec

LINEAR = "linear_attention"
SIZES = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4}
SIZES |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}


def qwen3_5_text(config: Config) -> ModelSpec:
    return _hybrid(with_rope(config.assuming(mrope_section=[11, 11, 10]), mrope_interleaved=True), "apart")


def qwen3_5_moe_text(config: Config) -> ModelSpec:
    config = config.fixing(intermediate_size=1, norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=None)
    return _with_experts(qwen3_5_text(config), config)


def qwen3_next(config: Config) -> ModelSpec:
    layout = config.choice("linear_layout", "by group", "apart")  # llama.cpp's converter takes the modules apart
    return _with_experts(_hybrid(config, layout), config.assuming(norm_topk_prob=True))


def _hybrid(config: Config, layout: Literal["apart", "by group"]) -> ModelSpec:
    config = with_rope(config, partial_rotary_factor=rope_settings(config).number("partial_rotary_factor", 0.25))
    config, period = config.assuming(**SIZES), config.integer("full_attention_interval", 4)
    config.choice("hidden_act", "silu", "swish")
    config.choice("output_gate_type", "silu", "swish")
    config.choice("attn_output_gate", True)
    usual = [LINEAR if (layer + 1) % period else FULL for layer in range(layer_count(config))]
    kinds = config.fixing(layer_types=config.get("layer_types", usual)).choices("layer_types", len(usual), LINEAR, FULL)
    heads, groups = config.integer("linear_num_value_heads"), config.integer("linear_num_key_heads")
    if heads % groups:
        raise config.refusal("linear_num_key_heads", f"must divide the {heads} value heads")
    widths = {f"{part}_width": config.integer(f"linear_{part}_head_dim") for part in ("key", "value")}
    delta = DeltaNetSpec(
        taps=config.integer("linear_conv_kernel_dim"), heads=heads, groups=groups, layout=layout, **widths
    )
    spec = grouped(config.fixing(layer_types=None, sliding_window=None), partial_rope=True)
    spec = with_recurrent(spec.with_mixers(qk_norm="each head", output_gate=True), config, kinds, delta)
    return replace(spec, norm_offset=1.0).with_names({}, [r"^(model\.)?mtp\."])


def _with_experts(spec: ModelSpec, config: Config) -> ModelSpec:
    shared = MlpSpec(config.integer("shared_expert_intermediate_size"))
    spec = with_qwens_experts(spec, config).with_experts(shared=shared, shared_gate=True)
    return spec.with_names({r"\.shared_expert\.": ".shared_experts."})
