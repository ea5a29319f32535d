"""Loading a model at start-up, from the engine's options. Its config is checked before any weights are fetched."""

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
from latentserve.model.vision.load import TowerFiles, find_tower
from latentserve.model.vision.tower import VisionTower, tower_bytes
from latentserve.model.weights.files import ChangeGuard
from latentserve.model.weights.source import DummySource
from latentserve.service.engine import machine
from latentserve.service.engine.embedder import Embedder, load_encoders
from latentserve.service.engine.memory_plan import (
    MemoryPlan,
    free_memory,
    partition_layers,
    plan_memory,
    stage_memory,
    stages_sharing_memory,
    weight_bytes,
)
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.request import SAMPLING_OPTIONS
from latentserve.service.engine.weights.mtp import with_mtp_head
from latentserve.service.engine.weights.registry import CheckpointOrigin, WeightLoader, WeightRegistry

logger = logging.getLogger("latentserve")


class LoadedModel(NamedTuple):
    """What one pipeline stage has loaded. Only the first stage has a vision tower, a draft model and encoders."""

    registry: WeightRegistry
    memory: MemoryPlan
    tokenizer: Tokenizer | None
    sampling_defaults: dict[str, Any]
    draft: Decoder | None
    encoders: dict[EncoderTask, Embedder]


class OnlyEncodes(ModelError):
    """The model that was asked to generate text is an embedding model or a reranker."""

    def __init__(self, model: str, task: EncoderTask) -> None:
        super().__init__(f"{model} is for {task}, and generates no text. Serve it alone, or give it as --{task}-model.")
        self.task = task


def dtype_for(options: EngineOptions) -> str:
    """Return the backend's dtype. For weight updates on a CPU, auto is float32, as bf16 loses small updates."""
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


def load_model(options: EngineOptions, backend: Backend, pipeline: PipelineGroup = SINGLE_PROCESS) -> LoadedModel:
    """Load this stage's part of the model. Every stage calls this, and a failure on one is a failure on all."""
    is_first_stage = pipeline.rank == 0
    with pipeline.together():
        template = read_text(Path(os.path.expanduser(options.chat_template))) if options.chat_template else None
        tokenizer = Tokenizer.load(prepare_tokenizer(str(options.tokenizer)), template) if options.tokenizer else None
        if options.draft_model and (options.speculative_tokens == 0 or options.prefill_form == "expanded"):
            raise ModelError(
                "--draft-model needs speculation, which --speculative-tokens 0 and expanded prefill turn off."
            )
        folder, part = _download_part(options, backend, pipeline, with_tokenizer=not tokenizer)
        change_guard = ChangeGuard(folder)
        tokenizer = tokenizer or Tokenizer.load(folder, template)
        sampling_defaults = _sampling_defaults(options, folder)
        draft = _load_draft_model(options, backend, tokenizer) if options.draft_model and is_first_stage else None
        encoders = load_encoders(options, backend) if is_first_stage else {}
        loader = WeightLoader(backend, options, Calibration(tokenizer, folder), part, pipeline)
        with change_guard:
            checkpoint = None if options.load_format == "dummy" else loader.open(folder)
            decoder = loader.load(folder, checkpoint or DummySource())
            tower = _load_tower(options, backend, folder) if is_first_stage else None
            decoder = with_mtp_head(decoder, folder, options)
        origin = CheckpointOrigin(
            loader,
            decoder.spec,
            folder,
            commit=commit_of(folder) or options.revision,
            file_digests=checkpoint.file_digests if checkpoint else None,
            is_default=is_default(options.model),
            loads_mtp_head=decoder.mtp_head is not None,
            vision=tower.spec if tower else None,
        )
        registry = WeightRegistry(decoder, origin, pipeline, tower)
    registry.load_initial_adapters(options.adapters)
    with pipeline.together():
        stages = pipeline.gather(stage_memory(decoder.spec, part, backend, options))
        draft_spec = draft.spec if draft else None
        planned = None
        if is_first_stage:
            has_head = decoder.mtp_head is not None
            planned = plan_memory(decoder.spec, backend, options, draft_spec, stages, with_mtp_head=has_head)
        memory = pipeline.gather(planned)[0]
    return LoadedModel(registry, memory, tokenizer, sampling_defaults, draft, encoders)


def runnable_spec(options: EngineOptions, folder: Path) -> ModelSpec:
    """Read a model's spec, and refuse it if it cannot generate text with these options."""
    if task := encoder_task(folder):
        raise OnlyEncodes(options.model_name, task)
    spec = read_model_spec(folder, options.max_model_len)
    check_mla_options(spec, options.mla_options)
    if (options.max_model_len or 0) > spec.max_positions:
        raise ModelError(f"--max-model-len is {options.max_model_len}, past the model's {spec.max_positions}.")
    return spec


def wanted_tower(options: EngineOptions, folder: Path, *, weights: bool) -> TowerFiles | None:
    """Find the vision tower of the model in `folder`, unless a flag leaves it out. `weights` fetches its tensors."""
    if options.language_model_only:
        return None
    return find_tower(options.model_name, options.revision, folder, mmproj=options.mmproj, weights=weights)


def check_fit(
    options: EngineOptions, spec: ModelSpec, backend: Backend, part: ModelPart | None = None, reclaimable: int = 0
) -> None:
    """Refuse weights that are larger than the free memory, and name a quantisation under which they would fit.

    `reclaimable` bytes, which other models hold, count as free.
    """
    size = weight_bytes(spec, backend, part)
    free = free_memory(backend, options) + reclaimable
    if size <= free:
        return
    advice = "Choose a smaller model"
    for quantization in backend.quantizations:
        quantized_size = sizes_of(spec, part).bytes(quantization)
        if quantized_size < free:
            advice = f"Add --quantization {quantization}, for {quantized_size / 1e9:.1f} GB"
            break
    whose = f"one stage of {options.model_name}" if part else options.model_name
    raise ModelError(
        f"The weights of {whose} take {size / 1e9:.1f} GB, and {free / 1e9:.1f} GB of memory is free. "
        f"{advice}, or give it more memory."
    )


def _check_config(options: EngineOptions, backend: Backend, folder: Path) -> None:
    """Refuse a model that cannot run or cannot fit, from its config alone."""
    check_fit(options, runnable_spec(options, folder), backend)


def _download_part(
    options: EngineOptions, backend: Backend, pipeline: PipelineGroup, with_tokenizer: bool
) -> tuple[Path, ModelPart]:
    """Decide which layers this stage has, and fetch only the files that hold them."""
    download = partial(prepare, options.model, options.revision, tokenizer=with_tokenizer)
    with_weights = options.load_format != "dummy"
    if pipeline.count == 1:
        folder = download(weights=with_weights, check_config=partial(_check_config, options, backend))
        return folder, ModelPart.whole(runnable_spec(options, folder))

    folder = download(weights=False, check_config=partial(runnable_spec, options))
    spec = runnable_spec(options, folder)
    num_sharing = stages_sharing_memory(backend, options)
    memory = machine.total_memory(backend.device) // num_sharing
    configs, memories, commits = zip(*pipeline.gather([digest_of([spec]), memory, commit_of(folder)]), strict=True)
    if len(set(configs)) > 1 or len(set(filter(None, commits))) > 1:
        raise ModelError("The stages have different models, or commits of one. Give each the same, and a --revision.")
    part = partition_layers(spec, backend, memories, shared_memory=num_sharing == pipeline.count)[pipeline.rank]
    logger.info("Stage %d has %s.", pipeline.rank, part)
    check_fit(options, spec, backend, part)
    return download(weights=with_weights, files=partial(files_for_part, spec, part)), part


def _load_tower(options: EngineOptions, backend: Backend, folder: Path) -> VisionTower | None:
    dummy = options.load_format == "dummy"
    files = wanted_tower(options, folder, weights=not dummy)
    if files is None:
        return None
    size = tower_bytes(files.spec, backend)
    free = free_memory(backend, options)
    if size > free:
        raise ModelError(
            f"The vision tower takes {size / 1e9:.1f} GB, and the model leaves {free / 1e9:.1f} GB of memory free. "
            "Add --language-model-only, or give it more memory."
        )
    tower = VisionTower.load(files.spec, DummySource() if dummy else files.open(), backend)
    logger.info("The vision tower takes %.2f GB. --language-model-only leaves it out.", size / 1e9)
    return tower


def _sampling_defaults(options: EngineOptions, folder: Path) -> dict[str, Any]:
    if options.generation_config != "auto":
        return {}
    ranges = {name: (option.low, option.high) for name, option in SAMPLING_OPTIONS.items()}
    return read_sampling_defaults(folder, ranges)


def _load_draft_model(options: EngineOptions, backend: Backend, tokenizer: Tokenizer | None) -> Decoder:
    name = str(options.draft_model)
    dummy = options.load_format == "dummy"
    check = partial(_check_config, replace(options, model=name, max_model_len=None), backend)
    folder = prepare(name, weights=not dummy, check_config=check)
    draft_tokenizer = Tokenizer.load(folder)
    if tokenizer:
        if not draft_tokenizer:
            raise ModelError(f"The draft model {name} has no tokenizer.json to compare with {options.model_name}'s.")
        if difference := tokenizer.difference(draft_tokenizer):
            raise ModelError(
                f"The draft model {name} has another tokenizer than {options.model_name}: {difference}. "
                "Choose a draft of the same family."
            )
    draft_options = replace(options, prefill_form="absorbed", cache_write="fused")
    part = ModelPart.whole(read_model_spec(folder))
    loader = WeightLoader(backend, draft_options, Calibration(tokenizer, folder), part)
    return loader.load(folder, DummySource() if dummy else loader.open(folder))
