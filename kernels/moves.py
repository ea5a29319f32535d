"""Which stored states a recurrence reads and writes, token by token.

A token's move is three slots: one to read before it, and two to write after it. Those are its sequence's own, and a
snapshot's. A sequence's tokens before its first read write nothing, and give zeros.
"""

from collections.abc import Mapping

from latentserve.kernels.masks import Mask

NONE, ZEROS = -1, -2  # in the place of a slot: the state goes on as it is; it starts afresh
READ, WRITES = 0, (1, 2)


def moves_of(tokens: range, mask: Mask, source: int, own: int, snapshots: Mapping[int, int]) -> list[list[int]]:
    """For a run of a sequence's tokens. `snapshots` has slots by the number of tokens that their states stand for."""
    starts = mask.document_starts
    assert starts is not None
    moves = [[ZEROS if token in starts else NONE, NONE, snapshots.get(token + 1, NONE)] for token in tokens]
    if tokens:
        moves[0][0], moves[-1][1] = ZEROS if tokens[0] in starts else source, own
    return moves


def idle(count: int) -> list[list[int]]:
    return [[NONE] * 3] * count
