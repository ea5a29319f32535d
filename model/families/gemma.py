"""Gemma 3 and 4.

Both have norms before and after attention and the MLP. Five layers in six have a sliding window and their own RoPE.
Gemma 4 adds head sizes by layer, KV sharing, per-layer embeddings, and experts beside the MLP.
"""

import math
from dataclasses import replace

from latentserve.model.config import Config
from latentserve.model.families.common import (
    activation,
    experts_per_token,
    gqa_mixer,
    gqa_model,
    layer_types,
    with_full_attention_every,
)
from latentserve.model.families.rope import with_local_rope
from latentserve.model.gguf.metadata import (
    ROPE_THETA,
    SLIDING_WINDOW,
    Architecture,
    ConfigDict,
    GgufModel,
)
from latentserve.model.spec import (
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    NormNames,
    ParallelMoeSpec,
    PerLayerEmbeddingSpec,
)

NORMS = NormNames(
    before_mixer="input_layernorm",
    after_mixer="post_attention_layernorm",
    before_feed_forward="pre_feedforward_layernorm",
    after_feed_forward="post_feedforward_layernorm",
)
# The text_config of a published checkpoint leaves these out.
DEFAULTS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131_072}
GEMMA4_ROPE = {
    SLIDING_ATTENTION: {"rope_theta": 10_000.0},
    FULL_ATTENTION: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def gemma3_text(config: Config) -> ModelSpec:
    config = config.with_defaults(**DEFAULTS, vocab_size=262_208, sliding_window=4096, rope_theta=1e6)
    config.expect("use_bidirectional_attention", False)
    config = with_full_attention_every(config.integer("sliding_window_pattern", 6), config)
    config = with_local_rope(config, config.number("rope_local_base_freq", 10_000))
    spec = _gemma(_with_hidden_act(config))
    spec = spec.with_mixers(scale=1 / math.sqrt(config.number("query_pre_attn_scalar", 256)))
    return replace(spec, norm_offset=1.0)


def gemma4_text(config: Config) -> ModelSpec:
    config = config.with_defaults(**DEFAULTS, vocab_size=262_144, sliding_window=512, rope_parameters=GEMMA4_ROPE)
    config.expect("use_bidirectional_attention", None, "vision")
    types = layer_types(with_full_attention_every(6, config))
    types = [*types[:-1], FULL_ATTENTION]  # the last layer never has a window
    config = _with_hidden_act(config).with_overrides(layer_types=types)
    spec = _gemma(config).with_mixers(scale=1.0, value_norm=True).with_layers(has_output_scale=True)
    spec = _with_head_sizes(spec, config, types)
    spec = _with_kv_sharing(spec, config, types)
    spec = _with_parallel_moe(spec, config)
    return _with_per_layer_embedding(spec, config)


def gemma4_unified_text(config: Config) -> ModelSpec:
    """Gemma 4 12B, which has neither experts nor per-layer embeddings."""
    config = config.with_defaults(sliding_window=1024, max_position_embeddings=262_144)
    return gemma4_text(config.with_overrides(hidden_size_per_layer_input=0, enable_moe_block=False))


def _with_hidden_act(config: Config) -> Config:
    return config.with_overrides(hidden_act=config.get("hidden_activation", "gelu_pytorch_tanh"))


def _gemma(config: Config) -> ModelSpec:
    config.expect("attn_logit_softcapping", None)
    spec = gqa_model(config.with_defaults(tie_word_embeddings=True).with_overrides(mlp_bias=False))
    logits_cap = config.number("final_logit_softcapping") if "final_logit_softcapping" in config else None
    spec = replace(spec, embedding_scale=math.sqrt(spec.hidden_size), logits_cap=logits_cap)
    return spec.with_mixers(qk_norm="each head").with_layers(norms=NORMS)


def _with_head_sizes(spec: ModelSpec, config: Config, types: list[str]) -> ModelSpec:
    """Give each layer the heads of its `per_layer_config`. Without one, the full-attention layers have wider heads."""
    full_layers = [index for index in spec.layer_indices if types[index] == FULL_ATTENTION]
    k_eq_v = config.flag("attention_k_eq_v")
    global_heads = {"head_dim": config.get("global_head_dim", 512)}
    if k_eq_v and "num_global_key_value_heads" in config:
        global_heads["num_key_value_heads"] = config.get("num_global_key_value_heads")
    default = {str(index): global_heads for index in full_layers}
    per_layer = config.with_defaults(per_layer_config=default).section("per_layer_config")
    for name in per_layer.values:
        overrides = per_layer.section(name).values
        is_layer = name.isdecimal() and int(name) in spec.layer_indices
        if not is_layer or overrides.keys() - {"head_dim", "num_key_value_heads"}:
            raise config.error("per_layer_config", "may give a layer only its head_dim and num_key_value_heads")
        mixer = gqa_mixer(config.with_overrides(**overrides), types[int(name)])
        spec = spec.with_mixers([int(name)], shape=mixer.shape, rope=mixer.rope)
    return spec.with_mixers(full_layers, k_eq_v=k_eq_v)


def _with_kv_sharing(spec: ModelSpec, config: Config, types: list[str]) -> ModelSpec:
    """Make each of the last layers read the KV cache of the last layer of its type before them."""
    first_sharing = max(0, len(types) - config.integer("num_kv_shared_layers", 0, least=0))
    sharing = spec.layer_indices[first_sharing:]
    source_of_type = {kind: index for index, kind in enumerate(types[:first_sharing])}
    for index in sharing:
        source = source_of_type.get(types[index])
        if source is None or spec.attentions[source].shape != spec.attentions[index].shape:
            raise config.error("num_kv_shared_layers", f"layer {index} has no earlier one like it to share with")
        spec = spec.with_mixers([index], kv_source_layer=source)
        spec = spec.with_names(skipped=[rf"^model\.layers\.{index}\.self_attn\.[kv]_"])
    if not config.flag("use_double_wide_mlp"):
        return spec
    wide_mlp = MlpSpec(2 * config.integer("intermediate_size"), gate=activation(config))
    return spec.with_layers(sharing, feed_forward=wide_mlp)


def _with_parallel_moe(spec: ModelSpec, config: Config) -> ModelSpec:
    if not config.flag("enable_moe_block"):
        return spec
    num_experts = config.integer("num_experts")
    expert = MlpSpec(config.integer("moe_intermediate_size"), gate=activation(config))
    moe = MoeSpec(num_experts, experts_per_token(config, num_experts, "top_k_experts"), expert)
    for index, layer in enumerate(spec.layers):
        assert isinstance(layer.feed_forward, MlpSpec)
        spec = spec.with_layers([index], feed_forward=ParallelMoeSpec(layer.feed_forward, moe))
    return spec


def _with_per_layer_embedding(spec: ModelSpec, config: Config) -> ModelSpec:
    width = config.integer("hidden_size_per_layer_input", 256, least=0)
    if not width:
        return spec
    if config.integer("vocab_size_per_layer_input", 262_144) != spec.vocab_size:
        raise config.error("vocab_size_per_layer_input", "must equal vocab_size")
    return replace(spec, per_layer_embedding=PerLayerEmbeddingSpec(width, activation(config)))


GEMMA3_SIZES = {26: "1B", 34: "4B", 48: "12B", 62: "27B"}  # by the number of layers, as llama.cpp and Ollama tell them
OLLAMA_GEMMA3_KEYS = ("rope.global.freq_base", "mm.tokens_per_image", "tokenizer.ggml.add_padding_token")
GEMMA3_GGUF_NAMES = {"ffn_norm": "pre_feedforward_layernorm"}
GEMMA4_GGUF_NAMES = GEMMA3_GGUF_NAMES | {
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_inp.per_expert_scale": "router.per_expert_scale",  # Ollama's
    "ffn_gate_up_exps.weight": "experts.gate_up_proj",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}


def _gguf_gemma3(model: GgufModel) -> ConfigDict:
    keys = model.keys
    size = GEMMA3_SIZES.get(model.num_layers)
    width_per_head = keys.integer("embedding_length") // keys.integer("attention.head_count")
    config: ConfigDict = {
        "rope_parameters": {
            FULL_ATTENTION: model.rope(rope_theta=keys.number(ROPE_THETA, 1e6)),
            SLIDING_ATTENTION: {"rope_theta": keys.number("rope.freq_base_swa", 10_000)},
        },
        "query_pre_attn_scalar": width_per_head if size == "27B" else model.head_dim,  # no key gives it
        "layer_types": model.layer_types(6) if keys.get(SLIDING_WINDOW) else [FULL_ATTENTION] * model.num_layers,
    }
    # Ollama's first files are wrong in two ways, which its own engine puts right by the model's size.
    if any(key in keys for key in OLLAMA_GEMMA3_KEYS):
        if size == "1B":
            config["final_logit_softcapping"] = None
        elif size and "rope.scaling.factor" not in keys:
            config["rope_parameters"][FULL_ATTENTION] |= {"rope_type": "linear", "factor": 8.0}
    return config


def _gguf_gemma4(model: GgufModel) -> ConfigDict:
    keys = model.keys
    types = model.layer_types()
    model.rows("rope_freqs.weight")  # it is required, as it alone says which pairs rotate: those whose divisor is 1
    divisors = model.small_tensor("rope_freqs") or [1.0]
    rotating_fraction = (divisors.count(1.0) + 0.5) / len(divisors)  # the 0.5 keeps the count exact when rounded down
    keys.expect("rope.scaling.factor", 1)
    head_dims = {FULL_ATTENTION: model.head_dim, SLIDING_ATTENTION: keys.integer("attention.key_length_swa")}
    keys.expect("rope.dimension_count_swa", head_dims[SLIDING_ATTENTION])
    kv_heads = keys.integers("attention.head_count_kv") or [0]  # one for all layers, or one for each
    mlp_widths = keys.integers("feed_forward_length") or [0]
    return {
        "layer_types": types,
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(index): {"head_dim": head_dims[kind], "num_key_value_heads": kv_heads[index % len(kv_heads)]}
            for index, kind in enumerate(types)
        },
        "attention_k_eq_v": model.layers_have("attn_k.weight") != model.layers_have("attn_v.weight"),
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", 0),
        "intermediate_size": mlp_widths[0],
        "use_double_wide_mlp": mlp_widths[-1] != mlp_widths[0],
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": model.rows("token_embd.weight"),
        "enable_moe_block": bool(keys.get("expert_count")),
        "num_experts": keys.get("expert_count"),
        "top_k_experts": keys.get("expert_used_count"),
        "rope_parameters": {
            FULL_ATTENTION: {
                "rope_theta": keys.number(ROPE_THETA),
                "partial_rotary_factor": rotating_fraction,
                "rope_type": "proportional",
            },
            SLIDING_ATTENTION: {"rope_theta": keys.number("rope.freq_base_swa", 10_000)},
        },
    }


MODEL_TYPES = {"gemma3_text": gemma3_text, "gemma4_text": gemma4_text, "gemma4_unified_text": gemma4_unified_text}
GGUF_ARCHITECTURES = {
    "gemma3": Architecture("gemma3_text", _gguf_gemma3, GEMMA3_GGUF_NAMES, norm_offset=1.0, has_default_eps=True),
    "gemma4": Architecture(
        "gemma4_text", _gguf_gemma4, GEMMA4_GGUF_NAMES, required=(SLIDING_WINDOW, f"{SLIDING_WINDOW}_pattern")
    ),
}
