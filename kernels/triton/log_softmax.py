"""Log-probabilities and the best token, one program for each row."""

import torch
import triton.language as tl
from torch import Tensor

from latentserve.kernels.operands import LogProbs
from latentserve.kernels.triton.runtime.launch import Launcher, kernel
from latentserve.kernels.triton.runtime.policy import vocabulary_tiles


@kernel
def log_softmax_kernel(
    logits_ptr: tl.tensor,
    LOGITS_STRIDE: tl.constexpr,
    out_ptr: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    best_ptr: tl.tensor,
    best_values_ptr: tl.tensor,
    N: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, STEP)
    logits_ptr += row * LOGITS_STRIDE

    peaks, places = tl.full((STEP,), -float("inf"), tl.float32), lanes
    for first in range(0, N, STEP):
        logits = tl.load(logits_ptr + first + lanes, mask=first + lanes < N, other=-float("inf"))
        higher = logits > peaks  # never true of NaN, so the best token is always a real one
        peaks, places = tl.where(higher, logits, peaks), tl.where(higher, first + lanes, places)
    peak = tl.max(peaks, 0)
    tl.store(best_ptr + row, tl.min(tl.where(peaks == peak, places, N), 0))

    sums = tl.full((STEP,), 0.0, tl.float32)
    for first in range(0, N, STEP):
        sums += tl.exp(tl.load(logits_ptr + first + lanes, mask=first + lanes < N, other=-float("inf")) - peak)
    log_total = tl.log(tl.sum(sums, 0))
    tl.store(best_values_ptr + row, peak - peak - log_total)  # as below, for the same bits

    for first in range(0, N, STEP):
        logits = tl.load(logits_ptr + first + lanes, mask=first + lanes < N)
        tl.store(out_ptr + row * OUT_STRIDE + first + lanes, logits - peak - log_total, mask=first + lanes < N)


def log_softmax(launch: Launcher, logits: Tensor, out: Tensor) -> LogProbs:
    tokens, width = logits.shape
    tiles, best = vocabulary_tiles(width), logits.new_empty(tokens, dtype=torch.int32)
    best_values = logits.new_empty(tokens)
    operands = logits, logits.stride(0), out, out.stride(0), best, best_values
    launch(log_softmax_kernel, (tokens,), tiles, *operands, width, tiles.columns)
    return LogProbs(out, best, best_values)
