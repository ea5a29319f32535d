"""Digests of values and of files' contents. A large file is read once, and again only if it has changed."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path

from latentserve.kernels.cache_folder import cache_folder

LEAST_NOTED = 1 << 24  # bytes. A smaller file is quick to read.


def digest_of(parts: Iterable[object]) -> str:
    """Return a digest of these values. Renaming or moving a class or one of its fields does not change it."""
    return hashlib.sha256(repr(_without_names(list(parts))).encode()).hexdigest()


def _without_names(value: object) -> object:
    """Turn each dataclass and named tuple into a plain tuple of its fields' values, in their declared order."""
    if is_dataclass(value):
        return tuple(_without_names(getattr(value, field.name)) for field in fields(value))
    if isinstance(value, tuple):
        return tuple(map(_without_names, value))
    if isinstance(value, list):
        return list(map(_without_names, value))
    if isinstance(value, dict):
        return {key: _without_names(item) for key, item in value.items()}
    return value


def file_digest(path: Path, *, passing: bool = False) -> str:
    """A `passing` file will not be read again, so no note of it is left in the cache folder."""
    with path.open("rb") as file:
        facts = os.fstat(file.fileno())
        stamp = f"{facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns} "
        note = cache_folder() / "digests" / digest_of([str(path.resolve())])[:16]
        with suppress(OSError, ValueError):
            if (noted := note.read_text()).startswith(stamp) and len(noted) == len(stamp) + 64:
                return noted.removeprefix(stamp)
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        if facts.st_size >= LEAST_NOTED and not passing:
            with suppress(OSError):
                os.fsync(file.fileno())  # else a power cut could lose the file's data, and keep the note of its digest
                note.parent.mkdir(parents=True, exist_ok=True)
                note.write_text(stamp + digest)
    return digest
