"""Timing a call, and measuring what this machine can do at best."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from latentserve.kernels.backend import Backend

ROUND = 0.01  # seconds. A shorter call is repeated to fill a round.
ROUNDS = 7
PATIENCE = 0.5  # seconds, after which three rounds are enough
PAST_THE_CACHES = 512 << 20


def seconds(backend: Backend, call: Callable[[], Any], pick: Callable[..., float] = statistics.median) -> float:
    """The median time of a call, after one that may compile it."""

    def one_round(repeats: int) -> float:
        backend.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        backend.synchronize()
        return (time.perf_counter() - start) / repeats

    first = one_round(1)
    if backend.interpreted:
        return first
    repeats, rounds = max(1, int(ROUND / one_round(1))), list[float]()
    while len(rounds) < 3 or (len(rounds) < ROUNDS and sum(rounds) * repeats < PATIENCE):
        rounds.append(one_round(repeats))
    return pick(rounds)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@dataclass(frozen=True)
class Ceilings:
    gb_per_s: float
    gflop_per_s: float
    noise: float  # the most by which a bare loop's median round was slower than its best, as a share of the best


class Machine:
    """On a GPU, a device copy and a large matmul. On a CPU, bare loops of loads and of multiply-adds."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.on_gpu = backend, backend.device.type == "cuda"
        self.noise = 0.0
        if self.on_gpu:
            square = torch.randn(8192, 8192, device=backend.device, dtype=backend.dtype)
            self.flops_per_second = 2 * 8192**3 / seconds(backend, lambda: square @ square, self._best)
        else:
            from latentserve.kernels.cpu.ceilings import Loops

            self.loops = Loops(backend)
            self.flops_per_second = self.loops.flops / seconds(backend, self.loops.multiply, self._best)

    def _best(self, rounds: list[float]) -> float:
        """A bare loop does the same work in every round, so what its rounds differ by is the machine's noise."""
        self.noise = max(self.noise, statistics.median(rounds) / min(rounds) - 1)
        return min(rounds)

    def seconds_to_move(self, size: float) -> float:
        """A small buffer stays in the caches, as does a kernel's data when the kernel is timed."""
        buffer = torch.ones(2, max(1, int(min(size, PAST_THE_CACHES)) // 8), device=self.backend.device)
        move = partial(buffer[0].copy_, buffer[1]) if self.on_gpu else partial(self.loops.read, buffer)
        return seconds(self.backend, move, self._best) * max(1, size / PAST_THE_CACHES)

    def least_seconds(self, size: float, flops: float) -> float:
        return max(self.seconds_to_move(size), flops / self.flops_per_second)

    def ceilings(self) -> Ceilings:
        bytes_per_second = PAST_THE_CACHES / self.seconds_to_move(PAST_THE_CACHES)
        return Ceilings(bytes_per_second / 1e9, self.flops_per_second / 1e9, self.noise)
