"""Parsing a request's JSON body into a pydantic model, and saying what is wrong with a bad one.

Parsing can take fifty times a body's size in memory, so the limits are checked on its text first.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from latentserve.service.api.http.errors import MAX_MESSAGE, ApiError
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.validation import check_length

SMALL_BODY_BYTES = 4096  # a body of up to this size parses in less time than a thread takes to wake
MAX_BODY_BYTES = 16 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 2**22  # three dense masks of the largest size
MAX_OBJECTS = 2**18  # arrays, objects and strings together

NOT_PUNCTUATION = bytes(set(range(256)) - set(b'[]{}",'))
PROMPT_IDS = re.compile(rb'"prompt"\s*+:\s*+\[([-\d\s,\[\]]*+)')  # one list of token ids, or several

Problem = Mapping[str, Any]  # an entry of pydantic's `ValidationError.errors()`


def check_body_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES // 2**20} MiB.", code="body_too_large")


def parse_body(model: type[BaseModel], data: bytearray, max_model_len: int) -> BaseModel:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ApiError(400, f"The body cannot be read: {error}.", code="invalid_json") from None
    _check_complexity(text, max_model_len)
    try:
        # The C parser holds the GIL. These hooks are Python code, so other threads can run at each number.
        raw = json.loads(text or "null", parse_int=lambda word: int(word), parse_float=lambda word: float(word))
    except ValueError as error:
        raise ApiError(400, f"The body is not JSON: {error}.", code="invalid_json") from None
    if not isinstance(raw, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    try:
        return model.model_validate(raw)
    except ValidationError as error:
        raise _validation_error(error.errors(include_url=False), raw) from None


def parsed_size(data: bytearray) -> int:
    """Estimate the memory that a parsed body takes beyond the raw body's size.

    Once parsed, a character takes up to 4 bytes, a number 40 and a pydantic model 400.
    """
    return 3 * len(data) + 40 * data.count(b",") + 400 * data.count(b"{")


class _Punctuation(NamedTuple):
    """The structure of a JSON text, found without parsing it."""

    depth_steps: NDArray[np.int8]  # for each bracket outside strings, 1 if it opens and -1 if it closes
    num_commas: int
    num_strings: int

    @classmethod
    def scan(cls, body: bytes) -> "_Punctuation":
        unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
        marks = np.frombuffer(unescaped.translate(None, NOT_PUNCTUATION), np.uint8)
        is_quote = marks == ord('"')
        in_string = np.logical_xor.accumulate(is_quote) | is_quote
        marks = marks[~in_string]
        brackets = marks[marks != ord(",")]
        depth_steps = np.where((brackets == ord("[")) | (brackets == ord("{")), np.int8(1), np.int8(-1))
        return cls(depth_steps, len(marks) - len(brackets), int(np.count_nonzero(is_quote)) // 2)


def _check_complexity(text: str, max_model_len: int) -> None:
    """Refuse a JSON text that is nested too deeply or has too many values, without parsing it."""
    if len(text) <= MAX_OBJECTS and text.count("[") + text.count("{") <= MAX_DEPTH:
        return
    body = text.encode()
    depth_steps, num_commas, num_strings = _Punctuation.scan(body)
    if depth_steps[: 2 * MAX_OBJECTS].cumsum().max(initial=0) > MAX_DEPTH:
        raise ApiError(400, f"The body's nesting is deeper than {MAX_DEPTH} levels.", code="body_too_complex")
    if np.count_nonzero(depth_steps > 0) + num_strings > MAX_OBJECTS:
        message = f"The body has more than {MAX_OBJECTS} arrays, objects and strings."
        raise ApiError(400, message, code="body_too_complex")
    _check_prompt_lengths(body, max_model_len)
    if num_commas > MAX_VALUES:
        raise ApiError(400, f"The body has more than {MAX_VALUES} values.", code="body_too_complex")


def _check_prompt_lengths(body: bytes, max_model_len: int) -> None:
    """Refuse a top-level `prompt` of more token ids than the context holds, by counting its commas."""
    match = PROMPT_IDS.search(body)
    if not match or _Punctuation.scan(body[: match.start()]).depth_steps.sum() != 1:
        return
    flat, *nested = match[1].split(b"[", MAX_OBJECTS)
    for index, ids in enumerate(nested or [flat]):
        num_tokens = ids.partition(b"]")[0].count(b",") + 1
        check_length(num_tokens, max_model_len, f"prompt[{index}]" if len(nested) > 1 else "prompt")


def _validation_error(problems: Sequence[Problem], raw: Any) -> ApiError:
    """Describe the first field that pydantic refused."""
    # Each branch of a union reports a problem, and only one of them is the branch that the user meant.
    first_field = problems[0]["loc"][:1]
    branches = [problem for problem in problems[:64] if problem["loc"][:1] == first_field]
    problem = max(branches, key=lambda branch: _relevance(branch, raw))
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, RequestError):
        return ApiError.from_request_error(cause)
    path = _field_path(problem, raw)[:MAX_MESSAGE]
    reason = _reason(problem)
    return ApiError(400, f"{path}: {reason}." if path else f"{reason}.", path or None, problem["type"])


def _relevance(problem: Problem, raw: Any) -> tuple[bool, int, bool]:
    """Rank a union's branches: one that hit a limit, then the one that got deepest, then one of the right type."""
    return problem["type"] == "too_long", len(_field_path(problem, raw)), not problem["type"].endswith("_type")


def _reason(problem: Problem) -> str:
    match problem["type"]:
        case "extra_forbidden":
            return "This field is unknown. /docs lists the fields"
        case "none_required":
            return "This field is not supported. Leave it out"
        case "union_tag_invalid":
            return "The type {tag!a:.80} is not supported. Those that are: {expected_tags}".format(**problem["ctx"])
    return problem["msg"].removeprefix("Value error, ").rstrip(".")


def _field_path(problem: Problem, raw: Any) -> str:
    """Return a problem's place in the body, such as `messages[0].content`.

    pydantic's location also names the branches of unions. Following it through the raw body shows which steps are real.
    """
    steps = problem["loc"]
    is_missing = problem["type"] == "missing"
    parent = problem["input"] if is_missing else None  # the object that lacks the field
    path = ""
    for index, step in enumerate(steps):
        if index == len(steps) - 2 and isinstance(parent, dict) and parent.get("type") == step:
            continue  # this step names a union's branch, even if a field has the same name
        if isinstance(raw, list) and isinstance(step, int):
            path += f"[{step}]"
            raw = raw[step] if step < len(raw) else None
        elif isinstance(raw, dict) and (step in raw or (is_missing and index == len(steps) - 1)):
            path += f".{step}"
            raw = raw.get(step)
    return path.removeprefix(".")
