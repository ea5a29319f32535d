"""The state that all routes share: the engine's thread, the served models by name, admission, and health."""

import asyncio
import logging
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from latentserve.kernels.progress import describe_progress
from latentserve.model.chat.chat_format import ChatFormat
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.encoders.spec import EncoderTask
from latentserve.model.loader.names import DEFAULT_SOURCE
from latentserve.service.api.core.grammars import Grammars
from latentserve.service.api.core.metrics import Metrics
from latentserve.service.api.http.errors import ApiError
from latentserve.service.api.http.jobs import Job, JobTracker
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

# The bytes that the engine and a reply keep for each sequence, token and top logprob. A job is charged for them.
SEQUENCE_BYTES = 4096
PROMPT_TOKEN_BYTES = 40
OUTPUT_TOKEN_BYTES = 400
TOP_LOGPROB_BYTES = 130

EventQueue = asyncio.Queue[Event]

logger = logging.getLogger("latentserve")


class LostStage(NamedTuple):
    """Why and when the link to a pipeline stage broke."""

    reason: str
    time: float  # by the monotonic clock


class Service:
    """The bridge between the event loop and the engine's thread. It exists before the model has loaded."""

    grammars: Grammars  # set by `start`

    def __init__(self, options: ServerOptions, engine_options: EngineOptions, *, logs_requests: bool = True) -> None:
        self.options = options
        self.engine_options = engine_options
        self.logs_requests = logs_requests
        self.model_name = options.served_model_name or engine_options.model or DEFAULT_SOURCE
        model_names = {self.model_name, *wanted_encoders(engine_options).values()}
        if clashes := engine_options.adapters.keys() & model_names:
            raise ValueError(f"--lora names an adapter {min(clashes)}, which is a served model's name.")
        self.replica = secrets.token_hex(4)  # tells this process from others behind one proxy
        self.jobs = JobTracker(options.stall_timeout)
        self.metrics = Metrics(lambda: self.jobs.input_lanes.num_pending + self.grammars.lanes.num_pending)
        self.metrics.request_memory_bytes.set_function(lambda: self.jobs.charged_bytes)
        self.draining = False  # /ready fails, but requests are still taken
        self.closed = False  # new requests are refused too
        self.update_lock = asyncio.Lock()  # one update of the weights or adapters at a time
        # A sequence stays here until its answer has been sent, so a client that reads slowly counts too.
        self.open_sequences: dict[Request, tuple[Job, EventQueue]] = {}
        self.lost_stage: LostStage | None = None
        self._engine_thread: EngineThread | None = None

    # Starting, stopping and health

    @property
    def started(self) -> bool:
        return self._engine_thread is not None

    def start(self, engines: Engines, grammars: Grammars) -> None:
        """Start the engine's thread. Call this on the event loop."""
        call_on_loop = asyncio.get_running_loop().call_soon_threadsafe

        def on_events(events: list[Event]) -> None:
            call_on_loop(self._deliver, events)

        def on_failure(reason: str) -> None:
            call_on_loop(self.abort, reason, "engine_fault")

        def on_stage_lost(reason: str) -> None:
            call_on_loop(self._lose_stage, reason)

        self.grammars = grammars
        self._engine_thread = EngineThread(engines, on_events, on_failure)
        self.metrics.engine = engines.generator
        if engines.generator:
            engines.generator.executor.on_stage_lost(on_stage_lost)

    def _lose_stage(self, reason: str) -> None:
        logger.error("%s", reason)
        self.lost_stage = LostStage(reason, time.monotonic())
        self.abort(reason, "engine_fault")

    def stop(self) -> None:
        if self._engine_thread:
            self.grammars.close()
            self._engine_thread.stop(timeout=2)
            if self._engine_thread.engines.generator:
                self._engine_thread.engines.generator.close()

    def flush_pages(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for pages to reach `--prefix-cache-dir`. Returns whether all did."""
        engine = self._engine_thread.engines.generator if self._engine_thread else None
        return not engine or not engine.disk_store or engine.disk_store.flush(timeout)

    def fault(self) -> str | None:
        """Return why the process should be restarted, or None if it is healthy."""
        if self._engine_thread is None:
            return None
        if self.lost_stage:
            return self.lost_stage.reason
        if self._engine_thread.failure:
            return self._engine_thread.failure
        for activity, threads in (
            ("The engine", self._engine_thread),
            ("Preparing a request", self.jobs.input_lanes),
            ("Compiling a grammar", self.grammars.lanes),
            ("Encoding an answer", self.jobs.output_lanes),
        ):
            seconds = threads.stalled_for()
            if seconds > self.options.stall_timeout:
                return f"{activity} has made no progress for {seconds:.0f} s."
        return None

    # The served models. Each of these raises the client's error if what it names is not available.

    @property
    def engine_thread(self) -> EngineThread:
        if self._engine_thread is None:
            message = f"The server is loading its model. {describe_progress() or '/ready turns 200 when it is done.'}"
            raise ApiError(503, message, code="loading")
        if fault := self.fault():
            raise ApiError(503, fault, code="engine_fault")
        return self._engine_thread

    @property
    def engines(self) -> Engines:
        return self.engine_thread.engines

    @property
    def engine(self) -> Engine:
        """The engine that generates text."""
        if engine := self.engines.generator:
            return engine
        names = ", ".join(map(repr, self.fingerprints))
        raise model_not_found(f"This server has no model that generates. It has {names}.")

    @property
    def encoders(self) -> dict[EncoderTask, tuple[str, Embedder]]:
        """The embedding and rerank models, each with the name that clients use for it."""
        engines = self.engines
        main_task = None if engines.generator else next(iter(engines.encoders))
        return {
            task: (self.model_name if task == main_task else embedder.name, embedder)
            for task, embedder in engines.encoders.items()
        }

    @property
    def fingerprints(self) -> dict[str, Fingerprint]:
        """The fingerprint of every model and LoRA adapter, by the name that clients use."""
        generator = self.engines.generator
        by_adapter = generator.fingerprints if generator else {}
        # The adapter name "" stands for the base model.
        by_name = {adapter or self.model_name: fingerprint for adapter, fingerprint in by_adapter.items()}
        return by_name | {
            name: embedder.fingerprint for name, embedder in self.encoders.values() if name not in by_name
        }

    def encoder(self, task: EncoderTask, requested_name: str | None) -> tuple[str, Embedder]:
        """Return the embedding or the rerank model, with its name."""
        if task not in self.encoders:
            raise model_not_found(f"This server has no {task} model. Start it with --{task}-model.")
        name, embedder = self.encoders[task]
        if requested_name not in (None, name):
            raise model_not_found(f"This server's {task} model is {name!r}, not {requested_name!r}.")
        return name, embedder

    def tokenizer(self, needed_by: str) -> Tokenizer:
        """Return the tokenizer. If the model has none, the error blames the field `needed_by`."""
        tokenizer = self.engine.tokenizer
        if tokenizer is None:
            raise RequestError(needed_by, f"{needed_by} needs a tokenizer, and the model has none. Use token ids.")
        return tokenizer

    def chat_format(self, needed_by: str) -> ChatFormat:
        """Return the model's chat format, which needs a tokenizer too."""
        self.tokenizer(needed_by)
        return self.engine.chat_format

    def check_model(self, name: str | None) -> str:
        """Check a generating request's `model`. Returns the LoRA adapter that it names, or "" for the base model."""
        if name and name in self.engine.fingerprints:
            return name
        if name not in (None, self.model_name):
            names = ", ".join(repr(adapter or self.model_name) for adapter in self.engine.fingerprints)
            raise model_not_found(f"This server has the model {names}, not {name!r}.")
        return ""

    # Running requests

    def admit(self, job: Job) -> None:
        """Count a request against the queue's limit, from before its body is parsed until its response is sent."""
        if self.closed:
            raise ApiError(503, DRAINING, code="draining")
        self._check_queue(len(self.jobs.admitted))
        self.jobs.admitted.add(job)

    def _check_queue(self, num_open: int) -> None:
        engine = self.engines.generator
        max_running = engine.scheduler.max_num_seqs if engine else self.engine_options.max_num_seqs
        if num_open >= max_running + self.options.max_queued_requests:
            message = f"The queue is full, with {self.options.max_queued_requests} requests waiting. Try again soon."
            raise ApiError(429, message, code="queue_full")

    @contextmanager
    def running(self, job: Job, requests: Sequence[Request]) -> Iterator[EventQueue]:
        """Give requests to the engine, and yield the queue of their events. Leaving the block aborts what is left."""
        # A single sequence skips this check, so that other requests' many choices cannot keep it out.
        if len(requests) > 1:
            self._check_queue(len(self.open_sequences))
        job.charge(sum(map(_sequence_bytes, requests)))
        engine_thread = self.engine_thread
        engine = self.engine
        queue = EventQueue()
        for request in requests:
            self.open_sequences[request] = (job, queue)
        engine_thread.add(engine, *requests)
        try:
            yield queue
        finally:
            for request in requests:
                del self.open_sequences[request]
                engine_thread.remove(engine, request)

    def abort(self, reason: str, code: str) -> None:
        """End every open request with a 503."""
        for job in self.jobs.admitted:
            job.cancel(ApiError(503, reason, code=code))

    def _deliver(self, events: list[Event]) -> None:
        for event in events:
            if event.request in self.open_sequences:
                job, queue = self.open_sequences[event.request]
                job.charge(OUTPUT_TOKEN_BYTES + TOP_LOGPROB_BYTES * event.request.top_logprobs)
                queue.put_nowait(event)


def model_not_found(message: str) -> ApiError:
    return ApiError(404, message, "model", "model_not_found")


def _sequence_bytes(request: Request) -> int:
    """Estimate the memory that a sequence takes before it has generated anything."""
    bytes_per_token = PROMPT_TOKEN_BYTES
    if request.prompt_logprobs is not None:
        bytes_per_token += TOP_LOGPROB_BYTES * (2 + max(request.prompt_logprobs, CACHED_TOP_LOGPROBS))
    return SEQUENCE_BYTES + len(request.prompt) * bytes_per_token
