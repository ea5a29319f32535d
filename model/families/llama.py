"""Llama."""

from latentserve.model.families.common import grouped
from latentserve.model.fields import Fields
from latentserve.model.spec import ModelSpec


def llama(config: Fields) -> ModelSpec:
    return grouped(config.fixing(sliding_window=None, layer_types=None))
