"""A request's line in the log. It holds no prompt or answer, and text that the client chose is quoted."""

import json
import secrets
import time
from dataclasses import dataclass, field

CLIENT_CLOSED = 499  # nginx's status for a client that left before its response was complete
MAX_QUOTED = 128  # characters of text that the client chose


@dataclass
class RequestLog:
    """What is known about one HTTP request. It is filled in as the request goes, and logged at its end."""

    client_id: str | None  # the client's own X-Request-Id
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    arrival_time: float = field(default_factory=time.monotonic)
    status: int = CLIENT_CLOSED
    stats: dict[str, int | float] = field(default_factory=dict)  # token counts and timings
    reason: str | None = None  # an error's code. Its message is not logged, as that may quote the prompt.
    param: str | None = None  # the field that an error blames

    def line(self, route: str, model: str) -> str:
        values = {
            "id": self.id,
            "route": route,
            "status": self.status,
            **self.stats,
            "seconds": f"{time.monotonic() - self.arrival_time:.3f}",
            "model": _quoted(model),
            "reason": self.reason,
            "param": _quoted(self.param),
            "client_id": _quoted(self.client_id),
        }
        return " ".join(f"{name}={value}" for name, value in values.items() if value is not None)


def _quoted(text: str | None) -> str | None:
    return json.dumps(text[:MAX_QUOTED]) if text else None
