"""Timing a call."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from latentserve.kernels.backend import Backend

ROUND = 0.01  # seconds. A shorter call is repeated to fill a round.
ROUNDS = 7
PATIENCE = 0.5  # seconds, after which three rounds are enough


def seconds(backend: Backend, call: Callable[[], Any], pick: Callable[..., float] = statistics.median) -> float:
    """The median time of a call, after one that may compile it."""

    def one_round(repeats: int) -> float:
        backend.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        backend.synchronize()
        return (time.perf_counter() - start) / repeats

    first = one_round(1)
    if backend.interpreted:
        return first
    repeats, rounds = max(1, int(ROUND / one_round(1))), list[float]()
    while len(rounds) < 3 or (len(rounds) < ROUNDS and sum(rounds) * repeats < PATIENCE):
        rounds.append(one_round(repeats))
    return pick(rounds)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
