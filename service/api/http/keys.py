"""API keys, and what each allows its caller."""

from dataclasses import dataclass

ANONYMOUS = "anonymous"  # the name of a caller that has no key


@dataclass(frozen=True)
class Caller:
    """Who sent a request, and what they may do. It holds no secret."""

    owner: str = ""  # a digest of the key or, without one, the client's address. Pages and stored responses are its.
    name: str = ANONYMOUS  # the key's name, for logs and metrics
    admin: bool = False
    models: frozenset[str] | None = None  # the names that it may ask for; None for all
    max_concurrent: int | None = None
    tokens_per_minute: int | None = None
