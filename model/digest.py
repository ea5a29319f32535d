"""SHA-256 digests of values and of files. A large file's digest is cached until the file changes."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path

from latentserve.kernels.cache_folder import cache_folder

MIN_CACHED_BYTES = 1 << 24  # a smaller file is quick to read
SHA256_DIGITS = 64


def digest_of(parts: Iterable[object]) -> str:
    """Return a digest of these values. Renaming or moving a class or one of its fields does not change it."""
    return hashlib.sha256(repr(_without_names(list(parts))).encode()).hexdigest()


def file_digest(path: Path, *, remember: bool = True) -> str:
    """Return the digest of a file's content. Pass `remember=False` for a file that will not be read again."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} "
        cache_entry = cache_folder() / "digests" / digest_of([str(path.resolve())])[:16]
        with suppress(OSError, ValueError):
            cached = cache_entry.read_text()
            if cached.startswith(stamp) and len(cached) == len(stamp) + SHA256_DIGITS:
                return cached.removeprefix(stamp)
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        if remember and status.st_size >= MIN_CACHED_BYTES:
            with suppress(OSError):
                os.fsync(file.fileno())  # otherwise a power cut could lose the file's data but keep its cached digest
                cache_entry.parent.mkdir(parents=True, exist_ok=True)
                cache_entry.write_text(stamp + digest)
    return digest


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
