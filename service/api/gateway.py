"""What every request passes through: its id, its owner, its body, its end if the client leaves, and the log."""

import asyncio
import logging
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from latentserve.service.api.core.service import Service
from latentserve.service.api.http.access import owner_of
from latentserve.service.api.http.body import SMALL_BODY, check_size
from latentserve.service.api.http.encoding import EVENT_STREAM, event_pieces
from latentserve.service.api.http.errors import ApiError, Wording
from latentserve.service.api.http.jobs import Job
from latentserve.service.api.http.request_log import HUNG_UP, Record

PROBES = ("/health", "/ready", "/metrics")
OPEN_PATHS = (*PROBES, "/", "/docs", "/docs/", "/openapi.json", "/diagnostics", "/diagnostics/")
PAGE_FILES, DOCS_FILES = "/diagnostics/static/", "/docs/static/"
CLIENT_TIMEOUT = 60  # seconds to send a body, or to take the next piece of an answer
TURNS_BETWEEN_REQUESTS = 8  # of the event loop, which accepts one connection a turn

logger = logging.getLogger("latentserve")


class HangUp(Exception):
    """The client has gone, or has stopped reading."""


class Outlet:
    """The way to one client. It knows how far the answer has got, and so how an error can still be told."""

    def __init__(self, send: Send, record: Record, service: Service) -> None:
        self._send, self._record, self._service = send, record, service
        self.started = self.finished = self._streams = self._between_events = False

    async def send(self, message: Message) -> None:
        if starts := message["type"] == "http.response.start":
            closing = [(b"connection", b"close")] if self._service.draining else []
            names = (b"x-request-id", self._record.id.encode()), (b"x-replica", self._service.replica.encode())
            message["headers"] = [*message["headers"], *names, *closing]
        try:
            async with asyncio.timeout(CLIENT_TIMEOUT):
                await self._send(message)
        except TimeoutError as error:
            raise HangUp from error
        if starts:
            self._record.status, self.started = message["status"], True
            self._streams = self._between_events = EVENT_STREAM in message["headers"]
        else:
            self._between_events = self._streams and message.get("body", b"").endswith(b"\n\n")
            self.finished = not message.get("more_body")

    async def refuse(self, error: ApiError, scope: Scope, receive: Receive) -> None:
        """In the middle of a JSON value there is no way to say it, and the connection just closes."""
        error.note_in(self._record)
        with suppress(HangUp):
            if not self.started:
                await error.response(scope)(scope, receive, self.send)
            elif self._between_events:
                await self.send(
                    {"type": "http.response.body", "body": "".join(event_pieces([error.worded(scope)])).encode()}
                )


class Turnstile:
    """Take a burst's connections in faster than they are served, so that a probe behind them is reached soon."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def enter(self) -> None:
        await self._lock.acquire()
        self._open_after(TURNS_BETWEEN_REQUESTS)

    def _open_after(self, turns: int) -> None:
        if turns:
            asyncio.get_running_loop().call_soon(self._open_after, turns - 1)
        else:
            self._lock.release()


class Gateway:
    def __init__(self, app: ASGIApp, service: Service, wordings: dict[str, Wording]) -> None:
        """`wordings` are for the errors of the paths that start so."""
        self.app, self.service, self.wordings = app, service, wordings
        self._small, self._large, self._uploads = Turnstile(), Turnstile(), asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].removeprefix(scope["root_path"])
        if path in PROBES:
            return await self.app(scope, receive, send)
        headers = Headers(scope=scope)
        scope.update(("wording", wording) for start, wording in self.wordings.items() if path.startswith(start))
        record = scope["record"] = Record(headers.get("x-request-id"))
        outlet = Outlet(send, record, self.service)
        try:
            with self.service.load.job() as job:
                scope["job"] = job
                await (self._small if _length(headers) <= SMALL_BODY else self._large).enter()
                if path not in OPEN_PATHS and not path.startswith((PAGE_FILES, DOCS_FILES)):
                    job.owner = owner_of(scope, self.service.options)
                await self._read_body(job, headers, receive)
                watch = asyncio.create_task(_end_on_hang_up(job, receive, outlet))
                try:
                    await self.app(scope, receive, outlet.send)
                finally:
                    watch.cancel()
        except ApiError as error:
            await outlet.refuse(error, scope, receive)
        except HangUp:
            record.status = HUNG_UP
        except Exception:
            record.status = 500
            raise
        finally:
            self._log(scope, record)

    async def _read_body(self, job: Job, headers: Headers, receive: Receive) -> None:
        if (encoding := headers.get("content-encoding", "")).lower() not in ("", "identity"):
            raise ApiError(
                415,
                f"Content-Encoding {encoding!a} is not supported. Send the body uncompressed.",
                code="unsupported_encoding",
            )
        check_size(_length(headers))
        more = True
        try:
            async with asyncio.timeout(CLIENT_TIMEOUT):
                while more:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise HangUp
                    part, more = message.get("body", b""), message.get("more_body", False)
                    job.body += part
                    check_size(len(job.body))
                    job.hold(len(part))
                    if more:
                        async with self._uploads:  # one part in a turn of the event loop, which keeps the turns short
                            await asyncio.sleep(0)
        except TimeoutError as error:
            raise ApiError(408, f"The body did not arrive within {CLIENT_TIMEOUT} s.", code="body_timeout") from error

    def _log(self, scope: Scope, record: Record) -> None:
        self.service.metrics.responses.labels(str(record.status)).inc()
        if self.service.logs_requests:
            logger.info("%s", record.line(getattr(scope.get("route"), "path", "-")))


def _length(headers: Headers) -> int:
    return int(headers.get("content-length", 0))


async def _end_on_hang_up(job: Job, receive: Receive, outlet: Outlet) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    if not outlet.finished:  # a finished answer reads as a disconnect too
        job.end(HangUp())
