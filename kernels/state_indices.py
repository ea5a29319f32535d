"""State indices: which stored states a recurrent layer reads and writes at each token (`Batch.moves`).

A token has three indices into the layer's states. The first is read before the token. The other two are written after
it: the sequence's running state, and a snapshot for prefix caching. Tokens that come before their sequence's first
read write nothing, and give zeros.
"""

from collections.abc import Mapping

from latentserve.kernels.masks import Mask

# Special values of an index.
NONE = -1  # nothing is read or written: the state carries on from the previous token
ZEROS = -2  # the state that is read is all zeros, as at the start of a document

# The columns of a token's indices.
READ = 0
WRITE_RUNNING = 1
WRITE_SNAPSHOT = 2
WRITES = (WRITE_RUNNING, WRITE_SNAPSHOT)


def state_indices(
    tokens: range, mask: Mask, source: int, running: int, snapshots: Mapping[int, int]
) -> list[list[int]]:
    """Return the indices of consecutive tokens of one sequence, which start from state `source` and end in `running`.

    `snapshots` maps a number of tokens to the state that receives the snapshot taken after that many.
    """
    starts = mask.document_starts
    assert starts is not None
    indices = [[ZEROS if token in starts else NONE, NONE, snapshots.get(token + 1, NONE)] for token in tokens]
    if tokens:
        indices[0][READ] = ZEROS if tokens[0] in starts else source
        indices[-1][WRITE_RUNNING] = running
    return indices


def no_state_indices(count: int) -> list[list[int]]:
    """Return the indices of `count` tokens that read and write no state, such as padding and draft tokens."""
    return [[NONE] * 3] * count
