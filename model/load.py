"""Loading a decoder: each layer asks for its weights by spec, a source has the tensors, and a backend packs them."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from latentserve.kernels.backend import Backend
from latentserve.kernels.progress import progress_task, tracked
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.decoder import Decoder
from latentserve.model.errors import ModelError
from latentserve.model.families.registry import read_model_spec
from latentserve.model.layers.embedding import Embedding, LMHead
from latentserve.model.layers.layer import DecoderLayer
from latentserve.model.layers.mla import DEFAULT_MLA_OPTIONS, MlaOptions
from latentserve.model.layers.mtp import MtpHead
from latentserve.model.layers.rope import RopeTables
from latentserve.model.loader.checkpoint import EMBEDDING, LM_HEAD, Checkpoint
from latentserve.model.pipeline import ModelPart
from latentserve.model.quantization.archive import QuantizedLayer
from latentserve.model.quantization.calibration import Calibration
from latentserve.model.spec import ModelSpec
from latentserve.model.weights.scope import WeightScope
from latentserve.model.weights.source import DummySource, WeightSource
from latentserve.model.weights.specs import LoadedWeights, MatrixSpec, WeightSpec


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
    """Load a model, or one pipeline stage's part of it. The decoder's RoPE tables cover no position yet.

    Without a `calibration`, a backend that quantises rounds each weight to the nearest level.
    """
    check_mla_options(spec, mla_options)
    weights_digest = source.digest  # first, so that stages whose files differ find out before they load them
    part = part or ModelPart.whole(spec)
    ropes = RopeTables(spec.max_positions, backend.device)
    loaded: LoadedWeights = {}

    # The largest matrices go first, while there is still room for their unpacked copies.
    with progress_task("Loading the vocabulary"):
        weights = WeightScope.root(spec, partial(_load_weight, source, backend, {}), loaded)
        tied = part.has_lm_head and _is_tied(spec, source)
        embedding = Embedding(spec, weights) if part.has_embedding else None
        lm_head = LMHead(spec, weights, tied=tied) if part.has_lm_head else None

    if calibration and backend.calibrator and isinstance(source, Checkpoint) and not source.quantized:
        quantized_layers = calibration.quantize_layers(spec, source, backend, embedding, part, source.peers)
    else:
        quantized_layers = _without_calibration(part, source)
    layers = []
    for index, quantized in zip(part.layers, quantized_layers, strict=True):
        weights = WeightScope.root(spec, partial(_load_weight, source, backend, quantized), loaded)
        layers.append(DecoderLayer(spec, index, weights, ropes, mla_options))

    return Decoder(
        spec, part, backend, ropes, embedding, tuple(layers), lm_head, mla_options, int8_cache, loaded, weights_digest
    )


def load_folder(folder: Path, backend: Backend, *, dummy: bool = False, **options: Any) -> Decoder:
    """Load a whole checkpoint, with RoPE tables that cover every position. `options` go to `load`."""
    spec = read_model_spec(folder)
    calibration = Calibration(Tokenizer.load(folder), folder) if backend.calibrator else None
    source = DummySource() if dummy else Checkpoint(folder)
    decoder = load(spec, source, backend, calibration=calibration, **options)
    decoder.ropes.fill_up_to(spec.max_positions)
    return decoder


def load_mtp_head(decoder: Decoder, source: WeightSource) -> MtpHead:
    """Load a model's MTP head. A backend that quantises rounds it to the nearest level, with no calibration."""
    spec = decoder.spec.with_mtp_layer()
    weights = WeightScope.root(spec, lambda weight: weight.load(source, decoder.backend))
    with progress_task("Loading the MTP head"):
        return MtpHead(spec, weights, decoder.ropes)


def check_mla_options(spec: ModelSpec, options: MlaOptions) -> None:
    if spec.sparse and options.expanded:
        raise ModelError("A model with sparse attention has no expanded prefill. Use --prefill-form absorbed.")


def _load_weight(source: WeightSource, backend: Backend, quantized: QuantizedLayer, spec: WeightSpec[Any]) -> Any:
    """Pack a matrix that calibration has quantised, or else load the weight from the source."""
    if isinstance(spec, MatrixSpec) and spec.name in quantized:
        return backend.pack_blocks(quantized[spec.name], spec.count, gated=spec.gate or False, bias=spec.bias(source))
    return spec.load(source, backend)


def _without_calibration(part: ModelPart, source: WeightSource) -> Iterator[QuantizedLayer]:
    """Yield an empty `QuantizedLayer` for each layer, and finish the source once the last has been loaded."""
    for _ in tracked(part.layers, "Loading the layers"):
        yield {}
    source.finish()


def _is_tied(spec: ModelSpec, source: WeightSource) -> bool:
    """Return whether the LM head is the embedding. As in transformers, a stored head that differs is always used."""
    if not spec.tied_head or LM_HEAD not in source:
        return spec.tied_head
    shape = spec.vocab_size, spec.hidden_size
    return torch.equal(source.tensor(LM_HEAD, *shape), source.tensor(EMBEDDING, *shape))
