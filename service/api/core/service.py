"""What the routes share: the engine's thread, and the way from its events to each open request."""

import asyncio
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

from fastapi import Depends
from fastapi import Request as HttpRequest

from latentserve.model.tokenizer import Tokenizer
from latentserve.service.api.core.errors import ApiError
from latentserve.service.api.core.metrics import Metrics
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.grammar import GrammarCompiler
from latentserve.service.engine.request import Event, Request, RequestError
from latentserve.service.engine.worker import Worker
from latentserve.service.options import ServerOptions

STOPPED = "The engine has stopped. The server's log has the cause."

Inbox = asyncio.Queue[Event | Exception]


class Service:
    def __init__(self, options: ServerOptions, model_name: str) -> None:
        self.options, self.model_name = options, options.served_model_name or model_name
        self.metrics = Metrics()
        self.draining = False
        self.inboxes: dict[Request, Inbox] = {}  # until the answer has been sent, so slow readers count too
        self._worker: Worker | None = None

    def start(self, engine: Engine) -> None:
        """Call this on the event loop."""
        soon = asyncio.get_running_loop().call_soon_threadsafe
        died = functools.partial(soon, self.abort, STOPPED)
        self._worker = Worker(engine, lambda events: soon(self._deliver, events), died)
        self.metrics.watch(engine)

    def stop(self) -> None:
        if self._worker:
            self._worker.stop(timeout=2)

    def fault(self) -> str | None:
        """Why the process should be restarted, if it should."""
        if self._worker and self._worker.dead:
            return STOPPED
        if self._worker and (seconds := self._worker.stalled_for()) > self.options.stall_timeout:
            return f"The engine has made no progress for {seconds:.0f} s."
        return None

    @property
    def worker(self) -> Worker:
        if self._worker is None:
            raise ApiError(503, "The model is still loading. /ready turns 200 when it is done.", code="loading")
        if fault := self.fault():
            raise ApiError(503, fault, code="engine_fault")
        return self._worker

    @property
    def engine(self) -> Engine:
        return self.worker.engine

    def tokenizer(self, needed_by: str) -> Tokenizer:
        if self.engine.tokenizer is None:
            raise RequestError(needed_by, f"{needed_by} needs a tokenizer, and the model has none. Use token ids.")
        return self.engine.tokenizer

    @functools.cached_property
    def grammars(self) -> GrammarCompiler:
        engine = self.engine
        return GrammarCompiler(self.tokenizer("response_format"), engine.decoder.config.vocab_size, engine.end_tokens)

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.model_name):
            message = f"This server has the model {self.model_name!r}, not {name!r}."
            raise ApiError(404, message, "model", "model_not_found")

    def check_room(self) -> None:
        if len(self.inboxes) >= self.engine.scheduler.max_sequences + self.options.max_queued_requests:
            message = f"The queue is full, with {self.options.max_queued_requests} requests waiting. Try again soon."
            raise ApiError(429, message, code="queue_full")

    @contextmanager
    def running(self, requests: Sequence[Request]) -> Iterator[Inbox]:
        """Run requests for as long as the block lasts."""
        self.check_room()
        worker, inbox = self.worker, Inbox()
        for request in requests:
            self.inboxes[request] = inbox
            worker.add(request)
        try:
            yield inbox
        finally:
            for request in requests:
                del self.inboxes[request]
                worker.remove(request)

    def abort(self, reason: str) -> None:
        """End every open request with a 503."""
        for inbox in set(self.inboxes.values()):
            inbox.put_nowait(ApiError(503, reason))

    def _deliver(self, events: list[Event]) -> None:
        for event in events:
            if inbox := self.inboxes.get(event.request):
                inbox.put_nowait(event)


async def _service(request: HttpRequest) -> Service:
    return request.app.state.service


Served = Annotated[Service, Depends(_service)]
