"""The chunk size of chunked prefill: how many prompt tokens a step can take before running streams stutter.

It is learned from the steps' own times. A step is modelled as taking the time of a recent decode step, plus a learned
time for each unit of work beyond that step's. A token is one unit of work, plus a little for each key it attends to.
"""

from collections import deque
from statistics import median, median_low
from typing import NamedTuple

from latentserve.model.sizes import sizes_of
from latentserve.model.spec import GqaSpec, MlaSpec, ModelSpec
from latentserve.service.engine.sequence import Sequence, TokenCounts

# A step with a prompt may take this many times as long as a decode step. Recording a new shape of step adds as much.
MAX_SLOWDOWN = 2
MAX_BACKLOG_SLOWDOWN = 3  # the same while there are several prompts, as they wait for each other too
NUM_SAMPLES = 7  # timings. Their median ignores a step that was being recorded, or that the system interrupted


class Timing(NamedTuple):
    """What one decode step took."""

    seconds: float
    work: float


class PrefillPacer:
    """Limits the prompt tokens of steps that also decode."""

    def __init__(self, spec: ModelSpec, chunk_unit: int) -> None:
        """`chunk_unit` tokens cost about as much as one. A chunk is a multiple of it, which keeps the shapes few."""
        self.chunk_unit = chunk_unit
        self.work_per_key = sum(map(_multiply_adds_per_key, spec.attentions)) / sizes_of(spec).active
        self._decode_steps = deque[Timing](maxlen=NUM_SAMPLES)
        self._seconds_per_work = deque[float](maxlen=NUM_SAMPLES)

    def observe(self, num_scheduled_tokens: TokenCounts, seconds: float) -> None:
        """Learn from a step that had no draft tokens. Call this before its sequences advance."""
        num_tokens = sum(num_scheduled_tokens.values())
        num_keys = sum(
            count * (sequence.num_computed_tokens + count / 2) for sequence, count in num_scheduled_tokens.items()
        )
        work = num_tokens + self.work_per_key * num_keys
        if num_tokens == len(num_scheduled_tokens):
            self._decode_steps.append(Timing(seconds, work))
        elif self._decode_steps:
            decode = median_low(self._decode_steps)
            extra_work = work - decode.work
            extra_seconds = max(seconds - decode.seconds, seconds / 8)
            if extra_work > self.chunk_unit / 2:
                self._seconds_per_work.append(extra_seconds / extra_work)

    def prefill_limit(self, decodes: list[Sequence], prefills: list[Sequence], num_prompts: int) -> int:
        """Return the most tokens that a step should take from `prefills`, which are some of its `num_prompts`."""
        if len(self._decode_steps) < NUM_SAMPLES // 2:
            return 1  # force steps of single tokens, as a new server under a burst would otherwise never time one
        if not self._seconds_per_work:
            return self.chunk_unit
        decode = median_low(self._decode_steps)
        rate = median(self._seconds_per_work)
        decode_work = sum(map(self._work_per_token, decodes))
        decode_seconds = decode.seconds + rate * max(0, decode_work - decode.work)
        slowdown = MAX_SLOWDOWN if num_prompts == 1 else MAX_BACKLOG_SLOWDOWN
        spare_work = (slowdown - 1) * decode_seconds / rate
        num_tokens = spare_work / max(map(self._work_per_token, prefills))
        return max(1, round(num_tokens / self.chunk_unit)) * self.chunk_unit

    def _work_per_token(self, sequence: Sequence) -> float:
        return 1 + self.work_per_key * sequence.num_computed_tokens


def _multiply_adds_per_key(mixer: MlaSpec | GqaSpec) -> int:
    shape = mixer.shape
    latent_reads = 2 if isinstance(mixer, MlaSpec) else 1  # under MLA, the latent is both key and value
    return shape.heads * (shape.rope_width + latent_reads * shape.rank)
