"""What every request passes through: its id, the API key, the limits on its body, and its line in the log."""

import asyncio
import logging
import secrets
import time
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from latentserve.service.api.core.body_limits import check_size, check_structure
from latentserve.service.api.core.errors import ApiError
from latentserve.service.api.core.service import Service

PROBES = ("/health", "/ready", "/metrics")
OPEN_PATHS = (*PROBES, "/", "/docs", "/openapi.json", "/diagnostics")
PAGE_FILES = "/diagnostics/static/"
CLIENT_TIMEOUT = 60  # seconds to send a body, or to take the next piece of an answer
HUNG_UP = 499
TURNS_BETWEEN_REQUESTS = 8  # of the event loop, which accepts one connection a turn

logger = logging.getLogger("latentserve")


@dataclass
class Record:
    """A request's line in the log. Nothing that the user wrote goes into it."""

    id: str = field(default_factory=lambda: secrets.token_hex(12))
    arrived: float = field(default_factory=time.monotonic)
    status: int = HUNG_UP
    facts: dict[str, int | float] = field(default_factory=dict)


class HangUp(Exception):
    """The client has gone, or has stopped reading."""


async def hung_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class Gateway:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self.app, self.service = app, service
        self._turnstile = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in PROBES:
            return await self.app(scope, receive, send)
        record = scope["record"] = Record()

        async def send_marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                closing = [(b"connection", b"close")] if self.service.draining else []
                message["headers"] = [*message["headers"], (b"x-request-id", record.id.encode()), *closing]
            try:
                async with asyncio.timeout(CLIENT_TIMEOUT):
                    await send(message)
            except TimeoutError as error:
                raise HangUp from error

        try:
            await self._wait_turn()
            try:
                self._authenticate(scope)
                receive = await _read_body(scope, receive)
            except ApiError as error:
                await error.response()(scope, receive, send_marked)
            else:
                await self.app(scope, receive, send_marked)
        except HangUp:
            record.status = HUNG_UP
        except Exception:
            record.status = 500
            raise
        finally:
            self._log(scope, record)

    async def _wait_turn(self) -> None:
        """Take a burst's connections in faster than they are served, so that a probe behind them is reached soon."""
        async with self._turnstile:
            for _ in range(TURNS_BETWEEN_REQUESTS):
                await asyncio.sleep(0)

    def _authenticate(self, scope: Scope) -> None:
        key, path = self.service.options.api_key, scope["path"]
        if key is None or path in OPEN_PATHS or path.startswith(PAGE_FILES):
            return
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(
            token.strip().encode("latin-1"), key.strip().encode()
        ):
            raise ApiError(401, "Send the server's API key as `Authorization: Bearer KEY`.", code="invalid_api_key")

    def _log(self, scope: Scope, record: Record) -> None:
        self.service.metrics.responses.labels(str(record.status)).inc()
        route = getattr(scope.get("route"), "path", "-")
        facts = "".join(f" {name}={value}" for name, value in record.facts.items())
        seconds = time.monotonic() - record.arrived
        logger.info("id=%s route=%s status=%d%s seconds=%.3f", record.id, route, record.status, facts, seconds)


async def _read_body(scope: Scope, receive: Receive) -> Receive:
    """Read and check the whole body, and return a `receive` that gives it again."""
    check_size(int(Headers(scope=scope).get("content-length", 0)))
    body, more = bytearray(), True
    try:
        async with asyncio.timeout(CLIENT_TIMEOUT):
            while more:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise HangUp
                body += message.get("body", b"")
                more = message.get("more_body", False)
                check_size(len(body))
    except TimeoutError as error:
        raise ApiError(408, f"The body did not arrive within {CLIENT_TIMEOUT} s.") from error
    unread = [bytes(body)]
    check_structure(unread[0])
    # Every body here is JSON, whatever `curl -d` calls it.
    others = [(name, value) for name, value in scope["headers"] if name != b"content-type"]
    scope["headers"] = [*others, (b"content-type", b"application/json")]

    async def replay() -> Message:
        return {"type": "http.request", "body": unread.pop()} if unread else await receive()

    return replay
