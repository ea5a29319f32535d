"""The fields that routes share, with their limits."""

import math
import secrets
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, create_model, model_validator

from latentserve.kernels import masks
from latentserve.kernels.masks import Ints, Mask, MaskError
from latentserve.service.api.core.bodies import Body, Index, List, Text, counted, whole_characters
from latentserve.service.api.core.foreign_fields import GENERATION
from latentserve.service.api.core.messages import Messages
from latentserve.service.api.core.names import Id
from latentserve.service.api.core.structured_outputs import Structure, StructuredOutputs
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.request import GREEDY_BELOW, SAMPLING_OPTIONS, Sampling

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_ALTERNATIVES = 20
MAX_DENSE_TOKENS = 1024
MAX_STOP_TOKENS = 1024
MAX_BIASES = 8192
MAX_SALT = 1024
LARGEST_SEED = 2**53  # of those that the server chooses, so that JavaScript reads them exactly

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]  # the routes' example

Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH), AfterValidator(whole_characters)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
Biases = Annotated[
    dict[int, Annotated[float, Field(ge=-100, le=100)]],
    Field(max_length=MAX_BIASES),
    BeforeValidator(lambda given: counted(given, MAX_BIASES)),
]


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


Salt = Annotated[Text, Field(max_length=MAX_SALT, description="Only requests with the same salt share cached pages")]


def sampling_field(name: str, default: float | None = None) -> Any:
    """Return the field for a sampling option, with the engine's range and, unless one is given, its default."""
    option = SAMPLING_OPTIONS[name]
    high = option.high if math.isfinite(option.high) else None
    return Field(option.default if default is None else default, ge=option.low, le=high)


def _sampling_fields() -> dict[str, Any]:
    return {
        name: (int if option.is_integer else float, sampling_field(name)) for name, option in SAMPLING_OPTIONS.items()
    }


if TYPE_CHECKING:  # mypy cannot subclass a model that is made at run time
    SamplingFields = Layout
else:
    SamplingFields = create_model("SamplingFields", __base__=Layout, **_sampling_fields())


class Generation(SamplingFields):
    """How tokens are chosen, and when they end."""

    foreign = GENERATION

    model: Id | None = Field(None, description="If given, the served model's name, or an adapter's")
    top_k: int = Field(0, ge=-1, description="0 and -1 keep every token")
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    logit_bias: Biases = {}
    stop: Stops = []
    stop_token_ids: List[Index] = Field([], max_length=MAX_STOP_TOKENS)
    ignore_eos: bool = False
    top_logprobs: Alternatives = 0
    prompt_logprobs: StrictBool = False
    stream: bool = False
    structured_outputs: StructuredOutputs | None = None
    cache_salt: Salt = ""

    def structure(self) -> Structure | None:
        return self.either_structure(None)

    def either_structure(self, formatted: Structure | None) -> Structure | None:
        """That of `structured_outputs`, or of a protocol's own field."""
        own = self.structured_outputs.structure() if self.structured_outputs else None
        if own and formatted:
            raise RequestError(own.field, f"Send {own.field} or {formatted.field}, not both.")
        return own or formatted

    def sampling(self, defaults: Mapping[str, Any]) -> Sampling:
        """The server's `defaults` take the place of this route's."""
        given = {name: getattr(self, name) for name in SAMPLING_OPTIONS}
        given |= {"top_k": max(self.top_k, 0), "seed": self.seed, "logit_bias": self.logit_bias}
        given |= {name: defaults[name] for name in defaults.keys() - self.model_fields_set}
        if self.seed is None:  # a greedy answer draws nothing, and comes back the same in every field
            given["seed"] = 0 if given["temperature"] < GREEDY_BELOW else secrets.randbelow(LARGEST_SEED - 2**16)
        return Sampling(**given)
