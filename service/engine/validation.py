"""What a request must satisfy before the model runs it."""

import math
import re
from collections.abc import Collection
from numbers import Integral
from typing import Any

import numpy as np

from latentserve.kernels.masks import Ints, Mask
from latentserve.model.spec import ModelSpec
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.request import Request

MAX_CUT_DISTANCE = 4096  # tokens that must go through each layer together
MAX_BIAS = 1e30  # times any penalty, it stays finite in fp32
WHOLE = ("top_k", "top_logprobs", "prompt_logprobs")
RANGES = {
    **dict.fromkeys(("max_tokens", *WHOLE), (0, math.inf)),
    **dict.fromkeys(("top_p", "min_p"), (0, 1)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), (-2, 2)),
    "temperature": (0, 1000),
    "repetition_penalty": (0.001, 1000),
}


def check_request(request: Request, spec: ModelSpec, max_model_len: int, *, has_tokenizer: bool) -> None:
    check_length(len(request.prompt), max_model_len)
    _check_ranges(request)
    check_token_ids("prompt", request.prompt, spec.vocab_size)
    check_token_ids("stop_token_ids", request.stop_token_ids, spec.vocab_size)
    check_token_ids("logit_bias", request.sampling.logit_bias, spec.vocab_size)
    for token, bias in request.sampling.logit_bias.items():
        _check_range("logit_bias", f"logit_bias[{token}]", bias, -math.inf, MAX_BIAS)
    if not all(isinstance(stop, str) and stop for stop in request.stop):
        raise RequestError("stop", "stop must hold strings, none of them empty.")
    if request.stop and not has_tokenizer:
        raise RequestError("stop", "stop needs a tokenizer, and the model has none. Use stop_token_ids.")
    if not isinstance(request.cache_salt, str) or re.search("[\ud800-\udfff]", request.cache_salt):
        raise RequestError("cache_salt", "cache_salt must be text.")
    _check_mask(request.mask, len(request.prompt), spec)
    if request.positions is not None:
        _check_positions(request.positions, len(request.prompt), spec)


def check_length(tokens: int, max_model_len: int, field: str = "prompt", *, at_least: bool = False) -> None:
    if not tokens:
        raise RequestError(field, f"{field} is empty. Send at least one token.")
    if tokens > max_model_len:
        raise RequestError(
            field,
            f"The prompt has {'at least ' if at_least else ''}{tokens} tokens and the context holds {max_model_len}. "
            "Shorten the prompt, or start the server with a larger --max-model-len or --kv-cache-tokens.",
            "context_length_exceeded",
        )


def check_token_ids(field: str, ids: Collection[int], vocab_size: int) -> None:
    if not all(issubclass(kind, Integral) for kind in set(map(type, ids))):
        raise RequestError(field, f"{field} must hold token ids, which are integers. The tokenizer makes them of text.")
    for extreme in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= extreme < vocab_size:
            raise RequestError(field, f"{field} has the token id {extreme}, outside 0 to {vocab_size - 1}.")


def _check_ranges(request: Request) -> None:
    values = vars(request) | vars(request.sampling)
    for name, (low, high) in RANGES.items():
        if values[name] is None and name == "prompt_logprobs":
            continue
        _check_range(name, name, values[name], low, high)
        if name in WHOLE and not isinstance(values[name], Integral):
            raise RequestError(name, f"{name} is {values[name]}, but must be an integer.")


def _check_range(field: str, name: str, value: Any, low: float, high: float) -> None:
    if value is None or isinstance(value, str) or not low <= value <= high:
        raise RequestError(field, f"{name} is {value!r}, outside {low} to {high}.")


def _check_mask(mask: Mask, length: int, spec: ModelSpec) -> None:
    if not isinstance(mask, Mask):
        raise RequestError("mask", f"mask is a {type(mask).__name__}. Build one with latentserve.kernels.masks.")
    if len(mask.start) not in (0, length):
        raise RequestError("mask", f"The mask covers {len(mask.start)} tokens, and the prompt has {length}.")
    if spec.recurrent and mask.document_starts is None:
        problem = "This model has recurrent layers, in which a token follows from all those before it in its document."
        raise RequestError("mask", f"{problem} It can honour only the causal and documents masks.")
    if (distance := int(np.diff(mask.cuts).max(initial=0))) > MAX_CUT_DISTANCE:
        raise RequestError(
            "mask",
            f"The mask ties {distance} tokens together, and the limit is "
            f"{MAX_CUT_DISTANCE}. Shorten the span in which tokens see later ones.",
        )
    if mask.dense is not None and len(mask.dense) > 1:
        if spec.sparse:
            raise RequestError("mask", "A sparse-attention model cannot take a mask for each head. Send [query, key].")
        if len(mask.dense) != spec.shape.heads:
            raise RequestError("mask", f"The mask has {len(mask.dense)} heads, and the model {spec.shape.heads}.")


def _check_positions(positions: Ints, length: int, spec: ModelSpec) -> None:
    if positions.shape[1:] not in ((), (3,)) or not positions.ndim or not np.issubdtype(positions.dtype, np.integer):
        found = f"shape {list(positions.shape)} and type {positions.dtype}"
        raise RequestError("positions", f"positions has {found}, and needs an integer, or three, for each token.")
    if len(positions) != length:
        raise RequestError("positions", f"positions has {len(positions)} entries, and the prompt {length} tokens.")
    by_axis = positions.reshape(length, -1)
    for token in np.flatnonzero(((by_axis < 0) | (by_axis >= spec.max_positions)).any(axis=1)):
        message = f"positions[{token}] is {positions[token].tolist()}, outside 0 to {spec.max_positions - 1}."
        raise RequestError(f"positions[{token}]", message)
    for token in [] if spec.has_position_axes else np.flatnonzero((by_axis != by_axis[:, :1]).any(axis=1)):
        message = (
            f"positions[{token}] is {positions[token].tolist()}, but the model has no mrope_section to read three axes."
        )
        raise RequestError(f"positions[{token}]", message)
