"""Converting a Llama to a stock `deepseek_v3` checkpoint with MLA, as `latentserve convert` and the default model do.

The weights are only moved, and scaled by a power of two. The Llama has G KV heads, and a query head reads one of them.
Here one cache row holds all G:

    latent     for each KV head, the key's lowest-frequency RoPE pairs, which lose their rotation, and then the value
    RoPE key   for each KV head, the key's other pairs

A query head has zeros outside its own KV head's columns, and `kv_b_proj` only selects. MLA norms its latent and Llama
does not, so the latent is shrunk until RMSNorm is linear, and the norm's weight restores its size.
"""

import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from latentserve.kernels.operands import Shape
from latentserve.kernels.progress import tracked
from latentserve.kernels.staging import staged
from latentserve.model.chat.tokenizer import TEMPLATES_FOLDER, VOCABULARY_FILES
from latentserve.model.config import Config
from latentserve.model.errors import ModelError
from latentserve.model.families.common import gqa_shape
from latentserve.model.families.rope import rope_settings, rope_theta, unscaled_frequencies
from latentserve.model.loader.checkpoint import EMBEDDING, LM_HEAD, Checkpoint
from latentserve.model.loader.fetch import SIDE_FILES, fetch
from latentserve.model.portable_math import power
from latentserve.model.quantization.config import read_quantization
from latentserve.model.spec import MLA_NORM_EPS
from latentserve.model.weights.files import WEIGHTS_FILE, ChangeGuard

MAX_DROPPED_ANGLE = 0.35  # radians. A pair that rotates less than this over the whole context can do without RoPE.
LATENT_SHRINK = 2.0**-24  # puts the latent's mean square far below the norm's epsilon
MAX_ROW_WIDTH = 1024  # R + E


@dataclass(frozen=True)
class LlamaConfig:
    """The config of a Llama that can be converted."""

    config: Config
    hidden_size: int
    num_layers: int
    heads: int
    kv_heads: int
    head_dim: int
    theta: float
    kept_frequencies: tuple[float, ...]  # of the pairs that keep their rotation

    @classmethod
    def read(cls, folder: Path) -> "LlamaConfig":
        config = Config.read(folder / "config.json")
        if config.get("model_type") != "llama":
            raise config.error("model_type", 'only "llama" can be converted')
        if read_quantization(folder):
            raise config.error("quantization_config", "only 16-bit and 32-bit weights can be converted")
        config.expect("hidden_act", "silu", "swish")
        config.expect("attention_bias", False)
        config.expect("mlp_bias", False)
        rope = rope_settings(config)
        rope.expect("rope_type", "default")
        rope.expect("partial_rotary_factor", 1)
        shape = gqa_shape(config)
        head_dim = shape.value_width
        if shape.row_width > MAX_ROW_WIDTH:
            raise ModelError(
                f"{config.path}: {shape.groups} key-value heads of width {head_dim} make a cache row of "
                f"{shape.row_width} values, and conversion allows {MAX_ROW_WIDTH}. "
                "Choose a model with fewer num_key_value_heads."
            )
        context = config.integer("max_position_embeddings")
        frequencies = unscaled_frequencies(rope, head_dim)
        return cls(
            config=config,
            hidden_size=config.integer("hidden_size"),
            num_layers=config.integer("num_hidden_layers"),
            heads=shape.heads,
            kv_heads=shape.groups,
            head_dim=head_dim,
            theta=rope_theta(rope),
            kept_frequencies=tuple(frequency for frequency in frequencies if frequency * context > MAX_DROPPED_ANGLE),
        )

    @property
    def mla_shape(self) -> Shape:
        rope_width = 2 * len(self.kept_frequencies)
        nope_width = self.head_dim - rope_width
        return Shape(
            heads=self.heads,
            rank=self.kv_heads * (nope_width + self.head_dim),
            nope_width=nope_width,
            rope_width=self.kv_heads * rope_width,
            value_width=self.head_dim,
        )

    @property
    def score_gain(self) -> float:
        """The factor that corrects attention scores: MLA divides them by sqrt(D + E), the Llama by sqrt(head_dim)."""
        return math.sqrt((self.mla_shape.nope_width + self.mla_shape.rope_width) / self.head_dim)


def convert(source: str, out: Path, revision: str | None = None, *, weights: bool = True) -> None:
    """Convert a folder or a hub id. `out` appears whole or not at all. Without `weights`, it holds no tensors."""
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise ModelError(f"{out} exists and is not an empty folder. Remove it, or choose another.")
        folder = fetch(source, revision, weights=weights, check_config=LlamaConfig.read)
        with staged(out.resolve(), durable=True) as staging, ChangeGuard(folder):
            llama = LlamaConfig.read(folder)
            staging.mkdir()
            (staging / "config.json").write_text(json.dumps(_mla_config(llama), indent=2) + "\n")
            copy_side_files(folder, staging)
            if weights:
                save_file(_mla_tensors(llama, Checkpoint(folder)), staging / WEIGHTS_FILE, metadata={"format": "pt"})
                shutil.copymode(staging / "config.json", staging / WEIGHTS_FILE)  # safetensors ignores the umask
    except (OSError, SafetensorError) as error:
        raise ModelError(f"Cannot write {out} ({error}). Choose a writable place with room.") from error


def copy_side_files(source: Path, out: Path) -> None:
    """Copy the tokenizer, the chat templates and the generation config, where `out` lacks them."""
    for path in (*map(source.joinpath, SIDE_FILES + VOCABULARY_FILES), *source.glob(f"{TEMPLATES_FOLDER}/*.jinja")):
        target = out / path.relative_to(source)
        if path.exists() and not target.exists():
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)


def llama_kv_heads(shape: Shape) -> int:
    """Return the KV heads of the Llama that was converted to this shape."""
    return shape.rank // (shape.nope_width + shape.value_width)


def query_rows(shape: Shape, q: Tensor) -> Tensor:
    """Move the rows of the Llama's `q_proj` [H * head_dim, C] to their places in MLA's, [H * (D + E), C]."""
    rope, nope = _split_rope_rows(shape, q)
    kv_heads = llama_kv_heads(shape)
    head = torch.arange(shape.heads)
    rope_by_kv_head = q.new_zeros(shape.heads, kv_heads, *rope.shape[1:])
    rope_by_kv_head[head, head // (shape.heads // kv_heads)] = rope
    return torch.cat([nope, rope_by_kv_head.flatten(1, 2)], dim=1).flatten(0, 1)


def cache_rows(shape: Shape, k: Tensor, v: Tensor) -> Tensor:
    """Move the rows of `k_proj` and `v_proj`, [G * head_dim, C] each, to those of `kv_a_proj_with_mqa` [R + E, C]."""
    rope, nope = _split_rope_rows(shape, k)
    latent = torch.cat([nope, v.unflatten(0, (len(nope), -1))], dim=1)
    if latent.dtype == torch.float16:  # it lacks the range for the shrunken values
        latent = latent.float()
    return torch.cat([latent.flatten(0, 1) * LATENT_SHRINK, rope.flatten(0, 1)])


def _split_rope_rows(shape: Shape, rows: Tensor) -> tuple[Tensor, ...]:
    """Return each head's rows that keep their rotation, and those that lose it, with the two of a pair side by side."""
    halves = rows.unflatten(0, (-1, 2, shape.value_width // 2))  # Llama pairs a column from each half
    interleaved = halves.transpose(1, 2).flatten(1, 2)
    return interleaved.tensor_split([shape.value_width - shape.nope_width], dim=1)


def _mla_config(llama: LlamaConfig) -> dict[str, Any]:
    shape = llama.mla_shape
    config = llama.config
    # Every KV head repeats the Llama's frequencies. A stock config can say so only as LongRoPE's factors.
    wanted = llama.kept_frequencies * llama.kv_heads
    factors = [power(llama.theta, -2 * pair / shape.rope_width) / frequency for pair, frequency in enumerate(wanted)]
    return {
        "model_type": "deepseek_v3",
        "architectures": ["DeepseekV3ForCausalLM"],
        "dtype": "float32",  # for transformers, which would otherwise round the latent norm's weight
        **{name: config.integer(name) for name in ("vocab_size", "intermediate_size", "max_position_embeddings")},
        **{name: config.get(name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")},
        "hidden_size": llama.hidden_size,
        "rms_norm_eps": config.number("rms_norm_eps", 1e-6),
        "tie_word_embeddings": config.flag("tie_word_embeddings"),
        "num_hidden_layers": llama.num_layers,
        "first_k_dense_replace": llama.num_layers,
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
            "rope_theta": llama.theta,
            "factor": 1.0,
            "original_max_position_embeddings": config.integer("max_position_embeddings"),
            "attention_factor": math.sqrt(llama.score_gain),  # the query and the key each get it once
            "short_factor": factors,
            "long_factor": factors,
        },
    }


def _mla_tensors(llama: LlamaConfig, checkpoint: Checkpoint) -> dict[str, Tensor]:
    vocabulary_shape = llama.config.integer("vocab_size"), llama.hidden_size
    shapes = {EMBEDDING: vocabulary_shape, "model.norm.weight": (llama.hidden_size,)}
    if LM_HEAD in checkpoint or not llama.config.flag("tie_word_embeddings"):
        shapes[LM_HEAD] = vocabulary_shape
    tensors = {name: checkpoint.tensor(name, *shape) for name, shape in shapes.items()}
    for index in tracked(range(llama.num_layers), "Converting the layers to MLA"):
        tensors |= _mla_layer(llama, checkpoint, f"model.layers.{index}")
    checkpoint.finish()
    return tensors


def _mla_layer(llama: LlamaConfig, checkpoint: Checkpoint, prefix: str) -> dict[str, Tensor]:
    def read(module: str, *shape: int) -> Tensor:
        return checkpoint.tensor(f"{prefix}.{module}.weight", *shape)

    hidden_size = llama.hidden_size
    mlp_width = llama.config.integer("intermediate_size")
    q = read("self_attn.q_proj", llama.heads * llama.head_dim, hidden_size)
    k = read("self_attn.k_proj", llama.kv_heads * llama.head_dim, hidden_size)
    v = read("self_attn.v_proj", llama.kv_heads * llama.head_dim, hidden_size)
    unchanged_shapes = {
        "input_layernorm": (hidden_size,),
        "post_attention_layernorm": (hidden_size,),
        "self_attn.o_proj": (hidden_size, llama.heads * llama.head_dim),
        "mlp.gate_proj": (mlp_width, hidden_size),
        "mlp.up_proj": (mlp_width, hidden_size),
        "mlp.down_proj": (hidden_size, mlp_width),
    }
    weights = {module: read(module, *shape) for module, shape in unchanged_shapes.items()}

    shape = llama.mla_shape
    latent_per_kv_head = shape.nope_width + shape.value_width
    head = torch.arange(llama.heads)
    selector = q.new_zeros(llama.heads, latent_per_kv_head, llama.kv_heads, latent_per_kv_head)
    selector[head, :, head // (llama.heads // llama.kv_heads)] = torch.eye(latent_per_kv_head, dtype=q.dtype)
    norm_weight = torch.full((llama.kv_heads, latent_per_kv_head), math.sqrt(MLA_NORM_EPS) / LATENT_SHRINK)
    norm_weight[:, : shape.nope_width] *= llama.score_gain
    weights |= {
        "self_attn.q_proj": query_rows(shape, q),
        "self_attn.kv_a_proj_with_mqa": cache_rows(shape, k, v),
        "self_attn.kv_a_layernorm": norm_weight.flatten(),
        "self_attn.kv_b_proj": selector.flatten(2).flatten(0, 1),
    }
    return {f"{prefix}.{module}.weight": weight for module, weight in weights.items()}
