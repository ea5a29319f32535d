"""Timing a call, and measuring the machine's *ceilings*: the memory bandwidth and the FLOP rate of its roofline."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from latentserve.kernels.backend import Backend

ROUND_SECONDS = 0.01  # a shorter call is repeated to fill a round
MIN_ROUNDS = 3
MAX_ROUNDS = 7
MAX_SECONDS = 0.5  # after which `MIN_ROUNDS` are enough
BUFFER_SIZES = [2048 * 4**power for power in range(10)]  # bytes. The last is larger than the processor's caches.


def time_rounds(backend: Backend, call: Callable[[], Any]) -> list[float]:
    """Return a call's seconds in each of a few rounds, after a first call that may compile it.

    Triton's interpreter is so slow that only the first call is made.
    """

    def time_round(repeats: int) -> float:
        backend.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        backend.synchronize()
        return (time.perf_counter() - start) / repeats

    first = time_round(1)
    if backend.interpreted:
        return [first]
    repeats = max(1, int(ROUND_SECONDS / time_round(1)))
    rounds = [time_round(repeats) for _ in range(MIN_ROUNDS)]
    while len(rounds) < MAX_ROUNDS and sum(rounds) * repeats < MAX_SECONDS:
        rounds.append(time_round(repeats))
    return rounds


def seconds(backend: Backend, call: Callable[[], Any]) -> float:
    """Return a call's median time."""
    return statistics.median(time_rounds(backend, call))


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Give torch so many threads for as long as the block lasts."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@dataclass(frozen=True)
class Ceilings:
    """What this machine can do at best, measured with loops that do nothing else."""

    gb_per_s: float
    gflop_per_s: float
    noise: float  # the most by which a loop's median round was slower than its best, as a share of the best
    gb_per_s_by_size: list[float]  # for each of `BUFFER_SIZES`, as a timed kernel's data may stay in the CPU's caches

    @classmethod
    def measure(cls, backend: Backend) -> "Ceilings":
        spreads = []

        def best_seconds(loop: Callable[[], Any]) -> float:
            rounds = time_rounds(backend, loop)
            # A loop does the same work in every round, so what its rounds differ by is the machine's noise.
            spreads.append(statistics.median(rounds) / min(rounds) - 1)
            return min(rounds)

        loops = _bare_loops(backend)
        buffer = torch.ones(BUFFER_SIZES[-1] // 4, device=backend.device)
        bandwidths = [size / 1e9 / best_seconds(partial(loops.move, buffer[: size // 4])) for size in BUFFER_SIZES]
        gflop_per_s = loops.flops / 1e9 / best_seconds(loops.multiply)
        return cls(bandwidths[-1], gflop_per_s, max(spreads), bandwidths)

    def seconds_to_move(self, num_bytes: float) -> float:
        return num_bytes / 1e9 / float(np.interp(num_bytes, BUFFER_SIZES, self.gb_per_s_by_size))

    def least_seconds(self, num_bytes: float, flops: float) -> float:
        """Return the roofline's bound on the time of a kernel that moves so many bytes and does so many FLOPs."""
        return max(self.seconds_to_move(num_bytes), flops / 1e9 / self.gflop_per_s)


class _BareLoops(NamedTuple):
    """The two microbenchmarks that measure a device's ceilings."""

    flops: int  # in one call of `multiply`
    multiply: Callable[[], Any]
    move: Callable[[torch.Tensor], Any]  # moves as many bytes as its buffer has


def _copy_half(buffer: torch.Tensor) -> None:
    target, source = buffer.chunk(2)
    target.copy_(source)


def _bare_loops(backend: Backend) -> _BareLoops:
    """Return a large GEMM and a copy on a GPU, and plain multiply-adds and loads on a CPU."""
    if backend.device.type == "cuda":
        square = torch.randn(8192, 8192, device=backend.device, dtype=backend.dtype)
        return _BareLoops(2 * 8192**3, lambda: square @ square, _copy_half)
    from latentserve.kernels.cpu.ceilings import RooflineLoops

    loops = RooflineLoops(backend)
    return _BareLoops(loops.flops, loops.multiply, loops.read)
