"""Cases for recurrent layers' ops, at Qwen3.5's widths or, in Triton's interpreter, at small ones."""

from dataclasses import replace

import torch

from latentserve.kernels import masks
from latentserve.kernels.batch import Batch
from latentserve.kernels.cases.case import Case, Inputs, case, size
from latentserve.kernels.operands import STRIP, TAPS, Decay
from latentserve.kernels.state_indices import state_indices


def _batch(given: Inputs) -> Batch:
    """Each sequence resumes from a snapshot, starts a second document near its end, and leaves a snapshot before it."""
    indices = []
    for number, (q_len, kv_len) in enumerate(given.lengths):
        source, running, snapshot = range(3 * number, 3 * number + 3)
        mask = masks.documents(kv_len, [kv_len - q_len // 4] if q_len > 4 else [])
        indices += state_indices(range(kv_len - q_len, kv_len), mask, source, running, {kv_len - q_len // 2: snapshot})
    on_device = torch.tensor(indices, dtype=torch.int32, device=given.device)
    return replace(given.batch(), moves=on_device, states=3 * len(given.lengths))


@case("convolve", "with a bias", silu=False)
@case("convolve", "with SiLU", compiled_as="convolve", silu=True)
def convolve(given: Inputs, silu: bool) -> Case:
    batch = _batch(given)
    x = given.normal(given.tokens, given.hidden)
    taps = given.normal(TAPS, given.hidden)
    states = given.normal(batch.states, TAPS - 1, given.hidden)
    call = given.call("convolve", x, taps, states, batch, bias=None if silu else taps[0], silu=silu)
    return Case(call, 2 * size(x) + size(states), precision="float32")


@case("delta_rule", "a decay for each head", by_channel=False)
@case("delta_rule", "a decay for each channel", compiled_as="delta_rule", by_channel=True)
def delta_rule(given: Inputs, by_channel: bool) -> Case:
    groups, heads, width = (1, 2, STRIP) if given.backend.interpreted else given.sizes.delta_rule
    batch = _batch(given)
    q, k = given.normal(2, given.tokens, groups, width)
    v = given.normal(given.tokens, heads, width)
    forget = given.normal(given.tokens, heads, width if by_channel else 1)
    decay = Decay(given.normal(heads).exp() / 4, given.normal(*forget.shape[1:]))
    states = given.normal(batch.states, heads, width // STRIP, width, STRIP)
    write = given.normal(given.tokens, heads)
    call = given.call("delta_rule", q, k, v, forget, write, decay, states, batch)
    return Case(call, size(q, k, v, v, forget, states), 7 * v.numel() * width, "float32")
