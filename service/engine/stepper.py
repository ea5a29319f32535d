"""Steps: each is planned, runs on the stages in turn, and is checked. There may be one in flight for each stage."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from latentserve.model.decoder import Decoder
from latentserve.model.layers.kv_cache import MAX_REPLAY_TOKENS
from latentserve.service.engine.disk.shelf import Shelf
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.scheduling.pace import Pace
from latentserve.service.engine.scheduling.page_pool import PagePool
from latentserve.service.engine.scheduling.scheduler import Predictions, Scheduler
from latentserve.service.engine.scheduling.sequence import Sequence
from latentserve.service.engine.scheduling.shares import Shares
from latentserve.service.engine.scheduling.snapshots import Snapshots
from latentserve.service.engine.scheduling.window_pages import WindowPages
from latentserve.service.engine.sizing import PAGE_SIZE, longest_window
from latentserve.service.engine.speculation.draft import Draft
from latentserve.service.engine.speculation.proposal import Proposal
from latentserve.service.engine.speculation.row_costs import RowCosts
from latentserve.service.engine.speculation.speculator import Speculator
from latentserve.service.engine.stages.stage import Stage
from latentserve.service.engine.step.plan import Plan
from latentserve.service.engine.step.planner import Guesses, Planner, by_sequence, catching_up


class Flight(NamedTuple):
    shares: Shares
    tenancies: list[int]
    proposals: dict[Sequence, Proposal]
    guesses: dict[Sequence, Guesses]
    plan: Plan


class Stepper:
    """Every stage takes orders in the same order, so a sequence may give up its seat and its pages while in flight."""

    def __init__(self, stage: Stage, options: EngineOptions, draft: Decoder | None) -> None:
        self.stage, self.runner, self.options, self.decoder = stage, stage.runner, options, stage.runner.passes.decoder
        self.stages, limits, spec = stage.stock.peers.count, self.runner.limits, self.decoder.spec
        self.planner = Planner(limits.sequences, spec.recurrent)
        with torch.inference_mode(False):
            self.draft = Draft(draft, self.runner.pages.full, limits, spec.vocab_size) if draft else None
        folder, size = options.prefix_cache_dir, int(1e9 * options.prefix_cache_gb)
        self.shelf = Shelf(Path(folder).expanduser(), size) if folder else None
        self._flights, self._ties = deque[Flight](), dict[Sequence, tuple[int, int]]()  # a tie's seat and tenancy
        self.forget(self.shelf)

    def advance(self) -> Iterator[tuple[Shares, Predictions]]:
        """Start a step, and yield whatever has to be recorded before the next can start."""
        if shares := self.scheduler.schedule(self.pace.allowance):
            self._flights.append(flight := self._launch(shares))
        # A recurrence catches up from the inputs of the latest step, and a tie's result comes after all the steps'.
        must_land = self.scheduler.ties or (shares and flight.guesses and self.planner.recurrent)
        kept = 0 if must_land else self.stages - 1 if shares else len(self._flights) - 1
        while len(self._flights) > max(kept, 0):
            yield self._land(self._flights.popleft())
        yield from self._advance_ties()

    def forget(self, shelf: Shelf | None) -> None:
        """Start again with no cached page, no timing and no count."""
        options, spec, pages, limits = self.options, self.decoder.spec, self.runner.pages, self.runner.limits
        windows = WindowPages(pages.windowed, PAGE_SIZE, longest_window(spec)) if pages.windowed else None
        budget, free_rows = options.max_num_batched_tokens, self.decoder.backend.free_rows
        snapshots = Snapshots(pages.states, limits.sequences, PAGE_SIZE) if spec.recurrent else None
        caches = options.enable_prefix_caching, windows, snapshots, shelf
        self.scheduler = Scheduler(PagePool(pages.full, PAGE_SIZE), budget, limits.sequences, *caches, self.stages)
        self.pace, rows = Pace(spec, least=free_rows), min(budget, limits.rows)
        # Expanded prefill would give a guessed token other bits. With experts, each row brings weights of its own.
        most = 0 if self.decoder.expands_prompts else options.speculative_tokens
        costs = RowCosts(2 if spec.has_experts else 2 * free_rows)
        self.speculator = Speculator(most, min(rows, MAX_REPLAY_TOKENS) if spec.recurrent else rows, costs, self.draft)

    def drop_stale_ties(self) -> None:
        for sequence, (seat, tenancy) in list(self._ties.items()):
            if sequence not in self.scheduler.ties or sequence.tenancy != tenancy:
                self.stage.obey("end_tie", seat)
                del self._ties[sequence]

    def _launch(self, shares: Shares) -> Flight:
        guesses = self.speculator.guess(shares, self.scheduler)
        self.stage.obey("run", plan := self.planner.plan(shares, guesses))
        for sequence in shares:
            sequence.away = True
        return Flight(shares, [one.tenancy for one in shares], self.speculator.proposals, guesses, plan)

    def _land(self, flight: Flight) -> tuple[Shares, Predictions]:
        """The rows that were right, of the sequences that have kept their seats."""
        (predicted, seconds), shares = self.stage.result(), {}
        for (sequence, rows), tenancy in zip(flight.shares.items(), flight.tenancies, strict=True):
            if sequence.away and sequence.tenancy == tenancy:
                shares[sequence], sequence.away = rows, False
        predictions = {one: tokens for one, tokens in by_sequence(flight.shares, predicted).items() if one in shares}
        if not flight.guesses:
            self.pace.observe(flight.shares, seconds)
        right = self.speculator.verify(shares, flight.proposals, flight.guesses, predictions, seconds)
        if flight.guesses and self.planner.recurrent:
            if any(rows > shares[sequence] for sequence, rows in right.items()):
                self.scheduler.plan_snapshots(right)
                self.stage.obey("catch_up", catching_up(flight.plan, flight.shares, right))
            for sequence in shares.keys() - right.keys():  # its step did not count, so it has lost its state
                self.scheduler.put_back(sequence)
        return right, predictions

    def _advance_ties(self) -> Iterator[tuple[Shares, Predictions]]:
        self.drop_stale_ties()
        for sequence, tokens in list(self.scheduler.ties.items()):
            if sequence not in self._ties:
                self._ties[sequence] = sequence.seat, sequence.tenancy
                self.stage.obey("begin_tie", sequence.seat, self.planner.plan({sequence: tokens}))
            self.stage.obey("advance_tie", sequence.seat, self.scheduler.prompt_budget)
            if (predicted := self.stage.result().value) is not None:
                self.stage.obey("end_tie", self._ties.pop(sequence)[0])
                yield {sequence: tokens}, {sequence: predicted} if predicted else {}
