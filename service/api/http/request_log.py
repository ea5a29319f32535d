"""A request's line in the log. It holds no prompt, answer or API key, and text that the client chose is quoted."""

import json
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from latentserve.service.api.http.usage import TokenCounts

CLIENT_CLOSED = 499  # nginx's status for a client that left before its response was complete
MAX_CLIENT_TEXT = 128  # characters
REDACTED = "[redacted]"
FIELD_PATH = re.compile(r"[\w.\[\]-]+", re.ASCII)  # as in `messages[0].content`
QUOTED_FIELDS = ("model", "key", "param", "client_id")


class LogFields(dict[str, str | int | float]):
    """A log message. The JSON formatter takes its items as they are, and the text formatter takes `str` of it."""

    def __str__(self) -> str:
        return " ".join(
            f"{name}={json.dumps(value) if name in QUOTED_FIELDS else value}" for name, value in self.items()
        )


@dataclass
class RequestLog:
    """What is known about one HTTP request. It is filled in as the request goes, and logged at its end."""

    client_id: str | None  # the client's own X-Request-Id
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    arrival_time: float = field(default_factory=time.monotonic)
    status: int = CLIENT_CLOSED
    encoder: str | None = None  # the name of the embedding model or reranker, which may be loaded beside another model
    queued_seconds: float | None = None
    first_token_seconds: float | None = None
    reason: str | None = None  # an error's code. Its message is not logged, as that may quote the prompt.
    param: str | None = None  # the field that an error blames

    def fields(
        self, route: str, model: str, key_name: str, tokens: TokenCounts, holds_key: Callable[[str], bool]
    ) -> LogFields:
        """Return the line's fields, without those that do not apply. `holds_key` says if an API key is in a text."""

        def client_text(text: str | None) -> str | None:
            if not text:
                return None
            return REDACTED if holds_key(text) else text[:MAX_CLIENT_TEXT]

        is_field_path = not self.param or FIELD_PATH.fullmatch(self.param)  # an unknown field's name may be any text
        values = {
            "id": self.id,
            "route": route,
            "status": self.status,
            **(tokens._asdict() if model else {}),
            "queued_seconds": _rounded(self.queued_seconds),
            "first_token_seconds": _rounded(self.first_token_seconds),
            "seconds": _rounded(time.monotonic() - self.arrival_time),
            "model": self.encoder or model or None,
            "key": key_name,
            "reason": self.reason,
            "param": client_text(self.param) if is_field_path else REDACTED,
            "client_id": client_text(self.client_id),
        }
        return LogFields({name: value for name, value in values.items() if value is not None})


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 3)
