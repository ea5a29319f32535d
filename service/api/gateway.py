"""The middleware that every request but a probe passes through.

It gives the request an id and a `Job`, authenticates it, reads its body, cancels it if the client disconnects, and logs
it. Routes find the job in `scope["job"]`, and the log entry in `scope["log"]`.
"""

import asyncio
import logging
from contextlib import suppress
from weakref import WeakValueDictionary

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from latentserve.service.api.core.state import ServerState
from latentserve.service.api.http.access import authenticate
from latentserve.service.api.http.body import SMALL_BODY_BYTES, check_body_size
from latentserve.service.api.http.encoding import EVENT_STREAM, encode_events
from latentserve.service.api.http.errors import ApiError, ErrorFormat
from latentserve.service.api.http.jobs import Job
from latentserve.service.api.http.request_log import CLIENT_CLOSED, RequestLog
from latentserve.service.api.http.routing import Access, RouteTable

CLIENT_TIMEOUT = 60  # seconds for a client to send its body, or to take the next write of a response
LOOP_ITERATIONS_BETWEEN_REQUESTS = 8  # the event loop accepts one connection in each iteration

logger = logging.getLogger("latentserve")


class ClientDisconnected(Exception):
    """The client has gone, or has stopped reading."""


class ResponseWriter:
    """Wraps ASGI's `send`. It tracks how far the response has got, and so how an error can still be reported."""

    def __init__(self, send: Send, log: RequestLog, state: ServerState) -> None:
        self._send = send
        self._log = log
        self._state = state
        self._started = False
        self._is_stream = False
        self._between_events = False
        self.finished = False

    async def send(self, message: Message) -> None:
        is_start = message["type"] == "http.response.start"
        if is_start:
            message["headers"] = [*message["headers"], *self._common_headers()]
        try:
            async with asyncio.timeout(CLIENT_TIMEOUT):
                await self._send(message)
        except TimeoutError as error:
            raise ClientDisconnected from error
        if is_start:
            self._log.status = message["status"]
            self._started = True
            self._is_stream = EVENT_STREAM in message["headers"]
            self._between_events = self._is_stream
        else:
            self._between_events = self._is_stream and message.get("body", b"").endswith(b"\n\n")
            self.finished = not message.get("more_body")

    async def send_error(self, error: ApiError, scope: Scope, receive: Receive) -> None:
        """Send the error as the response, or as a stream's last event. In the middle of JSON, send nothing."""
        error.add_to_log(self._log)
        with suppress(ClientDisconnected):
            if not self._started:
                await error.response(scope)(scope, receive, self.send)
            elif self._between_events:
                event = "".join(encode_events([error.formatted(scope)]))
                await self.send({"type": "http.response.body", "body": event.encode()})

    def _common_headers(self) -> list[tuple[bytes, bytes]]:
        headers = [(b"x-request-id", self._log.id.encode()), (b"x-replica", self._state.replica.encode())]
        if self._state.draining:
            headers.append((b"connection", b"close"))
        return headers


class Throttle:
    """Lets one request start every few iterations of the event loop, from each owner in turn.

    In a burst, connections are then accepted faster than requests start, so a health probe in the listen queue is
    reached soon.
    """

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._owner_locks = WeakValueDictionary[str, asyncio.Lock]()

    async def wait(self, owner: str) -> None:
        async with self._owner_locks.setdefault(owner, asyncio.Lock()):
            await self._lock.acquire()
        self._release_after(LOOP_ITERATIONS_BETWEEN_REQUESTS)

    def _release_after(self, iterations: int) -> None:
        if iterations:
            asyncio.get_running_loop().call_soon(self._release_after, iterations - 1)
        else:
            self._lock.release()


class Gateway:
    """The ASGI middleware. `error_formats` gives, by path prefix, the protocols whose errors are not OpenAI's."""

    def __init__(
        self, app: ASGIApp, state: ServerState, routes: RouteTable, error_formats: dict[str, ErrorFormat]
    ) -> None:
        self.app = app
        self.state = state
        self.routes = routes
        self.error_formats = error_formats
        self._small_requests = Throttle()
        self._large_requests = Throttle()
        self._upload_lock = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        access = self.routes.access(scope)
        if access is Access.PROBE:
            await self.app(scope, receive, send)
            return
        path = scope["path"].removeprefix(scope["root_path"])
        for prefix, error_format in self.error_formats.items():
            if path.startswith(prefix):
                scope["error_format"] = error_format
        headers = Headers(scope=scope)
        log = scope["log"] = RequestLog(headers.get("x-request-id"))
        writer = ResponseWriter(send, log, self.state)
        try:
            with self.state.jobs.new_job() as job:
                scope["job"] = job
                is_small = _content_length(headers) <= SMALL_BODY_BYTES
                throttle = self._small_requests if is_small else self._large_requests
                try:
                    if access is not Access.PUBLIC:
                        job.caller = authenticate(scope, self.state.keys, self.state.options.origins)
                finally:  # requests with no valid key wait too, all as one owner
                    await throttle.wait(job.owner)
                if access is Access.ADMIN and not job.caller.admin:
                    raise ApiError(403, "This route is for admins, and this key is not one.", code="admin_only")
                await self._read_body(job, headers, receive)
                watcher = asyncio.create_task(_cancel_on_disconnect(job, receive, writer))
                try:
                    await self.app(scope, receive, writer.send)
                finally:
                    watcher.cancel()
        except ApiError as error:
            await writer.send_error(error, scope, receive)
        except ClientDisconnected:
            log.status = CLIENT_CLOSED
        except Exception:
            log.status = 500
            raise
        finally:
            self._write_log(scope, log)

    async def _read_body(self, job: Job, headers: Headers, receive: Receive) -> None:
        encoding = headers.get("content-encoding", "")
        if encoding.lower() not in ("", "identity"):
            problem = f"Content-Encoding {encoding!a} is not supported. Send the body uncompressed."
            raise ApiError(415, problem, code="unsupported_encoding")
        check_body_size(_content_length(headers))
        try:
            async with asyncio.timeout(CLIENT_TIMEOUT):
                while True:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise ClientDisconnected
                    part = message.get("body", b"")
                    job.body += part
                    check_body_size(len(job.body))
                    job.charge(len(part))
                    if not message.get("more_body"):
                        return
                    # Uploads take turns to read one part in each iteration of the event loop, to keep iterations short.
                    async with self._upload_lock:
                        await asyncio.sleep(0)
        except TimeoutError as error:
            raise ApiError(408, f"The body did not arrive within {CLIENT_TIMEOUT} s.", code="body_timeout") from error

    def _write_log(self, scope: Scope, log: RequestLog) -> None:
        job = scope["job"]
        self.state.metrics.count_response(job, log)
        if self.state.logs_requests:
            route = self.routes.declared_path(scope)
            logger.info(log.fields(route, job.model, job.caller.name, job.tokens.total, self.state.keys.appears_in))


def _content_length(headers: Headers) -> int:
    return int(headers.get("content-length", 0))


async def _cancel_on_disconnect(job: Job, receive: Receive, writer: ResponseWriter) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    if not writer.finished:  # ASGI reports a finished response as a disconnect too
        job.cancel(ClientDisconnected())
