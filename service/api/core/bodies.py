"""The base classes and field types from which every request body is built."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, GetPydanticSchema, model_validator
from pydantic_core import core_schema

from latentserve.service.api.core.foreign_fields import ForeignField, refuse_foreign
from latentserve.service.engine.errors import RequestError

MAX_FIELDS = 256
# A prompt or a response may repeat a name or an id many times, so both have limits.
MAX_NAME = 256
MAX_ID = 16_384  # some gateways put a signature of several kilobytes into a tool call's id

Item = TypeVar("Item")


def check_unicode(text: str) -> str:
    """Refuse a lone surrogate, which JSON can spell and UTF-8 cannot."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"Character {error.start} is half of a surrogate pair, which is not text") from error
    return text


def check_num_members(raw: Any, limit: int) -> Any:
    """Refuse a large object before pydantic sees it. pydantic holds the GIL while it reports each wrong member."""
    if isinstance(raw, dict) and len(raw) > limit:
        raise ValueError(f"An object has {len(raw)} members, and the limit is {limit}")
    return raw


def example(**fields: Any) -> ConfigDict:
    """Return a body's `model_config`, with an example for /docs."""
    return ConfigDict(json_schema_extra={"examples": [fields]})


_NUMBER = core_schema.union_schema(
    [core_schema.int_schema(strict=True), core_schema.float_schema(strict=True)], custom_error_type="int_type"
)
# Marks an int as a JSON number with no fraction: 2 or 2.0, but neither "2" nor true. Put it after any limits.
WHOLE_NUMBER = GetPydanticSchema(
    lambda source, handler: core_schema.chain_schema([_NUMBER, handler(source)]),
    lambda schema, handler: handler(schema["steps"][-1]),
)

Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31), WHOLE_NUMBER]
List = Annotated[list[Item], Field(fail_fast=True)]  # validation stops at the first wrong item
Text = Annotated[str, AfterValidator(check_unicode)]
Name = Annotated[str, Field(max_length=MAX_NAME), AfterValidator(check_unicode)]
Id = Annotated[str, Field(max_length=MAX_ID), AfterValidator(check_unicode)]


class Body(BaseModel):
    """A JSON object in a request. It refuses unknown fields, and takes a null for a field that was left out."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    # The protocol's fields that this route refuses, each with its no-op values, which are accepted.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # Other servers' fields, which this route refuses unless it declares them or lists them above.
    foreign: ClassVar[dict[str, ForeignField]] = {}

    @model_validator(mode="before")
    @classmethod
    def _check_fields_and_drop_nulls(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        check_num_members(raw, MAX_FIELDS)
        for name, noop_values in cls.unsupported.items():
            if raw.get(name) not in (None, *noop_values):
                raise RequestError(name, f"{name} is not supported on this route. Leave it out.")
        declared = {field.alias or name for name, field in cls.model_fields.items()}
        refuse_foreign(raw, cls.foreign, known=declared | cls.unsupported.keys())
        return {name: value for name, value in raw.items() if value is not None or name not in declared}


class LenientBody(Body):
    """A `Body` that ignores unknown fields, as clients of OpenAI's and Anthropic's protocols expect."""

    model_config = ConfigDict(extra="ignore")
