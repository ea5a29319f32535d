"""Sets of characters, and every way to spell one of them in a JSON string."""

import functools
import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import TypeAlias

import numpy as np
import regex

Characters: TypeAlias = tuple[tuple[int, int], ...]  # runs of code points, each with its last

END = 0x110000
ANY: Characters = ((0, 0xD7FF), (0xE000, END - 1))
UNESCAPED: Characters = ((0x20, 0x21), (0x23, 0x5B), (0x5D, END - 1))
SHORT_ESCAPES = {'"': '"', "\\": "\\", "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}


def only(character: str) -> Characters:
    return ((ord(character), ord(character)),)


def bare(characters: Characters) -> str:
    """A regex for one of them, as itself."""
    return "[" + "".join(rf"\x{{{first:x}}}-\x{{{last:x}}}" for first, last in characters) + "]"


@functools.lru_cache(maxsize=1024)
def in_json(characters: Characters) -> str:
    """A regex for one of them: as itself, by a letter, by its number, or as a pair of surrogates."""
    ways = [bare(plain)] if (plain := _within(characters, UNESCAPED)) else []
    letters = [letter for meant, letter in SHORT_ESCAPES.items() if _within(characters, only(meant))]
    ways += [rf"\\{bare(sum(map(only, letters), ()))}"] if letters else []
    ways += [rf"\\u{_hex(basic, 4)}"] if (basic := _within(characters, ((0, 0xFFFF),))) else []
    for highs, lows in _by_leading_digit(_moved(_within(characters, ((0x10000, END),)), -0x10000), 0x400):
        ways.append(rf"\\u{_hex(_moved(highs, 0xD800), 4)}\\u{_hex(_moved(lows, 0xDC00), 4)}")
    return "|".join(ways)


@functools.lru_cache(maxsize=1024)
def in_single_quotes(characters: Characters) -> str:
    """A regex for one of them in a Python string: as in JSON, and quotes and line breaks as themselves too."""
    ways = [in_json(characters)]
    ways += [bare(plain)] if (plain := _within(characters, sum(map(only, '\t\n"'), ()))) else []
    ways += [r"\\'"] if _within(characters, only("'")) else []
    return "|".join(ways)


@functools.lru_cache(maxsize=1024)
def matched_by(atom: str, flags: str, wide: bool) -> Characters:
    """Validators differ on whether `\\w` and the like go past ASCII. These match either way or, if `wide`, one way."""
    starts, samples = _samples(every=not atom.isascii() or bool(re.search(r"\\[pPuUx]|\[:", atom)))
    readings = [(regex, atom)] + [(re, atom), (re, f"(?a:{atom})")] * (not re.search(r"\\[pP]|\[:", atom))
    found = np.zeros((len(readings), len(samples)), np.bool_)
    for own, (engine, spelled) in zip(found, readings, strict=True):
        for run in engine.finditer(f"(?{flags}:{spelled})++", samples):
            own[run.start() : run.end()] = True
    edges = np.flatnonzero(np.diff(found.any(0) if wide else found.all(0), prepend=False, append=False))
    return _within(((starts[first], starts[end] - 1) for first, end in edges.reshape(-1, 2).tolist()), ANY)


@functools.cache
def _samples(every: bool) -> tuple[Sequence[int], str]:
    """Where each cell of code points starts, with the end of the last, and each one's first character.

    A set that is written in ASCII treats alike all that lie between two edges of the letters, digits and spaces.
    """
    starts: Sequence[int] = range(END + 1)
    if not every:
        everything = _samples(every=True)[1]
        runs = (run for engine in (re, regex) for kind in "wds" for run in engine.finditer(rf"\{kind}+", everything))
        starts = sorted({*range(129), END, *(edge for run in runs for edge in run.span())})
    return starts, "".join(map(chr, starts[:-1]))


def _within(runs: Iterable[tuple[int, int]], bounds: Characters) -> Characters:
    cut = ((max(first, low), min(last, high)) for first, last in runs for low, high in bounds)
    return tuple((first, last) for first, last in cut if first <= last)


def _moved(runs: Characters, by: int) -> Characters:
    return tuple((first + by, last + by) for first, last in runs)


def _by_leading_digit(runs: Characters, unit: int) -> list[tuple[Characters, Characters]]:
    """Leading digits, each `unit` numbers wide, with the remainders that may follow them."""
    pieces = [
        (digit, (max(first - digit * unit, 0), min(last - digit * unit, unit - 1)))
        for first, last in runs
        for digit in range(first // unit, last // unit + 1)
    ]
    digits: dict[Characters, list[tuple[int, int]]] = {}
    for digit, own in groupby(pieces, key=lambda piece: piece[0]):
        same = digits.setdefault(tuple(rest for _, rest in own), [])
        same.append((same.pop()[0] if same and same[-1][1] == digit - 1 else digit, digit))
    return [(tuple(leading), rests) for rests, leading in digits.items()]


def _hex(runs: Characters, digits: int) -> str:
    """A regex for these numbers, in either case."""
    if not digits:
        return ""
    ways = []
    for leading, rests in _by_leading_digit(runs, 16 ** (digits - 1)):
        spelled = (f"{digit:x}{digit:X}" for first, last in leading for digit in range(first, last + 1))
        ways.append(f"[{''.join(dict.fromkeys(''.join(spelled)))}]{_hex(rests, digits - 1)}")
    return ways[0] if len(ways) == 1 else f"(?:{'|'.join(ways)})"
