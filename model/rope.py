"""Rope's frequencies, read from a config, and the table of their cosines and sines."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from latentserve.kernels.operands import Rope
from latentserve.model.fields import Fields
from latentserve.model.portable_math import cos_and_sin, log, power

POSITIONS_AT_ONCE = 1024  # keeps the float64 scratch small
KNOWN_SETTINGS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "attention_factor"),
    *("original_max_position_embeddings", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    *("short_factor", "long_factor", "mrope_section", "mrope_interleaved", "low_freq_factor", "high_freq_factor"),
}


@dataclass(frozen=True)
class RopeConfig:
    frequencies: tuple[float, ...]  # [E / 2] radians for each position
    attention_factor: float  # on the cosines and sines
    score_gain: float  # on the softmax scale
    axes: tuple[int, ...] | None  # [E / 2] which of (t, h, w) each frequency reads, if positions may be 3-D
    interleaved: bool

    @classmethod
    def parse(cls, config: Fields, width: int, *, interleaved: bool) -> "RopeConfig":
        settings = rope_settings(config)
        kind = settings.choice("rope_type", "default", *STRETCHES, "mrope")
        for name in sorted(settings.values.keys() - KNOWN_SETTINGS):
            raise settings.refusal(name, "latentserve does not know that rope setting")
        frequencies, attention_factor, score_gain = plain_frequencies(settings, width), 1.0, 1.0
        if kind in STRETCHES:
            context = config.integer("max_position_embeddings")
            trained = settings.integer("original_max_position_embeddings", context, least=2)
            factor = settings.number("factor", context / trained)
            frequencies, implied_factor = STRETCHES[kind](settings, frequencies, factor, trained)
            attention_factor = settings.number("attention_factor", implied_factor)
            if settings.get("mscale_all_dim"):
                score_gain = power(_mscale(factor, settings.number("mscale_all_dim")), 2)
        return cls(tuple(frequencies), attention_factor, score_gain, _axes(settings, width // 2), interleaved)


class RopeTable:
    """Rows are worked out only as far as they are needed. The rest is address space, which costs a CPU nothing."""

    def __init__(self, config: RopeConfig, max_positions: int, device: torch.device) -> None:
        pairs = len(config.frequencies)
        axes = torch.tensor(config.axes or [0] * pairs, dtype=torch.int32, device=device)
        self.config, self.filled = config, 0
        with torch.inference_mode(False):  # or it could not be added to outside that mode
            self.rope = Rope(torch.empty(max_positions, 2, pairs, device=device), axes, config.interleaved)

    def cover(self, positions: int) -> None:
        """Make the table hold at least so many positions."""
        frequencies, table = np.array(self.config.frequencies), self.rope.table
        while self.filled < min(positions, len(table)):
            first, self.filled = self.filled, min(self.filled + POSITIONS_AT_ONCE, len(table))
            turns = np.stack(cos_and_sin(np.arange(first, self.filled)[:, None] * frequencies), 1)
            table[first : self.filled] = torch.from_numpy(turns * self.config.attention_factor)


def rope_settings(config: Fields) -> Fields:
    """The rope settings in one place, however the config spells them."""
    inner = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    outer = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
    values = {name: config.get(name) for name in outer} | {"rope_type": inner.get("type")} | inner.values
    if "original_max_position_embeddings" in config:  # the one setting where transformers lets the outer value win
        values["original_max_position_embeddings"] = config.get("original_max_position_embeddings")
    settings = Fields(config.path, values)
    settings.choice("partial_rotary_factor", 1.0)
    return settings


def context_length(config: Fields) -> int:
    """YaRN stretches the trained context by its factor, even if `max_position_embeddings` was not raised to match."""
    stated, settings = config.integer("max_position_embeddings"), rope_settings(config)
    if settings.get("rope_type") != "yarn":
        return stated
    return max(stated, int(settings.integer("original_max_position_embeddings", stated) * settings.number("factor", 1)))


def rope_theta(settings: Fields) -> float:
    theta = settings.number("rope_theta", 10_000.0)
    if theta <= 1:
        raise settings.refusal("rope_theta", "must be above 1")
    return theta


def plain_frequencies(settings: Fields, width: int) -> list[float]:
    """Fastest first."""
    return [power(rope_theta(settings), -2 * pair / width) for pair in range(width // 2)]


def _mscale(factor: float, weight: float = 1.0) -> float:
    return 0.1 * weight * log(max(factor, 1.0)) + 1


def _yarn(settings: Fields, frequencies: list[float], factor: float, trained: int) -> tuple[list[float], float]:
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


def _longrope(settings: Fields, frequencies: list[float], factor: float, trained: int) -> tuple[list[float], float]:
    """Slow each frequency by a factor of its own."""
    slowdowns = settings.numbers("short_factor", len(frequencies))
    if settings.numbers("long_factor", len(frequencies)) != slowdowns:
        raise settings.refusal("long_factor", "must equal short_factor, or logits would change as a sequence grows")
    stretched = [plain / slowdown for plain, slowdown in zip(frequencies, slowdowns, strict=True)]
    return stretched, math.sqrt(1 + log(max(factor, 1.0), trained))


def _llama3(settings: Fields, frequencies: list[float], factor: float, trained: int) -> tuple[list[float], float]:
    """As YaRN, with a blend that is linear in the turns that a pair makes over the trained context."""
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    kept = (min(max((trained * plain / (2 * math.pi) - low) / (high - low or 1e-9), 0), 1) for plain in frequencies)
    return [plain * (share + (1 - share) / factor) for plain, share in zip(frequencies, kept, strict=True)], 1.0


STRETCHES = {"yarn": _yarn, "longrope": _longrope, "llama3": _llama3}


def _axes(settings: Fields, pairs: int) -> tuple[int, ...] | None:
    if "mrope_section" not in settings:
        return None
    sizes = settings.get("mrope_section")
    well_formed = isinstance(sizes, list) and len(sizes) == 3 and all(type(n) is int and n >= 0 for n in sizes)
    if not well_formed or sum(sizes) != pairs:
        raise settings.refusal("mrope_section", f"must be three counts that add up to the {pairs} rope frequencies")
    if settings.flag("mrope_interleaved"):  # t, h, w in turn, with t in the place of an axis that has run out
        return tuple(pair % 3 if pair // 3 < sizes[pair % 3] else 0 for pair in range(pairs))
    return tuple(axis for axis, size in enumerate(sizes) for _ in range(size))
