"""A chat's messages, in the ways that clients write them."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, model_validator

from latentserve.service.api.core.bodies import LenientBody, List, Text

MAX_MESSAGES = 4096
TEXT_TYPES = ("text", "input_text", "output_text", "refusal")


class TextPart(LenientBody):
    type: Literal["text", "input_text", "output_text", "refusal"]
    text: Text = Field(validation_alias=AliasChoices("text", "refusal"))

    @model_validator(mode="before")
    @classmethod
    def _only_text(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("type", "text") not in TEXT_TYPES:
            raise ValueError(f"A part of type {given['type']!a} cannot be used, as the model reads only text")
        return given


def joined(content: str | list[TextPart]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


class PastFunction(LenientBody):
    name: Text
    arguments: Text | dict[str, Any] = ""


class PastCall(LenientBody):
    id: Text | None = None
    function: PastFunction

    @model_validator(mode="before")
    @classmethod
    def _may_be_flat(cls, given: Any) -> Any:
        return {"function": given} | given if isinstance(given, dict) and "name" in given else given


class Message(LenientBody):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text | List[TextPart] = ""
    name: Text | None = None
    reasoning_content: Text | None = None
    reasoning: Text | None = Field(None, description="The same as reasoning_content")
    refusal: Text | None = None
    tool_calls: List[PastCall] | None = Field(None, max_length=MAX_MESSAGES)
    tool_call_id: Text | None = None
    function_call: None = Field(None, description="Not supported. Use tool_calls")

    @model_validator(mode="after")
    def _has_content(self) -> "Message":
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise ValueError(f"A {self.role} message needs content")
        return self

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(include={"name", "tool_calls", "tool_call_id"}, exclude_none=True)
        if thought := self.reasoning_content or self.reasoning:
            message["reasoning_content"] = thought
        role = "system" if self.role == "developer" else self.role
        return message | {"role": role, "content": joined(self.content) or self.refusal or ""}


Messages = Annotated[List[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
