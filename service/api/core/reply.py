"""The response to a generating route: it runs the requests, and sends their events whole or as a stream."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from latentserve.service.api.core.prompts import token_text
from latentserve.service.api.core.service import Inbox, Service
from latentserve.service.api.http.encoding import EVENT_STREAM, JsonAnswer, event_pieces, send_part, send_pieces
from latentserve.service.api.http.errors import ApiError
from latentserve.service.api.http.jobs import Job
from latentserve.service.api.http.request_log import Record
from latentserve.service.engine.request import Completion, Event, Request

Json: TypeAlias = dict[str, Any]
Idle: TypeAlias = Callable[[], Awaitable[None]]

KEEP_ALIVE = 10.0  # seconds
STREAMS: dict[int | str, Json] = {200: {"content": {"text/event-stream": {}}}}  # for a route's description
STREAM_HEADERS = [EVENT_STREAM, (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class Reply(Response, ABC):
    """In bodies and chunks, a list that grows with the answer is an iterator, which is read while it is sent."""

    record: Record
    job: Job
    echo = False  # whether a choice's first chunk holds its prompt
    ends_with_done = True

    def __init__(self, service: Service, requests: Sequence[Request], stream: bool) -> None:
        super().__init__()
        self.service, self.stream, self.tokenizer = service, stream, service.engine.tokenizer
        self.completions = [Completion(request) for request in requests]
        self.first_token_seconds = self.total_seconds = 0.0
        self.model_name = requests[0].adapter or service.model_name
        self.fingerprint = service.engine.fingerprints.get(requests[0].adapter, service.engine.fingerprint).name

    @abstractmethod
    def whole(self) -> Json:
        """The body, once every completion has finished."""

    @abstractmethod
    def chunks(self, index: int, event: Event) -> Iterable[Json]:
        """Yield what a stream sends for an event, which `completions[index]` already includes."""

    def opening_chunks(self) -> Iterable[Json]:
        return ()

    def keep_alive(self) -> Iterable[Json]:
        """What a stream sends while it has nothing to say, as when a long prompt is read."""
        return ()

    def closing_chunks(self) -> Iterable[Json]:
        return ()

    def failure(self, error: ApiError) -> Json:
        """The last chunk of a stream that fails."""
        return error.body

    def token_bytes(self, token_id: int, opening: bool = False) -> bytes:
        return self.tokenizer.token_bytes(token_id, opening) if self.tokenizer else b""

    def token_text(self, token_id: int, opening: bool = False) -> str:
        return token_text(self.tokenizer, token_id, opening)

    def provenance(self) -> Json:
        """All that it takes to get the answer again. New weights may change it until the first event."""
        return {"system_fingerprint": self.fingerprint, "seed": self.completions[0].request.sampling.seed}

    def usage(self) -> dict[str, int]:
        """The choices of a prompt count it once."""
        firsts = [completion for completion in self.completions if completion.request.sampling.choice == 0]
        return {
            "prompt_tokens": sum(len(completion.request.prompt) for completion in firsts),
            "completion_tokens": sum(len(completion.tokens) for completion in self.completions),
            "cached_tokens": sum(completion.cached_tokens for completion in firsts),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.record, self.job = scope["record"], scope["job"]
        for completion in self.completions:
            completion.request = replace(completion.request, group=self.record.id, owner=self.job.owner)
        requests, queued = [completion.request for completion in self.completions], time.monotonic()
        started_at = self.service.engine.scheduler.started_at
        with self.service.running(self.job, requests) as inbox:
            try:
                if self.stream:
                    await self._send_stream(inbox, scope, send)
                else:
                    async for _ in self._events(inbox):
                        pass
                    await JsonAnswer(self.whole())(scope, receive, send)
            finally:
                started = min(started_at.get(request, time.monotonic()) for request in requests)
                self.record.facts = {**self.usage(), "queued_seconds": round(started - queued, 3)}
                if self.first_token_seconds:
                    self.record.facts["first_token_seconds"] = round(self.first_token_seconds, 3)

    async def _send_stream(self, inbox: Inbox, scope: Scope, to_client: Send) -> None:
        async def send(message: Message) -> None:
            await to_client(message)
            self._quiet_since = time.monotonic()

        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        scope["wording"] = self.failure
        await self._send_chunks(self.opening_chunks(), send)
        async for index, event in self._events(inbox, idle=partial(self._send_keep_alive, send)):
            pieces = event_pieces(self.chunks(index, event))
            if event.finish_reason or (self.echo and len(self.completions[index].pieces) == 1):
                await send_pieces(self.job, pieces, send)
            else:  # one token's worth, which takes less time than waking a thread
                await send_part("".join(pieces).encode(), send)
        await send_pieces(self.job, event_pieces(self.closing_chunks()), send)
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n" * self.ends_with_done})

    async def _send_keep_alive(self, send: Send) -> None:
        await self._send_chunks(self.keep_alive(), send)

    async def _send_chunks(self, chunks: Iterable[Json], send: Send) -> None:
        """They are encoded off the event loop, as they may repeat much of the request."""
        if listed := list(chunks):
            await send_pieces(self.job, event_pieces(listed), send)

    async def _events(self, inbox: Inbox, idle: Idle | None = None) -> AsyncIterator[tuple[int, Event]]:
        metrics, places = self.service.metrics, {one.request: index for index, one in enumerate(self.completions)}
        previous: dict[int, float] = {}
        while places:
            if not inbox.empty():
                await asyncio.sleep(0)  # a backlog must not keep the event loop
            if (event := await self._next(inbox, idle)).error:
                status = 400 if event.error_field else 500
                await self.job.fail(ApiError(status, event.error, event.error_field, "generation_failed"))
            index, elapsed = places[event.request], time.monotonic() - self.record.arrived
            self.completions[index].add(event)
            self.fingerprint = event.fingerprint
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

    async def _next(self, inbox: Inbox, idle: Idle | None) -> Event:
        """Events may come and send nothing, as those of a custom tool's input do, so the wait is from the last sent."""
        while idle:
            if (left := self._quiet_since + KEEP_ALIVE - time.monotonic()) > 0:
                with suppress(TimeoutError):
                    async with asyncio.timeout(left):
                        return await inbox.get()
            await idle()
            self._quiet_since = time.monotonic()
        return await inbox.get()
