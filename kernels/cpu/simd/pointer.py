"""A tensor as kernels see it: an address, an element format, and the strides of two leading axes.

    p[i]          the element at offset i; any float format reads as fp32, any integer as int64
    p + i         a pointer to that element
    row(p, i, j)  a pointer to tensor[i, j]

Unlike an array it has no reference count and no bounds, so taking a row costs one multiplication.
"""

import operator
from typing import Annotated, Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from latentserve.kernels.cpu.runtime.target import FEATURES, FETCH_LEVEL, TRIPLE

# Kernels are annotated with these names. Numba infers the real types.
Pointer: TypeAlias = Any
IntPointer: TypeAlias = Annotated[Any, "int32"]  # an optional argument that points at int32 when it is given
Numba: TypeAlias = Any  # a type, a context or a value inside the compiler

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F32 = ir.FloatType()
FLOATS = {"float32": F32, "bfloat16": I16, "float16": ir.HalfType(), "float8_e4m3fn": I8}  # FP8 is never written
ROUNDER = 1.5 * 2**23  # adding it rounds to a whole number, and leaves that in the low bits
ELEMENTS = FLOATS | {"bool": I8, "int8": I8, "uint8": I8, "int16": I16, "int32": I32, "int64": I64}


class PointerType(types.Type):
    """Numba's type for a pointer to one format, which has the name of a torch dtype."""

    def __init__(self, format: str) -> None:
        self.format = format
        super().__init__(f"{format}*")


@register_model(PointerType)
class PointerModel(models.StructModel):
    def __init__(self, manager: Numba, kind: PointerType) -> None:
        super().__init__(manager, kind, [("data", types.voidptr), ("outer", types.int64), ("inner", types.int64)])


def like(value: ir.Value, element: ir.Type) -> ir.Type:
    """Return the type `element`, or a vector of it if `value` is a vector."""
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def constant(value: ir.Value, number: float) -> ir.Constant:
    """Return `number` in the type of `value`, in every lane if that is a vector."""
    return ir.Constant(value.type, [number] * value.type.count if isinstance(value.type, ir.VectorType) else number)


def widen(builder: ir.IRBuilder, stored: ir.Value, format: str) -> ir.Value:
    """Convert values stored in `format` to fp32, exactly."""
    if format == "bfloat16":
        bits = builder.zext(stored, like(stored, I32))
        return builder.bitcast(builder.shl(bits, constant(bits, 16)), like(stored, F32))
    if format == "float8_e4m3fn":
        # Moved into a float16's fields, its bits stand for 1/256 of its value, even if it is subnormal.
        bits = builder.sext(stored, like(stored, I16))
        bits = builder.and_(builder.shl(bits, constant(bits, 7)), constant(bits, ~0x4000))
        value = _widen_half(builder, bits)
        return builder.fmul(value, constant(value, 256.0))
    if format in ("bool", "int8", "int16"):
        return (builder.uitofp if format == "bool" else builder.sitofp)(stored, like(stored, F32))
    return stored if format == "float32" else _widen_half(builder, builder.bitcast(stored, like(stored, I16)))


def _widen_half(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    """Widen a float16's bits. On x86 without F16C, LLVM would call a library function that is not linked."""
    if "f16c" in FEATURES or not TRIPLE.startswith("x86"):
        return builder.fpext(builder.bitcast(bits, like(bits, ir.HalfType())), like(bits, F32))
    words = builder.sext(bits, like(bits, I32))
    moved = builder.and_(builder.shl(words, constant(words, 13)), constant(words, ~0x70000000))
    exponent = builder.and_(words, constant(words, 0x7C00))
    is_finite = builder.icmp_signed("!=", exponent, constant(words, 0x7C00))
    moved = builder.select(is_finite, moved, builder.or_(moved, constant(words, 0x7F800000)))
    value = builder.bitcast(moved, like(bits, F32))
    return builder.fmul(value, constant(value, 2.0**112))  # the exponent biases of fp32 and fp16 differ by 112


def narrow(builder: ir.IRBuilder, value: ir.Value, format: str) -> ir.Value:
    """Round to the nearest value of `format`, and to the even one in a tie. An integer out of range wraps around."""
    if format in ("int8", "int16"):
        bits = builder.bitcast(builder.fadd(value, constant(value, ROUNDER)), like(value, I32))
        return builder.trunc(bits, like(value, ELEMENTS[format]))
    if format == "bfloat16":
        bits = builder.bitcast(value, like(value, I32))
        odd = builder.and_(builder.lshr(bits, constant(bits, 16)), constant(bits, 1))
        rounded = builder.lshr(builder.add(builder.add(bits, odd), constant(bits, 0x7FFF)), constant(bits, 16))
        kept = builder.select(builder.fcmp_unordered("uno", value, value), constant(bits, 0x7FC0), rounded)
        return builder.trunc(kept, like(value, I16))
    return value if format == "float32" else builder.fptrunc(value, like(value, FLOATS[format]))


def address(builder: ir.IRBuilder, kind: PointerType, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    data = builder.bitcast(builder.extract_value(pointer, 0), ELEMENTS[kind.format].as_pointer())
    return builder.gep(data, [offset], inbounds=True)


def moved(builder: ir.IRBuilder, kind: PointerType, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    """Return the pointer `offset` elements on, with the same strides."""
    return builder.insert_value(pointer, builder.bitcast(address(builder, kind, pointer, offset), cgutils.voidptr_t), 0)


def pointer_to(builder: ir.IRBuilder, number: ir.Value, outer: ir.Value, inner: ir.Value) -> ir.Value:
    return cgutils.make_anonymous_struct(builder, [builder.inttoptr(number, cgutils.voidptr_t), outer, inner])


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic or a C function by its name."""
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def _scalar(kind: PointerType) -> Numba:
    return types.float32 if kind.format in FLOATS else types.int64


@type_callable(operator.add)
def _type_add(_: Numba) -> Numba:
    return lambda p, offset: p(p, types.int64) if isinstance(p, PointerType) else None


@lower_builtin(operator.add, PointerType, types.int64)
def _add(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
    return moved(builder, signature.args[0], *args)


@type_callable(operator.getitem)
def _type_get(_: Numba) -> Numba:
    return lambda p, index: _scalar(p)(p, types.int64) if isinstance(p, PointerType) else None


@lower_builtin(operator.getitem, PointerType, types.int64)
def _get(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
    kind = signature.args[0]
    stored = builder.load(address(builder, kind, *args))
    return widen(builder, stored, kind.format) if kind.format in FLOATS else builder.sext(stored, I64)


@type_callable(operator.setitem)
def _type_set(_: Numba) -> Numba:
    return lambda p, index, value: types.void(p, types.int64, _scalar(p)) if isinstance(p, PointerType) else None


@lower_builtin(operator.setitem, PointerType, types.int64, types.Number)
def _set(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> None:
    kind = signature.args[0]
    pointer, index, value = args
    stored = (
        narrow(builder, value, kind.format) if kind.format in FLOATS else builder.trunc(value, ELEMENTS[kind.format])
    )
    builder.store(stored, address(builder, kind, pointer, index))


@intrinsic
def floats_at(_: Numba, address: Numba) -> Numba:
    """Make an fp32 pointer from an address, such as a kernel's scratch."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        return pointer_to(builder, args[0], I64(0), I64(0))

    return PointerType("float32")(types.int64), emit


@intrinsic
def row(_: Numba, p: Numba, i: Numba, j: Numba = 0) -> Numba:
    """Point at `tensor[i, j]`."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        outer, inner = (builder.mul(args[axis], builder.extract_value(args[0], axis)) for axis in (1, 2))
        return moved(builder, p, args[0], builder.add(outer, inner))

    return p(p, types.int64, types.int64), emit


@intrinsic
def in_rows(_: Numba, p: Numba, stride: Numba) -> Numba:
    """View the same address as the start of rows that are `stride` apart."""
    return p(p, types.int64), lambda _, builder, __, args: builder.insert_value(*args, 1)


@intrinsic
def is_given(_: Numba, p: Numba) -> Numba:
    """Return whether an optional tensor is there."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        return cgutils.is_not_null(builder, builder.extract_value(args[0], 0))

    return types.boolean(p), emit


@intrinsic(prefer_literal=True)
def has_format(_: Numba, p: Numba, format: Numba) -> Numba:
    """Return whether `p` points at `format`. That is a constant, so the other branch costs nothing."""
    return types.boolean(p, format), lambda *_: ir.IntType(1)(p.format == format.literal_value)


@intrinsic
def itemsize(_: Numba, p: Numba) -> Numba:
    return types.int64(p), lambda context, *_: I64(context.get_abi_sizeof(ELEMENTS[p.format]))


@intrinsic(prefer_literal=True)
def cast(_: Numba, p: Numba, format: Numba) -> Numba:
    """View the same address in a named format, or in that of another pointer."""
    kind = format if isinstance(format, PointerType) else PointerType(format.literal_value)
    return kind(p, format), lambda _, __, ___, args: args[0]


@intrinsic
def copy(_: Numba, source: Numba, target: Numba, count: Numba) -> Numba:
    """Copy elements as they are stored."""

    def emit(context: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> None:
        start, end = (builder.extract_value(pointer, 0) for pointer in args[:2])
        cgutils.raw_memcpy(builder, end, start, args[2], context.get_abi_sizeof(ELEMENTS[source.format]))

    return types.void(source, source, types.int64), emit


def _prefetch_into(level: int) -> Numba:
    """Make a function that starts loading the cache line at `p + offset`, which need not be valid memory."""

    def start_loading(_: Numba, p: Numba, offset: Numba) -> Numba:
        def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> None:
            line = builder.extract_value(moved(builder, p, *args), 0)
            call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(4 - level), I32(1))

        return types.void(p, types.int64), emit

    return intrinsic(start_loading)


prefetch = _prefetch_into(level=1)
prefetch_far = _prefetch_into(level=2)
prefetch_stream = _prefetch_into(FETCH_LEVEL)  # for data that is read once, in order
