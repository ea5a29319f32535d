"""The engine's own overhead in a decode step: scheduling and bookkeeping, with no kernels and no detokenizing."""

import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from latentserve.kernels.operands import LogProbs
from latentserve.kernels.reference.backend import ReferenceBackend
from latentserve.model.families.registry import read_model_spec
from latentserve.model.load import load
from latentserve.model.weights.source import DummySource
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.execution.readout import Logits
from latentserve.service.engine.kv_cache.page_pool import PAGE_SIZE
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.request import Request

SEQUENCES = 128
DEPTHS = (4096, 40_960)  # context lengths: the tokens that each sequence already has
STEPS = 320
CONFIG = {
    "model_type": "llama",
    "vocab_size": 1024,
    "hidden_size": 1,
    "intermediate_size": 1,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "head_dim": 2,
    "max_position_embeddings": 2**16,
}


class Stub(ReferenceBackend):
    """A backend that runs no kernel, holds no KV cache, and samples token 0 every time."""

    def new_cache(self, pages: int, page_size: int, width: int) -> Tensor:
        return torch.empty(pages, page_size, width, device="meta")

    def lay_out(self, *_: Any) -> None:
        pass

    def step(self, _: Any, token_ids: Tensor, batch: Any) -> Any:
        return Logits(token_ids, LogProbs(token_ids, token_ids, token_ids), token_ids)

    def sample(self, logits: Tensor, *_: Any) -> Tensor:
        return logits.new_zeros(len(logits), 1, 2)


def decoding_engine(backend: Stub, sequences: int, depth: int) -> Engine:
    """Return an engine whose sequences are all decoding at about `depth`, as if it had prefilled their prompts."""
    context = depth + STEPS + PAGE_SIZE
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        decoder = load(read_model_spec(folder), DummySource(), backend)
    options = EngineOptions(
        max_num_seqs=sequences, speculative_tokens=0, max_model_len=context, kv_cache_tokens=sequences * (context + 32)
    )
    engine = Engine(decoder, None, options)
    for index in range(sequences):  # of different lengths, so that they fill their pages in different steps
        engine.add(Request([index] * (depth + index % PAGE_SIZE), max_tokens=STEPS + 2))
    engine.scheduler.schedule()
    engine.scheduler.update({sequence: sequence.num_uncomputed_tokens - 1 for sequence in engine.scheduler.running}, {})
    engine.step()
    return engine


def measure() -> list[dict[str, float]]:
    """Return the median time of a step at each depth."""
    results = []
    for depth in DEPTHS:
        engine = decoding_engine(Stub(), SEQUENCES, depth)
        times = []
        for _ in range(STEPS - 1):
            start = time.perf_counter()
            events = engine.step()
            times.append(time.perf_counter() - start)
            assert len(events) == SEQUENCES
        results.append({"sequences": SEQUENCES, "keys": depth, "ms": 1e3 * statistics.median(times)})
    return results
