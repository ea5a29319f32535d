"""POST /v1/chat/completions."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from fastapi import Response
from pydantic import BaseModel

from latentserve.model.chat.harmony import parser_for
from latentserve.model.chat.parser import AnswerParser, Piece
from latentserve.service.api.chat.conversation import (
    NO_BUDGET,
    BudgetTokens,
    Chat,
    PreparedChat,
    Truncation,
    finish_reason,
    prepare_chat,
)
from latentserve.service.api.chat.tools import new_id
from latentserve.service.api.core.bodies import example
from latentserve.service.api.core.fields import EXAMPLE_MESSAGES
from latentserve.service.api.core.messages import Messages
from latentserve.service.api.core.prompt_logprobs import RankedLogprob
from latentserve.service.api.core.reply import STREAM_RESPONSES
from latentserve.service.api.core.route import BodyRoute, JobDep, ServiceDep
from latentserve.service.api.core.service import Service
from latentserve.service.api.http.encoding import Json
from latentserve.service.api.http.routing import Access, Router
from latentserve.service.api.openai.base import UNSUPPORTED, Choice, Envelope, OpenAIBody, OpenAIReply
from latentserve.service.api.openai.tools import TemplateFields
from latentserve.service.engine.request import Event, Token

router = Router(Access.KEY, tags=["OpenAI"], route_class=BodyRoute)


class ChatBody(OpenAIBody, TemplateFields):
    model_config = example(messages=EXAMPLE_MESSAGES, max_tokens=32)
    unsupported = UNSUPPORTED | {"prompt": (), "echo": (False,), "functions": ([],), "add_special_tokens": (False,)}

    messages: Messages
    logprobs: bool = False
    truncation: Truncation = "disabled"
    thinking_token_budget: BudgetTokens = NO_BUDGET

    def as_chat(self, max_model_len: int) -> Chat:
        chat = self.chat_of(self.messages, self.structure(), self.max_tokens_or(max_model_len))
        return replace(chat, truncation=self.truncation, thinking_budget=self.thinking_token_budget)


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
    prompt_logprobs: list[dict[int, RankedLogprob] | None] | None = None


@dataclass
class ChoiceState:
    """How far one choice has been parsed and sent."""

    parser: AnswerParser
    num_calls: int = 0
    pending_tokens: deque[Token] = field(default_factory=deque)  # their logprobs wait until their text is sent
    unclaimed_bytes: int = 0  # bytes of sent text that no sent logprob accounts for yet

    def message_delta(self, pieces: list[Piece]) -> Json:
        """Return what the parser's pieces add to the message. All of an answer's pieces give the whole message."""
        delta: Json = {"content": ""}
        for kind, piece in pieces:
            if kind == "content":
                delta["content"] += piece
            elif kind == "reasoning":
                delta["reasoning_content"] = delta.get("reasoning_content", "") + piece
            elif kind == "name":
                function = {"name": piece, "arguments": ""}
                call = {"index": self.num_calls, "id": f"call_{new_id()}", "type": "function", "function": function}
                delta.setdefault("tool_calls", []).append(call)
                self.num_calls += 1
            elif "tool_calls" in delta:
                delta["tool_calls"][-1]["function"]["arguments"] += piece
            else:  # more arguments for a call that an earlier chunk began
                delta["tool_calls"] = [{"index": self.num_calls - 1, "function": {"arguments": piece}}]
        return delta


class ChatReply(OpenAIReply):
    id_prefix = "chatcmpl"
    body_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody, chat: PreparedChat) -> None:
        super().__init__(service, body, [chat.request])
        self.return_logprobs = bool(body.logprobs or body.top_logprobs or body.logprob_token_ids)
        self.shares_prompt_logprobs = chat.request.return_prompt_ranks  # as vLLM has them
        self.states = [ChoiceState(parser_for(chat.answer_format)) for _ in self.completions]

    def full_body(self) -> Json:
        body = self.body_of(map(self._full_choice, range(len(self.completions)))) | self._prompt_ids()
        if self.shares_prompt_logprobs:
            body |= self.prompt_logprobs_of(0)
        return body

    def event_chunks(self, index: int, event: Event) -> Iterable[Json]:
        completion = self.completions[index]
        state = self.states[index]
        is_first = len(completion.pieces) == 1
        tokens = [event.token] if event.token else []
        pieces = state.parser.read(event.text, last=bool(event.finish_reason))
        delta = state.message_delta(pieces)
        if is_first:
            delta = {"role": "assistant"} | delta
        logprobs = self._logprobs(index, event.text, tokens)
        choice = self.choice(index, finish_reason(completion, state.parser), tokens, delta=delta, logprobs=logprobs)
        chunk = self.chunk_of(choice)
        if is_first:
            chunk |= self._prompt_ids()
        if event.finish_reason and index == 0 and self.shares_prompt_logprobs:
            chunk |= self.prompt_logprobs_of(0)
        yield chunk

    def keep_alive_chunks(self) -> Iterable[Json]:
        return [self.chunk_of({"index": 0, "delta": {"content": ""}, "logprobs": None, "finish_reason": None})]

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self.completions[0].request.prompt} if self.return_token_ids else {}

    def _full_choice(self, index: int) -> Json:
        completion = self.completions[index]
        state = self.states[index]
        message = {"role": "assistant"} | state.message_delta(state.parser.read(completion.text, last=True))
        if "tool_calls" in message:
            message["content"] = message["content"] or None
        logprobs = self._logprobs(index, completion.text, completion.tokens)
        reason = finish_reason(completion, state.parser)
        return self.choice(index, reason, completion.tokens, message=message, logprobs=logprobs)

    def _logprobs(self, index: int, text: str, tokens: Sequence[Token]) -> Json | None:
        if not self.return_logprobs:
            return None
        if self.return_tokens_as_token_ids:  # a trainer pairs these with `token_ids`, so no token may be left out
            return {"content": (self._token_entry(index, token) for token in tokens)}
        return {"content": self._token_entries(index, text, tokens)}

    def _token_entries(self, index: int, text: str, tokens: Sequence[Token]) -> Iterator[Json]:
        """Yield the entries of `logprobs.content`, whose bytes must join to the text.

        So a token waits until all its text has been sent, and a stop string may cut the last token short.
        """
        completion = self.completions[index]
        state = self.states[index]
        state.pending_tokens += (token for token in tokens if token.id not in self.textless_ids)
        state.unclaimed_bytes += len(text.encode())
        while state.pending_tokens and state.unclaimed_bytes:
            token = state.pending_tokens[0]
            entry = self._token_entry(index, token)
            data = bytes(entry["bytes"])
            if len(data) > state.unclaimed_bytes:
                if not completion.finish_reason:
                    break
                data = data[: state.unclaimed_bytes]
                entry |= {"token": data.decode(errors="replace"), "bytes": list(data)}
            state.pending_tokens.popleft()
            state.unclaimed_bytes -= len(data)
            yield entry

    def _token_entry(self, index: int, token: Token) -> Json:
        completion = self.completions[index]
        starts_text = token is completion.opener
        top = dict(token.top)
        if completion.request.logprob_token_ids:  # vLLM lists the sampled token before those
            top = {token.id: token.logprob} | top
        entries = [self._entry(token_id, logprob, starts_text) for token_id, logprob in top.items()]
        return self._entry(token.id, token.logprob, starts_text) | {"top_logprobs": entries}

    def _entry(self, token_id: int, logprob: float, starts_text: bool) -> Json:
        data = self.token_bytes(token_id, starts_text)
        return {"token": self.token_text(token_id, starts_text), "logprob": logprob, "bytes": list(data)}


@router.post("/v1/chat/completions", response_model=ChatCompletion, responses=STREAM_RESPONSES)
async def chat(body: ChatBody, service: ServiceDep, job: JobDep) -> Response:
    """Answer a chat. Tool calls and a `response_format` are enforced token by token."""
    service.check_model(body.model)
    conversation = await job.prepare(body.as_chat, service.engine.max_model_len)
    prepared = await prepare_chat(service, job, conversation, body)
    return await job.prepare(ChatReply, service, body, prepared)
