"""Powers, logarithms and sines whose bits are the same on every processor, which a system library's are not."""

import math
from decimal import Context, Decimal

import numpy as np
from numpy.typing import NDArray

PRECISE = Context(prec=40)
# A quarter turn, in parts short enough that their multiples are exact for any angle under 2 ** 30.
QUARTER = Decimal("1.570796326794896619231321691639751442098584699687552910487")
_FIRST = round(float(QUARTER) * 2**22) / 2**22
_SECOND = round(float(PRECISE.subtract(QUARTER, Decimal(_FIRST))) * 2**45) / 2**45
QUARTER_PARTS = _FIRST, _SECOND, float(PRECISE.subtract(PRECISE.subtract(QUARTER, Decimal(_FIRST)), Decimal(_SECOND)))


def power(base: float, exponent: float) -> float:
    return float(PRECISE.power(Decimal(base), Decimal(exponent)))


def exp(value: float) -> float:
    return float(PRECISE.exp(Decimal(value)))


def log(value: float, base: float | None = None) -> float:
    natural = float(PRECISE.ln(Decimal(value)))
    return natural if base is None else natural / log(base)


def cos_and_sin(angles: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """By Taylor series, within an eighth of a turn."""
    quarters, rest = np.rint(angles / float(QUARTER)), angles
    for part in QUARTER_PARTS:
        rest = rest - quarters * part
    cos, sin, square = np.zeros_like(rest), np.zeros_like(rest), -(rest * rest)
    for degree in range(16, -1, -2):
        cos, sin = cos * square + 1 / math.factorial(degree), sin * square + 1 / math.factorial(degree + 1)
    sin, quadrant = sin * rest, quarters.astype(np.int64) % 4
    return np.choose(quadrant, [cos, -sin, -cos, sin]), np.choose(quadrant, [sin, cos, -sin, -cos])
