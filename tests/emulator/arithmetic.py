"""Instructions that each thread runs on its own registers.

Approximate ones, such as `ex2.approx` and `div.full`, give the correctly rounded result, where a card's may differ in
its last bits.
"""

import numpy as np

from tests.emulator.threads import DTYPES, instruction

INTEGER = r"(?P<kind>[su](16|32|64))"
BITS = r"(?P<kind>b(16|32|64))"
ANY_TYPE = r"(?P<kind>pred|[bsuf](16|32|64))"

OPERATIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,  # the product is exact in float64
    "div": np.divide,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x.astype(np.float64)),
    "ex2": lambda x: np.exp2(x.astype(np.float64)),
    "lg2": lambda x: np.log2(x.astype(np.float64)),
}
COMPARISONS = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),  # false for a NaN, as the others are
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
CANONICAL_NAN = np.uint32(0x7FFFFFFF).view(np.float32)  # a card gives this one, whatever NaN went in
ROUNDINGS = {"rzi": np.trunc, "rni": np.rint, "rpi": np.ceil, "rmi": np.floor}


def widen(bits, kind):
    """Convert the bits of bf16 or f16 values to float32."""
    if kind == "bf16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    return bits.view(np.float16).astype(np.float32)


def narrow(values, kind):
    """Round values to the nearest bf16 or f16, with ties to even, and return their bits."""
    if kind == "f16":
        return values.astype(np.float16).view(np.uint16)
    bits = values.astype(np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16)


def _flush_subnormals(values):
    return np.where(np.abs(values) < np.finfo(np.float32).tiny, values * 0, values)


def _get_number(threads, operand, kind):
    if kind in ("bf16", "f16"):
        return widen(threads.get(operand, "b16"), kind)
    return threads.get(operand, kind)


# Arithmetic


@instruction(r"(?P<name>and|or|xor|not)\.(?P<kind>pred|b(16|32|64))")
@instruction(rf"(?P<name>add|sub|rem|neg|abs|min|max)\.{INTEGER}")
@instruction(rf"(?P<name>mul|mad)\.lo\.{INTEGER}")
@instruction(r"(?P<name>add|sub|mul|div|rcp|sqrt)\.rn\.(?P<kind>f32|f64)")
@instruction(r"(?P<name>fma)\.rn(?P<ftz>\.ftz)?\.(?P<kind>f32)")
@instruction(r"(?P<name>neg|abs|min|max|copysign)(?P<ftz>\.ftz)?\.(?P<kind>f32|f64)")
@instruction(r"(?P<name>div|rcp|sqrt|rsqrt|ex2|lg2)\.(approx|full)(?P<ftz>\.ftz)?\.(?P<kind>f32)")
def elementwise(threads, out, *operands, name, kind, ftz=None):
    inputs = [threads.get(operand, kind) for operand in operands]
    if ftz:
        inputs = map(_flush_subnormals, inputs)
    result = OPERATIONS[name](*inputs).astype(DTYPES[kind], copy=False)
    if kind == "f32":
        result[np.isnan(result)] = CANONICAL_NAN
    threads.set(out, _flush_subnormals(result) if ftz else result)


@instruction(r"(?P<name>add|sub|mul|fma)\.rn\.(?P<kind>bf16|f16)(?P<pair>x2)?")
@instruction(r"(?P<name>neg)\.(?P<kind>bf16|f16)(?P<pair>x2)?")
def half_precision(threads, out, *operands, name, kind, pair):
    register = "b32" if pair else "b16"
    inputs = [widen(threads.get(operand, register).view(np.uint16), kind) for operand in operands]
    threads.set(out, narrow(OPERATIONS[name](*inputs), kind).view(DTYPES[register]))


@instruction(r"(?P<name>add|min|max)\.(?P<kind>[su]16)x2")
def integer_pairs(threads, out, *operands, name, kind):
    inputs = [threads.get(operand, "b32").view(DTYPES[kind]) for operand in operands]
    threads.set(out, OPERATIONS[name](*inputs).view(np.uint32))


@instruction(rf"div\.{INTEGER}")
def divide_towards_zero(threads, out, a, b, kind):
    dividend = threads.get(a, kind)
    divisor = threads.get(b, kind)
    threads.set(out, (dividend - np.fmod(dividend, divisor)) // divisor)


@instruction(r"(mul|mad)\.wide\.(?P<kind>[su](16|32))")
def multiply_wide(threads, out, a, b, addend="0", *, kind):
    wide = f"{kind[0]}{2 * int(kind[1:])}"
    product = threads.get(a, kind).astype(DTYPES[wide]) * threads.get(b, kind)
    threads.set(out, product + threads.get(addend, wide))


@instruction(rf"mul\.hi\.{INTEGER}")
def multiply_high(threads, out, a, b, kind):
    bits = int(kind[1:])
    wide = object if bits == 64 else DTYPES[f"{kind[0]}64"]
    product = threads.get(a, kind).astype(wide) * threads.get(b, kind).astype(wide)
    threads.set(out, (product >> bits).astype(DTYPES[kind]))


# Bits


@instruction(rf"sh(?P<direction>l)\.{BITS}")
@instruction(r"sh(?P<direction>r)\.(?P<kind>[bsu](16|32|64))")
def shift(threads, out, a, b, direction, kind):
    values = threads.get(a, kind)
    amount = np.minimum(threads.get(b, "u32"), 64).astype(values.dtype)  # NumPy also saturates at the type's width
    threads.set(out, values << amount if direction == "l" else values >> amount)


@instruction(r"shf\.(?P<direction>[lr])\.wrap\.b32")
def funnel_shift(threads, out, low, high, count, direction):
    joined = threads.get(high, "u32").astype(np.uint64) << 32 | threads.get(low, "u32")
    amount = threads.get(count, "u32") & 31
    shifted = joined << amount >> 32 if direction == "l" else joined >> amount
    threads.set(out, shifted.astype(np.uint32))


@instruction(r"bfe\.(?P<kind>[su](32|64))")
def extract_bit_field(threads, out, a, position, length, kind):
    bits = int(kind[1:])
    start = threads.get(position, "u32").astype(DTYPES[kind])
    count = np.minimum(threads.get(length, "u32").astype(DTYPES[kind]), bits - start)
    threads.set(out, threads.get(a, kind) << (bits - start - count) >> (bits - count))


@instruction(rf"bfi\.{BITS}")
def insert_bit_field(threads, out, field, into, position, length, kind):
    start = threads.get(position, "u32").astype(DTYPES[kind])
    count = threads.get(length, "u32").astype(DTYPES[kind])
    mask = ((1 << count) - 1) << start
    threads.set(out, threads.get(into, kind) & ~mask | threads.get(field, kind) << start & mask)


@instruction(r"prmt\.b32")
def permute_bytes(threads, out, low, high, selectors):
    """Each 4-bit selector picks one of eight bytes. Its top bit asks for that byte's sign in every bit."""
    choices = np.stack([threads.get(low, "b32"), threads.get(high, "b32")], axis=1).view(np.int8)
    selector = threads.get(selectors, "b32")[:, None] >> np.arange(0, 16, 4)
    picked = np.take_along_axis(choices, selector & 7, axis=1)
    threads.set(out, np.where(selector & 8, picked >> 7, picked).view(np.uint32).ravel())


@instruction(r"popc\.b32")
def count_ones(threads, out, a):
    threads.set(out, np.bitwise_count(threads.get(a, "b32")))


# Comparisons, moves and conversions


@instruction(r"setp\.(?P<name>eq|ne|lt|le|gt|ge|num|nan)(?P<unordered>u)?\.(?P<kind>[bsuf](16|32|64)|bf16)")
def compare(threads, out, a, b, name, unordered, kind):
    left = _get_number(threads, a, kind)
    right = _get_number(threads, b, kind)
    result = COMPARISONS[name](left, right)
    threads.set(out, result | COMPARISONS["nan"](left, right) if unordered else result)


@instruction(rf"selp\.{ANY_TYPE}")
def select(threads, out, a, b, condition, kind):
    threads.set(out, np.where(threads.get(condition, "pred"), threads.get(a, kind), threads.get(b, kind)))


@instruction(rf"mov\.{ANY_TYPE}")
def move(threads, out, source, kind):
    """A vector on either side holds the other side's parts, with the low bits first."""
    if isinstance(out, tuple):
        parts = threads.get(source, kind).view(f"u{DTYPES[kind].itemsize // len(out)}").reshape(threads.count, -1)
        for register, part in zip(out, parts.T, strict=True):
            if register != "_":
                threads.set(register, part.copy())
    elif isinstance(source, tuple):
        parts = [threads.get(part, f"b{int(kind[1:]) // len(source)}") for part in source]
        threads.set(out, np.stack(parts, axis=1).view(DTYPES[kind]).ravel())
    else:
        threads.set(out, threads.get(source, kind))


@instruction(r"cvt\.(?P<to>[su]\d+)\.(?P<kind>[su]\d+)")
@instruction(r"cvt(\.rn)?\.(?P<to>bf16|f\d+)\.(?P<kind>bf16|[fsu]\d+)")
@instruction(r"cvt\.(?P<rounding>r[znpm]i)\.(?P<to>f32|f64)\.(?P<kind>f32|f64)")
def convert(threads, out, source, to, kind, rounding=None):
    values = _get_number(threads, source, kind)
    if rounding:
        values = ROUNDINGS[rounding](values)
    threads.set(out, narrow(values, to) if to in ("bf16", "f16") else values.astype(DTYPES[to]))


@instruction(r"cvt\.rn\.(?P<to>bf16|f16)x2\.f32")
def convert_pair(threads, out, high, low, to):
    halves = [narrow(threads.get(operand, "f32"), to) for operand in (low, high)]
    threads.set(out, np.stack(halves, axis=1).view(np.uint32).ravel())


@instruction(r"cvt\.(?P<rounding>r[znpm]i)\.(?P<to>[su]\d+)\.(?P<kind>f32|f64)")
def convert_to_integer(threads, out, source, rounding, to, kind):
    """The result saturates, and a NaN gives zero."""
    limits = np.iinfo(DTYPES[to])
    values = np.nan_to_num(ROUNDINGS[rounding](threads.get(source, kind))).astype(np.float64)
    result = np.maximum(values, limits.min).astype(DTYPES[to])
    threads.set(out, np.where(values >= limits.max, limits.max, result))
