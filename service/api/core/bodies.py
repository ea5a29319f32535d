"""What every body is built from."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, GetPydanticSchema, model_validator
from pydantic_core import core_schema

from latentserve.service.api.core.foreign_fields import Foreign, refuse_foreign
from latentserve.service.engine.errors import RequestError

MAX_FIELDS = 256

Item = TypeVar("Item")


def whole_characters(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"Character {error.start} is half of a surrogate pair, which is not text") from error
    return text


def counted(given: Any, limit: int) -> Any:
    """pydantic would first make an error for each wrong member, and hold the GIL throughout."""
    if isinstance(given, dict) and len(given) > limit:
        raise ValueError(f"An object has {len(given)} members, and the limit is {limit}")
    return given


def refuse_unsupported(given: dict[str, Any], unsupported: dict[str, tuple[Any, ...]]) -> None:
    for name, idle in unsupported.items():
        if given.get(name) not in (None, *idle):
            raise RequestError(name, f"{name} is not supported on this route. Leave it out.")


List = Annotated[list[Item], Field(fail_fast=True)]
Text = Annotated[str, AfterValidator(whole_characters)]
_NUMBER = core_schema.union_schema(
    [core_schema.int_schema(strict=True), core_schema.float_schema(strict=True)], custom_error_type="int_type"
)
# Marks an int as a JSON number with no fraction: 2 or 2.0, but neither "2" nor true. Put it after any limits.
WHOLE = GetPydanticSchema(
    lambda source, handler: core_schema.chain_schema([_NUMBER, handler(source)]),
    lambda schema, handler: handler(schema["steps"][-1]),
)
Index = Annotated[int, Field(ge=-(2**31), lt=2**31), WHOLE]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    # Fields that this route refuses, each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # Other servers' fields, which it refuses unless it declares them or lists them above.
    foreign: ClassVar[dict[str, Foreign]] = {}

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        refuse_unsupported(counted(given, MAX_FIELDS), cls.unsupported)
        known = {field.alias or name for name, field in cls.model_fields.items()}
        refuse_foreign(given, cls.foreign, own=known | cls.unsupported.keys())
        return {name: value for name, value in given.items() if value is not None or name not in known}


class LenientBody(Body):
    model_config = ConfigDict(extra="ignore")
