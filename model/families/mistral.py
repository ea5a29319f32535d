"""Mistral 7B; Ministral 3, which scales its queries by position; and Mistral 4, which does so with MLA and experts."""

from latentserve.model.config import Config
from latentserve.model.families.common import (
    gqa_model,
    mla_model,
    with_deepseek_moe,
)
from latentserve.model.families.deepseek import gguf_deepseek
from latentserve.model.families.rope import take_query_scaling, with_rope
from latentserve.model.gguf.metadata import (
    ROPE_THETA,
    Architecture,
    ConfigDict,
    GgufModel,
)
from latentserve.model.spec import (
    ModelSpec,
)

YARN = {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
MINISTRAL3_ROPE = YARN | {"rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16_384}
MISTRAL4_ROPE = YARN | {"rope_theta": 1e4, "factor": 128.0, "original_max_position_embeddings": 8192}


def mistral(config: Config) -> ModelSpec:
    return gqa_model(config.with_defaults(sliding_window=4096, num_key_value_heads=8))


def ministral3(config: Config) -> ModelSpec:
    config = config.with_defaults(
        rope_parameters=MINISTRAL3_ROPE, num_key_value_heads=8, head_dim=128, rms_norm_eps=1e-5
    )
    config = config.with_overrides(attention_bias=False, mlp_bias=False, layer_types=None)
    config, query_scaling = take_query_scaling(config)
    return gqa_model(config).with_mixers(query_scaling=query_scaling)


def mistral4(config: Config) -> ModelSpec:
    config = config.with_defaults(
        rope_parameters=MISTRAL4_ROPE, rope_interleave=True, norm_topk_prob=True, n_shared_experts=1
    )
    config.expect("n_group", 1)
    # Its partial_rotary_factor only repeats which part of a key MLA rotates.
    config = with_rope(config.with_overrides(mlp_bias=False), partial_rotary_factor=None)
    config, query_scaling = take_query_scaling(config)
    return with_deepseek_moe(mla_model(config).with_mixers(query_scaling=query_scaling), config, "softmax")


def _gguf_mistral3(model: GgufModel) -> ConfigDict:
    rope = model.rope(
        mscale=1.0,
        mscale_all_dim=model.keys.get("rope.scaling.yarn_log_multiplier"),
        llama_4_scaling_beta=model.keys.get("attention.temperature_scale"),
    )
    return {"rope_parameters": rope}


MODEL_TYPES = {"mistral": mistral, "ministral3": ministral3, "mistral4": mistral4}
GGUF_ARCHITECTURES = {
    "mistral3": Architecture("ministral3", _gguf_mistral3, permuted_qk=True, required=(ROPE_THETA,)),
    "mistral4": Architecture("mistral4", gguf_deepseek),
}
