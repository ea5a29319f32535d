"""What configs have in common. A family starts from `gqa_model` or `mla_model`, and says how it differs."""

import math
from collections.abc import Sequence
from typing import Literal

from latentserve.kernels.operands import GELU, SILU, TAPS, Gate, Shape
from latentserve.model.config import Config
from latentserve.model.errors import ModelError
from latentserve.model.families.rope import context_length, mla_softmax_gain, read_rope, rope_settings
from latentserve.model.spec import (
    FULL_ATTENTION,
    MAX_LAYERS,
    SLIDING_ATTENTION,
    DeltaNetSpec,
    GqaSpec,
    LayerSpec,
    MlaSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    ShortConvSpec,
    TensorNaming,
)

ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU, "gelu_new": GELU}
TOPK_METHODS = {"softmax": ("greedy", "group_limited_greedy"), "sigmoid": ("noaux_tc",)}  # by the scoring function
# Mixtral's names for an MLP's modules, which some other families took.
MIXTRAL_MLP_NAMES = {r"\.w1\.": ".gate_proj.", r"\.w3\.": ".up_proj.", r"\.w2\.": ".down_proj."}


def gqa_model(config: Config, *, partial_rope: bool = False) -> ModelSpec:
    """Read a Llama-like model: dense layers with grouped-query attention."""
    types = layer_types(config)
    mixers = {kind: gqa_mixer(config, kind, partial_rope=partial_rope) for kind in dict.fromkeys(types)}
    return _dense_model(config, [mixers[kind] for kind in types])


def gqa_mixer(config: Config, layer_type: str, *, partial_rope: bool = False) -> GqaSpec:
    shape = gqa_shape(config)
    bias = config.flag("attention_bias")
    return GqaSpec(
        shape=shape,
        rope=read_rope(rope_settings(config, layer_type), shape.rope_width, may_be_partial=partial_rope),
        scale=1 / math.sqrt(shape.rope_width),
        window=_window(config, layer_type),
        input_bias=bias,
        output_bias=bias,
    )


def gqa_shape(config: Config) -> Shape:
    heads = config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    head_dim = config.integer("head_dim", config.integer("hidden_size") // heads)
    if heads % kv_heads:
        raise config.error("num_key_value_heads", f"must divide the {heads} attention heads")
    if head_dim % 2:
        raise config.error("head_dim", "must be even, as RoPE rotates pairs")
    return Shape(heads, rank=head_dim, nope_width=0, rope_width=head_dim, value_width=head_dim, groups=kv_heads)


def mla_model(config: Config, other_layer_types: Sequence[str] = ()) -> ModelSpec:
    """Read a DeepSeek-like model: dense layers with MLA. `other_layer_types` count as full attention."""
    if config.integer("qk_rope_head_dim") % 2:
        raise config.error("qk_rope_head_dim", "must be even, as RoPE rotates pairs")
    shape = Shape(
        heads=config.integer("num_attention_heads"),
        rank=config.integer("kv_lora_rank"),
        nope_width=config.integer("qk_nope_head_dim", least=0),
        rope_width=config.integer("qk_rope_head_dim"),
        value_width=config.integer("v_head_dim"),
    )
    types = layer_types(config, *other_layer_types)
    mixers = {kind: _mla_mixer(config, shape, kind) for kind in dict.fromkeys(types)}
    return _dense_model(config, [mixers[kind] for kind in types])


def num_layers(config: Config) -> int:
    count = config.integer("num_hidden_layers")
    if count > MAX_LAYERS:
        raise config.error("num_hidden_layers", f"the limit is {MAX_LAYERS}")
    return count


def layer_types(config: Config, *other_types: str) -> list[str]:
    """Return each layer's type, as the config lists them or as its sliding-window settings imply."""
    if "layer_types" in config:
        return config.choices("layer_types", num_layers(config), SLIDING_ATTENTION, FULL_ATTENTION, *other_types)
    has_window = "sliding_window" in config and config.flag("use_sliding_window", True)
    first_windowed = config.integer("max_window_layers", 0, least=0)
    return [
        SLIDING_ATTENTION if has_window and index >= first_windowed else FULL_ATTENTION
        for index in range(num_layers(config))
    ]


def with_full_attention_every(period: int, config: Config, other_type: str = SLIDING_ATTENTION) -> Config:
    """Unless the config lists its layers' types, make the last layer of each `period` full attention."""
    types = [other_type if (index + 1) % period else FULL_ATTENTION for index in range(num_layers(config))]
    return config.with_overrides(layer_types=config.get("layer_types", types))


def with_recurrent_layers(
    spec: ModelSpec, config: Config, types: Sequence[str], mixer: ShortConvSpec | DeltaNetSpec
) -> ModelSpec:
    """Put a recurrent mixer in each layer whose type is not full attention."""
    if FULL_ATTENTION not in types:
        raise config.error("layer_types", "latentserve needs one layer of attention at least")
    if mixer.conv_kernel_size > TAPS:
        problem = f"asks for a convolution over {mixer.conv_kernel_size} tokens, and the limit is {TAPS}"
        raise ModelError(f"{config.path} {problem}.")
    return spec.with_layers((index for index, kind in enumerate(types) if kind != FULL_ATTENTION), mixer=mixer)


def activation(config: Config) -> Gate:
    return ACTIVATIONS[config.choice("hidden_act", *ACTIVATIONS)]


def experts_per_token(config: Config, available: int, name: str = "num_experts_per_tok") -> int:
    top_k = config.integer(name)
    if top_k > available:
        raise config.error(name, f"a token has only {available} to choose from")
    return top_k


def with_deepseek_moe(spec: ModelSpec, config: Config, scoring: Literal["sigmoid", "softmax"]) -> ModelSpec:
    """Put a mixture of experts in the layers that have one, as a config in DeepSeek's spelling describes it."""
    if "mlp_layer_types" in config:
        types = config.choices("mlp_layer_types", len(spec.layers), "dense", "sparse")
        moe_layers = [index for index, kind in enumerate(types) if kind == "sparse"]
    else:
        num_dense = config.integer("first_k_dense_replace", 0, least=0)
        moe_layers = list(spec.layer_indices[num_dense:]) if "n_routed_experts" in config else []
    if not moe_layers:
        return spec
    return spec.with_layers(moe_layers, feed_forward=_deepseek_moe(config, scoring))


def _deepseek_moe(config: Config, scoring: Literal["sigmoid", "softmax"]) -> MoeSpec:
    config.expect("moe_layer_freq", 1)
    is_grouped = config.choice("topk_method", *TOPK_METHODS[scoring]) != "greedy"
    num_experts = config.integer("n_routed_experts")
    groups = config.integer("n_group") if is_grouped else 1
    top_groups = config.integer("topk_group") if is_grouped else 1
    if num_experts % groups:
        raise config.error("n_group", f"must divide the {num_experts} routed experts")
    if top_groups > groups:
        raise config.error("topk_group", f"there are only {groups} groups")
    expert = MlpSpec(config.integer("moe_intermediate_size"), gate=activation(config))
    shared_width = config.integer("n_shared_experts", 0, least=0) * expert.width
    return MoeSpec(
        num_experts=num_experts,
        top_k=experts_per_token(config, num_experts // groups * top_groups),
        expert=expert,
        scoring=config.choice("scoring_func", scoring),
        groups=groups,
        top_groups=top_groups,
        score_bias=scoring == "sigmoid",
        normalize=config.flag("norm_topk_prob"),
        scale=config.number("routed_scaling_factor", 1.0),
        shared=MlpSpec(shared_width, config.flag("mlp_bias"), expert.gate) if shared_width else None,
    )


def _mla_mixer(config: Config, shape: Shape, layer_type: str) -> MlaSpec:
    settings = rope_settings(config, layer_type)
    bias = config.flag("attention_bias")
    return MlaSpec(
        shape=shape,
        rope=read_rope(settings, shape.rope_width, interleaved=config.flag("rope_interleave")),
        scale=mla_softmax_gain(settings) / math.sqrt(shape.nope_width + shape.rope_width),
        window=_window(config, layer_type),
        input_bias=bias,
        output_bias=bias,
        q_lora_rank=config.integer("q_lora_rank") if "q_lora_rank" in config else None,
    )


def _window(config: Config, layer_type: str) -> int | None:
    return config.integer("sliding_window") if layer_type == SLIDING_ATTENTION else None


def _dense_model(config: Config, mixers: Sequence[MlaSpec | GqaSpec]) -> ModelSpec:
    mlp = MlpSpec(config.integer("intermediate_size"), config.flag("mlp_bias"), activation(config))
    num_mtp_layers = config.integer(config.first_given("num_nextn_predict_layers", "num_mtp_layers"), 0, least=0)
    return ModelSpec(
        model_type=config.get("model_type"),
        vocab_size=config.integer("vocab_size"),
        hidden_size=config.integer("hidden_size"),
        max_positions=context_length(config),
        eos_token_ids=frozenset(config.integers("eos_token_id")),
        layers=tuple(LayerSpec(mixer, mlp) for mixer in mixers),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        tied_head=config.flag("tie_word_embeddings"),
        naming=TensorNaming(mtp_layers=range(len(mixers), len(mixers) + min(num_mtp_layers, MAX_LAYERS))),
    )
