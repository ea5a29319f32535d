"""Layers whose matrices are rounded for the inputs that `text.txt` gives them, a layer at a time."""

import logging
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from latentserve.kernels import rounding
from latentserve.kernels.batch import Batch, Chunk
from latentserve.kernels.contract import Backend, Weight
from latentserve.kernels.operands import Matrix
from latentserve.kernels.progress import tracked
from latentserve.kernels.rounding import Calibrator
from latentserve.model.cache import new_layer_cache
from latentserve.model.calibration.archive import RoundedLayer, kept
from latentserve.model.calibration.observer import Observer
from latentserve.model.checkpoint import Checkpoint, Weights
from latentserve.model.config import ModelConfig
from latentserve.model.digest import digest_of, file_digest
from latentserve.model.layer import Blueprint, Layer
from latentserve.model.tokenizer import Tokenizer

PAGE = PASSAGE_TOKENS = 512  # at most. A passage has a page of its own.

logger = logging.getLogger("latentserve")


def passages(tokenizer: Tokenizer | None, config: ModelConfig) -> list[list[int]]:
    """Without a tokenizer, bytes stand in for tokens."""
    texts = Path(__file__).with_name("text.txt").read_text(encoding="utf-8").split("\n====\n")
    encoded = (tokenizer.encode(text) if tokenizer else text.encode() for text in texts)
    return [
        [token % config.vocab_size for token in ids[: min(PASSAGE_TOKENS, config.max_positions)]] for ids in encoded
    ]


def calibrated_layers(
    backend: Backend,
    weights: Checkpoint,
    blueprint: Blueprint,
    text: list[list[int]],
    embed: Callable[[Tensor], Tensor],
    home: Path,
) -> tuple[Layer, ...]:
    """The blueprint's rope must cover a passage. The result is kept for as long as the folder `home` is there."""
    assert backend.calibrator
    kernels, model = Path(rounding.__file__), Path(__file__).parents[1]
    code = [*sorted(model.rglob("*.py")), kernels, *sorted(kernels.parent.glob(f"{backend.name}/*.py"))]
    key = digest_of([weights.digest, text, *map(file_digest, [weights.folder / "config.json", *code])])
    made = _round_layers(backend.calibrator, weights, Blueprint(blueprint.config, blueprint.rope), text, embed)
    return tuple(
        blueprint.build(cast(Backend, Replacer(backend, backend.calibrator, layer)), WithoutMatrices(weights), number)
        for number, layer in enumerate(kept(home, key, made))
    )


def _round_layers(
    calibrator: Calibrator,
    weights: Checkpoint,
    blueprint: Blueprint,
    text: list[list[int]],
    embed: Callable[[Tensor], Tensor],
) -> Iterator[RoundedLayer]:
    logger.info("Quantising the weights. This takes a while, and later starts will find them in the cache.")
    plain, config = calibrator.plain_backend(), blueprint.config
    chunks = [Chunk(len(ids), len(ids), [page]) for page, ids in enumerate(text)]
    batch, cache = Batch.build(plain, chunks, PAGE, config.windows), new_layer_cache(plain, config, len(text), PAGE)
    x = embed(torch.tensor([*chain(*text)], dtype=torch.int32))
    for number in tracked(range(config.num_layers), "Quantising the layers"):
        observer = Observer(plain, calibrator)
        x = blueprint.build(cast(Backend, observer), weights, number).forward(cast(Backend, observer), x, batch, cache)
        yield [weight.rounded for weight in observer.weights]
    weights.finish()


class Replacer:
    """Stands in for a backend while a layer is built, and packs its rounded matrices in place of those given."""

    def __init__(self, backend: Backend, calibrator: Calibrator, layer: RoundedLayer) -> None:
        self.backend, self.calibrator, self.rounded = backend, calibrator, iter(layer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)

    def pack(self, matrix: Matrix, *, exact: bool = False) -> Weight:
        if exact:
            return self.backend.pack(matrix, exact=True)
        return self.calibrator.pack(next(self.rounded), None, matrix.gated, matrix.bias)

    def pack_stack(self, matrices: Iterable[Tensor], count: int, *, gated: bool = False) -> Weight:
        return self.calibrator.pack(next(self.rounded), count, gated)


class WithoutMatrices(Weights):
    """Each `matrix` has its bias and no columns, so the bulk of a checkpoint is not read again."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights

    def __contains__(self, name: str) -> bool:
        return name in self.weights

    def tensor(self, name: str, *shape: int, index: int | None = None) -> Tensor:
        return self.weights.tensor(name, *shape, index=index)

    def matrix(self, name: str, outputs: int, inputs: int, *, bias: bool = False) -> Matrix:
        return Matrix(torch.empty(outputs, 0), self.tensor(f"{name}.bias", outputs) if bias else None)
