"""What the device keeps about each running sequence. It is written when one takes a seat, and then only added to."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from latentserve.kernels.masks import FOREVER
from latentserve.model.layers.kv_cache import NULL_PAGE
from latentserve.service.engine.scheduling.draws import GREEDY_BELOW
from latentserve.service.engine.scheduling.sequence import Sequence
from latentserve.service.engine.step.ledger import Layout
from latentserve.service.engine.step.plan import Write
from latentserve.service.engine.validation import MAX_BIAS

REALS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
INTEGERS = ("read_only", "window", "sinks", "mask_length", "top_k", "prompt_length", "penalised", "biased")


def seat_layout(seats: int, context: int, page_size: int, vocab_size: int) -> Layout:
    """By the names of the fields of `Seats` and `Samplers`."""
    return {
        **dict.fromkeys(REALS, (torch.float32, (seats,))),
        **dict.fromkeys(INTEGERS, (torch.int32, (seats,))),
        **dict.fromkeys(("pages", "window_pages"), (torch.int32, (seats, -(-context // page_size)))),
        "mask_rows": (torch.int32, (seats, context, 2)),
        "history": (torch.int32, (seats, context)),
        "bias": (torch.float32, (seats, vocab_size)),
    }


@dataclass
class Told:
    """How much of its tenant a seat has been told."""

    tenancy: int = -1
    pages: int = 0
    window_pages: int = 0
    given_back: int = 0
    tokens: int = 0
    biased_tokens: Iterable[int] = ()  # of the last tenant that had any


class Seating:
    def __init__(self, seats: int) -> None:
        self.told = [Told() for _ in range(seats)]

    def changes(
        self, sequence: Sequence, guesses: Iterable[int], writes: list[Write], biases: dict[int, dict[int, float]]
    ) -> None:
        """Add what the sequence's seat does not know yet."""
        seat, told = sequence.seat, self.told[sequence.seat]
        if told.tenancy != sequence.tenancy:
            told = self.told[seat] = Told(sequence.tenancy, biased_tokens=told.biased_tokens)
            writes += _settings(sequence)
            if given := sequence.request.sampling.logit_bias:
                bias = {token: -np.inf if value < -MAX_BIAS else value for token, value in given.items()}
                biases[seat], told.biased_tokens = dict.fromkeys(told.biased_tokens, 0.0) | bias, list(bias)
        if told.pages < len(sequence.pages):
            writes.append(Write("pages", sequence.pages[told.pages :], seat, told.pages))
            told.pages = len(sequence.pages)
        if sequence.window_pages:
            if (blanks := min(sequence.given_back, told.window_pages) - told.given_back) > 0:
                writes.append(Write("window_pages", [NULL_PAGE] * blanks, seat, told.given_back))
            if told.window_pages < len(sequence.window_pages):
                writes.append(
                    Write("window_pages", sequence.window_pages[told.window_pages :], seat, told.window_pages)
                )
            told.window_pages, told.given_back = len(sequence.window_pages), sequence.given_back
        if sequence.penalised:
            writes.append(Write("history", [*sequence.token_ids[told.tokens :], *guesses], seat, told.tokens))
            told.tokens = len(sequence.token_ids)


def _settings(sequence: Sequence) -> list[Write]:
    request, mask, sampling = sequence.request, sequence.request.mask, sequence.request.sampling
    settings = {name: getattr(sampling, name) for name in REALS} | {
        "temperature": 0 if sampling.temperature < GREEDY_BELOW else sampling.temperature,
        "top_k": min(sampling.top_k, FOREVER),
        "prompt_length": len(request.prompt),
        "penalised": sequence.penalised,
        "biased": bool(sampling.logit_bias),
        "read_only": sequence.shared_rows,
        "window": mask.window or FOREVER,
        "sinks": mask.sinks,
        "mask_length": len(mask.start),
        "mask_rows": np.stack([mask.end, mask.start], axis=1),
    }
    return [Write(name, value, sequence.seat) for name, value in settings.items()]
