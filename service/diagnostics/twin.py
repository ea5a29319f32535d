"""One call of a kernel, and how far its outputs are from the reference's on the same inputs in float64."""

import copy
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from latentserve.kernels.backend import Backend
from latentserve.kernels.batch import Batch
from latentserve.kernels.caches import Int8Cache, TransposedKeyCache, read_rows
from latentserve.kernels.operands import Routing, TileProbe
from latentserve.kernels.reference.backend import ReferenceBackend

WEIGHTS = ("weight", "w_k", "w_v", "gate_up", "down")
CACHE_WRITES = ("scatter", "write_cache", "write_cache_spliced")


@dataclass(frozen=True)
class Call:
    backend: Backend
    method: str
    arguments: dict[str, Any]  # by name, in the contract's order

    @classmethod
    def of(cls, backend: Backend, method: str, *args: Any, **kwargs: Any) -> "Call":
        _, *named = inspect.signature(getattr(Backend, method)).bind_partial(backend, *args).arguments.items()
        return cls(backend, method, dict(named) | kwargs)

    def __call__(self) -> Any:
        return getattr(self.backend, self.method)(**self.arguments)

    def twin(self, dtype: torch.dtype = torch.float64) -> "Call":
        """The same call of the reference, on copies. Make it before this one runs, which may overwrite its inputs."""

        def copied(name: str, value: Any) -> Any:
            if name in WEIGHTS:
                return self.backend.unpack(value)
            if isinstance(value, TileProbe):
                return replace(value, visits=torch.zeros_like(value.visits))
            if isinstance(value, Int8Cache | TransposedKeyCache) or (
                self.method == "lay_out" and isinstance(value, Batch)
            ):
                return copy.deepcopy(value)
            if isinstance(value, Tensor):
                return value.to(dtype if value.is_floating_point() else value.dtype, copy=True)
            return value

        arguments = {name: copied(name, value) for name, value in self.arguments.items() if name != "out"}
        method = self.method.removesuffix("_spliced")
        return Call(ReferenceBackend(clamp=self.backend.clamp), method, arguments)

    def outputs(self, result: Any) -> list[Tensor]:
        """What the call returned, then what it wrote elsewhere."""
        given = self.arguments.get
        if self.method in CACHE_WRITES:
            return [read_rows(self.arguments["cache"], self.arguments["slots"])]
        if self.method == "lay_out":
            return self.arguments["batch"].tensors()
        if isinstance(result, tuple):
            return [result.weights, result.experts] if isinstance(result, Routing) else list(result)
        if support := given("support"):
            result = result.masked_fill(~support.values.to(result.device), 0)
        counters = probe.visits if (probe := given("probe")) else given("rows_run")
        return [tensor for tensor in (result, given("lse"), counters, given("states")) if tensor is not None]


@dataclass(frozen=True)
class Difference:
    error: float | None  # the largest in any value; None if one side is not finite where the other is
    magnitude: float  # of the largest expected value in the main output
    wrong_integers: int  # among chosen keys, experts and tokens, and tile counters


def compare(call: Call, run: Callable[[Call], Any] = Call.__call__) -> tuple[Any, Difference]:
    """Run the call and its twin. Returns the call's own result too."""
    twin = call.twin()
    result = run(call)
    errors, magnitude, wrong = [0.0], 0.0, 0
    for actual, expected in zip(call.outputs(result), twin.outputs(twin()), strict=True):
        if actual.shape != expected.shape:
            raise ValueError(f"It gave the shape {list(actual.shape)}, and the reference {list(expected.shape)}.")
        if not expected.is_floating_point():
            wrong += int((actual != expected).sum())
        elif expected.numel():
            errors.append(float((actual - expected).masked_fill(actual == expected, 0).abs().max()))
            magnitude = magnitude or float(expected.nan_to_num(0, 0, 0).abs().max())
    return result, Difference(max(errors) if all(map(math.isfinite, errors)) else None, magnitude, wrong)
