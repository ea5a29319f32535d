"""The server's API keys, and the caller that each stands for."""

import hashlib
from dataclasses import dataclass

from starlette.datastructures import Headers

from latentserve.service.api.options import ANONYMOUS, KeyOptions

HEADER_ENCODING = "latin-1"  # by which Starlette turns a header's bytes into text


@dataclass(frozen=True)
class Caller:
    """Who sent a request, and what they may do. It holds no secret."""

    owner: str = ""  # a digest of the key or, without one, the client's address. Pages and stored responses are its.
    name: str = ANONYMOUS  # the key's name, for logs and metrics
    admin: bool = False
    models: frozenset[str] | None = None  # the names that it may ask for; None for all
    max_concurrent: int | None = None
    tokens_per_minute: int | None = None

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models


class Keyring:
    """The keys that are valid now. With none, the server is open to all."""

    def __init__(self, keys: dict[str, KeyOptions]) -> None:
        self.callers: dict[str, Caller] = {}  # by owner
        self._secrets: set[str] = set()  # revoked ones too, as one may be restored, or still be valid on a replica
        self.replace(keys)

    def replace(self, keys: dict[str, KeyOptions]) -> None:
        callers = [_caller(name, key) for name, key in keys.items()]
        self.callers = {caller.owner: caller for caller in callers}
        for key in keys.values():
            self._secrets |= {key.secret, key.secret.encode().decode(HEADER_ENCODING)}

    def find(self, headers: Headers) -> Caller | None:
        """Return the caller whose key a request has in either header, if it is one of the server's."""
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        bearer = credentials if scheme.lower() == "bearer" else ""
        for offered in (bearer, headers.get("x-api-key", "")):
            # Only digests are compared, so the time that this takes says nothing of a key.
            if caller := self.callers.get(_owner(offered.encode(HEADER_ENCODING).strip())):
                return caller
        return None

    def is_admin(self, headers: Headers) -> bool:
        caller = self.find(headers)
        return caller.admin if caller else not self.callers

    def appears_in(self, text: str) -> bool:
        """Return whether a text holds any key that the server has had."""
        return any(secret in text for secret in self._secrets)


def _caller(name: str, key: KeyOptions) -> Caller:
    return Caller(
        owner=_owner(key.secret.encode()),
        name=name,
        admin=key.admin,
        models=None if key.models is None else frozenset(key.models),
        max_concurrent=key.max_concurrent,
        tokens_per_minute=key.tokens_per_minute,
    )


def _owner(secret: bytes) -> str:
    return f"key {hashlib.sha256(secret).hexdigest()}"
