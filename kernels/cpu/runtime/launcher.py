"""Launching kernels: at once or, within a step, into a recording that later steps of the same shape replay."""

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
from latentserve.kernels.cpu.runtime.jit import Kernel, Launch
from latentserve.kernels.cpu.runtime.team import Program, Team
from latentserve.kernels.recording import Recordings, guarded, unguarded


@dataclass(frozen=True)
class Recording:
    program: Program
    patches: list[tuple[NDArray[np.int64], NDArray[np.int64]]]  # for each input: words that point into it, how far
    result: Any
    owned: list[Tensor]  # all that it points at, but for the launcher's own blocks

    def point_at(self, inputs: list[Tensor]) -> None:
        for (words, offsets), tensor in zip(self.patches, inputs, strict=True):
            self.program.table[words] = offsets + tensor.data_ptr()


class Launcher:
    def __init__(self, threads: int, calls: Counter[str]) -> None:
        self.threads = threads
        self.team = Team(threads)
        self.recordings = Recordings[Recording](calls)
        self.blocks: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)  # by size, shared by recordings
        self.free: dict[int, list[NDArray[np.uint8]]] = {}
        self.edges: list[int] = []  # the addresses at which blocks start and end, in order
        self.latest: Program | None = None  # of the launches that ran at once
        self.pending: list[Launch] = []
        self.recorder: int | None = None  # a thread. Another may be packing new weights meanwhile.
        self.owned: list[Tensor] = []

    def __call__(self, kernel: Kernel, tasks: int, scratch: int = 0, /, **arguments: Any) -> None:
        launch, tensors = Launch.of(kernel, tasks, scratch, arguments)
        if not tasks:  # its kernel is now compiled, for a later launch that has some
            return
        if self.recorder != get_ident():
            with self.team.lock:
                self.latest = Program([launch])
                self.team.run(self.latest)
        else:
            self.pending.append(launch)
            self.owned += [tensor for tensor in tensors if not bisect_right(self.edges, tensor.data_ptr()) % 2]

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """While recording, a buffer's memory is lent again once Python drops it. Launches replay in order, so by
        then its last reader has run. A whole model thus works in the few buffers that one layer needs."""
        length = math.prod(shape) * dtype.itemsize
        if self.recorder != get_ident() or not length:
            return torch.empty(shape, dtype=dtype)
        size = 1 << (length - 1).bit_length()
        free = self.free.setdefault(size, list(self.blocks[size]))
        if not free:
            with unguarded():
                free.append(torch.empty(size, dtype=torch.uint8).numpy())
            self.blocks[size].append(free[-1])
            self.edges = sorted([*self.edges, free[-1].ctypes.data, free[-1].ctypes.data + size])
        block = free.pop()
        loan = block[:length]
        weakref.finalize(loan, free.append, block)
        return torch.from_numpy(loan).view(dtype).view(shape)

    def step(self, forward: Callable[[Tensor, Batch], Result], token_ids: Tensor, batch: Batch) -> Result:
        inputs = [token_ids, *batch.tensors()]

        def record() -> Recording:
            self.recorder, self.free = get_ident(), {}
            try:
                result, program = guarded(forward, token_ids, batch), Program(self.pending)
                patches = [_pointers_into(program, tensor) for tensor in inputs]
                return Recording(program, patches, result, self.owned)
            finally:
                self.recorder, self.pending, self.owned = None, [], []

        recording = self.recordings.get(forward, batch, record, batch.query_capacity)
        recording.point_at(inputs)
        self.team.run(recording.program)
        return recording.result


def _pointers_into(program: Program, tensor: Tensor) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    words = np.array(program.addresses, np.int64)
    offsets = program.table[words] - tensor.data_ptr()
    inside = (offsets >= 0) & (offsets < tensor.nbytes)
    return words[inside], offsets[inside]
