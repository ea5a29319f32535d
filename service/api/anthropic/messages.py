"""POST /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Iterable, Iterator
from typing import Literal

from fastapi import Response
from pydantic import BaseModel

from latentserve.service.api.anthropic.fields import CountBody, MessagesBody
from latentserve.service.api.chat.blocks import Block, BlockReply
from latentserve.service.api.chat.conversation import PreparedChat, prepare_chat
from latentserve.service.api.core.prompts import count_chat_tokens
from latentserve.service.api.core.reply import STREAM_RESPONSES
from latentserve.service.api.core.route import BodyRoute, JobDep, ServiceDep
from latentserve.service.api.core.service import Service
from latentserve.service.api.http.encoding import Json, NamedEvent
from latentserve.service.api.http.errors import ApiError
from latentserve.service.api.http.routing import Access, Router

PATH = "/v1/messages"
# For each kind of block, its deltas' `type` and the field that holds their text.
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class Problem(BaseModel):
    type: str
    message: str


class Refusal(BaseModel):
    """An error in Anthropic's format."""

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


router = Router(
    Access.KEY,
    tags=["Anthropic"],
    route_class=BodyRoute,
    responses={"4XX": {"model": Refusal}, 503: {"model": Refusal}},
)


def format_error(error: ApiError) -> Json:
    """Return an error as Anthropic's clients read it, in a response's body or as a stream's event."""
    error_type = ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    message = error.message
    if error.reason == "context_length_exceeded":
        message = f"prompt is too long. {message}"  # Anthropic's clients compact a conversation on these words
    return NamedEvent(type="error", error={"type": error_type, "message": message})


class MessagesReply(BlockReply):
    def __init__(self, service: Service, body: MessagesBody, chat: PreparedChat) -> None:
        super().__init__(service, chat, body.stream)
        self.return_token_ids = body.return_token_ids

    def opening_chunks(self) -> Iterable[Json]:
        return [NamedEvent(type="message_start", message=self.body_from_blocks())]

    def keep_alive_chunks(self) -> Iterable[Json]:
        return [NamedEvent(type="ping")]

    def block_started(self, block: Block) -> Iterable[Json]:
        return [self._block_event("start", content_block=_content_block(block))]

    def block_delta(self, block: Block, text: str) -> Iterable[Json]:
        delta_type, field = DELTAS[block.kind]
        return [self._block_event("delta", delta={"type": delta_type, field: text})]

    def block_stopped(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield self._block_event("delta", delta={"type": "signature_delta", "signature": block.id})
        yield self._block_event("stop")

    def closing_chunks(self) -> Iterable[Json]:
        message = self.body_from_blocks()
        del message["type"], message["content"]
        delta = {name: message.pop(name) for name in ("stop_reason", "stop_sequence")}
        return [NamedEvent(type="message_delta", delta=delta, **message), NamedEvent(type="message_stop")]

    def error_chunk(self, error: ApiError) -> Json:
        return format_error(error)

    def body_from_blocks(self) -> Json:
        completion = self.completion
        counts = self.token_counts()
        message = {
            "id": f"msg_{self.log.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": [_content_block(block) for block in self.blocks],
            "stop_reason": "stop_sequence" if completion.stop else STOP_REASONS.get(self.finish_reason or ""),
            "stop_sequence": completion.stop,
            "usage": {
                "input_tokens": counts.prompt_tokens - counts.cached_tokens,
                "cache_read_input_tokens": counts.cached_tokens,
                "cache_creation_input_tokens": 0,
                "output_tokens": counts.completion_tokens,
            },
            **self.provenance(),
        }
        if self.return_token_ids:
            message["prompt_token_ids"] = completion.request.prompt
            message["token_ids"] = [token.id for token in completion.tokens]
        return message

    def _block_event(self, phase: str, **fields: object) -> Json:
        return NamedEvent(type=f"content_block_{phase}", index=len(self.blocks) - 1, **fields)


def _content_block(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.tool_name, "input": block.arguments}
    if block.kind == "reasoning":  # clients keep reasoning only if it has a signature, which nothing here reads
        return {"type": "thinking", "thinking": block.text, "signature": block.id if block.closed else ""}
    return {"type": "text", "text": block.text}


@router.post(PATH, response_model=Answer, responses=STREAM_RESPONSES)
async def messages(body: MessagesBody, service: ServiceDep, job: JobDep) -> Response:
    """Answer a chat, as Anthropic's Messages API does."""
    service.check_model(body.model)
    chat = await job.prepare(body.as_chat)
    return MessagesReply(service, body, await prepare_chat(service, job, chat, body))


@router.post(f"{PATH}/count_tokens")
async def count_tokens(body: CountBody, service: ServiceDep, job: JobDep) -> Count:
    """Count the tokens of the prompt that the same body would make, even if they would not fit the context."""
    service.check_model(body.model)
    return Count(
        input_tokens=await job.prepare(lambda: count_chat_tokens(service, body.as_chat().prompt_text(service)))
    )
