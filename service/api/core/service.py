"""What the routes share: the engine's thread, and the way from its events to each open request."""

import asyncio
import functools
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

from fastapi import Depends
from fastapi import Request as HttpRequest

from latentserve.kernels.progress import under_way
from latentserve.model.chat.dialect import Dialect
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.service.api.core.errors import ApiError
from latentserve.service.api.core.grammars import Grammars
from latentserve.service.api.core.load import Job, Load
from latentserve.service.api.core.metrics import Metrics
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.request import Event, Request
from latentserve.service.engine.scheduling.page_pool import KEPT_ALTERNATIVES
from latentserve.service.engine.worker import Worker
from latentserve.service.options import ServerOptions

STOPPED = "The engine has stopped. The server's log has the cause."
DRAINING = "The server is shutting down."

# The bytes that the engine and a reply keep for each of these.
SEQUENCE_BYTES, PROMPT_TOKEN_BYTES, TOKEN_BYTES, ALTERNATIVE_BYTES = 4096, 40, 400, 130

Inbox = asyncio.Queue[Event]


class Service:
    grammars: Grammars  # once it has started
    logs_requests = True

    def __init__(self, options: ServerOptions, engine_options: EngineOptions) -> None:
        self.options, self.engine_options = options, engine_options
        self.model_name = options.served_model_name or engine_options.model
        self.replica = secrets.token_hex(4)
        self.load, self.metrics = Load(), Metrics(lambda: self.load.intake.pending + self.grammars.lanes.pending)
        self.metrics.held.set_function(lambda: self.load.held)
        self.draining = self.closed = False  # `/ready` says no; and then, new requests are refused too
        self.updating = asyncio.Lock()
        self.inboxes: dict[Request, tuple[Job, Inbox]] = {}  # until the answer has been sent, so slow readers count too
        self._worker: Worker | None = None

    @property
    def started(self) -> bool:
        return self._worker is not None

    def start(self, engine: Engine, grammars: Grammars) -> None:
        """Call this on the event loop."""
        soon = asyncio.get_running_loop().call_soon_threadsafe
        died = functools.partial(soon, self.abort, STOPPED, "engine_fault")
        self.grammars = grammars
        self._worker = Worker(engine, lambda events: soon(self._deliver, events), died)
        self.metrics.watch(engine)

    def stop(self) -> None:
        if self._worker:
            self.grammars.close()
            self._worker.stop(timeout=2)

    def fault(self) -> str | None:
        """Why the process should be restarted, if it should."""
        if self._worker is None:
            return None
        if self._worker.dead:
            return STOPPED
        for name, part in (
            ("The engine", self._worker),
            ("Preparing a request", self.load.intake),
            ("Compiling a grammar", self.grammars.lanes),
            ("Encoding an answer", self.load.output),
        ):
            if (seconds := part.stalled_for()) > self.options.stall_timeout:
                return f"{name} has made no progress for {seconds:.0f} s."
        return None

    @property
    def worker(self) -> Worker:
        if self._worker is None:
            message = f"The server is loading its model. {under_way() or '/ready turns 200 when it is done.'}"
            raise ApiError(503, message, code="loading")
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

    def dialect(self, needed_by: str) -> Dialect:
        self.tokenizer(needed_by)
        return self.engine.dialect

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.model_name):
            message = f"This server has the model {self.model_name!r}, not {name!r}."
            raise ApiError(404, message, "model", "model_not_found")

    def admit(self, job: Job) -> None:
        """Count a request as load from before its body is parsed until its answer has been sent."""
        if self.closed:
            raise ApiError(503, DRAINING, code="draining")
        self._check_room(len(self.load.admitted))
        self.load.admitted.add(job)

    def _check_room(self, taken: int) -> None:
        if taken >= self.engine.scheduler.max_sequences + self.options.max_queued_requests:
            message = f"The queue is full, with {self.options.max_queued_requests} requests waiting. Try again soon."
            raise ApiError(429, message, code="queue_full")

    @contextmanager
    def running(self, job: Job, requests: Sequence[Request]) -> Iterator[Inbox]:
        """Run requests for as long as the block lasts."""
        if len(requests) > 1:  # others' many choices never keep a single sequence out
            self._check_room(len(self.inboxes))
        job.hold(sum(map(_prompt_bytes, requests)))
        worker, inbox = self.worker, Inbox()
        for request in requests:
            self.inboxes[request] = job, inbox
        worker.add(*requests)
        try:
            yield inbox
        finally:
            for request in requests:
                del self.inboxes[request]
                worker.remove(request)

    def abort(self, reason: str, code: str) -> None:
        """End every open request with a 503."""
        for job in self.load.admitted:
            job.end(ApiError(503, reason, code=code))

    def _deliver(self, events: list[Event]) -> None:
        for event in events:
            if event.request in self.inboxes:
                job, inbox = self.inboxes[event.request]
                job.hold(TOKEN_BYTES + ALTERNATIVE_BYTES * event.request.top_logprobs)
                inbox.put_nowait(event)


def _prompt_bytes(request: Request) -> int:
    scores = 0 if request.prompt_logprobs is None else 2 + max(request.prompt_logprobs, KEPT_ALTERNATIVES)
    return SEQUENCE_BYTES + len(request.prompt) * (PROMPT_TOKEN_BYTES + scores * ALTERNATIVE_BYTES)


async def _service(request: HttpRequest) -> Service:
    return request.app.state.service


Served = Annotated[Service, Depends(_service)]
