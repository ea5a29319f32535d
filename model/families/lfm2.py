"""LFM2, with and without experts. Most of its layers mix tokens by a gated convolution alone."""

from latentserve.model.config import Config
from latentserve.model.families.common import chosen_among, grouped, layer_count, with_recurrent
from latentserve.model.families.rope import FULL
from latentserve.model.spec import MlpSpec, ModelSpec, MoeSpec, ShortConvSpec

NUMBERED_PARTS = {r"\.w1\.": ".gate_proj.", r"\.w3\.": ".up_proj.", r"\.w2\.": ".down_proj."}
NAMES = NUMBERED_PARTS | {
    r"\.feed_forward\.expert_bias$": ".mlp.gate.e_score_correction_bias",
    r"\.feed_forward\.": ".mlp.",
    r"\.operator_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.self_attn\.out_proj\.": ".self_attn.o_proj.",
    r"\.([qk])_layernorm\.": r".\1_norm.",
    r"^model\.embedding_norm\.": "model.norm.",
}


def lfm2(config: Config) -> ModelSpec:
    width = config.integer("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if config.flag("block_auto_adjust_ff_dim", True):
        width, scaled = 2 * width // 3, config.assuming(block_ffn_dim_multiplier=1)
        if "block_ffn_dim_multiplier" in scaled:
            width = int(scaled.number("block_ffn_dim_multiplier") * width)
            width += -width % config.integer("block_multiple_of", 256)
    return _layers(config.fixing(intermediate_size=width))


def lfm2_moe(config: Config) -> ModelSpec:
    spec, count = _layers(config), config.integer("num_experts")
    experts = MoeSpec(
        count=count,
        top_k=chosen_among(count, config),
        each=MlpSpec(config.integer("moe_intermediate_size")),
        scoring="sigmoid",
        steered=config.flag("use_expert_bias", True),
        normalize=config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor", 1),
    )
    return spec.with_feed_forward(spec.layer_indices[config.integer("num_dense_layers", 2, least=0) :], experts)


def _layers(config: Config) -> ModelSpec:
    layers = range(layer_count(config))
    full = config.integers("full_attn_idxs") if "full_attn_idxs" in config else layers
    listed = config.fixing(layer_types=config.get("layer_types", [FULL if one in full else "conv" for one in layers]))
    tied = config.flag("tie_embedding" if "tie_embedding" in config else "tie_word_embeddings", True)
    plain = config.assuming(rope_theta=1e6).fixing(layer_types=None, sliding_window=None, tie_word_embeddings=tied)
    spec = grouped(plain.fixing(rms_norm_eps=config.number("norm_eps", 1e-5))).with_mixers(qk_norm="each head")
    convolution = ShortConvSpec(taps=config.integer("conv_L_cache", 3), bias=config.flag("conv_bias"))
    kinds = listed.choices("layer_types", len(layers), FULL, "conv")
    return with_recurrent(spec, config, kinds, convolution).with_names(NAMES)
