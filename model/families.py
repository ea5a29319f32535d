"""The model families, each as the ways in which it departs from what `config.py` reads."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from latentserve.model.fields import Fields

Settings = dict[str, Any]


@dataclass(frozen=True)
class Family:
    attention: Literal["latent", "grouped"] = "latent"
    assumed: Settings = field(default_factory=dict)  # what transformers takes where config.json is silent
    fixed: Settings = field(default_factory=dict)  # what the family's code does, whatever config.json says
    derive: Callable[[Fields], Settings] = lambda config: {}  # settings that it spells in a way of its own
    scoring: Literal["sigmoid", "softmax"] = "sigmoid"  # of its router
    indexer: bool = False
    qkv_bias: bool = False
    head_norms: bool = False

    def settings(self, config: Fields) -> Fields:
        given = Fields(config.path, self.assumed | config.values)
        return Fields(config.path, given.values | OWN_SETTINGS | self.fixed | self.derive(given))


# No config.json has these. Only a family's entry sets them.
OWN_SETTINGS: Settings = {"embedding_scale": 1.0, "branch_scale": 1.0, "logits_scale": 1.0}


def _minicpm3(config: Fields) -> Settings:
    hidden, depth = config.integer("hidden_size"), math.sqrt(config.integer("num_hidden_layers"))
    return {
        "v_head_dim": config.get("v_head_dim", hidden // config.integer("num_attention_heads")),
        "embedding_scale": config.number("scale_emb"),
        "branch_scale": config.number("scale_depth", depth) / depth,
        "logits_scale": config.number("dim_model_base", hidden) / hidden,
    }


def _qwen3_moe(config: Fields) -> Settings:
    step, dense = config.integer("decoder_sparse_step", 1), config.integers("mlp_only_layers")
    layers = range(config.integer("num_hidden_layers"))
    return {
        "n_routed_experts": config.integer("num_local_experts" if "num_local_experts" in config else "num_experts"),
        "mlp_layer_types": ["dense" if layer in dense or (layer + 1) % step else "sparse" for layer in layers],
    }


V3_ROUTER = {"norm_topk_prob": True, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3}
V3 = Family(assumed=V3_ROUTER | {"rope_interleave": True}, fixed={"mlp_bias": False, "mlp_layer_types": None})
DENSE = {"n_routed_experts": None, "mlp_layer_types": None}
QWEN_WINDOW = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}

FAMILIES = {
    "deepseek_v2": Family(
        fixed={"rope_interleave": True, "norm_topk_prob": False, "mlp_layer_types": None}, scoring="softmax"
    ),
    "deepseek_v3": V3,
    "deepseek_v32": Family(assumed=V3_ROUTER, fixed={"rope_interleave": True, "mlp_bias": False}, indexer=True),
    "glm4_moe_lite": Family(
        assumed=V3.assumed | {"routed_scaling_factor": 1.8, "n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5},
        fixed={"first_k_dense_replace": 1, "mlp_bias": False},
    ),
    "kimi_k2": V3,
    "minicpm3": Family(
        assumed={
            "scale_emb": 12,
            "scale_depth": 1.4,
            "dim_model_base": 256,
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": True,
        },
        fixed=DENSE | {"rope_interleave": False},
        derive=_minicpm3,
    ),
    "youtu": Family(assumed={"rope_interleave": True, "tie_word_embeddings": True}, fixed=DENSE | {"mlp_bias": False}),
    "llama": Family("grouped", fixed=DENSE | {"sliding_window": None, "layer_types": None}),
    "mistral": Family("grouped", assumed={"sliding_window": 4096, "num_key_value_heads": 8}, fixed=DENSE),
    "qwen2": Family("grouped", assumed=QWEN_WINDOW, fixed=DENSE | {"attention_bias": False}, qkv_bias=True),
    "qwen3": Family("grouped", assumed=QWEN_WINDOW | {"head_dim": 128}, fixed=DENSE, head_norms=True),
    "qwen3_moe": Family(
        "grouped",
        assumed=QWEN_WINDOW,
        fixed={"max_window_layers": 0, "layer_types": None},
        derive=_qwen3_moe,
        scoring="softmax",
        head_norms=True,
    ),
}
