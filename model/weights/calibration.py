"""Rounding a model's matrices for the inputs that `text.txt` gives them, a layer at a time."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import cast

import torch

from latentserve.kernels.batch import Batch, Chunk
from latentserve.kernels.contract import Backend
from latentserve.kernels.progress import tracked
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.digest import digest_of
from latentserve.model.layers.branch import Flow
from latentserve.model.layers.cache import Pages, lender, new_layer_cache
from latentserve.model.layers.ends import Ends
from latentserve.model.layers.latent import Forms
from latentserve.model.layers.layer import Layer
from latentserve.model.layers.rope import Ropes
from latentserve.model.release import RELEASE
from latentserve.model.sources.checkpoint import Checkpoint
from latentserve.model.spec import ModelSpec
from latentserve.model.weights.archive import RoundedLayer, kept
from latentserve.model.weights.needs import Matrices, Need, Supply, filled
from latentserve.model.weights.observer import Observer

PAGE = PASSAGE_TOKENS = 512  # at most. A passage has a page of its own.

logger = logging.getLogger("latentserve")


@dataclass(frozen=True)
class Calibration:
    tokenizer: Tokenizer | None  # without one, bytes stand in for tokens
    home: Path  # the result is kept for as long as this folder is there

    def rounded_layers(self, spec: ModelSpec, source: Checkpoint, supply: Supply, ends: Ends) -> Iterator[RoundedLayer]:
        passages = self._passages(spec)
        settings = spec.layers, spec.norm_eps, spec.norm_offset, spec.embedding_scale, spec.layer_inputs
        key = digest_of([source.digest, passages, settings, RELEASE])
        return kept(self.home, key, _round_layers(spec, source, supply, ends, passages))

    def _passages(self, spec: ModelSpec) -> list[list[int]]:
        texts = Path(__file__).with_name("text.txt").read_text(encoding="utf-8").split("\n====\n")
        encoded = (self.tokenizer.encode(text) if self.tokenizer else text.encode() for text in texts)
        return [
            [token % spec.vocab_size for token in ids[: min(PASSAGE_TOKENS, spec.max_positions)]] for ids in encoded
        ]


def _round_layers(
    spec: ModelSpec, source: Checkpoint, supply: Supply, ends: Ends, passages: list[list[int]]
) -> Iterator[RoundedLayer]:
    logger.info("Quantising the weights. This takes a while, and later starts will find them in the cache.")
    calibrator = supply.backend.calibrator
    assert calibrator
    plain, lenders, lent = calibrator.plain_backend(), set(map(lender, spec.mixers)), dict[int, object]()
    pages = Pages(len(passages), states=len(passages))
    chunks = [Chunk(len(ids), len(ids), [page]) for page, ids in enumerate(passages)]
    batch = Batch.build(plain, chunks, PAGE, spec.windows)
    tokens = torch.tensor([*chain(*passages)], dtype=torch.int32, device=supply.backend.device)
    x, layer_inputs, _ = ends.embed(supply.backend, tokens)
    flow = Flow(x.cpu(), None if layer_inputs is None else layer_inputs.cpu())
    on_host = Supply(source, plain, Ropes(spec.max_positions, plain.device))
    for number in tracked(spec.numbers, "Quantising the layers"):
        mixer, observer = spec.mixers[number], Observer(plain, calibrator, source)
        lent_by = lender(mixer)
        cache = new_layer_cache(plain, spec, mixer, pages, PAGE, int8=False) if lent_by is None else lent[lent_by]
        if number in lenders:
            lent[number] = cache
        layer = filled(Layer.needing(spec, number, Forms()), partial(_unless_rounded, on_host))
        on_host.ropes.cover(PASSAGE_TOKENS)
        flow = layer.forward(cast(Backend, observer), flow, batch, cache)
        yield observer.rounded
    source.finish()


def _unless_rounded(supply: Supply, need: Need) -> object:
    return need if isinstance(need, Matrices) and need.precision == "any" else need.load(supply)
