"""/v1/responses: OpenAI's Responses API, which gives a chat's answer as a list of items."""

import json
import time
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Annotated, Any, Literal

from fastapi import Request, Response
from pydantic import BaseModel, ConfigDict, Field
from starlette.types import Receive, Scope, Send

from latentserve.service.api.chat.blocks import Block, BlockReply
from latentserve.service.api.chat.conversation import (
    NO_BUDGET,
    BudgetTokens,
    Chat,
    MessageBuilder,
    PreparedChat,
    Truncation,
    prepare_chat,
)
from latentserve.service.api.chat.tools import TEXT_ARGUMENT
from latentserve.service.api.core.bodies import Id, LenientBody, List, Name, Text, example
from latentserve.service.api.core.fields import GenerationFields, sampling_field
from latentserve.service.api.core.messages import MAX_MESSAGES
from latentserve.service.api.core.reply import STREAM_RESPONSES
from latentserve.service.api.core.route import BodyRoute, JobDep, ServiceDep
from latentserve.service.api.core.service import Service
from latentserve.service.api.http.encoding import STREAM_HEADERS, Json, NamedEvent, encode_events, send_fragments
from latentserve.service.api.http.errors import ApiError
from latentserve.service.api.http.jobs import Job
from latentserve.service.api.http.routing import Access, Router
from latentserve.service.api.openai.base import UNSUPPORTED, response_format_structure
from latentserve.service.api.openai.response_items import InputItem, InputMessage, Item
from latentserve.service.api.openai.response_store import ResponseStore, StoredItem, parse_conversation
from latentserve.service.api.openai.response_tools import ToolChoice, Tools, call_policy, flatten_tools
from latentserve.service.engine.errors import RequestError

router = Router(Access.KEY, tags=["OpenAI"], route_class=BodyRoute)

# By the kind of an output item: the prefix of its id, and the name of the events that stream its text.
ID_PREFIXES = {"reasoning": "rs", "content": "msg", "function": "fc", "custom": "ctc"}
TEXT_EVENTS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "function": "function_call_arguments",
    "custom": "custom_tool_call_input",
}
ECHOED_FIELDS = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "store",
    "text",
    "tool_choice",
    "tools",
    "truncation",
}
TOO_LONG = "context_length_exceeded"


class TextFormat(LenientBody):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: Name = "answer"
    schema_: dict[str, Any] | None = Field(None, alias="schema")


class TextOptions(LenientBody):
    format: TextFormat = TextFormat.model_validate({})
    verbosity: Literal["low", "medium", "high"] = "medium"


class ReasoningOptions(LenientBody):
    effort: Name | None = None


class ResponsesBody(GenerationFields):
    """The body of /v1/responses."""

    model_config = ConfigDict(extra="ignore") | example(input="Name a river.", max_output_tokens=16)
    unsupported = UNSUPPORTED | {
        **dict.fromkeys(("messages", "max_tokens", "response_format", "max_tool_calls", "moderation"), ()),
        **dict.fromkeys(("background", "top_logprobs"), (False,)),
        **dict.fromkeys(("conversation", "prompt"), ()),
        "best_of": (1,),
        "store": (False, True),
        "context_management": ([],),
    }

    input: Text | Annotated[List[InputItem], Field(max_length=MAX_MESSAGES)] = []
    previous_response_id: Id | None = None
    store: bool = True
    instructions: Text | None = None
    temperature: float = sampling_field("temperature", default=1)
    max_output_tokens: int | None = Field(None, ge=0)
    truncation: Truncation = "disabled"
    thinking_token_budget: BudgetTokens = NO_BUDGET
    tools: Tools = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: List[Text] = []
    metadata: dict[Name, Id] = Field({}, max_length=16)
    chat_template_kwargs: dict[str, Any] = {}
    return_token_ids: bool = False

    @property
    def input_items(self) -> list[InputItem]:
        if isinstance(self.input, str):
            return [InputMessage(type="message", role="user", content=self.input)]
        return self.input

    def as_chat(self, conversation: list[Item]) -> Chat:
        """Return the chat of a whole conversation: the items that the request refers to, and those that it has."""
        if "message.output_text.logprobs" in self.include:
            raise RequestError("include", "include cannot ask for logprobs. /v1/chat/completions gives them.")
        if not 0 < len(conversation) <= MAX_MESSAGES:
            problem = f"input has {len(conversation)} items in all, and needs from 1 to {MAX_MESSAGES}."
            raise RequestError("input", problem, TOO_LONG if conversation else None)
        builder = MessageBuilder()
        if self.instructions:
            builder.add_content("system", self.instructions)
        for item in conversation:
            item.add_to(builder)
        tools = list(flatten_tools(self.tools))
        structure = response_format_structure(self.text.format.type, self.text.format.schema_, "text.format", "schema")
        return Chat(
            builder.messages,
            [flat.tool for flat in tools],
            call_policy(self.tool_choice, tools, self.parallel_tool_calls),
            self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
            structure=self.structure_or(structure),
            max_tokens=self.max_output_tokens,
            truncation=self.truncation,
            thinking_budget=self.thinking_token_budget,
        )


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


class DeletedResponse(BaseModel):
    id: str
    object: Literal["response"] = "response"
    deleted: Literal[True] = True


def _fixed_fields(body: ResponsesBody, model: str) -> Json:
    """Return the fields of a response object that stay the same from its first event to its last."""
    dumped = json.dumps(body.model_dump(include=ECHOED_FIELDS, by_alias=True, exclude_none=True))
    echoed = json.loads(dumped, parse_constant=lambda _: None)  # a schema may hold Python's `Infinity`
    return {"object": "response", "created_at": int(time.time()), "model": model, **echoed}


def _error_object(error: ApiError) -> Json:
    """Return a failed response's `error`. Clients read its code to tell whether to retry, or to compact the history."""
    if error.reason == TOO_LONG:
        code = TOO_LONG
    elif error.status == 429:
        code = "rate_limit_exceeded"
    else:
        code = "invalid_prompt" if error.status < 500 else "server_error"
    return {"code": code, "message": error.message}


class FailedStream(Response):
    """A stream whose response is created and fails at once, as OpenAI's does when the prompt exceeds the context.

    Codex compacts its conversation when it gets `response.failed`, but gives up if it gets a 400.
    """

    def __init__(self, service: Service, body: ResponsesBody, error: ApiError) -> None:
        super().__init__()
        self.replica = service.replica
        self.fixed_fields = _fixed_fields(body, body.model or service.model_name)
        self.error = error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        log = scope["log"]
        response: Json = {"id": f"resp_{self.replica}{log.id}", "output": [], "incomplete_details": None}
        created = response | self.fixed_fields | {"status": "in_progress", "error": None}
        failed = created | {"status": "failed", "error": _error_object(self.error)}
        events = [
            NamedEvent(type="response.created", sequence_number=0, response=created),
            NamedEvent(type="response.failed", sequence_number=1, response=failed),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        self.error.add_to_log(log)
        await send_fragments(scope["job"], encode_events(events), send)
        await send({"type": "http.response.body"})


class ResponsesReply(BlockReply):
    """The reply of /v1/responses. Each block is an output item, and a stream's last event holds the whole body."""

    def __init__(
        self, service: Service, body: ResponsesBody, chat: PreparedChat, store: ResponseStore, history: list[StoredItem]
    ) -> None:
        super().__init__(service, chat, body.stream)
        self.store = store if body.store else None
        self.history = history  # the conversation's items before this answer
        self.return_token_ids = body.return_token_ids
        self.tools = {flat.tool.name: flat for flat in flatten_tools(body.tools)}
        self.fixed_fields = _fixed_fields(body, self.model_name)
        self.sequence_numbers = count()

    def opening_chunks(self) -> Iterable[Json]:
        return [self._event("created", response=self._response("in_progress")), *self.keep_alive_chunks()]

    def keep_alive_chunks(self) -> Iterable[Json]:
        # This is an event because some clients' idle timers take no notice of an SSE comment.
        return [self._event("in_progress", response=self._response("in_progress"))]

    def block_started(self, block: Block) -> Iterator[Json]:
        yield self._event("output_item.added", output_index=len(self.blocks) - 1, item=self._item(block))
        if block.kind != "call":
            yield self._event("content_part.added", **self._location(block), part=_content_part(block))

    def block_delta(self, block: Block, text: str) -> Iterable[Json]:
        if self._item_kind(block) == "custom":
            return []  # the model writes the input as a JSON string, so it is decoded and sent whole at the end
        return [self._text_event(block, "delta", delta=text)]

    def block_stopped(self, block: Block) -> Iterator[Json]:
        item = self._item(block)
        kind = self._item_kind(block)
        if kind == "custom":
            yield self._text_event(block, "delta", delta=item["input"])
            yield self._text_event(block, "done", input=item["input"])
        elif kind == "function":
            yield self._text_event(block, "done", arguments=block.text, name=item["name"])
        else:
            yield self._text_event(block, "done", text=block.text)
            yield self._event("content_part.done", **self._location(block), part=_content_part(block))
        yield self._event("output_item.done", output_index=len(self.blocks) - 1, item=item)

    def closing_chunks(self) -> Iterable[Json]:
        response = self.body_from_blocks()
        return [self._event(response["status"], response=response)]

    def error_chunk(self, error: ApiError) -> Json:
        return self._event("failed", response=self._response("failed") | {"error": _error_object(error)})

    def body_from_blocks(self) -> Json:
        """Return the finished response, and store it for later requests."""
        response = self._response("incomplete" if self.finish_reason == "length" else "completed")
        if self.return_token_ids:
            response["prompt_token_ids"] = self.completion.request.prompt
            response["token_ids"] = [token.id for token in self.completion.tokens]
        counts = self.token_counts()
        response["usage"] = {
            "input_tokens": counts.prompt_tokens,
            "input_tokens_details": {"cached_tokens": counts.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": counts.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": counts.prompt_tokens + counts.completion_tokens,
        }
        if self.store:
            self.store.put(self.job.owner, self.history, response)
        return response

    def _response(self, status: str) -> Json:
        sampling = self.completion.request.sampling
        return {
            "id": self._routable_id("resp", self.log.id),
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self._item(block) for block in self.blocks],
            **self.fixed_fields,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            **self.provenance(),
        }

    def _routable_id(self, prefix: str, suffix: str) -> str:
        """Return an id that names this replica, so that a proxy can send a reference to it back here."""
        return f"{prefix}_{self.service.replica}{suffix}"

    def _item_kind(self, block: Block) -> str:
        return self.tools[block.tool_name].declared.type if block.kind == "call" else block.kind

    def _item_id(self, block: Block) -> str:
        return self._routable_id(ID_PREFIXES[self._item_kind(block)], block.id)

    def _item(self, block: Block) -> Json:
        """Return a block as an entry of `output`."""
        fields: Json = {"id": self._item_id(block), "status": _item_status(block)}
        if block.kind != "call":
            content = [_content_part(block)] if block.closed else []
            if block.kind == "reasoning":
                return {"type": "reasoning", **fields, "summary": [], "content": content}
            return {"type": "message", **fields, "role": "assistant", "content": content}
        _, namespace, declared = self.tools[block.tool_name]
        fields |= {"call_id": f"call_{block.id}", "name": declared.name}
        if namespace:
            fields["namespace"] = namespace
        if declared.type == "custom":
            return {"type": "custom_tool_call", **fields, "input": block.arguments.get(TEXT_ARGUMENT, "")}
        return {"type": "function_call", **fields, "arguments": block.text}

    def _location(self, block: Block) -> Json:
        """Return the fields by which an event says where its text belongs."""
        location: Json = {"item_id": self._item_id(block), "output_index": len(self.blocks) - 1}
        if block.kind != "call":
            location["content_index"] = 0
        return location

    def _text_event(self, block: Block, phase: str, **fields: object) -> Json:
        if block.kind == "content":
            fields["logprobs"] = []
        return self._event(f"{TEXT_EVENTS[self._item_kind(block)]}.{phase}", **self._location(block), **fields)

    def _event(self, name: str, /, **fields: object) -> Json:
        return NamedEvent(type=f"response.{name}", sequence_number=next(self.sequence_numbers), **fields)


def _item_status(block: Block) -> str:
    if not block.closed:
        return "in_progress"
    return "incomplete" if block.cut_short else "completed"


def _content_part(block: Block) -> Json:
    part: Json = {"type": TEXT_EVENTS[block.kind], "text": block.text}
    if block.kind == "content":
        part |= {"annotations": [], "logprobs": []}
    return part


@router.post("/v1/responses", response_model=ResponseObject, responses=STREAM_RESPONSES)
async def responses(body: ResponsesBody, service: ServiceDep, job: JobDep, raw_request: Request) -> Response:
    """OpenAI's Responses API. Unless `store` is false, later requests may refer to the response and its items."""
    service.check_model(body.model)
    try:
        return await _prepare_reply(body, service, job, raw_request.app.state.response_store)
    except RequestError as cause:
        field = "input" if cause.field == "messages" else cause.field
        error = ApiError(400, str(cause), field, cause.code or "invalid_value")
    except ApiError as cause:
        error = cause
    if body.stream and error.reason == TOO_LONG:
        return await job.prepare(FailedStream, service, body, error)
    raise error


@router.get("/v1/responses/{response_id}", response_model=ResponseObject)
async def get_response(response_id: str, job: JobDep, raw_request: Request, stream: str = "false") -> Response:
    """Return a stored response, to the caller that made it."""
    if stream != "false":
        raise RequestError("stream", "A stored response cannot be streamed. Leave stream out.")
    return Response(raw_request.app.state.response_store.get(job.owner, response_id), media_type="application/json")


@router.delete("/v1/responses/{response_id}")
async def delete_response(response_id: str, job: JobDep, raw_request: Request) -> DeletedResponse:
    """Delete a stored response. A later response that continued it keeps its conversation."""
    store: ResponseStore = raw_request.app.state.response_store
    await job.run(job.tracker.input_lanes, store.num_bytes, store.delete, job.owner, response_id)
    return DeletedResponse(id=response_id)


async def _prepare_reply(body: ResponsesBody, service: Service, job: Job, store: ResponseStore) -> ResponsesReply:
    entries = await job.prepare(store.look_up, job.owner, body.previous_response_id, body.input_items)
    # Stored items are charged before they are parsed, so that a large conversation runs in the lane for large requests.
    job.charge(sum(entry.parsed_bytes for entry in entries if isinstance(entry, StoredItem)))
    items, history = await job.prepare(parse_conversation, entries)
    job.charge(sum(len(item.data) for item in history))
    chat = await job.prepare(body.as_chat, items)
    prepared = await prepare_chat(service, job, chat, body)
    return await job.prepare(ResponsesReply, service, body, prepared, store, history)
