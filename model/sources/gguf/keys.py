"""An architecture's keys in a GGUF file: their other spellings, and those that must not be passed over."""

from typing import Any

from latentserve.model.fields import Fields

OTHER_SPELLINGS = {  # Ollama's, and llama.cpp's first
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.mrope_section": "rope.dimension_sections",
    "mrope_sections": "rope.dimension_sections",
    "rope.scale_linear": "rope.scaling.factor",
}
BY_LAYER = (  # a file may list a value for each layer, with 0 where a layer has no such part
    "attention.head_count",
    "attention.head_count_kv",
    "feed_forward_length",
    "expert_feed_forward_length",
    "expert_used_count",
)
ZERO_IS_ABSENT = (
    *("attention.scale", "embedding_scale", "residual_scale", "final_logit_softcapping", "expert_gating_func"),
    *("rope.scaling.factor", "rope.scaling.original_context_length"),
)
# Any key under these changes the result. Those below are honoured, or say again what the tensors' shapes do.
GUARDED = ("attention.", "rope.")
UNDERSTOOD = {
    *(f"attention.head_count{part}" for part in ("", "_kv")),
    *(f"attention.{part}_length{form}" for part in ("key", "value") for form in ("", "_mla", "_swa")),
    *(f"attention.indexer.{name}" for name in ("head_count", "key_length", "top_k", "types")),
    *(f"attention.{name}" for name in ("causal", "scale", "q_lora_rank", "kv_lora_rank", "shared_kv_layers")),
    *(f"attention.{name}" for name in ("layer_norm_rms_epsilon", "layer_norm_epsilon", "recurrent_layers")),
    *(f"attention.{name}" for name in ("sliding_window", "sliding_window_pattern", "rope_pattern")),
    *(f"attention.temperature_{name}" for name in ("scale", "length")),
    *(f"rope.{name}{form}" for name in ("freq_base", "dimension_count") for form in ("", "_swa")),
    "rope.dimension_sections",
    *(f"rope.scaling.{name}" for name in ("type", "factor", "attn_factor", "original_context_length", "finetuned")),
    *(f"rope.scaling.yarn_{name}" for name in ("attn_factor", "beta_fast", "beta_slow", "log_multiplier", "truncate")),
}
ONLY_AS = {  # keys that are taken at the one value that asks for nothing more
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "rope.mrope_interleaved": True,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.section_order": "tyxz",
}


def keys_of(metadata: Fields, architecture: str) -> Fields:
    """The file's keys in llama.cpp's spelling, without the architecture's name before them."""
    values = {key.removeprefix(f"{architecture}."): value for key, value in metadata.values.items()}
    values = {OTHER_SPELLINGS[key]: value for key, value in values.items() if key in OTHER_SPELLINGS} | values
    values |= {key: _for_all_layers(values[key]) for key in BY_LAYER if key in values}
    values |= {key: None for key in ZERO_IS_ABSENT if values.get(key) == 0}
    return Fields(metadata.path, values)


def check_understood(keys: Fields) -> None:
    """Refuse a setting of attention or rope that nothing here would read."""
    for key, value in ONLY_AS.items():
        keys.choice(key, value)
    for key in sorted(keys.values.keys() - UNDERSTOOD - ONLY_AS.keys() - OTHER_SPELLINGS.keys()):
        if key.startswith(GUARDED):
            raise keys.refusal(key, "latentserve does not know that setting. Use a file from llama.cpp's converter")


def _for_all_layers(value: Any) -> Any:
    """The one value of a list whose layers agree. Any other list stays as it is."""
    distinct = set(value) - {0} if isinstance(value, list) else set()
    return distinct.pop() if len(distinct) == 1 else value
