"""How a checkpoint's weights are quantised, as its config says. What cannot be read is refused before a download."""

from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import NamedTuple

from latentserve.kernels.blocks import NVFP4, fp8_form
from latentserve.model.config import Config
from latentserve.model.errors import ModelError
from latentserve.model.spec import StoredBits

MODELOPT_FILE = "hf_quant_config.json"
SCALES = 0.375  # bits for each weight: about what a group's scale and offset add
FP8_BITS, NVFP4_BITS, MXFP4_BITS = 8 * fp8_form(128).bytes_per_weight, 8 * NVFP4.bytes_per_weight, 4.5
MODELOPT_BITS = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"), FP8_BITS),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), NVFP4_BITS),
}
EVERY_MODULE = "Linear"  # as a target
UNQUANTISED_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")


class Quantization(NamedTuple):
    method: str
    stored: StoredBits = StoredBits()
    bits: int = 0
    group: int | None = None  # inputs that share a scale, if not a whole row
    tile: tuple[int, int] | None = None  # the rows and columns that do, in fp8
    reordered: bool = False  # groups need not be neighbours
    zeros_less_one: bool = False


def read_quantization(folder: Path) -> Quantization | None:
    outer = Config.read(folder / "config.json")
    for config, name in product((outer, outer.section("text_config")), ("quantization_config", "quantization")):
        if config.get(name):
            settings = config.section(name)
            unnamed = "modelopt" if "quant_algo" in settings else "an unnamed method"
            if (method := str(settings.get("quant_method", unnamed))) not in METHODS:
                advice = f"latentserve reads {', '.join(METHODS)}. Use one of those, or a 16-bit release."
                raise ModelError(f"{config.path}: {name} says that the weights are quantised ({method}). {advice}")
            return METHODS[method](settings)
    beside = Config.read(folder / MODELOPT_FILE, optional=True)
    if not beside.values:
        return None
    return _modelopt(beside.section("quantization") if "quantization" in beside else beside)


def _stored(settings: Config, targets: dict[str, float]) -> StoredBits:
    """`targets` gives the bits of the modules that each name or pattern stands for."""
    if not targets:
        return StoredBits()
    by_bits = defaultdict[float, list[str]](list)
    for target, bits in targets.items():
        by_bits[bits].append(target)
    unquantised = tuple(name for key in UNQUANTISED_KEYS for name in _names(settings, key))
    modules = (unquantised, None), *((tuple(names), bits) for bits, names in by_bits.items())
    usual = targets.get(EVERY_MODULE)
    return StoredBits(experts=usual, layers=usual, modules=modules, fp8=by_bits.keys() == {FP8_BITS})


def _names(settings: Config, key: str, *default: str) -> list[str]:
    names = settings.get(key, list(default))
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise settings.error(key, "must list the names of modules")
    return names


def _tile(settings: Config, name: str) -> tuple[int, int] | None:
    if name not in settings:
        return None
    settings.numbers(name, 2)
    rows, columns = settings.integers(name)
    return rows, columns


def _group(settings: Config) -> int | None:
    return None if settings.get("group_size") == -1 else settings.integer("group_size")


def _fp8(settings: Config) -> Quantization:
    targets = {} if settings.get("fmt") == "e5m2" else {EVERY_MODULE: FP8_BITS}  # E5M2 is widened
    return Quantization("fp8", _stored(settings, targets), tile=_tile(settings, "weight_block_size"))


def _modelopt(settings: Config) -> Quantization:
    """NVIDIA's Model Optimizer. With no `quant_algo`, it quantised only the cache."""
    if settings.get("quant_algo") == "MIXED_PRECISION":
        if not (layers := settings.section("quantized_layers")).values:
            raise settings.error("quantized_layers", "must say how each module is quantised")
        schemes = {name: layers.section(name) for name in layers.values}
    else:
        schemes = {EVERY_MODULE: settings} if "quant_algo" in settings else {}
    targets = {name: MODELOPT_BITS[scheme.choice("quant_algo", *MODELOPT_BITS)] for name, scheme in schemes.items()}
    for name, scheme in schemes.items():
        if targets[name] == NVFP4_BITS:
            scheme.choice("group_size", NVFP4.group)
    return Quantization("modelopt", _stored(settings, targets), tile=(128, 128))


def _awq(settings: Config) -> Quantization:
    settings.with_overrides(version=str(settings.get("format", settings.get("version", "gemm"))).lower()).choice(
        "version", "gemm"
    )
    settings.choice("zero_point", True)
    stored = _stored(settings, {EVERY_MODULE: settings.choice("bits", 4) + SCALES})
    return Quantization("awq", stored, 4, _group(settings))


def _gptq(settings: Config) -> Quantization:
    settings.choice("is_marlin_format", False)
    settings.choice("pack_dtype", "int32")
    first = settings.choice("checkpoint_format" if "checkpoint_format" in settings else "format", "gptq", "gptq_v2")
    bits, reordered = settings.choice("bits", 4, 8, 2), settings.flag("desc_act")
    stored = _stored(settings, {EVERY_MODULE: max(bits, 4) + SCALES})
    return Quantization("gptq", stored, bits, _group(settings), None, reordered, first == "gptq")


def _compressed(settings: Config) -> Quantization:
    formats = [f"{name}-quantized" for name in ("pack", "int", "float", "naive", "mxfp4-pack", "nvfp4-pack")]
    settings.choice("format", *formats, "mixed-precision")
    settings.choice("transform_config", {})
    settings.section("sparsity_config").choice("format", "dense")
    groups, targets, tile = settings.section("config_groups"), dict[str, float](), None
    for group in map(groups.section, groups.values):
        weights = group.section("weights")
        targets |= dict.fromkeys(_names(group, "targets", EVERY_MODULE), _compressed_bits(weights))
        tile = tile or _tile(weights, "block_structure")
    return Quantization("compressed-tensors", _stored(settings, targets), tile=tile)


def _compressed_bits(weights: Config) -> float:
    if weights.choice("type", "int", "float") == "int":
        return weights.choice("num_bits", 4, 8) + SCALES
    if weights.choice("num_bits", 8, 4) == 8:
        return FP8_BITS
    return NVFP4_BITS if weights.choice("group_size", 32, NVFP4.group) == NVFP4.group else MXFP4_BITS


def _mxfp4(settings: Config) -> Quantization:
    return Quantization("mxfp4", StoredBits(experts=MXFP4_BITS))


def _gguf(settings: Config) -> Quantization:
    return Quantization("gguf", StoredBits(*map(settings.get, ("experts", "layers", "vocabulary"))))


METHODS = {
    "gguf": _gguf,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "fp8": _fp8,
}
