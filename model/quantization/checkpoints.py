"""Reading quantised safetensors: FP8, NVFP4, MXFP4, AWQ, GPTQ and compressed-tensors.

Each format stores a module's weight as several tensors. Here they become one lazy tensor under the weight's usual name,
which reads as `Blocks`. Scales for activations and for the KV cache are dropped, as both keep more bits here.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from latentserve.kernels.blocks import NVFP4, Blocks, Form, fp8_form
from latentserve.model.errors import ModelError
from latentserve.model.quantization.config import QuantizationConfig
from latentserve.model.weights.files import FLOATS, FileTensor
from latentserve.model.weights.formats import mxfp4
from latentserve.model.weights.source import LazyTensor, StoredTensor, Values

UNUSED_SCALES = re.compile(
    r"\.(input_(global_)?scale|input_zero_point|input_scale_ub|activation_scale|(k|v|kv|q)_scale)$|_activation_scale$"
)
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # which nibble of a word holds each of its eight outputs
MIN_BLOCK = 16  # the fewest inputs that a `Form` can give a scale to

Weights: TypeAlias = dict[str, StoredTensor]


@dataclass(frozen=True)
class QuantizedModule:
    """The tensors of one module, whose names are `stem` and then a suffix. Taking one removes it from `tensors`."""

    tensors: dict[str, Any]
    stem: str

    def has(self, suffix: str) -> bool:
        return self.stem + suffix in self.tensors

    def take(self, suffix: str, *shape: int | None, dtypes: tuple[torch.dtype, ...] = (torch.int32,)) -> FileTensor:
        """Take a tensor, checking its dtype and any `shape` that is given, in which None is any length."""
        if not self.has(suffix):
            raise ModelError(f"The weights lack {self.stem}{suffix}, which its quantised module needs.")
        tensor = self.tensors.pop(self.stem + suffix)
        fits = len(shape) == len(tensor.shape) and all(
            wanted in (None, actual) for wanted, actual in zip(shape, tensor.shape, strict=True)
        )
        if shape and not fits:
            raise self.error(suffix, f"has shape {list(tensor.shape)}, which does not fit quantization_config")
        if tensor.dtype not in dtypes:
            raise self.error(suffix, f"is stored as {tensor.dtype}, and must be {' or '.join(map(str, dtypes))}")
        return tensor

    def error(self, suffix: str, problem: str) -> ModelError:
        return ModelError(f"{self.stem}{suffix} {problem}.")


def assemble_weights(config: QuantizationConfig, in_files: Mapping[str, StoredTensor]) -> Weights:
    """Return a checkpoint's tensors, with those of each quantised module replaced by its one weight."""
    tensors = {name: tensor for name, tensor in in_files.items() if not UNUSED_SCALES.search(name)}
    for suffix, assemble in ASSEMBLERS[config.method].items():
        for name in [name for name in tensors if name.endswith(suffix)]:
            tensors |= assemble(QuantizedModule(tensors, name.removesuffix(suffix)), config)
    return tensors


def _awq(module: QuantizedModule, config: QuantizationConfig) -> Weights:
    """AWQ's GEMM layout: `qweight` is [inputs, outputs / 8], with eight outputs shuffled in each word."""
    qweight = module.take("qweight", None, None)
    inputs, words = qweight.shape
    outputs = 8 * words
    group_size = config.group_size or inputs
    qzeros = module.take("qzeros", -(-inputs // group_size), words)
    scales = module.take("scales", qzeros.shape[0], outputs, dtypes=FLOATS)

    def by_output(packed: FileTensor) -> Tensor:
        return _unpack(packed.read(), 4).unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1).T

    def read() -> Blocks:
        return _integer_blocks(module, by_output(qweight), scales.read().T, by_output(qzeros), 4, group_size, None)

    return {f"{module.stem}weight": LazyTensor((outputs, inputs), read)}


def _gptq(module: QuantizedModule, config: QuantizationConfig) -> Weights:
    """GPTQ: `qweight` is [inputs * bits / 32, outputs], and under act-order `g_idx` gives each input's group."""
    bits = config.bits
    qweight = module.take("qweight", None, None)
    inputs = qweight.shape[0] * 32 // bits
    outputs = qweight.shape[1]
    group_size = config.group_size or inputs
    g_idx = module.take("g_idx", inputs) if module.has("g_idx") else None
    qzeros = module.take("qzeros", -(-inputs // group_size), outputs * bits // 32)
    scales = module.take("scales", qzeros.shape[0], outputs, dtypes=FLOATS)

    def read() -> Blocks:
        zeros = (_unpack(qzeros.read(), bits).T + config.zeros_less_one) & (2**bits - 1)
        groups = g_idx.read() if g_idx else None
        if groups is not None and not config.act_order and not (groups.diff() < 0).any():
            groups = None
        codes = _unpack(qweight.read().T, bits)
        return _integer_blocks(module, codes, scales.read().T, zeros, bits, group_size, groups)

    return {f"{module.stem}weight": LazyTensor((outputs, inputs), read)}


def _compressed_packed(module: QuantizedModule, config: QuantizationConfig) -> Weights:
    """compressed-tensors' `weight_packed`: NVFP4 or MXFP4 in bytes, or 4-bit or 8-bit integers in words."""
    packed = module.take("_packed", None, None, dtypes=(torch.int32, torch.uint8))
    rows, columns = packed.shape
    if packed.dtype == torch.uint8 and module.has("_global_scale"):
        return _nvfp4(module, packed, module.take("_global_scale", dtypes=FLOATS), is_divisor=True)
    if packed.dtype == torch.uint8:
        exponents = module.take("_scale", rows, columns // 16, dtypes=(torch.uint8,))
        weight = LazyTensor((rows, 2 * columns), lambda: mxfp4(_unpack(packed.read(), 4), exponents.read()))
        return {module.stem: weight}
    outputs, inputs = module.take("_shape", 2, dtypes=(torch.int32, torch.int64)).read().tolist()
    bits = 4 if columns == -(-inputs // 8) else 8
    if packed.shape != (outputs, -(-inputs * bits // 32)):
        problem = f"has shape {list(packed.shape)}, which is not 4 or 8 bits of {[outputs, inputs]}"
        raise module.error("_packed", problem)
    return _compressed_integers(module, lambda: _unpack(packed.read(), bits)[:, :inputs], outputs, inputs, bits)


def _compressed_integers(
    module: QuantizedModule, read_codes: Callable[[], Tensor], outputs: int, inputs: int, bits: int
) -> Weights:
    """Join integer codes to their scales and zero points. Packed values are stored plus 2 ** (bits - 1)."""
    scales = module.take("_scale", dtypes=FLOATS)
    zeros = module.take("_zero_point", dtypes=(torch.int32, torch.int8)) if module.has("_zero_point") else None
    g_idx = module.take("_g_idx", inputs) if module.has("_g_idx") else None
    rows, num_groups = scales.shape if len(scales.shape) == 2 else (math.prod(scales.shape), 1)
    if rows not in (1, outputs) or not num_groups or inputs % num_groups:
        raise module.error("_scale", f"has shape {list(scales.shape)}, which does not divide {[outputs, inputs]}")
    packed_zeros_shape = -(-rows * bits // 32), num_groups
    if zeros and zeros.shape != (scales.shape if zeros.dtype == torch.int8 else packed_zeros_shape):
        raise module.error("_zero_point", f"has shape {list(zeros.shape)}, which does not fit its scales")

    def for_each_output(by_group: Tensor) -> Tensor:
        return by_group.reshape(rows, num_groups).expand(outputs, -1)

    def read() -> Blocks:
        zero_points = None
        if zeros and zeros.dtype == torch.int8:
            zero_points = for_each_output(zeros.read().int() + 2 ** (bits - 1))
        elif zeros:
            zero_points = for_each_output(_unpack(zeros.read().T, bits).T[:rows])
        groups = g_idx.read() if g_idx else None
        group_scales = for_each_output(scales.read())
        return _integer_blocks(module, read_codes(), group_scales, zero_points, bits, inputs // num_groups, groups)

    return {module.stem: LazyTensor((outputs, inputs), read)}


def _modelopt_nvfp4(module: QuantizedModule, config: QuantizationConfig) -> Weights:
    packed = module.take("", None, None, dtypes=(torch.uint8,))
    return _nvfp4(module, packed, module.take("_scale_2", dtypes=FLOATS), is_divisor=False)


def _nvfp4(module: QuantizedModule, packed: FileTensor, global_scale: FileTensor, *, is_divisor: bool) -> Weights:
    """NVFP4: 4-bit floats, an FP8 scale for each 16 inputs, and one global scale that multiplies or divides."""
    outputs = packed.shape[0]
    inputs = 2 * packed.shape[1]
    scales = module.take("_scale", outputs, -(-inputs // NVFP4.group), dtypes=(torch.float8_e4m3fn,))
    if math.prod(global_scale.shape) != 1:
        raise module.error("", f"has a global scale of shape {list(global_scale.shape)}, which must be one number")

    def read() -> Blocks:
        num_blocks = -(-inputs // NVFP4.block)
        factors = _e4m3_bytes(module, "_scale", scales.read()).view(torch.int8)
        factors = functional.pad(factors, (0, num_blocks * NVFP4.block // NVFP4.group - factors.shape[1]))
        scale = global_scale.read().float().view(1, 1)
        if is_divisor:
            scale = scale.reciprocal()
        scale = scale / 2  # the form's levels are twice the floats
        return Blocks.of(NVFP4, _unpack(packed.read(), 4), scales=scale.expand(outputs, num_blocks), factors=factors)

    return {module.stem: LazyTensor((outputs, inputs), read)}


def _fp8_or_int8(module: QuantizedModule, config: QuantizationConfig) -> Weights:
    """FP8 or int8: a byte for each weight, and scales. int8 and E4M3 keep their codes, and E5M2 is dequantised."""
    if not module.has("") or module.tensors[module.stem].dtype in FLOATS:  # its scale is then one that nothing reads
        return {}
    weight = module.take("", dtypes=(torch.int8, torch.float8_e4m3fn, torch.float8_e5m2))
    outputs, inputs = weight.shape[-2:]
    if weight.dtype == torch.int8 and len(weight.shape) == 2:
        return _compressed_integers(module, lambda: weight.read().view(torch.uint8) ^ 128, outputs, inputs, bits=8)
    suffix = "_scale_inv" if module.has("_scale_inv") else "_scale"
    scales = module.take(suffix, dtypes=(*FLOATS, torch.uint8, torch.float8_e8m0fnu))
    tile_rows, tile_columns = _scale_tile(module, suffix, scales.shape, weight.shape, config.block_size)
    grid = -(-outputs // tile_rows), -(-inputs // tile_columns)
    block = _largest_block(tile_columns, inputs)

    def read(index: int | None = None) -> Values:
        floats = weight.read(index)
        by_tile = scales.read(index)
        if by_tile.dtype == torch.uint8:  # each byte is an exponent
            by_tile = by_tile.view(torch.float8_e8m0fnu)
        by_row = by_tile.float().view(grid)[torch.arange(outputs) // tile_rows]
        if floats.dtype == torch.float8_e5m2 or block < MIN_BLOCK:
            return floats.float().mul_(by_row[:, torch.arange(inputs) // tile_columns])
        by_block = by_row[:, torch.arange(0, inputs, block) // tile_columns]
        return Blocks.of(fp8_form(block), _e4m3_bytes(module, "", floats), scales=by_block)

    return {module.stem: LazyTensor(weight.shape, read)}


def _mxfp4_experts(module: QuantizedModule, config: QuantizationConfig) -> Weights:
    """Split one of gpt-oss's expert stacks into a weight for each expert's module. Its gate and up rows alternate."""
    codes = module.take("_blocks", None, None, None, 16, dtypes=(torch.uint8,))
    num_experts, outputs, num_blocks = codes.shape[:3]
    exponents = module.take("_scales", num_experts, outputs, num_blocks, dtypes=(torch.uint8,))
    prefix, _, stack = module.stem.rpartition(".")
    parts = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
    shape = outputs // len(parts), 32 * num_blocks

    def read(expert: int, rows: slice) -> Blocks:
        return mxfp4(_unpack(codes.read(expert)[rows].flatten(1), 4), exponents.read(expert)[rows].contiguous())

    return {
        f"{prefix}.{expert}.{part}.weight": LazyTensor(shape, partial(read, expert, slice(first_row, None, len(parts))))
        for expert in range(num_experts)
        for first_row, part in enumerate(parts)
    }


# For each `quant_method`: the suffix of a tensor that marks a quantised module, and what assembles that module.
ASSEMBLERS: dict[str, dict[str, Callable[[QuantizedModule, QuantizationConfig], Weights]]] = {
    "fp8": {"_scale_inv": _fp8_or_int8, "_scale": _fp8_or_int8},
    "awq": {"qweight": _awq},
    "gptq": {"qweight": _gptq},
    "compressed-tensors": {"_packed": _compressed_packed, "_scale": _fp8_or_int8},
    "modelopt": {"_scale_2": _modelopt_nvfp4, "_scale": _fp8_or_int8},
    "mxfp4": {"_blocks": _mxfp4_experts},
}


def _integer_blocks(
    module: QuantizedModule,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bits: int,
    group_size: int,
    g_idx: Tensor | None,
) -> Blocks:
    """Build the matrix scale * (code - zero). codes [N, C]; scales and zeros [N, groups]; g_idx [C]."""
    inputs = codes.shape[1]
    order = None
    if g_idx is not None:  # the inputs are sorted so that each group's are neighbours
        sorted_groups, order = g_idx.sort(stable=True)
        if not sorted_groups.equal(torch.arange(inputs, dtype=g_idx.dtype) // group_size):
            raise module.error("", f"has a g_idx that does not give each group {group_size} inputs")
        codes = codes[:, order]
        order = order.int()
    block = _largest_block(group_size, inputs)
    if block < MIN_BLOCK:
        raise module.error("", f"has groups of {group_size} inputs, and they must be a multiple of {MIN_BLOCK}")
    group_of_block = torch.arange(0, inputs, block) // group_size
    midpoint = 8 if bits <= 4 else 128  # the zero point of a symmetric matrix, which needs no offsets
    parts = {"scales": scales[:, group_of_block]}
    if zeros is not None and (zeros != midpoint).any():
        parts["offsets"] = (scales.float() * (midpoint - zeros.float()))[:, group_of_block]
    offsets_dtype = torch.float32 if "offsets" in parts else None
    form = Form(range(-midpoint, midpoint), block, min(block, 32), scales.dtype, offsets_dtype)
    return Blocks.of(form, codes, order, **parts)


def _largest_block(group_size: int, inputs: int) -> int:
    """Return the largest block of a `Form` that never spans two groups of `group_size` inputs."""
    return math.gcd(256, group_size) if group_size < inputs else max(32, math.gcd(256, inputs))


def _scale_tile(
    module: QuantizedModule,
    suffix: str,
    scales_shape: tuple[int, ...],
    weight_shape: tuple[int, ...],
    block_size: tuple[int, int] | None,
) -> tuple[int, int]:
    """Return the rows and columns of an FP8 matrix that share a scale: all of them, the config's block, or one row."""
    *stack, outputs, inputs = weight_shape
    for rows, columns in filter(None, [(outputs, inputs), block_size, (1, inputs)]):
        expected = *stack, -(-outputs // rows), -(-inputs // columns)
        if [size for size in scales_shape if size != 1] == [size for size in expected if size != 1]:
            return rows, columns
    raise module.error(suffix, f"has shape {list(scales_shape)}, which does not fit weight_block_size")


def _e4m3_bytes(module: QuantizedModule, suffix: str, floats: Tensor) -> Tensor:
    """Return the bytes of E4M3 floats. NaN is refused, as the kernels would read it as 480."""
    codes = floats.view(torch.uint8)
    if codes.numel() and (codes | 128).max() == 255:
        raise module.error(suffix, "holds NaN. Download it again, or use another release of the model")
    return codes


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Split each byte into fields of `bits` bits, lowest first. [..., words] -> [..., fields] uint8."""
    data = words.contiguous().view(torch.uint8)
    return torch.stack([(data >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], dim=-1).flatten(-2)
