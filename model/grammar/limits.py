"""The ways in which a schema is refused, and the bound on the time that compiling one may take.

A client's schema is untrusted, and a small one can branch without end.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from latentserve.model.cancellation import check_cancelled

SECONDS = 2  # of processor time

_deadline = ContextVar("deadline", default=math.inf)


class SchemaError(ValueError):
    """A schema is refused. The message completes the sentence "The schema in FIELD ..."."""


class Unenforceable(SchemaError):
    """A schema has a part that no grammar can enforce. Only a strict schema is refused for it."""

    def __init__(self, part: str) -> None:
        super().__init__(f"has {part}, which cannot be enforced token by token. Leave it out, and check it after.")


class TooComplex(SchemaError):
    """A schema's grammar takes too much time or space."""

    def __init__(self) -> None:
        super().__init__("makes too large a grammar. Many patternProperties, and anyOf within allOf, cost the most.")


@contextmanager
def time_limit() -> Iterator[None]:
    """Give the block `SECONDS` to compile in. Within another such block, it adds no time."""
    token = _deadline.set(min(_deadline.get(), time.thread_time() + SECONDS))
    try:
        yield
    finally:
        _deadline.reset(token)


def check_time() -> None:
    """Raise if the time limit has passed, or the client has left."""
    check_cancelled()
    if time.thread_time() > _deadline.get():
        raise TooComplex
