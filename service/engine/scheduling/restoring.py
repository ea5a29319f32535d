"""Which of a sequence's pages go to the disk, and which come back before it starts."""

import time
from collections.abc import Iterator
from typing import Literal, Protocol

from latentserve.service.engine.scheduling.page_pool import PagePool
from latentserve.service.engine.scheduling.sequence import Sequence
from latentserve.service.engine.scheduling.snapshots import Snapshots
from latentserve.service.engine.scheduling.window_pages import WindowPages

Kind = Literal["full", "windowed", "states"]

PATIENCE = 0.02  # seconds of reading between two steps


class Disk(Protocol):
    def save(self, kind: Kind, pool: PagePool, key: bytes) -> None: ...

    def load(self, kind: Kind, pool: PagePool, key: bytes) -> bool: ...


class Restorer:
    def __init__(self, disk: Disk, pool: PagePool, windows: WindowPages | None, snapshots: Snapshots | None) -> None:
        self.disk, self.windows, self.size = disk, windows, pool.page_size
        self.pools: dict[Kind, PagePool] = {"full": pool}
        self.pools |= {"windowed": windows.pool} if windows else {}
        self.pools |= {"states": snapshots.pool} if snapshots else {}

    def save_all(self, sequence: Sequence) -> None:
        """Whatever is cached of its text. The last page goes first, so that a prefix outlives its continuations."""
        for page in reversed(range(sequence.pages_published)):
            for kind, pool in self.pools.items():
                self.disk.save(kind, pool, sequence.page_key(page, self.size) or b"")

    def is_restoring(self, sequence: Sequence, since: float) -> bool:
        """Read on for a moment. False once there has been nothing more to read."""
        sequence.restoring, any_read = sequence.restoring or self._restore(sequence), False
        for was_read in sequence.restoring:
            any_read |= was_read
            if any_read and time.monotonic() > since + PATIENCE:
                break
        return any_read

    def _restore(self, sequence: Sequence) -> Iterator[bool]:
        """Pages as far as they go, and then the latest point among those that a start can be made from."""
        keys: list[bytes] = []
        while not sequence.scoring and (key := sequence.page_key(len(keys), self.size)):
            yield self._fetch("full", key)
            if key not in self.pools["full"].cached:
                break
            keys.append(key)
        end = min(len(keys), (len(sequence.token_ids) - 1) // self.size) if "states" in self.pools else len(keys)
        for kind in self.pools.keys() - {"full"}:
            for page in reversed(range(end)):
                yield self._fetch(kind, keys[page])
                if keys[page] not in self.pools[kind].cached:
                    end = page
                elif not self.windows or page <= self.windows.first_needed(end * self.size - 1):
                    break

    def _fetch(self, kind: Kind, key: bytes) -> bool:
        """Whether it was read. One that is in memory becomes the last to be evicted."""
        pool = self.pools[kind]
        if entry := pool.cached.get(key):
            pool.release([pool.share(entry.page)])
        return not entry and self.disk.load(kind, pool, key)
