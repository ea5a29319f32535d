"""Who may use the server, and whose cached pages a request may share."""

import hashlib
import secrets
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import Scope

from latentserve.service.api.http.errors import ApiError
from latentserve.service.api.options import ServerOptions


def owner_of(scope: Scope, options: ServerOptions) -> str:
    """The request's key or, on a server with none, its client's address. It raises if the request may not be served.

    A browser sends a key to another origin only after a preflight, so a request that has one needs no other check.
    """
    headers = Headers(scope=scope)
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    for offered in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
        for key in (key.strip().encode() for key in options.api_key or ()):
            if secrets.compare_digest(offered.strip().encode("latin-1"), key):
                return f"key {hashlib.sha256(key).hexdigest()}"
    origin = headers.get("origin")
    if not (origin is None or {origin, "*"} & {*options.origins} or _is_our_page(origin, headers.get("host", ""))):
        raise origin_refusal(origin)
    if options.api_key:
        raise ApiError(401, "Send the server's API key as `Authorization: Bearer KEY`.", code="invalid_api_key")
    return f"address {scope['client'][0]}"


def origin_refusal(origin: str) -> ApiError:
    message = f"Pages on {origin!a} may not call this server. Add the origin to --allowed-origins."
    return ApiError(403, message, code="origin_not_allowed")


def _is_our_page(origin: str, host: str) -> bool:
    """Any name but localhost may be a stranger's, which was pointed at this machine after its page had loaded."""
    with suppress(ValueError):
        page = urlsplit(origin)
        return page.netloc == host.lower() and (page.hostname == "localhost" or bool(ip_address(page.hostname or "")))
    return False
