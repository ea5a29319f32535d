"""`pull`, `list`, `rm` and `serve --dry-run`: what a model takes on disk and in memory."""

import sys
from functools import partial
from itertools import groupby

import typer

from latentserve.kernels.progress import PROGRESS
from latentserve.model.loader import store
from latentserve.model.loader.names import DEFAULT_MODEL, DEFAULT_SOURCE
from latentserve.model.loader.prepare import prepare, prepare_tokenizer
from latentserve.model.spec import ModelSpec
from latentserve.service.cli.process import load_engines
from latentserve.service.cli.tables import print_table
from latentserve.service.engine.embedder import prepare_encoder, wanted_encoders
from latentserve.service.engine.kv_cache.page_pool import PAGE_SIZE
from latentserve.service.engine.memory_plan import (
    free_memory,
    partition_layers,
    plan_memory,
    stage_memory,
    stages_sharing_memory,
    weight_bytes,
)
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.weights.loading import OnlyEncodes, backend_for, check_fit, runnable_spec


def pull(options: EngineOptions) -> None:
    """The model need not fit this machine, unless it is to be calibrated here."""
    if options.quantization == "int4":
        load_engines(options)
    else:
        with PROGRESS:
            _prepared(options, weights=options.load_format != "dummy")
            if options.tokenizer:
                prepare_tokenizer(options.tokenizer)
    print(f"{options.model_name} is ready, and will start with no network.")


def list_models() -> None:
    rows = []
    for model, entries in groupby(store.entries(), key=lambda entry: entry.model):
        stored = list(entries)
        rows.append((model, ", ".join(map(_described, stored)), _size(sum(entry.bytes for entry in stored))))
    if rows:
        print_table("Models on disk", ("Model", "Stored", "In all"), rows, labels=2)
    else:
        print("No model is stored. latentserve pull MODEL downloads one.")


def remove(model: str, shared_too: bool) -> None:
    if not (entries := store.entries_for(model)):
        raise ValueError(f"Nothing is stored for {model}. latentserve list names what is.")
    for entry in entries:
        what = f"the {entry.kind} of {entry.model} ({_size(entry.bytes)})"
        if entry.kind != store.SHARED or shared_too or _agrees(f"Other programs may use {what}. Remove it?"):
            entry.remove()
            print(f"Removed {what}.")
        else:
            print(f"Kept {what}. --yes removes it too.")
    if model == DEFAULT_MODEL and store.entries_for(DEFAULT_SOURCE):
        print(f"It was converted from {DEFAULT_SOURCE}, which is still stored under that name.")


def dry_run(options: EngineOptions) -> None:
    """Stages are taken to have equal memory."""
    backend, (spec, *others) = backend_for(options), _prepared(options, weights=False)
    parts = partition_layers(
        spec, backend, [1] * options.stages, shared_memory=stages_sharing_memory(backend, options) == options.stages
    )
    free = free_memory(backend, options)
    beside = sum(weight_bytes(other, backend) for other in others)
    weights = [weight_bytes(spec, backend, part) + beside * part.has_embedding for part in parts]
    names = [f"Weights of {part}" if parts[1:] else "Weights" for part in parts]
    rows, title = dict(zip(names, weights, strict=True)), options.model_name
    if max(weights) <= free or not parts[1:]:
        check_fit(options, spec, backend, parts[0] if parts[1:] else None)
        spares = [stage_memory(spec, part, backend, options, own) for part, own in zip(parts, weights, strict=True)]
        room = plan_memory(spec, backend, options, others[0] if options.draft_model else None, spares)
        rows |= {f"Cache, once its {room.pages.full * PAGE_SIZE:,} tokens are in use": room.cache_bytes}
        rows |= {"States and their snapshots": room.state_bytes} if room.state_bytes else {}
        title += f", with a context of {room.limits.max_model_len:,} tokens"
    where = f"{options.nnodes} machines like this one" if options.nnodes > 1 else f"the {backend.device.type}"
    rows |= {"Together": (together := sum(rows.values())), f"Free on {where}": free * len(parts)}
    print_table(title, ("", "Memory"), ((name, _size(size)) for name, size in rows.items()))
    if together > free * len(parts) or max(weights) > free:
        raise ValueError("That is more than is free. Lower --kv-cache-tokens, or give it more memory.")


def _prepared(options: EngineOptions, *, weights: bool) -> list[ModelSpec]:
    """The model, any draft, and any encoders."""
    specs = []
    for own in (options, *([EngineOptions(options.draft_model)] if options.draft_model else [])):
        try:
            vet = partial(runnable_spec, own)
            specs.append(vet(prepare(own.model, own.revision, weights=weights, tokenizer=not own.tokenizer, vet=vet)))
        except OnlyEncodes as error:
            specs.append(prepare_encoder(own.model_name, error.task, own.revision, weights=weights)[1].model)
    wanted = wanted_encoders(options).items()
    return specs + [prepare_encoder(name, kind, weights=weights)[1].model for kind, name in wanted]


def _described(entry: store.Entry) -> str:
    types = f" ({', '.join(entry.gguf_types)})" if entry.gguf_types else ""
    return f"{entry.kind} {_size(entry.bytes)}{types}"


def _agrees(question: str) -> bool:
    return bool(sys.stdin and sys.stdin.isatty()) and typer.confirm(question)


def _size(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"
