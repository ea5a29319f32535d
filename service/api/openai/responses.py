"""POST /v1/responses: a chat's answer as a list of items. The whole body is that of a stream's last event."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

from fastapi import APIRouter, Response
from pydantic import BaseModel

from latentserve.model.chat.channels import reader_for
from latentserve.model.chat.reader import Piece
from latentserve.service.api.core.encoding import TypedEvent
from latentserve.service.api.core.load import ThisJob
from latentserve.service.api.core.reply import STREAMS, Json, Reply
from latentserve.service.api.core.route import Route
from latentserve.service.api.core.service import Served, Service
from latentserve.service.api.openai.conversation import Conversation, finish_reason
from latentserve.service.api.openai.response_fields import ResponsesBody
from latentserve.service.api.openai.tools import new_id
from latentserve.service.engine.request import Event

router = APIRouter(tags=["OpenAI"], route_class=Route)

ID_PREFIXES = {"reasoning": "rs", "content": "msg", "name": "fc"}
STREAMED_AS = {"reasoning": "reasoning_text", "content": "output_text", "name": "function_call_arguments"}


class ResponseObject(BaseModel):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    output: list[Json]
    usage: Json
    system_fingerprint: str
    seed: int


@dataclass
class Item:
    kind: str  # of the piece that began it
    id: str
    call: Json
    status: str = "in_progress"
    texts: list[str] = field(default_factory=list)

    def part(self) -> Json:
        notes: Json = {"annotations": [], "logprobs": []} if self.kind == "content" else {}
        return {"type": STREAMED_AS[self.kind], "text": "".join(self.texts), **notes}

    def described(self) -> Json:
        common, parts = {"id": self.id, "status": self.status}, [] if self.status == "in_progress" else [self.part()]
        if self.kind == "name":
            return {"type": "function_call", **common, **self.call, "arguments": "".join(self.texts)}
        if self.kind == "reasoning":
            return {"type": "reasoning", **common, "summary": [], "content": parts}
        return {"type": "message", **common, "role": "assistant", "content": parts}


class ResponsesReply(Reply):
    ends_with_done = False

    def __init__(self, service: Service, body: ResponsesBody, conversation: Conversation) -> None:
        super().__init__(service, [conversation.request], body.stream)
        self.asked, self.completion, self.reader = body, self.completions[0], reader_for(conversation.form)
        self.items: list[Item] = []
        self.numbers, self.created, self.reasoning_tokens = count(), int(time.time()), 0

    def whole(self) -> Json:
        for index, text in enumerate(self.completion.pieces, start=1):
            deque(self._read(text, last=index == len(self.completion.pieces)), maxlen=0)
        return self._response(self._status())

    def chunks(self, index: int, event: Event) -> Iterable[Json]:
        if len(self.completion.pieces) == 1:
            yield self._event("created", response=self._response("in_progress"))
            yield self._event("in_progress", response=self._response("in_progress"))
        yield from self._read(event.text, last=bool(event.finish_reason))
        if event.finish_reason:
            yield self._event(self._status(), response=self._response(self._status()))

    def _read(self, text: str, last: bool) -> Iterator[Json]:
        was_reasoning, pieces = self.reader.is_reasoning, self.reader.read(text, last)
        self.reasoning_tokens += was_reasoning or self.reader.is_reasoning
        if last and not pieces and not self.items:
            pieces = [Piece("content", "")]
        for kind, piece in pieces:
            if kind == "name" or not self.items or kind not in ("arguments", self.items[-1].kind):
                yield from self._close("completed")
                yield from self._open(kind, piece)
            if kind != "name" and piece:
                self.items[-1].texts.append(piece)
                yield self._text_event("delta", delta=piece)
        if last:
            yield from self._close(self._status())

    def _open(self, kind: str, name: str) -> Iterator[Json]:
        call = {"call_id": new_id("call"), "name": name} if kind == "name" else {}
        self.items.append(item := Item(kind, new_id(ID_PREFIXES[kind]), call))
        yield self._event("output_item.added", output_index=len(self.items) - 1, item=item.described())
        if not call:
            yield self._event("content_part.added", **self._place(), part=item.part())

    def _close(self, status: str) -> Iterator[Json]:
        for item in self.items[-1:]:
            item.status, text = status, "".join(item.texts)
            yield self._text_event(
                "done", **{"arguments": text, "name": item.call["name"]} if item.call else {"text": text}
            )
            if not item.call:
                yield self._event("content_part.done", **self._place(), part=item.part())
            yield self._event("output_item.done", output_index=len(self.items) - 1, item=item.described())

    def _place(self) -> Json:
        within = {} if self.items[-1].call else {"content_index": 0}
        return {"item_id": self.items[-1].id, "output_index": len(self.items) - 1, **within}

    def _text_event(self, stage: str, **fields: object) -> Json:
        kind = self.items[-1].kind
        logprobs: Json = {"logprobs": []} if kind == "content" else {}
        return self._event(f"{STREAMED_AS[kind]}.{stage}", **self._place(), **fields, **logprobs)

    def _event(self, name: str, /, **fields: object) -> Json:
        return TypedEvent(type=f"response.{name}", sequence_number=next(self.numbers), **fields)

    def _status(self) -> str:
        return "incomplete" if finish_reason(self.completion, self.reader) == "length" else "completed"

    def _response(self, status: str) -> Json:
        asked, request = self.asked, self.completion.request
        echoed = {
            "instructions",
            "max_output_tokens",
            "metadata",
            "parallel_tool_calls",
            "text",
            "tool_choice",
            "tools",
        }
        response = {
            "id": f"resp_{self.record.id}",
            "object": "response",
            "created_at": self.created,
            "status": status,
            "model": self.service.model_name,
            "error": None,
            "store": False,
            "truncation": "disabled",
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [item.described() for item in self.items],
            **asked.model_dump(include=echoed, by_alias=True, exclude_none=True),
            "temperature": request.sampling.temperature,
            "top_p": request.sampling.top_p,
            **self.provenance(),
        }
        if status == "in_progress":
            return response
        if asked.return_token_ids:
            response |= {
                "prompt_token_ids": request.prompt,
                "token_ids": [token.id for token in self.completion.tokens],
            }
        read, written, cached = self.usage().values()
        usage = {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }
        return response | {"usage": usage | {"total_tokens": read + written}}


@router.post("/v1/responses", response_model=ResponseObject, responses=STREAMS)
async def responses(body: ResponsesBody, service: Served, job: ThisJob) -> Response:
    """OpenAI's Responses API, with nothing stored: send the whole conversation each time."""
    service.check_model(body.model)
    conversation = await Conversation.of(service, job, await job.prepare(body.as_chat))
    return ResponsesReply(service, body, conversation)
