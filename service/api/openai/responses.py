"""POST /v1/responses: a chat's answer as a list of items. The whole body is that of a stream's last event."""

import json
import time
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel
from starlette.types import Receive, Scope, Send

from latentserve.service.api.chat.blocks import Block, BlockReply
from latentserve.service.api.chat.conversation import Conversation
from latentserve.service.api.chat.tools import INPUT
from latentserve.service.api.core.reply import STREAM_HEADERS, STREAMS, Json
from latentserve.service.api.core.route import Route
from latentserve.service.api.core.service import Served, Service
from latentserve.service.api.http.encoding import TypedEvent, event_pieces, send_pieces
from latentserve.service.api.http.errors import ApiError
from latentserve.service.api.http.jobs import Job, ThisJob
from latentserve.service.api.openai.response_fields import ResponsesBody
from latentserve.service.api.openai.response_store import ResponseStore, Stored, parse_conversation
from latentserve.service.api.openai.response_tools import flattened
from latentserve.service.engine.errors import RequestError

router = APIRouter(tags=["OpenAI"], route_class=Route)

ID_PREFIXES = {"reasoning": "rs", "content": "msg", "function": "fc", "custom": "ctc"}
STREAMED_AS = {"reasoning": "reasoning_text", "content": "output_text"}
STREAMED_AS |= {"function": "function_call_arguments", "custom": "custom_tool_call_input"}
ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id", "store"}
ECHOED |= {"text", "tool_choice", "tools"}
TOO_LONG = "context_length_exceeded"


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


def _fixed_fields(body: ResponsesBody, model: str) -> Json:
    """The fields of a response object that stay the same from its first event to its last."""
    dumped = json.dumps(body.model_dump(include=ECHOED, by_alias=True, exclude_none=True))
    echoed = json.loads(dumped, parse_constant=lambda _: None)  # a schema may hold Python's `Infinity`
    return {"object": "response", "created_at": int(time.time()), "model": model, "truncation": "disabled", **echoed}


def _error_object(error: ApiError) -> Json:
    """Clients read the code to tell whether to try again, or to compact the conversation."""
    if error.reason == TOO_LONG:
        code = TOO_LONG
    elif error.status == 429:
        code = "rate_limit_exceeded"
    else:
        code = "invalid_prompt" if error.status < 500 else "server_error"
    return {"code": code, "message": error.told}


class FailedStream(Response):
    """A stream whose response is created and fails at once, as OpenAI's does when the prompt is past the context.

    Codex compacts its conversation on that event, and gives up on a 400.
    """

    def __init__(self, service: Service, body: ResponsesBody, error: ApiError) -> None:
        super().__init__()
        self.replica = service.replica
        self.fixed_fields = _fixed_fields(body, body.model or service.model_name)
        self.error = error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = scope["record"]
        response: Json = {"id": f"resp_{self.replica}{record.id}", "output": [], "incomplete_details": None}
        created = response | self.fixed_fields | {"status": "in_progress", "error": None}
        failed = created | {"status": "failed", "error": _error_object(self.error)}
        events = [
            TypedEvent(type="response.created", sequence_number=0, response=created),
            TypedEvent(type="response.failed", sequence_number=1, response=failed),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        self.error.note_in(record)
        await send_pieces(scope["job"], event_pieces(events), send)
        await send({"type": "http.response.body"})


class ResponsesReply(BlockReply):
    def __init__(
        self, service: Service, body: ResponsesBody, asked: Conversation, store: ResponseStore, items: list[Stored]
    ) -> None:
        super().__init__(service, asked, body.stream)
        self.asked, self.store, self.items = body, store, items
        self.tools = {tool.name: (namespace, given) for tool, namespace, given in flattened(body.tools)}
        self.fixed_fields = _fixed_fields(body, self.model_name)
        self.numbers = count()

    def opening_chunks(self) -> Iterable[Json]:
        return [self._event("created", response=self._response("in_progress")), *self.keep_alive()]

    def keep_alive(self) -> Iterable[Json]:
        """An event, as some clients' idle timers take no notice of a comment."""
        return [self._event("in_progress", response=self._response("in_progress"))]

    def opened(self, block: Block) -> Iterator[Json]:
        yield self._event("output_item.added", output_index=len(self.blocks) - 1, item=self._item(block))
        if block.kind != "call":
            yield self._event("content_part.added", **self._place(block), part=self._part(block))

    def grown(self, block: Block, text: str) -> Iterable[Json]:
        return [] if self._kind(block) == "custom" else [self._text_event(block, "delta", delta=text)]

    def closed(self, block: Block) -> Iterator[Json]:
        item, kind = self._item(block), self._kind(block)
        if kind == "custom":
            yield self._text_event(block, "delta", delta=item["input"])
            yield self._text_event(block, "done", input=item["input"])
        elif kind == "function":
            yield self._text_event(block, "done", arguments=block.text, name=item["name"])
        else:
            yield self._text_event(block, "done", text=block.text)
            yield self._event("content_part.done", **self._place(block), part=self._part(block))
        yield self._event("output_item.done", output_index=len(self.blocks) - 1, item=item)

    def closing_chunks(self) -> Iterable[Json]:
        response = self.finished()
        return [self._event(response["status"], response=response)]

    def failure(self, error: ApiError) -> Json:
        return self._event("failed", response=self._response("failed") | {"error": _error_object(error)})

    def finished(self) -> Json:
        response = self._response("incomplete" if self.finish_reason == "length" else "completed")
        if self.asked.store:
            self.store.keep(self.job.owner, response["id"], self.items, response["output"])
        if self.asked.return_token_ids:
            answer = [token.id for token in self.completion.tokens]
            response |= {"prompt_token_ids": self.completion.request.prompt, "token_ids": answer}
        read, written, cached = self.usage().values()
        usage = {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }
        return response | {"usage": usage | {"total_tokens": read + written}}

    def _kind(self, block: Block) -> str:
        return self.tools[block.name][1].type if block.kind == "call" else block.kind

    def _id(self, prefix: str, own: str) -> str:
        """It names its replica, so that a proxy can send a reference back here."""
        return f"{prefix}_{self.service.replica}{own}"

    def _part(self, block: Block) -> Json:
        notes: Json = {"annotations": [], "logprobs": []} if block.kind == "content" else {}
        return {"type": STREAMED_AS[block.kind], "text": block.text, **notes}

    def _item(self, block: Block) -> Json:
        status = "in_progress" if not block.closed else "incomplete" if block.cut_short else "completed"
        common = {"id": self._id(ID_PREFIXES[self._kind(block)], block.id), "status": status}
        if block.kind != "call":
            own: Json = {"type": "message", "role": "assistant"} if block.kind == "content" else {"summary": []}
            return {"type": "reasoning", **common, **own, "content": [self._part(block)] if block.closed else []}
        namespace, tool = self.tools[block.name]
        common |= {"call_id": f"call_{block.id}", "name": tool.name} | ({"namespace": namespace} if namespace else {})
        if tool.type == "custom":
            return {"type": "custom_tool_call", **common, "input": block.arguments.get(INPUT, "")}
        return {"type": "function_call", **common, "arguments": block.text}

    def _place(self, block: Block) -> Json:
        within = {} if block.kind == "call" else {"content_index": 0}
        item_id = self._id(ID_PREFIXES[self._kind(block)], block.id)
        return {"item_id": item_id, "output_index": len(self.blocks) - 1, **within}

    def _text_event(self, block: Block, stage: str, **fields: object) -> Json:
        logprobs: Json = {"logprobs": []} if block.kind == "content" else {}
        return self._event(f"{STREAMED_AS[self._kind(block)]}.{stage}", **self._place(block), **fields, **logprobs)

    def _event(self, name: str, /, **fields: object) -> Json:
        return TypedEvent(type=f"response.{name}", sequence_number=next(self.numbers), **fields)

    def _response(self, status: str) -> Json:
        sampling = self.completion.request.sampling
        return {
            "id": self._id("resp", self.record.id),
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": list(map(self._item, self.blocks)),
            **self.fixed_fields,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            **self.provenance(),
        }


@router.post("/v1/responses", response_model=ResponseObject, responses=STREAMS)
async def responses(body: ResponsesBody, service: Served, job: ThisJob, http: Request) -> Response:
    """OpenAI's Responses API. Unless `store` is false, later requests may refer to the response and its items."""
    service.check_model(body.model)
    try:
        return await _reply(body, service, job, http.app.state.responses)
    except RequestError as refusal:
        field = "input" if refusal.field == "messages" else refusal.field
        error = ApiError(400, str(refusal), field, refusal.code or "invalid_value")
    except ApiError as refusal:
        error = refusal
    if body.stream and error.reason == TOO_LONG:
        return await job.prepare(FailedStream, service, body, error)
    raise error


async def _reply(body: ResponsesBody, service: Service, job: Job, store: ResponseStore) -> ResponsesReply:
    entries = await job.prepare(store.look_up, job.owner, body.previous_response_id, body.items)
    # What a request refers to counts before it is parsed, so that a large conversation waits with large requests.
    job.hold(sum(entry.parsed_bytes for entry in entries if isinstance(entry, Stored)))
    items, stored = await job.prepare(parse_conversation, entries)
    job.hold(sum(len(item.data) for item in stored))
    chat = await job.prepare(body.as_chat, items)
    conversation = await Conversation.of(service, job, chat, body)
    return await job.prepare(ResponsesReply, service, body, conversation, store, stored)
