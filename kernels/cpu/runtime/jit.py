"""Turning a Python function into a kernel that the team of threads can launch.

A kernel is `function(a, task, scratch)`. It does one of a launch's tasks, reads its named arguments from `a`, and may
use its thread's `scratch`. It is compiled once for each combination of tensor formats, and kept on disk.
"""

import functools
import hashlib
import struct
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core.ccallback import CFunc
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, intrinsic, lower_getattr_generic, models, register_model
from torch import Tensor

from latentserve.kernels.cpu.runtime.constant import NOTHING, Constant, ConstantType
from latentserve.kernels.cpu.runtime.kernel_cache import KernelFile
from latentserve.kernels.cpu.runtime.parts import PartCompiler
from latentserve.kernels.cpu.simd.pointer import F32, I32, I64, Numba, PointerType, pointer_to

Arguments: TypeAlias = Any
Kernel: TypeAlias = Callable[[Arguments, int, Any], None]
Kind: TypeAlias = "type | torch.dtype | Constant"
Fields: TypeAlias = tuple[tuple[str, Kind], ...]

OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True}
PART = OPTIONS | {"no_cfunc_wrapper": True, "pipeline_class": PartCompiler}
inline: Callable[[Any], Any] = numba.njit(forceinline=True, **PART)
routine: Callable[[Any], Any] = numba.njit(**PART)  # for long code with several callers


class Absent(NamedTuple):
    """An argument with a format and no memory. `given` is false for it."""

    dtype: torch.dtype = torch.float32


def optional(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> Tensor | Absent:
    """With the tensor's usual `dtype`, one compiled kernel serves whether it is there or not."""
    return Absent(dtype) if tensor is None else tensor


class Regions:
    """A thread's scratch, cut into named parts of so many fp32 values. Part `x` starts at the argument `x_at`."""

    def __init__(self, **sizes: int) -> None:
        *starts, self.size = accumulate((size + -size % 16 for size in sizes.values()), initial=0)
        self.starts = {f"{name}_at": start for name, start in zip(sizes, starts, strict=True)}


class ArgumentsType(types.Type):
    """A row of 64-bit words: one for a number, three for a tensor, and none for a constant."""

    def __init__(self, fields: Fields) -> None:
        self.places: dict[str, tuple[int, Numba]] = {}
        word = 0
        for name, kind in fields:
            if isinstance(kind, Constant):
                self.places[name] = word, ConstantType(kind)
            elif isinstance(kind, torch.dtype):
                self.places[name], word = (word, PointerType(str(kind).removeprefix("torch."))), word + 3
            else:
                self.places[name], word = (word, types.float32 if kind is float else types.int64), word + 1
        super().__init__(f"arguments_{hashlib.sha256(repr(fields).encode()).hexdigest()[:16]}")


@register_model(ArgumentsType)
class ArgumentsModel(models.PrimitiveModel):
    def __init__(self, manager: Numba, kind: ArgumentsType) -> None:
        super().__init__(manager, kind, I64.as_pointer())


@infer_getattr
class ArgumentsAttributes(AttributeTemplate):
    key = ArgumentsType

    def generic_resolve(self, arguments: ArgumentsType, name: str) -> Numba:
        return arguments.places[name][1]


@lower_getattr_generic(ArgumentsType)
def _read_argument(_: Numba, builder: ir.IRBuilder, arguments: ArgumentsType, words: ir.Value, name: str) -> ir.Value:
    def word(index: int) -> ir.Value:
        value = builder.load(builder.gep(words, [I64(index)]))
        value.set_metadata("invariant.load", builder.module.add_metadata([]))  # so that it is read outside loops
        return value

    first, kind = arguments.places[name]
    if isinstance(kind, ConstantType):
        return NOTHING
    if isinstance(kind, PointerType):
        return pointer_to(builder, word(first), word(first + 1), word(first + 2))
    return builder.bitcast(builder.trunc(word(first), I32), F32) if kind == types.float32 else word(first)


@intrinsic
def floats(_: Numba, scratch: Numba) -> Numba:
    """A kernel's scratch, as a pointer. Its first value is -1 when a thread starts on a launch."""
    return PointerType("float32")(types.int64), lambda _, builder, __, args: pointer_to(
        builder, args[0], I64(0), I64(0)
    )


@functools.cache
def build(kernel: Kernel, names: tuple[str, ...], kinds: tuple[Kind, ...]) -> Numba:
    arguments = ArgumentsType(tuple(zip(names, kinds, strict=True)))
    compiled: Numba = CFunc(kernel, ((arguments, types.int64, types.int64), types.void), {}, OPTIONS.copy())
    compiled._cache = KernelFile(f"{kernel.__name__}_{arguments.name}")
    with compiled._cache.building():
        compiled.compile()
    return compiled


@dataclass(frozen=True)
class Launch:
    function: int  # the address of the compiled kernel
    tasks: int
    scratch: int  # fp32 values that each thread needs
    words: list[int]
    addresses: list[int]  # which of the words are addresses

    @classmethod
    def of(cls, kernel: Kernel, tasks: int, scratch: int, arguments: dict[str, Any]) -> tuple["Launch", list[Tensor]]:
        """An argument is a number, a tensor, `Absent` or a `Constant`. Returns the tensors too."""
        kinds: list[Kind] = []
        words: list[int] = []
        addresses, tensors = [], []
        for name, value in arguments.items():
            if isinstance(value, int):
                kinds.append(int)
                words.append(value)
            elif isinstance(value, float):
                kinds.append(float)
                words += struct.unpack("I", struct.pack("f", value))
            elif isinstance(value, Constant):
                kinds.append(value)
            elif isinstance(value, Absent):
                kinds.append(value.dtype)
                words += 0, 0, 0
            else:
                strides = value.stride()
                if (strides[-1] != 1 and value.shape[-1] > 1) or not value.is_cpu:
                    raise ValueError(f"`{name}` must be on the CPU, with a contiguous last axis.")
                kinds.append(value.dtype)
                addresses.append(len(words))
                tensors.append(value)
                words += (value.data_ptr(), *strides[:-1], 1, 0)[:3]
        return cls(build(kernel, tuple(arguments), tuple(kinds)).address, tasks, scratch, words, addresses), tensors
