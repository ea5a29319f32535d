"""The paged cache. A page number means the same tokens in every layer with no window, and in every layer with one."""

from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from latentserve.kernels.caches import Int8Cache, PagedCache, tensors_of
from latentserve.kernels.contract import Backend
from latentserve.model.spec import GroupedSpec, LatentSpec, ModelSpec

BLANK_PAGE = 0  # of the windows' own pages. It is all zeros, and stands for each page that was given back.


class LayerCache(NamedTuple):
    rows: PagedCache  # [pages, page_size, G * (R + E)] for each group, a token's latent and then its rotated key
    index_keys: Tensor | None  # [pages, page_size, Di] in a layer with an indexer


Cache: TypeAlias = tuple[LayerCache, ...]


class TokenBytes(NamedTuple):
    """What a token leaves in the layers with no window, and in those with one."""

    full: int
    windowed: int

    def of(self, tokens: int, windowed_tokens: int) -> int:
        return self.full * tokens + self.windowed * windowed_tokens


def lender(mixer: LatentSpec | GroupedSpec) -> int | None:
    """The layer whose cache this one reads, if it has none of its own."""
    return mixer.borrows if isinstance(mixer, GroupedSpec) else None


def new_layer_cache(
    backend: Backend, mixer: LatentSpec | GroupedSpec, pages: int, page_size: int, int8: bool
) -> LayerCache:
    shape, index_width = mixer.shape, _index_width(mixer)
    index_keys = backend.new_cache(pages, page_size, index_width) if index_width else None
    sizes = pages, page_size, shape.groups, shape.rank, shape.rope_width
    if int8:
        return LayerCache(Int8Cache.empty(*sizes, backend.device), index_keys)
    if isinstance(mixer, GroupedSpec):
        return LayerCache(backend.new_grouped_cache(*sizes), index_keys)
    return LayerCache(backend.new_cache(pages, page_size, shape.row_width), index_keys)


def new_cache(
    backend: Backend, spec: ModelSpec, pages: int, page_size: int, int8: bool, window_pages: int = 0
) -> Cache:
    """Without `window_pages` of their own, layers with a window go by the same page numbers as the others."""
    layers: list[LayerCache] = []
    for mixer in spec.mixers:
        if (lent_by := lender(mixer)) is not None:
            layers.append(layers[lent_by])
        elif mixer.window and window_pages:
            layers.append(_with_blank_page(new_layer_cache(backend, mixer, window_pages, page_size, int8)))
        else:
            layers.append(new_layer_cache(backend, mixer, pages, page_size, int8))
    return tuple(layers)


def token_bytes(spec: ModelSpec, dtype: torch.dtype, int8: bool) -> TokenBytes:
    def size(mixer: LatentSpec | GroupedSpec) -> int:
        row = mixer.shape.row_width + 4 * mixer.shape.groups if int8 else mixer.shape.row_width * dtype.itemsize
        return row + _index_width(mixer) * dtype.itemsize

    keeping = [mixer for mixer in spec.mixers if lender(mixer) is None]
    return TokenBytes(
        *(sum(size(one) for one in keeping if bool(one.window) == windowed) for windowed in (False, True))
    )


def _index_width(mixer: LatentSpec | GroupedSpec) -> int:
    return mixer.indexer.width if isinstance(mixer, LatentSpec) and mixer.indexer else 0


def _with_blank_page(cache: LayerCache) -> LayerCache:
    for tensor in (*tensors_of(cache.rows), cache.index_keys):
        if tensor is not None:
            tensor[BLANK_PAGE] = 0
    return cache
