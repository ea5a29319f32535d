"""A bound on the processor time that a stranger's schemas may take to read. A small one can branch without end."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from latentserve.model.cancellation import check_cancelled
from latentserve.model.grammar.errors import TooComplex

SECONDS = 2

_deadline = ContextVar("deadline", default=math.inf)


@contextmanager
def time_limit() -> Iterator[None]:
    """Within another, it adds no time."""
    before = _deadline.set(min(_deadline.get(), time.thread_time() + SECONDS))
    try:
        yield
    finally:
        _deadline.reset(before)


def check_time() -> None:
    check_cancelled()
    if time.thread_time() > _deadline.get():
        raise TooComplex
