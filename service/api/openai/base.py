"""What /v1/completions and /v1/chat/completions share: their common fields, and the envelope around their choices."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from latentserve.service.api.core.bodies import LenientBody
from latentserve.service.api.core.fields import LogprobFields, sampling_field
from latentserve.service.api.core.prompt_logprobs import PromptLogprobs, format_prompt_logprobs
from latentserve.service.api.core.reply import Reply
from latentserve.service.api.core.service import Service
from latentserve.service.api.core.structured_outputs import Structure
from latentserve.service.api.http.encoding import Json
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.request import Request, Token
from latentserve.service.engine.sequence import has_cacheable_scores

MAX_CHOICES = 128
MAX_SEQUENCES = 1024  # prompts times n
MAX_PROMPT_TOKENS = 2**20  # in all of those sequences
# This limit applies instead with prompt logprobs. If the prefix cache cannot keep them, a quarter of it does.
MAX_SCORED_TOKENS = 2**18

# OpenAI's fields that are refused, each with its no-op values. Those of other servers are in core/foreign_fields.py.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("audio", "prediction", "web_search_options"), ()),
    "store": (False,),
    "modalities": (["text"],),
    "function_call": ("none", "auto"),
}


def response_format_structure(format_type: str, schema: Json | None, field: str, schema_field: str) -> Structure | None:
    """Return the structure of a response format, whose type is `text`, `json_object` or `json_schema`."""
    if format_type == "text":
        return None
    if format_type == "json_object":
        return Structure.of_schema(schema or {"type": "object"}, field)
    if schema is None:
        raise RequestError(f"{field}.{schema_field}", f"{field}.{schema_field} is required for its type.")
    return Structure.of_schema(schema, field)


class StreamOptions(LenientBody):
    include_usage: bool = False


class NamedSchema(LenientBody):
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(LenientBody):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema", description="As llama.cpp's clients send it")

    def structure(self) -> Structure | None:
        schema = self.json_schema.schema_ if self.json_schema else self.schema_
        return response_format_structure(self.type, schema, "response_format", "json_schema")


class OpenAIBody(LogprobFields):
    """The fields of both routes."""

    model_config = ConfigDict(extra="ignore")
    unsupported = UNSUPPORTED

    temperature: float = sampling_field("temperature", default=1)
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0, description="It wins over max_tokens")
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    best_of: int | None = Field(None, description="Only the same as n")
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat.model_validate({"type": "text"})
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = Field(False, description="In logprobs, write each token as token_id:ID")

    @model_validator(mode="after")
    def _check_best_of(self) -> "OpenAIBody":
        if self.best_of not in (None, self.n):
            raise RequestError("best_of", "best_of is not supported, unless it equals n. Leave it out.")
        return self

    def max_tokens_or(self, default: int) -> int:
        return next(value for value in (self.max_completion_tokens, self.max_tokens, default) if value is not None)

    def structure(self) -> Structure | None:
        return self.structure_or(self.response_format.structure())


# These describe responses in the OpenAPI document. Replies build plain dicts.


class PromptDetails(BaseModel):
    cached_tokens: int


class OpenAIUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class Envelope(BaseModel):
    id: str
    object: str
    created: int
    model: str
    usage: OpenAIUsage
    system_fingerprint: str
    seed: int


class Choice(BaseModel):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"]
    prompt_logprobs: PromptLogprobs | None = None
    token_ids: list[int] | None = None


def check_total_tokens(num_tokens: int, request: Request) -> None:
    """Limit the prompt tokens of all of a body's sequences together. `request` is any one of them."""
    if request.prompt_logprobs is None:
        limit = MAX_PROMPT_TOKENS
    elif has_cacheable_scores(request):
        limit = MAX_SCORED_TOKENS
    else:
        limit = MAX_SCORED_TOKENS // 4
    if num_tokens > limit:
        what = "tokens" if request.prompt_logprobs is None else "tokens to score"
        raise RequestError("prompt", f"The prompts, times n, have over {limit} {what}. Send them in several requests.")


class OpenAIReply(Reply):
    """A reply with `n` choices for each prompt."""

    id_prefix: ClassVar[str]
    body_object: ClassVar[str]  # the `object` field of a whole response
    chunk_object: ClassVar[str]  # the `object` field of a stream's chunk
    shares_prompt_logprobs = False  # whether they stand beside the choices, and not in each

    def __init__(self, service: Service, body: OpenAIBody, prompts: Sequence[Request]) -> None:
        check_total_tokens(body.n * sum(len(request.prompt) for request in prompts), prompts[0])
        requests = [
            replace(request, sampling=replace(request.sampling, choice=choice))
            for request in prompts
            for choice in range(body.n)
        ]
        super().__init__(service, requests, body.stream)
        self.created = int(time.time())
        self.include_usage = body.stream_options.include_usage
        self.prompt_logprobs = body.prompt_logprobs
        self.return_tokens_as_token_ids = body.return_tokens_as_token_ids
        self.return_token_ids = body.return_token_ids
        self.textless_ids = set(prompts[0].stop_token_ids)  # tokens that add nothing to the answer's text
        if not body.ignore_eos:
            self.textless_ids.update(service.engine.end_tokens)
        if self.tokenizer:
            self.textless_ids.update(self.tokenizer.special_ids.difference(prompts[0].shown))

    def choice(self, index: int, finish_reason: str | None, tokens: Sequence[Token], **fields: Any) -> Json:
        """Return an entry of `choices`, with the route's own `fields`."""
        if self.return_token_ids:
            fields["token_ids"] = [token.id for token in tokens]
        if finish_reason and self.prompt_logprobs is not False and not self.shares_prompt_logprobs:
            fields |= self.prompt_logprobs_of(index)
        return {"index": index, **fields, "finish_reason": finish_reason}

    def prompt_logprobs_of(self, index: int) -> Json:
        entries = format_prompt_logprobs(self.completions[index], self.prompt_logprobs, self.tokenizer)
        return {"prompt_logprobs": entries}

    def token_text(self, token_id: int, starts_text: bool = False) -> str:
        if self.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        return super().token_text(token_id, starts_text)

    def body_of(self, choices: Iterable[Json]) -> Json:
        return self._envelope(self.body_object, choices) | {"usage": self._usage()}

    def chunk_of(self, choice: Json) -> Json:
        chunk = self._envelope(self.chunk_object, [choice])
        if self.include_usage:
            chunk["usage"] = None
        return chunk

    def closing_chunks(self) -> Iterable[Json]:
        if not self.include_usage:
            return []
        return [self._envelope(self.chunk_object, []) | {"usage": self._usage()}]

    def _envelope(self, object_name: str, choices: Iterable[Json]) -> Json:
        return {
            "id": f"{self.id_prefix}-{self.log.id}",
            "object": object_name,
            "created": self.created,
            "model": self.model_name,
            "choices": choices,
            **self.provenance(),
        }

    def _usage(self) -> Json:
        counts = self.token_counts()
        return {
            "prompt_tokens": counts.prompt_tokens,
            "completion_tokens": counts.completion_tokens,
            "total_tokens": counts.prompt_tokens + counts.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": counts.cached_tokens},
        }
