"""Writing a Llama checkpoint out as a stock `deepseek_v3` one. The folder appears whole, or not at all."""

import json
import shutil
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from latentserve.kernels.progress import tracked
from latentserve.kernels.staging import staged
from latentserve.model.chat.tokenizer import MORE_TEMPLATES, VOCABULARY_FILES
from latentserve.model.errors import ModelError
from latentserve.model.loader.checkpoint import Checkpoint
from latentserve.model.loader.fetch import SIDE_FILES, fetch
from latentserve.model.loader.llama_to_mla import LlamaConfig, mla_config, mla_weights
from latentserve.model.weights.files import WEIGHTS_FILE, ChangeGuard


def convert(source: str, out: Path, revision: str | None = None, *, weights: bool = True) -> None:
    """`source` is a folder or a hub id. Without `weights`, only the config and the tokenizer are written."""
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise ModelError(f"{out} exists and is not an empty folder. Remove it, or choose another.")
        folder = fetch(source, revision, weights=weights, vet=LlamaConfig.read)
        with staged(out.resolve(), durable=True) as staging, ChangeGuard(folder):
            config = LlamaConfig.read(folder)
            staging.mkdir()
            (staging / "config.json").write_text(json.dumps(mla_config(config), indent=2) + "\n")
            copy_side_files(folder, staging)
            if weights:
                _write_weights(config, Checkpoint(folder), staging / WEIGHTS_FILE)
                shutil.copymode(staging / "config.json", staging / WEIGHTS_FILE)  # safetensors ignores the umask
    except (OSError, SafetensorError) as error:
        raise ModelError(f"Cannot write {out} ({error}). Choose a writable place with room.") from error


def copy_side_files(source: Path, out: Path) -> None:
    """The tokenizer, the templates and the generation config, where `out` lacks them."""
    for path in (*map(source.joinpath, SIDE_FILES + VOCABULARY_FILES), *source.glob(f"{MORE_TEMPLATES}/*.jinja")):
        if path.exists() and not (target := out / path.relative_to(source)).exists():
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)


def _write_weights(config: LlamaConfig, checkpoint: Checkpoint, path: Path) -> None:
    table = config.fields.integer("vocab_size"), config.hidden_size
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": table[1:]}
    if "lm_head.weight" in checkpoint or not config.fields.flag("tie_word_embeddings"):
        shapes["lm_head.weight"] = table
    tensors = {name: checkpoint.tensor(name, *shape) for name, shape in shapes.items()}
    for layer in tracked(range(config.num_layers), "Converting the layers to MLA"):
        tensors |= mla_weights(config, checkpoint, layer)
    checkpoint.finish()
    save_file(tensors, path, metadata={"format": "pt"})
