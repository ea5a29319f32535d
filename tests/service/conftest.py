import functools

import pytest

from latentserve.model.decoder import Decoder
from latentserve.model.tokenizer import Tokenizer
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.options import EngineOptions
from tests.conftest import shared_backend


@pytest.fixture(scope="session")
def new_engine(checkpoint):
    """Makes an engine with an empty cache, on the cpu backend."""

    @functools.cache
    def load(kind, dtype, threads, clamp):
        backend = shared_backend("cpu", dtype, threads=threads, clamp=clamp)
        return Decoder.load(checkpoint(kind), backend), Tokenizer.load(checkpoint(kind))

    def make(kind="dense", *, dtype="auto", threads=1, clamp=True, **options):
        return Engine(*load(kind, dtype, threads, clamp), EngineOptions(**{"kv_cache_tokens": 4096} | options))

    return make
