"""One step as numbers alone, so that whoever runs it needs no sequence, and may be another process."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from latentserve.kernels.masks import Ints, Mask

PER_PLACE = ("row", "seat", "length", "given", "alternatives", "grammar")


class Write(NamedTuple):
    """A run of values for a seat's row in one of the fields of `Seats` or `Samplers`."""

    table: str
    values: ArrayLike
    seat: int
    first: int = 0


@dataclass(frozen=True)
class Plan:
    # For each sequence
    seats: list[int]
    starts: list[int]  # the tokens that it has in the cache
    counts: list[int] = field(default_factory=list)  # the tokens that it runs, with its guesses
    wanted: list[int] = field(default_factory=list)  # how many of the places are its own
    adapters: list[int] = field(default_factory=list)  # its adapter's number, or 0
    token_ids: list[int] = field(default_factory=list)  # of them all
    positions: dict[int, Ints] = field(default_factory=dict)  # by a sequence's index, unless they are the places
    dense_masks: dict[int, Mask] = field(default_factory=dict)
    moves: list[list[int]] = field(default_factory=list)  # for each token, if the model has a recurrence

    # What has changed about the seats
    writes: list[Write] = field(default_factory=list)
    biases: dict[int, dict[int, float]] = field(default_factory=dict)  # by seat, and then by token

    # For each place whose token is to be chosen or scored
    places: list[tuple[int, ...]] = field(default_factory=list)  # as in `PER_PLACE`
    points: list[int] = field(default_factory=list)
    allowed: list[NDArray[np.int32]] = field(default_factory=list)  # the rows that a place's `grammar` names
