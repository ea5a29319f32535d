"""The items of the Responses API. A request's `input` and a response's `output` are lists of them."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field, PlainSerializer

from latentserve.service.api.chat.conversation import MessageBuilder
from latentserve.service.api.chat.tools import TEXT_ARGUMENT
from latentserve.service.api.core.bodies import Id, LenientBody, List, Name, Text
from latentserve.service.api.core.messages import UNSUPPORTED_IN_MESSAGE, AnyPart, Part, ToolResultContent, read_content


def _stored_content(content: str | list[AnyPart]) -> str | list[dict[str, str]]:
    """Join a content's texts unless it has an image, so that reading it back costs no more than its text does."""
    read = read_content(content)
    if isinstance(read, str):
        return read
    return [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "input_image", "image_url": part.url}
        for part in read
    ]


STORED_JOINED = PlainSerializer(_stored_content)


def qualified_name(namespace: str | None, name: str) -> str:
    """Return the name by which the model knows a tool."""
    return f"{namespace}.{name}" if namespace else name


class ToolReference(LenientBody):
    """The fields that name a tool, which may be in a namespace."""

    name: Name
    namespace: Name | None = None

    @property
    def qualified_name(self) -> str:
        return qualified_name(self.namespace, self.name)


class InputMessage(LenientBody):
    unsupported = UNSUPPORTED_IN_MESSAGE | {"tool_calls": ([],)}

    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Text | List[Part], STORED_JOINED]

    def add_to(self, builder: MessageBuilder) -> None:
        builder.add_content(self.role, read_content(self.content))


class FunctionCall(ToolReference):
    type: Literal["function_call"]
    call_id: Id
    arguments: Text = ""

    def add_to(self, builder: MessageBuilder) -> None:
        builder.add_tool_call(self.call_id, self.qualified_name, self.arguments)


class CustomCall(ToolReference):
    """An earlier call of a custom tool, whose input is plain text."""

    type: Literal["custom_tool_call"]
    call_id: Id
    input: Text = ""

    def add_to(self, builder: MessageBuilder) -> None:
        builder.add_tool_call(self.call_id, self.qualified_name, {TEXT_ARGUMENT: self.input})


class CallOutput(LenientBody):
    """A tool's result."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: Id
    output: Annotated[ToolResultContent, STORED_JOINED]

    def add_to(self, builder: MessageBuilder) -> None:
        builder.add_tool_result(self.call_id, read_content(self.output))


class Thought(LenientBody):
    """One part of a reasoning item."""

    text: Text


def _join_thoughts(thoughts: list[Thought]) -> str:
    return "\n".join(thought.text for thought in thoughts)


def _as_one_thought(thoughts: list[Thought]) -> list[dict[str, str]]:
    return [{"text": _join_thoughts(thoughts)}] if thoughts else []


Thoughts = Annotated[List[Thought], PlainSerializer(_as_one_thought)]


class Reasoning(LenientBody):
    type: Literal["reasoning"]
    content: Thoughts = []
    summary: Thoughts = []

    def add_to(self, builder: MessageBuilder) -> None:
        builder.add_reasoning(_join_thoughts(self.content or self.summary))


class Reference(LenientBody):
    """Stands for an item that the server has stored."""

    type: Literal["item_reference"]
    id: Id


def _fill_in_type(raw: Any) -> Any:
    """Supply an item's `type`, which messages and references may leave out."""
    if not isinstance(raw, dict) or raw.get("type"):
        return raw
    return raw | {"type": "item_reference" if "id" in raw and "role" not in raw else "message"}


Item: TypeAlias = InputMessage | FunctionCall | CustomCall | CallOutput | Reasoning
InputItem = Annotated[Item | Reference, Field(discriminator="type"), BeforeValidator(_fill_in_type)]
