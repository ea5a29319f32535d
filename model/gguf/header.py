"""A GGUF file's header: its metadata, and where its tensors are. Every size is checked before it is believed.

The `gguf` package's reader makes several arrays for each string, which takes many seconds on a large vocabulary.
"""

import hashlib
import math
import re
import struct
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentserve.model.config import Config
from latentserve.model.errors import DamagedFile, ModelError


class TensorType(NamedTuple):
    number: int
    name: str
    block_weights: int
    block_bytes: int


def tensor_type(number: int) -> TensorType | None:
    """The type that a file's header means by this number, if ggml has one."""
    gguf = _package()
    if number not in gguf.GGML_QUANT_SIZES:
        return None
    return TensorType(number, gguf.GGMLQuantizationType(number).name, *gguf.GGML_QUANT_SIZES[number])


def dequantize(rows: Tensor, kind: TensorType) -> Tensor:
    """Widen whole blocks. rows [N, bytes] uint8 -> [N, C] fp32. Raises NotImplementedError for a type that it lacks."""
    gguf = _package()
    return torch.from_numpy(gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType(kind.number)))


def _package() -> ModuleType:
    try:
        import gguf
    except ImportError as error:
        raise ModelError("Reading a GGUF file needs the gguf package. Install it with: pip install gguf") from error
    return gguf


MOST_BYTES, MOST_VALUES, MOST_TENSORS, MOST_SHARDS = 256 << 20, 1 << 22, 1 << 18, 4096  # in a header
NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
STRING, ARRAY = 8, 9
SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)


class TensorInfo(NamedTuple):
    path: Path
    name: str
    kind: TensorType
    shape: tuple[int, ...]  # as torch has it
    start: int

    @property
    def size(self) -> int:
        return math.prod(self.shape) // self.kind.block_weights * self.kind.block_bytes


class Header(NamedTuple):
    """Of all a model's shards."""

    paths: list[Path]
    metadata: Config
    entries: dict[str, TensorInfo]
    digest: str


def shard_names(name: str) -> list[str]:
    """From that of any one."""
    if not (found := SHARD.fullmatch(name)) or not 0 < int(found[3]) <= MOST_SHARDS:
        return [name]
    return [f"{found[1]}-{number:05}-of-{found[3]}{found[4]}" for number in range(1, int(found[3]) + 1)]


def read_header(path: Path) -> Header:
    paths, digest, entries = (
        [path.with_name(name) for name in shard_names(path.name)],
        hashlib.sha256(),
        dict[str, TensorInfo](),
    )
    metadata = []
    for number, shard in enumerate(paths):
        try:
            with shard.open("rb") as file:
                own, tensors = _Reader(shard, file, digest).header()
        except OSError as error:
            raise ModelError(f"Cannot read {shard}: {error.strerror}.") from error
        metadata.append(own)
        if (own.get("split.no", 0), own.get("split.count") or 1) != (number, len(paths)):
            problem = f"is shard {own.integer('split.no', 0, least=0) + 1} of {own.get('split.count', 1)}"
            raise ModelError(f"{shard} {problem}. Keep all the shards together, under the names that they came with.")
        for entry in tensors:
            if entries.setdefault(entry.name, entry) is not entry:
                raise ModelError(f"{shard} holds {entry.name!a:.80} a second time.")
    return Header(paths, metadata[0], entries, digest.hexdigest())


@dataclass
class _Reader:
    path: Path
    file: BinaryIO
    digest: Any
    at: int = 0
    values: int = 0
    size: int = field(init=False)

    def __post_init__(self) -> None:
        self.size = self.path.stat().st_size

    def header(self) -> tuple[Config, list[TensorInfo]]:
        if self.size < 4 or self._bytes(4) != b"GGUF":
            raise DamagedFile(
                f"{self.path} is not a GGUF file. If it is a web page or a Git LFS pointer, download the file."
            )
        if (version := self._number("I")) not in (2, 3):
            raise ModelError(f"{self.path} is GGUF version {version}, and latentserve reads little-endian 2 and 3.")
        tensors, keys = self._count(MOST_TENSORS, "tensors"), self._count(MOST_TENSORS, "keys")
        metadata = Config(self.path, {self._string(): self._value(self._number("I")) for _ in range(keys)})
        entries = [self._entry() for _ in range(tensors)]
        start = self.at + -self.at % metadata.integer("general.alignment", 32)
        end = 0
        for entry in sorted(entries, key=lambda entry: entry.start):
            if entry.start < end:
                raise self._damage(f"{entry.name!a:.80} lies over another tensor")
            end = entry.start + entry.size
        if entries and start + end > self.size:
            raise self._damage(f"its tensors need {start + end:,} bytes, and it has {self.size:,}")
        return metadata, [entry._replace(start=start + entry.start) for entry in entries]

    def _entry(self) -> TensorInfo:
        name = self._string()
        if not 0 < (axes := self._number("I")) <= 4:
            raise self._damage(f"{name!a:.80} has {axes} axes")
        shape = [self._number("Q") for _ in range(axes)]
        number = self._number("I")
        start = self._number("Q")
        if not (kind := tensor_type(number)):
            raise ModelError(
                f"{self.path}: {name!a:.80} has the unknown type {number}. Choose a file such as Q4_K_M or Q8_0."
            )
        if not all(shape) or shape[0] % kind.block_weights:
            raise self._damage(f"{name!a:.80} has shape {shape[::-1]}, which is no whole number of blocks")
        return TensorInfo(self.path, name, kind, tuple(reversed(shape)), start)

    def _value(self, kind: int, nested: bool = False) -> Any:
        if kind == STRING:
            return self._string()
        if kind in NUMBERS:
            number = self._number(NUMBERS[kind])
            return float(str(np.float32(number))) if NUMBERS[kind] == "f" else number  # 1e-05, as the config had it
        if kind != ARRAY or nested:
            raise self._damage(f"a value has the type {kind}")
        kind, count = self._number("I"), self._count(MOST_VALUES - self.values, "values")
        self.values += count
        if kind in NUMBERS:
            return np.frombuffer(self._bytes(count * struct.calcsize(NUMBERS[kind])), f"<{NUMBERS[kind]}").tolist()
        return [self._value(kind, nested=True) for _ in range(count)]

    def _string(self) -> str:
        return self._bytes(self._number("Q")).decode(errors="replace")

    def _count(self, most: int, things: str) -> int:
        if (count := self._number("Q")) > min(most, self.size):
            raise self._damage(f"it declares {count:,} {things}, and can have {min(most, self.size):,}")
        return count

    def _number(self, format: str) -> Any:
        return struct.unpack(f"<{format}", self._bytes(struct.calcsize(format)))[0]

    def _bytes(self, count: int) -> bytes:
        self.at += count
        if self.at > min(self.size, MOST_BYTES) or len(data := self.file.read(count)) < count:
            raise self._damage(f"its header runs to byte {self.at:,}, and can have {min(self.size, MOST_BYTES):,}")
        self.digest.update(data)
        return data

    def _damage(self, problem: str) -> DamagedFile:
        return DamagedFile(f"{self.path} is cut short or damaged: {problem}. Download or copy it again.")
