"""The online softmax. Each row keeps its peak score so far, and the total of its weights relative to that peak."""

import triton
import triton.language as tl


@triton.jit
def begin(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """The peak, the total and the mixed values of rows that have seen no key."""
    peak, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.full((ROWS,), 0.0, tl.float32)
    return peak, total, tl.full((ROWS, WIDTH), 0.0, tl.float32)


@triton.jit
def weigh(scores: tl.tensor, peak: tl.tensor, total: tl.tensor) -> tl.tuple:
    """Take in scores [rows, keys]. Returns their weights, the factor for all earlier ones, the peak and the total.

    A row whose scores are all hidden gets weights of exactly 0 and a factor of exactly 1, or 0 while it is empty. So
    skipping a tile and visiting it give the same bits.
    """
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    base = tl.where(new_peak == -float("inf"), 0.0, new_peak)
    weights, fade = tl.exp(scores - base[:, None]), tl.exp(peak - base)
    return weights, fade, new_peak, total * fade + tl.sum(weights, 1)


@triton.jit
def join(peak: tl.tensor, total: tl.tensor, other_peak: tl.tensor, other_total: tl.tensor) -> tl.tuple:
    """Add a later split's state. Returns the factors for both mixed values, the peak and the total.

    If either is empty, the result is exactly the other.
    """
    new_peak = tl.maximum(peak, other_peak)
    base = tl.where(new_peak == -float("inf"), 0.0, new_peak)
    fade, other_fade = tl.exp(peak - base), tl.exp(other_peak - base)
    return fade, other_fade, new_peak, total * fade + other_total * other_fade


@triton.jit
def finish(peak: tl.tensor, total: tl.tensor, mixed: tl.tensor) -> tl.tuple:
    """The result and the log-sum-exp: zeros and -inf for a row that saw no key."""
    total = tl.where(total == 0, 1.0, total)
    return mixed * (1 / total)[:, None], peak + tl.log(total)
