"""Overload control for what requests cost outside the engine: time on threads, and memory.

Each HTTP request is a `Job`. Parsing, templating, tokenizing and JSON encoding are too slow for the event loop, so a
job runs them in `ThreadLanes`. A job is also charged for the memory that it keeps, and when all jobs together pass a
limit, the largest of the owner that holds most is cancelled.
"""

import asyncio
import ctypes
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, NoReturn, TypeVar
from weakref import WeakValueDictionary

import anyio
from anyio.from_thread import check_cancelled

from latentserve.model.cancellation import cancellable
from latentserve.service.api.http.errors import ApiError
from latentserve.service.api.http.keys import Caller
from latentserve.service.api.http.usage import TokenMeter
from latentserve.service.engine.fairness import Candidate, choose_victim, group_by

MAX_REQUEST_MEMORY = 512 * 2**20  # bytes, for all open requests together
THREADS_BY_REQUEST_BYTES = {2**15: 2, 2**18: 1, 2**21: 1, math.inf: 1}  # each lane's size limit, and its threads
TRIM_AFTER_BYTES = 32 * 2**20  # memory is returned to the system each time that requests have freed this much
# The lanes have fewer threads than this, so it is reached only when threads run on after their calls have timed out.
MAX_STUCK_THREADS = 8

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)

Result = TypeVar("Result")


class WorkTimeout(Exception):
    """A call on a thread has passed its time limit."""


class ThreadLanes:
    """A thread pool with a lane for each size of work, so that work waits only behind work of about its own size.

    An owner queues no more calls for a lane than the lane has threads, so owners are served round-robin.
    """

    def __init__(self, threads_by_size: dict[float, int]) -> None:
        self._lanes = {size: anyio.CapacityLimiter(threads) for size, threads in threads_by_size.items()}
        self._owner_slots = WeakValueDictionary[tuple[str, float], asyncio.Semaphore]()
        self._unlimited = anyio.CapacityLimiter(math.inf)
        self._start_times: dict[object, float] = {}  # of the calls that are running

    async def run(self, owner: str, size: float, timeout: float, work: Callable[[], Result]) -> Result:
        """Run `work` on a thread. Cancelling drops it if it is queued, and otherwise stops it at its next check.

        Raises `WorkTimeout` once it has run for `timeout` seconds. Its lane is then free, though its thread may run on.
        """
        lane_size = next(max_size for max_size in self._lanes if size <= max_size)
        lane = self._lanes[lane_size]
        owner_slots = self._owner_slots.setdefault((owner, lane_size), asyncio.Semaphore(int(lane.total_tokens)))
        try:
            # Unlike anyio's timeouts, asyncio's does not wait for the thread.
            async with owner_slots, lane, asyncio.timeout(timeout) as deadline:
                return await anyio.to_thread.run_sync(self._run_tracked, work, limiter=self._unlimited)
        except TimeoutError:
            if deadline.expired():
                raise WorkTimeout from None
            raise

    def stalled_for(self) -> float:
        """Return for how many seconds `MAX_STUCK_THREADS` threads have all been running, or 0 if fewer are running.

        Only a restart of the server ends a thread that is stuck.
        """
        start_times = sorted(self._start_times.copy().values())
        if len(start_times) < MAX_STUCK_THREADS:
            return 0.0
        return time.monotonic() - start_times[MAX_STUCK_THREADS - 1]

    def _run_tracked(self, work: Callable[[], Result]) -> Result:
        key = object()
        self._start_times[key] = time.monotonic()
        try:
            with cancellable(check_cancelled):
                return work()
        finally:
            del self._start_times[key]


class Job:
    """One HTTP request's use of threads and memory. Call its methods on the event loop."""

    def __init__(self, tracker: "JobTracker") -> None:
        self.tracker = tracker
        self.cancel_scope = anyio.CancelScope()
        self.body = bytearray()  # the raw body, until it has been parsed
        self.caller = Caller()  # the gateway sets it, before the body is read
        self.model = ""  # the name of the model that serves it, once that is known
        self.tokens = TokenMeter()
        self.on_end = ExitStack()
        self.is_preparing = False  # whether it is in a lane, or waits for one, on its way to the engine
        self.has_output = False  # whether the engine has sent it an event
        self.charged_bytes = 0
        self.cancel_cause: Exception | None = None

    @property
    def owner(self) -> str:
        return self.caller.owner

    async def prepare(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call a function on a thread, as part of turning the body into the engine's requests."""
        return await self.run(self.tracker.input_lanes, self.charged_bytes, function, *arguments)

    async def encode(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call a function on a thread, as part of writing the response."""
        return await self.run(self.tracker.output_lanes, self.charged_bytes, function, *arguments)

    async def run(self, lanes: ThreadLanes, size: float, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call a function in the lane for `size`. If it takes too long, only this request fails."""
        timeout = self.tracker.work_timeout
        self.is_preparing = lanes is not self.tracker.output_lanes
        try:
            return await lanes.run(self.owner, size, timeout, partial(function, *arguments))
        except WorkTimeout:
            message = f"A piece of work on this request took over {timeout:g} s. Send a smaller one."
            await self.fail(ApiError(400, message, code="request_too_slow"))
        finally:
            self.is_preparing = False

    def charge(self, num_bytes: int) -> None:
        """Count memory that stays in use until the request is over. If it does not fit, a job is cancelled."""
        if self.cancel_cause:
            return
        self.charged_bytes += num_bytes
        self.tracker.charged_bytes += num_bytes
        while self.tracker.charged_bytes > MAX_REQUEST_MEMORY:
            victim = self if self.charged_bytes > MAX_REQUEST_MEMORY else self.tracker.victim_for_memory()
            victim.cancel(_memory_error(victim.charged_bytes))

    def refund(self, num_bytes: int) -> None:
        """Take back a charge for memory that has been freed."""
        if self in self.tracker.open and not self.cancel_cause:  # or else all its charges are released already
            self.charged_bytes -= num_bytes
            self.tracker.release_memory(num_bytes)

    def cancel(self, cause: Exception) -> None:
        """Cancel whatever the request is doing, and have `JobTracker.new_job` raise the cause."""
        self.cancel_cause = self.cancel_cause or cause
        self.cancel_scope.cancel()
        self.release_memory()

    async def fail(self, cause: Exception) -> NoReturn:
        """Cancel the request from within its own task. Unlike raising, this works once the response has begun."""
        self.cancel(cause)
        while True:
            await anyio.sleep_forever()

    def release_memory(self) -> None:
        self.tracker.release_memory(self.charged_bytes)
        self.charged_bytes = 0


class JobTracker:
    """All open jobs, with the threads and the memory budget that they share."""

    def __init__(self, work_timeout: float) -> None:
        self.work_timeout = work_timeout  # seconds, for one call on a thread
        self.open: set[Job] = set()
        self.admitted: dict[Job, None] = {}  # the jobs that count against --max-queued-requests, oldest first
        self.input_lanes = ThreadLanes(THREADS_BY_REQUEST_BYTES)
        self.output_lanes = ThreadLanes(THREADS_BY_REQUEST_BYTES)
        self.charged_bytes = 0
        self._freed_since_trim = 0

    @contextmanager
    def new_job(self) -> Iterator[Job]:
        """Run the block as a job. If the job is cancelled, this raises the cause."""
        job = Job(self)
        self.open.add(job)
        try:
            with job.on_end, job.cancel_scope:
                yield job
            if job.cancel_scope.cancelled_caught and job.cancel_cause:
                raise job.cancel_cause
        finally:
            job.release_memory()
            job.body = bytearray()  # an error's traceback may keep the job until the next garbage collection
            self.open.remove(job)
            self.admitted.pop(job, None)

    def victim_for_memory(self) -> Job:
        """Return the largest job of the owner that holds most memory."""
        candidates = []
        for jobs in group_by(self.open, attrgetter("owner")).values():
            largest = max(jobs, key=attrgetter("charged_bytes"))
            held = sum(job.charged_bytes for job in jobs)
            candidates.append(Candidate(largest, held, held - largest.charged_bytes))
        victim = choose_victim(candidates)
        assert victim
        return victim

    def victim_for_place(self, owner: str) -> Job | None:
        """Return the job that gives its place in a full queue to one of this owner's, or None if none does.

        It is the youngest that has no output yet, of the owner that has most places.
        """
        by_owner = group_by(self.admitted, attrgetter("owner"))
        candidates = []
        for jobs in by_owner.values():
            if youngest := next((job for job in reversed(jobs) if not job.has_output), None):
                candidates.append(Candidate(youngest, len(jobs), len(jobs) - 1))
        return choose_victim(candidates, taker_holds=len(by_owner.get(owner, ())))

    def release_memory(self, num_bytes: int) -> None:
        self.charged_bytes -= num_bytes
        self._freed_since_trim += num_bytes
        if self._freed_since_trim > TRIM_AFTER_BYTES:
            self._freed_since_trim = 0
            asyncio.get_running_loop().run_in_executor(None, trim_memory)


def trim_memory() -> None:
    """Return freed memory to the system. glibc keeps it in per-thread arenas, so the threads' peaks would add up."""
    if _malloc_trim:
        _malloc_trim(ctypes.c_size_t(0))


def _memory_error(charged_bytes: int) -> ApiError:
    """Return a 400 for a job that could never fit, and a 429 for one that could on a quieter server."""
    limit = f"{MAX_REQUEST_MEMORY // 2**20} MiB"
    if charged_bytes > MAX_REQUEST_MEMORY:
        advice = "Ask for fewer choices, tokens or top_logprobs, or send fewer or smaller images."
        message = f"The request and its answer take over {limit}. {advice}"
        return ApiError(400, message, code="answer_too_large")
    message = f"Open requests fill their {limit} of memory, and yours hold the most. Try again soon."
    return ApiError(429, message, code="memory_full")
