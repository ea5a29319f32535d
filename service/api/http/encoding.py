"""Answers as JSON, a piece at a time.

One call of the encoder holds the GIL from start to end, and a whole answer can take gigabytes as dicts. So a route
gives each long list as an iterator, whose items are made, encoded and sent in turn.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from latentserve.service.api.http.jobs import Job

BATCH_BYTES = 2**16
EVENT_STREAM = (b"content-type", b"text/event-stream")


class TypedEvent(dict[str, Any]):
    """A chunk whose `type` is also its event's name."""


class _HoldsIterator(Exception):
    pass


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, Iterator):
        raise _HoldsIterator
    return vars(value)


# ASCII only: clients split lines on characters such as U+2028.
_at_once = json.JSONEncoder(allow_nan=False, separators=(",", ":"), default=_fields).encode


def json_pieces(value: Any) -> Iterator[str]:
    try:
        yield _at_once(value)
    except _HoldsIterator:
        yield from _members(vars(value) if is_dataclass(value) else value)


def _members(value: dict[str, Any] | Iterable[Any]) -> Iterator[str]:
    if isinstance(value, dict):
        brackets, members = "{}", ((f"{_at_once(name)}:", member) for name, member in value.items())
    else:
        brackets, members = "[]", (("", member) for member in value)
    yield brackets[0]
    for index, (label, member) in enumerate(members):
        yield f",{label}" if index else label
        yield from json_pieces(member)
    yield brackets[1]


def event_pieces(chunks: Iterable[Any]) -> Iterator[str]:
    """A server-sent event for each chunk."""
    for chunk in chunks:
        yield f"event: {chunk['type']}\ndata: " if isinstance(chunk, TypedEvent) else "data: "
        yield from json_pieces(chunk)
        yield "\n\n"


def next_batch(pieces: Iterator[str]) -> bytes:
    """It is shorter than `BATCH_BYTES` only if it is the last."""
    batch = bytearray()
    for piece in pieces:
        batch += piece.encode()
        if len(batch) >= BATCH_BYTES:
            break
    return bytes(batch)


async def send_pieces(job: Job, pieces: Iterator[str], send: Send) -> None:
    """Each batch is a turn of its own in the lanes, and is made only when the client has taken the one before."""
    more = True
    while more:
        batch = await job.encode(next_batch, pieces)
        await send_part(batch, send)
        more = len(batch) >= BATCH_BYTES


async def send_part(part: bytes, send: Send) -> None:
    if part:
        await send({"type": "http.response.body", "body": part, "more_body": True})


class JsonAnswer(Response):
    """Dicts, lists, dataclasses and iterators. An answer of several batches is sent in chunks."""

    def __init__(self, value: Any) -> None:
        super().__init__()
        self.pieces = json_pieces(value)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        first = await scope["job"].encode(next_batch, self.pieces)
        if len(first) < BATCH_BYTES:
            await Response(first, media_type="application/json")(scope, receive, send)
            return
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
        await send_part(first, send)
        await send_pieces(scope["job"], self.pieces, send)
        await send({"type": "http.response.body"})
