"""The sweep over the policy's candidate tiles."""

from latentserve.kernels.triton.runtime.policy import CANDIDATES
from latentserve.service.bench import gpu_sweep


def test_every_row_of_candidates_has_work_to_be_timed_on():
    assert set(gpu_sweep.WORK) == set(CANDIDATES)
