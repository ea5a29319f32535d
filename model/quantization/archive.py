"""The cache of calibrated int4 weights: a zip file for each checkpoint, or each pipeline stage's part of one.

A file's comment is its key, and its entries are named LAYER/WEIGHT/INDEX. A new key replaces the file, and files whose
checkpoint is gone are removed. One that is missing, damaged or unwritable costs only the time to calibrate again.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeAlias
from zipfile import BadZipFile, ZipFile, ZipInfo

from safetensors.torch import load, save

from latentserve.kernels.blocks import OWN_FORMS, Blocks
from latentserve.kernels.cache_folder import cache_folder, entry_lock
from latentserve.kernels.staging import PARTIAL, staged
from latentserve.model.digest import digest_of

QuantizedLayer: TypeAlias = dict[str, list[Blocks]]  # by a weight's name, its matrices: one, or one for each expert
NAME_DIGITS = 16

logger = logging.getLogger("latentserve")


def exists(checkpoint: Path, part: str, key: str) -> bool:
    """Return whether there is an undamaged archive with this key."""
    archive = _open(_path(checkpoint, part), key)
    if archive:
        archive.close()
    return archive is not None


def read_or_write(
    checkpoint: Path, part: str, key: str, fresh: Iterator[QuantizedLayer], *, rewrite: bool
) -> Iterator[QuantizedLayer]:
    """Yield the archived layers. If there are none for this key, yield the `fresh` ones and archive them."""
    path = _path(checkpoint, part)
    archive = None if rewrite else _open(path, key)
    if not archive:
        with entry_lock(path):
            archive = None if rewrite else _open(path, key)  # another process may have written it meanwhile
            if not archive:
                _make_room(path, checkpoint)
                yield from _write(path, key, fresh)
                return
    with archive:
        yield from _read(archive)


def archives() -> Iterator[tuple[Path, list[Path]]]:
    """Yield each archive's checkpoint, which a note beside it names, and its files, with that note last."""
    for note in (cache_folder() / "int4").glob("[0-9a-f]" * NAME_DIGITS + ".source"):
        files = sorted(note.parent.glob(f"{note.stem}.*"), key=lambda path: path == note)
        yield Path(os.fsdecode(note.read_bytes())), files


def _path(checkpoint: Path, part: str) -> Path:
    name = digest_of([str(checkpoint.resolve()) + part])[:NAME_DIGITS]
    return cache_folder() / "int4" / f"{name}.zip"


def _open(path: Path, key: str) -> ZipFile | None:
    with suppress(OSError, BadZipFile, EOFError, RuntimeError, ValueError), ExitStack() as stack:
        archive = stack.enter_context(ZipFile(path))
        if archive.comment == key.encode() and not archive.testzip():
            stack.pop_all()
            return archive
    return None


def _read(archive: ZipFile) -> Iterator[QuantizedLayer]:
    entries: dict[str, dict[str, list[str]]] = {}
    for entry in archive.namelist():
        layer, weight, _ = entry.split("/")
        entries.setdefault(layer, {}).setdefault(weight, []).append(entry)
    for layer_entries in entries.values():
        yield {weight: [_read_matrix(archive, name) for name in names] for weight, names in layer_entries.items()}


def _read_matrix(archive: ZipFile, entry: str) -> Blocks:
    parts = load(archive.read(entry))
    return Blocks(OWN_FORMS["int4"], len(parts["balance"]), **parts)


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
