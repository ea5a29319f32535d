"""Mistral 7B; Ministral 3, which scales its queries by position; and Mistral 4, which does so with MLA."""

from latentserve.model.config import Config
from latentserve.model.families.common import grouped, latent, with_deepseeks_experts
from latentserve.model.families.rope import with_rope, without_query_growth
from latentserve.model.spec import ModelSpec

YARN = {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
MINISTRAL_ROPE = YARN | {"rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16_384}
MISTRAL4_ROPE = YARN | {"rope_theta": 1e4, "factor": 128.0, "original_max_position_embeddings": 8192}


def mistral(config: Config) -> ModelSpec:
    return grouped(config.assuming(sliding_window=4096, num_key_value_heads=8))


def ministral3(config: Config) -> ModelSpec:
    config = config.assuming(rope_parameters=MINISTRAL_ROPE, num_key_value_heads=8, head_dim=128, rms_norm_eps=1e-5)
    config, growth = without_query_growth(config.fixing(attention_bias=False, mlp_bias=False, layer_types=None))
    return grouped(config).with_mixers(query_growth=growth)


def mistral4(config: Config) -> ModelSpec:
    config = config.assuming(
        rope_parameters=MISTRAL4_ROPE, rope_interleave=True, norm_topk_prob=True, n_shared_experts=1
    )
    config.choice("n_group", 1)
    # Its partial_rotary_factor only says again which part of a key MLA turns.
    config, growth = without_query_growth(with_rope(config.fixing(mlp_bias=False), partial_rotary_factor=None))
    return with_deepseeks_experts(latent(config).with_mixers(query_growth=growth), config, "softmax")
