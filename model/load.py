"""Loading: a spec says what each layer needs, a source has the tensors, and a backend packs them."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from latentserve.kernels.backend import Backend
from latentserve.kernels.progress import doing, tracked
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.decoder import Decoder
from latentserve.model.errors import ModelError
from latentserve.model.families.registry import read_model_spec
from latentserve.model.layers.embedding import Ends
from latentserve.model.layers.layer import DecoderLayer
from latentserve.model.layers.mla import DEFAULT_MLA_OPTIONS, MlaOptions
from latentserve.model.layers.rope import RopeTables
from latentserve.model.loader.checkpoint import EMBEDDING, HEAD, Checkpoint
from latentserve.model.pipeline import ModelPart
from latentserve.model.quantization.archive import RoundedLayer
from latentserve.model.quantization.calibration import Calibration
from latentserve.model.spec import MlaSpec, ModelSpec
from latentserve.model.weights.source import DummySource, WeightSource
from latentserve.model.weights.specs import Matrices, Need, Supply, filled


def load(
    spec: ModelSpec,
    source: WeightSource,
    backend: Backend,
    *,
    mla_options: MlaOptions = DEFAULT_MLA_OPTIONS,
    int8_cache: bool = False,
    calibration: Calibration | None = None,
    part: ModelPart | None = None,
) -> Decoder:
    """Its ropes cover no position yet. Without a `calibration`, a backend that quantises rounds to the nearest step."""
    check_mla_options(spec, mla_options)
    digest = source.digest  # parts whose files differ find out now
    supply, part = (
        Supply(source, backend, RopeTables(spec.max_positions, backend.device)),
        part or ModelPart.whole(spec),
    )
    with doing("Loading the vocabulary"):  # the largest matrices go first, while there is room for their plain copies
        ends = filled(
            Ends.needing(spec, part, part.has_lm_head and _is_tied(spec, source)), partial(_weight, supply, {})
        )
    if calibration and backend.calibrator and isinstance(source, Checkpoint) and not source.quantised:
        rounded = calibration.rounded_layers(source, supply, ends)
    else:
        rounded = _unrounded(part, source)
    layers = tuple(
        filled(DecoderLayer.needing(spec, number, mla_options), partial(_weight, supply, own))
        for number, own in zip(part.layers, rounded, strict=True)
    )
    expands = mla_options.expanded and any(isinstance(mixer, MlaSpec) for mixer in spec.mixers)
    return Decoder(spec, part, backend, supply.ropes, ends, layers, expands, int8_cache, digest)


def check_mla_options(spec: ModelSpec, mla_options: MlaOptions) -> None:
    if spec.sparse and mla_options.expanded:
        raise ModelError("A model with sparse attention has no expanded prefill. Use --prefill-form absorbed.")


def _weight(supply: Supply, rounded: RoundedLayer, need: Need) -> object:
    if not (isinstance(need, Matrices) and need.name in rounded):
        return need.load(supply)
    return supply.backend.pack_blocks(
        rounded[need.name], need.count, gated=need.gate or False, bias=need.bias(supply.source)
    )


def _unrounded(part: ModelPart, source: WeightSource) -> Iterator[RoundedLayer]:
    for _ in tracked(part.layers, "Loading the layers"):
        yield {}
    source.finish()


def _is_tied(spec: ModelSpec, source: WeightSource) -> bool:
    """As in transformers, a stored head that differs is used even if it is called tied."""
    shape = spec.vocab_size, spec.hidden_size
    return spec.tied_head and (
        HEAD not in source or torch.equal(*(source.tensor(one, *shape) for one in (HEAD, EMBEDDING)))
    )


def load_folder(folder: Path, backend: Backend, *, dummy: bool = False, **options: Any) -> Decoder:
    """With its own tokenizer, and ropes that cover every position. `options` are `load`'s."""
    spec = read_model_spec(folder)
    calibration = Calibration(Tokenizer.load(folder), folder) if backend.calibrator else None
    decoder = load(spec, DummySource() if dummy else Checkpoint(folder), backend, calibration=calibration, **options)
    decoder.ropes.cover(spec.max_positions)
    return decoder
