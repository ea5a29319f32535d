"""Qwen2.5, Qwen3 with and without experts, and the text model of Qwen3-VL."""

from dataclasses import replace

from latentserve.model.config import Config
from latentserve.model.families.common import grouped, with_deepseeks_experts
from latentserve.model.families.rope import with_rope
from latentserve.model.spec import ModelSpec

WINDOW = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}


def qwen2(config: Config) -> ModelSpec:
    return grouped(config.assuming(**WINDOW)).with_mixers(input_bias=True, output_bias=False)


def qwen3(config: Config) -> ModelSpec:
    return grouped(config.assuming(**WINDOW, head_dim=128)).with_mixers(qk_norm="each head")


def qwen3_moe(config: Config) -> ModelSpec:
    config = config.assuming(**WINDOW).fixing(max_window_layers=0, layer_types=None)
    return with_qwens_experts(grouped(config).with_mixers(qk_norm="each head"), config)


def with_qwens_experts(spec: ModelSpec, config: Config) -> ModelSpec:
    step, dense = config.integer("decoder_sparse_step", 1), config.integers("mlp_only_layers")
    config = config.fixing(
        n_routed_experts=config.integer("num_local_experts" if "num_local_experts" in config else "num_experts"),
        mlp_layer_types=["dense" if layer in dense or (layer + 1) % step else "sparse" for layer in spec.layer_indices],
    )
    return with_deepseeks_experts(spec, config, "softmax")


def qwen3_vl_text(config: Config) -> ModelSpec:
    return qwen3(_with_mrope(config))


def qwen3_vl_moe_text(config: Config) -> ModelSpec:
    spec = qwen3_moe(_with_mrope(config).fixing(norm_topk_prob=True))
    return replace(spec, naming=replace(spec.naming, experts_may_be_transposed=True))


def _with_mrope(config: Config) -> Config:
    config = config.assuming(rope_theta=500_000.0, mrope_section=[24, 20, 20]).fixing(sliding_window=None)
    return with_rope(config, mrope_interleaved=True)
