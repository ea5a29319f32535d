import functools

import pytest

from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.options import EngineOptions
from tests.conftest import shared_backend
from tests.model.steps import load_decoder


@pytest.fixture(scope="session")
def new_engine(checkpoint):
    """A function that makes an engine with an empty cache, on the cpu backend. Engines share their weights."""

    @functools.cache
    def load(kind, dtype, threads, clamp, quantization, kv_cache_dtype):
        backend = shared_backend("cpu", dtype, threads=threads, clamp=clamp, quantization=quantization)
        return load_decoder(checkpoint(kind), backend, kv_cache_dtype=kv_cache_dtype), Tokenizer.load(checkpoint(kind))

    def make(kind="dense", *, dtype="auto", threads=1, clamp=True, quantization=None, kv_cache_dtype="auto", **options):
        decoder, tokenizer = load(kind, dtype, threads, clamp, quantization, kv_cache_dtype)
        return Engine(decoder, tokenizer, EngineOptions(**{"kv_cache_tokens": 4096} | options))

    return make
