"""Reading a checkpoint's `quantization_config`, so that a format we lack is refused before its weights download."""

from collections import defaultdict
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import NamedTuple

from latentserve.kernels.blocks import NVFP4, fp8_form
from latentserve.model.config import Config
from latentserve.model.errors import ModelError
from latentserve.model.spec import StoredBits

MODELOPT_FILE = "hf_quant_config.json"  # this file may be the only sign that a checkpoint is quantised
SCALE_BITS = 0.375  # about what a group's scale and zero point add to each weight
FP8_BITS = 8 * fp8_form(128).bytes_per_weight
NVFP4_BITS = 8 * NVFP4.bytes_per_weight
MXFP4_BITS = 4.5
MODELOPT_BITS = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"), FP8_BITS),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), NVFP4_BITS),
}
ALL_LINEAR = "Linear"  # the target that means every linear module
UNQUANTIZED_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")


class QuantizationConfig(NamedTuple):
    """What `checkpoints.py` needs to read a checkpoint's weights, and `sizes.py` to size them."""

    method: str
    stored: StoredBits = StoredBits()
    bits: int = 0  # of an AWQ or GPTQ code
    group_size: int | None = None  # the inputs that share a scale, if not a whole row
    block_size: tuple[int, int] | None = None  # the rows and columns that share a scale in FP8
    act_order: bool = False  # a GPTQ group's inputs need not be neighbours
    zeros_less_one: bool = False  # GPTQ's first format stores each zero point minus 1


def read_quantization(folder: Path) -> QuantizationConfig | None:
    """Return how the checkpoint in a folder is quantised, or None if it is not."""
    outer = Config.read(folder / "config.json")
    for config, name in product((outer, outer.section("text_config")), ("quantization_config", "quantization")):
        if not config.get(name):
            continue
        settings = config.section(name)
        method = str(settings.get("quant_method", "modelopt" if "quant_algo" in settings else "an unnamed method"))
        if method not in METHODS:
            advice = f"latentserve reads {', '.join(METHODS)}. Use one of those, or a 16-bit release."
            raise ModelError(f"{config.path}: {name} says that the weights are quantised ({method}). {advice}")
        return METHODS[method](settings)
    modelopt = Config.read(folder / MODELOPT_FILE, optional=True)
    if not modelopt.values:
        return None
    return _modelopt(modelopt.section("quantization") if "quantization" in modelopt else modelopt)


def _fp8(settings: Config) -> QuantizationConfig:
    targets = {} if settings.get("fmt") == "e5m2" else {ALL_LINEAR: FP8_BITS}  # E5M2 is dequantised as it loads
    stored = _stored_bits(settings, targets)
    return QuantizationConfig("fp8", stored, block_size=_block_size(settings, "weight_block_size"))


def _modelopt(settings: Config) -> QuantizationConfig:
    """NVIDIA's Model Optimizer. With no `quant_algo`, it quantised only the KV cache."""
    if settings.get("quant_algo") == "MIXED_PRECISION":
        layers = settings.section("quantized_layers")
        if not layers.values:
            raise settings.error("quantized_layers", "must say how each module is quantised")
        schemes = {name: layers.section(name) for name in layers.values}
    else:
        schemes = {ALL_LINEAR: settings} if "quant_algo" in settings else {}
    targets = {name: MODELOPT_BITS[scheme.choice("quant_algo", *MODELOPT_BITS)] for name, scheme in schemes.items()}
    for name, scheme in schemes.items():
        if targets[name] == NVFP4_BITS:
            scheme.expect("group_size", NVFP4.group)
    return QuantizationConfig("modelopt", _stored_bits(settings, targets), block_size=(128, 128))


def _awq(settings: Config) -> QuantizationConfig:
    version = str(settings.get("format", settings.get("version", "gemm"))).lower()
    settings.with_overrides(version=version).expect("version", "gemm")
    settings.expect("zero_point", True)
    stored = _stored_bits(settings, {ALL_LINEAR: settings.choice("bits", 4) + SCALE_BITS})
    return QuantizationConfig("awq", stored, bits=4, group_size=_group_size(settings))


def _gptq(settings: Config) -> QuantizationConfig:
    settings.expect("is_marlin_format", False)
    settings.expect("pack_dtype", "int32")
    checkpoint_format = settings.choice(settings.first_given("checkpoint_format", "format"), "gptq", "gptq_v2")
    bits = settings.choice("bits", 4, 8, 2)
    return QuantizationConfig(
        "gptq",
        _stored_bits(settings, {ALL_LINEAR: max(bits, 4) + SCALE_BITS}),  # 2-bit codes are held in 4
        bits=bits,
        group_size=_group_size(settings),
        act_order=settings.flag("desc_act"),
        zeros_less_one=checkpoint_format == "gptq",
    )


def _compressed_tensors(settings: Config) -> QuantizationConfig:
    formats = [f"{name}-quantized" for name in ("pack", "int", "float", "naive", "mxfp4-pack", "nvfp4-pack")]
    settings.expect("format", *formats, "mixed-precision")
    settings.expect("transform_config", {})
    settings.section("sparsity_config").expect("format", "dense")
    groups = settings.section("config_groups")
    targets: dict[str, float] = {}
    block_size = None
    for group in map(groups.section, groups.values):
        weights = group.section("weights")
        targets |= dict.fromkeys(_module_names(group, "targets", ALL_LINEAR), _compressed_tensors_bits(weights))
        block_size = block_size or _block_size(weights, "block_structure")
    return QuantizationConfig("compressed-tensors", _stored_bits(settings, targets), block_size=block_size)


def _compressed_tensors_bits(weights: Config) -> float:
    if weights.choice("type", "int", "float") == "int":
        return weights.choice("num_bits", 4, 8) + SCALE_BITS
    if weights.choice("num_bits", 8, 4) == 8:
        return FP8_BITS
    return NVFP4_BITS if weights.choice("group_size", 32, NVFP4.group) == NVFP4.group else MXFP4_BITS


def _mxfp4(settings: Config) -> QuantizationConfig:
    return QuantizationConfig("mxfp4", StoredBits(experts=MXFP4_BITS))


def _gguf(settings: Config) -> QuantizationConfig:
    """Read back what `gguf/metadata.py` wrote."""
    return QuantizationConfig("gguf", StoredBits(*map(settings.get, ("experts", "layers", "vocabulary"))))


METHODS: dict[str, Callable[[Config], QuantizationConfig]] = {  # by `quant_method`
    "gguf": _gguf,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "fp8": _fp8,
}


def _stored_bits(settings: Config, targets: dict[str, float]) -> StoredBits:
    """Combine the modules that the config leaves out with `targets`, the bits for each module name or pattern."""
    if not targets:
        return StoredBits()
    targets_by_bits = defaultdict[float, list[str]](list)
    for target, bits in targets.items():
        targets_by_bits[bits].append(target)
    unquantized = tuple(name for key in UNQUANTIZED_KEYS for name in _module_names(settings, key))
    return StoredBits(
        experts=targets.get(ALL_LINEAR),
        layers=targets.get(ALL_LINEAR),
        modules=((unquantized, None), *((tuple(names), bits) for bits, names in targets_by_bits.items())),
        fp8=targets_by_bits.keys() == {FP8_BITS},
    )


def _module_names(settings: Config, key: str, *default: str) -> list[str]:
    names = settings.get(key, list(default))
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise settings.error(key, "must list the names of modules")
    return names


def _block_size(settings: Config, key: str) -> tuple[int, int] | None:
    if key not in settings:
        return None
    settings.numbers(key, 2)  # to check that there are two, above 0
    rows, columns = settings.integers(key)
    return rows, columns


def _group_size(settings: Config) -> int | None:
    return None if settings.get("group_size") == -1 else settings.integer("group_size")
