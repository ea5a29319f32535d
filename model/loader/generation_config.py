"""Reading the default sampling parameters that a checkpoint recommends in its generation_config.json."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from latentserve.model.config import Config

FLOAT_OPTIONS = ("temperature", "top_p", "min_p", "repetition_penalty")  # these mean the same here as in transformers
SUPPRESSING_BIAS = -100.0


def read_sampling_defaults(folder: Path, ranges: Mapping[str, tuple[float, float]]) -> dict[str, Any]:
    """Read generation_config.json. `ranges` has the lowest and the highest value of each sampling option."""
    config = Config.read(folder / "generation_config.json", optional=True)
    defaults = {name: config.get(name) for name in FLOAT_OPTIONS if name in config}
    for name, value in defaults.items():
        low, high = ranges[name]
        if type(value) not in (int, float) or not low <= value <= high:
            raise config.error(name, f"must be a number from {low} to {high}")
    if "top_k" in config:
        defaults["top_k"] = max(0, config.integer("top_k", least=-1))
    if "do_sample" in config:
        defaults["temperature"] = defaults.get("temperature", 1.0) if config.flag("do_sample") else 0.0
    if suppressed := config.integers("suppress_tokens"):
        defaults["logit_bias"] = dict.fromkeys(suppressed, SUPPRESSING_BIAS)
    return defaults
