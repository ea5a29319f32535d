"""The engine's own thread. Every kernel runs here, so other threads only leave messages."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from latentserve.service.engine.engine import Engine
from latentserve.service.engine.request import Event, Request

Result = TypeVar("Result")

logger = logging.getLogger("latentserve")


class Worker:
    def __init__(self, engine: Engine, publish: Callable[[list[Event]], Any], on_death: Callable[[], Any]) -> None:
        """`publish` is called after each step, and `on_death` if one raises; both on the engine's thread."""
        self.engine, self.publish, self.on_death = engine, publish, on_death
        self.inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.busy_since: float | None = None
        self.dead = False
        self.thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self.thread.start()

    def add(self, *requests: Request) -> None:
        """Together, so that new weights cannot come between the choices of one answer."""

        def add() -> None:
            for request in requests:
                self.engine.add(request)

        self.inbox.put(add)

    def remove(self, request: Request) -> None:
        self.inbox.put(partial(self.engine.remove, request))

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
                if self.engine.answers:
                    self.busy_since = time.monotonic()
                    if events := self.engine.step():
                        self.publish(events)
        except BaseException:  # a panic in a Rust library is no `Exception`
            logger.exception("The engine has stopped.")
            self.dead = True
            self.on_death()

    def _read_inbox(self) -> bool:
        """Handle the messages that are here now, so that a stream of them cannot starve the steps."""
        for _ in range(self.inbox.qsize() or not self.engine.answers):
            self.busy_since = None
            if (message := self.inbox.get()) is None:
                return False
            self.busy_since = time.monotonic()
            message()
        return True
