"""A GGUF file's tensors under the names, and in the layouts, that they had before llama.cpp's converter."""

import re
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from latentserve.model.errors import ModelError
from latentserve.model.gguf import hybrids, types
from latentserve.model.gguf.architectures import architecture_of
from latentserve.model.gguf.header import TensorInfo
from latentserve.model.gguf.metadata import ROPE_TENSORS, GgufModel
from latentserve.model.weights.source import LazyTensor, StoredTensor, Values, dequantized, select_rows

MLP = {f"ffn_{part}": f"{part}_proj" for part in ("gate", "up", "down")}
AT_THE_ENDS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "token_embd_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
IN_A_LAYER = {  # a module's name, or a whole tensor's
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv", "q_a", "q_b", "kv_b")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in ("q_a", "kv_a")},
    **{name: f"mlp.{own}" for name, own in MLP.items()},
    **{f"{name}_shexp": f"mlp.shared_experts.{own}" for name, own in MLP.items()},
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
}
MERGED = ("attn_v_b.weight", "ffn_up_exps.bias")  # into the tensor of their other half


def as_published(model: GgufModel) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for name, entry in model.entries.items():
        module, _, part = name.rpartition(".")
        if found := re.fullmatch(r"blk\.(\d{1,9})\.(.*)", name):
            if int(found[1]) < model.layers:  # later ones predict further tokens
                for named in _in_layer(model, entry, found[2]):
                    tensors |= {
                        f"model.layers.{found[1]}.{own}": one for own, one in hybrids.restored(model, *named).items()
                    }
        elif module not in ROPE_TENSORS:
            tensors[f"{AT_THE_ENDS.get(module, module)}.{part}"] = _restored(model, entry, module)
    return tensors


def _in_layer(model: GgufModel, entry: TensorInfo, name: str) -> Iterator[tuple[str, StoredTensor]]:
    names, (module, _, part) = IN_A_LAYER | architecture_of(model).names, name.rpartition(".")
    experts = names["ffn_gate_up_exps.weight"].rpartition(".")[0]

    def other_half(own: str) -> TensorInfo:
        if (found := model.entries.get(entry.name.removesuffix(name) + own)) is None:
            raise ModelError(f"{entry.path} holds {entry.name}, but lacks the {own} that goes with it.")
        return found

    if name == "attn_k_b.weight":
        yield "self_attn.kv_b_proj.weight", _kv_b(entry, other_half("attn_v_b.weight"))
    elif name == "ffn_gate_exps.bias":
        yield f"{experts}.gate_up_proj_bias", _in_turn(entry, other_half("ffn_up_exps.bias"))
    elif name in names:
        yield names[name], _restored(model, entry, module)
    elif module.removesuffix("_exps") in MLP and part == "weight" and len(entry.shape) == 3:
        for expert in range(min(entry.shape[0], model.own.integer("expert_count"))):
            own = f"{experts}.{expert}.{MLP[module.removesuffix('_exps')]}.weight"
            yield own, LazyTensor(entry.shape[1:], partial(types.read, entry, expert))
    elif name not in MERGED:
        yield f"{names.get(module, module)}.{part}", _restored(model, entry, module)


def _restored(model: GgufModel, entry: TensorInfo, module: str) -> StoredTensor:
    architecture = architecture_of(model)
    if architecture.paired_rope and module in ("attn_q", "attn_k"):
        return LazyTensor(entry.shape, partial(_in_halves, entry, model.head_width))
    if architecture.norm_offset and module.endswith("norm") and module != "ssm_norm":
        return LazyTensor(entry.shape, lambda: _plain(entry).float() - architecture.norm_offset)
    return LazyTensor(entry.shape, partial(_plain if len(entry.shape) == 1 else types.read, entry))


def _plain(entry: TensorInfo) -> Tensor:
    return dequantized(types.read(entry)).reshape(entry.shape)


def _in_halves(entry: TensorInfo, width: int) -> Values:
    """The converter sets the two rows that rope turns together side by side."""
    return select_rows(types.read(entry), torch.arange(entry.shape[0]).view(-1, width // 2, 2).mT.flatten())


def _kv_b(keys: TensorInfo, values: TensorInfo) -> StoredTensor:
    """From [H, R, D] and [H, V, R]."""
    if len(keys.shape) != 3 or values.shape[::2] != keys.shape[:2]:
        raise ModelError(f"{keys.path}: {keys.name} and {values.name} are not halves of one matrix.")
    heads, rank, width = keys.shape
    shape = heads * (width + values.shape[1]), rank
    return LazyTensor(shape, lambda: torch.cat([_plain(keys).mT, _plain(values)], dim=1).flatten(0, 1))


def _in_turn(gates: TensorInfo, ups: TensorInfo) -> StoredTensor:
    if gates.shape != ups.shape:
        raise ModelError(f"{gates.path}: {gates.name} and {ups.name} differ in shape.")
    shape = *gates.shape[:-1], 2 * gates.shape[-1]
    return LazyTensor(shape, lambda: torch.stack([_plain(gates), _plain(ups)], dim=-1).flatten(-2))
