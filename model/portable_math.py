"""Powers, logarithms and sines whose bits are the same on every processor, which a system library's are not."""

import math
from decimal import Context, Decimal

import numpy as np
from numpy.typing import NDArray

PRECISE = Context(prec=40)
HALF_PI = Decimal("1.570796326794896619231321691639751442098584699687552910487")


def _split_half_pi() -> tuple[float, float, float]:
    """Split pi / 2 into parts so short that their multiples are exact for any angle under 2 ** 30 (Cody and Waite)."""
    high = round(float(HALF_PI) * 2**22) / 2**22
    remainder = PRECISE.subtract(HALF_PI, Decimal(high))
    middle = round(float(remainder) * 2**45) / 2**45
    return high, middle, float(PRECISE.subtract(remainder, Decimal(middle)))


HALF_PI_PARTS = _split_half_pi()


def power(base: float, exponent: float) -> float:
    return float(PRECISE.power(Decimal(base), Decimal(exponent)))


def exp(value: float) -> float:
    return float(PRECISE.exp(Decimal(value)))


def log(value: float, base: float | None = None) -> float:
    natural = float(PRECISE.ln(Decimal(value)))
    return natural if base is None else natural / log(base)


def cos_and_sin(angles: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Reduce the angles to within pi / 4 of a multiple of pi / 2, and sum the two Taylor series there."""
    multiples = np.rint(angles / float(HALF_PI))
    reduced = angles
    for part in HALF_PI_PARTS:
        reduced = reduced - multiples * part
    minus_square = -(reduced * reduced)
    cos = np.zeros_like(reduced)
    sin = np.zeros_like(reduced)
    for degree in range(16, -1, -2):
        cos = cos * minus_square + 1 / math.factorial(degree)
        sin = sin * minus_square + 1 / math.factorial(degree + 1)
    sin = sin * reduced
    quadrant = multiples.astype(np.int64) % 4
    return np.choose(quadrant, [cos, -sin, -cos, sin]), np.choose(quadrant, [sin, cos, -sin, -cos])
