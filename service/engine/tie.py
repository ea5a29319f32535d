"""Running tokens that a mask ties together in small pieces, so that other requests' steps can come between them.

They see later tokens, so they cannot go through the model a chunk at a time. They go a layer at a time: all write
their keys, and then all attend. A row's bits do not depend on the rows beside it, so they are those of one long step.
"""

from collections.abc import Iterator

import torch

from latentserve.kernels.batch import Batch, Chunk
from latentserve.service.engine.request import Token
from latentserve.service.engine.runner import Runner
from latentserve.service.engine.scheduler import Predictions
from latentserve.service.engine.sequence import Sequence

PIECE = 32  # times the backend's free rows: enough to repay reading a layer's weights
WRITE_SHARE = 0.25  # of a layer's work, roughly


class Tie:
    def __init__(self, runner: Runner, sequence: Sequence, tokens: int) -> None:
        self.sequence, self.seated_on = sequence, sequence.pages
        self._predicted: list[Token] = []
        self._pieces = _pieces(runner, sequence, tokens, self._predicted)

    def advance(self, budget: float) -> Predictions | None:
        """Do about as much as `budget` prompt tokens take, and at least one piece. None until it is over."""
        for work in self._pieces:
            if (budget := budget - work) <= 0:
                return None
        return {self.sequence: self._predicted} if self._predicted else {}


def _pieces(runner: Runner, sequence: Sequence, tokens: int, predicted: list[Token]) -> Iterator[float]:
    """After each piece, its work: in tokens through the whole model."""
    decoder, backend, first = runner.passes.decoder, runner.backend, sequence.rows_cached
    last, size, layers = first + tokens, PIECE * backend.free_rows, len(decoder.layers)
    positions = sequence.positions(first, last)
    chunk = Chunk(tokens, last, sequence.pages, sequence.request.mask, positions, sequence.shared_rows)
    batch = Batch.build(backend, [chunk], runner.inputs.limits.page_size, decoder.config.windows)
    x = decoder.embed(backend, torch.tensor(sequence.token_ids[first:last], dtype=torch.int32, device=backend.device))
    pieces = [slice(start, min(start + size, tokens)) for start in range(0, tokens, size)]
    for layer, cache in zip(decoder.layers, runner.cache, strict=True):
        for rows in pieces[1:]:  # the first piece writes its own keys in time
            layer.attention.write(backend, x[rows], batch.rows(rows), cache)
            yield WRITE_SHARE * len(x[rows]) / layers
        for rows in pieces:
            x[rows] = layer.forward(backend, x[rows], batch.rows(rows), cache)
            yield len(x[rows]) / layers
    for some in runner.predict(sequence, x):
        predicted += some
        yield len(some)
