"""Cases for the recurrences, at Qwen3.5's widths or, in Triton's interpreter, at small ones."""

from dataclasses import replace

import torch

from latentserve.kernels import masks
from latentserve.kernels.batch import Batch
from latentserve.kernels.operands import STRIP, TAPS, Decay
from latentserve.kernels.state_indices import state_indices
from latentserve.service.diagnostics.case import Case, size
from latentserve.service.diagnostics.inputs import Inputs
from latentserve.service.diagnostics.twin import Call


def _batch(given: Inputs) -> Batch:
    """Each sequence goes on from a snapshot, starts a second document near its end, and leaves a snapshot before it."""
    moves = []
    for number, (queries, keys) in enumerate(given.lengths):
        source, own, snapshot = range(3 * number, 3 * number + 3)
        mask = masks.documents(keys, [keys - queries // 4] if queries > 4 else [])
        moves += state_indices(range(keys - queries, keys), mask, source, own, {keys - queries // 2: snapshot})
    on_device = torch.tensor(moves, dtype=torch.int32, device=given.backend.device)
    return replace(given.batch(), moves=on_device, states=3 * len(given.lengths))


def convolve(given: Inputs, *, silu: bool) -> Case:
    batch, x = _batch(given), given.normal(given.tokens, given.hidden)
    taps, states = given.normal(TAPS, given.hidden), given.normal(batch.states, TAPS - 1, given.hidden)
    call = Call.of(given.backend, "convolve", x, taps, states, batch, bias=None if silu else taps[0], silu=silu)
    return Case(call, 2 * size(x) + size(states), precision="float32")


def delta_rule(given: Inputs, *, by_row: bool) -> Case:
    groups, heads, width = (1, 2, STRIP) if given.backend.interpreted else (4, 8, 128)
    batch, (q, k) = _batch(given), given.normal(2, given.tokens, groups, width)
    v, forget = given.normal(given.tokens, heads, width), given.normal(given.tokens, heads, width if by_row else 1)
    decay = Decay(given.normal(heads).exp() / 4, given.normal(*forget.shape[1:]))
    states = given.normal(batch.states, heads, width // STRIP, width, STRIP)
    call = Call.of(
        given.backend, "delta_rule", q, k, v, forget, given.normal(given.tokens, heads), decay, states, batch
    )
    return Case(call, size(q, k, v, v, forget, states), 7 * v.numel() * width, "float32")
