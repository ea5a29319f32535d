"""The response to a generating route: it runs the requests, and sends their events whole or as a stream."""

import asyncio
import json
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any, TypeAlias

from fastapi import Response
from starlette.types import Receive, Scope, Send

from latentserve.service.api.core.errors import ApiError
from latentserve.service.api.core.gateway import HangUp, Record, hung_up
from latentserve.service.api.core.prompts import token_text
from latentserve.service.api.core.service import Inbox, Service
from latentserve.service.engine.request import Completion, Event, Request

Json: TypeAlias = dict[str, Any]

STREAMS: dict[int | str, Json] = {200: {"content": {"text/event-stream": {}}}}  # for a route's description
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

# ASCII only: clients split lines on characters such as U+2028.
to_json = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


class Reply(Response, ABC):
    record: Record

    def __init__(self, service: Service, requests: Sequence[Request], stream: bool) -> None:
        super().__init__()
        self.service, self.stream, self.tokenizer = service, stream, service.engine.tokenizer
        self.completions = [Completion(request) for request in requests]
        self.first_token_seconds = self.total_seconds = 0.0

    @abstractmethod
    def whole(self) -> Json:
        """The body, once every completion has finished."""

    @abstractmethod
    def chunks(self, index: int, event: Event) -> Iterable[Json]:
        """What a stream sends for an event, which `completions[index]` already includes."""

    def closing_chunks(self) -> Iterable[Json]:
        return ()

    def token_bytes(self, token_id: int) -> bytes:
        return self.tokenizer.token_bytes(token_id) if self.tokenizer else b""

    def token_text(self, token_id: int) -> str:
        return token_text(self.tokenizer, token_id)

    def usage(self) -> dict[str, int]:
        """The choices of a prompt count it once."""
        firsts = [completion for completion in self.completions if completion.request.sampling.choice == 0]
        return {
            "prompt_tokens": sum(len(completion.request.prompt) for completion in firsts),
            "completion_tokens": sum(len(completion.tokens) for completion in self.completions),
            "cached_tokens": sum(completion.cached_tokens for completion in firsts),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.record = scope["record"]
        with self.service.running([completion.request for completion in self.completions]) as inbox:
            listener = asyncio.create_task(_notice_hang_up(receive, inbox))
            try:
                if self.stream:
                    await self._send_stream(inbox, send)
                else:
                    async for _ in self._events(inbox):
                        pass
                    body = await asyncio.to_thread(lambda: _encoded(self.whole()))
                    await Response(body, media_type="application/json")(scope, receive, send)
            finally:
                listener.cancel()
                self.record.facts = {**self.usage(), "first_token_seconds": round(self.first_token_seconds, 3)}

    async def _send_stream(self, inbox: Inbox, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        try:
            async for index, event in self._events(inbox):
                if lines := _lines(self.chunks(index, event)):
                    await send({"type": "http.response.body", "body": lines, "more_body": True})
            last = _lines(self.closing_chunks()) + b"data: [DONE]\n\n"
        except ApiError as error:
            self.record.status, last = error.status, _lines([error.body])
        await send({"type": "http.response.body", "body": last})

    async def _events(self, inbox: Inbox) -> AsyncIterator[tuple[int, Event]]:
        metrics, places = self.service.metrics, {one.request: index for index, one in enumerate(self.completions)}
        previous: dict[int, float] = {}
        while places:
            if isinstance(event := await inbox.get(), Exception):
                raise event
            if event.error:
                raise ApiError(400 if event.error_field else 500, event.error, event.error_field, "generation_failed")
            index, elapsed = places[event.request], time.monotonic() - self.record.arrived
            self.completions[index].add(event)
            self.first_token_seconds, self.total_seconds = self.first_token_seconds or elapsed, elapsed
            if index in previous:
                metrics.inter_token.observe(elapsed - previous[index])
            else:
                metrics.first_token.observe(elapsed)
                metrics.prompt_tokens.inc(len(event.request.prompt))
            previous[index] = elapsed
            metrics.generation_tokens.inc(event.token is not None)
            if event.finish_reason:
                metrics.successes.labels(event.finish_reason).inc()
                metrics.end_to_end.observe(elapsed)
                del places[event.request]
            yield index, event


def _encoded(body: Json) -> str:
    """Choice by choice, as one call of the encoder holds the GIL from start to end."""
    if "choices" not in body:
        return to_json(body)
    choices = ",".join([to_json(choice) for choice in body.pop("choices")])
    return f'{to_json(body)[:-1]},"choices":[{choices}]}}'


def _lines(chunks: Iterable[Json]) -> bytes:
    return "".join(f"data: {to_json(chunk)}\n\n" for chunk in chunks).encode()


async def _notice_hang_up(receive: Receive, inbox: Inbox) -> None:
    await hung_up(receive)
    inbox.put_nowait(HangUp())
