"""The one folder that latentserve writes to: compiled kernels and converted models."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock


def cache_folder() -> Path:
    if chosen := os.environ.get("LATENTSERVE_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "latentserve"


@contextmanager
def entry_lock(entry: Path) -> Iterator[None]:
    """One process at a time makes an entry of the cache. Where none can write, none waits. A kill frees the lock."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(FileLock(f"{entry}.lock"))
        yield
