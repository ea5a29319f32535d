"""The files that hold a checkpoint's weights: which they are, and reading one tensor from them."""

import functools
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from latentserve.model.fields import DamagedFile, Fields, ModelError

WEIGHTS_FILE = "model.safetensors"
FIRST_FILES = (WEIGHTS_FILE, f"{WEIGHTS_FILE}.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


class WeightFile(NamedTuple):
    names: list[str]
    mapped: Callable[[str], Tensor]  # a tensor whose memory is the file's


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold a folder's weights."""
    first = next((folder / name for name in FIRST_FILES if (folder / name).exists()), folder / WEIGHTS_FILE)
    if first.suffix != ".json":
        return [first]
    index = Fields.read(first)
    names = index.section("weight_map").values.values()
    if not names or any(not isinstance(name, str) or Path(name).name != name for name in names):
        raise index.refusal("weight_map", "must give each weight the name of a file in the same folder")
    return [folder / name for name in sorted(set(names))]


def open_weights(path: Path) -> WeightFile:
    if not path.is_file():
        raise ModelError(f"{path.parent} lacks {path.name}. Download or copy it there.")
    try:
        if path.suffix == ".bin":
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            return WeightFile(list(tensors), tensors.__getitem__)
        with safe_open(path, framework="pt") as file:
            return WeightFile(file.keys(), functools.partial(_map_safetensor, path))
    except pickle.UnpicklingError as error:
        raise ModelError(f"{path} holds more than tensors, and no code from a checkpoint is run.") from error
    except PermissionError as error:
        raise ModelError(f"Cannot read {path}: permission is denied.") from error
    except (SafetensorError, OSError, RuntimeError, EOFError) as error:
        problem = f"{path} is cut short or damaged ({' '.join(str(error).split())[:120]})"
        raise DamagedFile(f"{problem}. Remove it, and download, copy or convert it again.") from error


def is_damaged(path: Path) -> bool:
    """Of a JSON file, or of one with weights."""
    try:
        (Fields.read if path.suffix == ".json" else open_weights)(path)
    except DamagedFile:
        return True
    return False


def _map_safetensor(path: Path, name: str) -> Tensor:
    """Mapped pages count as the process's memory until they are let go, so each tensor gets a mapping of its own."""
    with safe_open(path, framework="pt") as file:
        return file.get_tensor(name)
