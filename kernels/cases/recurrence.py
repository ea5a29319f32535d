"""Cases for recurrent layers' ops, at Qwen3.5's widths or, in Triton's interpreter, at small ones."""

from dataclasses import replace

import torch

from latentserve.kernels import masks
from latentserve.kernels.batch import Batch
from latentserve.kernels.cases.case import Case, Inputs, case, nbytes
from latentserve.kernels.operands import STRIP, TAPS, Decay
from latentserve.kernels.state_indices import state_indices


def _batch(inputs: Inputs) -> Batch:
    """Each sequence resumes from a snapshot, starts a second document near its end, and leaves a snapshot before it."""
    indices = []
    for number, (q_len, kv_len) in enumerate(inputs.lengths):
        source, running, snapshot = range(3 * number, 3 * number + 3)
        mask = masks.documents(kv_len, [kv_len - q_len // 4] if q_len > 4 else [])
        indices += state_indices(range(kv_len - q_len, kv_len), mask, source, running, {kv_len - q_len // 2: snapshot})
    on_device = torch.tensor(indices, dtype=torch.int32, device=inputs.device)
    return replace(inputs.batch(), moves=on_device, states=3 * len(inputs.lengths))


@case("convolve", "with a bias", silu=False)
@case("convolve", "with SiLU", compiled_as="convolve", silu=True)
def convolve(inputs: Inputs, silu: bool) -> Case:
    batch = _batch(inputs)
    x = inputs.normal(inputs.tokens, inputs.hidden)
    taps = inputs.normal(TAPS, inputs.hidden)
    states = inputs.normal(batch.states, TAPS - 1, inputs.hidden)
    call = inputs.call("convolve", x, taps, states, batch, bias=None if silu else taps[0], silu=silu)
    return Case(call, 2 * nbytes(x) + nbytes(states), precision="float32")


@case("delta_rule", "a decay for each head", by_channel=False)
@case("delta_rule", "a decay for each channel", compiled_as="delta_rule", by_channel=True)
def delta_rule(inputs: Inputs, by_channel: bool) -> Case:
    groups, heads, width = (1, 2, STRIP) if inputs.backend.interpreted else inputs.sizes.delta_rule
    batch = _batch(inputs)
    q, k = inputs.normal(2, inputs.tokens, groups, width)
    v = inputs.normal(inputs.tokens, heads, width)
    forget = inputs.normal(inputs.tokens, heads, width if by_channel else 1)
    decay = Decay(inputs.normal(heads).exp() / 4, inputs.normal(*forget.shape[1:]))
    states = inputs.normal(batch.states, heads, width // STRIP, width, STRIP)
    write = inputs.normal(inputs.tokens, heads)
    call = inputs.call("delta_rule", q, k, v, forget, write, decay, states, batch)
    return Case(call, nbytes(q, k, v, v, forget, states), 7 * v.numel() * width, "float32")
