"""Running a plan through the model, or a stage's part of it. It sees no sequence."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.operands import LogProbs
from latentserve.model.adapters.adapter import Adapter, with_adapters
from latentserve.model.decoder import Decoder
from latentserve.model.errors import ModelError
from latentserve.model.layers.kv_cache import MAX_REPLAY_TOKENS, CacheSize, KVCache, state_bytes, token_bytes
from latentserve.model.layers.residual import HiddenStates
from latentserve.service.engine.request import Token
from latentserve.service.engine.step.buckets import all_buckets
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
    cache: KVCache
    logits: Tensor  # [2, rows, vocabulary] with their logprobs. All graphs share them, or each would hold its own.
    arriving: list[Tensor | None]  # for a later stage, the room that each part of a `HiddenStates` is copied to

    def forward(self, token_ids: Tensor, batch: Batch) -> HiddenStates:
        arriving: list[Any] = [None if room is None else room[: len(token_ids)] for room in self.arriving]
        return self.decoder.forward(token_ids, batch, self.cache, HiddenStates(*arriving) if arriving else None)

    def head(self, hidden: Tensor, adapters: Tensor | None) -> Rows:
        logits = self.decoder.logits(hidden, adapters, out=self.logits[0, : len(hidden)])
        return Rows(logits, self.decoder.backend.log_softmax(logits, out=self.logits[1, : len(hidden)]))

    def whole(self, token_ids: Tensor, batch: Batch) -> Rows:
        return self.head(self.forward(token_ids, batch).x, batch.adapters)

    def recur(self, _: Tensor, batch: Batch) -> None:
        for layer, cache in zip(self.decoder.layers, self.cache, strict=True):
            layer.recur(self.decoder.acting(batch.adapters), batch, cache)


class Runner:
    def __init__(
        self, decoder: Decoder, pages: CacheSize, limits: Limits, adapters: dict[int, Adapter] | None = None
    ) -> None:
        """`adapters` are by their numbers, and may be added to."""
        self.backend, self.pages, self.limits, spec, part = decoder.backend, pages, limits, decoder.spec, decoder.part
        self._arriving: list[Tensor | None] = []
        self._captures_ahead = False
        self.adapters = {} if adapters is None else adapters
        each = token_bytes(spec, self.backend.dtype, decoder.int8_cache, part.layers)
        size = limits.page_size * each.of(pages.full, pages.windowed or pages.full)
        size += pages.states * state_bytes(spec, part.layers)
        with _room_for("the largest step", "--max-num-seqs, --max-num-batched-tokens or --max-model-len"):
            self.logits = self.backend.empty(2, limits.rows * part.has_lm_head, spec.vocab_size)
            self.inputs = StepInputs(self.backend, spec, limits, windows_apart=bool(pages.windowed))
        with _room_for(f"{size / 1e9:.1f} GB of cache", "--kv-cache-tokens"):
            self.use(decoder)

    def use(self, decoder: Decoder) -> None:
        """A converted model and its source lay the same room out differently, so other weights get a new cache."""
        self._latest: tuple[Passes, Step] | None = None
        self.forget_adapters()
        for name in ("cache", "passes"):  # the old goes first, as there may be no room for both
            vars(self).pop(name, None)
        decoder.ropes.cover(self.limits.context)
        self.cache = decoder.new_cache(self.pages.full, self.limits.page_size, *self.pages[1:])
        self.passes = Passes(decoder, self.cache, self.logits, self._arriving)
        if self._captures_ahead and self.backend.graphs:
            self._capture(self.passes)

    def capture_graphs(self) -> None:
        """Capture a graph for every bucket, now and whenever the weights change, so that no request waits for one."""
        self._captures_ahead = True
        self._capture(self.passes)
        for passes in {self._passes_for([number])[0] for number in self.adapters.copy()}:
            self._capture(passes)

    def _capture(self, passes: Passes) -> None:
        forward = passes.whole if passes.decoder.part.has_lm_head else passes.forward
        for bucket in all_buckets(self.limits.rows, self.limits.pages):
            token_ids, batch = self.inputs.empty_step(bucket, adapted=passes is not self.passes)
            self.backend.capture(forward, token_ids, batch)
            if passes.decoder.spec.recurrent and bucket.tokens <= MAX_REPLAY_TOKENS:
                self.backend.capture(passes.recur, token_ids, batch)

    def forget_adapters(self) -> None:
        self._adapted: dict[Decoder, tuple[Passes, dict[int, int]]] = {}  # with each number's place in the banks

    def prepare(self, plan: Plan, *, may_pad: bool = True) -> tuple[Passes, Step]:
        passes, places = self._passes_for(plan.adapters)
        for positions in plan.positions.values():
            passes.decoder.ropes.cover(int(positions.max()) + 1)
        return passes, self.inputs.prepare(plan, places, may_pad=may_pad)

    def run(self, plan: Plan, arriving: HiddenStates | None = None) -> Any:
        """What each sequence's places predict or, from any stage but the last, the `HiddenStates` for the next."""
        passes, step = self._latest = self.prepare(plan)
        if arriving:
            self._take(arriving, passes.arriving)
        predicts = passes.decoder.part.has_lm_head
        forward: Callable[[Tensor, Batch], Any] = passes.whole if step.batch.bucketed and predicts else passes.forward
        if passes.decoder.expands_prompts and step.batch.query_capacity > 1:  # it gathers keys with torch
            result = forward(step.token_ids, step.batch)
        else:
            result = self.backend.step(forward, step.token_ids, step.batch)
        chosen = list(self._sample(passes, step, result)) if predicts else []
        if not chosen:
            self.backend.synchronize()  # so that the step is timed, and its inputs are free to change
        tokens = iter(_tokens(chosen[0] if len(chosen) == 1 else torch.cat(chosen)) if chosen else ())
        return [list(islice(tokens, count)) for count in plan.wanted] if predicts else result

    def catch_up(self, moves: list[list[int]]) -> None:
        """Run the recurrences alone over the rows of the latest plan, with other moves."""
        assert self._latest
        passes, step = self._latest
        self.inputs.move(moves)
        self.backend.step(passes.recur, step.token_ids, step.batch)

    def predict(self, passes: Passes, step: Step, flow: HiddenStates) -> Iterator[list[Token]]:
        """What a step's places predict, some at a time."""
        return map(_tokens, self._sample(passes, step, flow))

    def _passes_for(self, adapters: list[int]) -> tuple[Passes, list[int]]:
        """Return the passes for sequences with these adapters' numbers, and each one's place in the banks."""
        if not (numbers := set(adapters) - {0}):
            return self.passes, []
        decoder = self.adapters[min(numbers)].decoder
        if decoder not in self._adapted or not numbers <= self._adapted[decoder][1].keys():
            sharing = {number: one for number, one in self.adapters.copy().items() if one.decoder is decoder}
            places = {number: place for place, number in enumerate([0, *sharing])}
            self._adapted[decoder] = replace(self.passes, decoder=with_adapters(list(sharing.values()))), places
        passes, places = self._adapted[decoder]
        return passes, [places[number] for number in adapters]

    def _take(self, flow: HiddenStates, rooms: list[Tensor | None]) -> None:
        """A recording reads it where it read the last."""
        for part in () if rooms else flow:
            tokens = self.limits.tokens
            rooms.append(None if part is None else self.backend.empty(tokens, *part.shape[1:], dtype=part.dtype))
        for room, part in zip(rooms, flow, strict=True):
            if room is not None and part is not None:
                room[: len(part)] = part

    def _sample(self, passes: Passes, step: Step, result: Rows | HiddenStates) -> Iterator[Tensor]:
        """The results of `Backend.sample`, for some of the step's places at a time."""
        count, adapters = len(step.rows), step.batch.adapters
        for first in range(0, count, self.limits.rows):
            some = slice(first, min(first + self.limits.rows, count))
            if isinstance(result, Rows):
                rows = result.first(count)
            else:
                rows = passes.head(result.x[step.rows[some]], None if adapters is None else adapters[step.rows[some]])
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
