"""What configs have in common. A family starts from `grouped` or `latent`, and says how it differs."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Literal

from latentserve.kernels.operands import GELU, SILU, TAPS, Gate
from latentserve.model.config import Config
from latentserve.model.errors import ModelError
from latentserve.model.families.rope import FULL, SLIDING, context_length, read_rope, rope_settings, score_gain
from latentserve.model.spec import (
    DeltaNetSpec,
    GqaSpec,
    LayerSpec,
    MlaSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    Naming,
    Shape,
    ShortConvSpec,
)

GATES = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU, "gelu_new": GELU}
CHOICE_METHODS = {"softmax": ("greedy", "group_limited_greedy"), "sigmoid": ("noaux_tc",)}
MOST_LAYERS = 4096


def grouped(config: Config, *, partial_rope: bool = False) -> ModelSpec:
    """Dense layers with grouped-query attention."""

    @cache
    def mixer(layer_type: str) -> GqaSpec:
        return grouped_mixer(config, layer_type, partial_rope=partial_rope)

    return _dense(config, [mixer(one) for one in layer_types(config)])


def grouped_mixer(config: Config, layer_type: str, *, partial_rope: bool = False) -> GqaSpec:
    shape, bias = grouped_shape(config), config.flag("attention_bias")
    return GqaSpec(
        shape=shape,
        rope=read_rope(rope_settings(config, layer_type), shape.rope_width, may_be_partial=partial_rope),
        scale=1 / math.sqrt(shape.rope_width),
        window=_window(config, layer_type),
        input_bias=bias,
        output_bias=bias,
    )


def grouped_shape(config: Config) -> Shape:
    heads = config.integer("num_attention_heads")
    groups = config.integer("num_key_value_heads", heads)
    width = config.integer("head_dim", config.integer("hidden_size") // heads)
    if heads % groups:
        raise config.refusal("num_key_value_heads", f"must divide the {heads} attention heads")
    if width % 2:
        raise config.refusal("head_dim", "must be even, as rope turns pairs")
    return Shape(heads, rank=width, nope_width=0, rope_width=width, value_width=width, groups=groups)


def latent(config: Config, other_layer_types: Sequence[str] = ()) -> ModelSpec:
    """Dense layers with MLA."""
    if config.integer("qk_rope_head_dim") % 2:
        raise config.refusal("qk_rope_head_dim", "must be even, as rope turns pairs")
    shape = Shape(
        heads=config.integer("num_attention_heads"),
        rank=config.integer("kv_lora_rank"),
        nope_width=config.integer("qk_nope_head_dim", least=0),
        rope_width=config.integer("qk_rope_head_dim"),
        value_width=config.integer("v_head_dim"),
    )

    @cache
    def mixer(layer_type: str) -> MlaSpec:
        settings, bias = rope_settings(config, layer_type), config.flag("attention_bias")
        return MlaSpec(
            shape=shape,
            rope=read_rope(settings, shape.rope_width, interleaved=config.flag("rope_interleave")),
            scale=score_gain(settings) / math.sqrt(shape.nope_width + shape.rope_width),
            window=_window(config, layer_type),
            input_bias=bias,
            output_bias=bias,
            q_lora_rank=config.integer("q_lora_rank") if "q_lora_rank" in config else None,
        )

    return _dense(config, [mixer(one) for one in layer_types(config, *other_layer_types)])


def layer_count(config: Config) -> int:
    if config.integer("num_hidden_layers") > MOST_LAYERS:
        raise config.refusal("num_hidden_layers", f"the limit is {MOST_LAYERS}")
    return config.integer("num_hidden_layers")


def layer_types(config: Config, *others: str) -> list[str]:
    if "layer_types" in config:
        return config.choices("layer_types", layer_count(config), SLIDING, FULL, *others)
    windowed = "sliding_window" in config and config.flag("use_sliding_window", True)
    first = config.integer("max_window_layers", 0, least=0)
    return [SLIDING if windowed and layer >= first else FULL for layer in range(layer_count(config))]


def one_full_layer_in(period: int, config: Config) -> Config:
    """Unless the config lists its layers' types, the others have a window."""
    types = [SLIDING if (layer + 1) % period else FULL for layer in range(layer_count(config))]
    return config.fixing(layer_types=config.get("layer_types", types))


def with_recurrent(
    spec: ModelSpec, config: Config, kinds: Sequence[str], mixer: ShortConvSpec | DeltaNetSpec
) -> ModelSpec:
    """In each layer whose kind is not full attention."""
    if FULL not in kinds:
        raise config.refusal("layer_types", "latentserve needs one layer of attention at least")
    if mixer.taps > TAPS:
        raise ModelError(f"{config.path} asks for a convolution over {mixer.taps} tokens, and the limit is {TAPS}.")
    return spec.with_recurrent((layer for layer, kind in enumerate(kinds) if kind != FULL), mixer)


def gate_of(config: Config) -> Gate:
    return GATES[config.choice("hidden_act", *GATES)]


def with_deepseeks_experts(spec: ModelSpec, config: Config, scoring: Literal["sigmoid", "softmax"]) -> ModelSpec:
    if "mlp_layer_types" in config:
        kinds = config.choices("mlp_layer_types", len(spec.layers), "dense", "sparse")
        layers = [layer for layer, kind in enumerate(kinds) if kind == "sparse"]
    else:
        first = config.integer("first_k_dense_replace", 0, least=0)
        layers = list(spec.layer_indices[first:]) if "n_routed_experts" in config else []
    return spec.with_feed_forward(layers, _deepseeks_experts(config, scoring)) if layers else spec


def _deepseeks_experts(config: Config, scoring: Literal["sigmoid", "softmax"]) -> MoeSpec:
    config.choice("moe_layer_freq", 1)
    method, count = config.choice("topk_method", *CHOICE_METHODS[scoring]), config.integer("n_routed_experts")
    groups, top_groups = (1, 1) if method == "greedy" else (config.integer("n_group"), config.integer("topk_group"))
    if count % groups:
        raise config.refusal("n_group", f"must divide the {count} routed experts")
    if top_groups > groups:
        raise config.refusal("topk_group", f"there are only {groups} groups")
    each = MlpSpec(config.integer("moe_intermediate_size"), gate=gate_of(config))
    shared = config.integer("n_shared_experts", 0, least=0) * each.width
    return MoeSpec(
        count=count,
        top_k=chosen_among(count // groups * top_groups, config),
        each=each,
        scoring=config.choice("scoring_func", scoring),
        groups=groups,
        top_groups=top_groups,
        steered=scoring == "sigmoid",
        normalize=config.flag("norm_topk_prob"),
        scale=config.number("routed_scaling_factor", 1.0),
        shared=MlpSpec(shared, config.flag("mlp_bias"), each.gate) if shared else None,
    )


def chosen_among(experts: int, config: Config, name: str = "num_experts_per_tok") -> int:
    if config.integer(name) > experts:
        raise config.refusal(name, f"a token has only {experts} to choose from")
    return config.integer(name)


def _window(config: Config, layer_type: str) -> int | None:
    return config.integer("sliding_window") if layer_type == SLIDING else None


def _dense(config: Config, mixers: Sequence[MlaSpec | GqaSpec]) -> ModelSpec:
    mlp = MlpSpec(config.integer("intermediate_size"), config.flag("mlp_bias"), gate_of(config))
    # transformers knows the layers that predict further tokens by two names.
    name = "num_nextn_predict_layers" if "num_nextn_predict_layers" in config else "num_mtp_layers"
    return ModelSpec(
        model_type=config.get("model_type"),
        vocab_size=config.integer("vocab_size"),
        hidden_size=config.integer("hidden_size"),
        max_positions=context_length(config),
        eos_token_ids=frozenset(config.integers("eos_token_id")),
        layers=tuple(LayerSpec(mixer, mlp) for mixer in mixers),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        tied_head=config.flag("tie_word_embeddings"),
        naming=Naming(predicting=range(len(mixers), len(mixers) + min(config.integer(name, 0, least=0), MOST_LAYERS))),
    )
