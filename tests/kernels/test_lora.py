"""The `low_rank` op, against LoRA's B @ A in float64."""

import torch

from latentserve.kernels.low_rank import Bank, Factors
from tests.kernels.helpers import assert_near, randn

INPUTS = 37
OUTPUTS = 150
ADAPTER_OF_TOKEN = [1, 0, 3, 3, 2, 1, 0]


def bank_and_deltas(backend, matrices=1):
    """Adapters 1 and 3 have ranks 3 and 10, and the others are absent. Returns their deltas [4, matrices, N, C] too."""
    factors = [None] * 4
    deltas = torch.zeros(4, matrices, OUTPUTS, INPUTS, dtype=torch.float64, device=backend.device)
    for adapter, rank in ((1, 3), (3, 10)):
        down = randn(backend, 1, rank, INPUTS, seed=rank) / 6
        up = randn(backend, matrices, OUTPUTS, rank, seed=rank + 1)
        up[:, :64, 2:] = up[:, 64:, :2] = 0  # as for two fused modules
        factors[adapter] = Factors.of(down, up, backend)
        deltas[adapter] = up.double() @ down.double()
    return Bank.of(factors), deltas


def adapter_indices(backend):
    return torch.tensor(ADAPTER_OF_TOKEN, dtype=torch.int32, device=backend.device)


def test_each_token_gets_its_own_adapter_and_others_keep_their_bits(backend):
    bank, deltas = bank_and_deltas(backend)
    x = randn(backend, 7, INPUTS)
    base = randn(backend, 7, OUTPUTS, seed=1)
    total = base.clone()
    assert backend.low_rank(x, bank, adapter_indices(backend), total) is total
    assert_near(total, base + torch.einsum("tnc,tc->tn", deltas[ADAPTER_OF_TOKEN, 0], x.double()))
    assert torch.equal(total[[1, 4, 6]], base[[1, 4, 6]])


def test_an_embedding_adds_a_column_of_the_delta(backend):
    bank, deltas = bank_and_deltas(backend)
    token_ids = [36, 5, 0, 17, 17, 2, 9]
    on_device = torch.tensor(token_ids, dtype=torch.int32, device=backend.device)
    actual = backend.low_rank(on_device, bank, adapter_indices(backend), backend.empty(7, OUTPUTS).zero_())
    assert_near(actual, deltas[ADAPTER_OF_TOKEN, 0, :, token_ids])


def test_heads_share_one_factor_and_each_has_its_own_other(backend):
    bank, deltas = bank_and_deltas(backend, matrices=3)
    x = randn(backend, 7, 3, INPUTS)
    actual = backend.low_rank(x, bank, adapter_indices(backend), backend.empty(7, 3, OUTPUTS).zero_())
    assert_near(actual, torch.einsum("thnc,thc->thn", deltas[ADAPTER_OF_TOKEN], x.double()))


def test_a_token_has_the_same_bits_alone_and_in_a_batch(tuned):
    bank, _ = bank_and_deltas(tuned)
    x = randn(tuned, 7, INPUTS)
    adapters = adapter_indices(tuned)
    together = tuned.low_rank(x, bank, adapters, tuned.empty(7, OUTPUTS).zero_())
    assert torch.equal(tuned.low_rank(x[3:4], bank, adapters[3:4], tuned.empty(1, OUTPUTS).zero_()), together[3:4])
