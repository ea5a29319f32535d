"""One way to call a kernel, with the work that the call cannot avoid. Checks and benchmarks run the same cases."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from latentserve.service.diagnostics.twin import Call


@dataclass(frozen=True)
class Case:
    call: Call
    bytes: float  # read or written at least once
    flops: float = 0  # in matrix products
    precision: Literal["exact", "float32", "dtype", "weights"] = "dtype"  # what its operands may be rounded to
    torch_form: tuple[str, Callable[[], Callable[[], Any]]] | None = None  # its name, and what sets it up


def size(*tensors: Tensor) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
