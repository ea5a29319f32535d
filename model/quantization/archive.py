"""The cache of calibrated int4 weights: a zip file for each checkpoint, or each pipeline stage's part of one.

A file's comment is its key, and its entries are named LAYER/WEIGHT/INDEX. A new key replaces the file, and files whose
checkpoint is gone are removed. One that is missing, damaged or unwritable costs only the time to calibrate again.
"""

import json
import logging
import os
import struct
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TypeAlias
from zipfile import BadZipFile, ZipFile, ZipInfo

import torch
from safetensors.torch import save
from torch import Tensor

from latentserve.kernels.blocks import OWN_FORMS, Blocks
from latentserve.kernels.cache_folder import cache_folder, entry_lock
from latentserve.kernels.staging import PARTIAL, staged
from latentserve.model.digest import digest_of
from latentserve.model.errors import ModelError
from latentserve.model.weights.files import SAFETENSORS_DTYPES, read_bytes

QuantizedLayer: TypeAlias = dict[str, list[Blocks]]  # by a weight's name, its matrices: one, or one for each expert
NAME_DIGITS = 16
LOCAL_HEADER = struct.Struct("<26xHH")  # precedes an entry, and ends with the sizes of its name and its extra field
DAMAGE = OSError, BadZipFile, EOFError, RuntimeError, ValueError, ModelError  # what reading a bad archive raises

logger = logging.getLogger("latentserve")


def exists(checkpoint: Path, part: str, key: str) -> bool:
    """Return whether there is an undamaged archive with this key."""
    reader = _Reader(_path(checkpoint, part), key)
    for _ in reader.remaining_layers():
        pass
    return reader.finished


def read_or_write(
    checkpoint: Path, part: str, key: str, fresh: Iterator[QuantizedLayer], *, rewrite: bool
) -> Iterator[QuantizedLayer]:
    """Yield the archived layers. If there are none for this key, yield the `fresh` ones and archive them.

    Damage is found as the layers are read. Calibration is deterministic, so the rest then come from `fresh`.
    """
    path = _path(checkpoint, part)
    reader = _Reader(path, key)
    if not rewrite:
        yield from reader.remaining_layers()
    if reader.finished:
        return
    with entry_lock(path):
        if not rewrite:
            yield from reader.remaining_layers()  # another process may have written it meanwhile
        if not reader.finished:
            _make_room(path, checkpoint)
            yield from islice(_write(path, key, fresh), reader.num_read, None)


def archives() -> Iterator[tuple[Path, list[Path]]]:
    """Yield each archive's checkpoint, which a note beside it names, and its files, with that note last."""
    for note in (cache_folder() / "int4").glob("[0-9a-f]" * NAME_DIGITS + ".source"):
        files = sorted(note.parent.glob(f"{note.stem}.*"), key=lambda path: path == note)
        yield Path(os.fsdecode(note.read_bytes())), files


def _path(checkpoint: Path, part: str) -> Path:
    name = digest_of([str(checkpoint.resolve()) + part])[:NAME_DIGITS]
    return cache_folder() / "int4" / f"{name}.zip"


class _Reader:
    """Reads an archive's layers in order. It stops at any damage, and a later call goes on from that layer."""

    def __init__(self, path: Path, key: str) -> None:
        self.path = path
        self.key = key
        self.num_read = 0
        self.finished = False

    def remaining_layers(self) -> Iterator[QuantizedLayer]:
        with suppress(*DAMAGE), ZipFile(self.path) as archive, ThreadPoolExecutor(torch.get_num_threads()) as pool:
            if archive.comment != self.key.encode():
                return
            for entries in _entries_by_layer(archive)[self.num_read :]:
                layer: QuantizedLayer = {}
                # This thread reads while the pool checks. Each thread that allocated would keep a heap of its own.
                matrices = pool.map(_checked_matrix, entries, map(self._read_entry, entries))
                for entry, matrix in zip(entries, matrices, strict=True):
                    layer.setdefault(entry.filename.split("/")[1], []).append(matrix)
                self.num_read += 1
                yield layer
            self.finished = True

    def _read_entry(self, entry: ZipInfo) -> Tensor:
        """Read an entry's bytes into a tensor. `zipfile` would return bytes, which torch can only copy."""
        name = entry.filename.encode()
        header = read_bytes(self.path, entry.header_offset, LOCAL_HEADER.size + len(name)).numpy().tobytes()
        if not header.endswith(name):
            raise BadZipFile(entry.filename)
        start = entry.header_offset + LOCAL_HEADER.size + sum(LOCAL_HEADER.unpack_from(header))
        return read_bytes(self.path, start, entry.file_size)


def _checked_matrix(entry: ZipInfo, data: Tensor) -> Blocks:
    if zlib.crc32(data.numpy().data) != entry.CRC:
        raise BadZipFile(entry.filename)
    parts = _view_safetensors(data)
    return Blocks(OWN_FORMS["int4"], len(parts["balance"]), **parts)


def _entries_by_layer(archive: ZipFile) -> list[list[ZipInfo]]:
    entries: dict[str, list[ZipInfo]] = {}
    for entry in archive.infolist():
        layer, _, _ = entry.filename.split("/")
        entries.setdefault(layer, []).append(entry)
    return list(entries.values())


def _view_safetensors(data: Tensor) -> dict[str, Tensor]:
    """View the tensors within the bytes of a safetensors file."""
    data_start = 8 + int(data[:8].view(torch.int64))
    tensors = {}
    for name, entry in json.loads(data[8:data_start].numpy().tobytes()).items():
        first, end = entry["data_offsets"]
        stored = data[data_start + first : data_start + end]
        tensors[name] = stored.view(SAFETENSORS_DTYPES[entry["dtype"]]).view(entry["shape"])
    return tensors


def _make_room(path: Path, checkpoint: Path) -> None:
    """Note the checkpoint beside `path`, and remove the old archive and those of checkpoints that are gone."""
    with suppress(OSError):
        path.with_suffix(".source").write_bytes(bytes(checkpoint.resolve()))
        for stale in (path, *path.parent.glob(f"{path.name}.*{PARTIAL}")):
            stale.unlink(missing_ok=True)
        for other_checkpoint, files in archives():
            if not other_checkpoint.exists():
                for file in files:
                    file.unlink()


def _write(path: Path, key: str, layers: Iterator[QuantizedLayer]) -> Iterator[QuantizedLayer]:
    """Yield each layer once it is archived. If a write fails, warn and yield the rest unarchived."""
    unwritten: list[QuantizedLayer] = []
    try:
        with staged(path) as staging, ZipFile(staging, "w") as archive:
            archive.comment = key.encode()
            for layer_index, layer in enumerate(layers):
                unwritten.append(layer)
                for weight, matrices in layer.items():
                    for index, matrix in enumerate(matrices):
                        archive.writestr(ZipInfo(f"{layer_index}/{weight}/{index}"), save(matrix.parts))
                yield unwritten.pop()
    except OSError as error:
        advice = "Every start will quantise them. Set LATENTSERVE_CACHE_DIR to a writable folder with room."
        logger.warning("Cannot keep the quantised weights in %s: %s. %s", path.parent, error.strerror, advice)
        yield from unwritten
        yield from layers
