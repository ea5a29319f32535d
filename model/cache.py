"""The paged cache. A page number means the same tokens in every layer."""

from typing import NamedTuple, TypeAlias

from torch import Tensor


class LayerCache(NamedTuple):
    rows: Tensor  # [pages, page_size, R + E] each token's normed latent, then its rotated key
    index_keys: Tensor | None  # [pages, page_size, Di] under sparse attention


Cache: TypeAlias = tuple[LayerCache, ...]
