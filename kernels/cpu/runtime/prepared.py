"""Prepared calls, which repeat an op's launches on other tensors of the same shapes and strides.

Checking a small op and laying out its arguments takes ten times as long as running it. A step's recording does that
once for a whole forward pass, and this does it for calls outside a step.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.runtime.team import Program
from latentserve.kernels.dispatch import OPS, Function

MAX_PREPARED = 16  # calls that are kept in one dictionary
FEW_MULTIPLIES = 1 << 16  # a GEMM with fewer runs on one thread, as it would end before a second could start


@dataclass(frozen=True)
class PreparedCall:
    """The launches of a function that makes one new tensor from some inputs."""

    program: Program
    patches: list[tuple[int, int]]  # each word of the program that points at an input, and which. The output is last.
    shape: tuple[int, ...]  # of the output, as are the next two
    strides: tuple[int, ...]
    dtype: torch.dtype
    kept_alive: list[Tensor]  # the other tensors that it points at

    def run(self, launch: Launcher, inputs: Sequence[Tensor], single_threaded: bool = False) -> Tensor:
        out = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")
        tensors = *inputs, out
        with launch.team.lock:
            for word, index in self.patches:
                self.program.table[word] = tensors[index].data_ptr()
            launch.team.run(self.program, single_threaded)
        return out


def run_and_prepare(
    launch: Launcher,
    function: Callable[[], Tensor],
    inputs: Sequence[Tensor],
    calls: dict[Any, PreparedCall],
    key: Hashable,
) -> Tensor:
    """Run `function`, and keep its launches as `calls[key]`.

    They must point at each input's first element, and nowhere else in it. Inputs are told apart by those addresses.
    """
    with launch.team.lock:
        launches = launch.log = []
        try:
            out = function()
        finally:
            launch.log = None
    tensors = *inputs, out
    if not all(tensor.numel() for tensor in tensors):  # an empty tensor has no address
        return out
    index_at = {tensor.data_ptr(): index for index, tensor in enumerate(tensors)}
    program = Program(launches)
    addresses = {word: int(program.table[word]) for word in program.addresses}
    patches = [(word, index_at[address]) for word, address in addresses.items() if address in index_at]
    pointed_at = (tensor for logged in launches for tensor in logged.words.tensors)
    kept_alive = [tensor for tensor in pointed_at if tensor.data_ptr() not in index_at]
    if len(calls) >= MAX_PREPARED:
        calls.clear()
    calls[key] = PreparedCall(program, patches, tuple(out.shape), out.stride(), out.dtype, kept_alive)
    return out


def prepared(method: Function) -> Function:
    """Prepare an op's calls that have only an input and a weight, and keep them with the weight."""
    name = method.__name__
    input_name, weight_name, *_ = OPS[name].parameters

    @functools.wraps(method)
    def call(backend: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not args and len(kwargs) == 2 and input_name in kwargs and weight_name in kwargs:
            args = kwargs.pop(input_name), kwargs.pop(weight_name)
        launch = backend.launch
        if kwargs or len(args) != 2 or launch.recorder or args[0].requires_grad or not args[0].is_cpu:
            return method(backend, *args, **kwargs)
        x, weight = args
        key = name, x.shape, x.stride(), x.dtype
        if (found := weight.prepared.get(key)) is None:
            return run_and_prepare(launch, functools.partial(method, backend, x, weight), [x], weight.prepared, key)
        backend.calls[name] += 1
        return found.run(launch, [x], single_threaded=x.numel() * weight.outputs < FEW_MULTIPLIES)

    return cast(Function, call)
