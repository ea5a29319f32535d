"""The files that hold a checkpoint's weights: which they are, and reading one tensor from them."""

import json
import math
import pickle
import re
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from latentserve.model.config import Config
from latentserve.model.errors import DamagedFile, ModelError

WEIGHTS_FILE = "model.safetensors"
FIRST_FILES = (WEIGHTS_FILE, f"{WEIGHTS_FILE}.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
SHARD = re.compile(r"(model|pytorch_model)-\d{5}-of-(\d{5})\.(safetensors|bin)")
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}


class Safetensor(NamedTuple):
    path: Path
    name: str
    kind: str
    shape: tuple[int, ...]
    start: int

    @property
    def dtype(self) -> torch.dtype:
        if self.kind not in TYPES:
            raise ModelError(f"{self.path}: {self.name} is stored as {self.kind}, which latentserve does not read.")
        return TYPES[self.kind]

    def read(self, index: int | None = None) -> Tensor:
        shape = self.shape if index is None else self.shape[1:]
        size = math.prod(shape) * self.dtype.itemsize
        return read_bytes(self.path, self.start + (index or 0) * size, size).view(self.dtype).view(shape)


class Unpickled(NamedTuple):
    tensor: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    def read(self, index: int | None = None) -> Tensor:
        return (self.tensor if index is None else self.tensor[index]).detach().clone()


FileTensor = Safetensor | Unpickled
FileSelector = Callable[[Path], list[Path]]  # which of a folder's weights are wanted


def read_bytes(path: Path, start: int, size: int) -> Tensor:
    """They are read, not mapped: if a trainer cut a mapped file short, the process would be killed."""
    data = torch.empty(size, dtype=torch.uint8)
    try:
        with path.open("rb") as file:
            file.seek(start)
            if file.readinto(data.numpy().data) < size:
                raise DamagedFile(f"{path} was cut short while it was being read.")
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    return data


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold a folder's weights."""
    if first := _first_file(folder):
        return [folder / name for name in sorted(set(shard_names(folder).values()))] or [first]
    return _unindexed_shards(folder) or [folder / WEIGHTS_FILE]


def shard_names(folder: Path) -> dict[str, str]:
    """Each tensor's file, if there is an index."""
    if not (first := _first_file(folder)) or first.suffix != ".json":
        return {}
    names = (index := Config.read(first)).section("weight_map").values
    if not names or any(not isinstance(name, str) or Path(name).name != name for name in names.values()):
        raise index.error("weight_map", "must give each weight the name of a file in the same folder")
    return names


def _first_file(folder: Path) -> Path | None:
    return next((folder / name for name in FIRST_FILES if (folder / name).exists()), None)


def _unindexed_shards(folder: Path) -> list[Path]:
    """A shard's name says how many there are."""
    sets = {found.groups() for path in folder.glob("*-of-*") if (found := SHARD.fullmatch(path.name))}
    sets = {one for one in sets if one[2] == "safetensors"} or sets
    if len(sets) > 1:
        raise ModelError(f"{folder} holds shards of several checkpoints, and no index. Remove all but one's.")
    return [
        folder / f"{stem}-{number:05}-of-{count}.{suffix}"
        for stem, count, suffix in sets
        for number in range(1, int(count) + 1)
    ]


def open_weights(path: Path, *, may_change: bool = False) -> dict[str, FileTensor]:
    """A file's tensors, by name. A pickle can only be mapped or read whole, and one that `may_change` is read."""
    if not path.is_file():
        raise ModelError(f"{path.parent} lacks {path.name}. Download or copy it there.")
    try:
        return _unpickled(path, may_change) if path.suffix == ".bin" else _safetensors(path)
    except pickle.UnpicklingError as error:
        raise ModelError(f"{path} holds more than tensors, and no code from a checkpoint is run.") from error
    except PermissionError as error:
        raise ModelError(f"Cannot read {path}: permission is denied.") from error
    except (SafetensorError, OSError, RuntimeError, EOFError, ValueError, KeyError) as error:
        problem = f"{path} is cut short or damaged ({' '.join(str(error).split())[:120]})"
        raise DamagedFile(f"{problem}. Remove it, and download, copy or convert it again.") from error


def is_damaged(path: Path) -> bool:
    """Of a JSON file, or of one with weights."""
    try:
        (Config.read if path.suffix == ".json" else open_weights)(path)
    except ModelError as error:  # any other is for the file's reader to judge
        return isinstance(error, DamagedFile)
    return False


def check_finite(values: Tensor, name: str) -> None:
    """A training run that has diverged must not replace weights that work."""
    if values.numel() and not torch.stack(values.aminmax()).isfinite().all():
        raise ModelError(f"{name} holds NaN or infinity. Give weights from before training diverged.")


def _safetensors(path: Path) -> dict[str, FileTensor]:
    """The library checks the header against the file, but reads a whole tensor for any slice that it does not map."""
    with path.open("rb") as file, safe_open(path, framework="pt", backend="pread") as checked:
        header, names = json.loads(file.read(int.from_bytes(file.read(8), "little"))), checked.keys()
        entries = ((name, header[name]) for name in names)
        return {
            name: Safetensor(path, name, entry["dtype"], tuple(entry["shape"]), file.tell() + entry["data_offsets"][0])
            for name, entry in entries
        }


def _unpickled(path: Path, whole: bool) -> dict[str, FileTensor]:
    tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path) and not whole)
    if not isinstance(tensors, dict) or not all(isinstance(one, Tensor) for one in tensors.values()):
        raise pickle.UnpicklingError
    return {name: Unpickled(tensor) for name, tensor in tensors.items()}


READ = ("*config.json", "tokenizer.json", "*.index.json", "*.safetensors", "*model*.bin", "*.gguf")


class ChangeGuard(AbstractContextManager["ChangeGuard"]):
    """Make it before reading. As a context, it checks at the end, and names a change in place of any error it made."""

    def __init__(self, folder: Path) -> None:
        self.stamps = {path: _stamp(path) for pattern in READ for path in folder.glob(pattern)}

    def check(self) -> None:
        for path, stamp in self.stamps.items():
            if _stamp(path) != stamp:
                raise ModelError(f"{path} changed while it was being loaded. Try again once it has been saved.")

    def __exit__(self, *_: object) -> None:
        self.check()


def _stamp(path: Path) -> tuple[int, ...] | None:
    """A rename moves the time of the last change too, so a file that left and came back shows."""
    with suppress(OSError):
        facts = path.stat()
        return facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns
    return None
