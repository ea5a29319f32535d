"""Limits on a JSON body, checked on its bytes. Parsing holds the GIL, and can take fifty times the body's memory."""

import json

import numpy as np

from latentserve.service.api.core.errors import ApiError

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 2**22  # three dense masks of the largest size
MAX_PARTS = 2**18  # arrays, objects and strings

CONTENT = bytes(set(range(256)) - set(b'[]{}",'))


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ApiError(413, f"The body is over the limit of {MAX_BYTES // 2**20} MiB.", code="body_too_large")


def check_structure(body: bytes) -> None:
    if body.count(b"[") + body.count(b"{") <= MAX_DEPTH and len(body) <= MAX_PARTS:
        return
    body = body.decode(json.detect_encoding(body), "replace").encode()  # as `json.loads` will read it
    marks = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, CONTENT), np.uint8)
    quotes = marks == ord('"')
    marks = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    commas, opens = marks == ord(","), (marks == ord("[")) | (marks == ord("{"))
    if np.count_nonzero(commas) > MAX_VALUES:
        raise ApiError(400, f"The body has more than {MAX_VALUES} values.")
    if np.count_nonzero(opens) + np.count_nonzero(quotes) // 2 > MAX_PARTS:
        raise ApiError(400, f"The body has more than {MAX_PARTS} arrays, objects and strings.")
    if np.where(opens[~commas][: 2 * MAX_PARTS], 1, -1).cumsum().max(initial=0) > MAX_DEPTH:
        raise ApiError(400, f"The body's nesting is deeper than {MAX_DEPTH} levels.")
