"""Tokens that see later ones cannot go through a model a chunk at a time. They can go a layer at a time, in pieces.

All write their keys, and then all attend. A row's bits do not depend on the rows beside it, so they are those of one
long step.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from latentserve.kernels.batch import Batch
from latentserve.kernels.ops import Ops
from latentserve.model.layers.residual import HiddenStates

WRITE_SHARE = 0.25  # of a layer's work, roughly


def split_batch(batch: Batch, size: int) -> list[tuple[slice, Batch]]:
    """Only a batch of one sequence may be longer than a piece."""
    tokens = len(batch.slots)
    pieces = [slice(start, min(start + size, tokens)) for start in range(0, tokens, size)]
    return [(rows, batch.rows(rows) if pieces[1:] else batch) for rows in pieces]


def run_layerwise(
    layers: Iterable[tuple[Any, Any]], pieces: Sequence[tuple[Ops, Batch]], flows: list[HiddenStates]
) -> Iterator[float]:
    """Bring each piece's flow through the layers, with their caches. It yields each turn's work, in rows of a layer."""
    for layer, cache in layers:
        for (backend, batch), flow in zip(pieces[1:], flows[1:], strict=True):  # the first writes its own keys in time
            layer.write(backend, flow, batch, cache)
            yield WRITE_SHARE * len(flow.x)
        for index, (backend, batch) in enumerate(pieces):
            flows[index] = layer.forward(backend, flows[index], batch, cache)
            yield len(flows[index].x)
