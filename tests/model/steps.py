"""Running a decoder over several sequences, step by step, as an engine would."""

import math
from pathlib import Path

import torch

from latentserve.kernels.batch import Batch, Chunk
from latentserve.kernels.masks import Mask
from latentserve.kernels.reference.backend import ReferenceBackend
from latentserve.model.load import load_folder
from latentserve.service.engine.options import EngineOptions

PAGE_SIZE = 16


def random_tokens(length, seed=0):
    return torch.randint(320, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def run_steps(decoder, sequences, steps=None, mask=None, positions=None):
    """Return each sequence's logprobs. A step lists how many tokens each runs. By default, one step runs them all."""
    backend = decoder.backend
    count = len(sequences)
    pages_each = math.ceil(max(map(len, sequences)) / PAGE_SIZE)
    pages = torch.randperm(count * pages_each, generator=torch.Generator().manual_seed(0)).view(count, -1).tolist()
    cache = decoder.new_cache(count * pages_each, PAGE_SIZE, states=count)
    for part in (part for layer in cache for part in layer.tensors if part.is_floating_point()):
        part.fill_(math.nan)

    done = [0] * count
    results = [[] for _ in sequences]
    for q_lens in steps or [[len(tokens) for tokens in sequences]]:
        chunks = []
        token_ids = []
        for index, q_len in enumerate(q_lens):
            new = slice(done[index], done[index] + q_len)
            places = None if positions is None else positions[new]
            chunks.append(Chunk(q_len, new.stop, pages[index], mask or Mask(), places))
            token_ids += sequences[index][new]
            done[index] = new.stop
        batch = Batch.build(backend, chunks, PAGE_SIZE, decoder.spec.windows)
        hidden = decoder.forward(torch.tensor(token_ids, dtype=torch.int32, device=backend.device), batch, cache).x
        logprobs = decoder.backend.log_softmax(decoder.logits(hidden)).values
        for result, rows in zip(results, logprobs.cpu().split(list(q_lens)), strict=True):
            result.append(rows)
    return [torch.cat(result) for result in results]


def assert_near(actual, expected, tolerance=1e-3):
    torch.testing.assert_close(actual, expected.to(actual.dtype), atol=tolerance, rtol=0)


def load_decoder(folder, backend, prefill_form="absorbed", cache_write="fused", kv_cache_dtype="auto", dummy=False):
    forms = EngineOptions(prefill_form=prefill_form, cache_write=cache_write).mla_options
    return load_folder(Path(folder), backend, mla_options=forms, int8_cache=kv_cache_dtype == "int8", dummy=dummy)


def reference_logprobs(folder, tokens):
    """Return the logprobs of one sequence from the reference backend."""
    return run_steps(load_decoder(folder, ReferenceBackend("float32")), [tokens])[0]
