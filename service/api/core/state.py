"""The state that all models and routes share: the engines' thread, the loaded models, admission, and health."""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from latentserve.kernels.progress import describe_progress
from latentserve.service.api.core.grammars import Grammars
from latentserve.service.api.core.metrics import EngineStatus, Metrics
from latentserve.service.api.http.errors import ApiError
from latentserve.service.api.http.jobs import Job, JobTracker, ThreadLanes
from latentserve.service.api.http.key_limits import KeyLimits
from latentserve.service.api.http.keys import Keyring
from latentserve.service.api.options import KeyOptions, ServerOptions
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.engines import Engines, EngineThread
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


class LoadedModel(NamedTuple):
    """All that a model holds while it is loaded."""

    engines: Engines
    grammars: Grammars

    def close(self) -> None:
        """End its child processes."""
        self.grammars.close()
        if self.engines.generator:
            self.engines.generator.close()

    def flush_pages(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for pages to reach `--prefix-cache-dir`. Returns whether all did."""
        engine = self.engines.generator
        return not engine or not engine.disk_store or engine.disk_store.flush(timeout)


class ServerState:
    """The bridge between the event loop and the engines' thread. It exists before any model has loaded."""

    def __init__(self, options: ServerOptions, *, logs_requests: bool = True) -> None:
        self.options = options
        self.logs_requests = logs_requests
        self.replica = secrets.token_hex(4)  # tells this process from others behind one proxy
        self.keys = Keyring(options.keys)
        self.key_limits = KeyLimits()
        self.jobs = JobTracker(options.stall_timeout)
        self.metrics = Metrics(self._engine_statuses)
        self.metrics.request_memory_bytes.set_function(lambda: self.jobs.charged_bytes)
        self.draining = False  # /ready fails, but requests are still taken
        self.closed = False  # new requests are refused too
        self.loaded: dict[str, LoadedModel] = {}  # by name. Nothing else keeps a model, so removing one frees it.
        self.backend_name = ""  # set with the first model
        # A sequence stays here until its answer has been sent, so a client that reads slowly counts too.
        self.open_sequences: dict[Request, tuple[Job, EventQueue]] = {}
        self.lost_stage: LostStage | None = None
        self._engine_thread: EngineThread | None = None

    # Starting and stopping

    @property
    def started(self) -> bool:
        return self._engine_thread is not None

    def add_model(self, name: str, model: LoadedModel) -> None:
        """Have the engines' thread run a model. The first starts that thread. Call this on the event loop."""
        call_on_loop = asyncio.get_running_loop().call_soon_threadsafe

        def on_events(events: list[Event]) -> None:
            call_on_loop(self._deliver, events)

        def on_failure(reason: str) -> None:
            call_on_loop(self.abort, reason, "engine_fault")

        def on_stage_lost(reason: str) -> None:
            call_on_loop(self._lose_stage, reason)

        if self._engine_thread is None:
            self._engine_thread = EngineThread(on_events, on_failure)
            self.backend_name = model.engines.backend.name
        self._engine_thread.attach(name, model.engines)
        self.loaded[name] = model
        if model.engines.generator:
            model.engines.generator.executor.on_stage_lost(on_stage_lost)

    def _lose_stage(self, reason: str) -> None:
        logger.error("%s", reason)
        self.lost_stage = LostStage(reason, time.monotonic())
        self.abort(reason, "engine_fault")

    async def remove_model(self, name: str) -> None:
        """Stop running a model that has no open request, and let go of it."""
        assert self._engine_thread
        model = self.loaded.pop(name)
        await asyncio.wrap_future(self._engine_thread.detach(model.engines))
        await asyncio.to_thread(model.flush_pages, self.options.shutdown_timeout)
        model.close()

    def stop(self) -> None:
        if self._engine_thread:
            self._engine_thread.stop(timeout=2)
        for model in self.loaded.values():
            model.close()

    def flush_pages(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for every model's pages to reach the disk. Returns whether all did."""
        deadline = time.monotonic() + timeout
        return all(model.flush_pages(max(0, deadline - time.monotonic())) for model in self.loaded.values())

    # Health

    def fault(self) -> str | None:
        """Return why the process should be restarted, or None if it is healthy."""
        if self._engine_thread is None:
            return None
        if self.lost_stage:
            return self.lost_stage.reason
        if self._engine_thread.failure:
            return self._engine_thread.failure
        # For each kind of work: its threads, and the model that it is for, if that is known.
        activities: list[tuple[str, EngineThread | ThreadLanes, str | None]] = [
            ("The engine", self._engine_thread, self._engine_thread.stepping),
            ("Preparing a request", self.jobs.input_lanes, None),
            *(("Compiling a grammar", model.grammars.lanes, name) for name, model in self.loaded.copy().items()),
            ("Encoding an answer", self.jobs.output_lanes, None),
        ]
        for activity, threads, model_name in activities:
            seconds = threads.stalled_for()
            if seconds > self.options.stall_timeout:
                on_model = f", on {model_name}" if model_name else ""
                return f"{activity} has made no progress for {seconds:.0f} s{on_model}."
        return None

    def check_serving(self) -> None:
        """Raise a 503 while the first model loads, and after a fault."""
        if not self.started:
            message = f"The server is loading its model. {describe_progress() or '/ready turns 200 when it is done.'}"
            raise ApiError(503, message, code="loading")
        if fault := self.fault():
            raise ApiError(503, fault, code="engine_fault")

    @property
    def engine_thread(self) -> EngineThread:
        self.check_serving()
        assert self._engine_thread
        return self._engine_thread

    def _engine_statuses(self) -> Iterator[EngineStatus]:
        first_name = next(iter(self.loaded), "")  # which stands for the model of a body that is still being parsed
        preparing = [job.model or first_name for job in self.jobs.open if job.is_preparing]
        for name, model in self.loaded.items():
            if engine := model.engines.generator:
                yield EngineStatus(name, engine, preparing.count(name))

    # Running requests

    def admit(self, job: Job) -> None:
        """Count a request against the queue's limit, from before its body is parsed until its response is sent."""
        if self.closed:
            raise ApiError(503, DRAINING, code="draining")
        self.check_serving()
        self.key_limits.admit(job)
        if len(self.jobs.admitted) >= self._max_open:
            victim = self.jobs.victim_for_place(job.owner)
            if not victim:
                raise self._queue_full()
            del self.jobs.admitted[victim]
            victim.cancel(self._queue_full())
        self.jobs.admitted[job] = None

    @property
    def _max_open(self) -> int:
        max_running = sum(model.engines.max_num_seqs for model in self.loaded.values())
        return max(1, max_running) + self.options.max_queued_requests

    def _check_choices(self, job: Job, num_choices: int) -> None:
        """Refuse several sequences while the open ones fill the queue, if their owner would then have the most."""
        if len(self.open_sequences) >= self._max_open:
            held = Counter(other.owner for other, _ in self.open_sequences.values())
            if held[job.owner] + num_choices > max(held.values()):
                raise self._queue_full()

    def _queue_full(self) -> ApiError:
        message = f"The queue is full, with {self.options.max_queued_requests} requests waiting. Try again soon."
        return ApiError(429, message, code="queue_full")

    @contextmanager
    def running(self, job: Job, engine: Engine, requests: Sequence[Request]) -> Iterator[EventQueue]:
        """Give requests to an engine, and yield the queue of their events. Leaving the block aborts what is left."""
        self.key_limits.reserve_sequences(job, requests)
        # A single sequence skips this check, so that other requests' many choices cannot keep it out.
        if len(requests) > 1:
            self._check_choices(job, len(requests))
        job.charge(sum(map(_sequence_bytes, requests)))
        engine_thread = self.engine_thread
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

    def replace_keys(self, keys: dict[str, KeyOptions]) -> None:
        """Take new keys, and end the open requests of every caller that has none of them."""
        self.keys.replace(keys)
        self.key_limits.keep_only(self.keys.callers)
        for job in self.jobs.open:
            if job.owner and job.owner not in self.keys.callers:
                message = "The server's keys have changed, and this request has none of them."
                job.cancel(ApiError(401, message, code="invalid_api_key"))

    def _deliver(self, events: list[Event]) -> None:
        for event in events:
            if event.request in self.open_sequences:
                job, queue = self.open_sequences[event.request]
                job.has_output = True
                job.charge(OUTPUT_TOKEN_BYTES + TOP_LOGPROB_BYTES * (len(event.token.top) if event.token else 0))
                queue.put_nowait(event)


def _sequence_bytes(request: Request) -> int:
    """Estimate the memory that a sequence takes before it has generated anything."""
    bytes_per_token = PROMPT_TOKEN_BYTES
    if request.prompt_logprobs is not None:
        bytes_per_token += TOP_LOGPROB_BYTES * (2 + max(request.prompt_logprobs, CACHED_TOP_LOGPROBS))
    return SEQUENCE_BYTES + len(request.prompt) * bytes_per_token
