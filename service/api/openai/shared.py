"""What OpenAI's two generating routes have in common."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from latentserve.service.api.core.fields import Generation, LenientBody
from latentserve.service.api.core.load import Job
from latentserve.service.api.core.reply import Json, Reply
from latentserve.service.api.core.service import Service
from latentserve.service.engine.grammar import Grammar, schema_source
from latentserve.service.engine.page_pool import KEPT_ALTERNATIVES
from latentserve.service.engine.request import Request, RequestError

MAX_CHOICES = 128
MAX_SEQUENCES = 1024  # prompts times n
MAX_TOKENS = 2**20  # in all of their prompts
MAX_SCORED_TOKENS = 2**18  # the same, when they are scored; with more alternatives than a page keeps, a quarter

# Fields of OpenAI's API and of vLLM's that would change the answer, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("audio", "prediction", "web_search_options", "truncate_prompt_tokens", "chat_template"), ()),
    **dict.fromkeys(("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("store", "use_beam_search", "min_tokens", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("bad_words", "allowed_token_ids"), ([],)),
    "suffix": ("",),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "function_call": ("none", "auto"),
    "skip_special_tokens": (True,),
}


class StreamOptions(LenientBody):
    include_usage: bool = False


class NamedSchema(LenientBody):
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(LenientBody):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def wanted(self) -> Json:
        """The schema that a JSON answer must fit."""
        if self.type == "json_object":
            return {"type": "object"}
        if self.json_schema is None:
            raise RequestError("response_format.json_schema", "response_format.json_schema is required for its type.")
        return self.json_schema.schema_


class OpenAIBody(Generation):
    model_config = ConfigDict(extra="ignore")
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = UNSUPPORTED

    temperature: float = Field(1, ge=0, le=1000)
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0, description="It wins over max_tokens")
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, given: Any) -> Any:
        if isinstance(given, dict):
            for name, idle in (cls.unsupported | {"best_of": (given.get("n") or 1,)}).items():
                if given.get(name) not in (None, *idle):
                    raise RequestError(name, f"{name} is not supported on this route. Leave it out.")
        return given

    def token_ceiling(self, default: int) -> int:
        return next(value for value in (self.max_completion_tokens, self.max_tokens, default) if value is not None)

    async def grammar(self, service: Service, job: Job) -> Grammar | None:
        if self.response_format.type == "text":
            return None
        source = await job.prepare(schema_source, self.response_format.wanted(), "response_format")
        return await service.grammars.compile(job, source, "response_format")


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


class Choice(BaseModel):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"]
    prompt_logprobs: list[float | None] | None = None


def check_total(tokens: int, alternatives: int | None) -> None:
    limit = MAX_TOKENS if alternatives is None else MAX_SCORED_TOKENS // (4 if alternatives > KEPT_ALTERNATIVES else 1)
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
        self.created = int(time.time())
        ends = () if body.ignore_eos else service.engine.end_tokens
        self.silent = {
            *body.stop_token_ids,
            *ends,
            *(self.tokenizer.special_ids if self.tokenizer else ()),
        }  # in the text

    def choice(self, index: int, finish_reason: str | None, **fields: Any) -> Json:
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
        id, model = f"{self.id_prefix}-{self.record.id}", self.service.model_name
        return {"id": id, "object": kind, "created": self.created, "model": model, "choices": choices}

    def _usage(self) -> Json:
        usage = self.usage()
        cached = usage.pop("cached_tokens")
        return {**usage, "total_tokens": sum(usage.values()), "prompt_tokens_details": {"cached_tokens": cached}}
