"""Kernels that take one row in each task: norms, the log-softmax, and masks turned into biases."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.batch import filter_value
from latentserve.kernels.cpu.runtime.jit import Absent, Arguments, inline, optional
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.simd.pointer import Pointer, given, row
from latentserve.kernels.cpu.simd.vector import (
    LANES,
    Vector,
    exp,
    fma,
    if_less,
    lane,
    load,
    maximum,
    splat,
    store,
    total,
)
from latentserve.kernels.operands import LogProbs, Norm

SUM_BLOCK = 1024  # a long sum is taken in blocks, so that small terms are not lost against a large total


def norm_arguments(norm: Norm | None) -> dict[str, Any]:
    """The arguments that `norm_statistics` and `normed` read."""
    if norm is None:
        return {"gain": Absent(), "shift": Absent(), "eps": 0.0}
    return {"gain": norm.weight, "shift": optional(norm.bias), "eps": float(norm.eps)}


@inline
def norm_statistics(a: Arguments, x: Pointer, width: int) -> tuple[Any, Any]:
    """The mean to take away, and the factor to multiply by."""
    mean, sums, squares = np.float32(0), splat(0), splat(0)
    if not given(a.gain):
        return mean, np.float32(1)
    if given(a.shift):
        for c in range(0, width, LANES):
            sums += load(x + c, width - c)
        mean = total(sums) / np.float32(width)
    for c in range(0, width, LANES):
        centred = load(x + c, width - c, mean) - mean
        squares = fma(centred, centred, squares)
    return mean, np.float32(1 / math.sqrt(total(squares) / width + a.eps))


@inline
def normed(a: Arguments, x: Pointer, c: int, count: int, mean: float, factor: float) -> Vector:
    value = (load(x + c, count) - mean) * factor * load(a.gain + c, count)
    return value + load(a.shift + c, count) if given(a.shift) else value


@inline
def norm_row(a: Arguments, x: Pointer, out: Pointer, width: int) -> None:
    mean, factor = norm_statistics(a, x, width)
    for c in range(0, width, LANES):
        store(out + c, normed(a, x, c, width - c, mean, factor), width - c)


def norm_kernel(a: Arguments, token: int, scratch: int) -> None:
    norm_row(a, row(a.x, token), row(a.out, token), a.width)


def norm(launch: Launcher, x: Tensor, norm: Norm, out: Tensor) -> Tensor:
    launch(norm_kernel, len(x), x=x, out=out, width=x.shape[1], **norm_arguments(norm))
    return out


@inline
def log(x: float) -> float:
    """Of a sum of weights, which is 1 or more, or NaN. The system's logarithm has other bits on other processors."""
    halvings = 0
    while 1.4 < x < np.inf:
        x, halvings = x / 2, halvings + 1
    ratio, series = (x - 1) / (x + 1), 0.0
    for odd in range(19, 0, -2):
        series = series * (ratio * ratio) + 1 / odd
    return 2 * ratio * series + halvings * 0.6931471805599453


def log_softmax_kernel(a: Arguments, token: int, scratch: int) -> None:
    logits, out, width = row(a.logits, token), row(a.out, token), a.width
    peak, best_block = np.float32(-np.inf), 0
    for block in range(0, width, SUM_BLOCK):
        peaks = splat(-np.inf)
        for c in range(block, min(block + SUM_BLOCK, width), LANES):
            peaks = maximum(peaks, load(logits + c, width - c, -np.inf))
        for j in range(LANES):
            if lane(peaks, j) > peak:
                peak, best_block = lane(peaks, j), block
    best = best_block
    while best < width - 1 and logits[best] < peak:
        best += 1
    a.best[token] = best
    mass = 0.0
    for block in range(0, width, SUM_BLOCK):
        sums = splat(0)
        for c in range(block, min(block + SUM_BLOCK, width), LANES):
            sums += exp(load(logits + c, width - c, -np.inf) - peak)
        mass += total(sums)
    log_mass = np.float32(log(mass))
    for c in range(0, width, LANES):
        store(out + c, load(logits + c, width - c) - peak - log_mass, width - c)
    a.best_values[token] = out[best]


def log_softmax(launch: Launcher, logits: Tensor, result: LogProbs) -> LogProbs:
    out, best, best_values = result
    launch(
        log_softmax_kernel,
        len(logits),
        logits=logits,
        out=out,
        best=best,
        best_values=best_values,
        width=logits.shape[1],
    )
    return LogProbs(out, best, best_values)


def bias_kernel(a: Arguments, program: int, scratch: int) -> None:
    for line in range(program, a.lines, a.programs):
        batch_head, query = divmod(line, a.queries)
        batch, head = divmod(batch_head, a.heads)
        visible, out = row(a.visible, batch, head) + query * a.query_stride, a.out + line * a.keys
        if a.key_stride == 1:
            for key in range(0, a.keys, LANES):
                store(out + key, if_less(0, load(visible + key, a.keys - key), 0, a.hidden), a.keys - key)
        else:
            for key in range(a.keys):
                out[key] = np.float32(0) if visible[key * a.key_stride] else a.hidden


def mask_to_bias(launch: Launcher, visible: Tensor, dtype: torch.dtype, max_programs: int, out: Tensor) -> Tensor:
    """visible [B, H, Tq, Tk], with any strides."""
    batch, heads, queries, keys = visible.shape
    lines = batch * heads * queries
    programs = min(lines, max_programs)
    launch(
        bias_kernel,
        programs,
        visible=visible[..., :1],
        query_stride=visible.stride(2),
        key_stride=visible.stride(3),
        out=out,
        hidden=filter_value(dtype),
        programs=programs,
        lines=lines,
        heads=heads,
        queries=queries,
        keys=keys,
    )
    return out
