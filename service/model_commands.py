"""`pull`, `list`, `rm` and `serve --dry-run`: what a model takes on disk and in memory."""

import sys
from functools import partial
from itertools import groupby
from pathlib import Path

import typer

from latentserve.kernels.progress import PROGRESS
from latentserve.model.sources import store
from latentserve.model.sources.fetch import fetch_tokenizer
from latentserve.model.sources.prepare import prepare
from latentserve.model.spec import ModelSpec
from latentserve.service.engine import machine
from latentserve.service.engine.loading import backend_for, check_fit, runnable
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.sizing import PAGE_SIZE, room_for, weight_bytes
from latentserve.service.process import load_engine
from latentserve.service.tables import print_table


def pull(options: EngineOptions) -> None:
    """The model need not fit this machine, unless it is to be calibrated here."""
    if options.quantization == "int4":
        load_engine(options)
    else:
        with PROGRESS:
            _prepared(options, weights=options.load_format != "dummy")
            if options.tokenizer:
                fetch_tokenizer(options.tokenizer)
    print(f"{options.model} is ready, and will start with no network.")


def list_models() -> None:
    rows = []
    for model, entries in groupby(store.entries(), key=lambda entry: entry.model):
        sizes = [(entry.kind, entry.bytes) for entry in entries]
        parts = ", ".join(f"{kind} {_size(size)}" for kind, size in sizes)
        rows.append((model, parts, _size(sum(size for _, size in sizes))))
    if rows:
        print_table("Models on disk", ("Model", "Stored", "In all"), rows, labels=2)
    else:
        print("No model is stored. latentserve pull MODEL downloads one.")


def remove(model: str, shared_too: bool) -> None:
    names = model.removesuffix("/"), str(Path(model).expanduser().resolve())
    if not (entries := [entry for entry in store.entries() if entry.model in names]):
        raise ValueError(f"Nothing is stored for {model}. latentserve list names what is.")
    for entry in entries:
        what = f"the {entry.kind} of {entry.model} ({_size(entry.bytes)})"
        if entry.kind != store.SHARED or shared_too or _agrees(f"Other programs may use {what}. Remove it?"):
            entry.remove()
            print(f"Removed {what}.")
        else:
            print(f"Kept {what}. --yes removes it too.")


def dry_run(options: EngineOptions) -> None:
    backend, specs = backend_for(options), _prepared(options, weights=False)
    check_fit(options.model, specs[0], backend)
    weights, free = sum(weight_bytes(spec, backend) for spec in specs), machine.free_memory(backend.device)
    room = room_for(specs[0], backend, options, specs[1] if options.draft_model else None, unloaded=weights)
    tokens = room.pages.full * PAGE_SIZE
    rows = {"Weights": weights, f"Cache, once its {tokens:,} tokens are in use": room.cache_bytes}
    rows |= {"States and their snapshots": room.state_bytes} if room.state_bytes else {}
    rows |= {"Together": (together := sum(rows.values())), f"Free on the {backend.device.type}": free}
    title = f"{options.model}, with a context of {room.limits.context:,} tokens"
    print_table(title, ("", "Memory"), ((name, _size(size)) for name, size in rows.items()))
    if together > free:
        raise ValueError("That is more than is free. Lower --kv-cache-tokens, or give it more memory.")


def _prepared(options: EngineOptions, *, weights: bool) -> list[ModelSpec]:
    """The model, and any draft."""
    wanted = [options, *([EngineOptions(options.draft_model)] if options.draft_model else [])]
    return [
        runnable(
            own,
            prepare(own.model, own.revision, weights=weights, tokenizer=not own.tokenizer, vet=partial(runnable, own)),
        )
        for own in wanted
    ]


def _agrees(question: str) -> bool:
    return bool(sys.stdin and sys.stdin.isatty()) and typer.confirm(question)


def _size(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"
