"""GGUF's types of tensor. Each reader takes a matrix's blocks as bytes [N, blocks, size], and only moves their bits."""

import functools
import logging
import math
from collections.abc import Callable

import torch
from torch import Tensor

from latentserve.kernels.blocks import Blocks, Form
from latentserve.model.errors import ModelError
from latentserve.model.gguf.header import TensorInfo, dequantize
from latentserve.model.quantization.formats import MXFP4, Q8_0, in_8_bits, mxfp4
from latentserve.model.weights.files import read_bytes
from latentserve.model.weights.source import Values, unpack_bits

BYTES_AT_ONCE = 1 << 20  # so that the copies made from them stay in the processor's caches
HALF = torch.float16
FLOATS = {"F32": torch.float32, "F16": HALF, "BF16": torch.bfloat16}
UNEVEN = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FORMS = {
    "Q8_0": Q8_0,
    "Q4_0": Form(range(-8, 8)),
    "Q4_1": Form(range(16), offsets=HALF),
    "Q5_0": Form(range(-16, 16)),
    "Q5_1": Form(range(32), offsets=HALF),
    "Q2_K": Form(range(16), 256, 16, offsets=HALF, factors=True),
    "Q3_K": Form(range(-4, 12), 256, 16, factors=True),
    "Q4_K": Form(range(16), 256, offsets=HALF, factors=True),
    "Q5_K": Form(range(32), 256, offsets=HALF, factors=True),
    "Q6_K": Form(range(-32, 32), 256, 16, factors=True),
    "IQ4_NL": Form(UNEVEN),
    "IQ4_XS": Form(UNEVEN, 256, factors=True),
    "MXFP4": MXFP4,
}

logger = logging.getLogger("latentserve")


def bits_of(entry: TensorInfo) -> float:
    """For each weight, once it is loaded."""
    return 16 if entry.kind.name in FLOATS else 8 * FORMS.get(entry.kind.name, Q8_0).bytes_per_weight


def check_readable(entry: TensorInfo) -> None:
    if entry.kind.name not in FLOATS and entry.kind.name not in FORMS:
        try:
            dequantize(torch.zeros(1, entry.kind.block_bytes, dtype=torch.uint8), entry.kind)
        except NotImplementedError as error:
            advice = "which latentserve does not read. Choose a file such as Q4_K_M or Q8_0"
            raise ModelError(f"{entry.path}: {entry.name!a:.80} is stored as {entry.kind.name}, {advice}.") from error


def read(entry: TensorInfo, index: int | None = None) -> Values:
    """With `index`, only that entry of the first axis. A stack that is read whole comes as one matrix, if in blocks."""
    shape, size = (entry.shape, entry.size) if index is None else (entry.shape[1:], entry.size // entry.shape[0])
    data, name = read_bytes(entry.path, entry.start + (index or 0) * size, size), entry.kind.name
    if name in FLOATS:
        return data.view(FLOATS[name]).view(shape)
    blocks = data.view(math.prod(shape[:-1]), -1, entry.kind.block_bytes)
    first, *rest = (_as_blocks(entry, rows) for rows in blocks.split(max(1, BYTES_AT_ONCE // blocks[0].numel())))
    return first.joined(rest)


def _as_blocks(entry: TensorInfo, blocks: Tensor) -> Blocks:
    if (name := entry.kind.name) in READERS:
        return READERS[name](FORMS[name], blocks)
    _say_widened(name)
    return in_8_bits(dequantize(blocks.flatten(1), entry.kind))


@functools.cache
def _say_widened(name: str) -> None:
    logger.warning("%s tensors are held in int8, which takes more memory than they do in the file.", name)


def _half(data: Tensor) -> Tensor:
    return data.flatten(1).contiguous().view(HALF)


def _planes(data: Tensor, bits: int, run: int) -> Tensor:
    """[N, values]. Each `run` of bytes holds that many values in its lowest bits, as many in the next, and so on."""
    words = data.flatten(1).contiguous().view(torch.int32).unflatten(1, (-1, run // 4))
    planes = [words >> shift & (2**bits - 1) * 0x01010101 for shift in range(0, 8, bits)]
    return torch.stack(planes, dim=2).flatten(1).view(torch.uint8)


def _signed(factors: Tensor, less: int = 0) -> Tensor:
    return factors.flatten(1).contiguous().view(torch.int8) - less


def _bytes(form: Form, data: Tensor) -> Blocks:
    return Blocks.of(form, data[..., 2:].flatten(1) ^ 128, scales=_half(data[..., :2]))


def _nibbles(form: Form, data: Tensor) -> Blocks:
    """A scale, any offset, any fifth bits, and the codes."""
    codes, parts = _planes(data[..., -16:], 4, 16), {"scales": _half(data[..., :2])}
    if form.bits == 5:
        codes |= unpack_bits(data[..., -20:-16], 1).flatten(1) << 4
    return Blocks.of(form, codes, None, **parts, **({"offsets": _half(data[..., 2:4])} if form.offsets else {}))


def _q2_k(form: Form, data: Tensor) -> Blocks:
    both, codes, scales, minima = data.split([16, 64, 2, 2], dim=2)
    factors = {"factors": _signed(both & 15), "offset_factors": -_signed(both >> 4)}
    return Blocks.of(form, _planes(codes, 2, 32), None, scales=_half(scales), offsets=_half(minima), **factors)


def _q3_k(form: Form, data: Tensor) -> Blocks:
    high, low, factors_low, factors_high, scales = data.split([32, 64, 8, 4, 2], dim=2)
    factors = _signed(_planes(factors_low, 4, 8) | _planes(factors_high, 2, 4) << 4, less=32)
    return Blocks.of(form, _planes(low, 2, 32) | _planes(high, 1, 32) << 2, scales=_half(scales), factors=factors)


def _q4_k(form: Form, data: Tensor) -> Blocks:
    """And Q5_K. The last four groups' factors have their top two bits above the first four's."""
    codes, (own, theirs, rest) = _planes(data[..., -128:], 4, 32), data[..., 4:16].split(4, dim=2)
    if form.bits == 5:
        codes |= _planes(data[..., 16:48], 1, 32) << 4
    factors = _signed(torch.cat([own & 63, rest & 15 | own >> 6 << 4], dim=2))
    minima = _signed(torch.cat([theirs & 63, rest >> 4 | theirs >> 6 << 4], dim=2))
    floats = {"scales": _half(data[..., :2]), "offsets": _half(data[..., 2:4])}
    return Blocks.of(form, codes, None, **floats, factors=factors, offset_factors=-minima)


def _q6_k(form: Form, data: Tensor) -> Blocks:
    low, high, factors, scales = data.split([128, 64, 16, 2], dim=2)
    codes = _planes(low, 4, 64) | _planes(high, 2, 32) << 4
    return Blocks.of(form, codes, scales=_half(scales), factors=_signed(factors))


def _iq4_xs(form: Form, data: Tensor) -> Blocks:
    scales, high, low, codes = data.split([2, 2, 4, 128], dim=2)
    factors = _signed(unpack_bits(low, 4).flatten(1) | unpack_bits(high, 2).flatten(1) << 4, less=32)
    return Blocks.of(form, _planes(codes, 4, 16), scales=_half(scales), factors=factors)


def _mxfp4(form: Form, data: Tensor) -> Blocks:
    return mxfp4(_planes(data[..., 1:], 4, 16), data[..., 0].contiguous())


READERS: dict[str, Callable[[Form, Tensor], Blocks]] = {
    **dict.fromkeys(("Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL"), _nibbles),
    "Q8_0": _bytes,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q4_k,
    "Q6_K": _q6_k,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}
