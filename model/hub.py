"""Finding a model's files: in a folder, in an earlier download, or on the Hugging Face hub."""

import os
import re
import sys
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from latentserve.kernels.cache_folder import cache_folder
from latentserve.model.checkpoint import INDEX_FILE, WEIGHTS_FILE, weight_files
from latentserve.model.config import ModelConfig, ModelError
from latentserve.model.fields import Fields
from latentserve.model.llama import LlamaConfig

# tokenizer.json comes last, so a download that has it has the others.
SIDE_FILES = (
    *("generation_config.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "tokenizer.json"),
)


class Unreachable(ModelError):
    """The hub did not answer."""


def is_llama(folder: Path) -> bool:
    return Fields.read(folder / "config.json").get("model_type") == "llama"


def local_folder(model: str) -> Path | None:
    """The folder that `model` names, or None if it is a hub id."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        return path
    if path.exists() or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model):
        raise ModelError(f"{model!r} is not a folder or a hub id. Give the folder that holds config.json.")
    return None


def fetch(model: str, *, weights: bool = True) -> Path:
    """A folder with the model's files. The network is used only if some are missing."""
    if folder := local_folder(model):
        return folder
    copy = _earlier_download(model, weights)
    if copy and (copy / "tokenizer.json").exists():
        return copy
    try:
        return _download(model, weights)
    except Unreachable:
        if copy:  # the model may have no tokenizer
            return copy
        raise


def _downloads() -> Path | None:
    """None leaves the place to the hub's own settings."""
    return None if os.environ.get("HF_HOME") or os.environ.get("HF_HUB_CACHE") else cache_folder() / "downloads"


def _earlier_download(repo: str, weights: bool) -> Path | None:
    try:
        config = huggingface_hub.try_to_load_from_cache(repo, "config.json", cache_dir=_downloads())
    except errors.HFValidationError as error:
        raise ModelError(f"{repo!r} is not a folder or a hub id: {error}") from error
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    return folder if not weights or all(path.exists() for path in weight_files(folder)) else None


def _download(repo: str, weights: bool) -> Path:
    """File by file, since some mirrors cannot list a repository."""
    if not os.environ.get("HF_HOME"):  # the hub's transfer library keeps files of its own
        os.environ.setdefault("HF_XET_CACHE", str(cache_folder() / "xet"))
    config = _download_file(repo, "config.json")
    if config is None:
        raise ModelError(f"{repo} is not a folder here, and the hub has no config.json for it. Check the name.")
    folder = config.parent
    (LlamaConfig if is_llama(folder) else ModelConfig).read(folder)  # refuse now, and not gigabytes later
    print(f"Downloading {repo} to {folder}", file=sys.stderr)
    for name in SIDE_FILES:
        _download_file(repo, name)
    if weights and not _download_file(repo, WEIGHTS_FILE):
        if not _download_file(repo, INDEX_FILE):
            raise ModelError(f"{repo} has no {WEIGHTS_FILE} or {INDEX_FILE}. Weights are read only from safetensors.")
        for shard in weight_files(folder):
            _download_file(repo, shard.name)
    return folder


def _download_file(repo: str, name: str) -> Path | None:
    """None if the repository has no such file."""
    try:
        return Path(huggingface_hub.hf_hub_download(repo, name, cache_dir=_downloads()))
    except errors.LocalEntryNotFoundError as error:
        cause = error.__cause__
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
            return None  # a mirror's plain 404, which the hub's client takes for an outage
        raise Unreachable(
            f"Cannot get {repo} from the hub, and there is no copy here. "
            "Check the name and connect once to download it, or give the folder of a checkpoint."
        ) from error
    except errors.EntryNotFoundError:
        return None
    except errors.RepositoryNotFoundError as error:
        raise ModelError(
            f"{repo} is not a folder here, or an open model on the hub. Check the name, or set HF_TOKEN."
        ) from error
    except Exception as error:  # the hub's versions use different HTTP libraries, whose errors share no other base
        raise ModelError(
            f"Cannot download {name} of {repo} ({' '.join(str(error).split())}). "
            "Check the network, and that LATENTSERVE_CACHE_DIR is a writable folder with room."
        ) from error
