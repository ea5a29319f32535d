"""The thread pool that runs kernels.

A decode step is hundreds of launches of a few microseconds each. So the threads run a whole list of launches without
the GIL. Between two launches they wait only for the tasks, and never for a thread, so a thread that the system has
preempted holds up no more than its current task. The calling thread leads, and the others follow.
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

from latentserve.kernels.cpu.runtime.jit import Launch, inline
from latentserve.kernels.cpu.runtime.kernel_cache import KernelFile
from latentserve.kernels.cpu.runtime.target import CACHE_LINE
from latentserve.kernels.cpu.simd.pointer import I32, I64, Numba, call, cast, floats_at

SPINS = 2_000  # polls of a word before a waiting thread starts to yield its core
YIELDS = 4_000  # yields, a few milliseconds in all, before an idle thread sleeps

# The team's shared state, as offsets in bytes. Words that different threads write are a cache line apart.
OPEN = 0  # the number of the run in progress, or 0
INSIDE = CACHE_LINE  # how many followers are in that run
ASLEEP = 2 * CACHE_LINE  # how many followers need waking
TABLE = 3 * CACHE_LINE  # the address of the running `Program`'s table
LAUNCHES = TABLE + 8  # how many launches it has
COUNTERS = TABLE + 16  # the address of each launch's counters: tasks done, then tasks taken from each share
SCRATCH = TABLE + 24  # the address of the first thread's scratch
SCRATCH_BYTES = TABLE + 32  # of each thread
RUNS = TABLE + 40  # how many runs there have been
WAKE_PIPE = TABLE + 48  # the file descriptor that wakes a follower
THREADS = TABLE + 56  # how many threads share the run, in a `TorchTeam`

ENTRY_WORDS = 3  # of a launch in a program's table


class Program:
    """A list of launches as one table of 64-bit words.

    Each launch has an entry: its function, its number of tasks and its arguments' address. All the arguments follow.
    """

    def __init__(self, launches: Sequence[Launch]) -> None:
        self.count = len(launches)
        self.scratch = max((launch.scratch for launch in launches), default=0)
        *starts, size = accumulate((len(launch.words.values) for launch in launches), initial=ENTRY_WORDS * self.count)
        self.table: NDArray[np.int64] = np.empty(size, np.int64)
        self.address = self.table.ctypes.data
        self.addresses: list[int] = []  # which of the table's words point at tensors
        entries: list[int] = []
        arguments: list[int] = []
        for launch, start in zip(launches, starts, strict=True):
            entries += launch.function, launch.tasks, self.address + 8 * start
            arguments += launch.words.values
            self.addresses += [start + index for index in launch.words.addresses]
        self.table[:] = entries + arguments


@intrinsic
def read(_: Numba, at: Numba) -> Numba:
    """Load the word at an address, atomically."""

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
    """Yield the core, once a thread has polled SPINS times."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> None:
        with builder.if_then(builder.icmp_signed(">", args[0], I64(SPINS))):
            call(builder, "sched_yield", I32)

    return types.void(types.int64), emit


read_pipe, write_pipe = (
    types.ExternalFunction(name, types.int64(types.int32, types.int64, types.int64)) for name in ("read", "write")
)


@inline
def work(state: int, thread: int, threads: int) -> None:
    """Take tasks from each launch in turn, and wait for all its tasks to end before going on to the next."""
    scratch = read(state + SCRATCH) + thread * read(state + SCRATCH_BYTES)
    for index in range(read(state + LAUNCHES)):
        entry = read(state + TABLE) + 8 * ENTRY_WORDS * index
        function = read(entry)
        tasks = read(entry + 8)
        arguments = read(entry + 16)
        counters = read(state + COUNTERS) + index * (threads + 1) * CACHE_LINE
        floats_at(scratch)[0] = -1  # tells the launch's tasks that scratch holds nothing of theirs yet
        done = 0
        # A thread works through its own share from the front, which keeps its reads in one stream, and then steals
        # from the back of the others'. One word counts the tasks taken from both ends.
        for turn in range(threads):
            owner = (thread + turn) % threads
            first = tasks * owner // threads
            last = tasks * (owner + 1) // threads
            while True:
                taken = atomic("add", counters + (owner + 1) * CACHE_LINE, 1 << 32 if turn else 1)
                front = taken & 0xFFFFFFFF
                back = taken >> 32
                if first + front + back >= last:
                    break
                run_task(function, arguments, last - 1 - back if turn else first + front, scratch)
                done += 1
        atomic("add", counters, done)
        waited = 0
        while read(counters) < tasks:
            waited += 1
            pause(waited)


@inline
def publish(state: int, threads: int, table: int, launches: int) -> None:
    """Make a program the one that `work` runs."""
    words = cast(floats_at(state), "int64")
    words[TABLE // 8] = table
    words[LAUNCHES // 8] = launches
    counters = cast(floats_at(read(state + COUNTERS)), "int64")
    for counter in range(launches * (threads + 1)):
        counters[counter * CACHE_LINE // 8] = 0


def lead(state: int, threads: int, table: int, launches: int) -> None:
    """Publish a program, wake the followers, and work on it with them."""
    publish(state, threads, table, launches)
    if threads > 1:
        atomic("xchg", state + OPEN, atomic("add", state + RUNS, 1) + 1)
        for _ in range(atomic("xchg", state + ASLEEP, 0)):
            write_pipe(read(state + WAKE_PIPE), state, 1)
    work(state, 0, threads)
    # The caller may free the table once no thread can be reading it.
    atomic("xchg", state + OPEN, 0)
    waited = 0
    while read(state + INSIDE):
        waited += 1
        pause(waited)


def follow(state: int, threads: int, thread: int, pipe_reader: int) -> None:
    """Join each run, until the other end of the pipe is closed."""
    finished = waited = 0
    while True:
        number = read(state + OPEN)
        if number and number != finished:
            atomic("add", state + INSIDE, 1)
            if read(state + OPEN) == number:
                work(state, thread, threads)
            atomic("add", state + INSIDE, -1)
            finished = number
            waited = 0
        elif waited < SPINS + YIELDS:
            waited += 1
            pause(waited)
        else:
            atomic("add", state + ASLEEP, 1)
            if read(state + OPEN) == number and read_pipe(pipe_reader, state + ASLEEP + 8, 1) == 0:
                return
            waited = 0


@functools.cache
def compiled(role: Numba) -> Numba:
    """Compile a thread's function of four integers, such as `lead` or `follow`, to run without the GIL."""
    dispatcher = numba.njit(nogil=True, error_model="numpy", _nrt=False)(role)
    dispatcher._cache = KernelFile(role.__name__)
    with dispatcher._cache.building():
        dispatcher.compile(types.void(*[types.int64] * 4))
    dispatcher.disable_compile()
    return dispatcher


def aligned(array: NDArray) -> int:
    """Return the address of the first whole cache line in an array."""
    return -(-array.ctypes.data // CACHE_LINE) * CACHE_LINE


class Team:
    """A pool of threads that runs one `Program` at a time. Its followers end when it is dropped."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.lock = threading.RLock()
        self.state = np.zeros(32, np.int64)
        self.state_address = self.state.ctypes.data
        self.reserve(1, 1)
        self.start()

    def start(self) -> None:
        """Start the threads, and set `self.lead` to the function that runs a program on them."""
        threads = self.threads
        self.lead = compiled(lead)
        pipe_reader, pipe_writer = os.pipe()
        self.state[WAKE_PIPE // 8] = pipe_writer
        followers = [
            threading.Thread(target=compiled(follow), args=(self.state_address, threads, i, pipe_reader), daemon=True)
            for i in range(1, threads)
        ]
        for follower in followers:
            follower.start()
        weakref.finalize(self, stop_followers, followers, pipe_writer, pipe_reader, self.state)

    def reserve(self, values: int, launches: int) -> None:
        """Make room for so many fp32 values of scratch for each thread, and for so many launches' counters."""
        self.scratch_values = -(-values // CACHE_LINE) * CACHE_LINE
        self.launches = launches
        self.scratch = np.zeros(self.threads * self.scratch_values + CACHE_LINE, np.float32)
        self.counters = np.zeros((launches * (self.threads + 1) + 1) * CACHE_LINE, np.uint8)
        self.state[COUNTERS // 8] = aligned(self.counters)
        self.state[SCRATCH // 8] = aligned(self.scratch)
        self.state[SCRATCH_BYTES // 8] = 4 * self.scratch_values

    def run(self, program: Program, single_threaded: bool = False) -> None:
        with self.lock:
            if program.scratch > self.scratch_values or program.count > self.launches:
                self.reserve(max(program.scratch, self.scratch_values), max(program.count, self.launches))
            self.lead(self.state_address, 1 if single_threaded else self.threads, program.address, program.count)


def stop_followers(followers: list[threading.Thread], pipe_writer: int, pipe_reader: int, state: NDArray) -> None:
    """End the followers. `state` is passed so that it outlives the threads that watch it."""
    os.close(pipe_writer)
    for follower in followers:
        follower.join()
    os.close(pipe_reader)
