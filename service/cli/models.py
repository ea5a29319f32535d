"""`pull`, `list`, `rm` and `serve --dry-run`: what a model takes on disk and in memory."""

import sys
from functools import partial
from itertools import groupby
from typing import NamedTuple

import typer

from latentserve.kernels.progress import PROGRESS
from latentserve.model.loader import store
from latentserve.model.loader.names import DEFAULT_MODEL, DEFAULT_SOURCE
from latentserve.model.loader.prepare import prepare, prepare_tokenizer
from latentserve.model.spec import ModelSpec
from latentserve.model.vision.spec import VisionSpec
from latentserve.model.vision.tower import tower_bytes
from latentserve.service.cli.process import load_engines
from latentserve.service.cli.tables import print_table
from latentserve.service.engine.embedder import prepare_encoder, wanted_encoders
from latentserve.service.engine.kv_cache.page_pool import PAGE_SIZE
from latentserve.service.engine.memory_plan import (
    free_memory,
    mtp_weight_bytes,
    partition_layers,
    plan_memory,
    stage_memory,
    stages_sharing_memory,
    weight_bytes,
)
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.weights.loading import OnlyEncodes, backend_for, check_fit, runnable_spec, wanted_tower
from latentserve.service.engine.weights.mtp import mtp_obstacle, wants_mtp_head


class PreparedModels(NamedTuple):
    """What the configs say of all that a server would load."""

    specs: list[ModelSpec]  # the model's, then any draft model's, then any encoders'
    vision: VisionSpec | None


def pull(options: EngineOptions) -> None:
    """Download and prepare a model. It need not fit this machine's memory, unless it is to be calibrated for int4."""
    if options.quantization == "int4":
        load_engines(options)
    else:
        with PROGRESS:
            _prepare_models(options, weights=options.load_format != "dummy")
            if options.tokenizer:
                prepare_tokenizer(options.tokenizer)
    print(f"{options.model_name} is ready, and will start with no network.")


def list_models() -> None:
    rows = []
    for model, entries in groupby(store.entries(), key=lambda entry: entry.model):
        stored = list(entries)
        rows.append((model, ", ".join(map(_describe_entry, stored)), _size(sum(entry.bytes for entry in stored))))
    if rows:
        print_table("Models on disk", ("Model", "Stored", "In all"), rows, labels=2)
    else:
        print("No model is stored. latentserve pull MODEL downloads one.")


def remove(model: str, shared_too: bool) -> None:
    """Remove what is stored for a model. Files in the hub's shared cache go only with `shared_too`, or after asking."""
    entries = store.entries_for(model)
    if not entries:
        raise ValueError(f"Nothing is stored for {model}. latentserve list names what is.")
    for entry in entries:
        what = f"the {entry.kind} of {entry.model} ({_size(entry.bytes)})"
        if entry.kind != store.SHARED or shared_too or _user_confirms(f"Other programs may use {what}. Remove it?"):
            entry.remove()
            print(f"Removed {what}.")
        else:
            print(f"Kept {what}. --yes removes it too.")
    if model == DEFAULT_MODEL and store.entries_for(DEFAULT_SOURCE):
        print(f"It was converted from {DEFAULT_SOURCE}, which is still stored under that name.")


def dry_run(options: EngineOptions) -> None:
    """Print the memory that serving would take, from the configs alone. Pipeline stages are assumed to be alike."""
    backend = backend_for(options)
    (spec, *other_specs), vision = _prepare_models(options, weights=False)
    shared_memory = stages_sharing_memory(backend, options) == options.stages
    parts = partition_layers(spec, backend, [1] * options.stages, shared_memory=shared_memory)
    is_pipeline = len(parts) > 1
    free_per_stage = free_memory(backend, options)

    # The draft model and the encoders are in the first stage, which is the one with the embedding.
    other_bytes = sum(weight_bytes(other, backend) for other in other_specs)
    weights = [weight_bytes(spec, backend, part) + (other_bytes if part.has_embedding else 0) for part in parts]
    rows = {f"Weights of {part}" if is_pipeline else "Weights": size for part, size in zip(parts, weights, strict=True)}
    if vision:
        rows["Vision tower, unless --language-model-only"] = tower_bytes(vision, backend)
        weights[0] += tower_bytes(vision, backend)
    weights_fit = max(weights) <= free_per_stage
    title = options.model_name
    if weights_fit or not is_pipeline:
        check_fit(options, spec, backend, parts[0] if is_pipeline else None)
        with_mtp_head = wants_mtp_head(spec, options)
        with_mtp_head = with_mtp_head and not mtp_obstacle(spec, backend, options, free_per_stage - weights[0])
        if with_mtp_head:
            head_bytes = mtp_weight_bytes(spec, backend)
            rows["MTP head, if the files have one"] = head_bytes
            weights[0] += head_bytes
        stages = [stage_memory(spec, part, backend, options, size) for part, size in zip(parts, weights, strict=True)]
        draft_spec = other_specs[0] if options.draft_model else None
        plan = plan_memory(spec, backend, options, draft_spec, stages, with_mtp_head=with_mtp_head)
        rows[f"Cache, once its {plan.pages.full * PAGE_SIZE:,} tokens are in use"] = plan.cache_bytes
        if plan.state_bytes:
            rows["States and their snapshots"] = plan.state_bytes
        title += f", with a context of {plan.limits.max_model_len:,} tokens"

    total = sum(rows.values())
    free = free_per_stage * len(parts)
    where = f"{options.nnodes} machines like this one" if options.nnodes > 1 else f"the {backend.device.type}"
    rows |= {"Together": total, f"Free on {where}": free}
    print_table(title, ("", "Memory"), ((name, _size(size)) for name, size in rows.items()))
    if total > free or not weights_fit:
        raise ValueError("That is more than is free. Lower --kv-cache-tokens, or give it more memory.")


def _prepare_models(options: EngineOptions, *, weights: bool) -> PreparedModels:
    """Download and prepare the model with its vision tower, any draft model and any encoders."""
    spec, vision = _prepare_model(options, weights)
    specs = [spec]
    if options.draft_model:
        draft_spec, _ = _prepare_model(EngineOptions(options.draft_model, language_model_only=True), weights)
        specs.append(draft_spec)
    for task, name in wanted_encoders(options).items():
        _, encoder_spec = prepare_encoder(name, task, weights=weights)
        specs.append(encoder_spec.model)
    return PreparedModels(specs, vision)


def _prepare_model(options: EngineOptions, weights: bool) -> tuple[ModelSpec, VisionSpec | None]:
    read_spec = partial(runnable_spec, options)
    try:
        folder = prepare(
            options.model, options.revision, weights=weights, tokenizer=not options.tokenizer, check_config=read_spec
        )
        spec = read_spec(folder)
    except OnlyEncodes as error:
        _, encoder_spec = prepare_encoder(options.model_name, error.task, options.revision, weights=weights)
        return encoder_spec.model, None
    tower = wanted_tower(options, folder, weights=weights)
    return spec, tower.spec if tower else None


def _describe_entry(entry: store.Entry) -> str:
    types = f" ({', '.join(entry.gguf_types)})" if entry.gguf_types else ""
    return f"{entry.kind} {_size(entry.bytes)}{types}"


def _user_confirms(question: str) -> bool:
    return bool(sys.stdin and sys.stdin.isatty()) and typer.confirm(question)


def _size(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"
