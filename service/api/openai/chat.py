"""POST /v1/chat/completions."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from fastapi import APIRouter, Response
from pydantic import BaseModel, ConfigDict

from latentserve.model.chat.harmony import reader_for
from latentserve.model.chat.reader import Piece
from latentserve.service.api.chat.chat import Chat
from latentserve.service.api.chat.conversation import Conversation, finish_reason
from latentserve.service.api.chat.tools import new_id
from latentserve.service.api.core.fields import QUESTION
from latentserve.service.api.core.messages import Messages
from latentserve.service.api.core.reply import STREAMS, Json
from latentserve.service.api.core.route import Route
from latentserve.service.api.core.service import Served, Service
from latentserve.service.api.http.jobs import ThisJob
from latentserve.service.api.openai.shared import UNSUPPORTED, Choice, Envelope, OpenAIBody, OpenAIReply
from latentserve.service.api.openai.tools import Templating
from latentserve.service.engine.request import Event, Token

router = APIRouter(tags=["OpenAI"], route_class=Route)


class ChatBody(OpenAIBody, Templating):
    model_config = ConfigDict(json_schema_extra={"examples": [{"messages": QUESTION, "max_tokens": 32}]})  # type: ignore[dict-item]
    unsupported = UNSUPPORTED | {"prompt": (), "echo": (False,), "functions": ([],), "add_special_tokens": (False,)}

    messages: Messages
    logprobs: bool = False

    def as_chat(self, context: int) -> Chat:
        return self.chat(self.messages, structure=self.structure(), max_tokens=self.token_ceiling(context))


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
    reasoning_content: str | None = None
    tool_calls: list[Json] | None = None


class ChatChoice(Choice):
    message: ChatMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(Envelope):
    choices: list[ChatChoice]
    prompt_token_ids: list[int] | None = None


@dataclass
class Unsent:
    tokens: deque[Token] = field(default_factory=deque)
    room: int = 0  # bytes of text that no sent token accounts for


class ChatReply(OpenAIReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody, conversation: Conversation) -> None:
        super().__init__(service, body, [conversation.request])
        self.with_logprobs = body.logprobs or body.top_logprobs > 0
        self.unsent = [Unsent() for _ in self.completions]
        self.readers, self.calls_sent = (
            [reader_for(conversation.form) for _ in self.completions],
            [0] * len(self.completions),
        )

    def whole(self) -> Json:
        return self.body_of(map(self._finished, range(len(self.completions)))) | self._prompt_ids()

    def chunks(self, index: int, event: Event) -> Iterable[Json]:
        completion, reader, tokens = self.completions[index], self.readers[index], [event.token] if event.token else []
        delta, first = (
            self._message(index, reader.read(event.text, bool(event.finish_reason))),
            len(completion.pieces) == 1,
        )
        fields = {
            "delta": ({"role": "assistant"} if first else {}) | delta,
            "logprobs": self._logprobs(index, event.text, tokens),
        }
        chunk = self.chunk_of(self.choice(index, finish_reason(completion, reader), tokens, **fields))
        yield chunk | self._prompt_ids() if first else chunk

    def keep_alive(self) -> Iterable[Json]:
        return [self.chunk_of({"index": 0, "delta": {"content": ""}, "logprobs": None, "finish_reason": None})]

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self.completions[0].request.prompt} if self.with_ids else {}

    def _finished(self, index: int) -> Json:
        completion, reader = self.completions[index], self.readers[index]
        message = {"role": "assistant"} | self._message(index, reader.read(completion.text, last=True))
        if "tool_calls" in message:
            message["content"] = message["content"] or None
        fields = {"message": message, "logprobs": self._logprobs(index, completion.text, completion.tokens)}
        return self.choice(index, finish_reason(completion, reader), completion.tokens, **fields)

    def _message(self, index: int, pieces: list[Piece]) -> Json:
        """A whole message, or what one chunk adds to it."""
        message: Json = {"content": ""}
        for kind, text in pieces:
            if kind in ("content", "reasoning"):
                name = "content" if kind == "content" else "reasoning_content"
                message[name] = message.get(name, "") + text
                continue
            calls = message.setdefault("tool_calls", [])
            if kind == "name":
                function = {"name": text, "arguments": ""}
                calls.append(
                    {"index": self.calls_sent[index], "id": new_id("call_"), "type": "function", "function": function}
                )
                self.calls_sent[index] += 1
            elif calls:
                calls[-1]["function"]["arguments"] += text
            else:
                calls.append({"index": self.calls_sent[index] - 1, "function": {"arguments": text}})
        return message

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
    """Answer a chat. Tool calls and a `response_format` are enforced token by token."""
    service.check_model(body.model)
    asked = await job.prepare(body.as_chat, service.engine.max_model_len)
    return await job.prepare(ChatReply, service, body, await Conversation.of(service, job, asked, body))
