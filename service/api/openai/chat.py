"""POST /v1/chat/completions."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from fastapi import APIRouter, Response
from pydantic import BaseModel, ConfigDict, Field

from latentserve.service.api.core.fields import QUESTION, LenientBody, List, Messages
from latentserve.service.api.core.load import Job, ThisJob
from latentserve.service.api.core.prompts import build_request, encode, render
from latentserve.service.api.core.reply import STREAMS, Json
from latentserve.service.api.core.route import Route
from latentserve.service.api.core.service import Served, Service
from latentserve.service.api.openai.shared import UNSUPPORTED, Choice, Envelope, OpenAIBody, OpenAIReply
from latentserve.service.api.openai.tools import Tool, ToolChoice, call_schema, tool_call
from latentserve.service.engine.grammar import Grammar, schema_source
from latentserve.service.engine.request import Event, RequestError, Token

router = APIRouter(tags=["OpenAI"], route_class=Route)


class Templating(LenientBody):
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    tools: List[Tool] = Field([], max_length=128)

    def render(self, service: Service, messages: Messages) -> str:
        own = {
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
        }
        if taken := self.chat_template_kwargs.keys() & {*own, "tools", "messages", "self", "service"}:
            raise RequestError("chat_template_kwargs", f"chat_template_kwargs cannot set {min(taken)}.")
        tools = [tool.model_dump(exclude_none=True) for tool in self.tools] or None
        return render(service, messages, tools=tools, **own, **self.chat_template_kwargs)


class ChatBody(OpenAIBody, Templating):
    model_config = ConfigDict(json_schema_extra={"examples": [{"messages": QUESTION, "max_tokens": 32}]})  # type: ignore[dict-item]
    unsupported = UNSUPPORTED | {"prompt": (), "echo": (False,), "functions": ([],), "add_special_tokens": (False,)}

    messages: Messages
    logprobs: bool = False
    tool_choice: ToolChoice = "auto"

    @property
    def calls_tool(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    async def grammar(self, service: Service, job: Job) -> Grammar | None:
        if not self.calls_tool:
            return await super().grammar(service, job)
        if "tools" not in (service.tokenizer("messages").chat_template or ""):
            raise RequestError("tool_choice", "tool_choice demands a call, but the model's template cannot use tools.")
        source = await job.prepare(lambda: schema_source(call_schema(self.tools, self.tool_choice), "tools"))
        return await service.grammars.compile(job, source, "tools")


class ChatAlternative(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class ChatToken(ChatAlternative):
    top_logprobs: list[ChatAlternative]


class ChatLogprobs(BaseModel):
    content: list[ChatToken]


class ChatMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    tool_calls: list[Json] | None = None


class ChatChoice(Choice):
    message: ChatMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(Envelope):
    choices: list[ChatChoice]


@dataclass
class Unsent:
    tokens: deque[Token] = field(default_factory=deque)
    room: int = 0  # bytes of text that no sent token accounts for


class ChatReply(OpenAIReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody, grammar: Grammar | None) -> None:
        self.calls_tool, self.with_logprobs = body.calls_tool, body.logprobs or body.top_logprobs > 0
        ids = encode(service, body.render(service, body.messages), "messages", add_special_tokens=False)
        new_text = body.add_generation_prompt and not body.continue_final_message
        fields = {"max_tokens": body.token_ceiling(service.engine.max_model_len), "grammar": grammar}
        super().__init__(service, body, [build_request(service, body, ids, new_text=new_text, **fields)])
        self.unsent = [Unsent() for _ in self.completions]

    def whole(self) -> Json:
        return self.body_of(self._finished(index, "message") for index in range(len(self.completions)))

    def chunks(self, index: int, event: Event) -> Iterable[Json]:
        if not self.calls_tool:
            role = {"role": "assistant"} if len(self.completions[index].pieces) == 1 else {}
            logprobs = self._logprobs(index, event.text, [event.token] if event.token else [])
            delta = role | {"content": event.text}
            yield self.chunk_of(self.choice(index, event.finish_reason, delta=delta, logprobs=logprobs))
        elif event.finish_reason:
            yield self.chunk_of(self._finished(index, "delta"))

    def _finished(self, index: int, key: str) -> Json:
        completion = self.completions[index]
        call = tool_call(completion.text) if self.calls_tool else None
        content = {"content": None, "tool_calls": [call]} if call else {"content": completion.text}
        fields = {
            key: {"role": "assistant", **content},
            "logprobs": self._logprobs(index, completion.text, completion.tokens),
        }
        return self.choice(index, "tool_calls" if call else completion.finish_reason, **fields)

    def _logprobs(self, index: int, text: str, tokens: Sequence[Token]) -> Json | None:
        return {"content": self._entries(index, text, tokens)} if self.with_logprobs else None

    def _entries(self, index: int, text: str, tokens: Sequence[Token]) -> Iterator[Json]:
        """Their bytes join to the text. So a token waits for its text, and a stop string may cut the last one short."""
        unsent = self.unsent[index]
        unsent.tokens += (token for token in tokens if token.id not in self.silent)
        unsent.room += len(text.encode())
        while unsent.tokens and unsent.room:
            token, opening = unsent.tokens[0], unsent.tokens[0] is self.completions[index].opener
            data, entry = self.token_bytes(token.id, opening), self._entry(token.id, token.logprob, opening)
            entry["top_logprobs"] = [self._entry(id, logprob, opening) for id, logprob in token.top]
            if len(data) > unsent.room:
                if not self.completions[index].finish_reason:
                    break
                data = data[: unsent.room]
                entry |= {"token": data.decode(errors="replace"), "bytes": list(data)}
            unsent.tokens.popleft()
            unsent.room -= len(data)
            yield entry

    def _entry(self, token_id: int, logprob: float, opening: bool) -> Json:
        data = self.token_bytes(token_id, opening)
        return {"token": self.token_text(token_id, opening), "logprob": logprob, "bytes": list(data)}


@router.post("/v1/chat/completions", response_model=ChatCompletion, responses=STREAMS)
async def chat(body: ChatBody, service: Served, job: ThisJob) -> Response:
    """Answer a chat. A `response_format` is enforced token by token."""
    service.check_model(body.model)
    return await job.prepare(ChatReply, service, body, await body.grammar(service, job))
