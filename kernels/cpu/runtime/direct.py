"""Calls from outside a step. Checking and laying out a small product takes ten times as long as running it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from latentserve.kernels.cpu.runtime.team import Program
from latentserve.kernels.dispatch import Function as Method

MOST_KEPT = 16  # for one weight
FEW_PRODUCTS = 1 << 16  # are done before a second thread could start


class Prepared(NamedTuple):
    program: Program
    reads: int  # the word that points at the input
    writes: int
    shape: tuple[int, ...]  # of the result
    dtype: torch.dtype
    alone: bool


def prepared(method: Method) -> Method:
    """For a kernel of one tensor and a weight. A call with those alone is checked and laid out once for each layout."""
    name, (_, first, second, *_) = method.__name__, inspect.signature(method).parameters

    @functools.wraps(method)
    def call(backend: Any, *operands: Any, **options: Any) -> Tensor:
        if not operands and len(options) == 2 and first in options and second in options:
            operands, options = (options[first], options[second]), {}
        launch = backend.launch
        if options or len(operands) != 2 or launch.recorder or operands[0].requires_grad or not operands[0].is_cpu:
            return method(backend, *operands, **options)
        x, weight = operands
        key = name, x.shape, x.stride(), x.dtype
        if (found := weight.prepared.get(key)) is None:
            return _first(functools.partial(method, backend), launch, x, weight, key)
        program, reads, writes, shape, dtype, alone = found
        backend.calls[name] += 1
        out = torch.empty(*shape, dtype=dtype)
        with launch.team.lock:
            program.table[reads], program.table[writes] = x.data_ptr(), out.data_ptr()
            launch.team.run(program, alone)
        return out

    return cast(Method, call)


def _first(kernel: Callable[..., Tensor], launch: Any, x: Tensor, weight: Any, key: tuple[Any, ...]) -> Tensor:
    with launch.team.lock:
        launch.latest = None
        out, program = kernel(x, weight), launch.latest
    if program and x.numel():
        if len(weight.prepared) == MOST_KEPT:
            weight.prepared.clear()
        words = {int(program.table[word]): word for word in program.addresses}
        reads, writes, alone = words[x.data_ptr()], words[out.data_ptr()], out.numel() * x.shape[-1] < FEW_PRODUCTS
        weight.prepared[key] = Prepared(program, reads, writes, tuple(out.shape), out.dtype, alone)
    return out
