"""Responses and their items, kept in memory for later requests of the same owner to refer to."""

import hashlib
import json
import re
import threading
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from pydantic import TypeAdapter

from latentserve.service.api.core.errors import ApiError
from latentserve.service.api.core.reply import Json
from latentserve.service.api.openai.response_items import GivenItem, Item, Reference

MAX_BYTES = 128 * 2**20
ENTRY_BYTES = 300  # beside its text
MAX_REFERRED_BYTES = 16 * 2**20  # by one request, as much as a body may hold

ITEM = TypeAdapter[Item](Item)


class Resolved(NamedTuple):
    item: Item
    id: str  # one that a client sent whole goes by its digest, so that a conversation is held once
    data: bytes


class ResponseStore:
    """An item is held as JSON, and a response as the ids of its conversation. The least recently used go first."""

    def __init__(self) -> None:
        self._entries, self._lock = OrderedDict[tuple[str, str], bytes](), threading.Lock()
        self.held = 0

    def resolve(self, owner: str, previous: str | None, given: list[GivenItem]) -> list[Resolved]:
        """A whole conversation: that of the previous response, and then the given items."""
        earlier = [] if previous is None else json.loads(self._get(owner, previous, "previous_response_id", b"["))
        entries: list[tuple[str | Item, str]] = [(id, "previous_response_id") for id in earlier]
        entries += ((one.id if isinstance(one, Reference) else one, f"input[{at}].id") for at, one in enumerate(given))
        resolved, referred = [], 0
        for entry, field in entries:
            if not isinstance(entry, str):
                data = ITEM.dump_json(entry)
                resolved.append(Resolved(entry, hashlib.sha256(data).hexdigest()[:32], data))
                continue
            data = self._get(owner, entry, field, b"{")
            if (referred := referred + len(data)) > MAX_REFERRED_BYTES:
                message = f"The items that this request refers to come to over {MAX_REFERRED_BYTES >> 20} MiB."
                raise ApiError(400, f"{message} Shorten the conversation.", field, "context_length_exceeded")
            resolved.append(Resolved(ITEM.validate_json(data), entry, data))
        return resolved

    def keep(self, owner: str, id: str, conversation: Iterable[Resolved], output: Iterable[Json]) -> None:
        items = [(one.id, one.data) for one in conversation] + [(one["id"], json.dumps(one).encode()) for one in output]
        with self._lock:
            for name, data in (*items, (id, json.dumps([name for name, _ in items]).encode())):
                if (owner, name) not in self._entries:
                    self._entries[owner, name] = data
                    self.held += len(data) + ENTRY_BYTES
                self._entries.move_to_end((owner, name))
            while self.held > MAX_BYTES:
                self.held -= len(self._entries.popitem(last=False)[1]) + ENTRY_BYTES

    def _get(self, owner: str, id: str, field: str, opening: bytes) -> bytes:
        with self._lock:
            if (data := self._entries.get((owner, id), b"")).startswith(opening):
                self._entries.move_to_end((owner, id))
                return data
        problem = f"{field} names nothing that this server holds: it has expired, was never stored, or is elsewhere."
        code = "previous_response_not_found" if field == "previous_response_id" else "item_not_found"
        error = ApiError(404, f"{problem} Send the whole conversation as input.", field, code)
        if named := re.fullmatch("[a-z]+_([0-9a-f]{8})[0-9a-f]{24}", id):
            error.headers["X-Named-Replica"] = named[1]  # for a proxy that could not see the id
        raise error
