"""The files that hold a checkpoint's weights: finding them, reading a tensor from them, and noticing if they change."""

import json
import math
import pickle
import re
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from latentserve.model.config import Config
from latentserve.model.errors import DamagedFile, ModelError

WEIGHTS_FILE = "model.safetensors"
# A checkpoint has one of these, which holds its weights or lists its shards. The first that exists is used.
ENTRY_FILES = (WEIGHTS_FILE, f"{WEIGHTS_FILE}.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
SHARD_NAME = re.compile(r"(model|pytorch_model)-\d{5}-of-(\d{5})\.(safetensors|bin)")
GUARDED_FILES = ("*config.json", "tokenizer.json", "*.index.json", "*.safetensors", "*model*.bin", "*.gguf")
PIECE_BYTES = 16 << 20  # a larger tensor is read in pieces of this size, on every thread
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
SAFETENSORS_DTYPES = {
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
    """A tensor in a safetensors file."""

    path: Path
    name: str
    dtype_name: str
    shape: tuple[int, ...]
    offset: int

    @property
    def dtype(self) -> torch.dtype:
        if self.dtype_name not in SAFETENSORS_DTYPES:
            problem = f"{self.name} is stored as {self.dtype_name}, which latentserve does not read"
            raise ModelError(f"{self.path}: {problem}.")
        return SAFETENSORS_DTYPES[self.dtype_name]

    def read(self, index: int | None = None) -> Tensor:
        """Read the tensor, or only `tensor[index]`."""
        shape = self.shape if index is None else self.shape[1:]
        size = math.prod(shape) * self.dtype.itemsize
        return read_bytes(self.path, self.offset + (index or 0) * size, size).view(self.dtype).view(shape)


class PickledTensor(NamedTuple):
    """A tensor of a `.bin` file, which torch has mapped or read."""

    tensor: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    def read(self, index: int | None = None) -> Tensor:
        return (self.tensor if index is None else self.tensor[index]).detach().clone()


FileTensor = Safetensor | PickledTensor
FileSelector = Callable[[Path], list[Path]]  # from a checkpoint's folder to those of its weight files that are wanted


class ChangeGuard(AbstractContextManager["ChangeGuard"]):
    """Notices if a folder's files change while they are read, as a trainer may save over them at any time.

    Make it before reading. As a context manager it checks on exit, so a change is reported in place of whatever error
    it caused.
    """

    def __init__(self, folder: Path) -> None:
        self.stamps = {path: file_stamp(path) for pattern in GUARDED_FILES for path in folder.glob(pattern)}

    def check(self) -> None:
        for path, stamp in self.stamps.items():
            if file_stamp(path) != stamp:
                raise ModelError(f"{path} changed while it was being loaded. Try again once it has been saved.")

    def __exit__(self, *_: object) -> None:
        self.check()


def weight_files(folder: Path) -> list[Path]:
    """Return the files that should hold a folder's weights, whether or not they exist."""
    if entry_file := _entry_file(folder):
        return [folder / name for name in sorted(set(read_weight_map(folder).values()))] or [entry_file]
    return _unindexed_shards(folder) or [folder / WEIGHTS_FILE]


def read_weight_map(folder: Path) -> dict[str, str]:
    """Return the name of each tensor's shard, or nothing if the checkpoint has no index."""
    entry_file = _entry_file(folder)
    if not entry_file or entry_file.suffix != ".json":
        return {}
    index = Config.read(entry_file)
    shards = index.section("weight_map").values
    if not shards or any(not isinstance(name, str) or Path(name).name != name for name in shards.values()):
        raise index.error("weight_map", "must give each weight the name of a file in the same folder")
    return shards


def open_weights(path: Path, *, may_change: bool = False) -> dict[str, FileTensor]:
    """Return a file's tensors by name. A pickle can only be mapped or read whole, and one that `may_change` is read."""
    if not path.is_file():
        raise ModelError(f"{path.parent} lacks {path.name}. Download or copy it there.")
    try:
        return _open_pickle(path, may_change) if path.suffix == ".bin" else _open_safetensors(path)
    except pickle.UnpicklingError as error:
        raise ModelError(f"{path} holds more than tensors, and no code from a checkpoint is run.") from error
    except PermissionError as error:
        raise ModelError(f"Cannot read {path}: permission is denied.") from error
    except (SafetensorError, OSError, RuntimeError, EOFError, ValueError, KeyError) as error:
        problem = f"{path} is cut short or damaged ({' '.join(str(error).split())[:120]})"
        raise DamagedFile(f"{problem}. Remove it, and download, copy or convert it again.") from error


def read_bytes(path: Path, offset: int, size: int) -> Tensor:
    """Read part of a file. It is not mapped, because the process would be killed if a trainer then cut it short."""
    data = torch.empty(size, dtype=torch.uint8)

    def read_piece(start: int) -> None:
        piece = data.numpy()[start : start + PIECE_BYTES]
        with path.open("rb") as file:
            file.seek(offset + start)
            if file.readinto(piece.data) < len(piece):
                raise DamagedFile(f"{path} was cut short while it was being read.")

    try:
        if size <= PIECE_BYTES:
            read_piece(0)
        else:
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                list(pool.map(read_piece, range(0, size, PIECE_BYTES)))
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    return data


def is_damaged(path: Path) -> bool:
    """Return whether a JSON file or a file of weights cannot be parsed."""
    try:
        if path.suffix == ".json":
            Config.read(path)
        else:
            open_weights(path)
    except ModelError as error:  # any other fault is for the file's reader to judge
        return isinstance(error, DamagedFile)
    return False


def check_finite(values: Tensor, name: str) -> None:
    """Refuse NaN and infinity, so that a training run that has diverged cannot replace weights that work."""
    if values.numel() and not torch.stack(values.aminmax()).isfinite().all():
        raise ModelError(f"{name} holds NaN or infinity. Give weights from before training diverged.")


def file_stamp(path: Path) -> tuple[int, ...] | None:
    """Return what changes when a file does. A rename moves its ctime, so a file that left and came back shows too."""
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None


def _entry_file(folder: Path) -> Path | None:
    return next((folder / name for name in ENTRY_FILES if (folder / name).exists()), None)


def _unindexed_shards(folder: Path) -> list[Path]:
    """Return the shards of a checkpoint that has no index. The name of any one says how many there are."""
    series = {match.groups() for path in folder.glob("*-of-*") if (match := SHARD_NAME.fullmatch(path.name))}
    series = {(stem, count, suffix) for stem, count, suffix in series if suffix == "safetensors"} or series
    if not series:
        return []
    if len(series) > 1:
        raise ModelError(f"{folder} holds shards of several checkpoints, and no index. Remove all but one's.")
    stem, count, suffix = series.pop()
    return [folder / f"{stem}-{number:05}-of-{count}.{suffix}" for number in range(1, int(count) + 1)]


def _open_safetensors(path: Path) -> dict[str, FileTensor]:
    """Return a safetensors file's tensors, unread.

    The safetensors library only validates the header. Without mmap it would read a whole tensor to return a slice.
    """
    with path.open("rb") as file, safe_open(path, framework="pt", backend="pread") as checked:
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_size))
        data_start = file.tell()
        names = checked.keys()
    tensors: dict[str, FileTensor] = {}
    for name in names:
        entry = header[name]
        offset = data_start + entry["data_offsets"][0]
        tensors[name] = Safetensor(path, name, entry["dtype"], tuple(entry["shape"]), offset)
    return tensors


def _open_pickle(path: Path, read_whole: bool) -> dict[str, FileTensor]:
    mapped = zipfile.is_zipfile(path) and not read_whole
    tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise pickle.UnpicklingError
    return {name: PickledTensor(tensor) for name, tensor in tensors.items()}
