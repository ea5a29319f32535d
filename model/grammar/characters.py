"""Sets of characters, and regular expressions for every way to write one of them in a string."""

import functools
import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import TypeAlias

import numpy as np
import regex

Characters: TypeAlias = tuple[tuple[int, int], ...]  # sorted ranges of code points, each with its first and its last

NUM_CODE_POINTS = 0x110000
ANY: Characters = ((0, 0xD7FF), (0xE000, NUM_CODE_POINTS - 1))  # all but surrogates
BASIC_PLANE: Characters = ((0, 0xFFFF),)
OTHER_PLANES: Characters = ((0x10000, NUM_CODE_POINTS),)
NEEDS_NO_ESCAPE: Characters = ((0x20, 0x21), (0x23, 0x5B), (0x5D, NUM_CODE_POINTS - 1))  # in JSON
SHORT_ESCAPES = {'"': '"', "\\": "\\", "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}


def only(characters: Iterable[str]) -> Characters:
    """Return the set of just these characters."""
    return tuple((ord(character), ord(character)) for character in characters)


def unescaped(characters: Characters) -> str:
    """Return a regex for one of the characters, written as itself."""
    return "[" + "".join(rf"\x{{{first:x}}}-\x{{{last:x}}}" for first, last in characters) + "]"


@functools.lru_cache(maxsize=1024)
def in_json(characters: Characters) -> str:
    """Return a regex for one of the characters in a JSON string: as itself, or by any escape or surrogate pair."""
    alternatives = []
    if plain := _intersect(characters, NEEDS_NO_ESCAPE):
        alternatives.append(unescaped(plain))
    if letters := [letter for meant, letter in SHORT_ESCAPES.items() if _intersect(characters, only(meant))]:
        alternatives.append(rf"\\{unescaped(only(letters))}")
    if basic := _intersect(characters, BASIC_PLANE):
        alternatives.append(rf"\\u{_hex(basic, 4)}")
    for high, low in _by_leading_digit(_shift(_intersect(characters, OTHER_PLANES), -0x10000), 0x400):
        alternatives.append(rf"\\u{_hex(_shift(high, 0xD800), 4)}\\u{_hex(_shift(low, 0xDC00), 4)}")
    return "|".join(alternatives)


@functools.lru_cache(maxsize=1024)
def in_single_quotes(characters: Characters) -> str:
    """Return a regex for one of the characters in a single-quoted Python string, which has JSON's spellings too."""
    alternatives = [in_json(characters)]
    if plain := _intersect(characters, only('\t\n"')):
        alternatives.append(unescaped(plain))
    if _intersect(characters, only("'")):
        alternatives.append(r"\\'")
    return "|".join(alternatives)


@functools.lru_cache(maxsize=1024)
def matched_by(atom: str, flags: str, any_dialect: bool) -> Characters:
    """Return the characters that an atom of a regex matches, found by running it over samples.

    Regex dialects differ on whether `\\w` and the like go past ASCII. The result has the characters that match in every
    dialect or, if `any_dialect`, in any.
    """
    starts, samples = _samples(every_code_point=not atom.isascii() or bool(re.search(r"\\[pPuUx]|\[:", atom)))
    dialects = [(regex, atom)]
    if not re.search(r"\\[pP]|\[:", atom):  # which `re` lacks
        dialects += [(re, atom), (re, f"(?a:{atom})")]
    matched = np.zeros((len(dialects), len(samples)), np.bool_)
    for row, (engine, pattern) in zip(matched, dialects, strict=True):
        for run in engine.finditer(f"(?{flags}:{pattern})++", samples):
            row[run.start() : run.end()] = True
    accepted = matched.any(0) if any_dialect else matched.all(0)
    edges = np.flatnonzero(np.diff(accepted, prepend=False, append=False))
    return _intersect(((starts[first], starts[end] - 1) for first, end in edges.reshape(-1, 2).tolist()), ANY)


@functools.cache
def _samples(every_code_point: bool) -> tuple[Sequence[int], str]:
    """Divide the code points into cells. Return where each starts, then the end of the last, and a sample of each.

    An atom that is written in ASCII treats alike all the code points between two edges of the letters, the digits and
    the spaces, so one sample of each such cell is enough.
    """
    starts: Sequence[int] = range(NUM_CODE_POINTS + 1)
    if not every_code_point:
        _, everything = _samples(every_code_point=True)
        runs = (run for engine in (re, regex) for kind in "wds" for run in engine.finditer(rf"\{kind}+", everything))
        starts = sorted({*range(129), NUM_CODE_POINTS, *(edge for run in runs for edge in run.span())})
    return starts, "".join(map(chr, starts[:-1]))


def _intersect(ranges: Iterable[tuple[int, int]], others: Characters) -> Characters:
    overlaps = ((max(first, low), min(last, high)) for first, last in ranges for low, high in others)
    return tuple((first, last) for first, last in overlaps if first <= last)


def _shift(ranges: Characters, offset: int) -> Characters:
    return tuple((first + offset, last + offset) for first, last in ranges)


def _by_leading_digit(ranges: Characters, unit: int) -> list[tuple[Characters, Characters]]:
    """Write each number as digit * unit + remainder. Return the sets of digits that share a set of remainders."""
    pieces = [
        (digit, (max(first - digit * unit, 0), min(last - digit * unit, unit - 1)))
        for first, last in ranges
        for digit in range(first // unit, last // unit + 1)
    ]
    digits_by_remainders: dict[Characters, list[tuple[int, int]]] = {}
    for digit, group in groupby(pieces, key=lambda piece: piece[0]):
        digits = digits_by_remainders.setdefault(tuple(remainders for _, remainders in group), [])
        if digits and digits[-1][1] == digit - 1:
            digits[-1] = digits[-1][0], digit
        else:
            digits.append((digit, digit))
    return [(tuple(digits), remainders) for remainders, digits in digits_by_remainders.items()]


def _hex(ranges: Characters, length: int) -> str:
    """Return a regex for these numbers as `length` hexadecimal digits, in either case."""
    if not length:
        return ""
    alternatives = []
    for digits, remainders in _by_leading_digit(ranges, 16 ** (length - 1)):
        both_cases = "".join(f"{digit:x}{digit:X}" for first, last in digits for digit in range(first, last + 1))
        alternatives.append(f"[{''.join(dict.fromkeys(both_cases))}]{_hex(remainders, length - 1)}")
    return alternatives[0] if len(alternatives) == 1 else f"(?:{'|'.join(alternatives)})"
