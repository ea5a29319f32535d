"""The fields that routes share, with their limits."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    model_validator,
)

from latentserve.kernels import masks
from latentserve.kernels.masks import Ints, Mask, MaskError
from latentserve.service.engine.request import RequestError, Sampling

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_ALTERNATIVES = 20
MAX_DENSE_TOKENS = 1024
MAX_MESSAGES = 4096
MAX_STOP_TOKENS = 1024
MAX_BIASES = 8192
MAX_FIELDS = 256

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]  # the routes' example

Item = TypeVar("Item")


def _whole_characters(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"Character {error.start} is half of a surrogate pair, which is not text") from error
    return text


def _counted(given: Any, limit: int) -> Any:
    """pydantic would first make an error for each wrong member, and hold the GIL throughout."""
    if isinstance(given, dict) and len(given) > limit:
        raise ValueError(f"An object has {len(given)} members, and the limit is {limit}")
    return given


List = Annotated[list[Item], Field(fail_fast=True)]
Text = Annotated[str, AfterValidator(_whole_characters)]
Index = Annotated[StrictInt, Field(ge=-(2**31), lt=2**31)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH), AfterValidator(_whole_characters)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
Biases = Annotated[
    dict[int, Annotated[float, Field(ge=-100, le=100)]],
    Field(max_length=MAX_BIASES),
    BeforeValidator(lambda given: _counted(given, MAX_BIASES)),
]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        _counted(given, MAX_FIELDS)
        return {name: value for name, value in given.items() if value is not None or name not in cls.model_fields}


class LenientBody(Body):
    model_config = ConfigDict(extra="ignore")


class TextPart(LenientBody):
    type: Literal["text", "input_text"]
    text: Text

    @model_validator(mode="before")
    @classmethod
    def _only_text(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("type", "text") not in ("text", "input_text"):
            raise ValueError(f"A part of type {given['type']!a} cannot be used, as the model reads only text")
        return given


class Message(LenientBody):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text | List[TextPart] = ""
    name: Text | None = None
    tool_calls: List[dict[str, Any]] | None = None
    tool_call_id: Text | None = None
    function_call: None = Field(None, description="Not supported. Use tool_calls")

    @model_validator(mode="after")
    def _has_content(self) -> "Message":
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise ValueError(f"A {self.role} message needs content")
        return self

    def for_template(self) -> dict[str, Any]:
        content = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude={"content"}, exclude_none=True) | {"role": role, "content": content}


Messages = Annotated[List[Message], Field(min_length=1, max_length=MAX_MESSAGES)]


class CausalMask(Body):
    type: Literal["causal"]

    def build(self, length: int) -> Mask:
        return masks.causal()


class BidirectionalMask(Body):
    """Causal, and tokens within a span all see each other."""

    type: Literal["bidirectional"]
    spans: List[tuple[Index, Index]]

    def build(self, length: int) -> Mask:
        return masks.bidirectional(length, self.spans)


class DocumentsMask(Body):
    """Causal within each document, and nothing across."""

    type: Literal["documents"]
    starts: List[Index]

    def build(self, length: int) -> Mask:
        return masks.documents(length, self.starts)


class WindowMask(Body):
    """The last `size` tokens, self included, and the first `sinks`."""

    type: Literal["window"]
    size: Index
    sinks: Index = 0

    def build(self, length: int) -> Mask:
        return masks.window(self.size, self.sinks)


class RowsMask(Body):
    """Token i sees token j when start[j] <= i < end[j]."""

    type: Literal["rows"]
    start: List[Index]
    end: List[Index]

    def build(self, length: int) -> Mask:
        _check_covers("start", self.start, length)
        return masks.rows(self.start, self.end)


DenseRows = Annotated[
    List[Annotated[List[bool], Field(max_length=MAX_DENSE_TOKENS)]], Field(max_length=MAX_DENSE_TOKENS)
]


class DenseMask(Body):
    """[query, key] or [head, query, key]."""

    type: Literal["dense"]
    visible: DenseRows | List[DenseRows]

    def build(self, length: int) -> Mask:
        visible: Any = self.visible
        by_head = bool(visible and visible[0]) and isinstance(visible[0][0], list)
        for head, rows in enumerate(visible if by_head else [visible]):
            entry = f"visible[{head}]" if by_head else "visible"
            _check_covers(entry, rows, length)
            for query, row in enumerate(rows):
                _check_covers(f"{entry}[{query}]", row, length)
        return masks.dense(visible)


def _check_covers(entry: str, values: list, length: int) -> None:
    if len(values) != length:
        raise MaskError(entry, f"has {len(values)} entries, and needs one for each of the {length} tokens.")


AnyMask = Annotated[
    CausalMask | BidirectionalMask | DocumentsMask | WindowMask | RowsMask | DenseMask, Field(discriminator="type")
]


def build_mask(mask: AnyMask | None, length: int) -> Mask:
    try:
        return mask.build(length) if mask else masks.causal()
    except MaskError as error:
        raise RequestError(f"mask.{error.entry}", f"mask.{error}") from error


class Layout(Body):
    """Who sees whom, and where each token stands."""

    mask: AnyMask | None = None
    positions: List[Index | tuple[Index, Index, Index]] | None = Field(
        None, description="p or [t, h, w] for each token"
    )

    def position_array(self) -> Ints | None:
        if self.positions is None:
            return None
        if all(isinstance(position, int) for position in self.positions):
            return np.array(self.positions, np.int64)
        return np.array([(position,) * 3 if isinstance(position, int) else position for position in self.positions])


class Prompted(Layout):
    """A request with exactly one of `prompt` and `messages`."""

    prompt: Text | List[Index] | None = Field(None, description="Text or token ids, used as given")
    messages: Messages | None = Field(None, description="These go through the chat template")

    @model_validator(mode="after")
    def _exactly_one(self) -> "Prompted":
        check_one_prompt(self.prompt, self.messages)
        return self


def check_one_prompt(prompt: object, messages: object) -> None:
    if (prompt is None) == (messages is None):
        raise RequestError("prompt", "Send exactly one of prompt and messages.")


def _listed(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


Stops = Annotated[
    List[Stop], Field(max_length=MAX_STOPS), BeforeValidator(_listed, json_schema_input_type=str | list[str])
]


class Generation(Layout):
    """How tokens are chosen, and when they end."""

    model: str | None = Field(None, description="If given, the served model's name")
    temperature: float = Field(0, ge=0, le=1000)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1, description="0 and -1 keep every token")
    min_p: float = Field(0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    repetition_penalty: float = Field(1, ge=0.001, le=1000)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: Biases = {}
    stop: Stops = []
    stop_token_ids: List[Index] = Field([], max_length=MAX_STOP_TOKENS)
    ignore_eos: bool = False
    top_logprobs: Alternatives = 0
    prompt_logprobs: StrictBool = False
    stream: bool = False

    def sampling(self, defaults: Mapping[str, Any]) -> Sampling:
        """The server's `defaults` take the place of this route's."""
        names = ("temperature", "top_p", "min_p", "seed", "repetition_penalty", "presence_penalty", "frequency_penalty")
        given = {name: getattr(self, name) for name in names}
        given |= {"top_k": max(self.top_k, 0), "logit_bias": self.logit_bias}
        return Sampling(**given | {name: defaults[name] for name in defaults.keys() - self.model_fields_set})
