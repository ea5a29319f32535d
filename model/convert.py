"""Writing a Llama checkpoint out as a stock `deepseek_v3` one. The folder appears whole, or not at all."""

import json
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from latentserve.model.adapter import Adapter
from latentserve.model.checkpoint import Checkpoint
from latentserve.model.config import ModelError
from latentserve.model.fetch import SIDE_FILES, fetch
from latentserve.model.llama import LlamaConfig, mla_config, mla_weights
from latentserve.model.tokenizer import MORE_TEMPLATES
from latentserve.model.weight_files import WEIGHTS_FILE

PARTIAL = ".partial"  # ends the name of a folder that is still being written


def convert(
    source: str,
    out: Path,
    revision: str | None = None,
    *,
    weights: bool = True,
    adapter: Adapter | None = None,
    durable: bool = True,
) -> None:
    """`source` is a folder or a hub id. Without `weights`, only the config and the tokenizer are written."""
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise ModelError(f"{out} exists and is not an empty folder. Remove it, or choose another.")
        folder = fetch(source, revision, weights=weights, vet=LlamaConfig.read)
        config = LlamaConfig.read(folder)
        with _staged(out.resolve(), durable) as staging:
            (staging / "config.json").write_text(json.dumps(mla_config(config), indent=2) + "\n")
            copy_side_files(folder, staging)
            if weights:
                _write_weights(config, Checkpoint(folder, adapter=adapter), staging / WEIGHTS_FILE)
                shutil.copymode(staging / "config.json", staging / WEIGHTS_FILE)  # safetensors ignores the umask
    except (OSError, SafetensorError) as error:
        raise ModelError(f"Cannot write {out} ({error}). Choose a writable place with room.") from error


def copy_side_files(source: Path, out: Path) -> None:
    """The tokenizer, the templates and the generation config, where `out` lacks them."""
    for path in (*map(source.joinpath, SIDE_FILES), *source.glob(f"{MORE_TEMPLATES}/*.jinja")):
        if path.exists() and not (target := out / path.relative_to(source)).exists():
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)


def _write_weights(config: LlamaConfig, checkpoint: Checkpoint, path: Path) -> None:
    table = config.fields.integer("vocab_size"), config.hidden_size
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": table[1:]}
    if "lm_head.weight" in checkpoint or not config.fields.flag("tie_word_embeddings"):
        shapes["lm_head.weight"] = table
    tensors = {name: checkpoint.tensor(name, *shape) for name, shape in shapes.items()}
    print(f"Converting {config.num_layers} layers to MLA ", end="", file=sys.stderr, flush=True)
    try:
        for layer in range(config.num_layers):
            tensors |= mla_weights(config, checkpoint, layer)
            print(".", end="", file=sys.stderr, flush=True)
    finally:
        print(file=sys.stderr)
    checkpoint.refuse_unread(config.num_layers)
    save_file(tensors, path, metadata={"format": "pt"})


@contextmanager
def _staged(out: Path, durable: bool) -> Iterator[Path]:
    """A folder beside `out` that takes its name once it is whole and, if `durable`, on the disk."""
    staging = out.with_name(f"{out.name}.{uuid.uuid4().hex}{PARTIAL}")
    staging.mkdir(parents=True)
    try:
        yield staging
        for path in filter(Path.is_file, staging.rglob("*") if durable else ()):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        staging.rename(out)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
