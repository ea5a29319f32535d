"""An encoder's forward pass over packed texts. Nothing is padded, and only one layer's keys are held at a time."""

import math
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from latentserve.kernels import masks
from latentserve.kernels.backend import Backend
from latentserve.kernels.batch import Batch, Chunk
from latentserve.kernels.operands import Norm
from latentserve.model.encoders.bert import BertEmbedding, BertLayer, Classifier
from latentserve.model.encoders.spec import EncoderSpec
from latentserve.model.layers.embedding import Embedding
from latentserve.model.layers.kv_cache import CacheSize, allocate_caches
from latentserve.model.layers.layer import DecoderLayer
from latentserve.model.layers.layerwise import run_layerwise, split_batch
from latentserve.model.layers.residual import HiddenStates
from latentserve.model.layers.rope import RopeTables
from latentserve.model.weights.scope import WeightScope
from latentserve.model.weights.source import WeightSource

Vectors = NDArray[np.float32]

PAGE_SIZE = 16


class EncoderInput(NamedTuple):
    """One text to embed, or one query and document to score."""

    ids: Sequence[int]
    types: Sequence[int] = ()  # the token types of a pair. Without them, all are 0.
    unpooled: int = 0  # how many of the first tokens are left out of pooling


@dataclass(frozen=True, eq=False)
class Encoder:
    """A loaded embedding model or reranker: a BERT, or a decoder's layers with no LM head."""

    spec: EncoderSpec
    backend: Backend
    embedding: BertEmbedding | Embedding
    layers: tuple[BertLayer | DecoderLayer, ...]
    final_norm: Norm | None
    classifier: Classifier | None

    @classmethod
    def load(cls, spec: EncoderSpec, source: WeightSource, backend: Backend) -> "Encoder":
        model = spec.model
        weights = WeightScope.root(model, lambda weight: weight.load(source, backend))
        ropes = RopeTables(model.max_positions, backend.device)
        ropes.fill_up_to(spec.context)
        layer_class = BertLayer if spec.bert else DecoderLayer
        return cls(
            spec=spec,
            backend=backend,
            embedding=BertEmbedding(model, spec.bert, weights) if spec.bert else Embedding(model, weights),
            layers=tuple(layer_class(model, index, weights, ropes) for index in model.layer_indices),
            final_norm=None if spec.bert else weights.norm("norm"),
            classifier=None if spec.pooling else Classifier(weights),
        )

    def encode(self, texts: Sequence[EncoderInput], chunk_size: int) -> Generator[float, None, Vectors]:
        """Return a vector for each text or, from a reranker, a logit.

        The pass is a layerwise prefill, which yields its cost after each layer of each chunk. The texts must fit in
        one chunk, unless there is only one.
        """
        backend = self.backend
        model = self.spec.model
        lengths = [len(text.ids) for text in texts]
        page_counts = [-(-length // PAGE_SIZE) for length in lengths]
        page_bounds = [0, *accumulate(page_counts)]
        sequences = [
            Chunk(length, length, range(first_page, end_page), self._mask(length))
            for length, (first_page, end_page) in zip(lengths, pairwise(page_bounds), strict=True)
        ]
        batch = Batch.build(backend, sequences, PAGE_SIZE, model.windows)
        cache_size = CacheSize(page_bounds[-1])
        caches = allocate_caches(backend, model, model.layer_indices, cache_size, PAGE_SIZE, int8=False)

        embedded = self._embed(texts, batch)
        chunks = split_batch(batch, chunk_size)
        hidden = [embedded.rows(rows) for rows, _ in chunks]
        layers = zip(self.layers, caches, strict=True)
        yield from run_layerwise(layers, [(backend, chunk) for _, chunk in chunks], hidden)
        x = HiddenStates.concat(hidden).x if len(hidden) > 1 else hidden[0].x

        if self.classifier:
            return self.classifier.forward(backend, x[batch.cu_seqlens_q[:-1]]).cpu().numpy()
        if self.final_norm:
            x = backend.norm(x, self.final_norm)
        rows_by_text = np.split(x.cpu().numpy(), np.cumsum(lengths)[:-1])
        vectors = [self._pool(rows[text.unpooled :]) for text, rows in zip(texts, rows_by_text, strict=True)]
        return np.array(vectors, np.float32)

    def _mask(self, length: int) -> masks.Mask:
        if not self.spec.bidirectional:
            return masks.causal()
        return masks.Mask(np.zeros(length, np.int64), np.full(length, length))

    def _embed(self, texts: Sequence[EncoderInput], batch: Batch) -> HiddenStates:
        token_ids = self._concatenate(text.ids for text in texts)
        if isinstance(self.embedding, Embedding):
            return self.embedding.forward(self.backend, token_ids)
        token_types = self._concatenate(text.types or [0] * len(text.ids) for text in texts)
        return HiddenStates(self.embedding.forward(self.backend, token_ids, token_types, batch.positions[:, 0]))

    def _concatenate(self, lists: Iterable[Sequence[int]]) -> Tensor:
        return torch.from_numpy(np.fromiter(chain.from_iterable(lists), np.int32)).to(self.backend.device)

    def _pool(self, rows: Vectors) -> NDArray[np.floating]:
        """Pool one text's hidden states. numpy adds rows in their order, so the bits are the same on any processor."""
        if self.spec.pooling == "mean":
            vector = rows.sum(axis=0, dtype=np.float64) / len(rows)
        elif self.spec.pooling == "max":
            vector = rows.max(axis=0)
        else:
            vector = rows[0 if self.spec.pooling == "cls" else -1]
        if self.spec.normalized:
            vector = l2_normalize(vector)
        return vector[: self.spec.width]


def l2_normalize(vector: NDArray[np.floating]) -> Vectors:
    """Scale a vector to unit length. The sum of squares is exact, so its order does not matter."""
    as_float64 = vector.astype(np.float64)
    length = math.sqrt(math.fsum((as_float64 * as_float64).tolist()))
    return (as_float64 / max(length, 1e-12)).astype(np.float32)
