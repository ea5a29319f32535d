"""The items that a response's `input` and `output` are lists of."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field

from latentserve.service.api.conversation.tools import INPUT
from latentserve.service.api.conversation.turns import Turns
from latentserve.service.api.core.bodies import LenientBody, List, Text
from latentserve.service.api.core.messages import TextPart, joined


class Namespaced(LenientBody):
    name: Text
    namespace: Text | None = None

    @property
    def full_name(self) -> str:
        return full_name(self.namespace, self.name)


def full_name(namespace: str | None, name: str) -> str:
    """As the model knows a tool."""
    return f"{namespace}.{name}" if namespace else name


class InputMessage(LenientBody):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Text | List[TextPart]

    def add_to(self, turns: Turns) -> None:
        turns.add_text(self.role, joined(self.content))


class FunctionCall(Namespaced):
    type: Literal["function_call"]
    call_id: Text
    arguments: Text = ""

    def add_to(self, turns: Turns) -> None:
        turns.add_call(self.call_id, self.full_name, self.arguments)


class CustomCall(Namespaced):
    type: Literal["custom_tool_call"]
    call_id: Text
    input: Text = ""

    def add_to(self, turns: Turns) -> None:
        turns.add_call(self.call_id, self.full_name, {INPUT: self.input})


class CallOutput(LenientBody):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: Text
    output: Text | List[TextPart]

    def add_to(self, turns: Turns) -> None:
        turns.add_result(self.call_id, joined(self.output))


class Thought(LenientBody):
    text: Text


class Reasoning(LenientBody):
    type: Literal["reasoning"]
    content: List[Thought] = []
    summary: List[Thought] = []

    def add_to(self, turns: Turns) -> None:
        turns.add_reasoning("\n".join(part.text for part in self.content or self.summary))


class Reference(LenientBody):
    type: Literal["item_reference"]
    id: Text


def _typed(given: Any) -> Any:
    if not isinstance(given, dict) or given.get("type"):
        return given
    return given | {"type": "item_reference" if "id" in given and "role" not in given else "message"}


Item: TypeAlias = InputMessage | FunctionCall | CustomCall | CallOutput | Reasoning
GivenItem = Annotated[Item | Reference, Field(discriminator="type"), BeforeValidator(_typed)]
