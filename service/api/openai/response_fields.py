"""The body of POST /v1/responses, and the chat that it stands for."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from latentserve.service.api.core.bodies import LenientBody, List, Text
from latentserve.service.api.core.errors import describe
from latentserve.service.api.core.fields import Generation
from latentserve.service.api.core.messages import MAX_MESSAGES, TextPart, joined
from latentserve.service.api.core.reply import Json
from latentserve.service.api.openai.conversation import Chat
from latentserve.service.api.openai.shared import UNSUPPORTED, refuse_unsupported
from latentserve.service.api.openai.tools import Function, Named
from latentserve.service.engine.errors import RequestError

STATEFUL = ("previous_response_id", "conversation", "prompt")


class InputMessage(LenientBody):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Text | List[TextPart]


class FunctionCall(LenientBody):
    type: Literal["function_call"]
    call_id: Text
    name: Text
    arguments: Text = ""


class FunctionCallOutput(LenientBody):
    type: Literal["function_call_output"]
    call_id: Text
    output: Text | List[TextPart]


class Thought(LenientBody):
    text: Text


class Reasoning(LenientBody):
    type: Literal["reasoning"]
    content: List[Thought] = []
    summary: List[Thought] = []


def _typed(given: Any) -> Any:
    return {"type": "message"} | given if isinstance(given, dict) else given


Item = Annotated[
    InputMessage | FunctionCall | FunctionCallOutput | Reasoning, Field(discriminator="type"), BeforeValidator(_typed)
]


class FunctionTool(Function):
    type: Literal["function"]

    @model_validator(mode="before")
    @classmethod
    def _not_hosted(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("type", "function") != "function":
            raise ValueError(f"A tool of type {given['type']!a} is not supported. Only function tools are")
        return given


class NamedFunction(Named):
    type: Literal["function"]

    def for_chat(self) -> Json:
        return {"type": "function", "function": {"name": self.name}}


class AllowedFunctions(LenientBody):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: List[NamedFunction]

    def for_chat(self) -> Json:
        return {"type": self.type, self.type: {"mode": self.mode, "tools": [tool.for_chat() for tool in self.tools]}}


class TextFormat(LenientBody):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: Text = "answer"
    schema_: dict[str, Any] | None = Field(None, alias="schema")


class TextOptions(LenientBody):
    format: TextFormat = TextFormat.model_validate({})
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(LenientBody):
    effort: Text | None = None


class ResponsesBody(Generation):
    model_config = ConfigDict(
        extra="ignore", json_schema_extra={"examples": [{"input": "Name a river.", "max_output_tokens": 16}]}
    )
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = UNSUPPORTED | {
        **dict.fromkeys(("messages", "max_tokens", "response_format", "max_tool_calls", "moderation"), ()),
        **dict.fromkeys(("background", "prompt_logprobs", "top_logprobs"), (False,)),
        "store": (False, True),  # it changes no answer, and whatever would read it back is refused
        "truncation": ("disabled",),
        "context_management": ([],),
    }

    input: Text | Annotated[List[Item], Field(min_length=1, max_length=MAX_MESSAGES)]
    instructions: Text | None = None
    temperature: float = Field(1, ge=0, le=1000)
    max_output_tokens: int | None = Field(None, ge=0)
    tools: List[FunctionTool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | NamedFunction | AllowedFunctions = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: List[Text] = []
    metadata: dict[Text, Text] = Field({}, max_length=16)
    chat_template_kwargs: dict[str, Any] = {}
    return_token_ids: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, given: Any) -> Any:
        for name in STATEFUL if isinstance(given, dict) else ():
            if given.get(name) is not None:
                raise RequestError(
                    name, f"{name} is not supported, as nothing is stored. Send the whole chat as input."
                )
        return refuse_unsupported(given, cls.unsupported)

    def as_chat(self) -> Chat:
        if "message.output_text.logprobs" in self.include:
            raise RequestError("include", "include cannot ask for logprobs. /v1/chat/completions gives them.")
        format, choice = self.text.format, self.tool_choice
        if format.type == "json_schema" and format.schema_ is None:
            raise RequestError("text.format.schema", "text.format.schema is required for its type.")
        shared = self.model_fields_set & Chat.model_fields.keys() - {"tools", "tool_choice"}
        given = {name: getattr(self, name) for name in shared} | {
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "tools": [{"type": "function", "function": tool} for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else choice.for_chat(),
            "response_format": {"type": format.type, "schema": format.schema_, "field": "text.format"},
            "reasoning_effort": self.reasoning.effort,
        }
        try:
            return Chat.model_validate(given)
        except ValidationError as error:
            raise describe(error.errors(include_url=False), given) from None

    def _messages(self) -> list[Json]:
        """An assistant's reasoning, text and calls are items of their own here, and one turn in a chat."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]

        def turn(*unless: str) -> Json:
            if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & set(unless):
                messages.append({"role": "assistant"})
            return messages[-1]

        for item in self.input:
            if isinstance(item, FunctionCallOutput):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": joined(item.output)})
            elif isinstance(item, FunctionCall):
                call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                turn().setdefault("tool_calls", []).append(call)
            elif isinstance(item, Reasoning):
                thought = "\n".join(part.text for part in item.content or item.summary)
                turn("reasoning_content", "content", "tool_calls")["reasoning_content"] = thought
            elif item.role == "assistant":
                turn("content")["content"] = joined(item.content)
            else:
                messages.append({"role": item.role, "content": joined(item.content)})
        return messages
