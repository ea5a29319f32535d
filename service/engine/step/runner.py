"""Running a plan through the model. Only tokens and their logprobs come back, and no sequence is changed."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.operands import LogProbs, Places
from latentserve.model.decoder import Decoder
from latentserve.model.fields import ModelError
from latentserve.model.layers.cache import Cache, Pages, state_bytes
from latentserve.service.engine.request import Token
from latentserve.service.engine.step.inputs import Limits, Step, StepInputs
from latentserve.service.engine.step.plan import Plan


class Rows(NamedTuple):
    logits: Tensor  # [n, vocabulary]
    logprobs: LogProbs

    def first(self, count: int) -> "Rows":
        if count == len(self.logits):
            return self
        return Rows(self.logits[:count], LogProbs(*(part[:count] for part in self.logprobs)))


@dataclass(frozen=True, eq=False)
class Passes:
    """What a backend records. Its recordings last as long as this does, so other weights need only a new one."""

    decoder: Decoder
    cache: Cache
    logits: Tensor  # [2, rows, vocabulary] with their logprobs. All graphs share them, or each would hold its own.

    def forward(self, token_ids: Tensor, batch: Batch) -> Tensor:
        return self.decoder.forward(token_ids, batch, self.cache)

    def head(self, hidden: Tensor) -> Rows:
        logits = self.decoder.logits(hidden, out=self.logits[0, : len(hidden)])
        return Rows(logits, self.decoder.backend.log_softmax(logits, out=self.logits[1, : len(hidden)]))

    def whole(self, token_ids: Tensor, batch: Batch) -> Rows:
        return self.head(self.forward(token_ids, batch))

    def recur(self, _: Tensor, batch: Batch) -> None:
        for layer, cache in zip(self.decoder.layers, self.cache, strict=True):
            layer.recur(self.decoder.backend, batch, cache)


class Runner:
    def __init__(self, decoder: Decoder, pages: Pages, limits: Limits) -> None:
        self.backend, self.pages = decoder.backend, pages
        size = limits.page_size * decoder.token_bytes.of(pages.full, pages.windowed or pages.full)
        size += pages.states * state_bytes(decoder.spec)
        with _room_for(f"{size / 1e9:.1f} GB of cache", "--kv-cache-tokens"):
            self.cache = decoder.new_cache(pages.full, limits.page_size, *pages[1:])
        with _room_for("the largest step", "--max-num-seqs, --max-num-batched-tokens or --max-model-len"):
            self.passes = Passes(decoder, self.cache, self.backend.empty(2, limits.rows, decoder.spec.vocab_size))
            self.inputs = StepInputs(self.backend, decoder.spec, limits, windows_apart=bool(pages.windowed))

    def use(self, decoder: Decoder) -> None:
        """Other weights. A converted model and its source lay the same room out differently, so the cache is new."""
        logits = self.passes.logits
        del self.cache, self.passes
        self.cache = decoder.new_cache(self.pages.full, self.inputs.limits.page_size, *self.pages[1:])
        self.passes = Passes(decoder, self.cache, logits)

    def run(self, plan: Plan) -> list[list[Token]]:
        """What each sequence's places predict."""
        self.latest = self.inputs.prepare(plan)
        chosen = self._choose(self.latest)
        if not chosen:
            self.backend.synchronize()  # so that the step is timed, and its inputs are free to change
        tokens = iter(_tokens(chosen[0] if len(chosen) == 1 else torch.cat(chosen)) if chosen else ())
        return [list(islice(tokens, count)) for count in plan.wanted]

    def catch_up(self, moves: list[list[int]]) -> None:
        """Run the recurrences alone over the rows of the latest plan, with other moves."""
        self.inputs.move(moves)
        self.backend.step(self.passes.recur, self.latest.token_ids, self.latest.batch)

    def predict(self, plan: Plan, hidden: Tensor) -> Iterator[list[Token]]:
        """What a plan's places predict, given its rows' hidden states: some at a time, with other steps between."""
        step = self.inputs.prepare(plan)
        rows, places = step.rows.clone(), Places(**{name: own.clone() for name, own in vars(step.places).items()})
        step = step._replace(rows=rows, places=places)
        return map(_tokens, self._sample(step, hidden))

    def _choose(self, step: Step) -> list[Tensor]:
        passes = self.passes
        forward: Callable[[Tensor, Batch], Rows | Tensor] = passes.whole if step.batch.bucketed else passes.forward
        if passes.decoder.expands_prompts and step.batch.query_capacity > 1:  # it gathers keys with torch
            return list(self._sample(step, forward(step.token_ids, step.batch)))
        return list(self._sample(step, self.backend.step(forward, step.token_ids, step.batch)))

    def _sample(self, step: Step, result: Rows | Tensor) -> Iterator[Tensor]:
        """The results of `Backend.sample`, for some of the step's places at a time."""
        count, at_once = len(step.rows), self.inputs.limits.rows
        for first in range(0, count, at_once):
            some = slice(first, min(first + at_once, count))
            rows = result.first(count) if isinstance(result, Rows) else self.passes.head(result[step.rows[some]])
            operands = self.inputs.samplers, step.places.part(some), step.most_alternatives
            yield self.backend.sample(rows.logits, rows.logprobs, *operands)


@contextmanager
def _room_for(what: str, flags: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:  # torch has nothing narrower for the host's memory
        raise ModelError(f"There is no room for {what}. Lower {flags}.") from error


def _tokens(sampled: Tensor) -> list[Token]:
    chosen = sampled.cpu().numpy()
    ids, logprobs = chosen[..., 0], chosen[..., 1].view(np.float32)
    if chosen.shape[1] == 1:
        return list(map(Token, ids[:, 0].tolist(), logprobs[:, 0].tolist()))
    order = np.argsort(np.where(ids < 0, math.nan, -logprobs)[:, 1:], axis=1, kind="stable")
    top_ids, top_logprobs = (np.take_along_axis(part[:, 1:], order, 1).tolist() for part in (ids, logprobs))
    counts = (ids[:, 1:] >= 0).sum(axis=1).tolist()
    tops = (
        tuple(zip(a[:count], b[:count], strict=True)) for a, b, count in zip(top_ids, top_logprobs, counts, strict=True)
    )
    return list(map(Token, ids[:, 0].tolist(), logprobs[:, 0].tolist(), tops))
