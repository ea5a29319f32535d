"""Rounded matrices in the cache folder: a zip file for each part of a checkpoint, with its key as the comment.

A new key replaces the file, and files whose checkpoint is gone are removed. One that is missing, damaged or cannot be
written costs only the time to make it again.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import TypeAlias
from zipfile import BadZipFile, ZipFile, ZipInfo

from safetensors.torch import load, save

from latentserve.kernels.blocks import OWN_FORMS, Blocks
from latentserve.kernels.cache_folder import cache_folder, entry_lock
from latentserve.kernels.staging import PARTIAL, staged
from latentserve.model.digest import digest_of

RoundedLayer: TypeAlias = dict[str, list[Blocks]]  # by a weight's name, its matrices: one, or one for each expert
NAME_DIGITS = 16

logger = logging.getLogger("latentserve")


def has(source: Path, part: str, key: str) -> bool:
    with _open(_path(source, part), key) or nullcontext() as archive:
        return archive is not None


def kept(source: Path, part: str, key: str, made: Iterator[RoundedLayer], again: bool) -> Iterator[RoundedLayer]:
    """The layers in the archive or, if that is not for this key, those of `made`, which go into a new one."""
    path = _path(source, part)
    if again or not (archive := _open(path, key)):
        with entry_lock(path):
            if again or not (archive := _open(path, key)):  # another process may have made it meanwhile
                _clear_for(path, source)
                yield from _keep(path, key, made)
                return
    with archive:
        names: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for name in archive.namelist():
            layer, weight, _ = name.split("/")
            names[layer][weight].append(name)
        for weights in names.values():
            yield {weight: [_matrix(archive.read(name)) for name in own] for weight, own in weights.items()}


def archives() -> Iterator[tuple[Path, list[Path]]]:
    """Each one's checkpoint, which a note beside it names, and its files."""
    for note in (cache_folder() / "int4").glob("[0-9a-f]" * NAME_DIGITS + ".source"):
        yield Path(os.fsdecode(note.read_bytes())), sorted(note.parent.glob(f"{note.stem}.*"), key=note.__eq__)


def _path(source: Path, part: str) -> Path:
    return cache_folder() / "int4" / f"{digest_of([str(source.resolve()) + part])[:NAME_DIGITS]}.zip"


def _matrix(saved: bytes) -> Blocks:
    parts = load(saved)
    return Blocks(OWN_FORMS["int4"], len(parts["balance"]), **parts)


def _open(path: Path, key: str) -> ZipFile | None:
    with suppress(OSError, BadZipFile, EOFError, RuntimeError, ValueError), ExitStack() as stack:
        archive = stack.enter_context(ZipFile(path))
        if archive.comment == key.encode() and not archive.testzip():
            stack.pop_all()
            return archive
    return None


def _clear_for(path: Path, source: Path) -> None:
    with suppress(OSError):
        path.with_suffix(".source").write_bytes(bytes(source.resolve()))
        for useless in (path, *path.parent.glob(f"{path.name}.*{PARTIAL}")):
            useless.unlink(missing_ok=True)
        for checkpoint, files in archives():
            for useless in () if checkpoint.exists() else files:
                useless.unlink()


def _keep(path: Path, key: str, made: Iterator[RoundedLayer]) -> Iterator[RoundedLayer]:
    unwritten: list[RoundedLayer] = []
    try:
        with staged(path) as staging, ZipFile(staging, "w") as archive:
            archive.comment = key.encode()
            for number, layer in enumerate(made):
                unwritten.append(layer)
                for weight, matrices in layer.items():
                    for index, matrix in enumerate(matrices):
                        archive.writestr(ZipInfo(f"{number}/{weight}/{index}"), save(matrix.parts))
                yield unwritten.pop()
    except OSError as error:
        advice = "Every start will quantise them. Set LATENTSERVE_CACHE_DIR to a writable folder with room."
        logger.warning("Cannot keep the quantised weights in %s: %s. %s", path.parent, error.strerror, advice)
        yield from unwritten
        yield from made
