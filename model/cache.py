"""The paged cache. A page number means the same tokens in every layer."""

from typing import NamedTuple, TypeAlias

from torch import Tensor

from latentserve.kernels.backend import Backend
from latentserve.model.config import ModelConfig


class LayerCache(NamedTuple):
    rows: Tensor  # [pages, page_size, G * (R + E)] for each group, a token's latent and then its rotated key
    index_keys: Tensor | None  # [pages, page_size, Di] under sparse attention


Cache: TypeAlias = tuple[LayerCache, ...]


def new_layer_cache(backend: Backend, config: ModelConfig, pages: int, page_size: int) -> LayerCache:
    index_keys = backend.new_cache(pages, page_size, config.indexer.width) if config.indexer else None
    return LayerCache(backend.new_cache(pages, page_size, config.shape.row_width), index_keys)
