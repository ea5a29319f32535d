"""A GGUF file's metadata as a config.json, as far as all of llama.cpp's architectures agree."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from latentserve.model.config import Config
from latentserve.model.errors import ModelError
from latentserve.model.gguf import types
from latentserve.model.gguf.header import Header, TensorInfo
from latentserve.model.spec import FULL_ATTENTION, MAX_LAYERS, SLIDING_ATTENTION
from latentserve.model.weights.source import StoredTensor, dequantized

ConfigDict = dict[str, Any]

SOFTMAX = 1  # this and the next are values of `expert_gating_func`
SIGMOID = 2
ROPE_THETA = "rope.freq_base"
SLIDING_WINDOW = "attention.sliding_window"
ROPE_TENSORS = ("rope_freqs", "rope_factors_long", "rope_factors_short")
MAX_ROPE_TENSOR_BYTES = 1 << 16
OTHER_TOWERS = ("v.", "a.", "mm.")  # Ollama keeps vision, audio and their projectors in the model's own file

# Keys that mean the same in every architecture, and their names in a config.json.
CONFIG_NAMES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
# The same for the keys under `rope.scaling.`.
ROPE_SCALING_NAMES = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
# Ollama's keys and llama.cpp's first ones, with llama.cpp's present spelling of each.
OTHER_SPELLINGS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.mrope_section": "rope.dimension_sections",
    "mrope_sections": "rope.dimension_sections",
    "rope.scale_linear": "rope.scaling.factor",
}
# For these keys a file may list a value for each layer, with 0 where a layer has no such part.
PER_LAYER_KEYS = (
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
# Any key with one of these prefixes changes the result, so an unknown one is refused.
GUARDED_PREFIXES = ("attention.", "rope.")
# These keys are honoured, or only repeat what the tensors' shapes say.
KNOWN_KEYS = {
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
# Each of these keys is accepted only at the given value, which needs no further feature.
NEUTRAL_VALUES = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "rope.mrope_interleaved": True,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.section_order": "tyxz",
}


@dataclass(frozen=True)
class GgufModel:
    """A GGUF file's header, with the questions that the families ask of it."""

    header: Header

    @cached_property
    def architecture(self) -> str:
        return str(self.header.metadata.get("general.architecture"))

    @cached_property
    def keys(self) -> Config:
        """The metadata in llama.cpp's present spelling, without the architecture's name before each key."""
        metadata = self.header.metadata
        values = {key.removeprefix(f"{self.architecture}."): value for key, value in metadata.values.items()}
        values = {OTHER_SPELLINGS[key]: value for key, value in values.items() if key in OTHER_SPELLINGS} | values
        values |= {key: _common_value(values[key]) for key in PER_LAYER_KEYS if key in values}
        values |= {key: None for key in ZERO_IS_ABSENT if values.get(key) == 0}
        return Config(metadata.path, values)

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        """The text model's tensors."""
        return {name: info for name, info in self.header.tensors.items() if not name.startswith(OTHER_TOWERS)}

    @cached_property
    def num_layers(self) -> int:
        """The number of layers, without those for multi-token prediction."""
        blocks = self.keys.integer("block_count")
        if blocks > MAX_LAYERS:
            raise self.keys.error("block_count", f"the limit is {MAX_LAYERS}")
        return blocks - self.keys.integer("nextn_predict_layers", 0, least=0)

    @property
    def head_dim(self) -> int:
        default = self.keys.integer("embedding_length") // self.keys.integer("attention.head_count")
        return self.keys.integer("attention.key_length", default)

    @property
    def dense_layers(self) -> list[int]:
        """The layers that have a dense MLP."""
        return [index for index, is_dense in enumerate(self.layers_have("ffn_up.weight")) if is_dense]

    def require(self, *keys: str) -> None:
        for key in keys:
            if key not in self.keys:
                raise self.keys.error(key, f"a {self.architecture} file must give it. Convert the model again")

    def layers_have(self, tensor: str) -> list[bool]:
        """Return whether each layer has this tensor."""
        return [f"blk.{index}.{tensor}" in self.tensors for index in range(self.num_layers)]

    def rows(self, tensor: str) -> int:
        """Return the first dimension of a tensor that the file must have."""
        if tensor not in self.tensors:
            raise ModelError(f"{self.keys.path} lacks the tensor {tensor}, so it is not a whole model.")
        return self.tensors[tensor].shape[0]

    def small_tensor(self, module: str) -> list[float] | None:
        """Read one of the `ROPE_TENSORS`, if the file has it."""
        info = self.tensors.get(f"{module}.weight")
        if not info or info.size >= MAX_ROPE_TENSOR_BYTES:
            return None
        return dequantized(types.read(info)).flatten().tolist()

    def rotary_fraction(self, default: int | None = None) -> float:
        """Return `partial_rotary_factor`, with half a column more, so that rounding down gives the file's count."""
        return min(1, (self.keys.integer("rope.dimension_count", default) + 0.5) / self.head_dim)

    def rope(self, **more: Any) -> ConfigDict:
        """Return the config's `rope_parameters`, with `more` of a family's own."""
        keys = self.keys
        rope_type = keys.choice("rope.scaling.type", "linear", "none", "yarn", "longrope")
        given = {name: keys.get(f"rope.scaling.{key}") for key, name in ROPE_SCALING_NAMES.items()}
        scaling = {name: value for name, value in given.items() if value is not None}
        settings = {"rope_theta": keys.number(ROPE_THETA, 10_000), **more}
        divisors, long_factor, short_factor = map(self.small_tensor, ROPE_TENSORS)
        factor = 1 if rope_type == "none" else keys.number("rope.scaling.factor", 1)
        if (divisors or long_factor) and factor != 1 and rope_type != "longrope":
            raise keys.error("rope.scaling.factor", "the file also has a factor for each frequency")
        if long_factor:
            scaling["attention_factor"] = keys.number("rope.scaling.attn_factor", 1)
            scaling |= {"rope_type": "longrope", "long_factor": long_factor, "short_factor": short_factor}
            return settings | scaling
        keys.expect("rope.scaling.attn_factor", 1)
        if divisors:  # Llama 3's scaling is stored as a divisor for each frequency, which LongRoPE's factors can say
            return settings | {"rope_type": "longrope", "long_factor": divisors, "short_factor": divisors, "factor": 1}
        if rope_type == "none" or (rope_type == "linear" and factor == 1):
            return settings
        return settings | scaling | {"rope_type": rope_type, "factor": factor}

    def layer_types(self, period: int = 1) -> list[str]:
        """Return the config's `layer_types`. By default, one layer in `period` is full attention."""
        key = f"{SLIDING_WINDOW}_pattern"
        if isinstance(self.keys.get(key), list):
            has_window = self.keys.choices(key, self.num_layers, True, False)
        else:
            period = self.keys.integer(key, period, least=0)
            has_window = [not period or (index + 1) % period > 0 for index in range(self.num_layers)]
        return [SLIDING_ATTENTION if windowed else FULL_ATTENTION for windowed in has_window]


@dataclass(frozen=True)
class Architecture:
    """How one of llama.cpp's architectures differs from the rest, in its metadata and in its tensors."""

    model_type: str
    extra_config: Callable[[GgufModel], ConfigDict] = lambda model: {}  # the fields that are not common to all
    names: dict[str, str] = field(default_factory=dict)  # GGUF names in a layer that differ from `LAYER_NAMES`
    # Undoes any other change that the converter made to a layer's tensor, given under its published name.
    restore_tensor: Callable[[GgufModel, str, StoredTensor], dict[str, StoredTensor]] | None = None
    permuted_qk: bool = False  # the converter reorders the rows of q and k for interleaved RoPE
    norm_offset: float = 0.0  # the converter adds this to the norms' weights
    required: tuple[str, ...] = ()  # keys for which llama.cpp has no default, or a different one from the family's
    has_default_eps: bool = False  # a file may leave the norms' epsilon out


def to_config(model: GgufModel, architecture: Architecture) -> ConfigDict:
    """Return the config.json that a file stands for. A key that would change the result is never passed over."""
    model.header.metadata.expect("prism.hadamard.version", None)  # such a file's matrices expect rotated inputs
    _refuse_unknown_keys(model.keys)
    model.require("context_length", *architecture.required)
    if not architecture.has_default_eps:
        model.require("attention.layer_norm_rms_epsilon")
    config = _common_config(model) | {"model_type": architecture.model_type} | architecture.extra_config(model)
    if {"qk_rope_head_dim", "partial_rotary_factor"}.isdisjoint({*config, *config["rope_parameters"]}):
        model.keys.expect("rope.dimension_count", model.head_dim)  # this family rotates a whole key
    return config


def _common_config(model: GgufModel) -> ConfigDict:
    keys = model.keys
    return {name: keys.get(key) for key, name in CONFIG_NAMES.items() if key in keys} | {
        "num_hidden_layers": model.num_layers,
        "num_nextn_predict_layers": keys.integer("block_count") - model.num_layers,
        "vocab_size": model.rows("token_embd.weight"),
        "num_key_value_heads": keys.get("attention.head_count_kv", keys.get("attention.head_count")),
        "head_dim": model.head_dim,
        "tie_word_embeddings": "output.weight" not in model.tensors,
        "attention_bias": any(model.layers_have("attn_q.bias") + model.layers_have("attn_kv_a_mqa.bias")),
        "mlp_bias": any(model.layers_have("ffn_down.bias")),
        "sliding_window": keys.get(SLIDING_WINDOW) or None,
        "rope_parameters": model.rope(),
        "quantization_config": {"quant_method": "gguf", "header": model.header.digest, **_mean_bits(model)},
    }


def _mean_bits(model: GgufModel) -> dict[str, float]:
    """Return the mean bits per weight in each quantised part of the model, by the names of `StoredBits`."""
    parts: dict[str, list[TensorInfo]] = {}
    for name, info in model.tensors.items():
        part = "experts" if "_exps" in name else "layers" if name.startswith("blk.") else "vocabulary"
        parts.setdefault(part, []).append(info)
    means = {}
    for part, infos in parts.items():
        total_bits = sum(math.prod(info.shape) * types.loaded_bits(info) for info in infos)
        means[part] = total_bits / sum(math.prod(info.shape) for info in infos)
    return {part: bits for part, bits in means.items() if bits < 16}


def _refuse_unknown_keys(keys: Config) -> None:
    for key, value in NEUTRAL_VALUES.items():
        keys.expect(key, value)
    for key in sorted(keys.values.keys() - KNOWN_KEYS - NEUTRAL_VALUES.keys() - OTHER_SPELLINGS.keys()):
        if key.startswith(GUARDED_PREFIXES):
            raise keys.error(key, "latentserve does not know that setting. Use a file from llama.cpp's converter")


def _common_value(value: Any) -> Any:
    """Return the one value of a per-layer list whose layers agree. Anything else stays as it is."""
    distinct = set(value) - {0} if isinstance(value, list) else set()
    return distinct.pop() if len(distinct) == 1 else value
