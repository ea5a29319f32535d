"""A request's line in the log. No prompt or answer goes into it, and what a client chose is quoted."""

import json
import secrets
import time
from dataclasses import dataclass, field

HUNG_UP = 499
LONGEST = 128  # characters of a client's own


@dataclass
class Record:
    client_id: str | None  # its own x-request-id
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    arrived: float = field(default_factory=time.monotonic)
    status: int = HUNG_UP
    facts: dict[str, int | float] = field(default_factory=dict)
    reason: str | None = None  # of a refusal, whose message may quote the prompt
    param: str | None = None

    def line(self, route: str) -> str:
        chosen = {"param": self.param, "client_id": self.client_id}
        parts = {
            "id": self.id,
            "route": route,
            "status": self.status,
            **self.facts,
            "seconds": f"{time.monotonic() - self.arrived:.3f}",
            "reason": self.reason,
            **{name: json.dumps(text[:LONGEST]) for name, text in chosen.items() if text},
        }
        return " ".join(f"{name}={value}" for name, value in parts.items() if value is not None)
