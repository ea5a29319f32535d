"""Rope's frequencies, as a config gives them."""

import math

from latentserve.model.config import Config
from latentserve.model.portable_math import log, power
from latentserve.model.spec import QueryGrowth, RopeSpec

SERVED_CONTEXT = "max_model_len"  # which `describe` adds to a config
FULL, SLIDING = "full_attention", "sliding_attention"
OUTER_SETTINGS = (
    "rope_theta",
    "partial_rotary_factor",
    "mrope_section",
    "mrope_interleaved",
    "max_position_embeddings",
)
KNOWN_SETTINGS = {
    *(*OUTER_SETTINGS, SERVED_CONTEXT, "rope_type", "type", "factor", "attention_factor"),
    *("original_max_position_embeddings", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    *("short_factor", "long_factor", "low_freq_factor", "high_freq_factor"),
}


def rope_settings(config: Config, layer_type: str = FULL) -> Config:
    """The rope settings of one type of layer in one place, however the config spells them."""
    inner = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    inner = inner.section(layer_type) if layer_type in inner else inner
    values = {name: config.get(name) for name in (*OUTER_SETTINGS, SERVED_CONTEXT)} | {"rope_type": inner.get("type")}
    values |= {"original_max_position_embeddings": config.get("max_position_embeddings")} | inner.values
    if "original_max_position_embeddings" in config:  # the one setting where transformers lets the outer value win
        values["original_max_position_embeddings"] = config.get("original_max_position_embeddings")
    return Config(config.path, values)


def with_rope(config: Config, **changes: object) -> Config:
    """The same config, but for these rope settings. None takes one out."""
    values = {name: value for name, value in (rope_settings(config).values | changes).items() if value is not None}
    return config.fixing(rope_scaling=None, partial_rotary_factor=None, rope_parameters=values)


def with_local_rope(config: Config, theta: float) -> Config:
    """In an older config, `rope_scaling` and `rope_theta` are for the layers with no window."""
    if SLIDING in config.section("rope_parameters"):
        return config
    both = {FULL: rope_settings(config).values, SLIDING: {"rope_theta": theta}}
    return config.fixing(rope_scaling=None, rope_parameters=both)


def without_query_growth(config: Config) -> tuple[Config, QueryGrowth | None]:
    settings, name = rope_settings(config), "llama_4_scaling_beta"
    period = settings.integer("original_max_position_embeddings")
    return with_rope(config, **{name: None}), QueryGrowth(settings.number(name), period) if settings.get(name) else None


def read_rope(settings: Config, width: int, *, interleaved: bool = False, may_be_partial: bool = False) -> RopeSpec:
    kind = settings.choice("rope_type", "default", *STRETCHES, "mrope")
    for name in sorted(settings.values.keys() - KNOWN_SETTINGS):
        raise settings.refusal(name, "latentserve does not know that rope setting")
    if kind != "proportional":
        share = settings.number("partial_rotary_factor", 1)
        if share > 1 or (width := int(width * share)) % 2 or not width or not (may_be_partial or share == 1):
            raise settings.refusal("partial_rotary_factor", "this family cannot turn that share of a key")
    frequencies, attention_factor = plain_frequencies(settings, width), 1.0
    if kind in STRETCHES:
        trained = settings.integer("original_max_position_embeddings", least=2)
        frequencies, implied_factor = STRETCHES[kind](settings, frequencies, _factor(settings), trained)
        attention_factor = settings.number("attention_factor", implied_factor)
    return RopeSpec(tuple(frequencies), attention_factor, _axes(settings, width // 2), interleaved)


def score_gain(settings: Config) -> float:
    """What a stretched rope adds to the scale of MLA's scores."""
    if settings.get("rope_type") not in STRETCHES or not settings.get("mscale_all_dim"):
        return 1.0
    return power(_mscale(_factor(settings), settings.number("mscale_all_dim")), 2)


def context_length(config: Config) -> int:
    """YaRN stretches the trained context by its factor, even if `max_position_embeddings` was not raised to match."""
    stated, settings = config.integer("max_position_embeddings"), rope_settings(config)
    if settings.get("rope_type") == "longrope" and _stays_short(settings):
        return settings.integer("original_max_position_embeddings")
    if settings.get("rope_type") == "yarn":
        return max(stated, int(settings.integer("original_max_position_embeddings") * settings.number("factor", 1)))
    return stated


def _factor(settings: Config) -> float:
    stretch = settings.integer("max_position_embeddings") / settings.integer("original_max_position_embeddings")
    return settings.number("factor", stretch)


def rope_theta(settings: Config) -> float:
    theta = settings.number("rope_theta", 10_000.0)
    if theta <= 1:
        raise settings.refusal("rope_theta", "must be above 1")
    return theta


def plain_frequencies(settings: Config, width: int) -> list[float]:
    """Fastest first."""
    return [power(rope_theta(settings), -2 * pair / width) for pair in range(width // 2)]


def _mscale(factor: float, weight: float = 1.0) -> float:
    return 0.1 * weight * log(max(factor, 1.0)) + 1


def _yarn(settings: Config, frequencies: list[float], factor: float, trained: int) -> tuple[list[float], float]:
    """Keep the fast frequencies, slow the slow ones by `factor`, and blend those between."""

    def pair_that_turns(times: float) -> float:
        return len(frequencies) * log(trained / (2 * math.pi * times), rope_theta(settings))

    first, last = pair_that_turns(settings.number("beta_fast", 32)), pair_that_turns(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(frequencies) - 1)
    blends = (min(max((pair - first) / (last - first or 0.001), 0), 1) for pair in range(len(frequencies)))
    stretched = [plain * (1 - blend + blend / factor) for plain, blend in zip(frequencies, blends, strict=True)]
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        over, under = (_mscale(factor, settings.number(name)) for name in ("mscale", "mscale_all_dim"))
        return stretched, over / under
    return stretched, _mscale(factor)


def _longrope(settings: Config, frequencies: list[float], factor: float, trained: int) -> tuple[list[float], float]:
    """Slow each frequency by a factor of its own."""
    slowdowns = settings.numbers("short_factor" if _stays_short(settings) else "long_factor", len(frequencies))
    stretched = [plain / slowdown for plain, slowdown in zip(frequencies, slowdowns, strict=True)]
    return stretched, math.sqrt(1 + log(max(factor, 1.0), trained))


def _llama3(settings: Config, frequencies: list[float], factor: float, trained: int) -> tuple[list[float], float]:
    """As YaRN, with a blend that is linear in the turns that a pair makes over the trained context."""
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    kept = (min(max((trained * plain / (2 * math.pi) - low) / (high - low or 1e-9), 0), 1) for plain in frequencies)
    return [plain * (share + (1 - share) / factor) for plain, share in zip(frequencies, kept, strict=True)], 1.0


def _stays_short(settings: Config) -> bool:
    """transformers changes its factors as a sequence grows. Here the context chooses once, so no logit ever changes."""
    trained = settings.integer("original_max_position_embeddings", least=2)
    differ = settings.get("short_factor") != settings.get("long_factor")
    return differ and settings.get(SERVED_CONTEXT, math.inf) <= trained


def _linear(settings: Config, frequencies: list[float], factor: float, trained: int) -> tuple[list[float], float]:
    return [plain / factor for plain in frequencies], 1.0


def _proportional(settings: Config, frequencies: list[float], _: float, trained: int) -> tuple[list[float], float]:
    """The slow pairs stand still."""
    turning, factor = int(settings.number("partial_rotary_factor", 1) * len(frequencies)), settings.number("factor", 1)
    return [plain / factor if pair < turning else 0.0 for pair, plain in enumerate(frequencies)], 1.0


STRETCHES = {"yarn": _yarn, "longrope": _longrope, "llama3": _llama3, "linear": _linear, "proportional": _proportional}


def _axes(settings: Config, pairs: int) -> tuple[int, ...] | None:
    if "mrope_section" not in settings:
        return None
    sizes = settings.get("mrope_section")
    well_formed = isinstance(sizes, list) and len(sizes) == 3 and all(type(n) is int and n >= 0 for n in sizes)
    if not well_formed or sum(sizes) != pairs:
        raise settings.refusal("mrope_section", f"must be three counts that add up to the {pairs} rope frequencies")
    if settings.flag("mrope_interleaved"):  # t, h, w in turn, with t in the place of an axis that has run out
        return tuple(pair % 3 if pair // 3 < sizes[pair % 3] else 0 for pair in range(pairs))
    return tuple(axis for axis, size in enumerate(sizes) for _ in range(size))
