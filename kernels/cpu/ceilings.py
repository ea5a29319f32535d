"""RooflineLoops that only read memory, or only multiply: the roofline that real kernels are measured against."""

from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.backend import Backend
from latentserve.kernels.cpu.backend import CpuBackend
from latentserve.kernels.cpu.runtime.target import REGISTER_LANES, STREAMS
from latentserve.kernels.cpu.simd.pointer import Pointer, floats_at, prefetch
from latentserve.kernels.cpu.simd.tile import add_outer, store_tile, zeros
from latentserve.kernels.cpu.simd.vector import LANES, load, splat, store

READ_BLOCK = 1 << 16  # values that a task reads
TASKS_PER_THREAD = 16
MULTIPLY_STEPS = 1 << 17  # the rank-1 updates that a task makes
TILE_VALUES = 12 * REGISTER_LANES  # a register tile of six rows by two registers


class ReadArgs(NamedTuple):
    values: Pointer
    size: int


def read_kernel(a: ReadArgs, task: int, scratch: int) -> None:
    values = a.values + task * READ_BLOCK
    stream_size = min(READ_BLOCK, a.size - task * READ_BLOCK) // (LANES * STREAMS) * LANES
    total = splat(0)
    for line in range(0, stream_size, LANES):
        touched = splat(0)
        for stream in range(STREAMS):
            prefetch(values, stream * stream_size + line + 256)
            touched += load(values + (stream * stream_size + line))
        total += touched
    store(floats_at(scratch), total)


class MultiplyArgs(NamedTuple):
    left: Pointer
    right: Pointer


def multiply_kernel(a: MultiplyArgs, task: int, scratch: int) -> None:
    tile = zeros(6, 2)
    for step in range(MULTIPLY_STEPS):
        tile = add_outer(tile, a.left + step % 4, 4, a.right)
    store_tile(tile, floats_at(scratch), 2 * REGISTER_LANES)


class RooflineLoops:
    """Runs the read loop and the multiply loop on a backend's threads. One `multiply` does `flops` operations."""

    def __init__(self, backend: Backend) -> None:
        cpu = backend if isinstance(backend, CpuBackend) else CpuBackend(threads=backend.threads)
        self.launch = cpu.launch
        right = torch.zeros(2 * REGISTER_LANES, dtype=torch.int32 if cpu.pairs else torch.float32)
        self.operands = MultiplyArgs(torch.zeros(24), right)
        self.flops = cpu.threads * TASKS_PER_THREAD * MULTIPLY_STEPS * TILE_VALUES * (4 if cpu.pairs else 2)

    def read(self, values: Tensor) -> None:
        self.launch(read_kernel, -(-values.numel() // READ_BLOCK), ReadArgs(values, values.numel()), LANES)

    def multiply(self) -> None:
        self.launch(multiply_kernel, self.launch.threads * TASKS_PER_THREAD, self.operands, TILE_VALUES)
