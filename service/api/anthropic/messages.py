"""POST /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Iterable, Iterator
from typing import Literal

from fastapi import APIRouter, Response
from pydantic import BaseModel

from latentserve.service.api.anthropic.fields import CountBody, MessagesBody
from latentserve.service.api.chat.blocks import Block, BlockReply
from latentserve.service.api.chat.conversation import Conversation
from latentserve.service.api.core.prompts import count_chat
from latentserve.service.api.core.reply import STREAMS, Json
from latentserve.service.api.core.route import Route
from latentserve.service.api.core.service import Served, Service
from latentserve.service.api.http.encoding import TypedEvent
from latentserve.service.api.http.errors import ApiError
from latentserve.service.api.http.jobs import ThisJob

PATH = "/v1/messages"
DELTAS = {"reasoning": ("thinking", "thinking"), "content": ("text", "text"), "call": ("input_json", "partial_json")}
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
ERROR_TYPES = {401: "authentication", 403: "permission", 404: "not_found", 429: "rate_limit", 503: "overloaded"}


class Problem(BaseModel):
    type: str
    message: str


class Refusal(BaseModel):
    type: Literal["error"]
    error: Problem


class Answer(BaseModel):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[Json]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: Json
    system_fingerprint: str
    seed: int


class Count(BaseModel):
    input_tokens: int


router = APIRouter(
    tags=["Anthropic"], route_class=Route, responses={"4XX": {"model": Refusal}, 503: {"model": Refusal}}
)


def worded(error: ApiError) -> Json:
    kind = ERROR_TYPES.get(error.status, "invalid_request" if error.status < 500 else "api")
    # Anthropic's clients shorten a conversation when they read these words.
    message = f"prompt is too long. {error.told}" if error.reason == "context_length_exceeded" else error.told
    return TypedEvent(type="error", error={"type": f"{kind}_error", "message": message})


class MessagesReply(BlockReply):
    def __init__(self, service: Service, body: MessagesBody, conversation: Conversation) -> None:
        super().__init__(service, conversation, body.stream)
        self.with_ids = body.return_token_ids

    def opening_chunks(self) -> Iterable[Json]:
        return [TypedEvent(type="message_start", message=self.finished())]

    def keep_alive(self) -> Iterable[Json]:
        return [TypedEvent(type="ping")]

    def opened(self, block: Block) -> Iterable[Json]:
        return [self._event("start", content_block=_described(block))]

    def grown(self, block: Block, text: str) -> Iterable[Json]:
        kind, field = DELTAS[block.kind]
        return [self._event("delta", delta={"type": f"{kind}_delta", field: text})]

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield self._event("delta", delta={"type": "signature_delta", "signature": block.id})
        yield self._event("stop")

    def closing_chunks(self) -> Iterable[Json]:
        ending = {name: value for name, value in self.finished().items() if name not in ("type", "content")}
        delta = {name: ending.pop(name) for name in ("stop_reason", "stop_sequence")}
        return [TypedEvent(type="message_delta", delta=delta, **ending), TypedEvent(type="message_stop")]

    def failure(self, error: ApiError) -> Json:
        return worded(error)

    def finished(self) -> Json:
        (read, written, cached), completion = self.usage().values(), self.completion
        usage = {"input_tokens": read - cached, "cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
        ids = {"prompt_token_ids": completion.request.prompt, "token_ids": [token.id for token in completion.tokens]}
        return {
            "id": f"msg_{self.record.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": list(map(_described, self.blocks)),
            "stop_reason": "stop_sequence" if completion.stop else STOP_REASONS.get(self.finish_reason or ""),
            "stop_sequence": completion.stop,
            "usage": usage | {"output_tokens": written},
            **self.provenance(),
            **(ids if self.with_ids else {}),
        }

    def _event(self, stage: str, **fields: object) -> Json:
        return TypedEvent(type=f"content_block_{stage}", index=len(self.blocks) - 1, **fields)


def _described(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": block.arguments}
    if block.kind == "reasoning":  # clients keep a thought only if it has a signature, which nothing here reads
        return {"type": "thinking", "thinking": block.text, "signature": block.id if block.closed else ""}
    return {"type": "text", "text": block.text}


@router.post(PATH, response_model=Answer, responses=STREAMS)
async def messages(body: MessagesBody, service: Served, job: ThisJob) -> Response:
    """Anthropic's Messages API."""
    service.check_model(body.model)
    chat = await job.prepare(body.as_chat)
    return MessagesReply(service, body, await Conversation.of(service, job, chat, body))


@router.post(f"{PATH}/count_tokens")
async def count_tokens(body: CountBody, service: Served, job: ThisJob) -> Count:
    """The length of the prompt that the same body would make, even if that is past the context."""
    service.check_model(body.model)
    return Count(input_tokens=await job.prepare(lambda: count_chat(service, body.as_chat().prompt(service))))
