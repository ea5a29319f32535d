"""Llama."""

from latentserve.model.config import Config
from latentserve.model.families.common import grouped
from latentserve.model.spec import ModelSpec


def llama(config: Config) -> ModelSpec:
    return grouped(config.fixing(sliding_window=None, layer_types=None))
