"""The sweep over the policy's candidate tiles."""

from triton.runtime.errors import OutOfResources

from latentserve.kernels.triton.runtime.policy import CANDIDATES
from latentserve.service.bench import gpu_sweep
from latentserve.service.bench.gpu_figures import shared_backend


def test_every_row_of_candidates_has_work_to_be_timed_on():
    assert set(gpu_sweep.WORK) == set(CANDIDATES)


def test_the_sweep_names_the_fastest_tiles_that_fit_the_card(monkeypatch):
    seconds_by_stages = {5: 4e-6, 3: 1e-6}

    def pretend_to_time(backend, call):
        stages = []
        monkeypatch.setattr(backend.launch, "start", lambda _, __, arguments: stages.append(arguments["num_stages"]))
        call()
        if stages[0] not in seconds_by_stages:
            raise OutOfResources(2, 1, "shared memory")
        return seconds_by_stages[stages[0]]

    monkeypatch.setattr(gpu_sweep, "replay_seconds", pretend_to_time)
    assert gpu_sweep.sweep("GEMM, batch", toy=True) == {
        "best": "64 x 64 x 64, 4 warps, 3 stages",
        "times the policy's choice": 4,
        "microseconds": {"64 x 64 x 64, 4 warps, 5 stages": 4, "64 x 64 x 64, 4 warps, 3 stages": 1},
    }
    assert shared_backend(None).launch.card.trial is None
