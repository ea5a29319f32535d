"""Biases on attention scores, for the masks that two vectors cannot say."""

from dataclasses import dataclass

import torch
from torch import Tensor

MAX_PROGRAMS = 65_535  # the default cap on the grid that turns a mask into a bias


def filter_value(dtype: torch.dtype) -> float:
    """The bias of a hidden key. Half the lowest value stays finite when it is scaled by log2(e) for exp2."""
    return torch.finfo(dtype).min / 2


HIDDEN = filter_value(torch.float16)  # a bias this low or lower hides its key exactly, as the 2-vec mask does


def broadcast_mask(visible: Tensor, shape: tuple[int, int, int, int]) -> Tensor:
    """View a boolean mask as [B, H, Tq, Tk], aligned on the right: so rank 3 is [H, Tq, Tk]. Nothing is copied."""
    if visible.dtype != torch.bool:
        raise ValueError(f"The mask must be boolean, not {visible.dtype}.")
    sizes = zip(reversed(visible.shape), reversed(shape), strict=False)
    if not 2 <= visible.ndim <= 4 or any(size not in (1, whole) for size, whole in sizes):
        raise ValueError(
            f"A mask of shape {list(visible.shape)} does not broadcast to [B, H, Tq, Tk] = {list(shape)}. "
            "Give [Tq, Tk], [H, Tq, Tk] or all four axes; any of them may be 1."
        )
    return visible.expand(shape)


@dataclass(frozen=True)
class Bias:
    """The biases of a batch, each at its own size.

    For sequence b, with `offset, head_stride = layout[b]`, the bias of head h, its query i and its key j is
    `values[offset + h * head_stride + i * kv_len + j]`.
    """

    values: Tensor  # [sum of sizes] fp32
    layout: Tensor  # [B, 2] int64; the offset is -1 where a sequence has no bias, the stride 0 where heads share one
    heads: frozenset[int] = frozenset()  # how many there are in the biases that differ by head
