"""Gemma 3: norms before and after each branch, and five layers in six with a window and a rope of their own."""

import math
from dataclasses import replace

from latentserve.model.config import Config
from latentserve.model.families.common import grouped, one_full_layer_in
from latentserve.model.families.rope import with_local_rope
from latentserve.model.spec import ModelSpec, NormNames

NORMS = NormNames(
    "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
)
# The text_config of a published checkpoint leaves these out.
ASSUMED = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131_072}


def gemma3_text(config: Config) -> ModelSpec:
    config = config.assuming(**ASSUMED, vocab_size=262_208, sliding_window=4096, rope_theta=1e6)
    config.choice("use_bidirectional_attention", False)
    config = one_full_layer_in(config.integer("sliding_window_pattern", 6), config)
    spec = gemma(with_local_rope(config, config.number("rope_local_base_freq", 10_000)))
    return replace(spec.with_mixers(scale=1 / math.sqrt(config.number("query_pre_attn_scalar", 256))), norm_offset=1.0)


def gemma(config: Config) -> ModelSpec:
    """What Gemma 4 shares."""
    config.choice("attn_logit_softcapping", None)
    spec = grouped(with_activation(config).assuming(tie_word_embeddings=True).fixing(mlp_bias=False))
    cap = config.number("final_logit_softcapping") if "final_logit_softcapping" in config else None
    spec = replace(spec, embedding_scale=math.sqrt(spec.hidden_size), logits_cap=cap)
    return spec.with_mixers(qk_norm="each head").with_layers(norms=NORMS)


def with_activation(config: Config) -> Config:
    return config.fixing(hidden_act=config.get("hidden_activation", "gelu_pytorch_tanh"))
