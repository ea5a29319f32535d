"""A GGUF file's tensors under the names, and in the layouts, that they had before llama.cpp's converter."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from latentserve.kernels.blocks import Blocks
from latentserve.model.errors import ModelError
from latentserve.model.gguf import types
from latentserve.model.gguf.header import TensorInfo
from latentserve.model.gguf.metadata import ROPE_TENSORS, Architecture, GgufModel
from latentserve.model.portable_math import log
from latentserve.model.weights.source import LazyTensor, StoredTensor, Values, dequantized, select_rows, unpacked

MLP_NAMES = {f"ffn_{part}": f"{part}_proj" for part in ("gate", "up", "down")}
TOP_LEVEL_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "token_embd_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
# A key here, or in `Architecture.names`, is the name of a layer's module, or the whole name of one of its tensors.
LAYER_NAMES = {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv", "q_a", "q_b", "kv_b")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in ("q_a", "kv_a")},
    **{name: f"mlp.{module}" for name, module in MLP_NAMES.items()},
    **{f"{name}_shexp": f"mlp.shared_experts.{module}" for name, module in MLP_NAMES.items()},
    "attn_norm": "input_layernorm",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_output": "self_attn.o_proj",
    "attn_sinks.weight": "self_attn.sinks",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
    "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
    **{f"nextn.{module}": module for module in ("eh_proj", "enorm", "hnorm")},
    "nextn.shared_head_norm": "shared_head.norm",
}
# The converter splits each of these tensors in two. The key is the first half, and the value the second.
SECOND_HALVES = {"attn_k_b.weight": "attn_v_b.weight", "ffn_gate_exps.bias": "ffn_up_exps.bias"}


def published_tensors(model: GgufModel, architecture: Architecture, num_layers: int) -> dict[str, StoredTensor]:
    """Return the file's tensors, up to `num_layers`, as transformers would have saved them. Nothing is read yet."""
    tensors: dict[str, StoredTensor] = {}
    for gguf_name, info in model.tensors.items():
        in_layer = re.fullmatch(r"blk\.(\d{1,9})\.(.*)", gguf_name)
        if not in_layer:
            module, _, suffix = gguf_name.rpartition(".")
            if module not in ROPE_TENSORS:
                tensors[f"{TOP_LEVEL_NAMES.get(module, module)}.{suffix}"] = _restore(model, architecture, info, module)
        elif int(in_layer[1]) < num_layers:  # later layers are for multi-token prediction
            for name, tensor in _layer_tensors(model, architecture, info, in_layer[2]):
                restore = architecture.restore_tensor
                restored = restore(model, name, tensor) if restore else {name: tensor}
                tensors |= {f"model.layers.{in_layer[1]}.{key}": value for key, value in restored.items()}
    return tensors


def reshaped(tensor: StoredTensor, *shape: int) -> StoredTensor:
    return LazyTensor(shape, lambda: dequantized(tensor.read()).reshape(shape))


def with_rows(tensor: StoredTensor, rows: Tensor) -> StoredTensor:
    """Return these rows of a tensor, which stays quantised."""
    return LazyTensor((len(rows), *tensor.shape[1:]), lambda: select_rows(tensor.read(), rows))


def with_columns(tensor: StoredTensor, order: Tensor) -> StoredTensor:
    """Return a matrix with its columns in this order. A quantised one keeps its blocks, and notes the order."""

    def read() -> Values:
        values = unpacked(tensor.read())
        return replace(values, order=order.argsort().int()) if isinstance(values, Blocks) else values[:, order]

    return LazyTensor(tensor.shape, read)


def as_conv_weight(tensor: StoredTensor) -> StoredTensor:
    """Give a depthwise convolution's weight its shape in torch, [channels, 1, kernel size]."""
    return reshaped(tensor, math.prod(tensor.shape[:-1]), 1, tensor.shape[-1])


def as_a_log(tensor: StoredTensor) -> StoredTensor:
    """Recover a DeltaNet's `A_log`. The converter stores -exp(A_log)."""

    def read() -> Tensor:
        rates = -dequantized(tensor.read())
        logs = [log(rate) if rate >= 0 else math.nan for rate in rates.flatten().tolist()]
        return torch.tensor(logs).view(rates.shape)

    return LazyTensor(tensor.shape, read)


def _layer_tensors(
    model: GgufModel, architecture: Architecture, info: TensorInfo, name: str
) -> Iterator[tuple[str, StoredTensor]]:
    """Yield the published tensors that one tensor of a layer holds. All the names are relative to the layer."""
    names = LAYER_NAMES | architecture.names
    module, _, suffix = name.rpartition(".")
    experts = names["ffn_gate_up_exps.weight"].rpartition(".")[0]
    mlp_module = MLP_NAMES.get(module.removesuffix("_exps"))
    if name == "attn_k_b.weight":
        yield "self_attn.kv_b_proj.weight", _join_kv_b(info, _second_half(model, info, name))
    elif name == "ffn_gate_exps.bias":
        yield f"{experts}.gate_up_proj_bias", _interleave(info, _second_half(model, info, name))
    elif name in names:
        yield names[name], _restore(model, architecture, info, module)
    elif mlp_module and suffix == "weight" and len(info.shape) == 3:
        for expert in range(min(info.shape[0], model.keys.integer("expert_count"))):
            matrix = LazyTensor(info.shape[1:], partial(types.read, info, expert))
            yield f"{experts}.{expert}.{mlp_module}.weight", matrix
    elif name not in SECOND_HALVES.values():
        yield f"{names.get(module, module)}.{suffix}", _restore(model, architecture, info, module)


def _second_half(model: GgufModel, first: TensorInfo, name: str) -> TensorInfo:
    second = model.tensors.get(first.name.removesuffix(name) + SECOND_HALVES[name])
    if second is None:
        raise ModelError(f"{first.path} holds {first.name}, but lacks the {SECOND_HALVES[name]} that goes with it.")
    return second


def _restore(model: GgufModel, architecture: Architecture, info: TensorInfo, module: str) -> StoredTensor:
    """Undo the converter's permutation of q and k, and the offset that it adds to norms."""
    if architecture.permuted_qk and module in ("attn_q", "attn_k"):
        return LazyTensor(info.shape, partial(_unpermute, info, model.head_dim))
    if architecture.norm_offset and module.endswith("norm") and module != "ssm_norm":
        return LazyTensor(info.shape, lambda: _read_floats(info).float() - architecture.norm_offset)
    return LazyTensor(info.shape, partial(_read_floats if len(info.shape) == 1 else types.read, info))


def _read_floats(info: TensorInfo) -> Tensor:
    return dequantized(types.read(info)).reshape(info.shape)


def _unpermute(info: TensorInfo, head_dim: int) -> Values:
    """Move each head's rows from neighbouring RoPE pairs back to two halves."""
    order = torch.arange(info.shape[0]).view(-1, head_dim // 2, 2).mT
    return select_rows(types.read(info), order.flatten())


def _join_kv_b(k_b: TensorInfo, v_b: TensorInfo) -> StoredTensor:
    """Rebuild MLA's `kv_b_proj` [H * (D + V), R] from k_b [H, R, D] and v_b [H, V, R]."""
    if len(k_b.shape) != 3 or v_b.shape[::2] != k_b.shape[:2]:
        raise ModelError(f"{k_b.path}: {k_b.name} and {v_b.name} are not halves of one matrix.")
    heads, rank, nope_width = k_b.shape
    shape = heads * (nope_width + v_b.shape[1]), rank
    return LazyTensor(shape, lambda: torch.cat([_read_floats(k_b).mT, _read_floats(v_b)], dim=1).flatten(0, 1))


def _interleave(gate: TensorInfo, up: TensorInfo) -> StoredTensor:
    """Rebuild gpt-oss's expert biases, in which gates and up-projections alternate."""
    if gate.shape != up.shape:
        raise ModelError(f"{gate.path}: {gate.name} and {up.name} differ in shape.")
    shape = *gate.shape[:-1], 2 * gate.shape[-1]
    return LazyTensor(shape, lambda: torch.stack([_read_floats(gate), _read_floats(up)], dim=-1).flatten(-2))
