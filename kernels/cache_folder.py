"""The cache folder, where latentserve keeps compiled kernels and converted models."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock


def cache_folder() -> Path:
    """Return LATENTSERVE_CACHE_DIR, or else `latentserve` in the user's cache folder."""
    if chosen := os.environ.get("LATENTSERVE_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "latentserve"


@contextmanager
def entry_lock(entry: Path) -> Iterator[None]:
    """Let one process at a time make this entry of the cache.

    In a read-only folder there is no lock, and nobody waits. The lock of a process that is killed is freed.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(FileLock(f"{entry}.lock"))
        yield
