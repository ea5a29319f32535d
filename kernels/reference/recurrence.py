"""Reference kernels for recurrent layers: the short convolution and the gated delta rule, a token at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from latentserve.kernels.batch import Batch
from latentserve.kernels.dispatch import implements
from latentserve.kernels.operands import STRIP, UNIT_EPS, Decay
from latentserve.kernels.ops import Ops
from latentserve.kernels.reference.elementwise import at_least_fp32
from latentserve.kernels.state_indices import NONE, ZEROS


def _scan(batch: Batch, states: Tensor, like: Tensor, step: Callable[[int, Tensor], tuple[Tensor, Tensor]]) -> Tensor:
    """Run a recurrence by the batch's state indices, and return results of the shape and type of `like`.

    `step` takes a token and the state before it, and returns the token's result and the state after it.
    """
    assert batch.moves is not None
    results = like.new_zeros(like.shape)
    for rows, _ in batch.spans():
        state = None
        for token, (read, *writes) in enumerate(batch.moves[rows].tolist(), rows.start):
            if read == ZEROS:
                state = like.new_zeros(states.shape[1:])
            elif read != NONE:
                state = states[read].to(like.dtype, copy=True)
            if state is not None:
                results[token], state = step(token, state)
                for index in set(writes) - {NONE}:
                    states[index] = state.detach()
    return results


@implements(Ops.convolve)
def convolve(
    x: Tensor, taps: Tensor, states: Tensor, batch: Batch, bias: Tensor | None, silu: bool, out: Tensor
) -> None:
    x = at_least_fp32(x)

    def step(token: int, earlier: Tensor) -> tuple[Tensor, Tensor]:
        latest = torch.cat([earlier, x[token, None]])
        y = (latest * taps).sum(dim=0) + (0 if bias is None else bias)
        return functional.silu(y) if silu else y, latest[1:]

    out.copy_(_scan(batch, states, x, step))


def _l2_normed(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt()


@implements(Ops.delta_rule)
def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    forget: Tensor,
    write: Tensor,
    decay: Decay,
    states: Tensor,
    batch: Batch,
    out: Tensor,
) -> None:
    _, heads, value_width = v.shape
    heads_per_group = heads // q.shape[1]
    q = _l2_normed(at_least_fp32(q)).repeat_interleave(heads_per_group, dim=1)
    k = _l2_normed(at_least_fp32(k)).repeat_interleave(heads_per_group, dim=1)
    v = at_least_fp32(v)
    alpha = torch.exp(-decay.rates[:, None] * functional.softplus(at_least_fp32(forget) + decay.bias))
    beta = at_least_fp32(write).sigmoid()

    def step(token: int, strips: Tensor) -> tuple[Tensor, Tensor]:
        matrix = strips.transpose(1, 2).flatten(2)[..., :value_width] * alpha[token, :, :, None]
        delta = beta[token, :, None] * (v[token] - torch.einsum("hd,hdv->hv", k[token], matrix))
        matrix = matrix + k[token, :, :, None] * delta[:, None]
        strips = functional.pad(matrix, (0, -value_width % STRIP)).unflatten(2, (-1, STRIP)).transpose(1, 2)
        return torch.einsum("hd,hdv->hv", q[token], matrix) * q.shape[2] ** -0.5, strips

    out.copy_(_scan(batch, states, v, step))
