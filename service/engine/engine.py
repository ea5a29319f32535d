"""The engine: requests in, events out, one step at a time, on the caller's thread."""

import logging
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from latentserve.kernels import masks
from latentserve.kernels.progress import tracked
from latentserve.model.chat.dialect import Dialect
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.decoder import Decoder
from latentserve.model.fields import ModelError
from latentserve.model.layers.cache import KEPT_ROWS
from latentserve.model.sources.prepare import DEFAULT_MODEL
from latentserve.service.engine.answer import Answer
from latentserve.service.engine.disk.shelf import Shelf
from latentserve.service.engine.errors import AnswerError
from latentserve.service.engine.fingerprint import Fingerprint
from latentserve.service.engine.loading import load_model
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.request import Completion, Event, Request, Token
from latentserve.service.engine.scheduling.pace import Pace
from latentserve.service.engine.scheduling.page_pool import PagePool
from latentserve.service.engine.scheduling.scheduler import Predictions, Scheduler
from latentserve.service.engine.scheduling.sequence import Sequence
from latentserve.service.engine.scheduling.shares import Shares
from latentserve.service.engine.scheduling.snapshots import Snapshots
from latentserve.service.engine.scheduling.window_pages import WindowPages
from latentserve.service.engine.sizing import PAGE_SIZE, longest_window, room_for
from latentserve.service.engine.speculation.draft import Draft
from latentserve.service.engine.speculation.row_costs import RowCosts
from latentserve.service.engine.speculation.speculator import Speculator
from latentserve.service.engine.step.plan import Plan
from latentserve.service.engine.step.planner import Planner, by_sequence, catching_up
from latentserve.service.engine.step.runner import Runner
from latentserve.service.engine.step.tie import Tie
from latentserve.service.engine.updating import Origin
from latentserve.service.engine.validation import check_request

logger = logging.getLogger("latentserve")


class Engine:
    def __init__(
        self,
        decoder: Decoder,
        tokenizer: Tokenizer | None,
        options: EngineOptions,
        sampling_defaults: Mapping[str, Any] | None = None,
        draft: Decoder | None = None,
        origin: Origin | None = None,
    ) -> None:
        self.decoder, self.tokenizer, self.options, spec = decoder, tokenizer, options, decoder.spec
        room = room_for(spec, decoder.backend, options, draft.spec if draft else None)
        self.max_model_len = room.limits.context
        decoder.ropes.cover(self.max_model_len)
        self.sampling_defaults = dict(sampling_defaults or {})  # fields of `Sampling`, for a client that omits them
        self.end_tokens = spec.eos_token_ids
        if tokenizer and tokenizer.eos_token_id is not None:
            self.end_tokens |= {tokenizer.eos_token_id}
        with torch.inference_mode(False):  # steps write to these tensors, in whatever mode they are run
            self.runner = Runner(decoder, room.pages, room.limits)
            self.planner = Planner(room.limits.sequences, spec.recurrent)
            self.draft = Draft(draft, room.pages.full, room.limits, spec.vocab_size) if draft else None
        folder, size = options.prefix_cache_dir, int(1e9 * options.prefix_cache_gb)
        self.shelf = Shelf(Path(folder).expanduser(), size) if folder else None
        self._forget(self.shelf)
        self.answers: dict[Request, Answer] = {}
        self._ties: dict[Sequence, Tie] = {}
        self.origin = origin
        self._switch: tuple[Decoder, Future[str]] | None = None
        self._name_weights()

    @classmethod
    def load(cls, model: str = DEFAULT_MODEL, **options: Any) -> "Engine":
        """Load a model, by default the default one. The options are the fields of `EngineOptions`."""
        chosen = EngineOptions(model, **options)
        decoder, tokenizer, sampling_defaults, draft, origin = load_model(chosen)
        return cls(decoder, tokenizer, chosen, sampling_defaults, draft, origin)

    @cached_property
    def dialect(self) -> Dialect:
        assert self.tokenizer
        return Dialect(self.tokenizer, self.options.tool_call_parser, self.options.reasoning_parser)

    def check(self, request: Request) -> None:
        """Raise `RequestError` if the request cannot be served. Any thread may call this."""
        check_request(request, self.decoder.spec, self.max_model_len, has_tokenizer=self.tokenizer is not None)

    def add(self, request: Request) -> None:
        """Queue a request that has passed `check`."""
        room = self.max_model_len - len(request.prompt)
        if request.positions is not None:
            room = min(room, self.decoder.spec.max_positions - int(request.positions.max()) - 1)
            self.decoder.ropes.cover(int(request.positions.max()) + 1 + min(room, request.max_tokens))
        sequence = Sequence(request, self.decoder.spec.vocab_size)
        sequence.longest = math.ceil(min(sequence.longest, len(request.prompt) + room))
        self.answers[request] = Answer(sequence, self.tokenizer, self.end_tokens)
        self.scheduler.add(sequence)

    def remove(self, request: Request) -> None:
        """Stop a request and free its pages, if it has not finished."""
        if answer := self.answers.pop(request, None):
            self.scheduler.remove(answer.sequence)
            self._ties.pop(answer.sequence, None)
            self._switch_if_idle()

    def step(self) -> list[Event]:
        shares, events = self.scheduler.schedule(self.pace.allowance), []
        if shares:
            guesses = self.speculator.guess(shares, self.scheduler)
            start, plan = time.perf_counter(), self.planner.plan(shares, guesses)
            predictions = by_sequence(shares, self.runner.run(plan))
            seconds = time.perf_counter() - start
            if not guesses:
                self.pace.observe(shares, seconds)
            right = self.speculator.verify(shares, guesses, predictions, seconds)
            if guesses and self.planner.recurrent:
                self._settle_states(plan, shares, right)
            events = self._commit(right, predictions)
        return events + self._advance_ties()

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
            while self.answers:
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

    def update_weights(self, path: str | Path) -> str:
        """Take a checkpoint of the same shape, or a peft adapter for the one being served. Returns the new fingerprint.

        Under an open stream, the requests that have begun first finish on the old weights.
        """
        decoder, origin = self.load_weights(path)
        self.switch_to(decoder, origin)
        return self._fingerprint_of(decoder).name

    def load_weights(self, path: str | Path) -> tuple[Decoder, Origin]:
        """Any thread may call this. Nothing changes until `switch_to`."""
        if self.origin is None:
            raise ModelError("Only an engine from Engine.load can take new weights.")
        return self.origin.updated(str(path))

    def switch_to(self, decoder: Decoder, origin: Origin) -> Future[str]:
        """No new request starts until those that have begun are over. The future then gets the new fingerprint."""
        self._switch = decoder, (switched := self._switch[1] if self._switch else Future[str]())
        self.origin, self.scheduler.holding_back = origin, True
        self._switch_if_idle()
        return switched

    def warm_up(self) -> None:
        """Have every kernel compiled, by running a prompt and single tokens with and without a bias."""
        backend = self.decoder.backend
        if backend.interpreted:
            return
        if self.draft:
            self._warm_up_apart(self.draft.decoder)
        graphs, backend.graphs = backend.graphs, False
        self._forget(None)
        for length in tracked({min(wanted, max(1, self.max_model_len - 2)) for wanted in (3, 40)}, "Warming up"):
            checkerboard = np.add.outer(np.arange(length), np.arange(length)) % 2 == 0
            for mask in [masks.causal(), *([] if self.planner.recurrent else [masks.dense(checkerboard)])]:
                self.generate([Request([0] * length, max_tokens=2, ignore_eos=True, mask=mask)])
        if graphs and (fault := self._try_graphs()):
            backend.graphs = False
            logger.warning("Steps will run without CUDA graphs, which is slower: %s", fault)
        self._forget(self.shelf)

    def _settle_states(self, plan: Plan, shares: Shares, right: Shares) -> None:
        """Bring the states up to the guesses that were right. A sequence whose step did not count has lost its own."""
        if any(rows > shares[sequence] for sequence, rows in right.items()):
            self.scheduler.plan_snapshots(right)
            self.runner.catch_up(catching_up(plan, shares, right))
        for sequence in shares.keys() - right.keys():
            self.scheduler.put_back(sequence)

    def _advance_ties(self) -> list[Event]:
        events, wanted = [], self.scheduler.ties
        self._ties = {one: tie for one, tie in self._ties.items() if one in wanted and one.tenancy == tie.tenancy}
        for sequence, tokens in list(wanted.items()):
            if sequence not in self._ties:
                self._ties[sequence] = Tie(self.runner, self.planner, sequence, tokens)
            if (predictions := self._ties[sequence].advance(self.scheduler.prompt_budget)) is not None:
                del self._ties[sequence]
                events += self._commit({sequence: tokens}, predictions)
        return events

    def _warm_up_apart(self, decoder: Decoder) -> None:
        Engine(
            decoder,
            None,
            replace(self.options, kv_cache_tokens=4 * PAGE_SIZE, max_model_len=None, prefix_cache_dir=None),
        ).warm_up()

    def _switch_if_idle(self) -> None:
        if not self._switch or self.scheduler.has_begun:
            return
        (decoder, switched), self._switch = self._switch, None
        decoder.ropes.cover(self.decoder.ropes.filled)
        if decoder.spec.shape != self.decoder.spec.shape:
            self._warm_up_apart(decoder)
        self.decoder = decoder
        self.runner.use(decoder)
        self.scheduler.start_afresh()
        self._name_weights()
        switched.set_result(self.fingerprint.name)

    def _name_weights(self) -> None:
        self.fingerprint = self._fingerprint_of(self.decoder)
        if self.shelf:
            self.shelf.use(self.decoder.spec, self.runner.cache, self.runner.pages, self.fingerprint.name)

    def _fingerprint_of(self, decoder: Decoder) -> Fingerprint:
        return Fingerprint.of(decoder, self.tokenizer, self.options, self.sampling_defaults, self.end_tokens)

    def _try_graphs(self) -> str | None:
        """Turn graphs on, and say what is wrong with them, if anything. Each is replayed on later batches too."""

        def answers() -> list[tuple[list[Token], str | None]]:
            prompts = [list(range(length))[: self.max_model_len] for length in (1, 2, 3)]
            requests = [Request(prompt, 2 + len(prompt), ignore_eos=True, top_logprobs=2) for prompt in prompts]
            return [(completion.tokens, completion.error) for completion in self.generate(requests)]

        plain, self.decoder.backend.graphs = answers(), True
        try:
            return None if answers() == plain else "a graph's result differs from the plain step's."
        except RuntimeError as error:
            return f"capturing one failed ({error})."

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
            self.answers[sequence.request].take(predicted, events, self.fingerprint.name)
        for event in events:
            if event.finish_reason:
                self.remove(event.request)
        return events

    def _forget(self, shelf: Shelf | None) -> None:
        """Start again with no cached page, no timing and no count."""
        options, spec, pages = self.options, self.decoder.spec, self.runner.pages
        pool = PagePool(pages.full, PAGE_SIZE)
        windows = WindowPages(pages.windowed, PAGE_SIZE, longest_window(spec)) if pages.windowed else None
        budget, free_rows = options.max_num_batched_tokens, self.decoder.backend.free_rows
        seats, rows = self.runner.inputs.limits.sequences, min(budget, self.runner.inputs.limits.rows)
        snapshots = Snapshots(pages.states, seats, PAGE_SIZE) if spec.recurrent else None
        self.scheduler = Scheduler(pool, budget, seats, options.enable_prefix_caching, windows, snapshots, shelf)
        self.pace = Pace(spec, least=free_rows)
        # Expanded prefill would give a guessed token other bits. With experts, each row brings weights of its own.
        most = 0 if self.decoder.expands_prompts else options.speculative_tokens
        costs = RowCosts(2 if spec.has_experts else 2 * free_rows)
        self.speculator = Speculator(most, min(rows, KEPT_ROWS) if spec.recurrent else rows, costs, self.draft)


def _not_finite(predictions: Predictions) -> set[Sequence]:
    return {sequence for sequence, tokens in predictions.items() for token in tokens if math.isnan(token.logprob)}
