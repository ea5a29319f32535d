"""A Llama model, said as a DeepSeek-V3 one. Its weights are only moved, and scaled by a power of two.

The source has G key-value heads, and a query head reads one of them. Here a cache row holds all G:

    latent     for each group, the key's slowest pairs, which lose their rotation, and then the value
    rope key   for each group, the key's other pairs

A query head has zeros outside its own group's columns, and `kv_b_proj` only selects.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from latentserve.kernels.operands import Shape
from latentserve.model.config import Config
from latentserve.model.errors import ModelError
from latentserve.model.families.common import gqa_shape
from latentserve.model.families.rope import rope_settings, rope_theta, unscaled_frequencies
from latentserve.model.portable_math import power
from latentserve.model.quantization.config import read_quantization
from latentserve.model.spec import MLA_NORM_EPS
from latentserve.model.weights.source import WeightSource

STILL_ANGLE = 0.35  # radians: a pair that turns less than this over the whole context can do without rope
SHRINK = 2.0**-24  # puts the latent's mean square far below eps, where RMSNorm is linear
MAX_ROW_WIDTH = 1024  # R + E


@dataclass(frozen=True)
class LlamaConfig:
    fields: Config
    hidden_size: int
    num_layers: int
    heads: int
    groups: int
    head_width: int
    theta: float
    turning: tuple[float, ...]  # the frequencies that keep their rotation

    @classmethod
    def read(cls, folder: Path) -> "LlamaConfig":
        config = Config.read(folder / "config.json")
        if config.get("model_type") != "llama":
            raise config.error("model_type", 'only "llama" can be converted')
        if read_quantization(folder):
            raise config.error("quantization_config", "only 16-bit and 32-bit weights can be converted")
        config.choice("hidden_act", "silu", "swish")
        config.choice("attention_bias", False)
        config.choice("mlp_bias", False)
        rope = rope_settings(config)
        rope.choice("rope_type", "default")
        rope.choice("partial_rotary_factor", 1)
        hidden, (heads, width, *_, groups) = config.integer("hidden_size"), gqa_shape(config)
        if 2 * groups * width > MAX_ROW_WIDTH:
            raise ModelError(
                f"{config.path}: {groups} key-value heads of width {width} make a cache row of {2 * groups * width} "
                f"values, and conversion allows {MAX_ROW_WIDTH}. Choose a model with fewer num_key_value_heads."
            )
        context = config.integer("max_position_embeddings")
        turning = tuple(
            frequency for frequency in unscaled_frequencies(rope, width) if frequency * context > STILL_ANGLE
        )
        return cls(config, hidden, config.integer("num_hidden_layers"), heads, groups, width, rope_theta(rope), turning)

    @property
    def shape(self) -> Shape:
        turning = 2 * len(self.turning)
        still = self.head_width - turning
        return Shape(self.heads, self.groups * (still + self.head_width), still, self.groups * turning, self.head_width)

    @property
    def score_gain(self) -> float:
        """MLA divides its scores by sqrt(D + E), where the source divides by the root of its head's width."""
        return math.sqrt((self.shape.nope_width + self.shape.rope_width) / self.head_width)


def mla_config(source: LlamaConfig) -> dict[str, Any]:
    shape, fields = source.shape, source.fields
    # Every group repeats the source's frequencies. A stock config can say so only as longrope's factors.
    wanted = source.turning * source.groups
    factors = [power(source.theta, -2 * pair / shape.rope_width) / frequency for pair, frequency in enumerate(wanted)]
    return {
        "model_type": "deepseek_v3",
        "architectures": ["DeepseekV3ForCausalLM"],
        "dtype": "float32",  # for transformers, which would otherwise round the latent norm's weight
        **{name: fields.integer(name) for name in ("vocab_size", "intermediate_size", "max_position_embeddings")},
        **{name: fields.get(name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")},
        "hidden_size": source.hidden_size,
        "rms_norm_eps": fields.number("rms_norm_eps", 1e-6),
        "tie_word_embeddings": fields.flag("tie_word_embeddings"),
        "num_hidden_layers": source.num_layers,
        "first_k_dense_replace": source.num_layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.heads,
        "q_lora_rank": None,
        "kv_lora_rank": shape.rank,
        "qk_nope_head_dim": shape.nope_width,
        "qk_rope_head_dim": shape.rope_width,
        "v_head_dim": shape.value_width,
        "rope_interleave": True,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": source.theta,
            "factor": 1.0,
            "original_max_position_embeddings": fields.integer("max_position_embeddings"),
            "attention_factor": math.sqrt(source.score_gain),  # the query and the key each get it once
            "short_factor": factors,
            "long_factor": factors,
        },
    }


def mla_weights(source: LlamaConfig, weights: WeightSource, layer: int) -> dict[str, Tensor]:
    """One layer's tensors."""
    hidden, inner = source.hidden_size, source.fields.integer("intermediate_size")
    unchanged = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.o_proj": (hidden, source.heads * source.head_width),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    at = f"model.layers.{layer}"

    q, k, v = (
        weights.tensor(f"{at}.self_attn.{name}_proj.weight", heads * source.head_width, hidden)
        for name, heads in zip("qkv", (source.heads, source.groups, source.groups), strict=True)
    )
    tensors = {f"{at}.{name}.weight": weights.tensor(f"{at}.{name}.weight", *size) for name, size in unchanged.items()}
    return tensors | {f"{at}.self_attn.{name}.weight": values for name, values in _attention(source, q, k, v).items()}


def _attention(source: LlamaConfig, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Tensor]:
    heads, _, still, _, width, _ = shape = source.shape
    head = torch.arange(heads)
    selector = q.new_zeros(heads, still + width, source.groups, still + width)
    selector[head, :, head // (heads // source.groups)] = torch.eye(still + width, dtype=q.dtype)
    gain = torch.full((source.groups, still + width), math.sqrt(MLA_NORM_EPS) / SHRINK)
    gain[:, :still] *= source.score_gain
    return {
        "q_proj": query_rows(shape, q),
        "kv_a_proj_with_mqa": cache_rows(shape, k, v),
        "kv_a_layernorm": gain.flatten(),
        "kv_b_proj": selector.flatten(2).flatten(0, 1),
    }


def source_groups(shape: Shape) -> int:
    """Of the Llama that was converted to this shape."""
    return shape.rank // (shape.nope_width + shape.value_width)


def query_rows(shape: Shape, q: Tensor) -> Tensor:
    """The source's rows [H * d, C], in their places."""
    (turning, still), head, groups = _turning_and_still(shape, q), torch.arange(shape.heads), source_groups(shape)
    rope = q.new_zeros(shape.heads, groups, *turning.shape[1:])
    rope[head, head // (shape.heads // groups)] = turning
    return torch.cat([still, rope.flatten(1, 2)], dim=1).flatten(0, 1)


def cache_rows(shape: Shape, k: Tensor, v: Tensor) -> Tensor:
    """The same for those of its keys and values, [G * d, C] each."""
    turning, still = _turning_and_still(shape, k)
    latent = torch.cat([still, v.unflatten(0, (len(still), -1))], dim=1)
    if latent.dtype == torch.float16:  # it lacks the range for the shrunken values
        latent = latent.float()
    return torch.cat([latent.flatten(0, 1) * SHRINK, turning.flatten(0, 1)])


def _turning_and_still(shape: Shape, rows: Tensor) -> tuple[Tensor, ...]:
    halves = rows.unflatten(0, (-1, 2, shape.value_width // 2))  # Llama pairs its two halves
    return halves.transpose(1, 2).flatten(1, 2).tensor_split([shape.value_width - shape.nope_width], dim=1)
