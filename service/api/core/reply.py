"""The response of a generating route. It runs the requests, and sends their events as one body or as a stream."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeAlias

from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from latentserve.service.api.core.prompts import token_text
from latentserve.service.api.core.service import Service
from latentserve.service.api.core.state import EventQueue
from latentserve.service.api.http.encoding import (
    STREAM_HEADERS,
    Json,
    JsonResponse,
    encode_events,
    send_bytes,
    send_fragments,
)
from latentserve.service.api.http.errors import ApiError
from latentserve.service.api.http.jobs import Job
from latentserve.service.api.http.request_log import RequestLog
from latentserve.service.api.http.usage import TokenCounts
from latentserve.service.engine.request import Completion, Event, Request

OnIdle: TypeAlias = Callable[[], Awaitable[None]]

KEEP_ALIVE = 10.0  # seconds that a stream may be silent
STREAM_RESPONSES: dict[int | str, Json] = {200: {"content": {"text/event-stream": {}}}}  # for the OpenAPI document


class Reply(Response, ABC):
    """The base of each protocol's response. A subclass says how completions and events look as JSON.

    In a body or a chunk, a list that grows with the answer should be an iterator, which is read while it is sent.
    """

    log: RequestLog  # set when the response starts
    job: Job
    echo = False  # whether a choice's first chunk holds its prompt
    ends_with_done = True  # whether a stream ends with OpenAI's `data: [DONE]`

    def __init__(self, service: Service, requests: Sequence[Request], stream: bool) -> None:
        super().__init__()
        engine = service.engine
        adapter = requests[0].adapter
        self.service = service
        self.stream = stream
        self.tokenizer = engine.tokenizer
        self.model_name = adapter or service.model_name
        self.fingerprint = engine.fingerprints.get(adapter, engine.fingerprint).name
        self.completions = [Completion(request) for request in requests]
        self.first_token_seconds = 0.0
        self.total_seconds = 0.0
        self._last_send_time = 0.0

    # What a subclass defines

    @abstractmethod
    def full_body(self) -> Json:
        """Return the body of a response that is not streamed, once every completion has finished."""

    @abstractmethod
    def event_chunks(self, index: int, event: Event) -> Iterable[Json]:
        """Return what a stream sends for an event, which `completions[index]` already includes."""

    def amended(self, event: Event) -> Event:
        """Return an event as the response is to have it. Giving it a `finish_reason` ends its request early."""
        return event

    def opening_chunks(self) -> Iterable[Json]:
        return ()

    def keep_alive_chunks(self) -> Iterable[Json]:
        """Return what a stream sends while it has nothing to say, as during a long prefill."""
        return ()

    def closing_chunks(self) -> Iterable[Json]:
        return ()

    def error_chunk(self, error: ApiError) -> Json:
        """Return the last chunk of a stream that fails."""
        return error.body

    # What a subclass builds them from

    def token_bytes(self, token_id: int, starts_text: bool = False) -> bytes:
        return self.tokenizer.token_bytes(token_id, starts_text) if self.tokenizer else b""

    def token_text(self, token_id: int, starts_text: bool = False) -> str:
        return token_text(self.tokenizer, token_id, starts_text)

    def provenance(self) -> Json:
        """Return the fields that reproduce the answer. A weight update may change them until the first event."""
        return {"system_fingerprint": self.fingerprint, "seed": self.completions[0].request.sampling.seed}

    def token_counts(self) -> TokenCounts:
        """Count the tokens so far. A prompt with several choices counts once."""
        first_choices = [completion for completion in self.completions if completion.request.sampling.choice == 0]
        return TokenCounts(
            prompt_tokens=sum(len(completion.request.prompt) for completion in first_choices),
            completion_tokens=sum(len(completion.tokens) for completion in self.completions),
            cached_tokens=sum(completion.cached_tokens for completion in first_choices),
        )

    # Running the requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.log = scope["log"]
        self.job = scope["job"]
        for completion in self.completions:
            completion.request = replace(completion.request, group=self.log.id, owner=self.job.owner)
        requests = [completion.request for completion in self.completions]
        self.service.state.metrics.count_tokens(self.job, self.service.model_name)
        queue_time = time.monotonic()
        start_times = self.service.engine.scheduler.started_at
        with self.service.running(self.job, requests) as queue:
            try:
                if self.stream:
                    await self._send_stream(queue, scope, send)
                else:
                    async for _ in self._events(queue):
                        pass
                    await JsonResponse(self.full_body())(scope, receive, send)
            finally:
                self._count_unanswered(queue, start_times)
                start_time = min(start_times.get(request, time.monotonic()) for request in requests)
                self.log.queued_seconds = start_time - queue_time
                self.log.first_token_seconds = self.first_token_seconds or None

    def _add(self, event: Event, completion: Completion) -> None:
        """Add an event to its completion, and its tokens to the job's count. The first event brings the prompt's."""
        counts = TokenCounts(completion_tokens=int(event.token is not None))
        if _awaits_prompt(completion):
            counts = counts._replace(prompt_tokens=len(event.request.prompt), cached_tokens=event.cached_tokens)
        completion.add(event)
        self.job.tokens.add(counts)

    def _count_unanswered(self, queue: EventQueue, started: Container[Request]) -> None:
        """Count what the engine did for a request that is cut short: unread tokens, and prompts that it had begun."""
        unfinished = {completion.request: completion for completion in self.completions if not completion.finish_reason}
        while not queue.empty():
            event = queue.get_nowait()
            if event.request in unfinished and not event.error:
                self._add(event, unfinished[event.request])
        for request, completion in unfinished.items():
            if _awaits_prompt(completion) and request in started:
                self.job.tokens.add(TokenCounts(prompt_tokens=len(request.prompt)))

    async def _send_stream(self, queue: EventQueue, scope: Scope, send_to_client: Send) -> None:
        async def send(message: Message) -> None:
            await send_to_client(message)
            self._last_send_time = time.monotonic()

        async def send_keep_alive() -> None:
            await self._send_chunks(self.keep_alive_chunks(), send)

        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        scope["error_format"] = self.error_chunk
        await self._send_chunks(self.opening_chunks(), send)
        async for index, event in self._events(queue, on_idle=send_keep_alive):
            fragments = encode_events(self.event_chunks(index, event))
            holds_prompt = self.echo and len(self.completions[index].pieces) == 1
            if event.finish_reason or holds_prompt:
                await send_fragments(self.job, fragments, send)
            else:  # encoding one token takes less time than waking a thread
                await send_bytes("".join(fragments).encode(), send)
        await send_fragments(self.job, encode_events(self.closing_chunks()), send)
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n" if self.ends_with_done else b""})

    async def _send_chunks(self, chunks: Iterable[Json], send: Send) -> None:
        """Send chunks that are encoded off the event loop, as they may repeat much of the request."""
        chunks = list(chunks)
        if chunks:
            await send_fragments(self.job, encode_events(chunks), send)

    async def _events(self, queue: EventQueue, on_idle: OnIdle | None = None) -> AsyncIterator[tuple[int, Event]]:
        """Yield each event with its completion's index, after adding it to that completion and to the metrics."""
        metrics = self.service.metrics
        unfinished = {completion.request: index for index, completion in enumerate(self.completions)}
        last_token_seconds: dict[int, float] = {}
        while unfinished:
            if not queue.empty():
                await asyncio.sleep(0)  # a backlog must not keep the event loop from other requests
            event = await self._next_event(queue, on_idle)
            if event.error:
                status = 400 if event.error_field else 500
                await self.job.fail(ApiError(status, event.error, event.error_field, "generation_failed"))
            event = self.amended(event)
            index = unfinished[event.request]
            elapsed = time.monotonic() - self.log.arrival_time
            self._add(event, self.completions[index])
            self.fingerprint = event.fingerprint
            self.first_token_seconds = self.first_token_seconds or elapsed
            self.total_seconds = elapsed
            if index in last_token_seconds:
                metrics.inter_token_latency.observe(elapsed - last_token_seconds[index])
            else:
                metrics.time_to_first_token.observe(elapsed)
            last_token_seconds[index] = elapsed
            if event.finish_reason:
                metrics.request_success[event.finish_reason].inc()
                metrics.e2e_request_latency.observe(elapsed)
                del unfinished[event.request]
            yield index, event

    async def _next_event(self, queue: EventQueue, on_idle: OnIdle | None) -> Event:
        """Wait for an event, and call `on_idle` whenever nothing has been sent for `KEEP_ALIVE` seconds.

        The wait counts from the last write, since some events send nothing, as those of a custom tool's input do.
        """
        if on_idle is None:
            return await queue.get()
        while True:
            seconds_left = self._last_send_time + KEEP_ALIVE - time.monotonic()
            if seconds_left > 0:
                with suppress(TimeoutError):
                    async with asyncio.timeout(seconds_left):
                        return await queue.get()
            await on_idle()
            self._last_send_time = time.monotonic()


def _awaits_prompt(completion: Completion) -> bool:
    """Whether a completion's prompt is still to be counted. Of several choices, the first stands for their prompt."""
    return completion.request.sampling.choice == 0 and not completion.pieces
