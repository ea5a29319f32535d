"""Incremental JSON encoding, for whole responses and for server-sent events.

One call of the JSON encoder holds the GIL from start to end, and a whole response can take gigabytes as dicts. So a
route gives each long list as an iterator, whose items are made, encoded and sent one after another.
"""

import base64
import json
from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass
from typing import Any, TypeAlias

from fastapi import Response
from starlette.types import Receive, Scope, Send

from latentserve.service.api.http.jobs import Job

Json: TypeAlias = dict[str, Any]

WRITE_BYTES = 2**16  # encoded in one call on a thread, and sent in one write
EVENT_STREAM = (b"content-type", b"text/event-stream")
STREAM_HEADERS = [EVENT_STREAM, (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class NamedEvent(dict[str, Any]):
    """A stream's chunk whose `type` is also sent as its server-sent event's name."""


class Base64:
    """Bytes that are sent as one base64 string, a piece at a time, so that the string is never whole in memory."""

    def __init__(self, parts: Iterable[memoryview]) -> None:
        self.parts = parts

    def fragments(self) -> Iterator[str]:
        yield '"'
        pending = b""
        for part in self.parts:
            for start in range(0, len(part), WRITE_BYTES):
                pending += part[start : start + WRITE_BYTES]
                num_whole = len(pending) - len(pending) % 3  # only the last group of three bytes may be padded
                yield base64.b64encode(pending[:num_whole]).decode()
                pending = pending[num_whole:]
        yield base64.b64encode(pending).decode() + '"'


class _ContainsIterator(Exception):
    """The value cannot be encoded in one call."""


def _dataclass_fields(value: Any) -> Json:
    if isinstance(value, Iterator | Base64):
        raise _ContainsIterator
    return vars(value)


# The output is ASCII, because clients split lines on characters such as U+2028.
_dumps = json.JSONEncoder(allow_nan=False, separators=(",", ":"), default=_dataclass_fields).encode


def encode_json(value: Any) -> Iterator[str]:
    """Yield the JSON text of dicts, lists, dataclasses, iterators and `Base64`. Only the last two come in parts."""
    try:
        yield _dumps(value)
    except _ContainsIterator:
        if isinstance(value, Base64):
            yield from value.fragments()
        elif is_dataclass(value):
            yield from _encode_object(vars(value))
        elif isinstance(value, dict):
            yield from _encode_object(value)
        else:
            yield from _encode_array(value)


def _encode_object(members: Json) -> Iterator[str]:
    yield "{"
    for index, (name, member) in enumerate(members.items()):
        yield f",{_dumps(name)}:" if index else f"{_dumps(name)}:"
        yield from encode_json(member)
    yield "}"


def _encode_array(items: Iterable[Any]) -> Iterator[str]:
    yield "["
    for index, item in enumerate(items):
        if index:
            yield ","
        yield from encode_json(item)
    yield "]"


def encode_events(chunks: Iterable[Any]) -> Iterator[str]:
    """Yield the text of a server-sent event for each chunk, in fragments."""
    for chunk in chunks:
        yield f"event: {chunk['type']}\ndata: " if isinstance(chunk, NamedEvent) else "data: "
        yield from encode_json(chunk)
        yield "\n\n"


def _next_write(fragments: Iterator[str]) -> bytes:
    """Join the next fragments. The result is shorter than `WRITE_BYTES` only if there are no more."""
    data = bytearray()
    for fragment in fragments:
        data += fragment.encode()
        if len(data) >= WRITE_BYTES:
            break
    return bytes(data)


async def send_fragments(job: Job, fragments: Iterator[str], send: Send) -> None:
    """Send the fragments in writes that are encoded on a thread, each after the client has taken the one before."""
    while True:
        data = await job.encode(_next_write, fragments)
        await send_bytes(data, send)
        if len(data) < WRITE_BYTES:
            return


async def send_bytes(data: bytes, send: Send) -> None:
    if data:
        await send({"type": "http.response.body", "body": data, "more_body": True})


class JsonResponse(Response):
    """A response of anything that `encode_json` takes. One that needs several writes uses chunked transfer."""

    def __init__(self, value: Any) -> None:
        super().__init__()
        self.fragments = encode_json(value)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = scope["job"]
        first = await job.encode(_next_write, self.fragments)
        if len(first) < WRITE_BYTES:
            await Response(first, media_type="application/json")(scope, receive, send)
            return
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
        await send_bytes(first, send)
        await send_fragments(job, self.fragments, send)
        await send({"type": "http.response.body"})
