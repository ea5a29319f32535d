"""Comparing a call's outputs with the reference backend's in float64, and the tolerances for their difference."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from latentserve.kernels.backend import Backend
from latentserve.kernels.batch import Batch
from latentserve.kernels.caches import read_rows
from latentserve.kernels.cases.case import Case
from latentserve.kernels.dispatch import OPS, Op
from latentserve.kernels.interceptor import Call
from latentserve.kernels.operands import Routing, TileProbe
from latentserve.kernels.reference.backend import ReferenceBackend

# These are multiplied by the largest expected value. For 16-bit types that gives one or two units in its last place.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2**-7, torch.float16: 2**-10}
INT8_TOLERANCE = 2**-6  # two of int8's 127 steps: quantised weights meet inputs that are quantised to int8


@dataclass(frozen=True)
class Difference:
    """The distance between a call's outputs and the reference's."""

    error: float | None  # the largest in any value; None if one side is not finite where the other is
    magnitude: float  # of the largest expected value in the main output
    wrong_integers: int  # among chosen keys, experts and tokens, and in `TileProbe.visits`


def _op_of(call: Call) -> Op:
    """Return the op that a call stands for. The unfused `write_cache_spliced` is compared with `write_cache`."""
    return OPS[call.method.removesuffix("_spliced")]


def reference_call(backend: Backend, call: Call, dtype: torch.dtype = torch.float64) -> Call:
    """Return the same call for the reference backend, on copies of its operands.

    Make it before `call` runs, because that may overwrite the operands.
    """
    op = _op_of(call)

    def copied(name: str, value: Any) -> Any:
        if name in op.weights:
            return backend.unpack(value)
        if isinstance(value, Tensor):
            return value.to(dtype if value.is_floating_point() else value.dtype, copy=True)
        if isinstance(value, TileProbe):
            return replace(value, visits=torch.zeros_like(value.visits))
        return copy.deepcopy(value) if name in op.mutates else value

    arguments = {name: copied(name, value) for name, value in call.arguments.items() if name != "out"}
    return Call(ReferenceBackend(clamp=backend.clamp), op.name, arguments)


def outputs(call: Call, result: Any) -> list[Tensor]:
    """List what a call returned, with its main output first, and then the operands that it wrote."""
    if isinstance(result, Routing):
        found = [result.weights, result.experts]
    elif isinstance(result, tuple):
        found = list(result)
    elif support := call.arguments.get("support"):
        found = [result.masked_fill(~support.values.to(result.device), 0)]
    else:
        found = [] if result is None else [result]
    for name in _op_of(call).mutates:
        written = call.arguments.get(name)
        if name == "cache":
            found.append(read_rows(call.arguments["cache"], call.arguments["slots"]))
        elif isinstance(written, Batch):
            found += written.tensors()
        elif isinstance(written, TileProbe):
            found.append(written.visits)
        elif written is not None and written is not result:
            found.append(written)
    return found


def compare(backend: Backend, call: Call, run: Callable[[Call], Any] = Call.__call__) -> tuple[Any, Difference]:
    """Run a call of `backend` and the reference's. Returns the call's own result, and their difference."""
    reference = reference_call(backend, call)
    result = run(call)
    errors = [0.0]
    magnitude = 0.0
    wrong_integers = 0
    for actual, expected in zip(outputs(call, result), outputs(reference, reference()), strict=True):
        if actual.shape != expected.shape:
            raise ValueError(f"It gave the shape {list(actual.shape)}, and the reference {list(expected.shape)}.")
        if not expected.is_floating_point():
            wrong_integers += int((actual != expected).sum())
        elif expected.numel():
            errors.append(float((actual - expected).masked_fill(actual == expected, 0).abs().max()))
            magnitude = magnitude or float(expected.nan_to_num(0, 0, 0).abs().max())
    error = max(errors) if all(map(math.isfinite, errors)) else None
    return result, Difference(error, magnitude, wrong_integers)


def relative_tolerance(backend: Backend, case: Case) -> float:
    """Return the largest error that a case may have, as a share of `Difference.magnitude`."""
    if case.precision == "exact":
        return 0
    if case.precision == "int8" or (case.precision == "weights" and backend.quantization):
        return INT8_TOLERANCE
    return TOLERANCES[torch.float32 if case.precision == "float32" else backend.dtype]
