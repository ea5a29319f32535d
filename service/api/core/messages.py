"""Chat messages in OpenAI's format, with the variations that clients write."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from latentserve.service.api.core.bodies import Id, LenientBody, List, Name, Text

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
# Other servers' fields of a message that would change the answer, each with its no-op values.
# Any other value is refused.
UNSUPPORTED_IN_MESSAGE: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("images", "image", "image_url", "audio", "audios", "videos"), ([], "")),
    **dict.fromkeys(("attachments", "experimental_attachments", "tools", "tool_responses"), ([],)),
    **dict.fromkeys(("prefix", "partial"), (False,)),  # DeepSeek's, Mistral's and Moonshot's continue_final_message
}


class TextPart(LenientBody):
    """One part of a message's content. Only text is accepted."""

    type: Literal["text", "input_text", "output_text", "refusal"]
    text: Text = Field(validation_alias=AliasChoices("text", "refusal"))

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_types(cls, raw: Any) -> Any:
        if isinstance(raw, dict) and raw.get("type", "text") not in TEXT_TYPES:
            raise ValueError(f"A part of type {raw['type']!a} cannot be used, as the model reads only text")
        return raw


def join_parts(content: str | list[TextPart]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def _replace_unreadable_parts(content: Any) -> Any:
    """Put a note in the place of each part of a tool's result that is not text.

    A tool's result stays in the history, so refusing one would end the conversation for good.
    """
    return list(map(_replace_if_unreadable, content)) if isinstance(content, list) else content


def _replace_if_unreadable(part: Any) -> Any:
    part_type = part.get("type") if isinstance(part, dict) else None
    if not isinstance(part_type, str) or part_type not in UNREADABLE_PARTS:
        return part
    name = part.get("tool_name") or part.get("title") or part.get("filename")
    label = f" ({name})" if isinstance(name, str) else ""
    return {"type": "text", "text": f"[The tool returned {UNREADABLE_PARTS[part_type]}{label}, which you cannot see.]"}


ToolResultContent = Annotated[Text | List[TextPart], BeforeValidator(_replace_unreadable_parts)]


class PastFunction(LenientBody):
    name: Name
    arguments: Text | dict[str, Any] = ""


class PastCall(LenientBody):
    """A tool call in an earlier assistant message. Its name and arguments may also stand outside `function`."""

    id: Id | None = None
    function: PastFunction

    @model_validator(mode="before")
    @classmethod
    def _nest_flat_call(cls, raw: Any) -> Any:
        return {"function": raw} | raw if isinstance(raw, dict) and "name" in raw else raw


class Message(LenientBody):
    """One message of a chat."""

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
    def _make_tool_result_readable(cls, raw: Any) -> Any:
        if isinstance(raw, dict) and raw.get("role") == "tool" and raw.get("content"):
            return raw | {"content": _replace_unreadable_parts(raw["content"])}
        return raw

    @model_validator(mode="after")
    def _check_role(self) -> "Message":
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise ValueError(f"A {self.role} message needs content")
        if self.tool_calls and self.role != "assistant":
            raise ValueError(f"A {self.role} message cannot have tool_calls")
        return self

    def for_template(self) -> dict[str, Any]:
        """Return the message as chat templates read it."""
        message = self.model_dump(include={"tool_calls", "tool_call_id"}, exclude_none=True)
        if name := self.name or self.tool_name:
            message["name"] = name
        if reasoning := self.reasoning_content or self.reasoning or self.thinking:
            message["reasoning_content"] = reasoning
        message["role"] = "system" if self.role == "developer" else self.role
        message["content"] = join_parts(self.content) or self.refusal or ""
        return message


Messages = Annotated[List[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
