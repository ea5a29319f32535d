"""What this machine can do at best: on a GPU, a copy and a large matmul; on a CPU, bare loads and multiply-adds."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from latentserve.kernels.backend import Backend
from latentserve.service.diagnostics.timing import seconds

SIZES = [2048 * 4**power for power in range(10)]  # bytes. The last is past the caches.


@dataclass(frozen=True)
class Ceilings:
    gb_per_s: float
    gflop_per_s: float
    noise: float  # the most by which a bare loop's median round was slower than its best, as a share of the best
    gb_per_s_by_size: list[float]  # a small buffer stays in the caches, as does a kernel's data when it is timed

    @classmethod
    def measure(cls, backend: Backend) -> "Ceilings":
        spreads = []

        def best(rounds: list[float]) -> float:
            """A bare loop does the same work in every round, so what its rounds differ by is the machine's noise."""
            spreads.append(statistics.median(rounds) / min(rounds) - 1)
            return min(rounds)

        flops, multiply, move = _bare_loops(backend)
        buffer = torch.ones(SIZES[-1] // 4, device=backend.device)
        rates = [size / 1e9 / seconds(backend, partial(move, buffer[: size // 4]), best) for size in SIZES]
        return cls(rates[-1], flops / 1e9 / seconds(backend, multiply, best), max(spreads, default=0.0), rates)

    def seconds_to_move(self, size: float) -> float:
        return size / 1e9 / float(np.interp(size, SIZES, self.gb_per_s_by_size))

    def least_seconds(self, size: float, flops: float) -> float:
        return max(self.seconds_to_move(size), flops / 1e9 / self.gflop_per_s)


def _bare_loops(backend: Backend) -> tuple[int, Callable[[], Any], Callable[[torch.Tensor], Any]]:
    if backend.device.type == "cuda":
        square = torch.randn(8192, 8192, device=backend.device, dtype=backend.dtype)
        return 2 * 8192**3, lambda: square @ square, lambda buffer: torch.Tensor.copy_(*buffer.chunk(2))
    from latentserve.kernels.cpu.ceilings import Loops

    loops = Loops(backend)
    return loops.flops, loops.multiply, loops.read
