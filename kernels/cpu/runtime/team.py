"""The threads that run kernels.

A decode step is hundreds of launches of a few microseconds each. So the threads run a whole list of launches without
the GIL, and between two of them wait only for the tasks, never for a thread: one that the system has put aside
holds up no more than the task in its hands.
"""

import functools
import os
import threading
import weakref
from collections.abc import Sequence
from itertools import accumulate

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from latentserve.kernels.cpu.runtime.jit import Launch, floats, inline
from latentserve.kernels.cpu.runtime.kernel_cache import KernelFile
from latentserve.kernels.cpu.simd.pointer import I32, I64, Numba, call, cast

LINE = 64  # bytes. Words that different threads write are a cache line apart.
SPINS = 2_000  # looks at a word before a waiting thread starts to offer its core to others
YIELDS = 4_000  # offers, a few milliseconds in all, before an idle thread sleeps

# The shared state, as offsets in bytes. OPEN is the number of the run in progress, or 0.
OPEN, INSIDE, ASLEEP, TABLE, LAUNCHES, COUNTERS, SCRATCH, SCRATCH_BYTES, RUNS, BELL = 0, 64, 128, *range(192, 248, 8)


class Program:
    """Launches laid out in memory: for each its function, tasks and arguments' address; then all the arguments."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self.count = len(launches)
        self.scratch = max((launch.scratch for launch in launches), default=0)
        *starts, size = accumulate((len(launch.words) for launch in launches), initial=3 * self.count)
        self.table: NDArray[np.int64] = np.empty(size, np.int64)
        self.address = self.table.ctypes.data
        self.addresses = [start + i for start, launch in zip(starts, launches, strict=True) for i in launch.addresses]
        heads = [
            (one.function, one.tasks, self.address + 8 * start) for one, start in zip(launches, starts, strict=True)
        ]
        self.table[:] = [word for words in (*heads, *(launch.words for launch in launches)) for word in words]


@intrinsic
def read(_: Numba, at: Numba) -> Numba:
    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        return builder.load_atomic(builder.inttoptr(args[0], I64.as_pointer()), "seq_cst", 8)

    return types.int64(types.int64), emit


@intrinsic(prefer_literal=True)
def atomic(_: Numba, operation: Numba, at: Numba, value: Numba) -> Numba:
    """Change the word at an address, and return what it was."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        word = builder.inttoptr(args[1], I64.as_pointer())
        return builder.atomic_rmw(operation.literal_value, word, args[2], "seq_cst")

    return types.int64(operation, types.int64, types.int64), emit


@intrinsic
def run_task(_: Numba, function: Numba, arguments: Numba, task: Numba, scratch: Numba) -> Numba:
    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> None:
        builder.call(builder.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [I64] * 3).as_pointer()), args[1:])

    return types.void(*[types.int64] * 4), emit


@intrinsic
def pause(_: Numba, waited: Numba) -> Numba:
    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> None:
        with builder.if_then(builder.icmp_signed(">", args[0], I64(SPINS))):
            call(builder, "sched_yield", I32)

    return types.void(types.int64), emit


read_pipe, write_pipe = (
    types.ExternalFunction(name, types.int64(types.int32, types.int64, types.int64)) for name in ("read", "write")
)


@inline
def work(state: int, thread: int, threads: int) -> None:
    scratch = read(state + SCRATCH) + thread * read(state + SCRATCH_BYTES)
    for index in range(read(state + LAUNCHES)):
        entry, counters = read(state + TABLE) + 24 * index, read(state + COUNTERS) + index * (threads + 1) * LINE
        function, tasks, arguments = read(entry), read(entry + 8), read(entry + 16)
        floats(scratch)[0] = -1
        done = 0
        # A thread works through its own share from the front, which keeps its reads in one stream, and then through
        # the others' from the back. One word counts the tasks taken from both ends.
        for turn in range(threads):
            owner = (thread + turn) % threads
            first, last = tasks * owner // threads, tasks * (owner + 1) // threads
            while True:
                taken = atomic("add", counters + (owner + 1) * LINE, 1 << 32 if turn else 1)
                front, back = taken & 0xFFFFFFFF, taken >> 32
                if first + front + back >= last:
                    break
                run_task(function, arguments, last - 1 - back if turn else first + front, scratch)
                done += 1
        atomic("add", counters, done)
        waited = 0
        while read(counters) < tasks:
            waited += 1
            pause(waited)


def lead(state: int, threads: int, table: int, launches: int) -> None:
    words, counters = cast(floats(state), "int64"), cast(floats(read(state + COUNTERS)), "int64")
    words[TABLE // 8], words[LAUNCHES // 8] = table, launches
    for counter in range(launches * (threads + 1)):
        counters[counter * LINE // 8] = 0
    if threads > 1:
        atomic("xchg", state + OPEN, atomic("add", state + RUNS, 1) + 1)
        for _ in range(atomic("xchg", state + ASLEEP, 0)):
            write_pipe(read(state + BELL), state, 1)
    work(state, 0, threads)
    # The caller may free the table once no thread can be reading it.
    atomic("xchg", state + OPEN, 0)
    waited = 0
    while read(state + INSIDE):
        waited += 1
        pause(waited)


def follow(state: int, threads: int, thread: int, bell: int) -> None:
    """Join each run, until the other end of the pipe `bell` is closed."""
    finished = waited = 0
    while True:
        number = read(state + OPEN)
        if number and number != finished:
            atomic("add", state + INSIDE, 1)
            if read(state + OPEN) == number:
                work(state, thread, threads)
            atomic("add", state + INSIDE, -1)
            finished, waited = number, 0
        elif waited < SPINS + YIELDS:
            waited += 1
            pause(waited)
        else:
            atomic("add", state + ASLEEP, 1)
            if read(state + OPEN) == number and read_pipe(bell, state + ASLEEP + 8, 1) == 0:
                return
            waited = 0


@functools.cache
def compiled(role: Numba) -> Numba:
    dispatcher = numba.njit(nogil=True, error_model="numpy")(role)
    dispatcher._cache = KernelFile(role.__name__)
    with dispatcher._cache.building():
        dispatcher.compile(types.void(*[types.int64] * 4))
    dispatcher.disable_compile()
    return dispatcher


def aligned(array: NDArray) -> int:
    return -(-array.ctypes.data // LINE) * LINE


class Team:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.lock = threading.RLock()
        self.lead = compiled(lead)
        self.state = np.zeros(32, np.int64)
        self.state_address = self.state.ctypes.data
        self.reserve(1, 1)
        listening, bell = os.pipe()
        self.state[BELL // 8] = bell
        followers = [
            threading.Thread(target=compiled(follow), args=(self.state_address, threads, i, listening), daemon=True)
            for i in range(1, threads)
        ]
        for follower in followers:
            follower.start()
        weakref.finalize(self, disband, followers, bell, listening, self.state)

    def reserve(self, values: int, launches: int) -> None:
        self.scratch_values, self.launches = -(-values // LINE) * LINE, launches
        self.scratch = np.zeros(self.threads * self.scratch_values + LINE, np.float32)
        self.counters = np.zeros((launches * (self.threads + 1) + 1) * LINE, np.uint8)
        self.state[COUNTERS // 8 : RUNS // 8] = aligned(self.counters), aligned(self.scratch), 4 * self.scratch_values

    def run(self, program: Program, alone: bool = False) -> None:
        with self.lock:
            if program.scratch > self.scratch_values or program.count > self.launches:
                self.reserve(max(program.scratch, self.scratch_values), max(program.count, self.launches))
            self.lead(self.state_address, 1 if alone else self.threads, program.address, program.count)


def disband(followers: list[threading.Thread], bell: int, listening: int, state: NDArray) -> None:
    """`state` is passed so that it outlives the threads that watch it."""
    os.close(bell)
    for follower in followers:
        follower.join()
    os.close(listening)
