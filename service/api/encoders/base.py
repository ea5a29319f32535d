"""What embedding and reranking share: limits, tokenizing, and running the encoder on the engine's thread."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated

import numpy as np
from anyio.from_thread import check_cancelled
from fastapi import Request
from pydantic import Field

from latentserve.model.encoders.encoder import EncoderInput, Vectors
from latentserve.service.api.core.bodies import WHOLE_NUMBER, Id, LenientBody
from latentserve.service.api.core.foreign_fields import FOREIGN_ENCODING_FIELDS
from latentserve.service.api.core.prompts import check_text_size
from latentserve.service.api.core.service import Service
from latentserve.service.api.core.state import PROMPT_TOKEN_BYTES
from latentserve.service.api.http.errors import ApiError
from latentserve.service.api.http.usage import TokenCounts
from latentserve.service.engine.embedder import Embedder, EncodeRequest
from latentserve.service.engine.errors import RequestError

MAX_TEXTS = 2048
MAX_TOKENS = 2**20  # in all of a request's texts
TOKENIZER_BATCH = 2**16  # characters that are tokenized in one call


class EncoderBody(LenientBody):
    """The fields that the embedding and reranking routes share."""

    foreign = FOREIGN_ENCODING_FIELDS

    model: Id | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1), WHOLE_NUMBER] | None = Field(
        None, description="Cut each input to so many tokens, or with -1 to what the model takes"
    )

    def max_text_tokens(self, embedder: Embedder, num_special: int) -> int:
        """Return how many tokens an input may keep, beside `num_special` special tokens."""
        context = embedder.encoder.spec.context
        limit = self.truncate_prompt_tokens
        if limit is None or limit == -1:
            return context - num_special
        if not num_special < limit <= context:
            problem = f"truncate_prompt_tokens is {limit}, but must be -1, or from {num_special + 1} to {context}."
            raise RequestError("truncate_prompt_tokens", problem)
        return limit - num_special

    def check_fit(self, field: str, num_tokens: int, embedder: Embedder) -> None:
        """Refuse an input that is too long for the model, unless the request lets it be truncated."""
        context = embedder.encoder.spec.context
        if self.truncate_prompt_tokens is None and num_tokens > context:
            problem = f"{field} has {num_tokens} tokens, and the model takes {context}."
            advice = "Split it, or send truncate_prompt_tokens: -1 to have it cut."
            raise RequestError(field, f"{problem} {advice}", "context_length_exceeded")


def tokenize_texts(embedder: Embedder, texts: Sequence[str], field: str) -> Iterator[list[int]]:
    """Yield each text's ids, without special tokens. Texts go in small batches, so an error ends the work early."""
    batch = []
    batch_size = 0
    for index, text in enumerate(texts):
        check_text_size(text, f"{field}[{index}]")
        batch.append(text.lower() if embedder.encoder.spec.lower_case else text)
        batch_size += len(text)
        if batch_size > TOKENIZER_BATCH or index == len(texts) - 1:
            check_cancelled()
            yield from embedder.tokenizer.encode_each(batch)
            batch = []
            batch_size = 0


def collect_inputs(inputs: Iterator[EncoderInput], field: str) -> list[EncoderInput]:
    """Make a list of the encoder's inputs, and stop as soon as they pass the limit on tokens."""
    collected = []
    num_tokens = 0
    for text in inputs:
        num_tokens += len(text.ids)
        if num_tokens > MAX_TOKENS:
            raise RequestError(field, f"{field} has over {MAX_TOKENS} tokens in all. Send it in several requests.")
        collected.append(text)
    return collected


async def run_encoder(
    service: Service, raw_request: Request, name: str, embedder: Embedder, inputs: list[EncoderInput]
) -> tuple[Vectors, int]:
    """Return the encoder's output for each input, and the number of tokens in all of them."""
    log = raw_request.scope["log"]
    job = raw_request.scope["job"]
    num_tokens = sum(len(text.ids) for text in inputs)
    service.state.key_limits.reserve(job, num_tokens, can_be_split=len(inputs) > 1)
    output_bytes = 8 * len(inputs) * embedder.encoder.spec.model.hidden_size
    job.charge(PROMPT_TOKEN_BYTES * num_tokens + output_bytes)
    log.encoder = name
    service.state.metrics.count_tokens(job, name)
    request = EncodeRequest(inputs, job.owner)
    service.engine_thread.call(partial(embedder.add, request))
    try:
        vectors = await asyncio.wrap_future(request.future)
    finally:  # a request that is cut short counts the texts that the encoder had begun
        job.tokens.add(TokenCounts(prompt_tokens=sum(len(text.ids) for text in inputs[: request.num_started])))
    if not np.isfinite(vectors).all():
        raise ApiError(500, "The model's result is NaN or infinite.", code="generation_failed")
    metrics = service.state.metrics.of_model(name)
    metrics.encoded_texts.inc(len(inputs))
    metrics.e2e_request_latency.observe(time.monotonic() - log.arrival_time)
    return vectors, num_tokens
