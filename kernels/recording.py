"""What the backends that record steps share: when a recording may be replayed, and what may be recorded."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from latentserve.kernels.batch import Batch

MAX_RECORDINGS = 256  # for one owner: more than a GPU's buckets. Each takes about 100 kB for 30 layers.
ALLOCATIONS = (torch.ops.aten.empty, torch.ops.aten.new_empty)

Recording = TypeVar("Recording")


class Recordings(Generic[Recording]):
    """A recording owns the tensors that it points at, so it is kept only as long as its function's owner lives."""

    def __init__(self, calls: Counter[str]) -> None:
        self.calls = calls
        self.by_owner: WeakKeyDictionary[Any, OrderedDict[Hashable, tuple[Recording, Counter[str]]]]
        self.by_owner = WeakKeyDictionary()

    def get(self, forward: Callable[..., Any], batch: Batch, record: Callable[[], Recording], *more: int) -> Recording:
        """The recording of `forward` for this batch's shape, and any `more` that it depends on."""
        # Kernels read the lengths from the batch's tensors. These are all that their launches depend on.
        shape = len(batch.slots), batch.page_table.shape, batch.page_size, batch.bias is None
        key = getattr(forward, "__func__", None), *shape, batch.moves is None, batch.adapters is None, *more
        kept = self.by_owner.setdefault(getattr(forward, "__self__", forward), OrderedDict())
        if key in kept:
            kept.move_to_end(key)
            self.calls.update(kept[key][1])
        else:
            before = self.calls.copy()
            kept[key] = record(), self.calls - before
            if len(kept) > MAX_RECORDINGS:
                kept.popitem(last=False)
        return kept[key][0]


class _OnlyViews(TorchDispatchMode):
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


def guarded(forward: Callable[[Tensor, Batch], Any], token_ids: Tensor, batch: Batch) -> Any:
    """Run `forward`, and raise at any torch operation that is not a view."""
    with _OnlyViews():
        return forward(token_ids, batch)


def unguarded() -> AbstractContextManager[None]:
    """For a kernel's own launcher, which may build constants."""
    return torch._C._DisableTorchDispatch()
