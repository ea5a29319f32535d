"""Layerwise prefill, for tokens that attend to later ones, as in an encoder or a bidirectional span.

Chunked prefill cannot split such tokens, because each layer needs all their keys. Instead they go through the model a
layer at a time: every chunk writes its keys, and then every chunk attends. The kernels are batch-invariant, so the bits
are those of one long step.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from latentserve.kernels.batch import Batch
from latentserve.kernels.ops import Ops
from latentserve.model.layers.residual import HiddenStates

KV_WRITE_COST = 0.25  # roughly, as a fraction of a layer's work


class AttentionLayer(Protocol):
    """A layer whose KV cache can be written ahead of its forward pass."""

    def forward(self, ops: Ops, hidden: HiddenStates, batch: Batch, cache: Any) -> HiddenStates: ...

    def write_kv(self, ops: Ops, hidden: HiddenStates, batch: Batch, cache: Any) -> None: ...


def split_batch(batch: Batch, chunk_size: int) -> list[tuple[slice, Batch]]:
    """Return each chunk's rows and its batch. Only a batch of one sequence may be longer than a chunk."""
    num_tokens = len(batch.slots)
    chunks = [slice(start, min(start + chunk_size, num_tokens)) for start in range(0, num_tokens, chunk_size)]
    return [(rows, batch.rows(rows) if len(chunks) > 1 else batch) for rows in chunks]


def run_layerwise(
    layers: Iterable[tuple[AttentionLayer, Any]], chunks: Sequence[tuple[Ops, Batch]], hidden: list[HiddenStates]
) -> Iterator[float]:
    """Take each chunk through the layers, which come with their caches, replacing its entry in `hidden` as it goes.

    After each piece of work it yields the cost, in tokens through one layer, so that the caller can pause.
    """
    for layer, cache in layers:
        # The first chunk attends first, so its own forward pass writes its keys in time.
        for (ops, batch), states in zip(chunks[1:], hidden[1:], strict=True):
            layer.write_kv(ops, states, batch, cache)
            yield KV_WRITE_COST * len(states.x)
        for index, (ops, batch) in enumerate(chunks):
            hidden[index] = layer.forward(ops, hidden[index], batch, cache)
            yield len(hidden[index].x)
