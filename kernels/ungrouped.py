"""Groups written out as zeros, for a backend that has only `attend`. It reads the whole cache row as one group."""

import functools

import torch
from torch import Tensor

from latentserve.kernels.operands import Support


def spread(q_latent: Tensor | None, q_rope: Tensor, row_width: int, groups: int) -> tuple[Tensor, Tensor, Support]:
    """Queries as wide as the row, cut where its last rope key starts, and the columns that they use."""
    tokens, heads, rope_width = q_rope.shape
    queries = q_rope if q_latent is None else torch.cat([q_latent, q_rope], dim=2)
    support = _support(heads, groups, row_width // groups - rope_width, rope_width, queries.shape[2])
    wide = queries.new_zeros(tokens, heads, row_width)
    wide[:, support.keys] = queries.flatten(1)
    return wide[..., :-rope_width], wide[..., -rope_width:], support


def collect(mixed: Tensor, support: Support) -> Tensor:
    """Each head's own part of the results."""
    return mixed[:, support.values].unflatten(1, (mixed.shape[1], -1))


@functools.cache
def _support(heads: int, groups: int, rank: int, rope_width: int, query_width: int) -> Support:
    own = (torch.arange(heads) * groups // heads)[:, None, None] == torch.arange(groups)[:, None]
    columns = torch.arange(rank + rope_width)
    keys, values = own & (columns >= len(columns) - query_width), own & (columns < rank)
    return Support(keys.flatten(1), values.flatten(1)[:, :-rope_width])
