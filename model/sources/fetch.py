"""From what the user names, a folder or a hub id, to a folder with a model's files, or a tokenizer's."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from latentserve.model.chat.tokenizer import MORE_TEMPLATES, TEMPLATE_FILE
from latentserve.model.fields import Fields, ModelError
from latentserve.model.sources.hub import Snapshot
from latentserve.model.weights.adapter import CONFIG_FILE as ADAPTER_FILE

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", TEMPLATE_FILE)
SIDE_FILES = ("generation_config.json", *TOKENIZER_FILES)
NOT_GGUF = "latentserve does not read GGUF. Give the model that it was made from, with --quantization if need be."

Vet = Callable[[Path], object]  # it reads a folder's config, and raises if the model is of no use


def local_folder(name: str, revision: str | None = None) -> Path | None:
    """The folder that `name` stands for, or None if it is a hub id."""
    path = Path(os.path.expanduser(name))
    if name and path.is_dir():
        if revision:
            raise ModelError(f"--revision is for a model on the hub, and {name} is a folder. Leave it out.")
        return path
    if re.search(r"\.gguf$|gguf:\w+$", name, re.IGNORECASE):
        raise ModelError(f"{name} is a GGUF file. {NOT_GGUF}")
    if path.exists() or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise ModelError(f"{name!r} is not a folder or a hub id. Give the folder that holds the model's files.")
    return None


def fetch(model: str, revision: str | None = None, *, weights: bool = True, vet: Vet = lambda _: None) -> Path:
    """The network is used only for files that are missing, and for weights only once `vet` has passed."""
    if folder := local_folder(model, revision):
        if not (folder / "config.json").exists():
            raise _not_a_model(model, folder, is_gguf=any(folder.glob("*.gguf")))
        vet(folder)
        return folder
    copies = (copy.repaired(weights=weights) for copy in Snapshot.cached(model, revision, "config.json"))
    usable = (copy for copy in copies if not weights or copy.has_weights)
    if not (snapshot := next(usable, None) or Snapshot.begin(model, revision, "config.json")):
        adapter = Snapshot.begin(model, revision, ADAPTER_FILE)
        raise _not_a_model(model, adapter.folder if adapter else None, is_gguf="gguf" in model.lower())
    vet(snapshot.folder)
    _get_side_files(snapshot, SIDE_FILES)
    if weights and not snapshot.has_weights:
        snapshot.get_weights()
    return snapshot.folder


def fetch_tokenizer(name: str) -> Path:
    anchor = TOKENIZER_FILES[0]
    if folder := local_folder(name):
        if (folder / anchor).exists():
            return folder
    elif snapshot := next(iter(Snapshot.cached(name, None, anchor)), None) or Snapshot.begin(name, None, anchor):
        _get_side_files(snapshot.repaired(weights=False), TOKENIZER_FILES)
        return snapshot.folder
    raise ModelError(f"--tokenizer is {name}, which has no {anchor}. Give a folder or a hub id that has one.")


def _get_side_files(snapshot: Snapshot, names: tuple[str, ...]) -> None:
    snapshot.get_optional(names)
    if (snapshot.folder / TEMPLATE_FILE).exists():  # transformers writes the others only beside it
        snapshot.get_optional([f"{MORE_TEMPLATES}/tool_use.jinja"])


def _not_a_model(model: str, folder: Path | None, *, is_gguf: bool) -> ModelError:
    if folder and (folder / ADAPTER_FILE).exists():
        base = Fields.read(folder / ADAPTER_FILE).get("base_model_name_or_path", "its base model")
        return ModelError(f"{model} is a peft adapter. Serve {base}, with the adapter's folder as --lora.")
    if is_gguf:
        return ModelError(f"{model} holds GGUF files. {NOT_GGUF}")
    return ModelError(f"{model} has no config.json. Check the name, and any --revision, or give a checkpoint's folder.")
