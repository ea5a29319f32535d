"""MiniCPM3."""

import math

from latentserve.model.config import Config
from latentserve.model.families.common import latent, layer_count
from latentserve.model.spec import ModelSpec


def minicpm3(config: Config) -> ModelSpec:
    config = config.assuming(scale_emb=12, scale_depth=1.4, dim_model_base=256, rms_norm_eps=1e-5)
    hidden, depth = config.integer("hidden_size"), math.sqrt(layer_count(config))
    value_width = config.get("v_head_dim", hidden // config.integer("num_attention_heads"))
    spec = latent(config.assuming(tie_word_embeddings=True).fixing(rope_interleave=False, v_head_dim=value_width))
    return spec.with_scales(
        embedding=config.number("scale_emb"),
        branches=config.number("scale_depth", depth) / depth,
        logits=config.number("dim_model_base", hidden) / hidden,
    )
