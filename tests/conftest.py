import functools
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

from latentserve.kernels.backend import BACKENDS, get_backend
from latentserve.model.loader import store
from tests.model.checkpoints import write_checkpoint
from tests.model.vision.checkpoints import write_vision_checkpoint

# Tests keep out of the user's cache folder. Workers, child processes and later runs share this one's compiled kernels.
if not os.environ.get("LATENTSERVE_CACHE_DIR"):
    os.environ["LATENTSERVE_CACHE_DIR"] = str(Path(__file__).parents[1] / "build" / "test-cache")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)


@functools.cache
def shared_backend(name, dtype="float32", **options):
    return get_backend(name, dtype, **{"threads": 2} | options)


@pytest.fixture(scope="session", autouse=True)
def leaves_no_models(tmp_path_factory):
    """Remove what the tests derived from their own models, so that only compiled kernels stay in the cache."""
    yield
    for entry in store.entries():
        if Path(entry.model).is_relative_to(tmp_path_factory.getbasetemp()):
            entry.remove()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of one kind of checkpoint. Tests share it, so they leave it as it is."""
    return functools.cache(lambda kind: write_checkpoint(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="session")
def vision_checkpoint(tmp_path_factory):
    """The same, for a kind of checkpoint that has a vision tower."""
    return functools.cache(lambda kind: write_vision_checkpoint(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(params=BACKENDS)
def backend(request):
    return shared_backend(request.param)


@pytest.fixture(params=["cpu", "triton"])
def tuned(request):
    """A backend that promises the same bits."""
    return request.getfixturevalue("ordered_triton") if request.param == "triton" else shared_backend("cpu")


@pytest.fixture
def ordered_triton(monkeypatch):
    backend = shared_backend("triton")
    if backend.interpreted:
        # The interpreter's dot is np.matmul, whose bits depend on a row's place on some processors.
        monkeypatch.setattr("numpy.matmul", _ordered_matmul)
    return backend


def _ordered_matmul(a, b, dtype=None):
    return np.einsum("...ik,...kj->...ij", np.ascontiguousarray(a), np.ascontiguousarray(b), dtype=dtype)
