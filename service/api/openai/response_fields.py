"""The body of POST /v1/responses, and the chat that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from latentserve.service.api.chat.chat import Chat
from latentserve.service.api.chat.turns import Turns
from latentserve.service.api.core.bodies import LenientBody, List, Text
from latentserve.service.api.core.fields import Generation, sampling_field
from latentserve.service.api.core.messages import MAX_MESSAGES
from latentserve.service.api.core.names import Id, Name
from latentserve.service.api.openai.response_items import GivenItem, InputMessage, Item
from latentserve.service.api.openai.response_tools import ToolChoice, Tools, choice_of, flattened
from latentserve.service.api.openai.shared import UNSUPPORTED, formatted
from latentserve.service.engine.errors import RequestError


class TextFormat(LenientBody):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: Name = "answer"
    schema_: dict[str, Any] | None = Field(None, alias="schema")


class TextOptions(LenientBody):
    format: TextFormat = TextFormat.model_validate({})
    verbosity: Literal["low", "medium", "high"] = "medium"


class ReasoningOptions(LenientBody):
    effort: Name | None = None


class ResponsesBody(Generation):
    model_config = ConfigDict(
        extra="ignore", json_schema_extra={"examples": [{"input": "Name a river.", "max_output_tokens": 16}]}
    )
    unsupported = UNSUPPORTED | {
        **dict.fromkeys(("messages", "max_tokens", "response_format", "max_tool_calls", "moderation"), ()),
        **dict.fromkeys(("background", "prompt_logprobs", "top_logprobs"), (False,)),
        **dict.fromkeys(("conversation", "prompt"), ()),
        "best_of": (1,),
        "store": (False, True),
        "truncation": ("disabled",),
        "context_management": ([],),
    }

    input: Text | Annotated[List[GivenItem], Field(max_length=MAX_MESSAGES)] = []
    previous_response_id: Id | None = None
    store: bool = True
    instructions: Text | None = None
    temperature: float = sampling_field("temperature", default=1)
    max_output_tokens: int | None = Field(None, ge=0)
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
    def items(self) -> list[GivenItem]:
        if isinstance(self.input, str):
            return [InputMessage(type="message", role="user", content=self.input)]
        return self.input

    def as_chat(self, items: list[Item]) -> Chat:
        """`items` are the whole conversation's."""
        if "message.output_text.logprobs" in self.include:
            raise RequestError("include", "include cannot ask for logprobs. /v1/chat/completions gives them.")
        if not 0 < len(items) <= MAX_MESSAGES:
            problem = f"input has {len(items)} items in all, and needs from 1 to {MAX_MESSAGES}."
            raise RequestError("input", problem, "context_length_exceeded" if items else None)
        turns, format = Turns(), self.text.format
        if self.instructions:
            turns.add_text("system", self.instructions)
        for item in items:
            item.add_to(turns)
        return Chat(
            turns.messages,
            [tool for tool, *_ in flattened(self.tools)],
            choice_of(self.tool_choice, self.tools, self.parallel_tool_calls),
            self.chat_template_kwargs,
            effort=self.reasoning.effort,
            structure=self.either_structure(formatted(format.type, format.schema_, "text.format", "schema")),
            max_tokens=self.max_output_tokens,
        )
