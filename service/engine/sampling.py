"""Choosing the next token from one row of logits. Nothing here depends on any other row."""

import hashlib
import secrets
from collections import Counter
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from latentserve.service.engine.request import AnswerError, Request, Sampling

Row: TypeAlias = NDArray[np.float32]

GREEDY_BELOW = 1e-5
BLOCK = 256


def top_tokens(row: Row, count: int) -> NDArray[np.intp]:
    """The ids of the largest values, best first. Ties go to the lower id."""
    # At least `count` values reach the count-th best of the blocks' peaks, and few more do, so few need sorting.
    peaks = np.maximum.reduceat(row, np.arange(0, len(row), BLOCK))
    candidates = np.flatnonzero(row >= np.sort(peaks if count <= len(peaks) else row)[-min(count, len(row))])
    return candidates[np.argsort(-row[candidates], kind="stable")[:count]]


def uniform(seed: int, choice: int, position: int) -> float:
    """A draw from [0, 1) that depends on these three numbers alone."""
    digest = hashlib.blake2b(f"{seed} {choice} {position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def draw(logits: Row, sampling: Sampling, point: float) -> int:
    """Apply the temperature, then top-k, top-p and min-p, and take the token at `point` of what is left."""
    ids = top_tokens(logits, sampling.top_k) if 0 < sampling.top_k < len(logits) else np.arange(len(logits))
    kept = logits[ids] if len(ids) < len(logits) else logits
    weights = np.exp((kept - kept.max()) / np.float32(sampling.temperature))
    if sampling.top_p < 1:
        falling = np.sort(weights)[::-1]
        mass = falling.cumsum(dtype=np.float64)
        count = int(np.searchsorted(mass, sampling.top_p * mass[-1])) + 1
        surplus_ties = np.flatnonzero(weights == falling[count - 1])[count - (falling > falling[count - 1]).sum() :]
        weights[weights < falling[count - 1]] = weights[surplus_ties] = 0
    if sampling.min_p:
        weights[weights < sampling.min_p] = 0
    mass = weights.cumsum(dtype=np.float64)
    return int(ids[np.searchsorted(mass, point * mass[-1], side="right")])


class Sampler:
    """One request's choices."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.sampling = sampling = request.sampling
        self.seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self.counts: Counter[int] = Counter()
        self.matcher = request.grammar.matcher() if request.grammar else None
        self.greedy = sampling.temperature < GREEDY_BELOW
        penalised = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        self.takes_best = self.greedy and not (penalised or sampling.logit_bias or self.matcher)

    def choose(self, logits: Row) -> int:
        """`logits` is overwritten."""
        self._penalise(logits)
        if self.matcher:
            self.matcher.restrict(logits)
        if logits.max() == -np.inf:
            raise AnswerError("logit_bias forbids every token that may come next.", "logit_bias")
        position = len(self.request.prompt) + self.counts.total()
        point = uniform(self.seed, self.sampling.choice, position)
        token = int(logits.argmax()) if self.greedy else draw(logits, self.sampling, point)
        self.counts[token] += 1
        if self.matcher:
            self.matcher.accept(token)
        return token

    def _penalise(self, logits: Row) -> None:
        sampling = self.sampling
        if sampling.logit_bias:
            logits[list(sampling.logit_bias)] += np.fromiter(sampling.logit_bias.values(), np.float32)
        if (penalty := sampling.repetition_penalty) != 1:
            seen = np.array([*self.request.prompt, *self.counts])
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if self.counts and (sampling.presence_penalty or sampling.frequency_penalty):
            times = np.fromiter(self.counts.values(), np.float32)
            logits[list(self.counts)] -= sampling.presence_penalty + sampling.frequency_penalty * times
