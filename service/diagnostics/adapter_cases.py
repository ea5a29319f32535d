"""Cases for adapters. The tokens take turns between none, and three of different ranks."""

from dataclasses import replace

import torch
from torch import Tensor

from latentserve.kernels.low_rank import Bank, ExpertBanks, Factors
from latentserve.service.diagnostics import dense_cases
from latentserve.service.diagnostics.case import Case, size
from latentserve.service.diagnostics.inputs import Inputs
from latentserve.service.diagnostics.twin import Call

RANKS = 3, 8, 16


def _bank(given: Inputs, downs: int, ups: int, outputs: int, inputs: int) -> Bank:
    """As of two fused modules, each of which has half of the outputs and of the ranks."""
    each: list[Factors | None] = [None]
    for rank in RANKS:
        up = given.matrix(ups, outputs, rank)
        up[:, : outputs // 2, rank // 2 :] = up[:, outputs // 2 :, : rank // 2] = 0
        each.append(Factors.of(given.matrix(downs, rank, inputs), up, given.backend))
    return Bank.of(each)


def _places(given: Inputs) -> Tensor:
    return (torch.arange(given.tokens, device=given.backend.device).int() + 1) % (len(RANKS) + 1)


def _case(given: Inputs, x: Tensor, bank: Bank, total: Tensor) -> Case:
    stored = sum(size(one.down, one.up) for one in bank.factors if one)
    call = Call.of(given.backend, "low_rank", x, bank, _places(given), total)
    return Case(call, size(x, total, total) + stored, precision="float32")


def rows(given: Inputs, *, embedding: bool) -> Case:
    x, total = given.normal(2, given.tokens, given.hidden)
    ids = given.integers(0, given.hidden, given.tokens)
    return _case(given, ids if embedding else x, _bank(given, 1, 1, given.hidden, given.hidden), total)


def heads(given: Inputs) -> Case:
    count, rank, *_, width, _ = given.shape
    x, total = given.normal(given.tokens, count, rank), given.normal(given.tokens, count, width)
    return _case(given, x, _bank(given, 1, count, width, rank), total)


def experts(given: Inputs) -> Case:
    case = dense_cases.experts(given, biased=True)
    shapes = (case.call.arguments[name].shape for name in ("gate_up", "down"))
    banks = ExpertBanks(_places(given), *(_bank(given, shape[0], *shape) for shape in shapes))
    return replace(case, call=replace(case.call, arguments=case.call.arguments | {"banks": banks}))
