"""A GGUF file's metadata in the words of a config.json, as far as all architectures agree."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from latentserve.model.config import Config
from latentserve.model.errors import ModelError
from latentserve.model.families.common import MOST_LAYERS
from latentserve.model.families.rope import FULL, SLIDING
from latentserve.model.gguf import types
from latentserve.model.gguf.header import Header, TensorInfo
from latentserve.model.weights.source import dequantized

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


def keys_of(metadata: Config, architecture: str) -> Config:
    """The file's keys in llama.cpp's spelling, without the architecture's name before them."""
    values = {key.removeprefix(f"{architecture}."): value for key, value in metadata.values.items()}
    values = {OTHER_SPELLINGS[key]: value for key, value in values.items() if key in OTHER_SPELLINGS} | values
    values |= {key: _for_all_layers(values[key]) for key in BY_LAYER if key in values}
    values |= {key: None for key in ZERO_IS_ABSENT if values.get(key) == 0}
    return Config(metadata.path, values)


def check_understood(keys: Config) -> None:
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


ConfigDict = dict[str, Any]
ROPE_TENSORS = ("rope_freqs", "rope_factors_long", "rope_factors_short")
OTHER_TOWERS = ("v.", "a.", "mm.")  # Ollama keeps vision, audio and their projectors in the model's own file
KEYS = {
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
ROPE_KEYS = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}


@dataclass(frozen=True)
class GgufModel:
    header: Header

    @cached_property
    def architecture(self) -> str:
        return str(self.header.metadata.get("general.architecture"))

    @cached_property
    def own(self) -> Config:
        """The architecture's keys, without its name."""
        return keys_of(self.header.metadata, self.architecture)

    @cached_property
    def entries(self) -> dict[str, TensorInfo]:
        """The text model's tensors."""
        return {name: entry for name, entry in self.header.entries.items() if not name.startswith(OTHER_TOWERS)}

    @cached_property
    def layers(self) -> int:
        if self.own.integer("block_count") > MOST_LAYERS:
            raise self.own.refusal("block_count", f"the limit is {MOST_LAYERS}")
        return self.own.integer("block_count") - self.own.integer("nextn_predict_layers", 0, least=0)

    @property
    def head_width(self) -> int:
        each = self.own.integer("embedding_length") // self.own.integer("attention.head_count")
        return self.own.integer("attention.key_length", each)

    def require(self, *keys: str) -> None:
        for key in keys:
            if key not in self.own:
                raise self.own.refusal(key, f"a {self.architecture} file must give it. Convert the model again")

    def having(self, name: str) -> list[bool]:
        """Whether each layer has the tensor."""
        return [f"blk.{layer}.{name}" in self.entries for layer in range(self.layers)]

    def rows(self, name: str) -> int:
        if name not in self.entries:
            raise ModelError(f"{self.own.path} lacks the tensor {name}, so it is not a whole model.")
        return self.entries[name].shape[0]

    def numbers(self, name: str) -> list[float] | None:
        entry = self.entries.get(f"{name}.weight")
        return dequantized(types.read(entry)).flatten().tolist() if entry and entry.size < 1 << 16 else None

    def common(self) -> ConfigDict:
        return {name: self.own.get(key) for key, name in KEYS.items() if key in self.own} | {
            "num_hidden_layers": self.layers,
            "vocab_size": self.rows("token_embd.weight"),
            "num_key_value_heads": self.own.get("attention.head_count_kv", self.own.get("attention.head_count")),
            "head_dim": self.head_width,
            "tie_word_embeddings": "output.weight" not in self.entries,
            "attention_bias": any(self.having("attn_q.bias") + self.having("attn_kv_a_mqa.bias")),
            "mlp_bias": any(self.having("ffn_down.bias")),
            "sliding_window": self.own.get("attention.sliding_window") or None,
            "rope_parameters": self.rope(),
            "quantization_config": {"quant_method": "gguf", "header": self.header.digest, **self._bits()},
        }

    def rope(self, **more: Any) -> ConfigDict:
        """Llama 3's scaling is a tensor that slows each frequency, as longrope's factors do."""
        kind = self.own.choice("rope.scaling.type", "linear", "none", "yarn", "longrope")
        given = {name: self.own.get(f"rope.scaling.{key}") for key, name in ROPE_KEYS.items()}
        scaling = {name: value for name, value in given.items() if value is not None}
        settings = {"rope_theta": self.own.number("rope.freq_base", 10_000), **more}
        plain, long, short = map(self.numbers, ROPE_TENSORS)
        factor = 1 if kind == "none" else self.own.number("rope.scaling.factor", 1)
        if (plain or long) and factor != 1 and kind != "longrope":
            raise self.own.refusal("rope.scaling.factor", "the file also has a factor for each frequency")
        if long:
            scaling["attention_factor"] = self.own.number("rope.scaling.attn_factor", 1)
            return settings | scaling | {"rope_type": "longrope", "long_factor": long, "short_factor": short}
        self.own.choice("rope.scaling.attn_factor", 1)
        if plain:
            return settings | {"rope_type": "longrope", "long_factor": plain, "short_factor": plain, "factor": 1}
        if kind == "none" or (kind == "linear" and factor == 1):
            return settings
        return settings | scaling | {"rope_type": kind, "factor": factor}

    def layer_types(self, period: int = 1) -> list[str]:
        """One layer in `period` has no window, unless the file gives another period, or lists the layers."""
        key = "attention.sliding_window_pattern"
        if isinstance(self.own.get(key), list):
            windowed = self.own.choices(key, self.layers, True, False)
        else:
            period = self.own.integer(key, period, least=0)
            windowed = [not period or (layer + 1) % period > 0 for layer in range(self.layers)]
        return [SLIDING if has_window else FULL for has_window in windowed]

    def _bits(self) -> dict[str, float]:
        """For each weight, in the parts that are quantised."""
        parts: dict[str, list[tuple[int, float]]] = {}
        for name, entry in self.entries.items():
            part = "experts" if "_exps" in name else "layers" if name.startswith("blk.") else "vocabulary"
            parts.setdefault(part, []).append((math.prod(entry.shape), types.bits_of(entry)))
        bits = {
            part: sum(count * each for count, each in own) / sum(count for count, _ in own)
            for part, own in parts.items()
        }
        return {part: each for part, each in bits.items() if each < 16}
