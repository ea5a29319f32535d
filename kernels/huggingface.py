"""Running transformers' models on our kernels: call `register()`, then ask for `attn_implementation="latentserve"`.

transformers calls `build_mask` once a forward pass for each kind of layer, and gives the result to `attend`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import (
    bidirectional_mask_function,
    causal_mask_function,
    prepare_padding_mask,
    sdpa_mask,
)

from latentserve.kernels import functional, masks
from latentserve.kernels.mask_mod import key_blocks
from latentserve.kernels.masks import Ints, Mask, MaskMod, enclosing_runs

NAME = "latentserve"
USE_EAGER = 'Use attn_implementation="eager" for that.'
READS_ITS_MASK = f"This model computes with its attention mask by itself, so it cannot run on {NAME}. {USE_EAGER}"

# Models pass on every argument of their `forward`. These are for other layers, or repeat what the mask says.
IGNORED_ARGUMENTS = frozenset(
    {
        "cache_position",
        "deterministic",
        "indices",  # of the keys that sparse attention chose
        "labels",
        "logits_to_keep",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "seq_idx",
        "sliding_window",
        "token_type_ids",
        "use_cache",
    }
)

CAUSAL = masks.causal()  # one object, as `functional` caches a mask's tensor by its identity


def register() -> None:
    """Make `attn_implementation="latentserve"` available to every model in this process."""
    # A mask is built on the host from its tensors' values, so `torch.compile` must leave both calls out of its graphs.
    AttentionInterface.register(NAME, torch.compiler.disable(attend))
    AttentionMaskInterface.register(NAME, torch.compiler.disable(build_mask))


@dataclass(frozen=True, eq=False)
class LayerMask:
    """What transformers carries from `build_mask` to `attend`, where other implementations have a 4-D tensor.

    It is never a tensor, so that a model which applies the mask by itself gets an error and not a wrong result.
    """

    mask: list[Mask] | Tensor | None  # as `functional.attention` takes it, over the first `used_keys`
    num_keys: int
    used_keys: int  # no query sees a later key, such as a static cache's empty slots
    ndim = 4  # by this, transformers tells a prepared mask from a padding mask

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(READS_ITS_MASK)

    def __getitem__(self, index: Any) -> "LayerMask":
        """Keep only the last queries, as Gemma 4 does. A `Mask` holds for any number of last queries as it is."""
        whole = slice(None)
        match index:
            case (entries, heads, slice(start=int(first), stop=None, step=None), keys):
                if first <= 0 and entries == heads == keys == whole:
                    return replace(self, mask=self.mask[index]) if isinstance(self.mask, Tensor) else self
        raise ValueError(READS_ITS_MASK)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{READS_ITS_MASK} It asked for the mask's {name}.")


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskMod = causal_mask_function,
    attention_mask: Tensor | LayerMask | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> LayerMask:
    """Convert transformers' description of a mask, in the 2-vec form if that can say it for every batch entry.

    `mask_function` takes the tokens' indices in their whole sequence, where the first query is at `q_offset` and the
    first cached key at `kv_offset`. `attention_mask` [B, tokens] is false at padding.
    """
    if isinstance(attention_mask, LayerMask):  # with a static cache, `generate` builds the mask before the model does
        return attention_mask
    first_query = int(q_offset)
    padding = prepare_padding_mask(attention_mask, kv_length, kv_offset)
    is_token = torch.ones(1, kv_length, dtype=torch.bool) if padding is None else padding[:, kv_offset:][:, :kv_length]

    def write_out(keys: slice) -> Tensor:
        """Return what the queries see of these keys, padding or not, [B, 1, T, keys]."""
        sizes = batch_size, q_length, keys.stop - keys.start, first_query, kv_offset + keys.start
        return sdpa_mask(*sizes, mask_function, allow_is_causal_skip=False, use_vmap=use_vmap, device=device)

    if mask_function is bidirectional_mask_function:
        return LayerMask(_hide_padding(is_token, q_length), kv_length, kv_length)
    runs: tuple[Ints, Ints] | None
    if q_length > kv_length:
        runs = None
    elif mask_function is causal_mask_function:
        runs = (np.arange(kv_length) + kv_offset - first_query).clip(0, q_length), np.full(kv_length, q_length)
    else:
        runs = _find_runs(write_out, batch_size, q_length, kv_length)
    if runs is None:
        return LayerMask(write_out(slice(0, kv_length)) & is_token.to(device)[:, None, None], kv_length, kv_length)
    return _from_runs(*runs, is_token, q_length)


def _hide_padding(is_token: Tensor, q_length: int) -> list[Mask] | Tensor | None:
    """Return the mask of an encoder or of cross-attention, where every query sees all but the padding."""
    num_keys = is_token.shape[1]
    if is_token.all():
        return None
    if q_length > num_keys:
        return is_token[:, None, None]
    return [masks.rows(np.zeros(num_keys, np.int64), entry * num_keys) for entry in is_token.cpu().numpy()]


def _find_runs(
    write_out: Callable[[slice], Tensor], batch_size: int, q_length: int, kv_length: int
) -> tuple[Ints, Ints] | None:
    """Return the `start` and `end` [B, K] of the queries that see each key, or None if two vectors cannot say it."""
    start = np.empty((batch_size, kv_length), np.int64)
    end = np.empty_like(start)
    for keys in key_blocks(batch_size * q_length, kv_length):
        for entry, seen in enumerate(write_out(keys).cpu().numpy()):
            start[entry, keys], end[entry, keys], is_exact = enclosing_runs(seen)
            if not is_exact:
                return None
    return start, end


def _from_runs(start: Ints, end: Ints, is_token: Tensor, q_length: int) -> LayerMask:
    """Build masks from the runs of queries, [B, K] or [K], that see each key unless it is padding."""
    start, end = np.broadcast_arrays(start, np.where(is_token.cpu().numpy(), end, start))
    seen_keys = np.flatnonzero((start < end).any(axis=0))
    used_keys = max(q_length, int(seen_keys.max(initial=0)) + 1)
    first_row = used_keys - q_length  # a `Mask` takes the queries for the last of its tokens
    runs = zip(start[:, :used_keys] + first_row, end[:, :used_keys] + first_row, strict=True)
    return LayerMask([masks.rows(*run) for run in runs], start.shape[1], used_keys)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LayerMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Compute one layer's attention. query [B, H, T, D] gives [B, T, H, V], and no attention weights."""
    _refuse_unsupported(dropout, others)
    num_queries = query.shape[2]
    mask: functional.AnyMask
    if isinstance(attention_mask, LayerMask):
        if key.shape[2] != attention_mask.num_keys:
            raise ValueError(f"The attention mask covers {attention_mask.num_keys} keys, and there are {key.shape[2]}.")
        key = key[:, :, : attention_mask.used_keys]
        value = value[:, :, : attention_mask.used_keys]
        mask = attention_mask.mask
    elif attention_mask is None:
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal  # as transformers' SDPA does
        mask = [CAUSAL] if is_causal and num_queries > 1 else None
    else:
        mask = attention_mask
    if position_bias is not None:
        mask = _add_bias(mask, position_bias[..., : key.shape[2]], num_queries)
    if isinstance(mask, Tensor):
        mask = mask.to(query.device)
    output = functional.attention(query, key, value, mask, scale=scaling, softcap=softcap, sinks=s_aux)
    return output.transpose(1, 2), None


def _add_bias(mask: list[Mask] | Tensor | None, bias: Tensor, num_queries: int) -> Tensor:
    """Return one additive mask that holds both `mask` and a position bias, such as T5's."""
    if mask is None:
        return bias
    if isinstance(mask, list):
        num_keys = bias.shape[-1]
        mask = torch.from_numpy(np.stack([entry.visible(num_keys - num_queries, num_keys) for entry in mask]))
    mask = mask.to(bias.device)
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask


def _refuse_unsupported(dropout: float, arguments: dict[str, Any]) -> None:
    if dropout:
        raise ValueError(f"Attention dropout is {dropout}, and {NAME} has none. Call model.eval() first.")
    given = {name for name, value in arguments.items() if value is not None and value is not False}
    if "output_attentions" in given:
        raise ValueError(f"output_attentions is set, and {NAME} never forms the attention weights. {USE_EAGER}")
    if unknown := sorted(given - IGNORED_ARGUMENTS):
        problem = f"The attention was given {', '.join(unknown)}, which {NAME} cannot honour."
        is_packed = "cu_seq_lens_q" in unknown
        advice = "Pack sequences by position_ids alone, with use_cache=False." if is_packed else USE_EAGER
        raise ValueError(f"{problem} {advice}")
