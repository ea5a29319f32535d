"""Attention as plain functions of tensors, with no batch, page table or KV cache to build.

Each function turns its mask into tensors, and calls a torch custom op of `custom_ops.py`. The shapes are

    B batch entries    H heads    G key heads    T queries    K keys    D key width    V value width
    R latent rank      E rope width
"""

import functools
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from latentserve.kernels import custom_ops
from latentserve.kernels.batch import Chunk, pack_visible_rows
from latentserve.kernels.masks import Mask

AnyMask: TypeAlias = Mask | list[Mask] | tuple[Mask, ...] | Tensor | None


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: AnyMask = None,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Compute softmax(scale * query @ key.T + mask) @ value. A query that sees no key gives zeros.

    Args:
        query: [B, H, T, D], in fp32, bf16 or fp16, with any strides.
        key: [B, G, K, D]. Head h reads key head `h * G // H`, as in grouped-query attention.
        value: [B, G, K, V].
        mask: A `Mask` over the K tokens, of which the queries are the last T, or one for each batch entry. Or a boolean
            or additive tensor that broadcasts to [B, H, T, K]. None hides nothing.
        scale: By default `D ** -0.5`.
        softcap: Turns each scaled score into `softcap * tanh(score / softcap)`, before the mask is added.
        sinks: [H], attention sinks: one more score in each row, whose value is zeros.
        backend: `cpu`, `triton` or `reference`. `auto` is the one for the tensors' device.

    Returns:
        [B, H, T, V], as a view of a contiguous [B, T, H, V].
    """
    _refuse_gradients(query=query, key=key, value=value, mask=mask, sinks=sinks)
    _check_axes(query=(query, "BHTD"), key=(key, "BGKD"), value=(value, "BGKV"))
    visible_rows, bias = _mask_tensors(mask, query, num_keys=key.shape[2])
    return custom_ops.attention(query, key, value, visible_rows, bias, sinks, scale, softcap, backend)


def mla(
    q_nope: Tensor,
    q_rope: Tensor,
    latent: Tensor,
    k_rope: Tensor,
    w_k: Tensor,
    w_v: Tensor,
    mask: AnyMask = None,
    *,
    scale: float,
    backend: str = "auto",
) -> Tensor:
    """Compute multi-head latent attention in its absorbed form, which never expands a latent.

    The result is that of `attention` where head h's keys are `[latent @ w_k[h].T, k_rope]`, and its values
    `latent @ w_v[h]`.

    Args:
        q_nope: [B, H, T, D], the queries' part without RoPE.
        q_rope: [B, H, T, E], already rotated.
        latent: [B, K, R], already normed.
        k_rope: [B, K, E], already rotated.
        w_k: [H, D, R].
        w_v: [H, R, V].
        mask: As for `attention`, and so is `backend`.
        scale: The model's softmax scale. Without YaRN it is `(D + E) ** -0.5`.

    Returns:
        [B, H, T, V], as a view of a contiguous [B, T, H, V].
    """
    _refuse_gradients(q_nope=q_nope, q_rope=q_rope, latent=latent, k_rope=k_rope, w_k=w_k, w_v=w_v, mask=mask)
    _check_axes(q_nope=(q_nope, "BHTD"), q_rope=(q_rope, "BHTE"), latent=(latent, "BKR"), k_rope=(k_rope, "BKE"))
    visible_rows, bias = _mask_tensors(mask, q_nope, num_keys=latent.shape[1])
    return custom_ops.mla(q_nope, q_rope, latent, k_rope, w_k, w_v, visible_rows, bias, scale, backend)


def _refuse_gradients(**operands: object) -> None:
    if forward_ad._current_level >= 0:  # as within `torch.func.jvp`, whose tangents would silently be zeros
        for name, operand in operands.items():
            if isinstance(operand, Tensor) and forward_ad.unpack_dual(operand).tangent is not None:
                raise ValueError(f"{name} has a forward-mode gradient, and latentserve's attention computes none.")
    if not torch.is_grad_enabled():
        return
    for name, operand in operands.items():
        if isinstance(operand, Tensor) and operand.requires_grad:
            advice = "Call it under torch.no_grad() or torch.inference_mode(), or detach the tensor."
            raise ValueError(f"{name} requires a gradient, and latentserve's attention computes none. {advice}")


def _check_axes(**operands: tuple[Tensor, str]) -> None:
    for name, (tensor, axes) in operands.items():
        if tensor.ndim != len(axes):
            raise ValueError(f"{name} has shape {list(tensor.shape)}, and needs the axes [{', '.join(axes)}].")


class MaskTensors(NamedTuple):
    visible_rows: Tensor | None  # [B * K, 2] int32, as in `Batch`. None shows every key.
    bias: Tensor | None  # boolean or additive, and broadcast to [B, H, T, K]


def _mask_tensors(mask: AnyMask, query: Tensor, num_keys: int) -> MaskTensors:
    if mask is None or isinstance(mask, Tensor):
        return MaskTensors(None, mask)
    batch_size, _, num_queries, _ = query.shape
    masks = tuple(mask) if isinstance(mask, list | tuple) else (mask,)
    if not all(isinstance(entry, Mask) for entry in masks):
        raise ValueError(f"The mask is a {type(mask).__name__}. Give a Mask, a list of them, a tensor, or None.")
    if len(masks) not in (1, batch_size):
        raise ValueError(f"There are {len(masks)} masks for {batch_size} batch entries. Give one, or one for each.")
    if num_queries > num_keys:
        raise ValueError(
            f"Under a Mask the queries are the last of the keys' tokens, but there are {num_queries} queries and "
            f"{num_keys} keys. Give a boolean tensor as the mask."
        )
    if not batch_size:
        return MaskTensors(None, None)
    sizes = batch_size, num_queries, num_keys, query.device
    is_traced = torch.compiler.is_compiling() or type(query) is not Tensor  # a fake tensor must stay out of the cache
    if is_traced:
        _refuse_strict_export(masks)
    if any(entry.dense is not None for entry in masks):
        return MaskTensors(_visible_rows(masks, *sizes), _write_out(masks, query, num_keys))
    convert = _visible_rows if is_traced else _cached_visible_rows
    return MaskTensors(convert(masks, *sizes), None)


def _refuse_strict_export(masks: tuple[Mask, ...]) -> None:
    """Refuse masks that hold NumPy arrays, as a strictly exported program has fake tensors in their place."""
    # In torch 2.11, `is_exporting()` is true under `torch.compile` too. Its flag is not.
    is_strict_export = torch.compiler._is_exporting_flag and torch.compiler.is_dynamo_compiling()
    if is_strict_export and any(len(mask.start) for mask in masks):
        raise ValueError("torch.export with strict=True would lose this Mask's values. Export with strict=False.")


def _write_out(masks: tuple[Mask, ...], query: Tensor, num_keys: int) -> Tensor:
    """Return what the queries see, as booleans [B or 1, H or 1, T, K]."""
    _, heads, num_queries, _ = query.shape
    visible = [mask.visible(num_keys - num_queries, num_keys) for mask in masks]
    for by_head in visible:
        if len(by_head) not in (1, heads):
            raise ValueError(f"A mask has {len(by_head)} heads, and the queries have {heads}.")
    return torch.from_numpy(np.stack(np.broadcast_arrays(*visible))).to(query.device)


def _visible_rows(masks: tuple[Mask, ...], batch_size: int, q_len: int, kv_len: int, device: torch.device) -> Tensor:
    """Return the 2-vec form of the batch. There is no loop over its entries, so that their number may be symbolic."""
    by_mask = np.stack([pack_visible_rows([Chunk(q_len, kv_len, (), mask)]) for mask in masks])
    by_entry = by_mask + np.arange(batch_size)[:, None, None] * q_len
    return torch.from_numpy(by_entry.reshape(-1, 2).astype(np.int32)).to(device)


_cached_visible_rows = functools.lru_cache(maxsize=8)(_visible_rows)  # a model's layers share a few masks
