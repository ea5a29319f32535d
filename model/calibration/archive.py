"""A model's rounded matrices in the cache folder: one zip file for each checkpoint folder, with its key as the comment.

A new key replaces the file, and files whose checkpoint is gone are removed. One that is missing, damaged or cannot be
written costs only the time to make it again.
"""

import fcntl
import logging
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeAlias
from zipfile import BadZipFile, ZipFile, ZipInfo

from safetensors.torch import load, save

from latentserve.kernels.cache_folder import cache_folder
from latentserve.kernels.rounding import Rounded
from latentserve.model.digest import digest_of

RoundedLayer: TypeAlias = list[list[Rounded]]  # each weight's matrices: one, or one for each expert

logger = logging.getLogger("latentserve")


def kept(source: Path, key: str, made: Iterator[RoundedLayer]) -> Iterator[RoundedLayer]:
    """The layers in the archive or, if that is not for this key, those of `made`, which go into a new one."""
    path = cache_folder() / "int4" / f"{digest_of([str(source.resolve())])[:16]}.zip"
    if not (archive := _open(path, key)):
        with _turn(path, source):
            if not (archive := _open(path, key)):  # another process may have made it meanwhile
                yield from _keep(path, key, made)
                return
    with archive:
        names: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for name in archive.namelist():
            layer, weight, _ = name.split("/")
            names[layer][weight].append(name)
        for weights in names.values():
            yield [[Rounded(**load(archive.read(name))) for name in matrices] for matrices in weights.values()]


def _open(path: Path, key: str) -> ZipFile | None:
    with suppress(OSError, BadZipFile, EOFError, RuntimeError, ValueError), ExitStack() as stack:
        archive = stack.enter_context(ZipFile(path))
        if archive.comment == key.encode() and not archive.testzip():
            stack.pop_all()
            return archive
    return None


@contextmanager
def _turn(path: Path, source: Path) -> Iterator[None]:
    """One process at a time, where the folder is writable. The file that is locked names the checkpoint."""
    with ExitStack() as stack:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            note = stack.enter_context(path.with_suffix(".source").open("wb", buffering=0))
            note.write(bytes(source.resolve()))
            fcntl.flock(note, fcntl.LOCK_EX)
            for other in path.parent.glob("*.source"):
                if not Path(os.fsdecode(other.read_bytes())).exists():
                    for useless in path.parent.glob(f"{other.stem}.*"):
                        useless.unlink()
        yield


def _keep(path: Path, key: str, made: Iterator[RoundedLayer]) -> Iterator[RoundedLayer]:
    staged, problems = path.with_suffix(".partial"), []

    @contextmanager
    def trying() -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problems.append(error.strerror)

    try:
        with trying():
            path.unlink(missing_ok=True)
            staged.unlink(missing_ok=True)
        for number, layer in enumerate(made):
            if not problems:
                with trying(), ZipFile(staged, "a") as archive:
                    archive.comment = key.encode()
                    for weight, matrices in enumerate(layer):
                        for index, matrix in enumerate(matrices):
                            archive.writestr(ZipInfo(f"{number}/{weight}/{index}"), save(vars(matrix)))
            yield layer
        if not problems:
            with trying():
                staged.replace(path)
    finally:
        with suppress(OSError):
            staged.unlink()
    if problems:
        advice = "Every start will quantise them. Set LATENTSERVE_CACHE_DIR to a writable folder with room."
        logger.warning("Cannot keep the quantised weights in %s: %s. %s", path.parent, problems[0], advice)
