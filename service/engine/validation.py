"""What a request must satisfy before the model runs it."""

import math
import re
from collections.abc import Collection, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from latentserve.kernels.masks import Ints, Mask
from latentserve.model.spec import ModelSpec
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.request import SAMPLING_OPTIONS, PromptImage, Request, Sampling

MAX_SPAN_TOKENS = 4096  # the longest span whose tokens may see later ones, and that so cannot be chunked
MAX_BIAS = 1e30  # the largest `logit_bias`. Times any penalty, it stays finite in fp32.
LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def check_request(request: Request, spec: ModelSpec, max_model_len: int, *, has_tokenizer: bool) -> None:
    """Raise `RequestError` if this model cannot serve the request."""
    check_length(len(request.prompt), max_model_len)
    _check_number("max_tokens", request.max_tokens, 0, math.inf)
    _check_number("top_logprobs", request.top_logprobs, 0, math.inf, integer=True)
    _check_number("priority", request.priority, -math.inf, math.inf, integer=True)
    if request.prompt_logprobs is not None:
        _check_number("prompt_logprobs", request.prompt_logprobs, 0, math.inf, integer=True)
    elif request.return_prompt_ranks:
        raise RequestError("return_prompt_ranks", "return_prompt_ranks needs prompt_logprobs. Set that to 0 or more.")
    check_token_ids("logprob_token_ids", request.logprob_token_ids, spec.vocab_size)
    check_token_ids("prompt", request.prompt, spec.vocab_size)
    check_token_ids("stop_token_ids", request.stop_token_ids, spec.vocab_size)
    _check_sampling(request.sampling, spec.vocab_size)
    if not all(isinstance(stop, str) and stop for stop in request.stop):
        raise RequestError("stop", "stop must hold strings, none of them empty.")
    if request.stop and not has_tokenizer:
        raise RequestError("stop", "stop needs a tokenizer, and the model has none. Use stop_token_ids.")
    if not isinstance(request.cache_salt, str) or LONE_SURROGATE.search(request.cache_salt):
        raise RequestError("cache_salt", "cache_salt must be text.")
    _check_mask(request.mask, len(request.prompt), spec)
    if request.positions is not None:
        _check_positions(request.positions, len(request.prompt), spec)
    _check_images(request.images, len(request.prompt))


def check_length(tokens: int, max_model_len: int, field: str = "prompt", *, at_least: bool = False) -> None:
    """Refuse a prompt that is empty or too long. With `at_least`, `tokens` is only a lower bound of its length."""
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
    if not all(issubclass(id_type, Integral) for id_type in set(map(type, ids))):
        raise RequestError(field, f"{field} must hold token ids, which are integers. The tokenizer makes them of text.")
    for extreme in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= extreme < vocab_size:
            raise RequestError(field, f"{field} has the token id {extreme}, outside 0 to {vocab_size - 1}.")


def _check_sampling(sampling: Sampling, vocab_size: int) -> None:
    for name, option in SAMPLING_OPTIONS.items():
        _check_number(name, getattr(sampling, name), option.low, option.high, integer=option.is_integer)
    check_token_ids("logit_bias", sampling.logit_bias, vocab_size)
    for token_id, bias in sampling.logit_bias.items():
        _check_number("logit_bias", bias, -math.inf, MAX_BIAS, subscript=f"[{token_id}]")


def _check_number(
    field: str, value: Any, low: float, high: float, *, integer: bool = False, subscript: str = ""
) -> None:
    if value is None or isinstance(value, str) or not low <= value <= high:
        raise RequestError(field, f"{field}{subscript} is {value!r}, outside {low} to {high}.")
    if integer and not isinstance(value, Integral):
        raise RequestError(field, f"{field} is {value}, but must be an integer.")


def _check_images(images: Sequence[PromptImage], length: int) -> None:
    if not all(isinstance(image, PromptImage) for image in images):
        raise RequestError("images", "images cannot be given by hand. Engine.chat_request makes a request with them.")
    if images and images[-1].end > length:
        raise RequestError("images", f"The last image ends at token {images[-1].end}, and the prompt has {length}.")


def _check_mask(mask: Mask, length: int, spec: ModelSpec) -> None:
    if not isinstance(mask, Mask):
        raise RequestError("mask", f"mask is a {type(mask).__name__}. Build one with latentserve.kernels.masks.")
    if mask.length not in (0, length):
        raise RequestError("mask", f"The mask covers {mask.length} tokens, and the prompt has {length}.")
    if len(mask.start) > length:
        problem = f"A window has {len(mask.start)} sinks, and the prompt has {length} tokens."
        raise RequestError("mask", f"{problem} Beside a wider window with fewer sinks, they must be in the prompt.")
    if spec.recurrent and mask.document_starts is None:
        problem = "This model has recurrent layers, in which a token follows from all those before it in its document."
        raise RequestError("mask", f"{problem} It can honour only the causal and documents masks.")
    longest_span = int(np.diff(mask.cuts).max(initial=0))
    if longest_span > MAX_SPAN_TOKENS:
        raise RequestError(
            "mask",
            f"The mask ties {longest_span} tokens together, and the limit is {MAX_SPAN_TOKENS}. "
            "Shorten the span in which tokens see later ones.",
        )
    if mask.dense is not None and len(mask.dense) > 1:
        if spec.sparse:
            raise RequestError("mask", "A sparse-attention model cannot take a mask for each head. Send [query, key].")
        if len(mask.dense) != spec.shape.heads:
            raise RequestError("mask", f"The mask has {len(mask.dense)} heads, and the model {spec.shape.heads}.")


def _check_positions(positions: Ints, length: int, spec: ModelSpec) -> None:
    def refuse_first(is_wrong: Any, problem: str) -> None:
        if is_wrong.any():
            index = int(is_wrong.argmax())
            raise RequestError(f"positions[{index}]", f"positions[{index}] is {positions[index].tolist()}, {problem}.")

    if positions.shape[1:] not in ((), (3,)) or not positions.ndim or not np.issubdtype(positions.dtype, np.integer):
        found = f"shape {list(positions.shape)} and type {positions.dtype}"
        raise RequestError("positions", f"positions has {found}, and needs an integer, or three, for each token.")
    if len(positions) != length:
        raise RequestError("positions", f"positions has {len(positions)} entries, and the prompt {length} tokens.")
    by_axis = positions.reshape(length, -1)
    out_of_range = (by_axis < 0) | (by_axis >= spec.max_positions)
    refuse_first(out_of_range.any(axis=1), f"outside 0 to {spec.max_positions - 1}")
    if not spec.has_position_axes:
        axes_differ = by_axis != by_axis[:, :1]
        refuse_first(axes_differ.any(axis=1), "but the model has no mrope_section to read three axes")
