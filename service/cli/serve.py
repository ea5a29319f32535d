"""`latentserve serve`: open the port, load the first model behind it, and reload the keys or drain on a signal."""

import asyncio
import gc
import logging
import os
import signal
import socket
import ssl
import sys
import threading
import time
from types import FrameType

import uvicorn
import uvloop

from latentserve.kernels.progress import PROGRESS, describe_progress
from latentserve.service.api.app import create_app
from latentserve.service.api.core.registry import ModelRegistry
from latentserve.service.api.core.state import LoadedModel, ServerState
from latentserve.service.api.http.access import Cors
from latentserve.service.api.http.protocol import HttpProtocol, NormalizeRequests
from latentserve.service.api.options import ServedModels, ServerOptions
from latentserve.service.cli.key_reload import ReadSettings, reload_keys, warn_of_unknown_models
from latentserve.service.cli.process import load_engines

BACKLOG = 4096
KEEP_ALIVE = 620  # seconds. Clients' pools keep an idle connection for 60 to 600, and they must close it first.
LINGER = 30  # seconds that the server stays up after losing a pipeline stage, so that probes can tell of it
MIN_FLUSH = 0.5  # seconds that queued pages have to reach the disk, even once the shutdown timeout is over
REPORT_EVERY = 5  # seconds, while loading
GIL_SWITCH_INTERVAL = 0.001  # seconds. A step gives up the GIL often, and waits this long each time for a busy thread.

logger = logging.getLogger("latentserve")


class Server(uvicorn.Server):
    """uvicorn's server, which answers probes while the model loads and drains before it exits."""

    def __init__(self, models: ServedModels, options: ServerOptions, read_settings: ReadSettings | None = None) -> None:
        """`read_settings` reads the config file again, if there is one."""
        self.state = ServerState(options)
        self.registry = ModelRegistry(self.state, models, load_engines)
        self.app = create_app(self.registry)
        config = uvicorn.Config(
            Cors(NormalizeRequests(self.app), options.origins),  # outermost, so that a page can read a 500 too
            http=HttpProtocol,
            ws="none",
            lifespan="off",
            root_path=options.root_path.rstrip("/"),
            forwarded_allow_ips=options.proxies,  # left to itself, uvicorn trusts the loopback address
            ssl_certfile=_readable("--ssl-certfile", options.ssl_certfile),
            ssl_keyfile=_readable("--ssl-keyfile", options.ssl_keyfile),
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE,
            timeout_graceful_shutdown=1,
            log_config=None,
            log_level="warning",
            access_log=False,
        )
        _load_config(config)
        super().__init__(config)
        self.read_settings = read_settings
        self.should_reload = False
        self.failure: Exception | None = None
        self.was_loading = False  # whether a model was loading when the server stopped
        self.shutdown_deadline = 0.0  # by the monotonic clock

    async def run_with(self, listener: socket.socket) -> None:
        """Serve on an open socket until it is time to exit. Raises if loading fails, or a stage is lost."""
        self.loop = asyncio.get_running_loop()
        host, port = listener.getsockname()[:2]
        scheme = "https" if self.config.is_ssl else "http"
        self.url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
        logger.info("Listening on %s, and loading %s.", self.url, self.registry.catalog.first.options.model_name)
        warn_of_unknown_models(self.state.options.keys, self.registry.catalog.models)
        threading.Thread(target=self._load, name="loader", daemon=True).start()
        self.loop.call_later(REPORT_EVERY, self._report_loading)
        await self.serve([listener])
        self.state.stop()
        self.was_loading = self.registry.is_loading
        gc.unfreeze()  # frozen objects are never collected, and Triton's bindings would report them as leaks at exit
        if self.failure:
            raise self.failure

    def _load(self) -> None:
        try:
            model = self.registry.load_first()
        except Exception as error:
            self.failure = error
            self.should_exit = True
        else:
            self.loop.call_soon_threadsafe(self._become_ready, model)

    def _report_loading(self) -> None:
        """Log how far loading is, unless a terminal is showing the progress bars."""
        if not self.state.started and not PROGRESS.console.is_terminal:
            logger.info("Still loading. %s", describe_progress())
            self.loop.call_later(REPORT_EVERY, self._report_loading)

    def _become_ready(self, model: LoadedModel) -> None:
        self.registry.start(model)
        engines = model.engines
        if engines.generator and not engines.generator.tokenizer:
            logger.warning("The model has no tokenizer.json, so only token ids are served. --tokenizer supplies one.")
        logger.info("Ready on %s: %s", self.url, engines.summary())

    def handle_reload(self, sig: int, frame: FrameType | None) -> None:
        self.should_reload = True  # for the next tick, within 0.1 s

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Start draining. Ctrl-C skips --shutdown-delay and, if the server is draining already, --shutdown-timeout."""
        if not self.state.started:
            os._exit(0)  # there is nothing to drain, and an orderly exit aborts if the loader is in native code
        options = self.state.options
        interrupted = sig == signal.SIGINT
        if interrupted or not self.state.draining:
            delay = 0 if interrupted else options.shutdown_delay
            timeout = 0 if self.state.draining else options.shutdown_timeout
            self.state.draining = True
            self.loop.call_soon_threadsafe(self.loop.call_later, delay, self._refuse_new_requests, timeout)

    def _refuse_new_requests(self, timeout: float) -> None:
        logger.info("Shutting down. Open requests have %g s to finish.", timeout)
        self.state.closed = True
        self.shutdown_deadline = time.monotonic() + timeout
        reason = "The server shut down before the answer was finished."
        self.loop.call_later(timeout, self.state.abort, reason, "shut_down")

    async def on_tick(self, counter: int) -> bool:
        """Tell uvicorn whether to exit. The port stays open until the last answer is out, so probes can say why."""
        if self.should_reload and self.read_settings:
            self.should_reload = False
            await reload_keys(self.state, self.registry.catalog.models, self.read_settings)
        lost = self.state.lost_stage
        if lost and time.monotonic() > lost.time + LINGER:
            self.failure = ValueError(f"{lost.reason} Start every stage again.")
            self.should_exit = True
        drained = self.state.closed and not self.state.jobs.admitted
        return await super().on_tick(counter) or drained


def _readable(flag: str, file: str | None) -> str | None:
    """Return the path of a flag's file, if it can be opened. OpenSSL's error would not say which file failed."""
    if file is None:
        return None
    path = os.path.expanduser(file)
    try:
        with open(path, "rb"):
            return path
    except OSError as error:
        raise ValueError(f"Cannot read {flag} {file}: {error.strerror}.") from error


def _load_config(config: uvicorn.Config) -> None:
    """Have uvicorn read its certificate now, so that a wrong one stops the start before a model loads."""
    try:
        config.load()
    except OSError as error:
        if isinstance(error, ssl.SSLError) and error.reason == "KEY_VALUES_MISMATCH":
            raise ValueError(f"The private key is not that of the certificate in {config.ssl_certfile}.") from error
        advice = "--ssl-certfile takes a PEM certificate, and --ssl-keyfile its PEM private key, with no passphrase."
        raise ValueError(f"Cannot set up TLS: {error}. {advice}") from error


def serve(models: ServedModels, options: ServerOptions, read_settings: ReadSettings | None) -> None:
    server = Server(models, options, read_settings)
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server((options.host, options.port), family=family, backlog=BACKLOG)
    except OSError as error:
        reason = f"Cannot listen on {options.host}:{options.port}: {error.strerror}. Choose another --host or --port."
        raise ValueError(reason) from error
    sys.setswitchinterval(GIL_SWITCH_INTERVAL)
    if read_settings:
        signal.signal(signal.SIGHUP, server.handle_reload)
    elif signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, SIGHUP must stay ignored
        signal.signal(signal.SIGHUP, server.handle_exit)
    uvloop.run(server.run_with(listener))
    if not server.state.flush_pages(max(MIN_FLUSH, server.shutdown_deadline - time.monotonic())):
        logger.warning("The shutdown timeout is over, so some cached pages were not written to the disk.")
        os._exit(0)  # an orderly exit would wait for the thread that writes them
    if server.was_loading:
        os._exit(0)  # an orderly exit would wait for the loader
