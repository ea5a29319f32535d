"""An encoder's pass over packed texts. Nothing is padded, and only one layer's keys are held at a time."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from latentserve.kernels import masks
from latentserve.kernels.backend import Backend
from latentserve.kernels.batch import Batch, Chunk
from latentserve.kernels.caches import TRANSPOSED_PAGE_SIZE
from latentserve.kernels.operands import Norm
from latentserve.model.encoders.bert import BertLayer, Classifier, Embeddings
from latentserve.model.encoders.spec import EncoderSpec
from latentserve.model.layers.embedding import Ends
from latentserve.model.layers.kv_cache import CacheSize, new_cache
from latentserve.model.layers.layer import DecoderLayer, root_of
from latentserve.model.layers.layerwise import run_layerwise, split_batch
from latentserve.model.layers.mla import DEFAULT_MLA_OPTIONS
from latentserve.model.layers.residual import HiddenStates
from latentserve.model.layers.rope import RopeTables
from latentserve.model.pipeline import ModelPart
from latentserve.model.weights.source import WeightSource
from latentserve.model.weights.specs import Supply, filled

Vectors = NDArray[np.float32]


class EncoderInput(NamedTuple):
    ids: Sequence[int]
    types: Sequence[int] = ()  # of a pair's tokens
    unpooled: int = 0  # how many of the first tokens are left out of its vector


@dataclass(frozen=True, eq=False)
class Encoder:
    spec: EncoderSpec
    backend: Backend
    start: Embeddings | Ends
    layers: tuple[BertLayer | DecoderLayer, ...]
    final_norm: Norm | None
    classifier: Classifier | None

    @classmethod
    def load(cls, spec: EncoderSpec, source: WeightSource, backend: Backend) -> "Encoder":
        model, bert = spec.model, spec.bert
        supply = Supply(source, backend, RopeTables(model.max_positions, backend.device))

        def loaded(part: Any) -> Any:
            return filled(part, lambda need: need.load(supply))

        headless = replace(ModelPart.whole(model), has_lm_head=False)
        start = loaded(Embeddings.needing(model, bert) if bert else Ends.needing(model, headless, tied=False))
        layers = (
            BertLayer.needing(model, n) if bert else DecoderLayer.needing(model, n, DEFAULT_MLA_OPTIONS)
            for n in model.layer_indices
        )
        ends = None if bert else root_of(model).norm("norm"), None if spec.pooling else Classifier.needing(model)
        encoder = cls(spec, backend, start, tuple(map(loaded, layers)), *map(loaded, ends))
        supply.ropes.cover(spec.context)
        return encoder

    def encode(self, texts: Sequence[EncoderInput], piece: int) -> Generator[float, None, Vectors]:
        """A vector for each text or, from a reranker, a logit. It pauses after each layer of `piece` tokens.

        Only a text that is alone may be longer than that.
        """
        backend, model, lengths = self.backend, self.spec.model, [len(text.ids) for text in texts]
        pages = [0, *accumulate(-(-length // TRANSPOSED_PAGE_SIZE) for length in lengths)]
        chunks = [Chunk(n, n, range(*own), self._mask(n)) for n, own in zip(lengths, pairwise(pages), strict=True)]
        batch = Batch.build(backend, chunks, TRANSPOSED_PAGE_SIZE, model.windows)
        flow, pieces = self._embed(texts, batch), split_batch(batch, piece)
        caches = new_cache(backend, model, model.layer_indices, CacheSize(pages[-1]), TRANSPOSED_PAGE_SIZE, int8=False)
        flows, layers = [flow.rows(rows) for rows, _ in pieces], zip(self.layers, caches, strict=True)
        yield from run_layerwise(layers, [(backend, own) for _, own in pieces], flows)
        x = HiddenStates.joined(flows).x if flows[1:] else flows[0].x
        if self.classifier:
            return self.classifier.forward(backend, x[batch.cu_seqlens_q[:-1]]).cpu().numpy()
        each = np.split((backend.norm(x, self.final_norm) if self.final_norm else x).cpu().numpy(), np.cumsum(lengths))
        return np.array(
            [self._pooled(rows[text.unpooled :]) for text, rows in zip(texts, each, strict=False)], np.float32
        )

    def _mask(self, length: int) -> masks.Mask:
        return (
            masks.Mask(np.zeros(length, np.int64), np.full(length, length)) if self.spec.both_ways else masks.causal()
        )

    def _embed(self, texts: Sequence[EncoderInput], batch: Batch) -> HiddenStates:
        def packed(each: Any) -> Tensor:
            return torch.from_numpy(np.fromiter(chain.from_iterable(each), np.int32)).to(self.backend.device)

        token_ids = packed(text.ids for text in texts)
        if isinstance(self.start, Ends):
            return self.start.embed(self.backend, token_ids)
        types = packed(text.types or [0] * len(text.ids) for text in texts)
        return HiddenStates(self.start.forward(self.backend, token_ids, types, batch.positions[:, 0]))

    def _pooled(self, rows: Vectors) -> NDArray[np.floating]:
        """numpy adds the rows in their order, so this too has the same bits on every processor."""
        mode = self.spec.pooling
        if mode == "mean":
            vector = rows.sum(axis=0, dtype=np.float64) / len(rows)
        else:
            vector = rows.max(axis=0) if mode == "max" else rows[0 if mode == "cls" else -1]
        return (at_unit_length(vector) if self.spec.normalised else vector)[: self.spec.width]


def at_unit_length(vector: NDArray[np.floating]) -> Vectors:
    wide = vector.astype(np.float64)
    return (wide / max(math.sqrt(math.fsum((wide * wide).tolist())), 1e-12)).astype(np.float32)
