"""Standing between a forward pass and its backend, as LoRA, int4 calibration and the tracer do."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from latentserve.kernels.dispatch import OPS, Op
from latentserve.kernels.ops import Ops, Weight


@dataclass(frozen=True)
class Call:
    """One call of an op, as a value that can be inspected, changed and run."""

    backend: Ops
    method: str
    arguments: dict[str, Any]  # those that the caller gave, by name

    @classmethod
    def of(cls, backend: Ops, method: str, *args: Any, **kwargs: Any) -> "Call":
        return cls(backend, method, OPS[method].named(args, kwargs))

    def __call__(self) -> Any:
        return getattr(self.backend, self.method)(**self.arguments)

    def replacing(self, **arguments: Any) -> "Call":
        """Return the same call with these arguments added or changed."""
        return replace(self, arguments=self.arguments | arguments)

    @property
    def weights(self) -> list[Weight]:
        """The packed weights that the op reads, as its declaration lists them."""
        return [self.arguments[name] for name in OPS[self.method].weights]


class Interceptor(Ops):
    """Hands every op that is called on it to `intercept`, so that no op, present or future, can go round it."""

    def __init__(self, inner: Ops) -> None:
        self.inner = inner
        self.device = inner.device
        self.plain_torch = inner.plain_torch

    @abstractmethod
    def intercept(self, call: Call) -> Any:
        """Return the op's result. `call()` runs it unchanged on the inner backend."""

    def dispatch(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.intercept(Call(self.inner, op.name, op.named(args, kwargs)))

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.inner.empty(*shape, dtype=dtype)

    @property
    def free_rows(self) -> int:
        return self.inner.free_rows
