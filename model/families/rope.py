"""RoPE's frequencies from a config, under each kind of scaling: YaRN, LongRoPE, Llama 3, linear and proportional."""

import math
from collections.abc import Callable

from latentserve.model.config import Config
from latentserve.model.portable_math import log, power
from latentserve.model.spec import FULL_ATTENTION, SLIDING_ATTENTION, QueryScalingSpec, RopeSpec

SERVED_CONTEXT = "max_model_len"  # not a checkpoint's field: `read_model_spec` adds it to the config
TRAINED_CONTEXT = "original_max_position_embeddings"
# These may stand at the top of a config, as well as among its RoPE parameters.
OUTER_SETTINGS = (
    "rope_theta",
    "partial_rotary_factor",
    "mrope_section",
    "mrope_interleaved",
    "max_position_embeddings",
    SERVED_CONTEXT,
)
KNOWN_SETTINGS = {
    *(*OUTER_SETTINGS, TRAINED_CONTEXT, "rope_type", "type", "factor", "attention_factor"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    *("short_factor", "long_factor", "low_freq_factor", "high_freq_factor"),
}


def rope_settings(config: Config, layer_type: str = FULL_ATTENTION) -> Config:
    """Gather the RoPE settings of one type of layer in one object, however the config spells them."""
    inner = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    if layer_type in inner:
        inner = inner.section(layer_type)
    values = {name: config.get(name) for name in OUTER_SETTINGS}
    values["rope_type"] = inner.get("type")
    values[TRAINED_CONTEXT] = config.get("max_position_embeddings")
    values |= inner.values
    if TRAINED_CONTEXT in config:  # the one setting where transformers lets the outer value win
        values[TRAINED_CONTEXT] = config.get(TRAINED_CONTEXT)
    return Config(config.path, values)


def with_rope(config: Config, **changes: object) -> Config:
    """Return the config with these RoPE settings changed. None removes one."""
    values = {name: value for name, value in (rope_settings(config).values | changes).items() if value is not None}
    return config.with_overrides(rope_scaling=None, partial_rotary_factor=None, rope_parameters=values)


def with_local_rope(config: Config, theta: float) -> Config:
    """Give the sliding-window layers plain RoPE, in an older config whose settings are only for the other layers."""
    if SLIDING_ATTENTION in config.section("rope_parameters"):
        return config
    by_layer_type = {FULL_ATTENTION: rope_settings(config).values, SLIDING_ATTENTION: {"rope_theta": theta}}
    return config.with_overrides(rope_scaling=None, rope_parameters=by_layer_type)


def take_query_scaling(config: Config) -> tuple[Config, QueryScalingSpec | None]:
    """Return the config without `llama_4_scaling_beta`, which is no part of RoPE, and the scaling that it asks for."""
    name = "llama_4_scaling_beta"
    settings = rope_settings(config)
    period = settings.integer(TRAINED_CONTEXT)
    scaling = QueryScalingSpec(settings.number(name), period) if settings.get(name) else None
    return with_rope(config, **{name: None}), scaling


def read_rope(settings: Config, width: int, *, interleaved: bool = False, may_be_partial: bool = False) -> RopeSpec:
    """Read the RoPE of keys that are `width` wide, from the result of `rope_settings`."""
    rope_type = settings.choice("rope_type", "default", *SCALINGS, "mrope")
    if unknown := settings.values.keys() - KNOWN_SETTINGS:
        raise settings.error(min(unknown), "latentserve does not know that rope setting")
    if rope_type != "proportional":  # that type keeps the whole width, and gives unrotated pairs a frequency of 0
        fraction = settings.number("partial_rotary_factor", 1)
        width = int(width * min(fraction, 1))
        if fraction > 1 or width % 2 or not width or (fraction != 1 and not may_be_partial):
            raise settings.error("partial_rotary_factor", "this family cannot turn that share of a key")
    frequencies = unscaled_frequencies(settings, width)
    attention_factor = 1.0
    if rope_type in SCALINGS:
        trained = settings.integer(TRAINED_CONTEXT, least=2)
        frequencies, implied_factor = SCALINGS[rope_type](settings, frequencies, _scaling_factor(settings), trained)
        attention_factor = settings.number("attention_factor", implied_factor)
    return RopeSpec(tuple(frequencies), attention_factor, _mrope_axes(settings, width // 2), interleaved)


def mla_softmax_gain(settings: Config) -> float:
    """Return what RoPE scaling multiplies MLA's softmax scale by: DeepSeek's mscale, squared."""
    if settings.get("rope_type") not in SCALINGS or not settings.get("mscale_all_dim"):
        return 1.0
    return power(_mscale(_scaling_factor(settings), settings.number("mscale_all_dim")), 2)


def context_length(config: Config) -> int:
    """Return the most positions that the model can have."""
    stated = config.integer("max_position_embeddings")
    settings = rope_settings(config)
    if settings.get("rope_type") == "longrope" and _uses_short_factors(settings):
        return settings.integer(TRAINED_CONTEXT)
    if settings.get("rope_type") == "yarn":  # it stretches the context even if the stated one was not raised to match
        return max(stated, int(settings.integer(TRAINED_CONTEXT) * settings.number("factor", 1)))
    return stated


def rope_theta(settings: Config) -> float:
    theta = settings.number("rope_theta", 10_000.0)
    if theta <= 1:
        raise settings.error("rope_theta", "must be above 1")
    return theta


def unscaled_frequencies(settings: Config, width: int) -> list[float]:
    """Return plain RoPE's frequency for each pair, fastest first."""
    return [power(rope_theta(settings), -2 * pair / width) for pair in range(width // 2)]


def _scaling_factor(settings: Config) -> float:
    implied = settings.integer("max_position_embeddings") / settings.integer(TRAINED_CONTEXT)
    return settings.number("factor", implied)


def _mscale(factor: float, weight: float = 1.0) -> float:
    return 0.1 * weight * log(max(factor, 1.0)) + 1


def _clamp_to_unit(value: float) -> float:
    return min(max(value, 0), 1)


def _yarn(settings: Config, frequencies: list[float], factor: float, trained: int) -> tuple[list[float], float]:
    """Keep the fast frequencies, divide the slow ones by `factor`, and ramp between the two."""

    def pair_with(rotations: float) -> float:
        """Return the index of the pair that makes this many rotations over the trained context."""
        return len(frequencies) * log(trained / (2 * math.pi * rotations), rope_theta(settings))

    low = pair_with(settings.number("beta_fast", 32))
    high = pair_with(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * len(frequencies) - 1)
    scaled = []
    for pair, frequency in enumerate(frequencies):
        ramp = _clamp_to_unit((pair - low) / (high - low or 0.001))
        scaled.append(frequency * (1 - ramp + ramp / factor))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return scaled, _mscale(factor, settings.number("mscale")) / _mscale(factor, settings.number("mscale_all_dim"))
    return scaled, _mscale(factor)


def _longrope(settings: Config, frequencies: list[float], factor: float, trained: int) -> tuple[list[float], float]:
    """Divide each frequency by a factor of its own."""
    divisors = settings.numbers("short_factor" if _uses_short_factors(settings) else "long_factor", len(frequencies))
    scaled = [frequency / divisor for frequency, divisor in zip(frequencies, divisors, strict=True)]
    return scaled, math.sqrt(1 + log(max(factor, 1.0), trained))


def _uses_short_factors(settings: Config) -> bool:
    """Return whether LongRoPE uses its short factors.

    transformers switches factors as a sequence grows. Here `max_model_len` chooses once, so logits are stable.
    """
    trained = settings.integer(TRAINED_CONTEXT, least=2)
    factors_differ = settings.get("short_factor") != settings.get("long_factor")
    return factors_differ and settings.get(SERVED_CONTEXT, math.inf) <= trained


def _llama3(settings: Config, frequencies: list[float], factor: float, trained: int) -> tuple[list[float], float]:
    """Scale as YaRN does, with a ramp that is linear in the rotations that a pair makes over the trained context."""
    low = settings.number("low_freq_factor")
    high = settings.number("high_freq_factor")
    scaled = []
    for frequency in frequencies:
        rotations = trained * frequency / (2 * math.pi)
        kept = _clamp_to_unit((rotations - low) / (high - low or 1e-9))
        scaled.append(frequency * (kept + (1 - kept) / factor))
    return scaled, 1.0


def _linear(settings: Config, frequencies: list[float], factor: float, trained: int) -> tuple[list[float], float]:
    return [frequency / factor for frequency in frequencies], 1.0


def _proportional(settings: Config, frequencies: list[float], _: float, trained: int) -> tuple[list[float], float]:
    """Gemma 4's partial RoPE, in which the slow pairs do not rotate at all."""
    rotating = int(settings.number("partial_rotary_factor", 1) * len(frequencies))
    factor = settings.number("factor", 1)
    return [frequency / factor if pair < rotating else 0.0 for pair, frequency in enumerate(frequencies)], 1.0


# From the settings, the unscaled frequencies, the factor and the trained context, each gives the scaled frequencies and
# the attention factor that they imply.
SCALINGS: dict[str, Callable[[Config, list[float], float, int], tuple[list[float], float]]] = {
    "yarn": _yarn,
    "longrope": _longrope,
    "llama3": _llama3,
    "linear": _linear,
    "proportional": _proportional,
}


def _mrope_axes(settings: Config, pairs: int) -> tuple[int, ...] | None:
    """Return which of a position's (t, h, w) each pair reads, if the model has M-RoPE."""
    if "mrope_section" not in settings:
        return None
    sizes = settings.get("mrope_section")
    well_formed = isinstance(sizes, list) and len(sizes) == 3 and all(type(n) is int and n >= 0 for n in sizes)
    if not well_formed or sum(sizes) != pairs:
        raise settings.error("mrope_section", f"must be three counts that add up to the {pairs} rope frequencies")
    if settings.flag("mrope_interleaved"):  # t, h, w in rotation, with t in the place of an axis that has run out
        return tuple(pair % 3 if pair // 3 < sizes[pair % 3] else 0 for pair in range(pairs))
    return tuple(axis for axis, size in enumerate(sizes) for _ in range(size))
