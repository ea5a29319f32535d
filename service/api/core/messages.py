"""Chat messages in OpenAI's format, with the variations that clients write."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

from pydantic import AliasChoices, BeforeValidator, Field, TypeAdapter, ValidationError, model_validator

from latentserve.service.api.core.bodies import Id, LenientBody, List, Name, Text

MAX_MESSAGES = 4096
IMAGE_TYPES = ("image", "image_url", "input_image")
# The types of part that a tool may return and a model may be unable to read, in any protocol.
UNREADABLE_PARTS = {
    **dict.fromkeys(IMAGE_TYPES, "an image"),
    **dict.fromkeys(("document", "file", "input_file"), "a document"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url", "input_video"), "a video"),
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


class GivenImage(NamedTuple):
    """An image as a request gives it. `images.py` opens it, or says why it cannot."""

    url: str  # only a data URL can be used


Content: TypeAlias = str | list[str | GivenImage]


class TextPart(LenientBody):
    """A text in a message's content."""

    type: Literal["text", "input_text", "output_text", "refusal"]
    text: Text = Field(validation_alias=AliasChoices("text", "refusal"))

    def read(self) -> str:
        return self.text


class ImageUrl(LenientBody):
    url: Text = Field(description="data:image/png;base64,... The server fetches no URL and opens no path")


class ImageUrlPart(LenientBody):
    """An image in OpenAI's protocols."""

    type: Literal["image_url", "input_image"]
    image_url: Text | ImageUrl = ""

    def read(self) -> GivenImage:
        return GivenImage(self.image_url if isinstance(self.image_url, str) else self.image_url.url)


class ImageSource(LenientBody):
    data: Text = Field("", description="The file, in base64")
    url: Text = Field("", description="Only a data URL")


class ImageBlock(LenientBody):
    """An image in Anthropic's protocol."""

    type: Literal["image"]
    source: ImageSource

    def read(self) -> GivenImage:
        return GivenImage(f"data:;base64,{self.source.data}" if self.source.data else self.source.url)


def refuse_unreadable_part(raw: Any) -> Any:
    part_type = _type_of(raw)
    if part_type in UNREADABLE_PARTS and part_type not in IMAGE_TYPES:
        raise ValueError(f"A part of type {part_type!a} cannot be used, as this server reads only text and images")
    return raw


AnyPart: TypeAlias = TextPart | ImageUrlPart | ImageBlock
Part = Annotated[AnyPart, Field(discriminator="type"), BeforeValidator(refuse_unreadable_part)]
PART = TypeAdapter[AnyPart](Part)


def read_content(content: str | Sequence[AnyPart]) -> Content:
    """Return a content as one text if it has no image, and otherwise as a list of texts and images."""
    if isinstance(content, str):
        return content
    parts = [part.read() for part in content]
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def unreadable_note(what: str, reason: str = "") -> str:
    """Return what stands in a tool's result for a part that the model cannot see.

    A tool's result stays in the history, so refusing one would end the conversation for good.
    """
    return f"[The tool returned {what}, which you cannot see.{f' {reason}' if reason else ''}]"


def _replace_unreadable_parts(content: Any) -> Any:
    """Put a note in the place of each part of a tool's result that is neither a text nor an image."""
    return list(map(_replace_if_unreadable, content)) if isinstance(content, list) else content


def _replace_if_unreadable(part: Any) -> Any:
    part_type = _type_of(part)
    if part_type not in UNREADABLE_PARTS:
        return part
    try:
        return PART.validate_python(part)
    except ValidationError:
        name = part.get("tool_name") or part.get("title") or part.get("filename")
        label = f" ({name})" if isinstance(name, str) else ""
        return {"type": "text", "text": unreadable_note(UNREADABLE_PARTS[part_type] + label)}


def _type_of(part: Any) -> str:
    part_type = part.get("type") if isinstance(part, dict) else None
    return part_type if isinstance(part_type, str) else ""


ToolResultContent = Annotated[Text | List[Part], BeforeValidator(_replace_unreadable_parts)]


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
    content: Text | List[Part] = ""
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
        message["content"] = read_content(self.content) or self.refusal or ""
        return message


Messages = Annotated[List[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
