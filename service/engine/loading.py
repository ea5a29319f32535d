"""From the engine's options to a decoder and a tokenizer. What can be refused is, before any weights are fetched."""

import logging
import math
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from latentserve.kernels.backend import get_backend
from latentserve.kernels.contract import Backend
from latentserve.model.checkpoint import Checkpoint
from latentserve.model.config import ModelConfig
from latentserve.model.decoder import Decoder, check_forms
from latentserve.model.fetch import fetch_tokenizer, local_folder
from latentserve.model.fields import ModelError, read_text
from latentserve.model.generation_config import read_sampling_defaults
from latentserve.model.sources import DEFAULT_MODEL, commit_of, prepare
from latentserve.model.tokenizer import Tokenizer
from latentserve.model.unchanged import Unchanged
from latentserve.service.engine import machine
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.updating import Base, Origin

SHRUNK = {"int8": 1.04, "int4": 0.6}  # bytes for each weight, with the scales and the vocabulary

logger = logging.getLogger("latentserve")


class Model(NamedTuple):
    decoder: Decoder
    tokenizer: Tokenizer | None
    sampling_defaults: dict[str, Any]
    draft: Decoder | None
    origin: Origin


def load_model(options: EngineOptions) -> Model:
    threads, dummy = options.threads or machine.usable_cores(), options.load_format == "dummy"
    backend = get_backend(options.attention_backend, options.dtype, threads=threads, quantization=options.quantization)
    if backend.interpreted:
        logger.warning("There is no GPU, so the Triton kernels run in the interpreter, which is very slow.")
    template = read_text(Path(os.path.expanduser(options.chat_template))) if options.chat_template else None
    tokenizer = Tokenizer.load(fetch_tokenizer(str(options.tokenizer)), template) if options.tokenizer else None
    if options.draft_model and (options.speculative_tokens == 0 or options.prefill_form == "expanded"):
        raise ModelError("--draft-model needs speculation, which --speculative-tokens 0 and expanded prefill turn off.")
    if options.lora and dummy:
        raise ModelError("--lora needs real weights to be merged into. Leave out --load-format dummy.")
    folder = prepare(str(options.model), options.revision, weights=not dummy, vet=partial(_vet, options, backend))
    unchanged = Unchanged(folder)
    if not (tokenizer := tokenizer or Tokenizer.load(folder, template)):
        logger.warning("%s has no tokenizer.json, so only token ids are served. --tokenizer supplies one.", folder)
    defaults = read_sampling_defaults(folder) if options.generation_config == "auto" else {}
    load = partial(Decoder.load, backend=backend, kv_cache_dtype=options.kv_cache_dtype, context=0, tokenizer=tokenizer)
    draft = load(_prepare_draft(options, backend, tokenizer), dummy=dummy) if options.draft_model else None
    load = partial(load, prefill_form=options.prefill_form, cache_write=options.cache_write, kept_as=folder)
    with unchanged:
        weights = None if dummy else Checkpoint(folder)
        converted = options.model == DEFAULT_MODEL and not local_folder(DEFAULT_MODEL)
        base = Base(folder, weights.file_digests if weights else [], converted)
        origin = Origin(commit_of(folder) or options.revision, ModelConfig.read(folder), backend, load, base)
        decoder = origin.with_adapter(options.lora) if options.lora else load(folder, weights=weights, dummy=dummy)
    return Model(decoder, tokenizer, defaults, draft, origin)


def _prepare_draft(options: EngineOptions, backend: Backend, tokenizer: Tokenizer | None) -> Path:
    own = replace(options, model=str(options.draft_model), max_model_len=None)
    folder = prepare(own.model, weights=options.load_format != "dummy", vet=partial(_vet, own, backend))
    theirs = Tokenizer.load(folder)
    if tokenizer and not theirs:
        raise ModelError(f"The draft model {own.model} has no tokenizer.json to compare with that of {options.model}.")
    if tokenizer and theirs and (difference := tokenizer.difference(theirs)):
        raise ModelError(
            f"The draft model {own.model} has another tokenizer than {options.model}: {difference}. "
            "Choose a draft of the same family."
        )
    return folder


def _vet(options: EngineOptions, backend: Backend, folder: Path) -> None:
    config = ModelConfig.read(folder)
    check_forms(config, options.prefill_form)
    if (options.max_model_len or 0) > config.max_positions:
        raise ModelError(f"--max-model-len is {options.max_model_len}, past the model's {config.max_positions}.")
    size, free = config.weight_count * backend.bytes_per_weight, machine.free_memory(backend.device)
    if size > free:
        fitting = [name for name in backend.quantizations if config.weight_count * SHRUNK.get(name, math.inf) < free]
        raise ModelError(
            f"The weights of {options.model} take {size / 1e9:.1f} GB, and {free / 1e9:.1f} GB of memory is free. "
            + (f"Add --quantization {fitting[0]}, or" if fitting else "Choose a smaller model, or")
            + " give it more memory."
        )
