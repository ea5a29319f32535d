"""POST /generate."""

from collections.abc import Iterable, Sequence
from typing import Literal

from fastapi import Response
from pydantic import BaseModel, Field

from latentserve.service.api.core.bodies import example
from latentserve.service.api.core.fields import EXAMPLE_MESSAGES, GenerationFields, PromptFields
from latentserve.service.api.core.images import LoadedMessages
from latentserve.service.api.core.prompts import build_generation_request, grammar_fields, load_messages, read_prompt
from latentserve.service.api.core.reply import STREAM_RESPONSES, Reply
from latentserve.service.api.core.route import BodyRoute, JobDep, ServiceDep
from latentserve.service.api.core.service import Service
from latentserve.service.api.http.encoding import Json
from latentserve.service.api.http.routing import Access, Router
from latentserve.service.engine.request import Event, Token

router = Router(Access.KEY, tags=["Generate"], route_class=BodyRoute)


class GenerateBody(GenerationFields, PromptFields):
    model_config = example(messages=EXAMPLE_MESSAGES, max_tokens=32)

    max_tokens: int = Field(256, ge=0, description="A ceiling. 0 only scores the prompt")
    logprobs: bool = False


class Alternative(BaseModel):
    token_id: int
    token: str
    logprob: float


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


class Timings(BaseModel):
    first_token_seconds: float
    total_seconds: float
    tokens_per_second: float | None = Field(description="After the first token")


class Generated(BaseModel):
    id: str
    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    usage: Usage
    timings: Timings
    system_fingerprint: str
    seed: int
    logprobs: list[float] | None = None
    top_logprobs: list[list[Alternative]] | None = None
    prompt_logprobs: list[float | None] | None = None


class GenerateReply(Reply):
    """The reply of /generate. Each chunk of a stream has one token's fields, and the last also has the summary."""

    def __init__(self, service: Service, body: GenerateBody, loaded: LoadedMessages, grammar_fields: Json) -> None:
        prompt = read_prompt(service, body, loaded)
        request = build_generation_request(
            service, body, prompt, max_tokens=body.max_tokens, new_text=bool(body.messages), **grammar_fields
        )
        super().__init__(service, [request], body.stream)
        self.completion = self.completions[0]
        self.return_logprobs = body.logprobs or body.top_logprobs > 0
        self.return_top_logprobs = body.top_logprobs > 0
        self.return_prompt_logprobs = body.prompt_logprobs

    def full_body(self) -> Json:
        return self._token_fields(self.completion.text, self.completion.tokens) | self._summary()

    def event_chunks(self, index: int, event: Event) -> Iterable[Json]:
        chunk = self._token_fields(event.text, [event.token] if event.token else [])
        chunk["guessed"] = event.guessed
        if event.finish_reason:
            chunk |= self._summary()
        yield chunk

    def _token_fields(self, text: str, tokens: Sequence[Token]) -> Json:
        fields: Json = {"text": text, "token_ids": [token.id for token in tokens]}
        if self.return_logprobs:
            fields["logprobs"] = [token.logprob for token in tokens]
        if self.return_top_logprobs:
            fields["top_logprobs"] = map(self._top_logprobs, tokens)
        return fields

    def _top_logprobs(self, token: Token) -> list[Json]:
        starts_text = token is self.completion.opener  # a first token, whose leading space the decoder may drop
        return [
            {"token_id": token_id, "token": self.token_text(token_id, starts_text), "logprob": logprob}
            for token_id, logprob in token.top
        ]

    def _summary(self) -> Json:
        completion = self.completion
        decode_seconds = self.total_seconds - self.first_token_seconds
        summary = {
            "id": f"gen-{self.log.id}",
            "prompt_token_ids": completion.request.prompt,
            "finish_reason": completion.finish_reason,
            "usage": self.token_counts()._asdict(),
            **self.provenance(),
            "timings": {
                "first_token_seconds": self.first_token_seconds,
                "total_seconds": self.total_seconds,
                "tokens_per_second": (len(completion.tokens) - 1) / decode_seconds if decode_seconds else None,
            },
        }
        if self.return_prompt_logprobs:
            summary["prompt_logprobs"] = completion.prompt_logprobs
        return summary


@router.post("/generate", response_model=Generated, responses=STREAM_RESPONSES)
async def generate(body: GenerateBody, service: ServiceDep, job: JobDep) -> Response:
    """Continue a prompt or answer a chat, under any mask. With `stream`, the answer comes as server-sent events."""
    service.check_model(body.model)
    loaded = await load_messages(service, job, body, body.cache_salt)
    return await job.prepare(GenerateReply, service, body, loaded, await grammar_fields(service, job, body))
