"""What embedding and reranking share: texts become tokens, and wait for their turn on the engines' thread."""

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
from latentserve.service.api.core.bodies import WHOLE, LenientBody
from latentserve.service.api.core.foreign_fields import ENCODING
from latentserve.service.api.core.names import Id
from latentserve.service.api.core.prompts import check_size
from latentserve.service.api.core.service import PROMPT_TOKEN_BYTES, Service
from latentserve.service.api.http.errors import ApiError
from latentserve.service.engine.embedder import Embedder, EncodeRequest
from latentserve.service.engine.errors import RequestError

MAX_TEXTS = 2048
MAX_TOKENS = 2**20  # in all of them
AT_ONCE = 2**16  # characters that are tokenized in one call


class EncoderBody(LenientBody):
    foreign = ENCODING

    model: Id | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1), WHOLE] | None = Field(
        None, description="Cut each input to so many tokens, or with -1 to what the model takes"
    )

    def room(self, embedder: Embedder, marks: int) -> int:
        """For an input's own tokens, beside so many special ones."""
        context, asked = embedder.encoder.spec.context, self.truncate_prompt_tokens
        if asked not in (None, -1) and not marks < (asked or 0) <= context:
            problem = f"truncate_prompt_tokens is {asked}, but must be -1, or from {marks + 1} to {context}."
            raise RequestError("truncate_prompt_tokens", problem)
        return (asked if asked and asked > 0 else context) - marks

    def check_fit(self, field: str, tokens: int, embedder: Embedder) -> None:
        if self.truncate_prompt_tokens is None and tokens > (context := embedder.encoder.spec.context):
            problem = f"{field} has {tokens} tokens, and the model takes {context}."
            advice = "Split it, or send truncate_prompt_tokens: -1 to have it cut."
            raise RequestError(field, f"{problem} {advice}", "context_length_exceeded")


def tokenized(embedder: Embedder, texts: Sequence[str], field: str) -> Iterator[list[int]]:
    """Without special tokens. A few texts are read at a time, so that a fault ends the work."""
    some, size = list[str](), 0
    for index, text in enumerate(texts):
        check_size(text, f"{field}[{index}]")
        some.append(text.lower() if embedder.encoder.spec.lower_case else text)
        if (size := size + len(text)) > AT_ONCE or index == len(texts) - 1:
            check_cancelled()
            yield from embedder.tokenizer.encode_each(some)
            some, size = [], 0


def within_limit(texts: Iterator[EncoderInput], field: str) -> list[EncoderInput]:
    kept, tokens = [], 0
    for text in texts:
        if (tokens := tokens + len(text.ids)) > MAX_TOKENS:
            raise RequestError(field, f"{field} has over {MAX_TOKENS} tokens in all. Send it in several requests.")
        kept.append(text)
    return kept


async def encoded(
    service: Service, http: Request, embedder: Embedder, texts: list[EncoderInput]
) -> tuple[Vectors, int]:
    """With the count of their tokens."""
    record, tokens, waiting = http.scope["record"], sum(len(text.ids) for text in texts), EncodeRequest(texts)
    http.scope["job"].hold(PROMPT_TOKEN_BYTES * tokens + 8 * len(texts) * embedder.encoder.spec.model.hidden_size)
    record.facts = {"prompt_tokens": tokens}
    service.worker.call(partial(embedder.queue.append, waiting))
    vectors = await asyncio.wrap_future(waiting.future)
    if not np.isfinite(vectors).all():
        raise ApiError(500, "The model's result is NaN or infinite.", code="generation_failed")
    service.metrics.prompt_tokens.inc(tokens)
    service.metrics.encoded.inc(len(texts))
    service.metrics.end_to_end.observe(time.monotonic() - record.arrived)
    return vectors, tokens
