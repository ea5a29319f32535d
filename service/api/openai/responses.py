"""POST /v1/responses: a chat's answer as a list of items. The whole body is that of a stream's last event."""

import json
import time
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from latentserve.service.api.conversation.blocks import Block, BlockReply
from latentserve.service.api.conversation.conversation import Conversation
from latentserve.service.api.conversation.tools import INPUT
from latentserve.service.api.core.encoding import TypedEvent
from latentserve.service.api.core.errors import ApiError
from latentserve.service.api.core.load import ThisJob
from latentserve.service.api.core.reply import STREAMS, Json
from latentserve.service.api.core.route import Route
from latentserve.service.api.core.service import Served, Service
from latentserve.service.api.openai.response_fields import ResponsesBody
from latentserve.service.api.openai.response_store import Resolved, ResponseStore
from latentserve.service.api.openai.response_tools import flattened
from latentserve.service.engine.errors import RequestError

router = APIRouter(tags=["OpenAI"], route_class=Route)

ID_PREFIXES = {"reasoning": "rs", "content": "msg", "function": "fc", "custom": "ctc"}
STREAMED_AS = {"reasoning": "reasoning_text", "content": "output_text"}
STREAMED_AS |= {"function": "function_call_arguments", "custom": "custom_tool_call_input"}
ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id", "store"}
ECHOED |= {"text", "tool_choice", "tools"}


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


class ResponsesReply(BlockReply):
    def __init__(
        self, service: Service, body: ResponsesBody, asked: Conversation, store: ResponseStore, items: list[Resolved]
    ) -> None:
        super().__init__(service, asked, body.stream)
        self.asked, self.store, self.items = body, store, items
        self.tools = {tool.name: (namespace, given) for tool, namespace, given in flattened(body.tools)}
        echoed = json.dumps(body.model_dump(include=ECHOED, by_alias=True, exclude_none=True))
        self.echoed = json.loads(echoed, parse_constant=lambda _: None)  # a schema may hold Python's `Infinity`
        self.numbers, self.created = count(), int(time.time())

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
        """Clients read the code to tell whether to try again."""
        code = (
            "rate_limit_exceeded" if error.status == 429 else "invalid_prompt" if error.status < 500 else "server_error"
        )
        return self._event(
            "failed", response=self._response("failed") | {"error": {"code": code, "message": error.told}}
        )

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
            "object": "response",
            "created_at": self.created,
            "status": status,
            "model": self.model_name,
            "error": None,
            "truncation": "disabled",
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": list(map(self._item, self.blocks)),
            **self.echoed,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            **self.provenance(),
        }


@router.post("/v1/responses", response_model=ResponseObject, responses=STREAMS)
async def responses(body: ResponsesBody, service: Served, job: ThisJob, http: Request) -> Response:
    """OpenAI's Responses API. Unless `store` is false, later requests may refer to the response and its items."""
    service.check_model(body.model)
    store: ResponseStore = http.app.state.responses
    items = await job.prepare(store.resolve, job.owner, body.previous_response_id, body.items)
    job.hold(4 * sum(len(one.data) for one in items))
    chat = await job.prepare(body.as_chat, [one.item for one in items])
    try:
        return ResponsesReply(service, body, await Conversation.of(service, job, chat, body), store, items)
    except RequestError as error:
        error.field = "input" if error.field == "messages" else error.field
        raise
