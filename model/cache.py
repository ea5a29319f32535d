"""The paged cache. A page number means the same tokens in every layer."""

from typing import NamedTuple, TypeAlias

from torch import Tensor


class LayerCache(NamedTuple):
    rows: Tensor  # [pages, page_size, G * (R + E)] for each group, a token's latent and then its rotated key
    index_keys: Tensor | None  # [pages, page_size, Di] under sparse attention


Cache: TypeAlias = tuple[LayerCache, ...]
