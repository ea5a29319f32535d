"""The short convolution and the gated delta rule, a token at a time in plain torch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from latentserve.kernels.batch import Batch
from latentserve.kernels.operands import STRIP, UNIT_EPS, Decay
from latentserve.kernels.state_indices import NONE, ZEROS


def _walk(batch: Batch, states: Tensor, out: Tensor, step: Callable[[int, Tensor], tuple[Tensor, Tensor]]) -> Tensor:
    """`step` takes a token and the state before it, and gives its result and the state after it."""
    assert batch.moves is not None
    for rows, _ in batch.spans():
        state = None
        for token, (read, *writes) in enumerate(batch.moves[rows].tolist(), rows.start):
            if read != NONE:
                state = out.new_zeros(states.shape[1:]) if read == ZEROS else states[read].to(out.dtype, copy=True)
            if state is not None:
                out[token], state = step(token, state)
                for slot in set(writes) - {NONE}:
                    states[slot] = state.detach()
    return out


def convolve(x: Tensor, taps: Tensor, states: Tensor, batch: Batch, bias: Tensor | None, silu: bool) -> Tensor:
    def step(token: int, earlier: Tensor) -> tuple[Tensor, Tensor]:
        latest = torch.cat([earlier, x[token, None]])
        y = (latest * taps).sum(dim=0) + (0 if bias is None else bias)
        return functional.silu(y) if silu else y, latest[1:]

    return _walk(batch, states, torch.zeros_like(x), step)


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, forget: Tensor, write: Tensor, decay: Decay, states: Tensor, batch: Batch
) -> Tensor:
    width, each = v.shape[2], v.shape[1] // q.shape[1]
    q, k = ((x * (x.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt()).repeat_interleave(each, dim=1) for x in (q, k))
    kept = torch.exp(-decay.rates[:, None] * functional.softplus(forget + decay.bias))

    def step(token: int, strips: Tensor) -> tuple[Tensor, Tensor]:
        matrix = strips.transpose(1, 2).flatten(2)[..., :width] * kept[token, :, :, None]
        news = write[token, :, None].sigmoid() * (v[token] - torch.einsum("hd,hdv->hv", k[token], matrix))
        matrix = matrix + k[token, :, :, None] * news[:, None]
        strips = functional.pad(matrix, (0, -width % STRIP)).unflatten(2, (-1, STRIP)).transpose(1, 2)
        return torch.einsum("hd,hdv->hv", q[token], matrix) * q.shape[2] ** -0.5, strips

    return _walk(batch, states, v.new_zeros(v.shape), step)
