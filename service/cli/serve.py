"""The server process: open the port, load the model behind it, and drain on SIGTERM or SIGHUP."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from types import FrameType

import uvicorn
import uvloop

from latentserve.kernels.progress import PROGRESS, under_way
from latentserve.service.api.app import create_app
from latentserve.service.api.core.grammars import Grammars
from latentserve.service.api.core.service import Service
from latentserve.service.api.http.protocol import Http, Origins, PlainRequests
from latentserve.service.api.options import ServerOptions
from latentserve.service.cli.process import load_engines
from latentserve.service.engine import machine
from latentserve.service.engine.engines import Engines
from latentserve.service.engine.kv_cache.page_pool import PAGE_SIZE
from latentserve.service.engine.options import EngineOptions

BACKLOG = 4096
KEEP_ALIVE = 620  # seconds. Pools keep an idle connection for 60 to 600, and it must be they who close it.
LINGER = 30  # seconds for which probes can tell of a lost stage
LEAST_FLUSH = 0.5  # seconds that queued pages have to reach the disk, even once the shutdown timeout is over
REPORT_EVERY = 5  # seconds, while loading
GIL_TURN = 0.001  # seconds. A step gives up the GIL many times, and waits this long each time behind a busy thread.

logger = logging.getLogger("latentserve")


class Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        settings = {"timeout_keep_alive": KEEP_ALIVE, "timeout_graceful_shutdown": 1, "backlog": BACKLOG}
        quiet = {"log_config": None, "log_level": "warning", "access_log": False, "lifespan": "off"}
        http = {"http": Http, "ws": "none", "root_path": service.options.root_path.rstrip("/")}
        proxies = {"forwarded_allow_ips": service.options.proxies}  # left to itself, uvicorn believes the loopback
        self.app = create_app(service)
        outermost = Origins(PlainRequests(self.app), service.options.origins)  # so that a page can read a 500 too
        super().__init__(uvicorn.Config(outermost, **settings, **quiet, **http, **proxies))  # type: ignore[arg-type]
        self.service = service
        self.failure: Exception | None = None
        self.deadline = 0.0  # when the shutdown timeout ends, by the monotonic clock

    async def run_with(self, listener: socket.socket) -> None:
        self.loop, options = asyncio.get_running_loop(), self.service.engine_options
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        logger.info("Listening on %s, and loading %s.", self.url, options.model_name)
        threading.Thread(target=self._load, args=[options], name="loader", daemon=True).start()
        self.loop.call_later(REPORT_EVERY, self._report)
        await self.serve([listener])
        self.service.stop()
        if self.failure:
            raise self.failure

    def _load(self, options: EngineOptions) -> None:
        try:
            engines = load_engines(options)
            logger.info("Warming up. The first start on a machine compiles the kernels.")
            with PROGRESS:
                engines.warm_up()
            grammars = Grammars(engines.generator)
            self.app.openapi()  # the first request for it would build it on the event loop
        except Exception as error:
            self.failure, self.should_exit = error, True
        else:
            machine.trim_memory()
            gc.freeze()  # a full collection of torch's and Numba's objects would pause every stream
            self.loop.call_soon_threadsafe(self._start, engines, grammars)

    def _report(self) -> None:
        """A terminal shows the bars themselves."""
        if not self.service.started and not PROGRESS.console.is_terminal:
            logger.info("Still loading. %s", under_way())
            self.loop.call_later(REPORT_EVERY, self._report)

    def _start(self, engines: Engines, grammars: Grammars) -> None:
        self.service.start(engines, grammars)
        backend, facts = engines.backend, list[str]()
        if engine := engines.generator:
            if not engine.tokenizer:
                logger.warning(
                    "The model has no tokenizer.json, so only token ids are served. --tokenizer supplies one."
                )
            pool, has_chat = engine.scheduler.kv_cache.full.pool, engine.tokenizer and engine.tokenizer.chat_template
            facts += f"max_model_len={engine.max_model_len}", f"kv_cache_tokens={pool.num_pages * PAGE_SIZE}"
            facts += [
                *[f"stages={engine.executor.num_stages}"] * (engine.executor.num_stages > 1),
                *([str(engine.chat_format)] if has_chat else []),
            ]
        memory = f"memory_gb={machine.used_memory(backend.device) / 1e9:.2f}"
        logger.info(
            "Ready on %s: backend=%s threads=%d %s", self.url, backend.name, backend.threads, " ".join([*facts, memory])
        )

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """SIGTERM and SIGHUP drain. Ctrl-C skips the delay, and a second one the timeout too."""
        if not self.service.started:
            os._exit(0)  # there is nothing to drain, and an orderly exit aborts if the loader is in native code
        options, interrupted = self.service.options, sig == signal.SIGINT
        if interrupted or not self.service.draining:
            delay = 0 if interrupted else options.shutdown_delay
            timeout = 0 if self.service.draining else options.shutdown_timeout
            self.service.draining = True
            self.loop.call_soon_threadsafe(self.loop.call_later, delay, self._close, timeout)

    def _close(self, timeout: float) -> None:
        logger.info("Shutting down. Open requests have %g s to finish.", timeout)
        self.service.closed = True
        self.deadline = time.monotonic() + timeout
        reason = "The server shut down before the answer was finished."
        self.loop.call_later(timeout, self.service.abort, reason, "shut_down")

    async def on_tick(self, counter: int) -> bool:
        """Whether to leave. The port stays open until the last answer is out, so that probes can say why."""
        if (lost := self.service.lost) and time.monotonic() > lost[1] + LINGER:
            self.failure, self.should_exit = ValueError(f"{lost[0]} Start every stage again."), True
        return await super().on_tick(counter) or (self.service.closed and not self.service.load.admitted)


def serve(engine_options: EngineOptions, options: ServerOptions) -> None:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server((options.host, options.port), family=family, backlog=BACKLOG)
    except OSError as error:
        reason = f"Cannot listen on {options.host}:{options.port}: {error.strerror}. Choose another --host or --port."
        raise ValueError(reason) from error
    sys.setswitchinterval(GIL_TURN)
    server = Server(Service(options, engine_options))
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, server.handle_exit)
    uvloop.run(server.run_with(listener))
    if not server.service.flush_pages(max(LEAST_FLUSH, server.deadline - time.monotonic())):
        logger.warning("The shutdown timeout is over, so some cached pages were not written to the disk.")
        os._exit(0)  # an orderly exit would wait for their writer
