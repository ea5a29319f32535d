"""Limits on a JSON body, checked on its text, as parsing can take fifty times the body's memory."""

import re

import numpy as np
from numpy.typing import NDArray

from latentserve.service.api.http.errors import ApiError
from latentserve.service.engine.validation import check_length

SMALL_BODY = 4096  # bytes, which parse in less time than a thread takes to wake
MAX_BYTES = 16 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 2**22  # three dense masks of the largest size
MAX_PARTS = 2**18  # arrays, objects and strings

CONTENT = bytes(set(range(256)) - set(b'[]{}",'))
PROMPT_IDS = re.compile(rb'"prompt"\s*+:\s*+\[([-\d\s,\[\]]*+)')  # one list of token ids, or several


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ApiError(413, f"The body is over the limit of {MAX_BYTES // 2**20} MiB.", code="body_too_large")


def check_structure(text: str, context: int) -> None:
    """`context` is the most tokens that a prompt may have."""
    if len(text) <= MAX_PARTS and text.count("[") + text.count("{") <= MAX_DEPTH:
        return
    body = text.encode()
    nesting, commas, strings = _outline(body)
    if nesting[: 2 * MAX_PARTS].cumsum().max(initial=0) > MAX_DEPTH:
        raise ApiError(400, f"The body's nesting is deeper than {MAX_DEPTH} levels.", code="body_too_complex")
    if np.count_nonzero(nesting > 0) + strings > MAX_PARTS:
        raise ApiError(400, f"The body has more than {MAX_PARTS} arrays, objects and strings.", code="body_too_complex")
    _check_prompts(body, context)
    if commas > MAX_VALUES:
        raise ApiError(400, f"The body has more than {MAX_VALUES} values.", code="body_too_complex")


def _outline(body: bytes) -> tuple[NDArray[np.int8], int, int]:
    """1 or -1 for each bracket that opens or closes, and the counts of commas and strings."""
    marks = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, CONTENT), np.uint8)
    quotes = marks == ord('"')
    marks = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    brackets = marks[marks != ord(",")]
    nesting = np.where((brackets == ord("[")) | (brackets == ord("{")), np.int8(1), np.int8(-1))
    return nesting, len(marks) - len(brackets), int(np.count_nonzero(quotes)) // 2


def _check_prompts(body: bytes, context: int) -> None:
    if not (found := PROMPT_IDS.search(body)) or _outline(body[: found.start()])[0].sum() != 1:
        return
    lists = found[1].split(b"[", MAX_PARTS)
    for index, ids in enumerate(lists[1:] or lists):
        check_length(ids.partition(b"]")[0].count(b",") + 1, context, f"prompt[{index}]" if lists[2:] else "prompt")
