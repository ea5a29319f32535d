"""The engines' own thread. Every kernel runs here, so other threads only leave messages."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from latentserve.service.engine.embedder import Embedder
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.engines import Engines
from latentserve.service.engine.request import Event, Request
from latentserve.service.engine.stages.link import StageLost

Result = TypeVar("Result")

logger = logging.getLogger("latentserve")


class Worker:
    def __init__(self, engines: Engines, publish: Callable[[list[Event]], Any], on_death: Callable[[str], Any]) -> None:
        """`publish` is called after each step, and `on_death` if one raises; both on the engine's thread."""
        self.engines, self.publish, self.on_death = engines, publish, on_death
        self.spent: dict[Engine | Embedder, float] = {}  # seconds, by each that has work
        self.inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.busy_since: float | None = None
        self.death: str | None = None  # its cause, as far as clients may know it
        self.thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self.thread.start()

    def add(self, engine: Engine, *requests: Request) -> None:
        """Together, so that new weights cannot come between the choices of one answer."""

        def add() -> None:
            for request in requests:
                engine.add(request)

        self.inbox.put(add)

    def remove(self, engine: Engine, request: Request) -> None:
        self.inbox.put(partial(engine.remove, request))

    def call(self, function: Callable[[], Result]) -> Future[Result]:
        """Run a function between two steps. If it raises, the future has the error, and the engine goes on."""
        future: Future[Result] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)

        self.inbox.put(run)
        return future

    def stop(self, timeout: float) -> None:
        self.inbox.put(None)
        self.thread.join(timeout)

    def stalled_for(self) -> float:
        """Seconds spent on the present step or call. 0 when idle."""
        since = self.busy_since
        return 0 if since is None else time.monotonic() - since

    def _run(self) -> None:
        try:
            while self._read_inbox():
                self._step()
        except BaseException as error:  # a panic in a Rust library is no `Exception`
            lost = isinstance(error, StageLost)
            logger.error("The engine has stopped. %s", error, exc_info=not lost)
            self.death = str(error) if lost else "The engine has stopped. The server's log has the cause."
            self.on_death(self.death)

    def _step(self) -> None:
        """Those that have work get even shares of the time."""
        least = min(self.spent.values(), default=0.0)
        self.spent = {engine: self.spent.get(engine, least) for engine in self.engines.all if engine.busy}
        if self.spent:
            engine, self.busy_since = min(self.spent, key=self.spent.__getitem__), (start := time.monotonic())
            if isinstance(engine, Embedder):
                engine.step(alone=len(self.spent) == 1)
            elif events := engine.step():
                self.publish(events)
            self.spent[engine] += time.monotonic() - start

    def _read_inbox(self) -> bool:
        """Handle the messages that are here now, so that a stream of them cannot starve the steps."""
        for _ in range(self.inbox.qsize() or not any(engine.busy for engine in self.engines.all)):
            self.busy_since = None
            if (message := self.inbox.get()) is None:
                return False
            self.busy_since = time.monotonic()
            message()
        return True
