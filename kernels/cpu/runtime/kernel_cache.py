"""Compiled kernels on disk. A file that is missing, damaged or cannot be written costs only a compilation.

Numba's own cache fails on such files, needs to write even to read, and watches only a function's own source file.
"""

import functools
import gc
import hashlib
import logging
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import llvmlite
import numba
from numba.core import compiler, serialize
from numba.core.caching import NullCache

from latentserve.kernels.cache_folder import cache_folder, entry_lock
from latentserve.kernels.cpu.runtime.target import FEATURES, PROCESSOR
from latentserve.kernels.cpu.simd.pointer import Numba
from latentserve.kernels.progress import progress_task
from latentserve.kernels.staging import staged

DIGEST_BYTES = 32

logger = logging.getLogger("latentserve")


class KernelFile(NullCache):
    """Numba's cache interface over one file, which holds a SHA-256 digest and then the pickled function."""

    def __init__(self, name: str) -> None:
        self.path = cache_folder() / "cpu" / _build_digest() / name

    def load_overload(self, signature: Numba, context: Numba) -> Numba:
        with suppress(OSError):
            stored = self.path.read_bytes()
            if hashlib.sha256(stored[DIGEST_BYTES:]).digest() == stored[:DIGEST_BYTES]:
                # Numba's cache would first load all its typing rules and its runtime, which no kernel of ours calls.
                return compiler.CompileResult._rebuild(context, *pickle.loads(stored[DIGEST_BYTES:]))
        return None

    def save_overload(self, signature: Numba, compiled: Numba) -> None:
        function = serialize.dumps(compiled._reduce())
        try:
            with staged(self.path) as staging:
                staging.write_bytes(hashlib.sha256(function).digest() + function)
        except OSError as error:
            _warn_once(cache_folder(), error.strerror)

    @contextmanager
    def building(self) -> Iterator[None]:
        """Wrap a compilation. Processes that share the cache take turns, so that only the first compiles."""
        with (
            progress_task(f"Compiling {self.path.name.partition('_arguments')[0]}"),
            entry_lock(self.path),
            _uncollected(),
        ):
            yield


@contextmanager
def _uncollected() -> Iterator[None]:
    """Pause the garbage collector. Compiling makes so many objects that it would walk all of torch's, many times."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def hashed_sources() -> list[Path]:
    """Return the files that a compiled kernel can depend on.

    Numba freezes every global that a kernel reads, including the constants that it imports from beside `cpu/`.
    """
    kernels = Path(__file__).parents[2]
    return sorted([*kernels.glob("*.py"), *kernels.glob("cpu/**/*.py")])


@functools.cache
def _build_digest() -> str:
    """Return the name of the folder for kernels compiled from these sources, by this compiler, for this processor."""
    sources = b"".join(path.read_bytes() for path in hashed_sources())
    build = numba.__version__, llvmlite.__version__, sys.version_info[:2], PROCESSOR, sorted(FEATURES)
    return hashlib.sha256(sources + repr(build).encode()).hexdigest()[:16]


@functools.cache
def _warn_once(folder: Path, reason: str) -> None:
    advice = "Every start will compile them. Set LATENTSERVE_CACHE_DIR to a writable folder with room."
    logger.warning("Cannot keep the compiled kernels in %s: %s. %s", folder, reason, advice)
