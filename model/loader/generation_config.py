"""The sampling settings that a checkpoint recommends."""

from pathlib import Path
from typing import Any

from latentserve.model.config import Config

LIMITS = {"temperature": (0, 1000), "top_p": (0, 1), "min_p": (0, 1), "repetition_penalty": (0.001, 1000)}
SUPPRESSING_BIAS = -100.0


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    config = Config.read(folder / "generation_config.json", optional=True)
    defaults = {name: config.get(name) for name in LIMITS if name in config}
    for name, value in defaults.items():
        low, high = LIMITS[name]
        if type(value) not in (int, float) or not low <= value <= high:
            raise config.refusal(name, f"must be a number from {low} to {high}")
    if "top_k" in config:
        defaults["top_k"] = max(0, config.integer("top_k", least=-1))
    if "do_sample" in config:
        defaults["temperature"] = defaults.get("temperature", 1.0) if config.flag("do_sample") else 0.0
    if suppressed := config.integers("suppress_tokens"):
        defaults["logit_bias"] = dict.fromkeys(suppressed, SUPPRESSING_BIAS)
    return defaults
