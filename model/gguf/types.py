"""ggml's quantised tensor types, repacked as `Blocks` with their values unchanged.

Each unpacker takes a matrix's blocks as bytes [N, blocks, block size], and only moves their bits. The fields' order is
that of ggml's `block_*` structs. A type with no unpacker is dequantised by the `gguf` package, and held in int8.
A K-quant's `d` and `dmin` are the `scales` and `offsets` here, and its sub-blocks' integer scales are the `factors`.
"""

import functools
import logging
import math
from collections.abc import Callable

import torch
from torch import Tensor

from latentserve.kernels.blocks import Blocks, Form
from latentserve.model.errors import ModelError
from latentserve.model.gguf.header import TensorInfo, TensorType, gguf_package
from latentserve.model.weights.files import read_bytes
from latentserve.model.weights.formats import MXFP4, Q8_0, mxfp4, requantize_int8, unpack_bits
from latentserve.model.weights.source import Values

BYTES_AT_ONCE = 1 << 20  # so that the copies made from them stay in the processor's caches
FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FORMS = {
    "Q8_0": Q8_0,
    "Q4_0": Form(range(-8, 8)),
    "Q4_1": Form(range(16), offsets=torch.float16),
    "Q5_0": Form(range(-16, 16)),
    "Q5_1": Form(range(32), offsets=torch.float16),
    "Q2_K": Form(range(16), 256, 16, offsets=torch.float16, factors=True),
    "Q3_K": Form(range(-4, 12), 256, 16, factors=True),
    "Q4_K": Form(range(16), 256, offsets=torch.float16, factors=True),
    "Q5_K": Form(range(32), 256, offsets=torch.float16, factors=True),
    "Q6_K": Form(range(-32, 32), 256, 16, factors=True),
    "IQ4_NL": Form(IQ4_LEVELS),
    "IQ4_XS": Form(IQ4_LEVELS, 256, factors=True),
    "MXFP4": MXFP4,
}

logger = logging.getLogger("latentserve")


def loaded_bits(info: TensorInfo) -> float:
    """Return the bits that each weight of a tensor takes once it is loaded."""
    return 16 if info.type.name in FLOAT_TYPES else 8 * FORMS.get(info.type.name, Q8_0).bytes_per_weight


def check_readable(info: TensorInfo) -> None:
    """Refuse a tensor whose type neither we nor the `gguf` package can read."""
    if info.type.name in FLOAT_TYPES or info.type.name in FORMS:
        return
    try:
        _dequantize(torch.zeros(1, info.type.block_bytes, dtype=torch.uint8), info.type)
    except NotImplementedError as error:
        advice = "which latentserve does not read. Choose a file such as Q4_K_M or Q8_0"
        raise ModelError(f"{info.path}: {info.name!a:.80} is stored as {info.type.name}, {advice}.") from error


def read(info: TensorInfo, index: int | None = None) -> Values:
    """Read a tensor, or one entry of its first axis. A quantised stack that is read whole comes as one matrix."""
    shape = info.shape if index is None else info.shape[1:]
    size = info.size if index is None else info.size // info.shape[0]
    data = read_bytes(info.path, info.offset + (index or 0) * size, size)
    if info.type.name in FLOAT_TYPES:
        return data.view(FLOAT_TYPES[info.type.name]).view(shape)
    blocks = data.view(math.prod(shape[:-1]), -1, info.type.block_bytes)
    rows_at_once = max(1, BYTES_AT_ONCE // blocks[0].numel())
    first, *rest = (_unpack(rows, info.type) for rows in blocks.split(rows_at_once))
    return first.joined(rest)


def _unpack(blocks: Tensor, ggml_type: TensorType) -> Blocks:
    if ggml_type.name in UNPACKERS:
        return UNPACKERS[ggml_type.name](FORMS[ggml_type.name], blocks)
    _warn_held_in_int8(ggml_type.name)
    return requantize_int8(_dequantize(blocks.flatten(1), ggml_type))


def _dequantize(rows: Tensor, ggml_type: TensorType) -> Tensor:
    """rows [N, bytes] uint8 -> [N, C] fp32. The package raises NotImplementedError for a type that it lacks."""
    gguf = gguf_package()
    return torch.from_numpy(gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType(ggml_type.number)))


@functools.cache
def _warn_held_in_int8(type_name: str) -> None:
    logger.warning("%s tensors are held in int8, which takes more memory than they do in the file.", type_name)


def _as_fp16(data: Tensor) -> Tensor:
    return data.flatten(1).contiguous().view(torch.float16)


def _as_int8(data: Tensor, zero_point: int = 0) -> Tensor:
    return data.flatten(1).contiguous().view(torch.int8) - zero_point


def _bit_planes(data: Tensor, bits: int, run: int) -> Tensor:
    """Unpack fields of `bits` bits to [N, values].

    In each run of `run` bytes, the lowest bits hold the first `run` values, the next bits the next `run`, and so on.
    """
    words = data.flatten(1).contiguous().view(torch.int32).unflatten(1, (-1, run // 4))  # four bytes at a time
    mask = (2**bits - 1) * 0x01010101
    planes = [(words >> shift) & mask for shift in range(0, 8, bits)]
    return torch.stack(planes, dim=2).flatten(1).view(torch.uint8)


def _q8_0(form: Form, data: Tensor) -> Blocks:
    codes = data[..., 2:].flatten(1) ^ 128  # from two's complement to an index of the levels
    return Blocks.of(form, codes, scales=_as_fp16(data[..., :2]))


def _q4_or_q5(form: Form, data: Tensor) -> Blocks:
    """Unpack Q4_0, Q4_1, Q5_0, Q5_1 or IQ4_NL: a scale, any offset, any fifth bits, and the low four bits."""
    codes = _bit_planes(data[..., -16:], 4, 16)
    if form.bits == 5:
        codes |= unpack_bits(data[..., -20:-16], 1).flatten(1) << 4
    parts = {"scales": _as_fp16(data[..., :2])}
    if form.offsets:
        parts["offsets"] = _as_fp16(data[..., 2:4])
    return Blocks.of(form, codes, None, **parts)


def _q2_k(form: Form, data: Tensor) -> Blocks:
    factors, codes, scales, minima = data.split([16, 64, 2, 2], dim=2)
    return Blocks.of(
        form,
        _bit_planes(codes, 2, 32),
        scales=_as_fp16(scales),
        offsets=_as_fp16(minima),
        factors=_as_int8(factors & 15),
        offset_factors=-_as_int8(factors >> 4),
    )


def _q3_k(form: Form, data: Tensor) -> Blocks:
    codes_high, codes_low, factors_low, factors_high, scales = data.split([32, 64, 8, 4, 2], dim=2)
    codes = _bit_planes(codes_low, 2, 32) | (_bit_planes(codes_high, 1, 32) << 2)
    factors = _bit_planes(factors_low, 4, 8) | (_bit_planes(factors_high, 2, 4) << 4)
    return Blocks.of(form, codes, scales=_as_fp16(scales), factors=_as_int8(factors, zero_point=32))


def _q4_k_or_q5_k(form: Form, data: Tensor) -> Blocks:
    codes = _bit_planes(data[..., -128:], 4, 32)
    if form.bits == 5:
        codes |= _bit_planes(data[..., 16:48], 1, 32) << 4
    # Eight 6-bit factors and eight minima lie in 12 bytes. The last four of each keep their low bits in the last four
    # bytes, and their top two bits above the first four.
    first_factors, first_minima, low_bits = data[..., 4:16].split(4, dim=2)
    factors = torch.cat([first_factors & 63, (low_bits & 15) | ((first_factors >> 6) << 4)], dim=2)
    minima = torch.cat([first_minima & 63, (low_bits >> 4) | ((first_minima >> 6) << 4)], dim=2)
    return Blocks.of(
        form,
        codes,
        scales=_as_fp16(data[..., :2]),
        offsets=_as_fp16(data[..., 2:4]),
        factors=_as_int8(factors),
        offset_factors=-_as_int8(minima),
    )


def _q6_k(form: Form, data: Tensor) -> Blocks:
    codes_low, codes_high, factors, scales = data.split([128, 64, 16, 2], dim=2)
    codes = _bit_planes(codes_low, 4, 64) | (_bit_planes(codes_high, 2, 32) << 4)
    return Blocks.of(form, codes, scales=_as_fp16(scales), factors=_as_int8(factors))


def _iq4_xs(form: Form, data: Tensor) -> Blocks:
    scales, factors_high, factors_low, codes = data.split([2, 2, 4, 128], dim=2)
    factors = unpack_bits(factors_low, 4).flatten(1) | (unpack_bits(factors_high, 2).flatten(1) << 4)
    return Blocks.of(form, _bit_planes(codes, 4, 16), scales=_as_fp16(scales), factors=_as_int8(factors, zero_point=32))


def _mxfp4(form: Form, data: Tensor) -> Blocks:
    return mxfp4(_bit_planes(data[..., 1:], 4, 16), data[..., 0].contiguous())


UNPACKERS: dict[str, Callable[[Form, Tensor], Blocks]] = {
    **dict.fromkeys(("Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL"), _q4_or_q5),
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k_or_q5_k,
    "Q5_K": _q4_k_or_q5_k,
    "Q6_K": _q6_k,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}
