"""Calibrated int4: each matrix is quantised for the inputs that `calibration.txt` gives it, a layer at a time.

The backend's `Calibrator` does the rounding. The result is kept in the cache folder, so only the first start pays.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from latentserve.kernels.backend import Backend
from latentserve.kernels.batch import Batch, Chunk
from latentserve.kernels.progress import tracked
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.digest import digest_of
from latentserve.model.layers.embedding import Embedding
from latentserve.model.layers.kv_cache import CacheSize, allocate_caches
from latentserve.model.layers.layer import DecoderLayer
from latentserve.model.layers.residual import HiddenStates
from latentserve.model.layers.rope import RopeTables
from latentserve.model.pipeline import ModelPart, PipelineGroup
from latentserve.model.quantization import archive
from latentserve.model.quantization.archive import QuantizedLayer
from latentserve.model.quantization.observer import Observer
from latentserve.model.release import RELEASE
from latentserve.model.spec import ModelSpec
from latentserve.model.weights.scope import WeightScope
from latentserve.model.weights.source import WeightSource
from latentserve.model.weights.specs import MatrixSpec, WeightSpec

MAX_PASSAGE_TOKENS = 512  # also the page size, as each passage has one page of the KV cache
PASSAGE_SEPARATOR = "\n====\n"

logger = logging.getLogger("latentserve")


@dataclass(frozen=True)
class Calibration:
    """What int4 calibration needs in addition to the model's weights."""

    tokenizer: Tokenizer | None  # without one, bytes stand in for tokens
    checkpoint: Path  # the archive is kept for as long as this folder exists

    def quantize_layers(
        self,
        spec: ModelSpec,
        source: WeightSource,
        backend: Backend,
        embedding: Embedding | None,
        part: ModelPart,
        peers: PipelineGroup,
    ) -> Iterator[QuantizedLayer]:
        """Yield the quantised matrices of each layer in `part`, from the archive if it has them.

        `part` is what this pipeline stage holds of the model, and `peers` is the process group of all the stages.
        """
        passages = self._passages(spec)
        settings = spec.layers, spec.norm_eps, spec.norm_offset, spec.embedding_scale, spec.per_layer_embedding
        key = digest_of([source.digest, passages, settings, RELEASE])
        part_name = "" if peers.count == 1 else str(part)
        run = _CalibrationRun(spec, source, backend, embedding, passages)

        # A pipeline stage needs the hidden states of the stage before, so if one lacks its archive, all calibrate.
        # They take turns, and each but the last hands its result on in a gather that every stage joins.
        all_calibrate = peers.count > 1 and not all(peers.gather(archive.exists(self.checkpoint, part_name, key)))
        if all_calibrate:
            for sender in range(peers.rank):
                run.hidden = peers.gather(None)[sender]
        yield from archive.read_or_write(
            self.checkpoint, part_name, key, run.quantize(part.layers), rewrite=all_calibrate
        )
        if all_calibrate:
            for sender in range(peers.rank, peers.count - 1):
                peers.gather(run.hidden if sender == peers.rank else None)

    def _passages(self, spec: ModelSpec) -> list[list[int]]:
        texts = Path(__file__).with_name("calibration.txt").read_text(encoding="utf-8").split(PASSAGE_SEPARATOR)
        length = min(MAX_PASSAGE_TOKENS, spec.max_positions)
        encoded = (self.tokenizer.encode(text) if self.tokenizer else text.encode() for text in texts)
        return [[token_id % spec.vocab_size for token_id in token_ids[:length]] for token_ids in encoded]


@dataclass
class _CalibrationRun:
    """One unquantised forward pass over the passages, on the host."""

    spec: ModelSpec
    source: WeightSource
    backend: Backend
    embedding: Embedding | None
    passages: list[list[int]]
    hidden: HiddenStates | None = None  # the input of the next layer

    def quantize(self, layers: range) -> Iterator[QuantizedLayer]:
        logger.info("Quantising the weights. This takes a while, and later starts will find them in the cache.")
        calibrator = self.backend.calibrator
        assert calibrator
        host = calibrator.plain_backend()
        chunks = [Chunk(len(token_ids), len(token_ids), [page]) for page, token_ids in enumerate(self.passages)]
        batch = Batch.build(host, chunks, MAX_PASSAGE_TOKENS, self.spec.windows)
        cache_size = CacheSize(len(chunks), states=len(chunks))
        caches = allocate_caches(host, self.spec, layers, cache_size, MAX_PASSAGE_TOKENS, int8=False)
        ropes = RopeTables(self.spec.max_positions, host.device)
        ropes.fill_up_to(MAX_PASSAGE_TOKENS)
        self.hidden = self.hidden or self._embed()

        def load_unless_quantized(weight: WeightSpec[Any]) -> Any:
            """Leave the spec in the place of a matrix that is to be quantised, for the observer to read."""
            is_quantized = isinstance(weight, MatrixSpec) and weight.precision == "any"
            return weight if is_quantized else weight.load(self.source, host)

        for index in tracked(layers, "Quantising the layers"):
            observer = Observer(host, calibrator, self.source)
            layer = DecoderLayer(self.spec, index, WeightScope.root(self.spec, load_unless_quantized), ropes)
            self.hidden = layer.forward(observer, self.hidden, batch, next(caches))
            yield observer.quantized
        self.source.finish()

    def _embed(self) -> HiddenStates:
        assert self.embedding, "a later pipeline stage is handed its hidden states"
        token_ids = torch.tensor([*chain(*self.passages)], dtype=torch.int32, device=self.backend.device)
        x, per_layer_inputs, *_ = self.embedding.forward(self.backend, token_ids)
        return HiddenStates(x.cpu(), None if per_layer_inputs is None else per_layer_inputs.cpu())
