"""The engine: requests in, events out, one step at a time, on the caller's thread."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from latentserve.model.chat.chat_format import ChatFormat
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.decoder import Decoder
from latentserve.model.encoders.spec import EncoderTask
from latentserve.model.errors import ModelError
from latentserve.model.loader.fetch import ADAPTER_FILE
from latentserve.model.pipeline import SINGLE_PROCESS
from latentserve.service.engine.answer import Answer
from latentserve.service.engine.embedder import Embedder
from latentserve.service.engine.errors import AnswerError, RequestError
from latentserve.service.engine.fingerprint import Fingerprint
from latentserve.service.engine.loading.origin import trainers_folder
from latentserve.service.engine.loading.start import backend_for, load_model
from latentserve.service.engine.loading.stock import Lineup, Stock
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.request import Completion, Event, Request
from latentserve.service.engine.scheduling.scheduler import Predictions
from latentserve.service.engine.scheduling.sequence import PLAIN, Sequence
from latentserve.service.engine.scheduling.shares import Shares
from latentserve.service.engine.sizing import Room, room_for
from latentserve.service.engine.stages.joining import joined
from latentserve.service.engine.stages.stage import Stage
from latentserve.service.engine.stepper import Stepper
from latentserve.service.engine.validation import check_request
from latentserve.service.engine.warming import warm_up, warm_up_apart


class Engine(Stepper):
    def __init__(
        self,
        decoder: Decoder,
        tokenizer: Tokenizer | None,
        options: EngineOptions,
        sampling_defaults: Mapping[str, Any] | None = None,
        draft: Decoder | None = None,
        stock: Stock | None = None,
        room: Room | None = None,
    ) -> None:
        room = room or room_for(decoder.spec, decoder.backend, options, draft.spec if draft else None)
        self.stock, self.tokenizer, self.max_model_len = stock or Stock(decoder), tokenizer, room.limits.context
        super().__init__(Stage(self.stock, room), options, draft)
        self.sampling_defaults = dict(sampling_defaults or {})  # fields of `Sampling`, for a client that omits them
        self.end_tokens = decoder.spec.eos_token_ids
        if tokenizer and tokenizer.eos_token_id is not None:
            self.end_tokens |= {tokenizer.eos_token_id}
        self.close: Callable[[], object] = lambda: None  # it ends any other stages, as dropping the engine does
        self.encoders: dict[EncoderTask, Embedder] = {}
        self.answers: dict[Request, Answer] = {}
        self._refused: list[Event] = []
        self._switch: tuple[Lineup, Future[None]] | None = None
        self._stocked: set[int] = set()
        self._offer(self.stock.lineup)

    @classmethod
    def load(cls, model: str | None = None, **options: Any) -> "Engine":
        """Load a model, by default the default one. The options are the fields of `EngineOptions`."""
        backend = backend_for(chosen := EngineOptions(model, **options))
        if chosen.node_rank:
            raise ModelError("A machine whose --node-rank is above 0 is only a stage. Run latentserve serve there.")
        with ExitStack() as stack:
            peers = stack.enter_context(joined(chosen, backend)) if chosen.stages > 1 else SINGLE_PROCESS
            stock, room, tokenizer, defaults, draft, encoders = load_model(chosen, backend, peers)
            engine = cls(stock.decoders[0], tokenizer, chosen, defaults, draft, stock, room)
            engine.encoders, engine.close = encoders, weakref.finalize(engine, stack.pop_all().close)
        return engine

    @cached_property
    def dialect(self) -> ChatFormat:
        assert self.tokenizer
        return ChatFormat(self.tokenizer, self.options.tool_call_parser, self.options.reasoning_parser)

    @property
    def fingerprint(self) -> Fingerprint:
        return self.fingerprints[""]

    @property
    def busy(self) -> bool:
        return bool(self.answers or self._refused)

    # Requests

    def check(self, request: Request) -> None:
        """Raise `RequestError` if the request cannot be served. Any thread may call this."""
        check_request(request, self.decoder.spec, self.max_model_len, has_tokenizer=self.tokenizer is not None)
        if request.adapter not in self.fingerprints:
            raise RequestError("adapter", f"No adapter is loaded as {request.adapter!r}.")

    def add(self, request: Request) -> None:
        """Queue a request that has passed `check`."""
        upcoming = self._switch[0] if self._switch else self.lineup
        if request.adapter and not (request.adapter in self.lineup.adapters and request.adapter in upcoming.adapters):
            problem = f"The adapter {request.adapter!r} was unloaded before the request began."
            self._refused.append(Event(request, finish_reason="error", error=problem, error_field="model"))
            return
        room, spec = self.max_model_len - len(request.prompt), self.decoder.spec
        if request.positions is not None:
            room = min(room, spec.max_positions - int(request.positions.max()) - 1)
        sequence = Sequence(request, spec.vocab_size, self.lineup.adapters.get(request.adapter, PLAIN))
        sequence.longest = math.ceil(min(sequence.longest, len(request.prompt) + room))
        self.answers[request] = Answer(
            sequence, self.tokenizer, self.end_tokens, self.fingerprints[request.adapter].name
        )
        self.scheduler.add(sequence)

    def remove(self, request: Request) -> None:
        """Stop a request and free its pages, if it has not finished."""
        if answer := self.answers.pop(request, None):
            self.scheduler.remove(answer.sequence)
            self.drop_stale_ties()
            self._switch_if_idle()

    def step(self) -> list[Event]:
        events, self._refused = self._refused, []
        for shares, predictions in self.advance():
            events += self._commit(shares, predictions)
        return events

    def stream(self, requests: Iterable[Request]) -> Iterator[Event]:
        """Run requests together, and yield their events as they come."""
        if self.answers:
            raise RuntimeError("An earlier stream is still open. Finish it or close it first.")
        requests = list(dict.fromkeys(requests))
        for request in requests:
            self.check(request)
        try:
            for request in requests:
                self.add(request)
            while self.busy:
                yield from self.step()
        finally:
            for request in requests:
                self.remove(request)

    def generate(self, requests: Iterable[Request]) -> list[Completion]:
        requests = list(requests)
        completions = {request: Completion(request) for request in requests}
        for event in self.stream(requests):
            completions[event.request].add(event)
        return [completions[request] for request in requests]

    def warm_up(self) -> None:
        warm_up(self)

    def _commit(self, shares: Shares, predictions: Predictions) -> list[Event]:
        events = []
        for sequence in _not_finite(predictions):  # it ends, and nothing of this step is kept for it
            place = sequence.rows_cached + shares.pop(sequence) - 1
            advice = "POST the prompt to /diagnostics/trace to find the layer."
            error = AnswerError(f"The model's logits are NaN or infinite by token {place}. {advice}")
            events.append(self.answers[sequence.request].failure(error))
            del predictions[sequence]
        self.scheduler.record(shares, predictions)
        for sequence, predicted in predictions.items():
            self.answers[sequence.request].take(predicted, events)
        for event in events:
            if event.finish_reason:
                self.remove(event.request)
        return events

    # New weights

    def update_weights(self, path: str | Path) -> str:
        """Take a checkpoint of the same shape, or a peft adapter for the one being served. Returns the new fingerprint.

        Under an open stream, the requests that have begun first finish on the old weights.
        """
        self.switch_to(lineup := self.load_weights(path))
        return self._fingerprints_of(lineup)[""].name

    def load_adapter(self, name: str, path: str | Path) -> str:
        """For requests with this name as their `adapter`. It replaces any of that name. Returns its fingerprint."""
        self.switch_to(lineup := self.stock.order(None, {name: str(path)}))
        return self._fingerprints_of(lineup)[name].name

    def unload_adapter(self, name: str) -> None:
        self.switch_to(self.stock.order(None, {name: None}))

    def load_weights(self, path: str | Path) -> Lineup:
        """Any thread may call this. Nothing changes until `switch_to`."""
        is_adapter = (trainers_folder(str(path)) / ADAPTER_FILE).exists()
        return self.stock.order(None, {"": str(path)}) if is_adapter else self.stock.order(str(path), {})

    def switch_to(self, lineup: Lineup) -> Future[None]:
        """Adapters change at once. For a checkpoint, no new request starts until those that have begun are over."""
        self._switch = lineup, (switched := self._switch[1] if self._switch else Future[None]())
        self._stocked |= lineup.numbers
        self.scheduler.holding_back = lineup.weights != self.lineup.weights
        if self.scheduler.holding_back:
            self._let_orphans_finish(lineup)
        self._switch_if_idle()
        return switched

    def _let_orphans_finish(self, lineup: Lineup) -> None:
        """Count a queued request as begun if `lineup` lacks its adapter, which exists only for the old weights."""
        for request, answer in self.answers.items():
            successor = lineup.adapters.get(request.adapter, PLAIN)
            if request.adapter and successor.digest != answer.sequence.adapter.digest:
                answer.sequence.begun = True

    def _switch_if_idle(self) -> None:
        if self._switch and not (self.scheduler.holding_back and self.scheduler.has_begun):
            (lineup, switched), self._switch = self._switch, None
            waiting = list(self.answers) if self.scheduler.holding_back else []
            if self.scheduler.holding_back:
                self._use(lineup.weights)
            self._offer(lineup)
            for request in waiting:
                self.scheduler.remove(self.answers.pop(request).sequence)
                self.add(request)
            switched.set_result(None)
        unlisted = self._stocked - self.lineup.numbers - (self._switch[0].numbers if self._switch else set())
        in_use = (answer.sequence.adapter for answer in self.answers.values())
        if unlisted and (unused := unlisted - {one.number for one in in_use if one is not PLAIN}):
            self.stage.obey("drop", sorted(unused))
            self._stocked -= unused

    def _use(self, weights: int) -> None:
        if (decoder := self.stock.decoders[weights]).spec.shape != self.decoder.spec.shape and not self.stage.link:
            warm_up_apart(self, decoder)
        self.stage.obey("use", weights)
        self.decoder = decoder
        self.scheduler.start_afresh()

    def _offer(self, lineup: Lineup) -> None:
        self.lineup, self.fingerprints = lineup, self._fingerprints_of(lineup)
        self._stocked |= lineup.numbers
        if self.shelf:  # a page's own key covers any adapter
            plain = self._fingerprints_of(Lineup(lineup.weights, {}))[""]
            self.shelf.use(self.decoder.spec, self.runner.cache, self.runner.pages, plain.name)

    def _fingerprints_of(self, lineup: Lineup) -> dict[str, Fingerprint]:
        settings = self.tokenizer, self.options, self.sampling_defaults, self.end_tokens
        plain = Fingerprint.of(self.stock.decoders[lineup.weights], *settings)
        return {"": plain} | {name: plain.with_adapter(one.digest) for name, one in lineup.adapters.items()}


def _not_finite(predictions: Predictions) -> set[Sequence]:
    return {sequence for sequence, tokens in predictions.items() for token in tokens if math.isnan(token.logprob)}
