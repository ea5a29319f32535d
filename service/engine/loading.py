"""From the engine's options to a decoder and a tokenizer. What can be refused is, before any weights are fetched."""

import logging
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from latentserve.kernels.backend import get_backend
from latentserve.kernels.contract import Backend
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.decoder import Decoder
from latentserve.model.families import describe
from latentserve.model.fields import ModelError, read_text
from latentserve.model.load import check_forms
from latentserve.model.sizes import sizes_of
from latentserve.model.sources.checkpoint import Checkpoint
from latentserve.model.sources.fetch import fetch_tokenizer, local_folder
from latentserve.model.sources.generation_config import read_sampling_defaults
from latentserve.model.sources.prepare import DEFAULT_MODEL, commit_of, prepare
from latentserve.model.sources.source import Dummy
from latentserve.model.sources.unchanged import Unchanged
from latentserve.model.spec import ModelSpec
from latentserve.model.weights.calibration import Calibration
from latentserve.service.engine import machine
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.sizing import weight_bytes
from latentserve.service.engine.updating import Base, Loader, Origin

logger = logging.getLogger("latentserve")


class Model(NamedTuple):
    decoder: Decoder
    tokenizer: Tokenizer | None
    sampling_defaults: dict[str, Any]
    draft: Decoder | None
    origin: Origin


def backend_for(options: EngineOptions) -> Backend:
    threads = options.threads or machine.usable_cores()
    return get_backend(options.attention_backend, options.dtype, threads=threads, quantization=options.quantization)


def load_model(options: EngineOptions) -> Model:
    backend, dummy = backend_for(options), options.load_format == "dummy"
    if backend.interpreted:
        logger.warning("There is no GPU, so the Triton kernels run in the interpreter, which is very slow.")
    template = read_text(Path(os.path.expanduser(options.chat_template))) if options.chat_template else None
    tokenizer = Tokenizer.load(fetch_tokenizer(str(options.tokenizer)), template) if options.tokenizer else None
    if options.draft_model and (options.speculative_tokens == 0 or options.prefill_form == "expanded"):
        raise ModelError("--draft-model needs speculation, which --speculative-tokens 0 and expanded prefill turn off.")
    if options.lora and dummy:
        raise ModelError("--lora needs real weights to be merged into. Leave out --load-format dummy.")
    folder = prepare(
        str(options.model),
        options.revision,
        weights=not dummy,
        tokenizer=not tokenizer,
        vet=partial(vet, options, backend),
    )
    unchanged = Unchanged(folder)
    if not (tokenizer := tokenizer or Tokenizer.load(folder, template)):
        logger.warning("%s has no tokenizer.json, so only token ids are served. --tokenizer supplies one.", folder)
    defaults = read_sampling_defaults(folder) if options.generation_config == "auto" else {}
    loader, draft = Loader(backend, options, Calibration(tokenizer, folder)), None
    if options.draft_model:
        own = _prepare_draft(options, backend, tokenizer)
        plain = replace(options, prefill_form="absorbed", cache_write="fused")
        draft = Loader(backend, plain, Calibration(tokenizer, own))(own, Dummy() if dummy else Checkpoint(own))
    with unchanged:
        checkpoint = None if dummy else Checkpoint(folder)
        converted = options.model == DEFAULT_MODEL and not local_folder(DEFAULT_MODEL)
        base = Base(folder, checkpoint.file_digests if checkpoint else [], converted)
        origin = Origin(commit_of(folder) or options.revision, loader.describe(folder), loader, base)
        decoder = origin.with_adapter(options.lora) if options.lora else loader(folder, checkpoint or Dummy())
    return Model(decoder, tokenizer, defaults, draft, origin)


def _prepare_draft(options: EngineOptions, backend: Backend, tokenizer: Tokenizer | None) -> Path:
    own = replace(options, model=str(options.draft_model), max_model_len=None)
    folder = prepare(own.model, weights=options.load_format != "dummy", vet=partial(vet, own, backend))
    theirs = Tokenizer.load(folder)
    if tokenizer and not theirs:
        raise ModelError(f"The draft model {own.model} has no tokenizer.json to compare with that of {options.model}.")
    if tokenizer and theirs and (difference := tokenizer.difference(theirs)):
        raise ModelError(
            f"The draft model {own.model} has another tokenizer than {options.model}: {difference}. "
            "Choose a draft of the same family."
        )
    return folder


def vet(options: EngineOptions, backend: Backend, folder: Path) -> None:
    """Refuse a model that cannot run or cannot fit, from its config alone."""
    check_fit(options.model, runnable(options, folder), backend)


def runnable(options: EngineOptions, folder: Path) -> ModelSpec:
    spec = describe(folder, options.max_model_len)
    check_forms(spec, options.forms)
    if (options.max_model_len or 0) > spec.max_positions:
        raise ModelError(f"--max-model-len is {options.max_model_len}, past the model's {spec.max_positions}.")
    return spec


def check_fit(name: str, spec: ModelSpec, backend: Backend) -> None:
    size, free = weight_bytes(spec, backend), machine.free_memory(backend.device)
    if size > free:
        fitting = {name: own for name in backend.quantizations if (own := sizes_of(spec).bytes(name)) < free}
        advice = [f"Add --quantization {name}, for {own / 1e9:.1f} GB" for name, own in fitting.items()]
        raise ModelError(
            f"The weights of {name} take {size / 1e9:.1f} GB, and {free / 1e9:.1f} GB of memory is free. "
            f"{advice[0] if advice else 'Choose a smaller model'}, or give it more memory."
        )
