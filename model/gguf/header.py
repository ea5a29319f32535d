"""A GGUF file's header: its metadata, and where its tensors are. Every size is checked before it is believed.

We parse it ourselves because the `gguf` package's reader makes several arrays for each string, which takes many seconds
on a large vocabulary. That package still supplies ggml's table of tensor types, and its dequantiser. It is imported
only when a GGUF file is read, so safetensors load without it.
"""

import functools
import hashlib
import math
import re
import struct
from io import BufferedReader
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from latentserve.model.config import Config
from latentserve.model.errors import DamagedFile, ModelError
from latentserve.model.weights.files import file_stamp

MAX_HEADER_BYTES = 256 << 20
MAX_ARRAY_VALUES = 1 << 22  # in all of a header's arrays together
MAX_TENSORS = 1 << 18  # also the limit on metadata keys
MAX_SHARDS = 4096
# GGUF's types of metadata value. Those of numbers are given with their `struct` formats.
NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING = 8
ARRAY = 9
SHARD_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)


class TensorType(NamedTuple):
    """One of ggml's tensor types, such as Q4_K."""

    number: int
    name: str
    block_weights: int
    block_bytes: int


class TensorInfo(NamedTuple):
    """Where a tensor is, and what it holds."""

    path: Path
    name: str
    type: TensorType
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    offset: int

    @property
    def size(self) -> int:
        """The tensor's bytes in the file."""
        return math.prod(self.shape) // self.type.block_weights * self.type.block_bytes


class Header(NamedTuple):
    """The headers of all a model's shards, as one."""

    paths: list[Path]
    metadata: Config
    tensors: dict[str, TensorInfo]
    digest: str


def gguf_package() -> ModuleType:
    try:
        import gguf
    except ImportError as error:
        raise ModelError("Reading a GGUF file needs the gguf package. Install it with: pip install gguf") from error
    return gguf


def tensor_type(number: int) -> TensorType | None:
    """Return the type that a header means by this number, if ggml has one."""
    gguf = gguf_package()
    if number not in gguf.GGML_QUANT_SIZES:
        return None
    return TensorType(number, gguf.GGMLQuantizationType(number).name, *gguf.GGML_QUANT_SIZES[number])


def shard_names(name: str) -> list[str]:
    """Return the names of all a model's shards, from the name of any one."""
    match = SHARD_NAME.fullmatch(name)
    if not match or not 0 < int(match["count"]) <= MAX_SHARDS:
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}{match['suffix']}" for number in numbers]


def read_header(path: Path) -> Header:
    """Read the header of a file, and of any other shards of its model."""
    paths = tuple(path.with_name(name) for name in shard_names(path.name))
    return _parse_shards(paths, tuple(map(file_stamp, paths)))


@functools.lru_cache(maxsize=1)
def _parse_shards(paths: tuple[Path, ...], stamps: object) -> Header:
    """Parse the headers. A start needs them twice, so the last result is kept while the files' `stamps` hold."""
    digest = hashlib.sha256()
    metadata_by_shard = []
    tensors: dict[str, TensorInfo] = {}
    for index, shard in enumerate(paths):
        try:
            with shard.open("rb") as file:
                metadata, infos = _HeaderReader(shard, file, digest).read()
        except OSError as error:
            raise ModelError(f"Cannot read {shard}: {error.strerror}.") from error
        if metadata.get("split.no", 0) != index or (metadata.get("split.count") or 1) != len(paths):
            problem = f"is shard {metadata.integer('split.no', 0, least=0) + 1} of {metadata.get('split.count', 1)}"
            raise ModelError(f"{shard} {problem}. Keep all the shards together, under the names that they came with.")
        metadata_by_shard.append(metadata)
        for info in infos:
            if info.name in tensors:
                raise ModelError(f"{shard} holds {info.name!a:.80} a second time.")
            tensors[info.name] = info
    return Header(list(paths), metadata_by_shard[0], tensors, digest.hexdigest())


class _HeaderReader:
    """Parses one shard's header, and feeds its bytes to `digest`."""

    def __init__(self, path: Path, file: BufferedReader, digest: "hashlib._Hash") -> None:
        self.path = path
        self.file = file
        self.digest = digest
        self.file_size = path.stat().st_size
        self.position = 0
        self.array_values = 0

    def read(self) -> tuple[Config, list[TensorInfo]]:
        if self.file_size < 4 or self._bytes(4) != b"GGUF":
            advice = "If it is a web page or a Git LFS pointer, download the file."
            raise DamagedFile(f"{self.path} is not a GGUF file. {advice}")
        version = self._number("I")
        if version not in (2, 3):
            raise ModelError(f"{self.path} is GGUF version {version}, and latentserve reads little-endian 2 and 3.")
        num_tensors = self._count(MAX_TENSORS, "tensors")
        num_keys = self._count(MAX_TENSORS, "keys")
        metadata = Config(self.path, {self._string(): self._value(self._number("I")) for _ in range(num_keys)})
        infos = [self._tensor_info() for _ in range(num_tensors)]

        padding = -self.position % metadata.integer("general.alignment", 32)
        data_start = self.position + padding
        end = 0
        for info in sorted(infos, key=lambda info: info.offset):
            if info.offset < end:
                raise self._damaged(f"{info.name!a:.80} lies over another tensor")
            end = info.offset + info.size
        if infos and data_start + end > self.file_size:
            raise self._damaged(f"its tensors need {data_start + end:,} bytes, and it has {self.file_size:,}")
        return metadata, [info._replace(offset=data_start + info.offset) for info in infos]

    def _tensor_info(self) -> TensorInfo:
        name = self._string()
        ndim = self._number("I")
        if not 0 < ndim <= 4:
            raise self._damaged(f"{name!a:.80} has {ndim} axes")
        shape = [self._number("Q") for _ in range(ndim)][::-1]
        type_number = self._number("I")
        offset = self._number("Q")
        ggml_type = tensor_type(type_number)
        if not ggml_type:
            advice = "Choose a file such as Q4_K_M or Q8_0."
            raise ModelError(f"{self.path}: {name!a:.80} has the unknown type {type_number}. {advice}")
        if not all(shape) or shape[-1] % ggml_type.block_weights:
            raise self._damaged(f"{name!a:.80} has shape {shape}, which is no whole number of blocks")
        return TensorInfo(self.path, name, ggml_type, tuple(shape), offset)

    def _value(self, value_type: int, nested: bool = False) -> Any:
        if value_type == STRING:
            return self._string()
        if number_format := NUMBER_FORMATS.get(value_type):
            number = self._number(number_format)
            # An fp32 becomes its shortest decimal, so that 1e-05 reads back as the original config had it.
            return float(str(np.float32(number))) if number_format == "f" else number
        if value_type != ARRAY or nested:
            raise self._damaged(f"a value has the type {value_type}")
        item_type = self._number("I")
        count = self._count(MAX_ARRAY_VALUES - self.array_values, "values")
        self.array_values += count
        if item_format := NUMBER_FORMATS.get(item_type):
            return np.frombuffer(self._bytes(count * struct.calcsize(item_format)), f"<{item_format}").tolist()
        if item_type == STRING:
            return self._strings(count)
        return [self._value(item_type, nested=True) for _ in range(count)]

    def _strings(self, count: int) -> list[str]:
        """Read an array of strings. A vocabulary has so many that they are cut from each buffer of the file."""
        strings: list[str] = []
        while len(strings) < count:
            piece = self.file.peek()
            end = 0
            for _ in range(count - len(strings)):
                start = end + 8
                next_end = start + int.from_bytes(piece[end:start], "little")
                if next_end > len(piece):
                    break
                strings.append(piece[start:next_end].decode(errors="replace"))
                end = next_end
            self._bytes(end)
            if len(strings) < count:
                strings.append(self._string())  # the one that crosses the piece's end
        return strings

    def _string(self) -> str:
        return self._bytes(self._number("Q")).decode(errors="replace")

    def _count(self, limit: int, things: str) -> int:
        count = self._number("Q")
        limit = min(limit, self.file_size)
        if count > limit:
            raise self._damaged(f"it declares {count:,} {things}, and can have {limit:,}")
        return count

    def _number(self, number_format: str) -> Any:
        return struct.unpack(f"<{number_format}", self._bytes(struct.calcsize(number_format)))[0]

    def _bytes(self, count: int) -> bytes:
        self.position += count
        limit = min(self.file_size, MAX_HEADER_BYTES)
        if self.position > limit or len(data := self.file.read(count)) < count:
            raise self._damaged(f"its header runs to byte {self.position:,}, and can have {limit:,}")
        self.digest.update(data)
        return data

    def _damaged(self, problem: str) -> DamagedFile:
        return DamagedFile(f"{self.path} is cut short or damaged: {problem}. Download or copy it again.")
