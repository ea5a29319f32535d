"""DeepSeek-V2, V3 and V3.2, and the models that keep their architecture: Kimi K2 and Youtu-LLM."""

from dataclasses import replace

from latentserve.model.config import Config
from latentserve.model.families.common import (
    mla_model,
    with_deepseek_moe,
)
from latentserve.model.gguf.metadata import (
    SIGMOID,
    SOFTMAX,
    Architecture,
    ConfigDict,
    GgufModel,
)
from latentserve.model.spec import (
    IndexerSpec,
    ModelSpec,
)

V3_ROUTER_DEFAULTS = {"norm_topk_prob": True, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3}


def deepseek_v2(config: Config) -> ModelSpec:
    config = config.with_overrides(rope_interleave=True, norm_topk_prob=False, mlp_layer_types=None)
    return with_deepseek_moe(mla_model(config), config, "softmax")


def deepseek_v3(config: Config) -> ModelSpec:
    config = config.with_defaults(**V3_ROUTER_DEFAULTS, rope_interleave=True)
    config = config.with_overrides(mlp_bias=False, mlp_layer_types=None)
    return with_deepseek_moe(mla_model(config), config, "sigmoid")


def deepseek_v32(config: Config, *, indexer_interleaves: bool = False) -> ModelSpec:
    """V3 with DeepSeek sparse attention."""
    config = config.with_defaults(**V3_ROUTER_DEFAULTS).with_overrides(rope_interleave=True, mlp_bias=False)
    if "q_lora_rank" not in config:
        raise config.error("q_lora_rank", "the sparse-attention indexer reads the query latent")
    spec = mla_model(config, ("indexed_attention", "deepseek_sparse_attention"))
    rope = spec.attentions[0].rope
    assert rope
    indexer = IndexerSpec(
        rope=replace(rope, interleaved=config.choice("indexer_rope_interleave", indexer_interleaves)),
        width=config.integer("index_head_dim", least=spec.shape.rope_width),
        heads=config.integer("index_n_heads"),
        top_k=config.integer("index_topk"),
    )
    return with_deepseek_moe(spec.with_mixers(sparse=True, indexer=indexer), config, "sigmoid")


def youtu(config: Config) -> ModelSpec:
    config = config.with_defaults(rope_interleave=True, tie_word_embeddings=True)
    return mla_model(config.with_overrides(mlp_bias=False))


def gguf_mla(model: GgufModel) -> ConfigDict:
    """Return the widths of MLA's heads. An older file has no `_mla` keys, and keeps `kv_b_proj` whole."""
    keys = model.keys
    rope_width = keys.integer("rope.dimension_count")
    nope_width = keys.integer("attention.key_length_mla", model.head_dim) - rope_width
    value_width = keys.get("attention.value_length_mla")
    if not value_width:
        value_width = model.rows("blk.0.attn_kv_b.weight") // keys.integer("attention.head_count") - nope_width
    return {"qk_rope_head_dim": rope_width, "qk_nope_head_dim": nope_width, "v_head_dim": value_width}


def gguf_moe(model: GgufModel) -> ConfigDict:
    """Return the settings that `with_deepseek_moe` reads."""
    keys = model.keys
    return {
        "n_routed_experts": keys.get("expert_count") or None,
        "first_k_dense_replace": len(model.dense_layers),
        "n_shared_experts": keys.get("expert_shared_count", 0),
        "n_group": keys.get("expert_group_count") or 1,
        "topk_group": keys.get("expert_group_used_count") or 1,
        "routed_scaling_factor": keys.get("expert_weights_scale") or 1.0,
        "norm_topk_prob": keys.flag("expert_weights_norm"),
    }


def gguf_deepseek(model: GgufModel) -> ConfigDict:
    """Return the config of a DeepSeek-like GGUF file.

    llama.cpp's `deepseek2` also holds Mistral 4 and GLM-4.7-Flash, so other keys must tell which model it is.
    """
    keys = model.keys
    config = gguf_mla(model) | gguf_moe(model)
    mscale = None
    if keys.get("rope.scaling.yarn_log_multiplier"):
        mscale = round(10 * keys.number("rope.scaling.yarn_log_multiplier"), 6)  # the converter stores a tenth of it
    rope = {"mscale": mscale, "mscale_all_dim": mscale}
    has_router = model.layers_have("ffn_gate_inp.weight")
    if model.architecture == "mistral4" or "attention.temperature_scale" in keys:
        keys.expect("expert_gating_func", SOFTMAX)
        keys.expect("attention.temperature_length", keys.get("rope.scaling.original_context_length"))
        # The converter leaves this key out for Mistral Small 4.
        rope["llama_4_scaling_beta"] = keys.get("attention.temperature_scale", 0.1)
        config["model_type"] = "mistral4"
    elif model.architecture == "deepseek2" and has_router != model.layers_have("exp_probs_b.bias"):
        keys.expect("expert_weights_norm", False)
        keys.expect("expert_gating_func", SOFTMAX)
        config |= {"model_type": "deepseek_v2", "topk_method": "group_limited_greedy"}
    elif model.architecture == "deepseek2" and keys.get("tokenizer.ggml.pre") in ("glm4", "glm5"):
        keys.expect("expert_gating_func", SIGMOID)
        types = ["dense" if is_dense else "sparse" for is_dense in model.layers_have("ffn_up.weight")]
        config |= {"model_type": "glm4_moe_lite", "mlp_layer_types": types}
    elif any(has_router):
        keys.expect("expert_gating_func", SIGMOID)  # if the key is missing, the router's bias says so
    return config | {"rope_parameters": model.rope(**rope)}


MODEL_TYPES = {
    "deepseek_v2": deepseek_v2,
    "deepseek_v3": deepseek_v3,
    "deepseek_v32": deepseek_v32,
    "kimi_k2": deepseek_v3,
    "youtu": youtu,
}
GGUF_ARCHITECTURES = {
    "deepseek2": Architecture("deepseek_v3", gguf_deepseek),
    "deepseek32": Architecture("deepseek_v32", gguf_deepseek),
}
