"""Modules that share an input become one matrix or, if a file holds them in different forms, stay apart."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from latentserve.kernels.blocks import Blocks
from latentserve.kernels.operands import Norm
from latentserve.kernels.ops import Ops, Weight
from latentserve.model.sources.formats import in_8_bits
from latentserve.model.sources.stored import Values, rows_of, widened

logger = logging.getLogger("latentserve")


@dataclass(frozen=True, eq=False)
class Apart:
    weights: tuple[Weight, ...]
    outputs: tuple[int, ...]
    groups: int  # as in `fused`


def can_fuse(parts: Sequence[Values]) -> bool:
    first = parts[0]
    if isinstance(first, Blocks):
        return all(isinstance(part, Blocks) and first.joins(part) for part in parts[1:])
    return all(isinstance(part, Tensor) for part in parts)


def fused(parts: Sequence[Any], groups: int = 1) -> Values:
    """The outputs are each part's first group, then each part's second, and so on."""
    if len(parts) == 1:
        return parts[0]
    if not can_fuse(parts) and all(isinstance(part, Tensor) or part.form.fp8 for part in parts):
        parts = [widened(part) for part in parts]
    elif not can_fuse(parts):
        _say_rounded_again()
        parts = [in_8_bits(widened(part)) for part in parts]
    whole = parts[0].joined(parts[1:]) if isinstance(parts[0], Blocks) else torch.cat(list(parts))
    rows = torch.arange(whole.shape[0]).split([part.shape[0] for part in parts])
    return whole if groups == 1 else rows_of(whole, torch.cat([own.view(groups, -1) for own in rows], dim=1).flatten())


@functools.cache
def _say_rounded_again() -> None:
    logger.warning("Some gates are not quantised as their up-projections are, so both are held in int8.")


def project(backend: Ops, x: Tensor, weight: Weight, norm: Norm | None, out: Tensor | None = None) -> Tensor:
    """`Backend.linear` for a weight that may be `Apart`. x [T, C] -> [T, N], contiguous, as any `out` must be."""
    if not isinstance(weight, Apart):
        return backend.linear(x, weight, norm=norm, out=out)
    out = backend.empty(len(x), sum(weight.outputs)) if out is None else out
    widths = [outputs // weight.groups for outputs in weight.outputs]
    for own, width, end in zip(weight.weights, widths, accumulate(widths), strict=True):
        place = out.view(-1, sum(widths))[:, end - width : end]
        if weight.groups == 1:
            backend.linear(x, own, norm=norm, out=place)
        else:
            backend.scale(backend.linear(x, own, norm=norm).view(-1, width), out=place)
    return out
