"""Qwen2.5, Qwen3 with and without experts, and the text model of Qwen3-VL."""

from dataclasses import replace

from latentserve.model.config import Config
from latentserve.model.families.common import (
    gqa_model,
    with_deepseek_moe,
)
from latentserve.model.families.rope import with_rope
from latentserve.model.gguf.metadata import (
    ROPE_THETA,
    Architecture,
    ConfigDict,
    GgufModel,
)
from latentserve.model.spec import (
    ModelSpec,
)

WINDOW_DEFAULTS = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}


def qwen2(config: Config) -> ModelSpec:
    return gqa_model(config.with_defaults(**WINDOW_DEFAULTS)).with_mixers(input_bias=True, output_bias=False)


def qwen3(config: Config) -> ModelSpec:
    return gqa_model(config.with_defaults(**WINDOW_DEFAULTS, head_dim=128)).with_mixers(qk_norm="each head")


def qwen3_moe(config: Config) -> ModelSpec:
    config = config.with_defaults(**WINDOW_DEFAULTS).with_overrides(max_window_layers=0, layer_types=None)
    return with_qwen_moe(gqa_model(config).with_mixers(qk_norm="each head"), config)


def qwen3_vl_text(config: Config) -> ModelSpec:
    return qwen3(_with_mrope(config))


def qwen3_vl_moe_text(config: Config) -> ModelSpec:
    spec = qwen3_moe(_with_mrope(config).with_overrides(norm_topk_prob=True))
    return replace(spec, naming=replace(spec.naming, experts_may_be_transposed=True))


def with_qwen_moe(spec: ModelSpec, config: Config) -> ModelSpec:
    """Put a mixture of experts in the layers that have one, as a config in Qwen's spelling describes it."""
    step = config.integer("decoder_sparse_step", 1)
    dense_layers = config.integers("mlp_only_layers")
    types = ["dense" if index in dense_layers or (index + 1) % step else "sparse" for index in spec.layer_indices]
    num_experts = config.integer(config.first_given("num_local_experts", "num_experts"))
    config = config.with_overrides(n_routed_experts=num_experts, mlp_layer_types=types)
    return with_deepseek_moe(spec, config, "softmax")


def _with_mrope(config: Config) -> Config:
    config = config.with_defaults(rope_theta=500_000.0, mrope_section=[24, 20, 20]).with_overrides(sliding_window=None)
    return with_rope(config, mrope_interleaved=True)


def _gguf_qwen3_moe(model: GgufModel) -> ConfigDict:
    return {"norm_topk_prob": True, "mlp_only_layers": model.dense_layers}


def _gguf_qwen3_vl(model: GgufModel) -> ConfigDict:
    return {"rope_parameters": model.rope(mrope_section=model.keys.integers("rope.dimension_sections")[:3])}


def _gguf_qwen3_vl_moe(model: GgufModel) -> ConfigDict:
    return _gguf_qwen3_vl(model) | _gguf_qwen3_moe(model)


MODEL_TYPES = {
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "qwen3_vl_moe_text": qwen3_vl_moe_text,
    "qwen3_vl_text": qwen3_vl_text,
}
GGUF_ARCHITECTURES = {
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", _gguf_qwen3_moe),
    "qwen3vl": Architecture("qwen3_vl_text", _gguf_qwen3_vl, required=(ROPE_THETA,)),
    "qwen3vlmoe": Architecture("qwen3_vl_moe_text", _gguf_qwen3_vl_moe, required=(ROPE_THETA,)),
}
