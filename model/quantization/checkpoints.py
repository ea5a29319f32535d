"""Quantised safetensors: FP8, NVFP4, MXFP4, AWQ, GPTQ and compressed-tensors.

Each holds a module's weight as several tensors. Here they become the one weight that the module would have had.
What they say of activations and of the cache is passed over, as those keep more bits here.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from latentserve.kernels.blocks import NVFP4, Blocks, Form, fp8_form
from latentserve.model.errors import ModelError
from latentserve.model.quantization.config import Quantization
from latentserve.model.weights.files import FLOATS
from latentserve.model.weights.formats import mxfp4, unpack_bits
from latentserve.model.weights.source import LazyTensor, StoredTensor, Values

UNUSED = re.compile(
    r"\.(input_(global_)?scale|input_zero_point|input_scale_ub|activation_scale|(k|v|kv|q)_scale)$|_activation_scale$"
)
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight outputs is


@dataclass(frozen=True)
class Module:
    """The tensors whose names start with `stem`. Taking one removes it from `stored`."""

    stored: dict[str, Any]
    stem: str

    def has(self, ending: str) -> bool:
        return self.stem + ending in self.stored

    def take(self, ending: str, *shape: int | None, dtypes: tuple[torch.dtype, ...] = (torch.int32,)) -> Any:
        """It must have this shape, if one is given, where None is any length."""
        if not self.has(ending):
            raise ModelError(f"The weights lack {self.stem}{ending}, which its quantised module needs.")
        found = self.stored.pop(self.stem + ending)
        fits = len(shape) == len(found.shape) and all(a in (None, b) for a, b in zip(shape, found.shape, strict=True))
        if shape and not fits:
            raise self.error(ending, f"has shape {list(found.shape)}, which does not fit quantization_config")
        if found.dtype not in dtypes:
            raise self.error(ending, f"is stored as {found.dtype}, and must be {' or '.join(map(str, dtypes))}")
        return found

    def error(self, ending: str, problem: str) -> ModelError:
        return ModelError(f"{self.stem}{ending} {problem}.")


Found = Iterator[tuple[str, StoredTensor]]


def gathered(settings: Quantization, stored: dict[str, Any]) -> dict[str, StoredTensor]:
    stored = {name: own for name, own in stored.items() if not UNUSED.search(name)}
    for ending, gather in READERS[settings.method].items():
        for name in [name for name in stored if name.endswith(ending)]:
            stored |= dict(gather(Module(stored, name.removesuffix(ending)), settings))
    return stored


def _integers(
    module: Module, codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, size: int, groups: Tensor | None
) -> Blocks:
    """scale * (code - zero) for each `size` inputs. codes [N, C]; scales and zeros [N, groups]; groups [C]."""
    inputs, order, middle = codes.shape[1], None, 8 if bits <= 4 else 128
    if groups is not None:
        in_order, order = groups.sort(stable=True)
        if not in_order.equal(torch.arange(inputs, dtype=groups.dtype) // size):
            raise module.error("", f"has a g_idx that does not give each group {size} inputs")
        codes, order = codes[:, order], order.int()
    if (block := _block_for(size, inputs)) < 16:
        raise module.error("", f"has groups of {size} inputs, and they must be a multiple of 16")
    each = torch.arange(0, inputs, block) // size
    parts = {"scales": scales[:, each]}
    if zeros is not None and (zeros != middle).any():
        parts["offsets"] = (scales.float() * (middle - zeros.float()))[:, each]
    form = Form(range(-middle, middle), block, min(block, 32), scales.dtype, torch.float32 if len(parts) > 1 else None)
    return Blocks.of(form, codes, order, **parts)


def _block_for(size: int, inputs: int) -> int:
    """The largest block of a `Form` that lies within one scale, where each `size` inputs have their own."""
    return math.gcd(256, size) if size < inputs else max(32, math.gcd(256, inputs))


def _without_nan(module: Module, ending: str, floats: Tensor) -> Tensor:
    """The bytes of E4M3 floats. The kernels would read a NaN as 480."""
    codes = floats.view(torch.uint8)
    if codes.numel() and (codes | 128).max() == 255:
        raise module.error(ending, "holds NaN. Download it again, or use another release of the model")
    return codes


def _unpacked(words: Tensor, bits: int) -> Tensor:
    return unpack_bits(words, bits).flatten(-2)


def _awq(module: Module, settings: Quantization) -> Found:
    weight = module.take("qweight", None, None)
    (inputs, words), size = weight.shape, settings.group or weight.shape[0]
    zeros = module.take("qzeros", -(-inputs // size), words)
    scales = module.take("scales", zeros.shape[0], 8 * words, dtypes=FLOATS)

    def by_output(packed: Any) -> Tensor:
        return _unpacked(packed.read(), 4).unflatten(1, (-1, 8))[..., AWQ_PLACES].flatten(1).T

    def make() -> Blocks:
        return _integers(module, by_output(weight), scales.read().T, by_output(zeros), 4, size, None)

    yield f"{module.stem}weight", LazyTensor((8 * words, inputs), make)


def _gptq(module: Module, settings: Quantization) -> Found:
    bits, weight = settings.bits, module.take("qweight", None, None)
    inputs, outputs = weight.shape[0] * 32 // bits, weight.shape[1]
    size, groups = settings.group or inputs, module.take("g_idx", inputs) if module.has("g_idx") else None
    zeros = module.take("qzeros", -(-inputs // size), outputs * bits // 32)
    scales = module.take("scales", zeros.shape[0], outputs, dtypes=FLOATS)

    def make() -> Blocks:
        points = _unpacked(zeros.read(), bits).T + settings.zeros_less_one & 2**bits - 1
        own = groups and groups.read()
        own = own if own is not None and (settings.reordered or (own.diff() < 0).any()) else None
        return _integers(module, _unpacked(weight.read().T, bits), scales.read().T, points, bits, size, own)

    yield f"{module.stem}weight", LazyTensor((outputs, inputs), make)


def _packed(module: Module, settings: Quantization) -> Found:
    """compressed-tensors' own. Its codes and its zeros are stored raised by half their range."""
    weight = module.take("_packed", None, None, dtypes=(torch.int32, torch.uint8))
    if weight.dtype == torch.uint8 and module.has("_global_scale"):
        inverse = module.take("_global_scale", dtypes=FLOATS)
        yield _nvfp4(module, weight, inverse, torch.reciprocal)
        return
    if weight.dtype == torch.uint8:
        exponents = module.take("_scale", weight.shape[0], weight.shape[1] // 16, dtypes=(torch.uint8,))
        shape = weight.shape[0], 2 * weight.shape[1]
        yield module.stem, LazyTensor(shape, lambda: mxfp4(_unpacked(weight.read(), 4), exponents.read()))
        return
    outputs, inputs = module.take("_shape", 2, dtypes=(torch.int32, torch.int64)).read().tolist()
    bits = 4 if weight.shape[1] == -(-inputs // 8) else 8
    if weight.shape != (outputs, -(-inputs * bits // 32)):
        raise module.error(
            "_packed", f"has shape {list(weight.shape)}, which is not 4 or 8 bits of {[outputs, inputs]}"
        )
    yield _with_scales(module, lambda: _unpacked(weight.read(), bits)[:, :inputs], (outputs, inputs), bits)


def _modelopts_nvfp4(module: Module, settings: Quantization) -> Found:
    weight = module.take("", None, None, dtypes=(torch.uint8,))
    yield _nvfp4(module, weight, module.take("_scale_2", dtypes=FLOATS), torch.positive)


def _nvfp4(module: Module, weight: Any, whole: Any, as_factor: Callable[[Tensor], Tensor]) -> tuple[str, StoredTensor]:
    """4-bit floats, with an FP8 scale for each 16 inputs. `as_factor` makes the scale of the `whole` a multiplier."""
    outputs, inputs = weight.shape[0], 2 * weight.shape[1]
    scales = module.take("_scale", outputs, -(-inputs // NVFP4.group), dtypes=(torch.float8_e4m3fn,))
    if math.prod(whole.shape) != 1:
        raise module.error("", f"has a global scale of shape {list(whole.shape)}, which must be one number")

    def make() -> Blocks:
        blocks = -(-inputs // NVFP4.block)
        factors = _without_nan(module, "_scale", scales.read()).view(torch.int8)
        factors = functional.pad(factors, (0, blocks * NVFP4.block // NVFP4.group - factors.shape[1]))
        scale = as_factor(whole.read().float()).view(1, 1) / 2  # the levels are twice the floats
        return Blocks.of(NVFP4, _unpacked(weight.read(), 4), scales=scale.expand(outputs, blocks), factors=factors)

    return module.stem, LazyTensor((outputs, inputs), make)


def _with_scales(
    module: Module, codes: Callable[[], Tensor], shape: tuple[int, int], bits: int
) -> tuple[str, StoredTensor]:
    (outputs, inputs), scales = shape, module.take("_scale", dtypes=FLOATS)
    zeros = module.take("_zero_point", dtypes=(torch.int32, torch.int8)) if module.has("_zero_point") else None
    groups = module.take("_g_idx", inputs) if module.has("_g_idx") else None
    rows, count = scales.shape if len(scales.shape) == 2 else (math.prod(scales.shape), 1)
    if rows not in (1, outputs) or not count or inputs % count:
        raise module.error("_scale", f"has shape {list(scales.shape)}, which does not divide {[outputs, inputs]}")
    if zeros and zeros.shape != (scales.shape if zeros.dtype == torch.int8 else (-(-rows * bits // 32), count)):
        raise module.error("_zero_point", f"has shape {list(zeros.shape)}, which does not fit its scales")

    def make() -> Blocks:
        points = zeros and zeros.read()
        if points is not None:
            raised = (
                points.int() + 2 ** (bits - 1) if points.dtype == torch.int8 else _unpacked(points.T, bits).T[:rows]
            )
            points = raised.reshape(rows, count).expand(outputs, -1)
        each = scales.read().view(rows, count).expand(outputs, -1)
        return _integers(module, codes(), each, points, bits, inputs // count, groups and groups.read())

    return module.stem, LazyTensor(shape, make)


def _scaled(module: Module, settings: Quantization) -> Found:
    """A byte for each weight: int8 and E4M3 are kept, and E5M2 is widened."""
    if not module.has("") or module.stored[module.stem].dtype in FLOATS:  # its scale is then one that nothing reads
        return
    weight = module.take("", dtypes=(torch.int8, torch.float8_e4m3fn, torch.float8_e5m2))
    if weight.dtype == torch.int8 and len(weight.shape) == 2:
        yield _with_scales(module, lambda: weight.read().view(torch.uint8) ^ 128, weight.shape, 8)
        return
    ending = "_scale_inv" if module.has("_scale_inv") else "_scale"
    scales = module.take(ending, dtypes=(*FLOATS, torch.uint8, torch.float8_e8m0fnu))
    outputs, inputs = weight.shape[-2:]
    rows, columns = _tile_of(module, ending, scales.shape, weight.shape, settings.tile)
    grid, block = (-(-outputs // rows), -(-inputs // columns)), _block_for(columns, inputs)

    def make(index: int | None = None) -> Values:
        floats, each = weight.read(index), scales.read(index)
        each = each.view(torch.float8_e8m0fnu) if each.dtype == torch.uint8 else each  # a byte is then an exponent
        by_row = each.float().view(grid)[torch.arange(outputs) // rows]
        if floats.dtype == torch.float8_e5m2 or block < 16:
            return floats.float().mul_(by_row[:, torch.arange(inputs) // columns])
        by_block = by_row[:, torch.arange(0, inputs, block) // columns]
        return Blocks.of(fp8_form(block), _without_nan(module, "", floats), scales=by_block)

    yield module.stem, LazyTensor(weight.shape, make)


def _tile_of(
    module: Module, ending: str, scales: tuple[int, ...], weight: tuple[int, ...], stated: tuple[int, int] | None
) -> tuple[int, int]:
    """The rows and columns of an FP8 matrix that share a scale: all of them, the config's tile, or one row."""
    *stack, outputs, inputs = weight
    for rows, columns in filter(None, [(outputs, inputs), stated, (1, inputs)]):
        expected = *stack, -(-outputs // rows), -(-inputs // columns)
        if [size for size in scales if size != 1] == [size for size in expected if size != 1]:
            return rows, columns
    raise module.error(ending, f"has shape {list(scales)}, which does not fit weight_block_size")


def _mxfp4_stack(module: Module, settings: Quantization) -> Found:
    """gpt-oss's, whose gates and up-projections take turns."""
    codes = module.take("_blocks", None, None, None, 16, dtypes=(torch.uint8,))
    (count, outputs, blocks, _), (at, _, stack) = codes.shape, module.stem.rpartition(".")
    exponents = module.take("_scales", count, outputs, blocks, dtypes=(torch.uint8,))
    parts = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)

    def make(expert: int, rows: slice) -> Blocks:
        return mxfp4(_unpacked(codes.read(expert)[rows].flatten(1), 4), exponents.read(expert)[rows].contiguous())

    for expert in range(count):
        for first, part in enumerate(parts):
            own = partial(make, expert, slice(first, None, len(parts)))
            yield f"{at}.{expert}.{part}.weight", LazyTensor((outputs // len(parts), 32 * blocks), own)


READERS: dict[str, dict[str, Callable[[Module, Quantization], Found]]] = {  # by the ending that gives a module away
    "fp8": {"_scale_inv": _scaled, "_scale": _scaled},
    "awq": {"qweight": _awq},
    "gptq": {"qweight": _gptq},
    "compressed-tensors": {"_packed": _packed, "_scale": _scaled},
    "modelopt": {"_scale_2": _modelopts_nvfp4, "_scale": _scaled},
    "mxfp4": {"_blocks": _mxfp4_stack},
}
