"""ggml's tensor types, and reading a tensor of any of them with its values unchanged.

`STRUCTS` says where the bits lie in each of ggml's `block_*` structs. A type that it lacks is dequantised by the `gguf`
package, and held in int8. A K-quant's `d` and `dmin` are the `scales` and `offsets` here, and its sub-blocks' integer
scales are the `factors`.
"""

import functools
import logging
import math

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.blocks import Form
from latentserve.kernels.file_blocks import BYTES_AT_ONCE, Bits, BlockStruct, FileBlocks, Part
from latentserve.model.errors import ModelError
from latentserve.model.gguf.header import TensorInfo, TensorType, gguf_package
from latentserve.model.weights.files import read_bytes
from latentserve.model.weights.formats import MXFP4, Q8_0, mxfp4_scales, requantize_int8
from latentserve.model.weights.source import Values

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Lookup tables from a stored factor to its value. ggml adds 32 to some types' factors, and subtracts a block's minima.
MINUS_32 = np.arange(64) - 32
NEGATED = -np.arange(64)

logger = logging.getLogger("latentserve")


def _fields(start: int, size: int, bits: int, run: int = 1) -> Bits:
    """Locate the fields of `bits` bits that fill `size` bytes from the byte `start`.

    In each run of `run` bytes, the lowest bits hold the first `run` values, the next bits the next `run`, and so on.
    """
    positions = np.arange(8 * start, 8 * (start + size)).reshape(-1, run, 8 // bits, bits)
    return positions.swapaxes(1, 2).reshape(-1, bits)


def _joined(low: Bits, high: Bits) -> Bits:
    """Locate values whose low bits and high bits lie apart."""
    return np.hstack([low, high])


def _half(start: int) -> Part:
    """Locate the fp16 number at a byte."""
    return Part(_fields(start, 2, 8).reshape(1, 16))


def _q4_or_q5(form: Form) -> BlockStruct:
    """Describe Q4_0, Q4_1, Q5_0, Q5_1 or IQ4_NL: a scale, any offset, any fifth bits, and the low four bits."""
    parts = {"scales": _half(0), "offsets": _half(2)} if form.offsets else {"scales": _half(0)}
    start = 2 * len(parts)
    if form.bits == 4:
        return BlockStruct(form, start + 16, _fields(start, 16, 4, run=16), parts)
    return BlockStruct(form, start + 20, _joined(_fields(start + 4, 16, 4, run=16), _fields(start, 4, 1)), parts)


def _q8_0() -> BlockStruct:
    return BlockStruct(Q8_0, 34, _fields(2, 32, 8), {"scales": _half(0)}, signed=True)


def _q2_k() -> BlockStruct:
    form = Form(range(16), 256, 16, offsets=torch.float16, factors=True)
    factors, minima = np.split(_fields(0, 16, 4, run=16), 2)
    parts = {
        "scales": _half(80),
        "offsets": _half(82),
        "factors": Part(factors),
        "offset_factors": Part(minima, NEGATED),
    }
    return BlockStruct(form, 84, _fields(16, 64, 2, run=32), parts)


def _q3_k() -> BlockStruct:
    form = Form(range(-4, 12), 256, 16, factors=True)
    codes = _joined(_fields(32, 64, 2, run=32), _fields(0, 32, 1, run=32))
    factors = _joined(_fields(96, 8, 4, run=8), _fields(104, 4, 2, run=4))
    return BlockStruct(form, 110, codes, {"scales": _half(108), "factors": Part(factors, MINUS_32)})


def _q4_k_or_q5_k(bits: int) -> BlockStruct:
    form = Form(range(2**bits), 256, offsets=torch.float16, factors=True)
    # Eight 6-bit factors and eight minima lie in 12 bytes. The last four of each keep their low bits in the last four
    # bytes, and their top two bits above the first four.
    first_bytes = np.split(_fields(4, 8, 8), 2)
    low_bits = np.split(_fields(12, 4, 4, run=4), 2)
    factors, minima = (
        np.vstack([first[:, :6], _joined(low, first[:, 6:])]) for first, low in zip(first_bytes, low_bits, strict=True)
    )
    parts = {"scales": _half(0), "offsets": _half(2), "factors": Part(factors), "offset_factors": Part(minima, NEGATED)}
    if bits == 4:
        return BlockStruct(form, 144, _fields(16, 128, 4, run=32), parts)
    return BlockStruct(form, 176, _joined(_fields(48, 128, 4, run=32), _fields(16, 32, 1, run=32)), parts)


def _q6_k() -> BlockStruct:
    form = Form(range(-32, 32), 256, 16, factors=True)
    codes = _joined(_fields(0, 128, 4, run=64), _fields(128, 64, 2, run=32))
    return BlockStruct(form, 210, codes, {"scales": _half(208), "factors": Part(_fields(192, 16, 8))})


def _iq4_xs() -> BlockStruct:
    form = Form(IQ4_LEVELS, 256, factors=True)
    factors = _joined(_fields(4, 4, 4), _fields(2, 2, 2))
    return BlockStruct(form, 136, _fields(8, 128, 4, run=16), {"scales": _half(0), "factors": Part(factors, MINUS_32)})


def _mxfp4() -> BlockStruct:
    scale_bits = mxfp4_scales(torch.arange(256, dtype=torch.uint8)).view(torch.int16).long().numpy()
    return BlockStruct(MXFP4, 17, _fields(1, 16, 4, run=16), {"scales": Part(_fields(0, 1, 8), scale_bits)})


STRUCTS = {
    "Q8_0": _q8_0(),
    "Q4_0": _q4_or_q5(Form(range(-8, 8))),
    "Q4_1": _q4_or_q5(Form(range(16), offsets=torch.float16)),
    "Q5_0": _q4_or_q5(Form(range(-16, 16))),
    "Q5_1": _q4_or_q5(Form(range(32), offsets=torch.float16)),
    "Q2_K": _q2_k(),
    "Q3_K": _q3_k(),
    "Q4_K": _q4_k_or_q5_k(4),
    "Q5_K": _q4_k_or_q5_k(5),
    "Q6_K": _q6_k(),
    "IQ4_NL": _q4_or_q5(Form(IQ4_LEVELS)),
    "IQ4_XS": _iq4_xs(),
    "MXFP4": _mxfp4(),
}


def loaded_bits(info: TensorInfo) -> float:
    """Return the bits that each weight of a tensor takes once it is loaded."""
    if info.type.name in FLOAT_TYPES:
        return 16
    return 8 * STRUCTS.get(info.type.name, STRUCTS["Q8_0"]).form.bytes_per_weight


def check_readable(info: TensorInfo) -> None:
    """Refuse a tensor whose type neither we nor the `gguf` package can read."""
    if info.type.name in FLOAT_TYPES or info.type.name in STRUCTS:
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
    structs = data.view(math.prod(shape[:-1]), -1, info.type.block_bytes)
    if info.type.name in STRUCTS:
        return FileBlocks.of(STRUCTS[info.type.name], structs)
    _warn_held_in_int8(info.type.name)
    rows_at_once = max(1, BYTES_AT_ONCE // structs[0].numel())
    first, *rest = (requantize_int8(_dequantize(rows, info.type)) for rows in structs.flatten(1).split(rows_at_once))
    return first.joined(rest)


def _dequantize(rows: Tensor, ggml_type: TensorType) -> Tensor:
    """rows [N, bytes] uint8 -> [N, C] fp32. The package raises NotImplementedError for a type that it lacks."""
    gguf = gguf_package()
    return torch.from_numpy(gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType(ggml_type.number)))


@functools.cache
def _warn_held_in_int8(type_name: str) -> None:
    logger.warning("%s tensors are held in int8, which takes more memory than they do in the file.", type_name)
