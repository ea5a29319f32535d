"""From the scheduler's shares and the speculator's guesses to a plan."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from latentserve.kernels.state_indices import no_state_indices, state_indices
from latentserve.service.engine.request import Token
from latentserve.service.engine.scheduling.scheduler import Predictions
from latentserve.service.engine.scheduling.sequence import Sequence
from latentserve.service.engine.scheduling.shares import Shares
from latentserve.service.engine.step.plan import Plan
from latentserve.service.engine.step.seating import Seating


class Guesses(NamedTuple):
    """Tokens that run after a sequence's last, and may be wrong."""

    token_ids: list[int]
    allowed_after: list[NDArray[np.int32]]  # each of those, by the grammar


NONE = Guesses([], [])


class Planner:
    """A plan has only what has changed about the seats, so one runner must get every plan of one planner."""

    def __init__(self, seats: int, recurrent: bool) -> None:
        self.seating, self.recurrent = Seating(seats), recurrent

    def plan(self, shares: Shares, guesses: Mapping[Sequence, Guesses] | None = None) -> Plan:
        plan = Plan([one.seat for one in shares], [one.rows_cached for one in shares])
        for index, (sequence, count) in enumerate(shares.items()):
            own = guesses.get(sequence, NONE) if guesses else NONE
            first, before = sequence.rows_cached, len(plan.places)
            self.seating.changes(sequence, own.token_ids, plan.writes, plan.biases)
            last = first + count + len(own.token_ids)
            _add_places(plan, sequence, len(plan.token_ids) - first - 1, last, own)
            plan.token_ids.extend(sequence.token_ids[first : first + count] + own.token_ids)
            plan.counts.append(last - first)
            plan.adapters.append(sequence.adapter.number)
            plan.wanted.append(len(plan.places) - before)
            if (positions := sequence.positions(first, last)) is not None:
                plan.positions[index] = positions
            if sequence.request.mask.dense is not None:
                plan.dense_masks[index] = sequence.request.mask
            if self.recurrent:
                plan.moves.extend(_moves(sequence, first, first + count) + no_state_indices(len(own.token_ids)))
        return plan


def catching_up(plan: Plan, shares: Shares, right: Shares) -> list[list[int]]:
    """Moves for the same rows as that plan's, which take the states over the guesses that were right."""
    moves = []
    for (sequence, rows), count in zip(shares.items(), plan.counts, strict=True):
        kept = right.get(sequence, rows)
        own = _moves(sequence, sequence.rows_cached + rows, sequence.rows_cached + kept)
        moves += no_state_indices(rows) + own + no_state_indices(count - kept)
    return moves


def _moves(sequence: Sequence, first: int, last: int) -> list[list[int]]:
    source = sequence.seat if sequence.resumes is None or first > sequence.rows_cached else sequence.resumes
    return state_indices(range(first, last), sequence.request.mask, source, sequence.seat, sequence.saving)


def by_sequence(shares: Shares, predicted: list[list[Token]]) -> Predictions:
    return {sequence: tokens for sequence, tokens in zip(shares, predicted, strict=True) if tokens}


def _add_places(plan: Plan, sequence: Sequence, shift: int, last: int, guesses: Guesses) -> None:
    """The prompt tokens being scored, and the token after the sequence's end and after each of its guesses.

    The token after the first `length` is predicted by the batch's row `shift + length`.
    """
    if sequence.scoring:
        for length in range(len(sequence.prompt_scores) + 1, min(last + 1, len(sequence.request.prompt))):
            scored = sequence.token_ids[length], sequence.scored_alternatives, -1
            plan.places.append((shift + length, sequence.seat, length, *scored))
            plan.points.append(0)
    for guessed, length in enumerate(range(len(sequence.token_ids), last + 1)):
        grammar = -1
        if sequence.matcher:
            grammar = len(plan.allowed)
            plan.allowed.append(guesses.allowed_after[guessed - 1] if guessed else sequence.matcher.allowed())
        plan.places.append((shift + length, sequence.seat, length, -1, sequence.alternatives, grammar))
        plan.points.append(sequence.point(length))
