"""HTTP/1.1 as other clients speak it: upgrade offers, HEAD, absolute targets, and browsers on other origins."""

import json
import logging
import re
import sys
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from latentserve.service.api.http.access import origin_refusal
from latentserve.service.api.http.errors import ApiError

AUTHORITY = re.compile(r"^https?://[^/]*", re.IGNORECASE)

# Turning down an upgrade is no fault, and Java offers one with every request.
logging.getLogger("uvicorn.error").addFilter(lambda record: record.funcName != "_unsupported_upgrade_warning")


class Http(H11Protocol):
    """h11, since httptools loses the body of a request that offers an upgrade."""

    def send_400_response(self, msg: str) -> None:
        """uvicorn calls this while it handles h11's error, which has the cause and the status."""
        cause = sys.exception()
        status = HTTPStatus(getattr(cause, "error_status_hint", 400))
        body = json.dumps(ApiError(status, f"The request is not valid HTTP: {cause}.").body)
        if not self.cycle or not self.cycle.response_started or self.cycle.response_complete:
            headers = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
            self.transport.write(f"HTTP/1.1 {status.value} {status.phrase}\r\n{headers}\r\n\r\n{body}".encode())
        self.transport.close()


class PlainRequests:
    """Routes see HEAD as GET, whose body uvicorn then leaves out, and `http://host/path` as `/path`."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        root, method = scope["root_path"], "GET" if scope["method"] == "HEAD" else scope["method"]
        path = root + AUTHORITY.sub("", scope["path"].removeprefix(root))
        await self.app({**scope, "method": method, "path": path}, receive, send)


class Origins(CORSMiddleware):
    def __init__(self, app: ASGIApp, origins: list[str]) -> None:
        shown = "Retry-After", "X-Request-Id"
        super().__init__(app, origins, ["*"], ["*"], allow_private_network=True, expose_headers=shown)

    def preflight_response(self, request_headers: Headers) -> Response:
        if self.is_allowed_origin(origin := request_headers["origin"]):
            return super().preflight_response(request_headers)
        return origin_refusal(origin).response({})
