"""Resolving the name of a model or a tokenizer, be it a folder, a GGUF file or a hub id, to a local folder."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from latentserve.model.chat.tokenizer import TEMPLATE_FILE, TEMPLATES_FOLDER, VOCABULARY_FILES
from latentserve.model.config import Config
from latentserve.model.errors import ModelError
from latentserve.model.gguf.header import shard_names
from latentserve.model.loader import gguf
from latentserve.model.loader.hub import Snapshot
from latentserve.model.loader.names import HOW_TO_NAME
from latentserve.model.quantization.config import MODELOPT_FILE
from latentserve.model.weights.files import FileSelector, weight_files

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", TEMPLATE_FILE)
ADAPTER_FILE = "adapter_config.json"  # peft's
MODULES_FILE = "modules.json"  # sentence-transformers'
# The optional files that are downloaded along with config.json and the weights.
SIDE_FILES = ("generation_config.json", *TOKENIZER_FILES, MODULES_FILE)
HUB_ID = r"(\w[\w.-]*/)?\w[\w.-]*"

ConfigCheck = Callable[[Path], object]  # reads a folder's config, and raises if the model cannot be served


def local_folder(name: str, revision: str | None = None) -> Path | None:
    """Return the folder that `name` stands for, or None if it is a hub id."""
    path = Path(os.path.expanduser(name))
    if name and path.is_dir():
        if revision:
            raise ModelError(f"--revision is for a model on the hub, and {name} is a folder. Leave it out.")
        return path
    if path.exists() or not re.fullmatch(HUB_ID, name):
        raise _not_a_name(name)
    return None


def fetch(
    model: str,
    revision: str | None = None,
    *,
    weights: bool = True,
    tokenizer: bool = True,
    check_config: ConfigCheck = lambda _: None,
    files: FileSelector = weight_files,
) -> Path:
    """Return a folder with the model's files, downloading only those that are missing.

    The weights, or those that `files` selects, are downloaded only once `check_config` has passed. `tokenizer` says
    whether the model's own tokenizer is needed.
    """
    if file := _gguf_file(model, revision, download=weights):
        folder = gguf.folder_for(file, tokenizer=tokenizer)
        check_config(folder)
        return folder
    if local := local_folder(model, revision):
        if not (local / "config.json").exists():
            raise _not_a_model(model, local)
        check_config(local)
        return local
    snapshot = _cached(model, revision, files if weights else None) or Snapshot.begin(model, revision, "config.json")
    if not snapshot:
        adapter = Snapshot.begin(model, revision, ADAPTER_FILE)
        raise _not_a_model(model, adapter.folder if adapter else None)
    if not snapshot.has_weights():
        snapshot.get_optional([MODELOPT_FILE])
    check_config(snapshot.folder)
    _get_side_files(snapshot, SIDE_FILES)
    if weights:
        if not snapshot.has_weights(files):
            snapshot.get_weights(files)
        snapshot.repair(files(snapshot.folder))
    return snapshot.folder


def _cached(repo: str, revision: str | None, files: FileSelector | None) -> Snapshot | None:
    """Return the first local copy of a repository that has its config, and the weights in `files`."""
    for snapshot in Snapshot.cached(repo, revision, "config.json"):
        snapshot.repair_small_files()
        if files is None or snapshot.has_weights(files):
            return snapshot
    return None


def _gguf_file(model: str, revision: str | None, *, download: bool) -> Path | None:
    """Return the GGUF file that `model` means, as FILE, FOLDER, FOLDER:TYPE or OWNER/REPO:TYPE, if it means one."""
    path = Path(os.path.expanduser(model))
    where, _, wanted = model.rpartition(":")
    is_missing_file = not where and model.lower().endswith(".gguf") and not path.exists()
    if path.is_file() or is_missing_file:
        if revision:
            raise ModelError(f"--revision is for a model on the hub, and {model} is a file. Leave it out.")
        return path if path.suffix.lower() == ".gguf" or _has_gguf_magic(path) else None
    if path.is_dir():
        if (path / "config.json").exists() or not gguf.models_in(path):
            return None
        return gguf.choose_in_folder(local_folder(model, revision) or path, None)
    if not where or not wanted:
        return None
    if folder := local_folder(where, revision):
        return gguf.choose_in_folder(folder, wanted)
    if "/" not in where:  # as in Ollama's NAME:TAG
        raise _not_a_name(model)
    file = gguf.choose_on_hub(where, wanted, revision, download=download)
    for snapshot in Snapshot.local_copies(where, revision):
        if download and file.is_relative_to(snapshot.folder):
            snapshot.repair(map(file.with_name, shard_names(file.name)))
    return file


def _has_gguf_magic(path: Path) -> bool:
    """Return whether a file starts as a GGUF file does. Ollama names its files by their digests, with no suffix."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False


def fetch_tokenizer(name: str) -> Path:
    """Return a folder with the tokenizer of a folder or a hub id, which need hold no model."""
    if folder := local_folder(name):
        if _has_vocabulary(folder):
            return folder
    else:
        cached = (snapshot for anchor in VOCABULARY_FILES for snapshot in Snapshot.cached(name, None, anchor))
        downloaded = (Snapshot.begin(name, None, anchor) for anchor in VOCABULARY_FILES)
        if snapshot := next(cached, None) or next(filter(None, downloaded), None):
            _get_side_files(snapshot, TOKENIZER_FILES)
            return snapshot.folder
    wanted = " or ".join(VOCABULARY_FILES)
    raise ModelError(f"--tokenizer is {name}, which has no {wanted}. Give a folder or a hub id that has one.")


def fetch_beside(model: str, folder: Path, names: Iterable[str]) -> None:
    """Download more of a model's files, if it has them, into the folder that `fetch` returned."""
    if not local_folder(model):
        Snapshot(model, folder).get_optional(names)


def _get_side_files(snapshot: Snapshot, names: tuple[str, ...]) -> None:
    snapshot.get_optional(names)
    if not _has_vocabulary(snapshot.folder):
        snapshot.get_optional(VOCABULARY_FILES[1:])
    if (snapshot.folder / TEMPLATE_FILE).exists():  # transformers saves further templates only beside this one
        snapshot.get_optional([f"{TEMPLATES_FOLDER}/tool_use.jinja"])
    snapshot.repair_small_files()


def _has_vocabulary(folder: Path) -> bool:
    return any((folder / name).exists() for name in VOCABULARY_FILES)


def _not_a_name(name: str) -> ModelError:
    return ModelError(f"{name!r} is not a folder, a GGUF file or a hub id. {HOW_TO_NAME}")


def _not_a_model(model: str, folder: Path | None) -> ModelError:
    if folder and (folder / ADAPTER_FILE).exists():
        base = Config.read(folder / ADAPTER_FILE).get("base_model_name_or_path", "its base model")
        return ModelError(f"{model} is a peft adapter. Serve {base}, with the adapter's folder as --lora.")
    if "gguf" in model.lower() and not folder:
        return ModelError(
            f"{model} has no config.json. To choose one of its GGUF files, write {model}:Q4_K_M or the like."
        )
    return ModelError(f"{model} has no config.json. Check the name, and any --revision. {HOW_TO_NAME}")
