"""Responses and their items, kept in memory for later requests of the same owner to refer to."""

import hashlib
import heapq
import json
import re
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pydantic import TypeAdapter

from latentserve.service.api.http.encoding import Json
from latentserve.service.api.http.errors import ApiError
from latentserve.service.api.openai.response_items import InputItem, Item, Reference

MAX_BYTES = 128 * 2**20
ENTRY_BYTES = 300  # the memory that an entry takes, beside its text
MAX_REFERRED_BYTES = 16 * 2**20  # of stored items that one request refers to. A body has the same limit.
PARSED_ITEM_BYTES = 1000  # what an item's objects take in memory, beside its text
NOT_FOUND_CODES = {"previous_response_id": "previous_response_not_found", "response_id": "response_not_found"}

ITEM = TypeAdapter[Item](Item)


class StoredItem(NamedTuple):
    """An item as the store holds it."""

    id: str  # for an item that a client sent, its digest, so that a conversation that is sent again is held once
    data: bytes  # JSON

    @property
    def parsed_bytes(self) -> int:
        """The memory that a request needs for the item, at up to four bytes for a character."""
        return 4 * len(self.data) + PARSED_ITEM_BYTES


def parse_conversation(entries: Iterable[StoredItem | Item]) -> tuple[list[Item], list[StoredItem]]:
    """Return every item both parsed and in its stored form, whichever of those it came in."""
    items = []
    stored = []
    for entry in entries:
        if isinstance(entry, StoredItem):
            items.append(ITEM.validate_json(entry.data))
            stored.append(entry)
        else:
            data = ITEM.dump_json(entry)
            items.append(entry)
            stored.append(StoredItem(hashlib.sha256(data).hexdigest()[:32], data))
    return items, stored


def _item_ids(response: bytes) -> list[str]:
    return json.loads(response.partition(b"\n")[0])


class _OwnerEntries:
    """One owner's responses and items, from the least recently used."""

    def __init__(self) -> None:
        self.entries = OrderedDict[str, bytes]()
        self.num_bytes = 0


class ResponseStore:
    """An in-memory store that holds each item as JSON, and each response as two lines of JSON.

    The first line lists the ids of its conversation's items, and the second is the response as the client got it.
    When the store is full, the owner that holds the most bytes loses its least recently used entry.
    """

    def __init__(self) -> None:
        self._owners: dict[str, _OwnerEntries] = {}
        self._lock = threading.Lock()
        self.num_bytes = 0

    def look_up(self, owner: str, previous_id: str | None, given: list[InputItem]) -> list[StoredItem | Item]:
        """Return the previous response's conversation and then the given items, with references resolved.

        Stored items are not parsed here, so that the request can be charged for them first.
        """
        entries: list[StoredItem | Item] = []
        referred_bytes = 0
        for entry, field in self._with_fields(owner, previous_id, given):
            if not isinstance(entry, str):
                entries.append(entry)
                continue
            data = self._get(owner, entry, field, b"{")
            referred_bytes += len(data)
            if referred_bytes > MAX_REFERRED_BYTES:
                message = f"The items that this request refers to come to over {MAX_REFERRED_BYTES >> 20} MiB."
                raise ApiError(400, f"{message} Shorten the conversation.", field, "context_length_exceeded")
            entries.append(StoredItem(entry, data))
        return entries

    def put(self, owner: str, conversation: Iterable[StoredItem], body: Json) -> None:
        """Store a response, with the items that it answered and those that it produced."""
        items = [*conversation, *(StoredItem(item["id"], json.dumps(item).encode()) for item in body["output"])]
        response = StoredItem(body["id"], f"{json.dumps([item.id for item in items])}\n{json.dumps(body)}".encode())
        with self._lock:
            owner_entries = self._owners.setdefault(owner, _OwnerEntries())
            for entry in (*items, response):
                if entry.id not in owner_entries.entries:
                    owner_entries.entries[entry.id] = entry.data
                    self._count(owner_entries, len(entry.data) + ENTRY_BYTES)
                owner_entries.entries.move_to_end(entry.id)
            if self.num_bytes > MAX_BYTES:
                self._evict()

    def get(self, owner: str, id: str) -> bytes:
        """Return a response's JSON."""
        return self._get(owner, id, "response_id", b"[").partition(b"\n")[2]

    def delete(self, owner: str, id: str) -> None:
        """Remove a response, and those of its items that are in no other response's conversation."""
        unused = set(_item_ids(self._get(owner, id, "response_id", b"[")))
        seen = {id}
        while True:  # the others are parsed outside the lock, so more may be stored meanwhile
            with self._lock:
                owner_entries = self._owners.get(owner, _OwnerEntries())
                entries = owner_entries.entries
                unseen = {key: data for key, data in entries.items() if data.startswith(b"[") and key not in seen}
                if not (unseen and unused):
                    for key in entries.keys() & {id, *unused}:
                        self._count(owner_entries, -len(entries.pop(key)) - ENTRY_BYTES)
                    if not entries:
                        self._owners.pop(owner, None)
                    return
            seen.update(unseen)
            for data in unseen.values():
                unused.difference_update(_item_ids(data))

    def _with_fields(
        self, owner: str, previous_id: str | None, given: list[InputItem]
    ) -> Iterator[tuple[str | Item, str]]:
        """Yield each item or its id, with the field of the request that it comes from."""
        if previous_id is not None:
            for id in _item_ids(self._get(owner, previous_id, "previous_response_id", b"[")):
                yield id, "previous_response_id"
        for index, item in enumerate(given):
            yield item.id if isinstance(item, Reference) else item, f"input[{index}].id"

    def _evict(self) -> None:
        largest_first = [(-owner_entries.num_bytes, owner) for owner, owner_entries in self._owners.items()]
        heapq.heapify(largest_first)
        while self.num_bytes > MAX_BYTES:
            _, owner = heapq.heappop(largest_first)
            owner_entries = self._owners[owner]
            _, data = owner_entries.entries.popitem(last=False)
            self._count(owner_entries, -len(data) - ENTRY_BYTES)
            if owner_entries.entries:
                heapq.heappush(largest_first, (-owner_entries.num_bytes, owner))
            else:
                del self._owners[owner]

    def _count(self, owner_entries: _OwnerEntries, size: int) -> None:
        owner_entries.num_bytes += size
        self.num_bytes += size

    def _get(self, owner: str, id: str, field: str, bracket: bytes) -> bytes:
        """Return an entry's JSON, or raise a 404. Its first `bracket` is { for an item, and [ for a response."""
        with self._lock:
            owner_entries = self._owners.get(owner)
            if owner_entries and (data := owner_entries.entries.get(id, b"")).startswith(bracket):
                owner_entries.entries.move_to_end(id)
                return data
        problem = f"{field} names nothing that this server holds: it expired, is deleted, or was never stored here."
        if field != "response_id":
            problem += " Send the whole conversation as input."
        error = ApiError(404, problem, field, NOT_FOUND_CODES.get(field, "item_not_found"))
        # An id names the replica that made it. The header lets a proxy that could not see the id redirect the request.
        if match := re.fullmatch("[a-z]+_([0-9a-f]{8})[0-9a-f]{24}", id):
            error.headers["X-Named-Replica"] = match[1]
        raise error
