"""The parts of HTTP/1.1 that uvicorn and FastAPI leave to us: upgrade offers, HEAD, and absolute request targets."""

import json
import logging
import re
import sys
from http import HTTPStatus

from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from latentserve.service.api.http.errors import ApiError

SCHEME_AND_HOST = re.compile(r"^https?://[^/]*", re.IGNORECASE)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Return False for uvicorn's two complaints that are no faults."""
    is_declined_upgrade = record.funcName == "_unsupported_upgrade_warning"  # Java offers one with every request
    # An idle client does not answer the close of its TLS connection, so the shutdown times out with 0 tasks to cancel.
    is_idle_shutdown = record.funcName == "shutdown" and record.args == (0,)
    return not (is_declined_upgrade or is_idle_shutdown)


logging.getLogger("uvicorn.error").addFilter(_is_worth_logging)


class HttpProtocol(H11Protocol):
    """uvicorn's h11 parser, with JSON errors.

    Its other parser, httptools, is not used because it loses the body of a request that offers an upgrade.
    """

    def send_400_response(self, msg: str) -> None:
        cause = sys.exception()  # uvicorn calls this while it handles h11's error
        status = HTTPStatus(getattr(cause, "error_status_hint", 400))
        body = json.dumps(ApiError(status, f"The request is not valid HTTP: {cause}.").body)
        mid_response = self.cycle and self.cycle.response_started and not self.cycle.response_complete
        if not mid_response:
            headers = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
            self.transport.write(f"HTTP/1.1 {status.value} {status.phrase}\r\n{headers}\r\n\r\n{body}".encode())
        self.transport.close()


class NormalizeRequests:
    """Middleware that rewrites HEAD as GET, and `http://host/path` as `/path`. uvicorn drops a HEAD response's body."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        root = scope["root_path"]
        path = root + SCHEME_AND_HOST.sub("", scope["path"].removeprefix(root))
        await self.app({**scope, "method": method, "path": path}, receive, send)
