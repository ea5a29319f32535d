"""LFM2, with and without experts. Most of its layers mix tokens by a gated short convolution alone."""

from latentserve.model.config import Config
from latentserve.model.families.common import (
    MIXTRAL_MLP_NAMES,
    experts_per_token,
    gqa_model,
    num_layers,
    with_recurrent_layers,
)
from latentserve.model.gguf.metadata import (
    ROPE_THETA,
    SIGMOID,
    SLIDING_WINDOW,
    Architecture,
    ConfigDict,
    GgufModel,
)
from latentserve.model.gguf.tensors import as_conv_weight
from latentserve.model.spec import (
    FULL_ATTENTION,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    ShortConvSpec,
)
from latentserve.model.weights.source import StoredTensor

CONV = "conv"  # a layer's type
NAMES = MIXTRAL_MLP_NAMES | {
    r"\.feed_forward\.expert_bias$": ".mlp.gate.e_score_correction_bias",
    r"\.feed_forward\.": ".mlp.",
    r"\.operator_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.self_attn\.out_proj\.": ".self_attn.o_proj.",
    r"\.([qk])_layernorm\.": r".\1_norm.",
    r"^model\.embedding_norm\.": "model.norm.",
}


def lfm2(config: Config) -> ModelSpec:
    width = config.integer(config.first_given("block_ff_dim", "intermediate_size"))
    if config.flag("block_auto_adjust_ff_dim", True):
        width = 2 * width // 3
        config = config.with_defaults(block_ffn_dim_multiplier=1)
        if "block_ffn_dim_multiplier" in config:  # a null one also turns the rounding off
            width = int(config.number("block_ffn_dim_multiplier") * width)
            width += -width % config.integer("block_multiple_of", 256)
    return _dense_lfm2(config.with_overrides(intermediate_size=width))


def lfm2_moe(config: Config) -> ModelSpec:
    spec = _dense_lfm2(config)
    num_experts = config.integer("num_experts")
    moe = MoeSpec(
        num_experts=num_experts,
        top_k=experts_per_token(config, num_experts),
        expert=MlpSpec(config.integer("moe_intermediate_size")),
        scoring="sigmoid",
        score_bias=config.flag("use_expert_bias", True),
        normalize=config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor", 1),
    )
    num_dense = config.integer("num_dense_layers", 2, least=0)
    return spec.with_layers(spec.layer_indices[num_dense:], feed_forward=moe)


def _dense_lfm2(config: Config) -> ModelSpec:
    all_attention = config.with_defaults(rope_theta=1e6).with_overrides(
        layer_types=None,
        sliding_window=None,
        tie_word_embeddings=config.flag(config.first_given("tie_embedding", "tie_word_embeddings"), True),
        rms_norm_eps=config.number("norm_eps", 1e-5),
    )
    spec = gqa_model(all_attention).with_mixers(qk_norm="each head")
    conv = ShortConvSpec(conv_kernel_size=config.integer("conv_L_cache", 3), bias=config.flag("conv_bias"))
    return with_recurrent_layers(spec, config, _layer_types(config), conv).with_names(NAMES)


def _layer_types(config: Config) -> list[str]:
    layers = range(num_layers(config))
    full_layers = config.integers("full_attn_idxs") if "full_attn_idxs" in config else layers
    if "layer_types" in config:
        return config.choices("layer_types", len(layers), FULL_ATTENTION, CONV)
    return [FULL_ATTENTION if index in full_layers else CONV for index in layers]


GGUF_NAMES = {f"shortconv.{module}": f"conv.{module}" for module in ("conv", "in_proj", "out_proj")}


def _gguf_lfm2(model: GgufModel) -> ConfigDict:
    keys = model.keys
    keys.expect("expert_gating_func", SIGMOID)
    keys.expect(SLIDING_WINDOW, 0)
    return {
        "layer_types": [FULL_ATTENTION if attends else CONV for attends in model.layers_have("attn_output.weight")],
        "norm_eps": keys.get("attention.layer_norm_rms_epsilon"),
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": keys.get("shortconv.l_cache"),
        "conv_bias": any(model.layers_have("shortconv.conv.bias")),
        "num_experts": keys.get("expert_count"),
        "num_dense_layers": len(model.dense_layers),
        "routed_scaling_factor": keys.get("expert_weights_scale") or None,
        "use_expert_bias": any(model.layers_have("exp_probs_b.bias")),
    }


def _restore_tensor(model: GgufModel, name: str, tensor: StoredTensor) -> dict[str, StoredTensor]:
    return {name: as_conv_weight(tensor) if name == "conv.conv.weight" else tensor}


MODEL_TYPES = {"lfm2": lfm2, "lfm2_moe": lfm2_moe}
GGUF_ARCHITECTURES = {
    "lfm2": Architecture("lfm2", _gguf_lfm2, GGUF_NAMES, _restore_tensor, required=(ROPE_THETA,)),
    "lfm2moe": Architecture("lfm2_moe", _gguf_lfm2, GGUF_NAMES, _restore_tensor, required=(ROPE_THETA,)),
}
