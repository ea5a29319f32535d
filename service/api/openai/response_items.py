"""The items that a response's `input` and `output` are lists of."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field, PlainSerializer

from latentserve.service.api.chat.tools import INPUT
from latentserve.service.api.chat.turns import Turns
from latentserve.service.api.core.bodies import LenientBody, List, Text
from latentserve.service.api.core.messages import UNSUPPORTED_IN_MESSAGE, ResultContent, TextPart, joined
from latentserve.service.api.core.names import Id, Name

# An item is stored with its parts joined, so that reading it back costs no more than its text does.
AsOneText = PlainSerializer(joined)


class Namespaced(LenientBody):
    name: Name
    namespace: Name | None = None

    @property
    def full_name(self) -> str:
        return full_name(self.namespace, self.name)


def full_name(namespace: str | None, name: str) -> str:
    """As the model knows a tool."""
    return f"{namespace}.{name}" if namespace else name


class InputMessage(LenientBody):
    unsupported = UNSUPPORTED_IN_MESSAGE | {"tool_calls": ([],)}

    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Text | List[TextPart], AsOneText]

    def add_to(self, turns: Turns) -> None:
        turns.add_text(self.role, joined(self.content))


class FunctionCall(Namespaced):
    type: Literal["function_call"]
    call_id: Id
    arguments: Text = ""

    def add_to(self, turns: Turns) -> None:
        turns.add_call(self.call_id, self.full_name, self.arguments)


class CustomCall(Namespaced):
    type: Literal["custom_tool_call"]
    call_id: Id
    input: Text = ""

    def add_to(self, turns: Turns) -> None:
        turns.add_call(self.call_id, self.full_name, {INPUT: self.input})


class CallOutput(LenientBody):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: Id
    output: Annotated[ResultContent, AsOneText]

    def add_to(self, turns: Turns) -> None:
        turns.add_result(self.call_id, joined(self.output))


class Thought(LenientBody):
    text: Text


def _joined_thoughts(thoughts: list[Thought]) -> str:
    return "\n".join(thought.text for thought in thoughts)


def _as_one_thought(thoughts: list[Thought]) -> list[dict[str, str]]:
    return [{"text": _joined_thoughts(thoughts)}] if thoughts else []


Thoughts = Annotated[List[Thought], PlainSerializer(_as_one_thought)]


class Reasoning(LenientBody):
    type: Literal["reasoning"]
    content: Thoughts = []
    summary: Thoughts = []

    def add_to(self, turns: Turns) -> None:
        turns.add_reasoning(_joined_thoughts(self.content or self.summary))


class Reference(LenientBody):
    type: Literal["item_reference"]
    id: Id


def _typed(given: Any) -> Any:
    if not isinstance(given, dict) or given.get("type"):
        return given
    return given | {"type": "item_reference" if "id" in given and "role" not in given else "message"}


Item: TypeAlias = InputMessage | FunctionCall | CustomCall | CallOutput | Reasoning
GivenItem = Annotated[Item | Reference, Field(discriminator="type"), BeforeValidator(_typed)]
