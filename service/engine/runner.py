"""Running a plan through the model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from latentserve.kernels.batch import Batch, Chunk
from latentserve.model.decoder import Decoder
from latentserve.service.engine.request import AnswerError, Token
from latentserve.service.engine.sampling import top_tokens
from latentserve.service.engine.scheduler import Plan
from latentserve.service.engine.sequence import Sequence

ROWS_AT_ONCE = 48  # of logits, so that memory does not grow with tokens times vocabulary


@dataclass(frozen=True)
class Prediction:
    """What the model expects after one token. Whole rows stay on the device until somebody needs them."""

    sequence: Sequence
    place: int  # of that token
    best: Token
    logits: Tensor  # [vocabulary]
    logprobs: Tensor  # [vocabulary]

    def check(self) -> None:
        if not math.isfinite(self.best.logprob):
            raise AnswerError(
                f"The model's logits after token {self.place} are NaN or infinite. "
                "POST the prompt to /diagnostics/trace to find the layer."
            )

    def token(self, token_id: int, alternatives: int) -> Token:
        if token_id == self.best.id and not alternatives:
            return self.best
        row = self.logprobs.cpu().numpy()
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
        hidden = self._hidden_states(token_ids, chunks)
        for start in range(0, len(wanted), ROWS_AT_ONCE):
            sequences, places, rows = zip(*wanted[start : start + ROWS_AT_ONCE], strict=True)
            logits = self.decoder.logits(hidden if len(rows) == len(hidden) else hidden[list(rows)])
            logprobs, best = self.decoder.backend.log_softmax(logits)
            best_tokens = map(Token, best.tolist(), logprobs.gather(1, best[:, None].long())[:, 0].tolist())
            yield from map(Prediction, sequences, places, best_tokens, logits, logprobs)

    def _hidden_states(self, token_ids: list[int], chunks: list[Chunk]) -> Tensor:
        backend = self.decoder.backend
        batch = Batch.build(backend, chunks, self.page_size, self.decoder.config.windows)
        ids = torch.tensor(token_ids, dtype=torch.int32, device=backend.device)
        if self.decoder.expands_prompts and len(ids) > len(chunks):
            return self._forward(ids, batch)  # it gathers keys with torch, which a backend cannot record
        return backend.step(self._forward, ids, batch)

    def _forward(self, token_ids: Tensor, batch: Batch) -> Tensor:
        return self.decoder.forward(token_ids, batch, self.cache)


def _places_wanted(sequence: Sequence, last: int) -> list[int]:
    scored = range(len(sequence.prompt_scores), min(last, len(sequence.request.prompt) - 1)) if sequence.scoring else ()
    return [*scored, last - 1] if last == len(sequence.token_ids) else [*scored]
