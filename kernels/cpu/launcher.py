"""Launching kernels: at once or, within a step, into a recording that later steps of the same shape replay."""

import math
import weakref
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from latentserve.kernels.backend import Result
from latentserve.kernels.batch import Batch
from latentserve.kernels.cpu.jit import Kernel, Launch
from latentserve.kernels.cpu.team import Program, Team

MAX_RECORDINGS = 128  # each takes about 100 kB for 30 layers


@dataclass(frozen=True)
class Recording:
    program: Program
    patches: list[tuple[NDArray[np.int64], NDArray[np.int64]]]  # for each input: words that point into it, how far
    result: Any
    calls: Counter[str]

    def point_at(self, inputs: list[Tensor]) -> None:
        for (words, offsets), tensor in zip(self.patches, inputs, strict=True):
            self.program.table[words] = offsets + tensor.data_ptr()


class Launcher:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.team = Team(threads)
        # By the owner of the recorded function, which holds the memory that they point at.
        self.recordings: WeakKeyDictionary[Any, OrderedDict[tuple, Recording]] = WeakKeyDictionary()
        self.blocks: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)  # by size, shared by recordings
        self.free: dict[int, list[NDArray[np.uint8]]] = {}
        self.pending: list[Launch] | None = None

    def __call__(self, kernel: Kernel, tasks: int, scratch: int = 0, /, **arguments: Any) -> None:
        launch = Launch.of(kernel, tasks, scratch, arguments)
        if not tasks:  # its kernel is now compiled, for a later launch that has some
            return
        if self.pending is None:
            self.team.run(Program([launch]))
        else:
            self.pending.append(launch)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """While recording, a buffer's memory is lent again once Python drops it. Launches replay in order, so by
        then its last reader has run. A whole model thus works in the few buffers that one layer needs."""
        length = math.prod(shape) * dtype.itemsize
        if self.pending is None or not length:
            return torch.empty(shape, dtype=dtype)
        size = 1 << (length - 1).bit_length()
        free = self.free.setdefault(size, list(self.blocks[size]))
        if not free:
            self.blocks[size].append(torch.empty(size, dtype=torch.uint8).numpy())
            free.append(self.blocks[size][-1])
        block = free.pop()
        loan = block[:length]
        weakref.finalize(loan, free.append, block)
        return torch.from_numpy(loan).view(dtype).view(shape)

    def step(
        self, forward: Callable[[Tensor, Batch], Result], token_ids: Tensor, batch: Batch, calls: Counter[str]
    ) -> Result:
        # Kernels read the lengths from the batch's tensors. These are all that their launches depend on.
        method = getattr(forward, "__func__", None)
        recordings = self.recordings.setdefault(getattr(forward, "__self__", forward), OrderedDict())
        shape = method, len(token_ids), batch.page_table.shape, batch.page_size, max(batch.q_lens), batch.bias is None
        inputs = [token_ids, *batch.tensors()]
        if recording := recordings.get(shape):
            recordings.move_to_end(shape)
            recording.point_at(inputs)
            calls.update(recording.calls)
        else:
            before = calls.copy()
            self.pending, self.free = [], {}
            try:
                result = forward(token_ids, batch)
                program = Program(self.pending)
            finally:
                self.pending = None
            patches = [_pointers_into(program, tensor) for tensor in inputs]
            recording = recordings[shape] = Recording(program, patches, result, calls - before)
            if len(recordings) > MAX_RECORDINGS:
                recordings.popitem(last=False)
        self.team.run(recording.program)
        return recording.result


def _pointers_into(program: Program, tensor: Tensor) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    words = np.array(program.addresses)
    offsets = program.table[words] - tensor.data_ptr()
    inside = (offsets >= 0) & (offsets < tensor.nbytes)
    return words[inside], offsets[inside]
