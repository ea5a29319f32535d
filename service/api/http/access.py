"""Who may use the server: API keys, and CORS for pages on other origins.

Every request has an *owner*: its API key or, on a server without keys, its client's address. Owners share the server's
threads fairly, and never share cached pages or stored responses.
"""

from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Scope

from latentserve.service.api.http.errors import ApiError
from latentserve.service.api.http.keys import Caller, Keyring


def authenticate(scope: Scope, keys: Keyring, allowed_origins: list[str]) -> Caller:
    """Return the request's caller, or raise if the request may not be served."""
    headers = Headers(scope=scope)
    # A browser sends a key to another origin only after a preflight, so a valid key needs no check of the origin.
    if caller := keys.find(headers):
        return caller
    origin = headers.get("origin")
    if origin is not None:
        is_allowed = origin in allowed_origins or "*" in allowed_origins
        if not is_allowed and not _is_our_page(origin, headers.get("host", "")):
            raise _origin_error(origin)
    if keys.callers:
        message = "The API key is missing, wrong or revoked. Send one as `Authorization: Bearer KEY`."
        raise ApiError(401, message, code="invalid_api_key")
    return Caller(f"address {scope['client'][0]}", admin=True)


def _is_our_page(origin: str, host: str) -> bool:
    """Whether the origin is this server itself, named by an IP address or as localhost.

    Any other host name may be an attacker's, pointed at this machine after its page had loaded (DNS rebinding).
    """
    with suppress(ValueError):
        page = urlsplit(origin)
        if page.netloc != host.lower():
            return False
        return page.hostname == "localhost" or bool(ip_address(page.hostname or ""))  # raises for a host name
    return False


def _origin_error(origin: str) -> ApiError:
    message = f"Pages on {origin!a} may not call this server. Add the origin to --allowed-origins."
    return ApiError(403, message, code="origin_not_allowed")


class Cors(CORSMiddleware):
    """CORS for `--allowed-origins`. A refused preflight gets an error that names the flag."""

    def __init__(self, app: ASGIApp, origins: list[str]) -> None:
        super().__init__(
            app,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After", "X-Request-Id"],
        )

    def preflight_response(self, request_headers: Headers) -> Response:
        origin = request_headers["origin"]
        if self.is_allowed_origin(origin):
            return super().preflight_response(request_headers)
        return _origin_error(origin).response({})
