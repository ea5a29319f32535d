"""How a checkpoint's weights are quantised, as its config says. What cannot be read is refused before a download."""

from itertools import product
from pathlib import Path
from typing import NamedTuple

from latentserve.model.fields import Fields, ModelError
from latentserve.model.spec import StoredBits

SCALES = 0.375  # bits for each weight: about what a group's scale and offset add


class Quantization(NamedTuple):
    method: str
    stored: StoredBits = StoredBits()
    bits: int = 0
    group: int | None = None  # inputs that share a scale, if not a whole row
    tile: tuple[int, int] | None = None  # the rows and columns that do, in fp8
    reordered: bool = False  # groups need not be neighbours
    zeros_less_one: bool = False


def read_quantization(folder: Path) -> Quantization | None:
    outer = Fields.read(folder / "config.json")
    for config, name in product((outer, outer.section("text_config")), ("quantization_config", "quantization")):
        if config.get(name):
            settings = config.section(name)
            if (method := str(settings.get("quant_method", "an unnamed method"))) not in METHODS:
                advice = f"latentserve reads {', '.join(METHODS)}. Use one of those, or a 16-bit release."
                raise ModelError(f"{config.path}: {name} says that the weights are quantised ({method}). {advice}")
            return METHODS[method](settings)
    return None


def _in_layers(bits: float) -> StoredBits:
    return StoredBits(experts=bits + SCALES, layers=bits + SCALES)


def _tile(settings: Fields, name: str) -> tuple[int, int] | None:
    if name not in settings:
        return None
    settings.numbers(name, 2)
    rows, columns = settings.integers(name)
    return rows, columns


def _group(settings: Fields) -> int | None:
    return None if settings.get("group_size") == -1 else settings.integer("group_size")


def _fp8(settings: Fields) -> Quantization:
    return Quantization("fp8", tile=_tile(settings, "weight_block_size"))


def _awq(settings: Fields) -> Quantization:
    settings.fixing(version=str(settings.get("format", settings.get("version", "gemm"))).lower()).choice(
        "version", "gemm"
    )
    settings.choice("zero_point", True)
    return Quantization("awq", _in_layers(settings.choice("bits", 4)), 4, _group(settings))


def _gptq(settings: Fields) -> Quantization:
    settings.choice("is_marlin_format", False)
    settings.choice("pack_dtype", "int32")
    first = settings.choice("checkpoint_format" if "checkpoint_format" in settings else "format", "gptq", "gptq_v2")
    bits, reordered = settings.choice("bits", 4, 8, 2), settings.flag("desc_act")
    return Quantization("gptq", _in_layers(max(bits, 4)), bits, _group(settings), None, reordered, first == "gptq")


def _compressed(settings: Fields) -> Quantization:
    formats = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp4-pack-quantized"
    settings.choice("format", *formats, "mixed-precision")
    settings.choice("transform_config", {})
    settings.section("sparsity_config").choice("format", "dense")
    groups, bits, tile = settings.section("config_groups"), 0, None
    for group in map(groups.section, groups.values):
        format, weights = group.get("format", settings.get("format")), group.section("weights")
        widened = format != formats[-1] and weights.choice("type", "int", "float") == "float"
        bits = max(bits, 2 * weights.choice("num_bits", 8) if widened else weights.choice("num_bits", 4, 8))
        tile = tile or _tile(weights, "block_structure")
    return Quantization("compressed-tensors", _in_layers(bits) if 0 < bits < 16 else StoredBits(), tile=tile)


def _mxfp4(settings: Fields) -> Quantization:
    return Quantization("mxfp4", StoredBits(experts=4.5))


def _gguf(settings: Fields) -> Quantization:
    return Quantization("gguf", StoredBits(*(settings.get(name) for name in StoredBits._fields)))


METHODS = {"gguf": _gguf, "awq": _awq, "gptq": _gptq, "compressed-tensors": _compressed, "mxfp4": _mxfp4, "fp8": _fp8}
