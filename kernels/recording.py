"""The parts of recording and replaying a step that the CPU's launch lists and Triton's CUDA graphs share.

This module decides when a recorded step may be replayed, and stops a step from recording what it could not replay.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from latentserve.kernels.batch import Batch

# The most recordings of one object's methods, which is more than a GPU has buckets. Each is about 100 kB for 30 layers.
MAX_RECORDINGS = 256
ALLOCATIONS = (torch.ops.aten.empty, torch.ops.aten.new_empty)

Recording = TypeVar("Recording")


class Recordings(Generic[Recording]):
    """An LRU cache of recorded steps, by forward function and batch shape.

    A recording keeps alive the tensors that it points at, so it is dropped with the object whose method it recorded.
    """

    def __init__(self, calls: Counter[str]) -> None:
        self.calls = calls  # the backend's counts, to which each replay adds the ops that it recorded
        self.by_object: WeakKeyDictionary[Any, OrderedDict[Hashable, tuple[Recording, Counter[str]]]]
        self.by_object = WeakKeyDictionary()

    def get(
        self, forward: Callable[..., Any], batch: Batch, record: Callable[[], Recording], *extra_key: int
    ) -> Recording:
        """Return the recording of `forward` for this batch's shape, or make it with `record`."""
        # Kernels read the sequences' lengths from the batch's tensors, so their launches depend only on this key.
        shape = len(batch.slots), batch.page_table.shape, batch.page_size, batch.bias is None
        key = getattr(forward, "__func__", None), *shape, batch.moves is None, batch.adapters is None, *extra_key
        recordings = self.by_object.setdefault(getattr(forward, "__self__", forward), OrderedDict())
        if key in recordings:
            recordings.move_to_end(key)
            recording, recorded_calls = recordings[key]
            self.calls.update(recorded_calls)
            return recording
        calls_before = self.calls.copy()
        recording = record()
        recordings[key] = recording, self.calls - calls_before
        if len(recordings) > MAX_RECORDINGS:
            recordings.popitem(last=False)
        return recording


class _OnlyViews(TorchDispatchMode):
    """Raises at any torch operation that computes something."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds

    def __torch_dispatch__(self, operation: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if not operation.is_view and operation.overloadpacket not in ALLOCATIONS:
            raise RuntimeError(
                f"{operation} was called within Backend.step, which records only kernels, and would not replay it. "
                "Call kernels and take views there, and do the rest before or after the step."
            )
        return operation(*args, **kwargs or {})


def run_without_torch_ops(forward: Callable[[Tensor, Batch], Any], token_ids: Tensor, batch: Batch) -> Any:
    """Run `forward`, and raise at any torch operation that is not a view or an allocation."""
    with _OnlyViews():
        return forward(token_ids, batch)


def allow_torch_ops() -> AbstractContextManager[None]:
    """Lift the check of `run_without_torch_ops` for a kernel's own launcher, which may build constants with torch."""
    return torch._C._DisableTorchDispatch()
