"""Rounding a model's matrices for the inputs that `calibration.txt` gives them, a layer at a time."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from latentserve.kernels.batch import Batch, Chunk
from latentserve.kernels.progress import tracked
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.digest import digest_of
from latentserve.model.layers.embedding import Ends
from latentserve.model.layers.kv_cache import CacheSize, new_cache
from latentserve.model.layers.layer import DecoderLayer
from latentserve.model.layers.mla import MlaOptions
from latentserve.model.layers.residual import HiddenStates
from latentserve.model.layers.rope import RopeTables
from latentserve.model.loader.checkpoint import Checkpoint
from latentserve.model.quantization import archive
from latentserve.model.quantization.archive import RoundedLayer
from latentserve.model.release import RELEASE
from latentserve.model.spec import ModelSpec
from latentserve.model.weights.observer import Observer
from latentserve.model.weights.specs import Matrices, Need, Supply, filled

PAGE = PASSAGE_TOKENS = 512  # at most. A passage has a page of its own.

logger = logging.getLogger("latentserve")


@dataclass(frozen=True)
class Calibration:
    tokenizer: Tokenizer | None  # without one, bytes stand in for tokens
    home: Path  # the result is kept for as long as this folder is there

    def rounded_layers(self, source: Checkpoint, supply: Supply, ends: Ends) -> Iterator[RoundedLayer]:
        """A part of a model needs the results of the parts before it, so if one lacks its archive, all go again."""
        spec, peers, passages = source.spec, source.peers, self._passages(source.spec)
        settings = spec.layers, spec.norm_eps, spec.norm_offset, spec.embedding_scale, spec.layer_inputs
        key = digest_of([source.digest, passages, settings, RELEASE])
        place = self.home, "" if peers.count == 1 else str(source.part)
        again = peers.count > 1 and not all(peers.gather(archive.has(*place, key)))
        flows = [peers.gather(None)[earlier] for earlier in range(peers.rank * again)][-1:]
        yield from archive.kept(*place, key, _round_layers(source, supply, ends, passages, flows), again)
        for turn in range(peers.rank, (peers.count - 1) * again):
            peers.gather(flows[0] if turn == peers.rank else None)

    def _passages(self, spec: ModelSpec) -> list[list[int]]:
        texts = Path(__file__).with_name("calibration.txt").read_text(encoding="utf-8").split("\n====\n")
        encoded = (self.tokenizer.encode(text) if self.tokenizer else text.encode() for text in texts)
        return [
            [token % spec.vocab_size for token in ids[: min(PASSAGE_TOKENS, spec.max_positions)]] for ids in encoded
        ]


def _round_layers(
    source: Checkpoint, supply: Supply, ends: Ends, passages: list[list[int]], flows: list[HiddenStates]
) -> Iterator[RoundedLayer]:
    """`flows` holds any that comes from an earlier part, and is left with this one's."""
    logger.info("Quantising the weights. This takes a while, and later starts will find them in the cache.")
    spec, numbers, calibrator = source.spec, source.part.layers, supply.backend.calibrator
    assert calibrator
    plain, chunks = calibrator.plain_backend(), [Chunk(len(ids), len(ids), [page]) for page, ids in enumerate(passages)]
    batch = Batch.build(plain, chunks, PAGE, spec.windows)
    caches = new_cache(plain, spec, numbers, CacheSize(len(passages), states=len(passages)), PAGE, int8=False)
    if not flows:
        tokens = torch.tensor([*chain(*passages)], dtype=torch.int32, device=supply.backend.device)
        x, layer_inputs, _ = ends.embed(supply.backend, tokens)
        flows.append(HiddenStates(x.cpu(), None if layer_inputs is None else layer_inputs.cpu()))
    on_host = Supply(source, plain, RopeTables(spec.max_positions, plain.device))
    for number in tracked(numbers, "Quantising the layers"):
        observer = Observer(plain, calibrator, source)
        layer = filled(DecoderLayer.needing(spec, number, MlaOptions()), partial(_unless_rounded, on_host))
        on_host.ropes.cover(PASSAGE_TOKENS)
        flows[0] = layer.forward(observer, flows[0], batch, next(caches))
        yield observer.rounded
    source.finish()


def _unless_rounded(supply: Supply, need: Need) -> object:
    return need if isinstance(need, Matrices) and need.precision == "any" else need.load(supply)
