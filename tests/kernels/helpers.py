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
    """One attention problem on a backend, with its keys kept in order on the host too."""

    backend: object
    chunks: list
    q_latent: torch.Tensor | None
    q_rope: torch.Tensor
    keys: list  # for each sequence, [kv_len, G * (R + E)]
    cache: torch.Tensor
    scale: float
    groups: int | None = None  # for attend_grouped

    def batch(self, window=None):
        return Batch.build(self.backend, self.chunks, PAGE, [window])

    def attend(self, window=None, **options):
        operands = self.q_latent, self.q_rope, self.cache, self.batch(window), self.scale
        if self.groups:
            return self.backend.attend_grouped(*operands, self.groups, window=window, **options)
        return self.backend.attend(*operands, window=window, **options)

    def only(self, rows, chunk):
        """The same problem for just these query rows, as one chunk."""
        q_latent = None if self.q_latent is None else self.q_latent[rows]
        return replace(self, chunks=[chunk], q_latent=q_latent, q_rope=self.q_rope[rows])

    def probe(self, q_tile, kv_tile):
        batch = self.batch()
        return TileProbe.covering(batch.q_lens, batch.kv_lens, q_tile, kv_tile, self.backend.device)

    def under(self, masks):
        """The same problem with a mask for each sequence."""
        return replace(self, chunks=[replace(c, mask=m) for c, m in zip(self.chunks, masks, strict=True)])

    def expected(self, visible=None):
        """The result and the log-sum-exp, by the textbook formula. `visible` overrides the chunks' masks."""
        whole = self.q_rope if self.q_latent is None else torch.cat([self.q_latent, self.q_rope], -1)
        queries = whole.cpu().double().split([c.q_len for c in self.chunks])
        _, heads, width = whole.shape
        results = []
        lses = []
        for index, (chunk, q, keys) in enumerate(zip(self.chunks, queries, self.keys, strict=True)):
            seen = chunk.mask.visible(chunk.cached, chunk.kv_len) if visible is None else visible[index]
            by_group = torch.stack(keys.double().chunk(self.groups or 1, dim=1))
            by_head = by_group.repeat_interleave(heads // len(by_group), dim=0)
            scores = q.transpose(0, 1) @ by_head[..., -width:].mT * self.scale
            scores = scores.masked_fill(~torch.as_tensor(seen), -math.inf)
            weights = scores.softmax(-1).nan_to_num()
            results.append((weights @ by_head[..., : -self.q_rope.shape[-1]]).transpose(0, 1))
            lses.append(scores.logsumexp(-1).T)
        return torch.cat(results), torch.cat(lses)


def paged_case(backend, lengths, shape=SMALL, dtype=torch.float32, seed=0, groups=None, latent_is_key=True):
    """Make a `Case`. `lengths` holds a (q_len, kv_len) for each sequence."""
    heads, rank, rope = shape
    counts = [-(-kv_len // PAGE) for _, kv_len in lengths]
    free = np.random.default_rng(seed).permutation(sum(counts) + 3).tolist()
    cache = torch.full((len(free), PAGE, (groups or 1) * (rank + rope)), math.nan, dtype=dtype)
    chunks = []
    all_keys = []
    for index, ((q_len, kv_len), count) in enumerate(zip(lengths, counts, strict=True)):
        pages = [free.pop() for _ in range(count)]
        keys = randn(backend, kv_len, cache.shape[2], dtype=dtype, seed=seed + index + 1).cpu()
        for page, rows in zip(pages, keys.split(PAGE), strict=False):
            cache[page, : len(rows)] = rows
        chunks.append(Chunk(q_len, kv_len, pages, masks.causal()))
        all_keys.append(keys)
    queries = randn(backend, sum(q for q, _ in lengths), heads, rank + rope, dtype=dtype, seed=seed + 1000)
    scale = (rank + rope) ** -0.5
    q_latent = queries[..., :rank] if latent_is_key else None
    return Case(backend, chunks, q_latent, queries[..., rank:], all_keys, cache.to(backend.device), scale, groups)


def check(case, **options):
    """Assert that the backend's result and log-sum-exp are near float64's."""
    lse = case.backend.empty(*case.q_rope.shape[:2])
    actual = case.attend(lse=lse, **options)
    expected, expected_lse = case.expected()
    assert actual.dtype == case.q_rope.dtype
    assert_near(actual, expected, actual.dtype)
    assert_near(lse, expected_lse, actual.dtype)


def within_pairs(codes):
    """Clamp each second int8 code until it and the one before sum to within 127, as 8-bit weights need."""
    first = codes[..., ::2]
    second = codes[..., 1::2]
    return torch.stack([first, (first + second).clamp(-127, 127) - first], dim=-1).flatten(-2)
