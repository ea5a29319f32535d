"""What more rows add to a step's time, learned from the steps themselves.

A machine's speed drifts, and steps slow down as their sequences grow. So only the ratio of two steps in a row is used.
"""

import math
from collections import Counter
from collections.abc import Hashable

RECORDING = 1.5  # steps' worth of time that the first step of a shape takes extra
LARGEST_SURPRISE = 0.3  # in a ratio's logarithm. More is likely the system's doing.
LEAST_RATE = 0.05


class RowCosts:
    def __init__(self, rows_in_a_step: int) -> None:
        """Until steps are timed, so many rows are taken to cost as much as the rest of a step."""
        self.fixed = rows_in_a_step
        self.logs: dict[int, float] = {1: 0.0}  # by a step's rows, of its time, up to a common factor
        self.timed = Counter[int]()
        self.previous: tuple[int, int, float] | None = None  # streams, rows and seconds
        self.recorded: set[Hashable] = set()
        self.forgone: dict[Hashable, float] = {}

    def ratio(self, rows: int, plain_rows: int) -> float:
        return max(1.0, math.exp(self._log(rows) - self._log(plain_rows)))

    def affords(self, shape: Hashable, gain: float) -> bool:
        """A new shape is taken once it would have saved as much as recording it costs. `gain` is in steps."""
        if shape in self.recorded:
            return True
        self.forgone[shape] = self.forgone.get(shape, 0) + gain
        return self.forgone[shape] >= RECORDING

    def observe(self, shape: Hashable, streams: int, rows: int, seconds: float) -> None:
        previous, self.previous = self.previous, (streams, rows, seconds)
        if shape not in self.recorded:
            self.recorded.add(shape)
            self.previous = None
        elif previous and previous[0] == streams and previous[1] != rows:
            logs = {own: self._log(own) for own in (rows, previous[1])}
            surprise = math.log(seconds / previous[2]) - (logs[rows] - logs[previous[1]])
            surprise = max(-LARGEST_SURPRISE, min(surprise, LARGEST_SURPRISE))
            for own, sign in ((rows, 1), (previous[1], -1)):
                self.timed[own] += 1
                self.logs[own] = logs[own] + sign * surprise * max(1 / (self.timed[own] + 1), LEAST_RATE)

    def _log(self, rows: int) -> float:
        nearest = rows if rows in self.logs else min(self.logs, key=lambda known: abs(known - rows))
        return self.logs[nearest] + math.log((self.fixed + rows) / (self.fixed + nearest))
