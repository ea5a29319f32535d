"""Importing large packages quickly. This module imports none of them itself."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def long_lived_imports() -> Iterator[None]:
    """Keep the garbage collector away from all that is imported within, both now and later.

    torch, Numba and FastAPI make hundreds of thousands of objects that live as long as the process. The collector would
    walk them all each time that their number had grown by a quarter.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
