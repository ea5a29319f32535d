"""How many prompt tokens a step can take before running streams stutter, learned from the steps' own times.

A step is taken to cost what a recent step of single tokens did, and a rate for each unit of work beyond that one's. A
token is one unit, and more the more keys it attends to.
"""

from collections import deque
from statistics import median, median_low

from latentserve.model.sizes import sizes_of
from latentserve.model.spec import GqaSpec, MlaSpec, ModelSpec
from latentserve.service.engine.scheduling.sequence import Sequence
from latentserve.service.engine.scheduling.shares import Shares

STRETCH = 2  # how many times as long as the streams' own step one with a prompt may take. Recording it adds as much.
BACKLOG_STRETCH = 3  # the same while several prompts are being read, as they wait for each other too
SAMPLES = 7  # their median ignores a step that was recorded, or that the system interrupted


class Pace:
    def __init__(self, spec: ModelSpec, least: int) -> None:
        """`least` tokens cost about as much as one. A chunk is a multiple of it, which keeps the shapes few."""
        self.least, self.work_per_key = least, sum(map(_products_per_key, spec.attentions)) / sizes_of(spec).active
        self.plain_steps: deque[tuple[float, float]] = deque(maxlen=SAMPLES)  # their seconds, and their work
        self.rates: deque[float] = deque(maxlen=SAMPLES)

    def observe(self, shares: Shares, seconds: float) -> None:
        """Of a step with no guesses, before it is recorded."""
        tokens = sum(shares.values())
        work = tokens + self.work_per_key * sum(count * (one.rows_cached + count / 2) for one, count in shares.items())
        if tokens == len(shares):
            self.plain_steps.append((seconds, work))
        elif self.plain_steps:
            plain_seconds, plain_work = median_low(self.plain_steps)
            if work - plain_work > self.least / 2:
                self.rates.append(max(seconds - plain_seconds, seconds / 8) / (work - plain_work))

    def allowance(self, streams: list[Sequence], prompts: list[Sequence]) -> int:
        if len(self.plain_steps) < SAMPLES // 2:
            return 1  # makes a step of single tokens, which a new server under a burst would never get to time
        if not self.rates:
            return self.least
        (plain_seconds, plain_work), rate = median_low(self.plain_steps), median(self.rates)
        usual = plain_seconds + rate * max(0, sum(map(self._work, streams)) - plain_work)
        stretch = STRETCH if len(prompts) == 1 else BACKLOG_STRETCH
        tokens = (stretch - 1) * usual / rate / max(map(self._work, prompts))
        return max(1, round(tokens / self.least)) * self.least

    def _work(self, sequence: Sequence) -> float:
        return 1 + self.work_per_key * sequence.rows_cached


def _products_per_key(mixer: MlaSpec | GqaSpec) -> int:
    heads, rank, _, rope_width, *_ = mixer.shape
    return heads * (rope_width + rank * (2 if isinstance(mixer, MlaSpec) else 1))
