"""A cache of what is made from images, for the processor's patches and for the vision tower's embeddings."""

import threading
from collections import OrderedDict
from typing import Generic, NamedTuple, TypeVar

Value = TypeVar("Value")


class ImageKey(NamedTuple):
    """Names an image in a cache. As with pages, owners and salts share nothing, so a hit's speed reveals nothing."""

    owner: str
    cache_salt: str
    digest: bytes


class ImageCache(Generic[Value]):
    """Keeps values up to a total size, and evicts the least recently used. Any thread may use it."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._entries = OrderedDict[ImageKey, tuple[Value, int]]()
        self._num_bytes = 0
        self._lock = threading.Lock()

    def get(self, key: ImageKey) -> Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: ImageKey, value: Value, num_bytes: int) -> None:
        with self._lock:
            if key in self._entries or num_bytes > self.max_bytes:
                return
            self._entries[key] = (value, num_bytes)
            self._num_bytes += num_bytes
            while self._num_bytes > self.max_bytes:
                _, (_, freed) = self._entries.popitem(last=False)
                self._num_bytes -= freed
