"""Writing a file or a folder so that it appears whole, or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL = ".partial"  # the suffix of a path that is still being written, or whose writer was killed


@contextmanager
def staged(target: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a free path beside `target`, and at the end rename it to `target`. If `durable`, fsync its files first."""
    staging = target.with_name(f"{target.name}.{uuid.uuid4().hex}{PARTIAL}")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield staging
        if durable:
            for path in filter(Path.is_file, (staging, *staging.rglob("*"))):
                with path.open("rb") as file:
                    os.fsync(file.fileno())
        staging.replace(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        with suppress(OSError):
            staging.unlink()
