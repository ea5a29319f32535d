"""A chat's messages, in the ways that clients write them."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from latentserve.service.api.core.bodies import LenientBody, List, Text
from latentserve.service.api.core.names import Id, Name

MAX_MESSAGES = 4096
TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
# The types of part that a tool may return and the model cannot read, in any protocol.
UNREADABLE_PARTS = {
    **dict.fromkeys(("image", "image_url", "input_image"), "an image"),
    **dict.fromkeys(("document", "file", "input_file"), "a document"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    "video_url": "a video",
    "search_result": "a search result",
    "tool_reference": "a reference to a tool",
}
# Other servers' fields of a message that would change the answer, each with the values that ask for nothing.
UNSUPPORTED_IN_MESSAGE: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("images", "image", "image_url", "audio", "audios", "videos"), ([], "")),
    **dict.fromkeys(("attachments", "experimental_attachments", "tools", "tool_responses"), ([],)),
    **dict.fromkeys(("prefix", "partial"), (False,)),  # DeepSeek's, Mistral's and Moonshot's continue_final_message
}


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


def _note_unreadable_parts(content: Any) -> Any:
    """A tool's result stays in the history, so refusing one would end the conversation for good."""
    return list(map(_note_if_unreadable, content)) if isinstance(content, list) else content


def _note_if_unreadable(part: Any) -> Any:
    kind = part.get("type") if isinstance(part, dict) else None
    if not isinstance(kind, str) or kind not in UNREADABLE_PARTS:
        return part
    label = part.get("tool_name") or part.get("title") or part.get("filename")
    named = f" ({label})" if isinstance(label, str) else ""
    return {"type": "text", "text": f"[The tool returned {UNREADABLE_PARTS[kind]}{named}, which you cannot see.]"}


ResultContent = Annotated[Text | List[TextPart], BeforeValidator(_note_unreadable_parts)]


class PastFunction(LenientBody):
    name: Name
    arguments: Text | dict[str, Any] = ""


class PastCall(LenientBody):
    id: Id | None = None
    function: PastFunction

    @model_validator(mode="before")
    @classmethod
    def _may_be_flat(cls, given: Any) -> Any:
        return {"function": given} | given if isinstance(given, dict) and "name" in given else given


class Message(LenientBody):
    unsupported = UNSUPPORTED_IN_MESSAGE

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text | List[TextPart] = ""
    name: Name | None = None
    tool_name: Name | None = Field(None, description="The same as name")
    reasoning_content: Text | None = None
    reasoning: Text | None = Field(None, description="The same as reasoning_content")
    thinking: Text | None = Field(None, description="The same as reasoning_content")
    refusal: Text | None = None
    tool_calls: List[PastCall] | None = Field(None, max_length=MAX_MESSAGES)
    tool_call_id: Id | None = None
    function_call: None = Field(None, description="Not supported. Use tool_calls")

    @model_validator(mode="before")
    @classmethod
    def _result_may_be_unreadable(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("role") == "tool" and given.get("content"):
            return given | {"content": _note_unreadable_parts(given["content"])}
        return given

    @model_validator(mode="after")
    def _fits_its_role(self) -> "Message":
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise ValueError(f"A {self.role} message needs content")
        if self.tool_calls and self.role != "assistant":
            raise ValueError(f"A {self.role} message cannot have tool_calls")
        return self

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(include={"tool_calls", "tool_call_id"}, exclude_none=True)
        if name := self.name or self.tool_name:
            message["name"] = name
        if reasoning := self.reasoning_content or self.reasoning or self.thinking:
            message["reasoning_content"] = reasoning
        role = "system" if self.role == "developer" else self.role
        return message | {"role": role, "content": joined(self.content) or self.refusal or ""}


Messages = Annotated[List[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
