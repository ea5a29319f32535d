"""Copies of recurrent states, at the ends of some pages. A prefix hit can start only from one.

A state is large, so there are few: near a prompt's end, where a sequence parted from a cached text, on a sparse grid,
and at the latest page of an answer. When there is no room, the least recently used goes.
"""

from collections.abc import Iterable

from latentserve.service.engine.scheduling.page_pool import PagePool
from latentserve.service.engine.scheduling.sequence import Sequence

SLACK = 32  # tokens before a prompt's end at which the next turn may part from it, as when a template drops reasoning
NEAR = 48  # so many tokens are run again, sooner than keep another snapshot
GRID = 4096


class Snapshots:
    def __init__(self, slots: int, seats: int, page_size: int) -> None:
        """The first slots are the seats' own."""
        self.pool, self.seats = PagePool(slots, page_size), seats
        for _ in range(seats):
            self.pool.allocate()

    def adopt(self, sequence: Sequence) -> None:
        """Go back from the rows that it has in cached pages to the latest snapshot."""
        size, prompt = self.pool.page_size, len(sequence.request.prompt)
        parting = start = sequence.rows_cached // size * size
        while start and self._key(sequence, start) not in self.pool.cached:
            start -= size
        if start:
            sequence.resumes = self.pool.share(self.pool.cached[self._key(sequence, start)].page)
        near_end = (prompt - SLACK) // size * size
        marks = {near_end, *range(GRID, prompt, GRID), *([parting] if parting - start > NEAR else [])}
        sequence.rows_cached, sequence.marks = start, {mark for mark in marks if mark > start}

    def plan(self, sequence: Sequence, rows: int) -> None:
        """Find slots for the snapshots that fall within its next rows."""
        size, end = self.pool.page_size, sequence.rows_cached + rows
        latest = [end // size * size] if end // size * size > len(sequence.request.prompt) else []
        for mark in sorted(sequence.marks.union(latest) - sequence.saving.keys()):
            if sequence.rows_cached < mark <= end and self.pool.available:
                sequence.saving[mark] = self.pool.allocate()

    def publish(self, sequence: Sequence) -> None:
        """After a step."""
        for mark, slot in sequence.saving.items():
            self.pool.publish(key := self._key(sequence, mark), slot)
            if mark not in sequence.marks and self.pool.key_of.get(slot) == key:
                if earlier := self.pool.cached.get(sequence.rolling):
                    self.pool.discard(self.pool.share(earlier.page))
                sequence.rolling = key
        self.release(sequence)

    def release(self, sequence: Sequence) -> None:
        self.pool.release(_held(sequence))
        sequence.resumes, sequence.saving = None, {}

    def coming(self, running: Iterable[Sequence]) -> set[bytes]:
        return {self._key(one, mark) for one in running for mark in one.marks if mark > one.rows_cached}

    def awaited(self, sequence: Sequence, pages: int) -> bytes:
        """The one that would spare it all of so many cached pages."""
        size = self.pool.page_size
        return self._key(sequence, min(pages, (len(sequence.token_ids) - 1) // size) * size)

    def audit(self, sequences: list[Sequence]) -> None:
        self.pool.audit([*range(self.seats), *(slot for one in sequences for slot in _held(one))])

    def _key(self, sequence: Sequence, tokens: int) -> bytes:
        return (tokens and sequence.page_key(tokens // self.pool.page_size - 1, self.pool.page_size)) or b""


def _held(sequence: Sequence) -> list[int]:
    return [*sequence.saving.values(), *([] if sequence.resumes is None else [sequence.resumes])]
