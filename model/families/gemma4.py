"""Gemma 4: heads sized by layer, shared keys and values, an embedding for each layer, and experts beside the MLP."""

from dataclasses import replace

from latentserve.model.config import Config
from latentserve.model.families.common import chosen_among, gate_of, grouped_mixer, layer_types, one_full_layer_in
from latentserve.model.families.gemma3 import ASSUMED, gemma, with_activation
from latentserve.model.families.rope import FULL, SLIDING
from latentserve.model.spec import LayerInputsSpec, MlpSpec, ModelSpec, MoeSpec, ParallelMoeSpec

ROPES = {
    SLIDING: {"rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def gemma4_text(config: Config) -> ModelSpec:
    config = config.assuming(**ASSUMED, vocab_size=262_144, sliding_window=512, rope_parameters=ROPES)
    config.choice("use_bidirectional_attention", None, "vision")
    types = [*layer_types(one_full_layer_in(6, config))[:-1], FULL]
    config = with_activation(config).fixing(layer_types=types)
    spec = gemma(config).with_mixers(scale=1.0, value_norm=True).with_layers(scaled=True)
    spec = _with_experts(_with_borrowers(_with_heads(spec, config, types), config, types), config)
    if not (width := config.integer("hidden_size_per_layer_input", 256, least=0)):
        return spec
    if config.integer("vocab_size_per_layer_input", 262_144) != spec.vocab_size:
        raise config.refusal("vocab_size_per_layer_input", "must equal vocab_size")
    return replace(spec, layer_inputs=LayerInputsSpec(width, gate_of(config)))


def gemma4_unified_text(config: Config) -> ModelSpec:
    """Gemma 4 12B, which has neither experts nor an embedding for each layer."""
    config = config.assuming(sliding_window=1024, max_position_embeddings=262_144)
    return gemma4_text(config.fixing(hidden_size_per_layer_input=0, enable_moe_block=False))


def _with_heads(spec: ModelSpec, config: Config, types: list[str]) -> ModelSpec:
    full, same = [layer for layer in spec.layer_indices if types[layer] == FULL], config.flag("attention_k_eq_v")
    wide = {"head_dim": config.get("global_head_dim", 512)}
    if same and "num_global_key_value_heads" in config:
        wide["num_key_value_heads"] = config.get("num_global_key_value_heads")
    by_layer = config.assuming(per_layer_config={str(layer): wide for layer in full}).section("per_layer_config")
    for name in by_layer.values:
        own = by_layer.section(name).values
        if not (
            name.isdecimal() and int(name) in spec.layer_indices and own.keys() <= {"head_dim", "num_key_value_heads"}
        ):
            raise config.refusal("per_layer_config", "may give a layer only its head_dim and num_key_value_heads")
        mixer = grouped_mixer(config.fixing(**own), types[int(name)])
        spec = spec.with_mixers([int(name)], shape=mixer.shape, rope=mixer.rope)
    return spec.with_mixers(full, keys_as_values=same)


def _with_borrowers(spec: ModelSpec, config: Config, types: list[str]) -> ModelSpec:
    """The last layers read the keys and values of the last earlier one of their type."""
    first = max(0, len(types) - config.integer("num_kv_shared_layers", 0, least=0))
    lenders = {kind: layer for layer, kind in enumerate(types[:first])}
    for layer in spec.layer_indices[first:]:
        if types[layer] not in lenders or spec.attentions[lenders[types[layer]]].shape != spec.attentions[layer].shape:
            raise config.refusal("num_kv_shared_layers", f"layer {layer} has no earlier one like it to share with")
        spec = spec.with_mixers([layer], borrows=lenders[types[layer]])
        spec = spec.with_names({}, [rf"^model\.layers\.{layer}\.self_attn\.[kv]_"])
    doubled = spec.layer_indices[first:] if config.flag("use_double_wide_mlp") else ()
    return spec.with_feed_forward(doubled, MlpSpec(2 * config.integer("intermediate_size"), gate=gate_of(config)))


def _with_experts(spec: ModelSpec, config: Config) -> ModelSpec:
    if not config.flag("enable_moe_block"):
        return spec
    count, each = config.integer("num_experts"), MlpSpec(config.integer("moe_intermediate_size"), gate=gate_of(config))
    experts = MoeSpec(count, chosen_among(count, config, "top_k_experts"), each)
    for number, layer in enumerate(spec.layers):
        assert isinstance(layer.feed_forward, MlpSpec)
        spec = spec.with_feed_forward([number], ParallelMoeSpec(layer.feed_forward, experts))
    return spec
