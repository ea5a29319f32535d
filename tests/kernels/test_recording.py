"""Steps that are recorded once and replayed: the CPU's launch lists, and Triton's graphs or their stand-in."""

import gc
from dataclasses import replace

import pytest
import torch

from latentserve.kernels.batch import Batch, Chunk
from latentserve.kernels.operands import Matrix, Norm
from tests.kernels.helpers import paged_case, randn


def bucketed(backend):
    return replace(Batch.build(backend, [Chunk(1, 1, [0])], 16), bucketed=True)


def test_a_torch_operation_within_a_step_raises_and_leaves_the_backend_sound(tuned):
    x = randn(tuned, 1, 8)
    norm = Norm(randn(tuned, 8), 1e-6)
    ids = torch.zeros(1, dtype=torch.int32, device=tuned.device)
    with pytest.raises(RuntimeError, match=r"aten\.mul.* within Backend\.step"):
        tuned.step(lambda *_: tuned.norm(x, norm) * 2, ids, bucketed(tuned))
    assert torch.equal(
        tuned.step(lambda *_: tuned.norm(x, norm)[:, :4], ids, bucketed(tuned)), tuned.norm(x, norm)[:, :4]
    )


def test_a_recording_owns_what_it_points_at(tuned):
    ids = torch.zeros(1, dtype=torch.int32, device=tuned.device)
    batch = bucketed(tuned)
    operands = [tuned.pack(Matrix(randn(tuned, 3, 5000))), Norm(randn(tuned, 5000, seed=1), 1e-6)]
    expected = tuned.norm(tuned.embed(ids + 2, operands[0]), operands[1])

    def forward(token_ids, _):
        return tuned.norm(tuned.embed(token_ids, operands[0]), operands[1])

    tuned.step(forward, ids, batch)
    operands.clear()
    gc.collect()
    litter = [torch.full((5000,), torch.nan, device=tuned.device) for _ in range(50)]
    assert torch.equal(tuned.step(forward, ids.fill_(2), batch), expected) and litter


def test_a_step_is_recorded_after_all_recordings_have_gone_and_a_result_is_left(tuned):
    """As after a weight update. On a GPU the result keeps the graphs' memory pool from being freed."""
    backend = type(tuned)("float32", threads=1)
    case = paged_case(tuned, [(1, 5)])
    ids = torch.zeros(1, dtype=torch.int32, device=tuned.device)
    batch = replace(case.batch(), bucketed=True)

    def step_with_a_new_owner():
        return backend.step(
            lambda _, batch: backend.attend(case.q_latent, case.q_rope, case.cache, batch, 1), ids, batch
        )

    first = step_with_a_new_owner()
    gc.collect()
    assert torch.equal(step_with_a_new_owner(), first)
