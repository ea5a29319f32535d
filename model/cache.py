"""The paged cache. A page number means the same tokens in every layer."""

from typing import NamedTuple, TypeAlias

from torch import Tensor

from latentserve.kernels.contract import Backend
from latentserve.kernels.int8_cache import Int8Cache, PagedCache
from latentserve.model.config import ModelConfig


class LayerCache(NamedTuple):
    rows: PagedCache  # [pages, page_size, G * (R + E)] for each group, a token's latent and then its rotated key
    index_keys: Tensor | None  # [pages, page_size, Di] under sparse attention


Cache: TypeAlias = tuple[LayerCache, ...]


def new_layer_cache(
    backend: Backend, config: ModelConfig, pages: int, page_size: int, int8: bool = False
) -> LayerCache:
    shape = config.shape
    index_keys = backend.new_cache(pages, page_size, config.indexer.width) if config.indexer else None
    if int8:
        rows = Int8Cache.empty(pages, page_size, shape.groups, shape.rank, shape.rope_width, backend.device)
        return LayerCache(rows, index_keys)
    return LayerCache(backend.new_cache(pages, page_size, shape.row_width), index_keys)


def bytes_per_token(backend: Backend, config: ModelConfig, int8: bool) -> int:
    shape, itemsize = config.shape, backend.dtype.itemsize
    saved = shape.row_width * (itemsize - 1) - 4 * shape.groups if int8 else 0
    return config.cache_width * itemsize - config.num_layers * saved
