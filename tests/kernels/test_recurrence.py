"""The short convolution and the gated delta rule, against float64 formulas that share no code with the reference."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from latentserve.kernels import masks
from latentserve.kernels.batch import Batch, Chunk
from latentserve.kernels.operands import Decay
from latentserve.kernels.state_indices import no_state_indices, state_indices
from tests.kernels.helpers import PAGE, assert_near, randn

GROUPS = 2
HEADS = 4
KEY_WIDTH = 12
VALUE_WIDTH = 20  # the value width fills one strip of a state and part of another


def batch_of(backend, *chunks):
    """Each chunk is a (q_len, kv_len) and perhaps a mask. Sequence i has state i."""
    return Batch.build(backend, [Chunk(q_len, kv_len, [0, 0], *mask) for q_len, kv_len, *mask in chunks], PAGE)


def convolved(x, taps, earlier, bias):
    """x [T, C] after the three `earlier` rows, by torch's depthwise convolution."""
    padded = torch.cat([earlier, x]).double().T[None]
    return functional.conv1d(padded, taps.double().T[:, None], bias.double(), groups=x.shape[1])[0].T


@pytest.mark.parametrize("silu", [False, True])
def test_convolve_continues_from_a_state_and_restarts_at_a_document(backend, silu):
    x = randn(backend, 9, 21)
    taps = randn(backend, 4, 21, seed=1)
    bias = randn(backend, 21, seed=2)
    states = randn(backend, 2, 3, 21, seed=3)
    zeros = torch.zeros_like(states[0])
    documents = [(x[:2], states[0].clone()), (x[2:5], zeros), (x[5:], zeros)]
    expected = torch.cat([convolved(rows, taps, earlier, bias) for rows, earlier in documents])
    last_rows = torch.stack([torch.cat([states[0, 2:], x[:2]]), x[6:]])

    batch = batch_of(backend, (2, 10), (7, 7, masks.documents(7, [3])))
    actual = backend.convolve(x, taps, states, batch, bias=bias, silu=silu)
    assert_near(actual, functional.silu(expected) if silu else expected)
    assert torch.equal(states, last_rows)


def delta_inputs(backend, tokens, decay_width):
    """Returns (q, k, v, forget, write) and the decay."""
    shapes = [(GROUPS, KEY_WIDTH), (GROUPS, KEY_WIDTH), (HEADS, VALUE_WIDTH), (HEADS, decay_width), (HEADS,)]
    operands = [randn(backend, tokens, *shape, seed=seed) for seed, shape in enumerate(shapes)]
    return operands, Decay(randn(backend, HEADS, seed=8).exp() / 4, randn(backend, HEADS, decay_width, seed=9))


def by_the_matrix_form(operands, decay, state):
    """S = (I - beta k k') diag(alpha) S + beta k v', for states [H, D, V]. Returns the outputs and the last state."""
    q, k, v, forget, write = (operand.cpu().double() for operand in operands)
    q, k = ((x / (x.norm(dim=-1, keepdim=True) ** 2 + 1e-6).sqrt()).repeat_interleave(2, dim=1) for x in (q, k))
    alpha = (1 + (forget + decay.bias.cpu()).exp()) ** -decay.rates.cpu()[:, None]
    beta = write.sigmoid()[..., None, None]
    outputs = []
    for t in range(len(q)):
        key = k[t, :, :, None]
        erase = torch.eye(KEY_WIDTH) - beta[t] * key @ key.mT
        state = erase @ (alpha[t, :, :, None] * state) + beta[t] * key @ v[t, :, None]
        outputs.append((q[t, :, None] @ state)[:, 0] / KEY_WIDTH**0.5)
    return torch.stack(outputs), state


def as_matrices(strips):
    return torch.cat(strips.cpu().double().unbind(-3), dim=-1)[..., :VALUE_WIDTH]


@pytest.mark.parametrize("decay_width", [1, KEY_WIDTH], ids=["by head", "by channel"])
def test_delta_rule_continues_from_a_state_or_starts_from_zeros(backend, decay_width):
    operands, decay = delta_inputs(backend, 12, decay_width)
    states = randn(backend, 2, HEADS, 2, KEY_WIDTH, 16, seed=7)
    before = as_matrices(states)
    continued = by_the_matrix_form([operand[:2] for operand in operands], decay, before[0])
    fresh = by_the_matrix_form([operand[2:] for operand in operands], decay, 0 * before[1])

    actual = backend.delta_rule(*operands, decay, states, batch_of(backend, (2, 9), (10, 10)))
    assert_near(actual, torch.cat([continued[0], fresh[0]]))
    assert_near(as_matrices(states), torch.stack([continued[1], fresh[1]]))


def test_delta_rule_skips_leading_tokens_and_writes_a_snapshot(backend):
    operands, decay = delta_inputs(backend, 6, 1)
    states = randn(backend, 3, HEADS, 2, KEY_WIDTH, 16, seed=7)
    source = as_matrices(states[0])
    outputs, running = by_the_matrix_form([operand[1:] for operand in operands], decay, source)
    _, snapshot = by_the_matrix_form([operand[1:3] for operand in operands], decay, source)

    indices = no_state_indices(1) + state_indices(range(4, 9), masks.causal(), 0, 1, {6: 2})
    batch = replace(batch_of(backend, (6, 9)), moves=torch.tensor(indices, device=backend.device).int(), states=3)
    actual = backend.delta_rule(*operands, decay, states, batch)
    assert not actual[0].any()
    assert_near(actual[1:], outputs)
    assert_near(as_matrices(states), torch.stack([source, running, snapshot]))
