"""What the device keeps about each running sequence. It is written when one takes a seat, and then only added to."""

from collections.abc import Iterable
from dataclasses import fields

import numpy as np
import torch

from latentserve.kernels.masks import FOREVER
from latentserve.kernels.operands import Samplers, Seats
from latentserve.service.engine.ledger import Layout, Ledger
from latentserve.service.engine.sampling import GREEDY_BELOW
from latentserve.service.engine.sequence import Sequence
from latentserve.service.engine.validation import MAX_BIAS

REALS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
INTEGERS = ("read_only", "window", "sinks", "mask_length", "top_k", "prompt_length", "penalised", "biased")


def seat_layout(seats: int, context: int, page_size: int, vocab_size: int) -> Layout:
    """By the names of the fields of `Seats` and `Samplers`."""
    return {
        **dict.fromkeys(REALS, (torch.float32, (seats,))),
        **dict.fromkeys(INTEGERS, (torch.int32, (seats,))),
        "pages": (torch.int32, (seats, -(-context // page_size))),
        "mask_rows": (torch.int32, (seats, context, 2)),
        "history": (torch.int32, (seats, context)),
        "bias": (torch.float32, (seats, vocab_size)),
    }


class Seating:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.seats = Seats(**{field.name: ledger.tensors[field.name] for field in fields(Seats)})
        self.samplers = Samplers(**{field.name: ledger.tensors[field.name] for field in fields(Samplers)})
        count = len(self.seats.pages)
        self.tenancies: list[list[int] | None] = [None] * count  # a sequence has a new list of pages for each start
        self.pages_written, self.tokens_written = [0] * count, [0] * count
        self.biased_tokens: list[Iterable[int]] = [()] * count

    def update(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            seat, pages = sequence.seat, sequence.pages
            if self.tenancies[seat] is not pages:
                self._move_in(sequence)
            if (written := self.pages_written[seat]) < len(pages):
                self.ledger.write("pages", pages[written:], seat, written)
                self.pages_written[seat] = len(pages)
            if sequence.penalised:
                written = self.tokens_written[seat]
                self.ledger.write("history", sequence.token_ids[written:] + sequence.guesses, seat, written)
                self.tokens_written[seat] = len(sequence.token_ids)

    def _move_in(self, sequence: Sequence) -> None:
        seat, request, write = sequence.seat, sequence.request, self.ledger.write
        mask, sampling = request.mask, request.sampling
        self.tenancies[seat], self.pages_written[seat], self.tokens_written[seat] = sequence.pages, 0, 0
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
        }
        for name, value in settings.items():
            write(name, value, seat)
        write("mask_rows", np.stack([mask.end, mask.start], axis=1), seat)
        if sampling.logit_bias:
            bias = dict.fromkeys(self.biased_tokens[seat], 0.0) | dict(sampling.logit_bias)
            bias = {token: -np.inf if value < -MAX_BIAS else value for token, value in bias.items()}
            self.ledger.scatter("bias", list(bias.values()), seat, list(bias))
            self.biased_tokens[seat] = list(sampling.logit_bias)
