"""Steps that are recorded once and replayed: the CPU's, and Triton's graphs or their stand-in."""

import gc
import weakref
from dataclasses import replace
from unittest.mock import MagicMock, Mock

import pytest
import torch

from latentserve.kernels.batch import Batch, Chunk
from latentserve.kernels.operands import Matrix, Norm
from latentserve.kernels.triton.runtime.launch import Launcher
from latentserve.kernels.triton.runtime.policy import CARDS
from tests.kernels.cases import randn


def bucketed(backend):
    return replace(Batch.build(backend, [Chunk(1, 1, [0])], 16), bucketed=True)


def test_a_torch_operation_within_a_step_raises_and_leaves_the_backend_sound(tuned):
    x, norm, ids = (
        randn(tuned, 1, 8),
        Norm(randn(tuned, 8), 1e-6),
        torch.zeros(1, dtype=torch.int32, device=tuned.device),
    )
    with pytest.raises(RuntimeError, match=r"aten\.mul.* within Backend\.step"):
        tuned.step(lambda *_: tuned.norm(x, norm) * 2, ids, bucketed(tuned))
    assert torch.equal(
        tuned.step(lambda *_: tuned.norm(x, norm)[:, :4], ids, bucketed(tuned)), tuned.norm(x, norm)[:, :4]
    )


def test_a_recording_owns_what_it_points_at(tuned):
    ids, batch = torch.zeros(1, dtype=torch.int32, device=tuned.device), bucketed(tuned)
    operands = [tuned.pack(Matrix(randn(tuned, 3, 5000))), Norm(randn(tuned, 5000, seed=1), 1e-6)]
    expected = tuned.norm(tuned.embed(ids + 2, operands[0]), operands[1])

    def forward(token_ids, _):
        return tuned.norm(tuned.embed(token_ids, operands[0]), operands[1])

    tuned.step(forward, ids, batch)
    operands.clear()
    gc.collect()
    litter = [torch.full((5000,), torch.nan, device=tuned.device) for _ in range(50)]
    assert torch.equal(tuned.step(forward, ids.fill_(2), batch), expected) and litter


def test_a_graph_keeps_its_kernels_when_a_failed_launch_clears_tritons_cache(monkeypatch):
    class Function:
        """As Triton's: it holds what it has compiled, whose code is unloaded when nothing does."""

        def __init__(self):
            self.device_caches, self.faults = {}, []

        def __getitem__(self, grid):
            if self.faults:
                raise self.faults.pop()
            return lambda: self.device_caches.setdefault(0, Mock())

    for name in ("CUDAGraph", "graph", "graph_pool_handle", "device", "Stream"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    launcher, function = Launcher(CARDS[90], torch.bfloat16, torch.device("cpu")), Function()
    graph = launcher.capture(lambda: launcher.start(function, (1,), (), {}))
    captured = weakref.ref(function.device_caches[0])
    function.faults.append(RuntimeError("out of resources"))
    launcher.start(function, (1,), (), {})
    gc.collect()
    assert captured() not in (None, function.device_caches[0])
    del graph
    gc.collect()
    assert captured() is None
