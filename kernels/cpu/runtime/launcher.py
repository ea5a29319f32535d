"""Launching kernels: eagerly or, within a step, into a recording that later steps of the same shape replay.

A recording is the CPU's counterpart of a CUDA graph.
"""

import math
import weakref
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from threading import get_ident
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from latentserve.kernels.backend import Result
from latentserve.kernels.batch import Batch
from latentserve.kernels.cpu.runtime.jit import Arguments, Kernel, Launch
from latentserve.kernels.cpu.runtime.team import Program, Team
from latentserve.kernels.recording import Recordings, allow_torch_ops, run_without_torch_ops


@dataclass(frozen=True)
class Recording:
    """A step's launches, and what is needed to point them at a later step's inputs."""

    program: Program
    # For each input tensor: the program's words that point into it, and their offsets from its start, in bytes.
    patches: list[tuple[NDArray[np.int64], NDArray[np.int64]]]
    result: Any
    kept_alive: list[Tensor]  # all that it points at, apart from the launcher's own buffers

    def point_at(self, inputs: list[Tensor]) -> None:
        for (words, offsets), tensor in zip(self.patches, inputs, strict=True):
            self.program.table[words] = offsets + tensor.data_ptr()


class Launcher:
    """Runs or records kernels on a thread pool (`Team`), and owns the buffers that recorded steps work in."""

    def __init__(self, team: Team, calls: Counter[str]) -> None:
        self.threads = team.threads
        self.team = team
        self.log: list[Launch] | None = None  # if it is a list, each launch that runs eagerly is added to it
        self.recordings = Recordings[Recording](calls)
        self.buffers: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)  # by size, shared by recordings
        self.buffer_edges: list[int] = []  # the addresses at which those start and end, in order

        # The recording that is under way
        self.recorder: int | None = None  # its thread. Another thread may be packing new weights meanwhile.
        self.recorded: list[Launch] = []
        self.kept_alive: list[Tensor] = []
        self.free_buffers: dict[int, list[NDArray[np.uint8]]] = {}

    def __call__(self, kernel: Kernel[Arguments], tasks: int, arguments: Arguments, scratch: int = 0) -> None:
        """Launch `tasks` calls of a kernel. Each thread gets `scratch` fp32 values of its own."""
        launch = Launch.of(kernel, tasks, arguments, scratch)
        if not tasks:  # the kernel is now compiled, for a later launch that has some
            return
        if self.recorder == get_ident():
            self.recorded.append(launch)
            self.kept_alive += [tensor for tensor in launch.words.tensors if not self._is_in_a_buffer(tensor)]
            launch.words.tensors.clear()  # or no buffer would be freed until the recording ends
            return
        with self.team.lock:
            if self.log is not None:
                self.log.append(launch)
            self.team.run(Program([launch]))

    def _is_in_a_buffer(self, tensor: Tensor) -> bool:
        # An address that comes after an odd number of edges lies between a buffer's start and its end.
        return bisect_right(self.buffer_edges, tensor.data_ptr()) % 2 == 1

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Allocate a tensor. While recording, it borrows a buffer, which is lent again once Python drops the tensor.

        Launches replay in order, so by then its last reader has run. A whole model thus works in the few buffers that
        one layer needs.
        """
        length = math.prod(shape) * dtype.itemsize
        if self.recorder != get_ident() or not length:
            return torch.empty(shape, dtype=dtype)
        size = 1 << (length - 1).bit_length()
        free = self.free_buffers.setdefault(size, list(self.buffers[size]))
        buffer = free.pop() if free else self._new_buffer(size)
        loan = buffer[:length]
        weakref.finalize(loan, free.append, buffer)
        return torch.from_numpy(loan).view(dtype).view(shape)

    def _new_buffer(self, size: int) -> NDArray[np.uint8]:
        with allow_torch_ops():
            buffer = torch.empty(size, dtype=torch.uint8).numpy()
        self.buffers[size].append(buffer)
        self.buffer_edges = sorted([*self.buffer_edges, buffer.ctypes.data, buffer.ctypes.data + size])
        return buffer

    def step(self, forward: Callable[[Tensor, Batch], Result], token_ids: Tensor, batch: Batch) -> Result:
        """Replay `forward` on these inputs, recording it first if its shape is new."""
        inputs = [token_ids, *batch.tensors()]

        def record() -> Recording:
            self.recorder = get_ident()
            self.free_buffers = {}
            try:
                result = run_without_torch_ops(forward, token_ids, batch)
                program = Program(self.recorded)
                patches = [_pointers_into(program, tensor) for tensor in inputs]
                return Recording(program, patches, result, self.kept_alive)
            finally:
                self.recorder = None
                self.recorded = []
                self.kept_alive = []

        recording = self.recordings.get(forward, batch, record, batch.query_capacity)
        recording.point_at(inputs)
        self.team.run(recording.program)
        return recording.result


def _pointers_into(program: Program, tensor: Tensor) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the words of a program that point into a tensor, and how many bytes in."""
    words = np.array(program.addresses, np.int64)
    offsets = program.table[words] - tensor.data_ptr()
    inside = (offsets >= 0) & (offsets < tensor.nbytes)
    return words[inside], offsets[inside]
