"""Loops that do nothing but read memory, or nothing but multiply: the limits that real kernels are measured against."""

import torch
from torch import Tensor

from latentserve.kernels.backend import Backend
from latentserve.kernels.cpu.backend import CpuBackend
from latentserve.kernels.cpu.runtime.jit import Arguments, floats
from latentserve.kernels.cpu.runtime.target import REGISTER_LANES, STREAMS
from latentserve.kernels.cpu.simd.pointer import prefetch
from latentserve.kernels.cpu.simd.tile import add_outer, store_tile, zeros
from latentserve.kernels.cpu.simd.vector import LANES, load, splat, store

BLOCK = 1 << 16  # values that a task reads
TASKS, STEPS = 16, 1 << 17


def read_kernel(a: Arguments, task: int, scratch: int) -> None:
    values, total = a.values + task * BLOCK, splat(0)
    part = min(BLOCK, a.count - task * BLOCK) // (16 * STREAMS) * 16
    for line in range(0, part, 16):
        touched = splat(0)
        for stream in range(STREAMS):
            prefetch(values, stream * part + line + 256)
            touched += load(values + (stream * part + line))
        total += touched
    store(floats(scratch), total)


def multiply_kernel(a: Arguments, task: int, scratch: int) -> None:
    tile = zeros(6, 2)
    for step in range(STEPS):
        tile = add_outer(tile, a.left + step % 4, 4, a.right)
    store_tile(tile, floats(scratch), 2 * REGISTER_LANES)


class Loops:
    def __init__(self, backend: Backend) -> None:
        own = backend if isinstance(backend, CpuBackend) else CpuBackend(threads=backend.threads)
        self.launch, self.left = own.launch, torch.zeros(24)
        self.right = torch.zeros(2 * REGISTER_LANES, dtype=torch.int32 if own.pairs else torch.float32)
        self.flops = own.threads * TASKS * STEPS * 12 * REGISTER_LANES * (4 if own.pairs else 2)

    def read(self, values: Tensor) -> None:
        self.launch(read_kernel, -(-values.numel() // BLOCK), LANES, values=values, count=values.numel())

    def multiply(self) -> None:
        self.launch(multiply_kernel, self.launch.threads * TASKS, 12 * REGISTER_LANES, left=self.left, right=self.right)
