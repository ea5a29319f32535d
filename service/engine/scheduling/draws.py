"""The draws. `Backend.sample` turns one into a token."""

import hashlib

GREEDY_BELOW = 1e-5  # a temperature


def hashed_point(seed: int, choice: int, position: int) -> int:
    """53 uniform bits that depend on these three numbers alone."""
    digest = hashlib.blake2b(f"{seed} {choice} {position}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 11
