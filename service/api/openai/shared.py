"""What OpenAI's two generating routes have in common."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from latentserve.service.api.core.bodies import LenientBody
from latentserve.service.api.core.fields import Generation, sampling_field
from latentserve.service.api.core.reply import Json, Reply
from latentserve.service.api.core.service import Service
from latentserve.service.api.core.structured_outputs import Structure
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.request import Request, Token
from latentserve.service.engine.sequence import CACHED_TOP_LOGPROBS

MAX_CHOICES = 128
MAX_SEQUENCES = 1024  # prompts times n
MAX_TOKENS = 2**20  # in all of their prompts
MAX_SCORED_TOKENS = 2**18  # the same, when they are scored; with more alternatives than a page keeps, a quarter

# OpenAI's own fields. Those of other servers are in core/foreign_fields.py.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("audio", "prediction", "web_search_options"), ()),
    "store": (False,),
    "modalities": (["text"],),
    "function_call": ("none", "auto"),
}


def formatted(kind: str, schema: dict[str, Any] | None, field: str, schema_field: str) -> Structure | None:
    if kind == "json_schema" and schema is None:
        raise RequestError(f"{field}.{schema_field}", f"{field}.{schema_field} is required for its type.")
    if kind == "text":
        return None
    return Structure.of_schema(schema or ({"type": "object"} if kind == "json_object" else {}), field)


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
        return formatted(self.type, schema, "response_format", "json_schema")


class OpenAIBody(Generation):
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

    @model_validator(mode="after")
    def _keeps_every_choice(self) -> "OpenAIBody":
        if self.best_of not in (None, self.n):
            raise RequestError("best_of", "best_of is not supported, unless it equals n. Leave it out.")
        return self

    def token_ceiling(self, default: int) -> int:
        return next(value for value in (self.max_completion_tokens, self.max_tokens, default) if value is not None)

    def structure(self) -> Structure | None:
        return self.either_structure(self.response_format.structure())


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
    prompt_logprobs: list[float | None] | None = None
    token_ids: list[int] | None = None


def check_total(tokens: int, alternatives: int | None) -> None:
    limit = (
        MAX_TOKENS if alternatives is None else MAX_SCORED_TOKENS // (4 if alternatives > CACHED_TOP_LOGPROBS else 1)
    )
    if tokens > limit:
        message = f"The prompts, times n, have over {limit} tokens{'' if alternatives is None else ' to score'}."
        raise RequestError("prompt", f"{message} Send them in several requests.")


class OpenAIReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, body: OpenAIBody, prompts: Sequence[Request]) -> None:
        check_total(body.n * sum(len(request.prompt) for request in prompts), prompts[0].prompt_logprobs)
        choices = [
            replace(request, sampling=replace(request.sampling, choice=choice))
            for request in prompts
            for choice in range(body.n)
        ]
        super().__init__(service, choices, body.stream)
        self.include_usage, self.scores_prompt = body.stream_options.include_usage, body.prompt_logprobs
        self.created, self.with_ids = int(time.time()), body.return_token_ids
        ends = () if body.ignore_eos else service.engine.end_tokens
        self.silent = {
            *body.stop_token_ids,
            *ends,
            *(self.tokenizer.special_ids.difference(prompts[0].shown) if self.tokenizer else ()),
        }  # in the text

    def choice(self, index: int, finish_reason: str | None, tokens: Sequence[Token], **fields: Any) -> Json:
        if self.with_ids:
            fields["token_ids"] = [token.id for token in tokens]
        if finish_reason and self.scores_prompt:
            fields["prompt_logprobs"] = self.completions[index].prompt_logprobs
        return {"index": index, **fields, "finish_reason": finish_reason}

    def body_of(self, choices: Iterable[Json]) -> Json:
        return self._envelope(self.whole_object, choices) | {"usage": self._usage()}

    def chunk_of(self, choice: Json) -> Json:
        return self._envelope(self.chunk_object, [choice]) | ({"usage": None} if self.include_usage else {})

    def closing_chunks(self) -> Iterable[Json]:
        return [self._envelope(self.chunk_object, []) | {"usage": self._usage()}] if self.include_usage else []

    def _envelope(self, kind: str, choices: Iterable[Json]) -> Json:
        id, model = f"{self.id_prefix}-{self.record.id}", self.model_name
        return {
            "id": id,
            "object": kind,
            "created": self.created,
            "model": model,
            "choices": choices,
        } | self.provenance()

    def _usage(self) -> Json:
        usage = self.usage()
        cached = usage.pop("cached_tokens")
        return {**usage, "total_tokens": sum(usage.values()), "prompt_tokens_details": {"cached_tokens": cached}}
