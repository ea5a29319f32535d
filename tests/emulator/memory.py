"""Global and shared memory, which check each access for bounds, alignment, uninitialised bytes and races.

Each byte has a shadow: the stamps of its last write and of the reads since. A stamp names a thread block, the number of
barriers that the block has passed, and a warp. Two accesses are ordered if they are by one warp, or by one block with a
barrier between. Otherwise they race, unless both are reads or both are atomic. The order in which the emulator happens
to run threads does not matter.
"""

import ctypes
from bisect import bisect_right

import numba
import numpy as np

# Memory that nothing has written holds this word. It is a NaN in fp32, bf16 and fp16, and too large for an index.
UNINITIALISED = 0x7FC17FC1

# A stamp is (block + 1) << 32 | barriers << 8 | ATOMIC | warp, or NEVER, or COPY_IN_FLIGHT.
ATOMIC = 0x80
SEVERAL_WARPS = 0x7F
SEVERAL_BLOCKS = 0x7FFFFFFF << 32
NEVER = 0
COPY_IN_FLIGHT = -1


class Fault(AssertionError):
    """A kernel did something whose result a GPU does not define."""


def make_stamps(blocks, barriers, warps):
    return (blocks + 1) << 32 | barriers << 8 | warps


def mark_uninitialised(contents):
    """Fill an array of bytes with the word that no kernel may read."""
    contents[: len(contents) // 4 * 4].view(np.uint32)[:] = UNINITIALISED


def bytes_at(address, size):
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


class Memory:
    """One allocation, for the length of one launch. Accesses come as arrays of offsets, with a stamp for each."""

    def __init__(self, contents):
        self.contents = contents
        self.writes = np.zeros(len(contents), np.int64)
        self.reads = np.zeros(len(contents), np.int64)

    def read(self, offsets, width, stamps):
        """Return the [accesses, width] bytes at the offsets."""
        data = np.empty((len(offsets), width), np.uint8)
        _read(self.contents, self.writes, self.reads, offsets, stamps, data)
        return data

    def write(self, offsets, data, stamps):
        _write(self.contents, self.writes, self.reads, offsets, stamps, data)

    def restamp_writes(self, offsets, width, stamps):
        """Change when a write counts as made, as an asynchronous copy starts or is waited for."""
        _restamp(self.writes, offsets, width, stamps)


class GlobalMemory:
    """The device's live allocations. An access must lie inside one of them."""

    def __init__(self, sizes):
        """`sizes` has each allocation's bytes by its address."""
        self.sizes = sizes
        self.starts = sorted(sizes)
        self.touched = {}

    def read(self, addresses, width, stamps):
        data = np.empty((len(addresses), width), np.uint8)
        for memory, offsets, inside in self._by_allocation(addresses, width):
            data[inside] = memory.read(offsets, width, stamps[inside])
        return data

    def write(self, addresses, data, stamps):
        for memory, offsets, inside in self._by_allocation(addresses, data.shape[1]):
            memory.write(offsets, data[inside], stamps[inside])

    def _by_allocation(self, addresses, width):
        """Yield each allocation that is accessed, the offsets in it, and which of the accesses those are."""
        remaining = np.arange(len(addresses))
        while len(remaining):
            lowest = int(addresses[remaining].min())
            start = self.starts[bisect_right(self.starts, lowest) - 1]
            size = self.sizes[start]
            if not start <= lowest <= start + size - width:
                raise Fault(f"out of bounds: {width} bytes at offset {lowest - start} of an allocation of {size}")
            if start not in self.touched:
                self.touched[start] = Memory(bytes_at(start, size))
            fits = addresses[remaining] <= start + size - width
            inside = remaining[fits]
            yield self.touched[start], addresses[inside] - start, inside
            remaining = remaining[~fits]


@numba.njit(inline="always")
def _is_ordered(earlier, later):
    if earlier == NEVER:
        return True
    if earlier >> 32 != later >> 32:
        return False
    same_warp = earlier | ATOMIC == later | ATOMIC and later & SEVERAL_WARPS != SEVERAL_WARPS
    return same_warp or earlier >> 8 < later >> 8


@numba.njit(inline="always")
def _merge(earlier, later):
    """The stamp that stands for two accesses: whatever is ordered after it is ordered after both."""
    if _is_ordered(earlier, later):
        return later
    return later | SEVERAL_WARPS if earlier >> 32 == later >> 32 else SEVERAL_BLOCKS | later & ATOMIC


@numba.njit(inline="always")
def _is_uninitialised(contents, offset):
    word = offset // 4 * 4
    if contents[word] != UNINITIALISED & 0xFF or word + 4 > len(contents):
        return False
    return contents[word : word + 4].view(np.uint32)[0] == UNINITIALISED


@numba.njit(cache=True)
def _read(contents, writes, reads, offsets, stamps, data):
    for access in range(len(offsets)):
        stamp = stamps[access]
        for byte in range(data.shape[1]):
            offset = np.uint64(offsets[access] + byte)
            written = writes[offset]
            if written == COPY_IN_FLIGHT:
                raise Fault("a read of a cp.async that has not been waited for")
            if written == NEVER and byte % 4 == 0 and _is_uninitialised(contents, offsets[access] + byte):
                raise Fault("a read of uninitialised memory")
            if not _is_ordered(written, stamp) and not written & stamp & ATOMIC:
                raise Fault("a race: a read after another warp's write, with no barrier between")
            if not stamp & ATOMIC:
                reads[offset] = _merge(reads[offset], stamp)
            data[access, byte] = contents[offset]


@numba.njit(cache=True)
def _write(contents, writes, reads, offsets, stamps, data):
    for access in range(len(offsets)):
        stamp = stamps[access]
        for byte in range(data.shape[1]):
            offset = np.uint64(offsets[access] + byte)
            written = writes[offset]
            if written == COPY_IN_FLIGHT:
                raise Fault("a write under a cp.async that has not been waited for")
            if not _is_ordered(reads[offset], stamp):
                raise Fault("a race: a write after another warp's read, with no barrier between")
            # Where a tile is smaller than the block, several warps hold each value, and all of them may store it.
            is_repeat = contents[offset] == data[access, byte]
            if not (_is_ordered(written, stamp) or is_repeat or written & stamp & ATOMIC):
                raise Fault("a race: a write after another warp's write, with no barrier between")
            writes[offset] = _merge(written, stamp)
            contents[offset] = data[access, byte]
    for access in range(len(offsets)):
        for byte in range(data.shape[1]):
            if contents[offsets[access] + byte] != data[access, byte]:
                raise Fault("a race: two threads of a warp store different values at one address")


@numba.njit(cache=True)
def _restamp(writes, offsets, width, stamps):
    for access in range(len(offsets)):
        writes[offsets[access] : offsets[access] + width] = stamps[access]
