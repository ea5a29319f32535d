"""Running kernels on torch's own OpenMP threads, for programs that call them between torch's operations.

An idle thread of either pool polls for some milliseconds before it sleeps. So two pools that took turns would each
find their cores taken by the other's threads.
"""

import ctypes
import functools

import torch
from numba import types

from latentserve.kernels.cpu.runtime.jit import c_function
from latentserve.kernels.cpu.runtime.team import INSIDE, THREADS, Team, atomic, compiled, publish, read, work
from latentserve.kernels.cpu.simd.pointer import Numba


def join(state: int) -> None:
    """The body of the parallel region. Threads are numbered as they arrive."""
    work(state, atomic("add", state + INSIDE, 1), read(state + THREADS))


@functools.cache
def _compiled_join() -> Numba:
    return c_function(join, (types.int64,), "join")


class TorchTeam(Team):
    """A `Team` with no threads of its own, whose every run is an OpenMP parallel region."""

    def start(self) -> None:
        self._publish = compiled(publish.py_func)  # type: ignore[attr-defined]
        self._join = _compiled_join().address
        # `#pragma omp parallel` compiles to this call. Looking it up through torch finds torch's own OpenMP runtime.
        self._parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
        self._parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        self._parallel.restype = None
        self.lead = self._run_in_parallel

    def _run_in_parallel(self, state: int, threads: int, table: int, launches: int) -> None:
        self._publish(state, threads, table, launches)
        self.state[INSIDE // 8] = 0
        self.state[THREADS // 8] = threads
        self._parallel(self._join, state, threads, 0)
