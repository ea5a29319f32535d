"""What the routes share: the engine's thread, and the way from its events to each open request."""

import asyncio
import logging
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

from fastapi import Depends
from fastapi import Request as HttpRequest

from latentserve.kernels.progress import under_way
from latentserve.model.chat.chat_format import ChatFormat
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.encoders.spec import EncoderTask
from latentserve.model.loader.names import DEFAULT_SOURCE
from latentserve.service.api.core.grammars import Grammars
from latentserve.service.api.core.metrics import Metrics
from latentserve.service.api.http.errors import ApiError
from latentserve.service.api.http.jobs import Job, Load
from latentserve.service.api.options import ServerOptions
from latentserve.service.engine.embedder import Embedder, wanted_encoders
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.engines import Engines, EngineThread
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.fingerprint import Fingerprint
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.request import Event, Request
from latentserve.service.engine.sequence import CACHED_TOP_LOGPROBS

DRAINING = "The server is shutting down."

# The bytes that the engine and a reply keep for each of these.
SEQUENCE_BYTES, PROMPT_TOKEN_BYTES, TOKEN_BYTES, ALTERNATIVE_BYTES = 4096, 40, 400, 130

Inbox = asyncio.Queue[Event]

logger = logging.getLogger("latentserve")


class Service:
    grammars: Grammars  # once it has started
    logs_requests = True

    def __init__(self, options: ServerOptions, engine_options: EngineOptions) -> None:
        self.options, self.engine_options = options, engine_options
        self.model_name = options.served_model_name or engine_options.model or DEFAULT_SOURCE
        for name in engine_options.adapters.keys() & {self.model_name, *wanted_encoders(engine_options).values()}:
            raise ValueError(f"--lora names an adapter {name}, which is a served model's name.")
        self.replica = secrets.token_hex(4)
        self.load = Load(options.stall_timeout)
        self.metrics = Metrics(lambda: self.load.intake.pending + self.grammars.lanes.pending)
        self.metrics.held.set_function(lambda: self.load.held)
        self.draining = self.closed = False  # `/ready` says no; and then, new requests are refused too
        self.updating = asyncio.Lock()
        self.inboxes: dict[Request, tuple[Job, Inbox]] = {}  # until the answer has been sent, so slow readers count too
        self.lost: tuple[str, float] | None = None  # how a stage was, and when
        self._worker: EngineThread | None = None

    @property
    def started(self) -> bool:
        return self._worker is not None

    def start(self, engines: Engines, grammars: Grammars) -> None:
        """Call this on the event loop."""
        soon = asyncio.get_running_loop().call_soon_threadsafe
        self.grammars = grammars
        self._worker = EngineThread(
            engines, lambda events: soon(self._deliver, events), lambda why: soon(self.abort, why, "engine_fault")
        )
        self.metrics.engine = engines.generator
        if engines.generator:
            engines.generator.executor.on_stage_lost(lambda fault: soon(self._lose_stage, fault))

    def _lose_stage(self, fault: str) -> None:
        logger.error("%s", fault)
        self.lost = fault, time.monotonic()
        self.abort(fault, "engine_fault")

    def stop(self) -> None:
        if self._worker:
            self.grammars.close()
            self._worker.stop(timeout=2)
            if self._worker.engines.generator:
                self._worker.engines.generator.close()

    def flush_pages(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for pages to reach `--prefix-cache-dir`. Returns whether none is left."""
        engine = self._worker.engines.generator if self._worker else None
        return not engine or not engine.disk_store or engine.disk_store.flush(timeout)

    def fault(self) -> str | None:
        """Why the process should be restarted, if it should."""
        if self._worker is None:
            return None
        if self.lost or self._worker.death:
            return self.lost[0] if self.lost else self._worker.death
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
    def worker(self) -> EngineThread:
        if self._worker is None:
            message = f"The server is loading its model. {under_way() or '/ready turns 200 when it is done.'}"
            raise ApiError(503, message, code="loading")
        if fault := self.fault():
            raise ApiError(503, fault, code="engine_fault")
        return self._worker

    @property
    def engines(self) -> Engines:
        return self.worker.engines

    @property
    def engine(self) -> Engine:
        if engine := self.engines.generator:
            return engine
        raise ApiError(
            404, f"This server has no model that generates. It has {self._listed}.", "model", "model_not_found"
        )

    @property
    def encoders(self) -> dict[EncoderTask, tuple[str, Embedder]]:
        """Each with the name that clients use."""
        served = None if self.engines.generator else next(iter(self.engines.encoders))
        return {
            kind: (self.model_name if kind == served else one.name, one) for kind, one in self.engines.encoders.items()
        }

    @property
    def fingerprints(self) -> dict[str, Fingerprint]:
        """Of every model and adapter, by name."""
        generating = self.engines.generator.fingerprints if self.engines.generator else {}
        named = {name or self.model_name: one for name, one in generating.items()}
        return named | {name: one.fingerprint for name, one in self.encoders.values() if name not in named}

    @property
    def _listed(self) -> str:
        return ", ".join(map(repr, self.fingerprints))

    def encoder(self, kind: EncoderTask, name: str | None) -> tuple[str, Embedder]:
        if not (found := self.encoders.get(kind)):
            raise ApiError(
                404, f"This server has no {kind} model. Start it with --{kind}-model.", "model", "model_not_found"
            )
        if name not in (None, found[0]):
            raise ApiError(
                404, f"This server's {kind} model is {found[0]!r}, not {name!r}.", "model", "model_not_found"
            )
        return found

    def tokenizer(self, needed_by: str) -> Tokenizer:
        if self.engine.tokenizer is None:
            raise RequestError(needed_by, f"{needed_by} needs a tokenizer, and the model has none. Use token ids.")
        return self.engine.tokenizer

    def dialect(self, needed_by: str) -> ChatFormat:
        self.tokenizer(needed_by)
        return self.engine.chat_format

    def check_model(self, name: str | None) -> str:
        """Of one that is to generate. Returns its adapter's name, if it is one."""
        if name and name in self.engine.fingerprints:
            return name
        if name not in (None, self.model_name):
            names = ", ".join(repr(one or self.model_name) for one in self.engine.fingerprints)
            raise ApiError(404, f"This server has the model {names}, not {name!r}.", "model", "model_not_found")
        return ""

    def admit(self, job: Job) -> None:
        """Count a request as load from before its body is parsed until its answer has been sent."""
        if self.closed:
            raise ApiError(503, DRAINING, code="draining")
        self._check_room(len(self.load.admitted))
        self.load.admitted.add(job)

    def _check_room(self, taken: int) -> None:
        seats = (
            engine.scheduler.max_num_seqs if (engine := self.engines.generator) else self.engine_options.max_num_seqs
        )
        if taken >= seats + self.options.max_queued_requests:
            message = f"The queue is full, with {self.options.max_queued_requests} requests waiting. Try again soon."
            raise ApiError(429, message, code="queue_full")

    @contextmanager
    def running(self, job: Job, requests: Sequence[Request]) -> Iterator[Inbox]:
        """Run requests for as long as the block lasts."""
        if len(requests) > 1:  # others' many choices never keep a single sequence out
            self._check_room(len(self.inboxes))
        job.hold(sum(map(_prompt_bytes, requests)))
        worker, engine, inbox = self.worker, self.engine, Inbox()
        for request in requests:
            self.inboxes[request] = job, inbox
        worker.add(engine, *requests)
        try:
            yield inbox
        finally:
            for request in requests:
                del self.inboxes[request]
                worker.remove(engine, request)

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
    scores = 0 if request.prompt_logprobs is None else 2 + max(request.prompt_logprobs, CACHED_TOP_LOGPROBS)
    return SEQUENCE_BYTES + len(request.prompt) * (PROMPT_TOKEN_BYTES + scores * ALTERNATIVE_BYTES)


async def _service(request: HttpRequest) -> Service:
    return request.app.state.service


Served = Annotated[Service, Depends(_service)]
