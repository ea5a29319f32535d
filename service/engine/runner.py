"""Running a plan through the model."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.batch import Batch, Chunk
from latentserve.kernels.operands import LogProbs
from latentserve.model.decoder import Decoder
from latentserve.service.engine.request import AnswerError, Token
from latentserve.service.engine.sampling import Row, top_tokens
from latentserve.service.engine.scheduler import Plan
from latentserve.service.engine.sequence import Sequence

ROWS_AT_ONCE = 64  # of logits, so that memory does not grow with tokens times vocabulary


class Rows(NamedTuple):
    logits: Tensor  # [n, vocabulary]
    logprobs: LogProbs


class Prediction(NamedTuple):
    """What the model expects after one token. Whole rows stay on the device until somebody needs them."""

    sequence: Sequence
    place: int  # of that token
    best: Token
    rows: Rows
    row: int

    def logits(self) -> Row:
        return self.rows.logits[self.row].cpu().numpy()

    def check(self) -> None:
        if not math.isfinite(self.best.logprob):
            raise AnswerError(
                f"The model's logits after token {self.place} are NaN or infinite. "
                "POST the prompt to /diagnostics/trace to find the layer."
            )

    def token(self, token_id: int, alternatives: int) -> Token:
        if token_id == self.best.id and not alternatives:
            return self.best
        row = self.rows.logprobs.values[self.row].cpu().numpy()
        top = top_tokens(row, alternatives).tolist() if alternatives else []
        return Token(token_id, float(row[token_id]), tuple(zip(top, row[top].tolist(), strict=True)))


class Runner:
    def __init__(self, decoder: Decoder, num_pages: int, page_size: int) -> None:
        self.decoder, self.page_size = decoder, page_size
        self.cache = decoder.new_cache(num_pages, page_size)

    def run(self, plan: Plan) -> Iterator[Prediction]:
        """Predictions, in order, for the prompt tokens being scored and for each sequence that reaches its end."""
        token_ids, chunks, wanted = list[int](), [], []
        for sequence, count in plan.items():
            first, last = sequence.rows_cached, sequence.rows_cached + count
            wanted += [(sequence, place, len(token_ids) + place - first) for place in _places_wanted(sequence, last)]
            token_ids += sequence.token_ids[first:last]
            positions = sequence.positions(first, last)
            chunks.append(Chunk(count, last, sequence.pages, sequence.request.mask, positions, sequence.shared_rows))
        backend = self.decoder.backend
        batch = Batch.build(backend, chunks, self.page_size, self.decoder.config.windows)
        ids = torch.tensor(token_ids, dtype=torch.int32, device=backend.device)
        if len(wanted) == len(token_ids) == len(chunks) <= ROWS_AT_ONCE:
            yield from _predictions(wanted, backend.step(self._decode, ids, batch))
            return
        # Expanded prefill gathers keys with torch, which a backend cannot record.
        hidden = self._forward(ids, batch) if self.decoder.expands_prompts else backend.step(self._forward, ids, batch)
        for start in range(0, len(wanted), ROWS_AT_ONCE):
            some = wanted[start : start + ROWS_AT_ONCE]
            yield from _predictions(some, self._predict(hidden[[row for _, _, row in some]]))

    def _decode(self, token_ids: Tensor, batch: Batch) -> Rows:
        """A step of single tokens, whole, so that a backend can replay all of it."""
        return self._predict(self._forward(token_ids, batch))

    def _predict(self, hidden: Tensor) -> Rows:
        logits = self.decoder.logits(hidden)
        return Rows(logits, self.decoder.backend.log_softmax(logits))

    def _forward(self, token_ids: Tensor, batch: Batch) -> Tensor:
        return self.decoder.forward(token_ids, batch, self.cache)


def _predictions(wanted: list[tuple[Sequence, int, int]], rows: Rows) -> Iterator[Prediction]:
    best = map(Token, rows.logprobs.best.tolist(), rows.logprobs.best_values.tolist())
    for row, ((sequence, place, _), token) in enumerate(zip(wanted, best, strict=True)):
        yield Prediction(sequence, place, token, rows, row)


def _places_wanted(sequence: Sequence, last: int) -> list[int]:
    scored = range(len(sequence.prompt_scores), min(last, len(sequence.request.prompt) - 1)) if sequence.scoring else ()
    return [*scored, last - 1] if last == len(sequence.token_ids) else [*scored]
