"""One process's work. The engine gives orders, which pass through the stages in turn, with what each makes of them."""

import time
from collections import deque
from typing import Any, NamedTuple

import torch

from latentserve.kernels.low_rank import Bank, Factors
from latentserve.kernels.operands import SILU, Norm
from latentserve.model.layers.residual import HiddenStates
from latentserve.service.engine.loading.stock import Stock
from latentserve.service.engine.sizing import Room
from latentserve.service.engine.stages.link import Link
from latentserve.service.engine.step.plan import Plan
from latentserve.service.engine.step.runner import Runner
from latentserve.service.engine.step.tie import Tie

ASKED = ("run", "advance_tie")  # these take what arrives from the stage before, and the last stage answers them
TOLD = ("catch_up", "begin_tie", "end_tie", "use", "drop", "set_graphs", "capture_graphs", "rehearse_adapters")


class Result(NamedTuple):
    value: Any
    seconds: float  # of work, on all the stages


class Stage:
    def __init__(self, stock: Stock, room: Room) -> None:
        self.stock, self.link = stock, stock.peers if isinstance(stock.peers, Link) else None
        with torch.inference_mode(False), stock.peers.together():  # steps write to these tensors, in whatever mode
            self.runner = Runner(stock.decoders[0], room.pages, room.limits, stock.adapters)
        self._ties: dict[int, Tie] = {}
        self._results = deque[Result]()

    def obey(self, order: str, *arguments: Any, arriving: Any = None, seconds: float = 0.0) -> None:
        assert order in ASKED + TOLD
        start = time.perf_counter()
        value = getattr(self, order)(*arguments, *[arriving] * (order in ASKED))
        seconds += time.perf_counter() - start
        if self.link and self.link.rank < self.link.count - 1:
            self.link.post([order, arguments, value, seconds])
        elif self.link and order in ASKED:
            self.link.post([value, seconds])
        elif order in ASKED:
            self._results.append(Result(value, seconds))

    def result(self) -> Result:
        """On the first stage: that of the oldest order that is still to be answered."""
        return Result(*self.link.take()) if self.link else self._results.popleft()

    def follow(self) -> None:
        """On any other, for as long as the link lasts."""
        while self.link:
            order, arguments, arriving, seconds = self.link.take()
            self.obey(order, *arguments, arriving=arriving, seconds=seconds)

    # The orders

    def run(self, plan: Plan, arriving: HiddenStates | None) -> Any:
        return self.runner.run(plan, arriving)

    def catch_up(self, moves: list[list[int]]) -> None:
        self.runner.catch_up(moves)

    def begin_tie(self, seat: int, plan: Plan) -> None:
        self._ties[seat] = Tie(self.runner, plan)

    def advance_tie(self, seat: int, budget: int, arriving: HiddenStates | None) -> Any:
        return self._ties[seat].advance(budget, arriving)

    def end_tie(self, seat: int) -> None:
        del self._ties[seat]

    def use(self, weights: int) -> None:
        self.runner.use(self.stock.decoders[weights])

    def drop(self, numbers: list[int]) -> None:
        self.stock.drop(numbers)
        self.runner.forget_adapters()

    def set_graphs(self, on: bool) -> None:
        self.runner.backend.graphs = on

    def capture_graphs(self) -> None:
        self.runner.capture_graphs()

    def rehearse_adapters(self) -> None:
        """Compile their kernels, so that the first to be loaded holds up no stream."""
        backend = self.runner.backend
        x, places = torch.ones(1, 4, device=backend.device), torch.zeros(1, dtype=torch.int32, device=backend.device)
        bank = Bank.of([Factors.of(x[None], x.T[None], backend)])
        for rows in (backend.norm(x, Norm(x[0], 1.0)), places):
            backend.low_rank(rows, bank, places, backend.gate(x, x, SILU))
