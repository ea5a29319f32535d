"""Whether a checkpoint's MTP head is used, and loading it. A model is always served, with its head or without."""

import logging
from dataclasses import replace
from pathlib import Path

from latentserve.kernels.backend import Backend
from latentserve.model.decoder import Decoder
from latentserve.model.errors import ModelError
from latentserve.model.load import load_mtp_head
from latentserve.model.loader.checkpoint import Checkpoint
from latentserve.model.pipeline import ModelPart
from latentserve.model.spec import MlaSpec, ModelSpec
from latentserve.model.weights.source import DummySource, WeightSource
from latentserve.service.engine.memory_plan import free_memory, mtp_weight_bytes
from latentserve.service.engine.options import EngineOptions

MAX_MEMORY_SHARE = 0.5  # of what the model's weights leave free, as the KV cache needs the rest

logger = logging.getLogger("latentserve")


def wants_mtp_head(spec: ModelSpec, options: EngineOptions) -> bool:
    """Return whether a config declares a head, and no flag turns it off."""
    return bool(spec.naming.mtp_layers) and options.speculative_method == "auto" and options.speculative_tokens != 0


def mtp_obstacle(spec: ModelSpec, backend: Backend, options: EngineOptions, free_bytes: int) -> str | None:
    """Return why a model's head cannot be used, or None if it can. `free_bytes` are what its own weights leave."""
    if options.stages > 1:
        return "it does not work across pipeline stages"
    if options.draft_model:
        return "--draft-model takes its place"
    if options.mla_options.expanded and any(isinstance(mixer, MlaSpec) for mixer in spec.mixers):
        return "--prefill-form expanded turns speculative decoding off"
    if any(spec.windows):
        return "the model has sliding-window layers"
    size = mtp_weight_bytes(spec, backend)
    if size > MAX_MEMORY_SHARE * free_bytes:
        return f"it takes {size / 1e9:.1f} GB, and the model leaves only {free_bytes / 1e9:.1f} GB free"
    return None


def with_mtp_head(decoder: Decoder, folder: Path, options: EngineOptions, *, update: bool = False) -> Decoder:
    """Return the decoder with the head in `folder`, if there is one that can be used. `update` is `Checkpoint`'s."""
    spec = decoder.spec
    if not (wants_mtp_head(spec, options) and decoder.part.has_embedding):  # only the first stage logs
        return decoder
    if obstacle := mtp_obstacle(spec, decoder.backend, options, free_memory(decoder.backend, options)):
        logger.info("Any MTP head is left out, as %s.", obstacle)
        return decoder
    try:
        source = _open_head(spec, folder, options, update)
        if source is None:
            return decoder
        head = load_mtp_head(decoder, source)
    except ModelError as error:
        logger.warning("The MTP head is left out, so decoding may be slower. %s", error)
        return decoder
    logger.info("The checkpoint's MTP head proposes draft tokens. --speculative-method ngram leaves it out.")
    return replace(decoder, mtp_head=head)


def _open_head(spec: ModelSpec, folder: Path, options: EngineOptions, update: bool) -> WeightSource | None:
    """Open a head's tensors, or return None if the files have none. transformers declares one, but never saves it."""
    if options.load_format == "dummy" and not update:
        return DummySource()
    checkpoint = Checkpoint(folder, spec.with_mtp_layer(), ModelPart.mtp_head(spec), update=update)
    return checkpoint if checkpoint.stored else None
