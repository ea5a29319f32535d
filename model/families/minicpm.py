"""MiniCPM3: dense layers with MLA, and muP's multipliers."""

import math

from latentserve.model.config import Config
from latentserve.model.families.common import (
    mla_model,
    num_layers,
)
from latentserve.model.families.deepseek import gguf_mla
from latentserve.model.gguf.metadata import (
    Architecture,
)
from latentserve.model.spec import (
    ModelSpec,
)

DEFAULTS = {
    "scale_emb": 12,
    "scale_depth": 1.4,
    "dim_model_base": 256,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}


def minicpm3(config: Config) -> ModelSpec:
    config = config.with_defaults(**DEFAULTS)
    hidden_size = config.integer("hidden_size")
    root_depth = math.sqrt(num_layers(config))
    value_width = config.get("v_head_dim", hidden_size // config.integer("num_attention_heads"))
    spec = mla_model(config.with_overrides(rope_interleave=False, v_head_dim=value_width))
    return spec.with_scales(
        embedding=config.number("scale_emb"),
        branches=config.number("scale_depth", root_depth) / root_depth,
        logits=config.number("dim_model_base", hidden_size) / hidden_size,
    )


MODEL_TYPES = {"minicpm3": minicpm3}
GGUF_ARCHITECTURES = {"minicpm3": Architecture("minicpm3", gguf_mla)}
