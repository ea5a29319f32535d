"""POST /generate."""

from collections.abc import Iterable, Sequence
from typing import Literal

from fastapi import APIRouter, Response
from pydantic import BaseModel, ConfigDict, Field

from latentserve.service.api.core.fields import QUESTION, Generation, Prompted
from latentserve.service.api.core.prompts import build_request, grammar_fields, ids_of
from latentserve.service.api.core.reply import STREAMS, Json, Reply
from latentserve.service.api.core.route import Route
from latentserve.service.api.core.service import Served, Service
from latentserve.service.api.http.jobs import ThisJob
from latentserve.service.engine.request import Event, Token

router = APIRouter(tags=["Generate"], route_class=Route)


class GenerateBody(Generation, Prompted):
    model_config = ConfigDict(json_schema_extra={"examples": [{"messages": QUESTION, "max_tokens": 32}]})  # type: ignore[dict-item]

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
    def __init__(self, service: Service, body: GenerateBody, fields: Json) -> None:
        request = build_request(
            service, body, ids_of(service, body), max_tokens=body.max_tokens, new_text=bool(body.messages), **fields
        )
        super().__init__(service, [request], body.stream)
        self.asked, self.completion = body, self.completions[0]

    def whole(self) -> Json:
        return self._piece(self.completion.text, self.completion.tokens) | self._summary()

    def chunks(self, index: int, event: Event) -> Iterable[Json]:
        piece = self._piece(event.text, [event.token] if event.token else []) | {"guessed": event.guessed}
        yield piece | self._summary() if event.finish_reason else piece

    def _piece(self, text: str, tokens: Sequence[Token]) -> Json:
        piece: Json = {"text": text, "token_ids": [token.id for token in tokens]}
        if self.asked.logprobs or self.asked.top_logprobs:
            piece["logprobs"] = [token.logprob for token in tokens]
        if self.asked.top_logprobs:
            piece["top_logprobs"] = map(self._alternatives, tokens)
        return piece

    def _alternatives(self, token: Token) -> list[Json]:
        opening = token is self.completion.opener
        return [{"token_id": id, "token": self.token_text(id, opening), "logprob": value} for id, value in token.top]

    def _summary(self) -> Json:
        completion, decoding = self.completion, self.total_seconds - self.first_token_seconds
        summary = {
            "id": f"gen-{self.record.id}",
            "prompt_token_ids": completion.request.prompt,
            "finish_reason": completion.finish_reason,
            "usage": self.usage(),
            **self.provenance(),
            "timings": {
                "first_token_seconds": self.first_token_seconds,
                "total_seconds": self.total_seconds,
                "tokens_per_second": (len(completion.tokens) - 1) / decoding if decoding else None,
            },
        }
        return summary | ({"prompt_logprobs": completion.prompt_logprobs} if self.asked.prompt_logprobs else {})


@router.post("/generate", response_model=Generated, responses=STREAMS)
async def generate(body: GenerateBody, service: Served, job: ThisJob) -> Response:
    """Continue a prompt or answer a chat, under any mask. With `stream`, the answer comes as server-sent events."""
    service.check_model(body.model)
    return await job.prepare(GenerateReply, service, body, await grammar_fields(service, job, body))
