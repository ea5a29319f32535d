"""`pull`, `list`, `rm` and `serve --dry-run`: what a model takes on disk and in memory."""

import sys
from itertools import groupby

import typer

from latentserve.kernels.progress import PROGRESS
from latentserve.model.loader import store
from latentserve.model.loader.names import DEFAULT_MODEL, DEFAULT_SOURCE
from latentserve.model.loader.prepare import is_default
from latentserve.service.cli.process import load_engines
from latentserve.service.cli.tables import print_table
from latentserve.service.engine.embedder import wanted_encoders
from latentserve.service.engine.footprint import WeightSizes, plan_before_loading
from latentserve.service.engine.kv_cache.page_pool import PAGE_SIZE
from latentserve.service.engine.memory_plan import free_memory, partition_layers, stages_sharing_memory
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.preparation import prepare_model
from latentserve.service.engine.pulled import forget_pulls, record_pull
from latentserve.service.engine.weights.loading import backend_for


def pull(options: EngineOptions) -> None:
    """Download and prepare a model. It need not fit this machine's memory, unless it is to be calibrated for int4."""
    has_weights = options.load_format != "dummy"
    if options.quantization == "int4":
        load_engines(options)
    else:
        with PROGRESS:
            prepare_model(options, weights=has_weights)
    if has_weights:
        if not is_default(options.model):  # which a bare serve has anyway
            record_pull(options)
        for encoder in wanted_encoders(options).values():
            record_pull(EngineOptions(encoder))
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
    forgotten = forget_pulls(model)
    if not entries and not forgotten:
        raise ValueError(f"Nothing is stored for {model}. latentserve list names what is.")
    for name in forgotten:
        print(f"latentserve serve no longer offers {name}.")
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
    model = prepare_model(options, weights=False, tokenizer=False)
    shared_memory = stages_sharing_memory(backend, options) == options.stages
    parts = partition_layers(model.spec, backend, [1] * options.stages, shared_memory=shared_memory)
    is_pipeline = len(parts) > 1
    free_per_stage = free_memory(backend, options)

    weights = WeightSizes.of(model, backend, parts)
    labels = [f"Weights of {part}" for part in parts] if is_pipeline else ["Weights"]
    rows = dict(zip(labels, weights.by_stage, strict=True))
    if weights.tower:
        rows["Vision tower, unless --language-model-only"] = weights.tower
    weights_fit = max(weights.with_tower) <= free_per_stage
    title = options.model_name
    if weights_fit or not is_pipeline:
        plan, head_bytes = plan_before_loading(model, backend, options, parts)
        if head_bytes:
            rows["MTP head, if the files have one"] = head_bytes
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


def _describe_entry(entry: store.Entry) -> str:
    types = f" ({', '.join(entry.gguf_types)})" if entry.gguf_types else ""
    return f"{entry.kind} {_size(entry.bytes)}{types}"


def _user_confirms(question: str) -> bool:
    return bool(sys.stdin and sys.stdin.isatty()) and typer.confirm(question)


def _size(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"
