"""The work and the memory that open requests cause outside the engine, and how they share the room for both."""

import asyncio
import ctypes
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any, NoReturn, TypeVar
from weakref import WeakValueDictionary

import anyio
from anyio.from_thread import check_cancelled
from fastapi import Depends, Request

from latentserve.model.cancellation import cancellable
from latentserve.service.api.http.errors import ApiError

MAX_HELD = 512 * 2**20  # bytes, for all open requests
LANES = {2**15: 2, 2**18: 1, 2**21: 1, math.inf: 1}  # the threads for requests that hold up to so many bytes
TRIM_AFTER = 32 * 2**20  # bytes that requests have let go of
MAX_STUCK_THREADS = 8  # that run on after their requests were ended, before the server counts as stalled

# glibc keeps what each thread frees for that thread, so unless it is asked, the peaks of all threads add up.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)

Result = TypeVar("Result")


class Overtime(Exception):
    """A piece of work has passed its time limit."""


class Lanes:
    """Threads for work that is too long for the event loop. Work waits only behind work of about its own size.

    An owner queues for a lane with no more work than the lane has threads, so owners take turns in it.
    """

    def __init__(self, threads_by_size: dict[float, int]) -> None:
        self._limiters = {size: anyio.CapacityLimiter(threads) for size, threads in threads_by_size.items()}
        self._owner_slots = WeakValueDictionary[tuple[str, float], asyncio.Semaphore]()
        self._threads = anyio.CapacityLimiter(math.inf)
        self._started: dict[object, float] = {}
        self.pending = 0  # queued or running

    async def run(self, owner: str, size: float, timeout: float, work: Callable[[], Result]) -> Result:
        """Run `work` on a thread. Cancelling drops it if it is queued, and otherwise stops it at its next check.

        Raises `Overtime` once it has run for `timeout` seconds. Its lane is then free, though its thread may run on.
        """

        def timed() -> Result:
            self._started[key := object()] = time.monotonic()
            try:
                with cancellable(check_cancelled):
                    return work()
            finally:
                del self._started[key]

        lane = next(most for most in self._limiters if size <= most)
        limiter = self._limiters[lane]
        owner_slots = self._owner_slots.setdefault((owner, lane), asyncio.Semaphore(int(limiter.total_tokens)))
        self.pending += 1
        try:
            # asyncio's own timeout is the one that does not wait for anyio's thread.
            async with owner_slots, limiter, asyncio.timeout(timeout) as deadline:
                return await anyio.to_thread.run_sync(timed, limiter=self._threads)
        except TimeoutError:
            if deadline.expired():
                raise Overtime from None
            raise
        finally:
            self.pending -= 1

    def stalled_for(self) -> float:
        """Seconds for which `MAX_STUCK_THREADS` threads have all been running. Only a restart gets rid of those."""
        starts = sorted(self._started.copy().values())
        return time.monotonic() - starts[MAX_STUCK_THREADS - 1] if len(starts) >= MAX_STUCK_THREADS else 0.0


class Job:
    """One HTTP request's part of the load. Its methods are for the event loop."""

    def __init__(self, load: "Load") -> None:
        self.load, self.scope = load, anyio.CancelScope()
        self.body = bytearray()  # until it has been parsed
        self.owner = ""
        self.held = 0
        self.cause: Exception | None = None

    async def prepare(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await self.run(self.load.intake, self.held, function, *arguments)

    async def encode(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await self.run(self.load.output, self.held, function, *arguments)

    async def run(self, lanes: Lanes, size: float, function: Callable[..., Result], *arguments: Any) -> Result:
        """Run a piece of the request's work on a thread. If it takes too long, this request ends and no other."""
        try:
            return await lanes.run(self.owner, size, self.load.work_timeout, partial(function, *arguments))
        except Overtime:
            problem = f"A piece of work on this request took over {self.load.work_timeout:g} s."
            await self.fail(ApiError(400, f"{problem} Send a smaller one.", code="request_too_slow"))

    def hold(self, size: int) -> None:
        """Count bytes that stay until the request is over. If there is no room, the request that holds most ends."""
        if self.cause:
            return
        self.held += size
        self.load.held += size
        if self.load.held > MAX_HELD:
            largest = max(self.load.jobs, key=lambda job: job.held)
            largest.end(_out_of_memory(largest.held))

    def end(self, cause: Exception) -> None:
        """Cancel whatever the request is doing, and have `Load.job` raise the cause."""
        self.cause = self.cause or cause
        self.scope.cancel()
        self.release()

    async def fail(self, cause: Exception) -> NoReturn:
        """End the request from within. Unlike raising, this works once its answer has begun."""
        self.end(cause)
        while True:
            await anyio.sleep_forever()

    def release(self) -> None:
        self.load.release(self.held)
        self.held = 0


class Load:
    def __init__(self, work_timeout: float) -> None:
        self.work_timeout = work_timeout  # seconds, for one piece of work on a request
        self.jobs: set[Job] = set()
        self.admitted: set[Job] = set()  # those that count against the queue's limit
        self.held = self._untrimmed = 0
        self.intake, self.output = Lanes(LANES), Lanes(LANES)

    @contextmanager
    def job(self) -> Iterator[Job]:
        self.jobs.add(job := Job(self))
        try:
            with job.scope:
                yield job
            if job.scope.cancelled_caught and job.cause:
                raise job.cause
        finally:
            job.release()
            job.body = bytearray()  # an error's traceback may keep the job until the next collection
            self.jobs.remove(job)
            self.admitted.discard(job)

    def release(self, size: int) -> None:
        self.held -= size
        self._untrimmed += size
        if self._untrimmed > TRIM_AFTER:
            self._untrimmed = 0
            asyncio.get_running_loop().run_in_executor(None, trim_memory)


def trim_memory() -> None:
    if _malloc_trim:
        _malloc_trim(ctypes.c_size_t(0))


def _out_of_memory(held: int) -> ApiError:
    limit = f"{MAX_HELD // 2**20} MiB"
    if held > MAX_HELD:
        message = f"The request and its answer take over {limit}. Ask for fewer choices, tokens or top_logprobs."
        return ApiError(400, message, code="answer_too_large")
    message = f"Open requests fill their {limit} of memory, and this one is the largest. Try again soon."
    return ApiError(429, message, code="memory_full")


async def _job(request: Request) -> Job:
    return request.scope["job"]


ThisJob = Annotated[Job, Depends(_job)]
