"""A kernel's arguments: a struct that is declared in Python, passed as 64-bit words, and read by name in Numba.

A struct is a NamedTuple or a dataclass. What a field holds at the launch decides what the kernel sees:

    at the launch       in the kernel                               words
    a tensor            a `Pointer`                                 its address and two strides
    None, or a `Null`   a `Pointer` for which `is_given` is false   three zeros
    an int or a bool    an int64                                    one
    a declared float    an fp32                                     one
    a `Constant`        itself, known when compiling                none
    another struct      that struct                                 its own

A kernel is compiled once for each layout, which is the struct's type with its tensors' formats and its constants.
"""

import functools
import hashlib
import struct
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, TypeAlias, TypeVar

import torch
from llvmlite import ir
from numba import types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, models, register_model
from torch import Tensor

from latentserve.kernels.cpu.simd.pointer import F32, I8, I32, I64, IntPointer, Numba, PointerType, pointer_to

Layout: TypeAlias = tuple[Any, ...]  # a struct's class, then for each field int, float, a dtype, a constant or a layout
Regions = TypeVar("Regions", bound=tuple)

NOTHING = I8(0)  # all that is left of a constant at run time


class Constant:
    """An argument that is known when the kernel is compiled, so that a branch on it costs nothing.

    Subclass it as a frozen dataclass. A kernel may read integers and other constants from it, and call its static
    methods. Only the methods of the subclass that is passed are compiled.
    """


@dataclass(frozen=True)
class Null:
    """A pointer with a format and no memory.

    None becomes a null pointer to fp32, or to int32 in an `IntPointer` field, and this gives any other format. With the
    format that the tensor would have had, one compiled kernel serves whether the tensor is there or not.
    """

    dtype: torch.dtype


def partition(sizes: Regions) -> tuple[Regions, int]:
    """Cut a thread's scratch into regions, each on its own cache lines. Sizes and offsets count fp32 values.

    Takes a NamedTuple of sizes. Returns the same NamedTuple with the regions' offsets, and the scratch's whole size.
    """
    *offsets, total = accumulate((size + -size % 16 for size in sizes), initial=0)
    named_tuple: Any = type(sizes)
    return named_tuple(*offsets), total


@dataclass
class Words:
    """The words of one launch's arguments."""

    values: list[int] = field(default_factory=list)
    addresses: list[int] = field(default_factory=list)  # which of the values are addresses
    tensors: list[Tensor] = field(default_factory=list)  # what those point into

    def add(self, arguments: Any) -> Layout:
        """Append a struct's words, and return its layout."""
        layout: list[Any] = [type(arguments)]
        values = arguments if isinstance(arguments, tuple) else vars(arguments).values()
        for (name, declared), value in zip(_fields(layout[0]), values, strict=True):
            if declared is float:
                layout.append(float)
                self.values += struct.unpack("I", struct.pack("f", value))
            elif isinstance(value, int):
                layout.append(int)
                self.values.append(value)
            elif isinstance(value, Tensor):
                layout.append(value.dtype)
                self._add_tensor(name, value)
            elif value is None:
                layout.append(torch.int32 if declared is IntPointer else torch.float32)
                self.values += 0, 0, 0
            elif isinstance(value, Null):
                layout.append(value.dtype)
                self.values += 0, 0, 0
            else:
                layout.append(value if isinstance(value, Constant) else self.add(value))
        return tuple(layout)

    def _add_tensor(self, name: str, tensor: Tensor) -> None:
        strides = tensor.stride()
        if (strides[-1] != 1 and tensor.shape[-1] > 1) or not tensor.is_cpu:
            raise ValueError(f"`{name}` must be on the CPU, with a contiguous last axis.")
        self.addresses.append(len(self.values))
        self.tensors.append(tensor)
        leading_strides = (*strides[:-1], 1, 0)[:2]  # the constants fill in for a tensor of fewer than three axes
        self.values += tensor.data_ptr(), *leading_strides


@functools.cache
def _fields(struct_class: type) -> tuple[tuple[str, Any], ...]:
    return tuple(struct_class.__annotations__.items())


class ConstantType(types.Type):
    """Numba's type for one value of a `Constant`."""

    def __init__(self, value: Numba) -> None:
        self.value = value
        super().__init__(repr(value))


@register_model(ConstantType)
class ConstantModel(models.PrimitiveModel):
    def __init__(self, manager: Numba, kind: ConstantType) -> None:
        super().__init__(manager, kind, I8)


@infer_getattr
class ConstantAttributes(AttributeTemplate):
    key = ConstantType

    def generic_resolve(self, constant: ConstantType, name: str) -> Numba:
        value = getattr(constant.value, name)
        if callable(value):
            return types.Dispatcher(value)
        return ConstantType(value) if isinstance(value, Constant) else types.int64


@lower_getattr_generic(ConstantType)
def _read_attribute(context: Numba, builder: ir.IRBuilder, constant: ConstantType, _: ir.Value, name: str) -> ir.Value:
    value = getattr(constant.value, name)
    if callable(value):
        return context.get_dummy_value()
    return NOTHING if isinstance(value, Constant) else I64(int(value))


class StructType(types.Type):
    """Numba's type for a struct of one layout. Its value is the address of the struct's first word."""

    def __init__(self, layout: Layout) -> None:
        struct_class, *kinds = layout
        self.members: dict[str, tuple[int, Numba]] = {}  # each field's first word, and its type
        self.num_words = 0
        for (name, _), kind in zip(_fields(struct_class), kinds, strict=True):
            member, num_words = _member_type(kind)
            self.members[name] = self.num_words, member
            self.num_words += num_words
        super().__init__(f"arguments_{hashlib.sha256(repr(layout).encode()).hexdigest()[:16]}")


def _member_type(kind: Any) -> tuple[Numba, int]:
    """Return Numba's type for one entry of a layout, and the words that it takes."""
    if isinstance(kind, Constant):
        return ConstantType(kind), 0
    if isinstance(kind, torch.dtype):
        return PointerType(str(kind).removeprefix("torch.")), 3
    if isinstance(kind, tuple):
        nested = StructType(kind)
        return nested, nested.num_words
    return types.float32 if kind is float else types.int64, 1


@register_model(StructType)
class StructModel(models.PrimitiveModel):
    def __init__(self, manager: Numba, kind: StructType) -> None:
        super().__init__(manager, kind, I64.as_pointer())


@infer_getattr
class StructAttributes(AttributeTemplate):
    key = StructType

    def generic_resolve(self, arguments: StructType, name: str) -> Numba:
        return arguments.members[name][1]


@lower_getattr_generic(StructType)
def _read_field(_: Numba, builder: ir.IRBuilder, arguments: StructType, words: ir.Value, name: str) -> ir.Value:
    def word(index: int) -> ir.Value:
        value = builder.load(builder.gep(words, [I64(index)]))
        value.set_metadata("invariant.load", builder.module.add_metadata([]))  # so that it is read outside loops
        return value

    first, kind = arguments.members[name]
    if isinstance(kind, ConstantType):
        return NOTHING
    if isinstance(kind, StructType):
        return builder.gep(words, [I64(first)])
    if isinstance(kind, PointerType):
        return pointer_to(builder, word(first), word(first + 1), word(first + 2))
    return builder.bitcast(builder.trunc(word(first), I32), F32) if kind == types.float32 else word(first)
