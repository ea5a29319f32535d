"""Running tokens that a mask ties together in small pieces, so that other requests' steps can come between them.

They see later tokens, so they cannot go through the model a chunk at a time. They go a layer at a time: all write
their keys, and then all attend. A row's bits do not depend on the rows beside it, so they are those of one long step.
"""

from collections.abc import Iterator

import torch

from latentserve.kernels.batch import Batch, Chunk
from latentserve.service.engine.request import Token
from latentserve.service.engine.scheduling.scheduler import Predictions
from latentserve.service.engine.scheduling.sequence import Sequence
from latentserve.service.engine.step.planner import Planner
from latentserve.service.engine.step.runner import Runner

PIECE = 32  # times the backend's free rows: enough to repay reading a layer's weights
WRITE_SHARE = 0.25  # of a layer's work, roughly


class Tie:
    def __init__(self, runner: Runner, planner: Planner, sequence: Sequence, tokens: int) -> None:
        self.sequence, self.tenancy = sequence, sequence.tenancy
        self._predicted: list[Token] = []
        self._pieces = _pieces(runner, planner, sequence, tokens, self._predicted)

    def advance(self, budget: float) -> Predictions | None:
        """Do about as much as `budget` prompt tokens take, and at least one piece. None until it is over."""
        for work in self._pieces:
            if (budget := budget - work) <= 0:
                return None
        return {self.sequence: self._predicted} if self._predicted else {}


def _pieces(
    runner: Runner, planner: Planner, sequence: Sequence, tokens: int, predicted: list[Token]
) -> Iterator[float]:
    """After each piece, its work: in tokens through the whole model."""
    decoder, backend, first = runner.passes.decoder, runner.backend, sequence.rows_cached
    last, size, layers = first + tokens, PIECE * backend.free_rows, len(decoder.layers)
    placed = sequence.positions(first, last), sequence.shared_rows, sequence.window_pages or None
    chunk = Chunk(tokens, last, sequence.pages, sequence.request.mask, *placed)
    batch = Batch.build(backend, [chunk], runner.inputs.limits.page_size, decoder.spec.windows)
    token_ids = torch.tensor(sequence.token_ids[first:last], dtype=torch.int32, device=backend.device)
    pieces = [slice(start, min(start + size, tokens)) for start in range(0, tokens, size)]
    flows = [decoder.ends.embed(backend, token_ids[rows]) for rows in pieces]
    for layer, cache in zip(decoder.layers, runner.cache, strict=True):
        for rows, flow in zip(pieces[1:], flows[1:], strict=True):  # the first piece writes its own keys in time
            layer.write(backend, flow, batch.rows(rows), cache)
            yield WRITE_SHARE * len(flow.x) / layers
        for index, rows in enumerate(pieces):
            flows[index] = layer.forward(backend, flows[index], batch.rows(rows), cache)
            yield len(flows[index].x) / layers
    for some in runner.predict(planner.plan({sequence: tokens}), torch.cat([flow.x for flow in flows])):
        predicted += some
        yield len(some)
