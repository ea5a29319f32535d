"""From the engine's options to a stage's weights. What can be refused is, before any weights are fetched."""

import logging
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from latentserve.kernels.backend import Backend, get_backend
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.config import read_text
from latentserve.model.decoder import Decoder
from latentserve.model.digest import digest_of
from latentserve.model.encoders.spec import EncoderTask, encoder_task
from latentserve.model.errors import ModelError
from latentserve.model.families.registry import read_model_spec
from latentserve.model.load import check_mla_options
from latentserve.model.loader.checkpoint import files_for_part
from latentserve.model.loader.generation_config import read_sampling_defaults
from latentserve.model.loader.prepare import commit_of, is_default, prepare, prepare_tokenizer
from latentserve.model.pipeline import SINGLE_PROCESS, ModelPart, PipelineGroup
from latentserve.model.quantization.calibration import Calibration
from latentserve.model.sizes import sizes_of
from latentserve.model.spec import ModelSpec
from latentserve.model.weights.files import ChangeGuard
from latentserve.model.weights.source import DummySource
from latentserve.service.engine import machine
from latentserve.service.engine.embedder import Embedder, load_encoders
from latentserve.service.engine.loading.origin import Loader, Origin
from latentserve.service.engine.loading.stock import Stock
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.sizing import Room, free_memory, room_for, sharers, spare_of, weight_bytes
from latentserve.service.engine.stages.split import split

logger = logging.getLogger("latentserve")


class Model(NamedTuple):
    """Only the first stage has a draft."""

    stock: Stock
    room: Room
    tokenizer: Tokenizer | None
    sampling_defaults: dict[str, Any]
    draft: Decoder | None
    encoders: dict[EncoderTask, Embedder]


class OnlyEncodes(ModelError):
    def __init__(self, model: str, kind: EncoderTask) -> None:
        super().__init__(f"{model} is for {kind}, and generates no text. Serve it alone, or give it as --{kind}-model.")
        self.kind = kind


def dtype_for(options: EngineOptions) -> str:
    """Return the backend's dtype. A CPU that takes updates runs in float32, as bf16 loses most of a training step."""
    on_cpu = options.attention_backend in ("cpu", "reference") or not torch.cuda.is_available()
    return "float32" if options.dtype == "auto" and options.enable_weight_updates and on_cpu else options.dtype


def backend_for(options: EngineOptions) -> Backend:
    threads = options.threads or max(1, machine.usable_cores() // options.local_stages)
    backend = get_backend(
        options.attention_backend, dtype_for(options), threads=threads, quantization=options.quantization
    )
    if backend.interpreted:
        logger.warning("There is no GPU, so the Triton kernels run in the interpreter, which is very slow.")
    return backend


def load_model(options: EngineOptions, backend: Backend, peers: PipelineGroup = SINGLE_PROCESS) -> Model:
    """Every stage calls this."""
    dummy = options.load_format == "dummy"
    with peers.together():
        path = options.chat_template and Path(os.path.expanduser(options.chat_template))
        template = read_text(path) if path else None
        tokenizer = Tokenizer.load(prepare_tokenizer(str(options.tokenizer)), template) if options.tokenizer else None
        if options.draft_model and (options.speculative_tokens == 0 or options.prefill_form == "expanded"):
            raise ModelError(
                "--draft-model needs speculation, which --speculative-tokens 0 and expanded prefill turn off."
            )
        folder, part = _prepare_part(options, backend, peers, with_tokenizer=not tokenizer)
        unchanged = ChangeGuard(folder)
        tokenizer = tokenizer or Tokenizer.load(folder, template)
        defaults = read_sampling_defaults(folder) if options.generation_config == "auto" else {}
        draft = _load_draft(options, backend, tokenizer) if options.draft_model and not peers.rank else None
        encoders = {} if peers.rank else load_encoders(options, backend)
        loader = Loader(backend, options, Calibration(tokenizer, folder), part, peers)
        with unchanged:
            checkpoint = None if dummy else loader.open(folder)
            decoder = loader(folder, checkpoint or DummySource())
        served = folder, checkpoint.file_digests if checkpoint else None, is_default(options.model)
        stock = Stock(decoder, Origin(commit_of(folder) or options.revision, decoder.spec, loader, *served), peers)
    stock.load(None, dict(options.adapters), starting=True)
    with peers.together():
        spares = peers.gather(spare_of(decoder.spec, part, backend, options))
        own = None if peers.rank else room_for(decoder.spec, backend, options, draft.spec if draft else None, spares)
        return Model(stock, peers.gather(own)[0], tokenizer, defaults, draft, encoders)


def _prepare_part(
    options: EngineOptions, backend: Backend, peers: PipelineGroup, with_tokenizer: bool
) -> tuple[Path, ModelPart]:
    prepared = partial(prepare, options.model, options.revision, tokenizer=with_tokenizer)
    weights = options.load_format != "dummy"
    if peers.count == 1:
        folder = prepared(weights=weights, vet=partial(vet, options, backend))
        return folder, ModelPart.whole(runnable(options, folder))
    spec = runnable(options, folder := prepared(weights=False, vet=partial(runnable, options)))
    own = digest_of([spec]), machine.total_memory(backend.device) // sharers(backend, options), commit_of(folder)
    configs, memories, commits = zip(*peers.gather(list(own)), strict=True)
    if len(set(configs)) > 1 or len(set(filter(None, commits))) > 1:
        raise ModelError("The stages have different models, or commits of one. Give each the same, and a --revision.")
    part = split(spec, backend, memories, shared=sharers(backend, options) == peers.count)[peers.rank]
    logger.info("Stage %d has %s.", peers.rank, part)
    check_fit(options, spec, backend, part)
    return prepared(weights=weights, files=partial(files_for_part, spec, part)), part


def _load_draft(options: EngineOptions, backend: Backend, tokenizer: Tokenizer | None) -> Decoder:
    folder = _prepare_draft(options, backend, tokenizer)
    plain = replace(options, prefill_form="absorbed", cache_write="fused")
    loader = Loader(backend, plain, Calibration(tokenizer, folder), ModelPart.whole(read_model_spec(folder)))
    return loader(folder, DummySource() if options.load_format == "dummy" else loader.open(folder))


def _prepare_draft(options: EngineOptions, backend: Backend, tokenizer: Tokenizer | None) -> Path:
    own = replace(options, model=str(options.draft_model), max_model_len=None)
    folder = prepare(own.model, weights=options.load_format != "dummy", vet=partial(vet, own, backend))
    theirs = Tokenizer.load(folder)
    if tokenizer and not theirs:
        raise ModelError(f"The draft model {own.model} has no tokenizer.json to compare with {options.model_name}'s.")
    if tokenizer and theirs and (difference := tokenizer.difference(theirs)):
        raise ModelError(
            f"The draft model {own.model} has another tokenizer than {options.model_name}: {difference}. "
            "Choose a draft of the same family."
        )
    return folder


def vet(options: EngineOptions, backend: Backend, folder: Path) -> None:
    """Refuse a model that cannot run or cannot fit, from its config alone."""
    check_fit(options, runnable(options, folder), backend)


def runnable(options: EngineOptions, folder: Path) -> ModelSpec:
    if kind := encoder_task(folder):
        raise OnlyEncodes(options.model_name, kind)
    spec = read_model_spec(folder, options.max_model_len)
    check_mla_options(spec, options.forms)
    if (options.max_model_len or 0) > spec.max_positions:
        raise ModelError(f"--max-model-len is {options.max_model_len}, past the model's {spec.max_positions}.")
    return spec


def check_fit(options: EngineOptions, spec: ModelSpec, backend: Backend, part: ModelPart | None = None) -> None:
    size, free = weight_bytes(spec, backend, part), free_memory(backend, options)
    if size > free:
        fitting = {name: own for name in backend.quantizations if (own := sizes_of(spec, part).bytes(name)) < free}
        advice = [f"Add --quantization {name}, for {own / 1e9:.1f} GB" for name, own in fitting.items()]
        whose = f"one stage of {options.model_name}" if part else options.model_name
        raise ModelError(
            f"The weights of {whose} take {size / 1e9:.1f} GB, and {free / 1e9:.1f} GB of memory is free. "
            f"{advice[0] if advice else 'Choose a smaller model'}, or give it more memory."
        )
