"""Random attention problems on shuffled pages with NaN in every unused slot, and their float64 answers."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from latentserve.kernels import masks
from latentserve.kernels.batch import Batch, Chunk
from latentserve.kernels.operands import Rope, TileProbe

PAGE = 16
SMALL = (3, 20, 6)  # H, R, E
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}


def randn(backend, *shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(backend.device, dtype)


def assert_near(actual, expected, dtype=torch.float32):
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(actual.cpu().double(), expected.cpu().double(), atol=tolerance, rtol=tolerance)


def make_rope(backend, width, interleaved, axes=None):
    angles = torch.arange(64.0)[:, None] * 100 ** -(torch.arange(width // 2) * 2 / width)
    axes = torch.tensor(axes or [0] * (width // 2), dtype=torch.int32)
    return Rope(torch.stack([angles.cos(), angles.sin()], 1).to(backend.device), axes.to(backend.device), interleaved)


@dataclass
class Case:
    backend: object
    chunks: list
    q_latent: torch.Tensor
    q_rope: torch.Tensor
    keys: list  # for each sequence, [kv_len, R + E]
    cache: torch.Tensor
    scale: float

    def batch(self, window=None):
        return Batch.build(self.backend, self.chunks, PAGE, [window])

    def attend(self, window=None, **options):
        batch = self.batch(window)
        return self.backend.attend(self.q_latent, self.q_rope, self.cache, batch, self.scale, window=window, **options)

    def probe(self, q_tile, kv_tile):
        batch = self.batch()
        return TileProbe.covering(batch.q_lens, batch.kv_lens, q_tile, kv_tile, self.backend.device)

    def under(self, masks):
        return replace(self, chunks=[replace(c, mask=m) for c, m in zip(self.chunks, masks, strict=True)])

    def expected(self, visible=None):
        """The result and the log-sum-exp, by the textbook formula. `visible` overrides the chunks' masks."""
        queries = torch.cat([self.q_latent, self.q_rope], -1).cpu().double().split([c.q_len for c in self.chunks])
        results, totals = [], []
        for index, (chunk, q, keys) in enumerate(zip(self.chunks, queries, self.keys, strict=True)):
            seen = chunk.mask.visible(chunk.cached, chunk.kv_len) if visible is None else visible[index]
            scores = (q.transpose(0, 1) @ keys.double().T * self.scale).masked_fill(~torch.as_tensor(seen), -math.inf)
            weights = scores.softmax(-1).nan_to_num()
            results.append((weights @ keys.double()[:, : self.q_latent.shape[-1]]).transpose(0, 1))
            totals.append(scores.logsumexp(-1).T)
        return torch.cat(results), torch.cat(totals)


def paged_case(backend, lengths, shape=SMALL, dtype=torch.float32, seed=0):
    """`lengths` holds a (q_len, kv_len) for each sequence."""
    heads, rank, rope = shape
    counts = [-(-kv_len // PAGE) for _, kv_len in lengths]
    free = np.random.default_rng(seed).permutation(sum(counts) + 3).tolist()
    cache = torch.full((len(free), PAGE, rank + rope), math.nan, dtype=dtype)
    chunks, all_keys = [], []
    for index, ((q_len, kv_len), count) in enumerate(zip(lengths, counts, strict=True)):
        pages = [free.pop() for _ in range(count)]
        keys = randn(backend, kv_len, rank + rope, dtype=dtype, seed=seed + index + 1).cpu()
        for page, rows in zip(pages, keys.split(PAGE), strict=False):
            cache[page, : len(rows)] = rows
        chunks.append(Chunk(q_len, kv_len, pages, masks.causal()))
        all_keys.append(keys)
    queries = randn(backend, sum(q for q, _ in lengths), heads, rank + rope, dtype=dtype, seed=seed + 1000)
    scale = (rank + rope) ** -0.5
    return Case(backend, chunks, queries[..., :rank], queries[..., rank:], all_keys, cache.to(backend.device), scale)
