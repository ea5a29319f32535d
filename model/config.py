"""Checked reading of config.json and its like. Each error names the file, the field and its value."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from latentserve.model.errors import DamagedFile, ModelError

MAX_SHOWN_LENGTH = 80  # of a value in an error message


def read_text(path: Path) -> str:
    """Read a UTF-8 file, with or without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise DamagedFile(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


@dataclass(frozen=True)
class Config:
    """A JSON object, or a GGUF file's metadata, with getters that check each value's type and range.

    A null field counts as absent, except to `flag`. A getter that is given no default requires its field.
    """

    path: Path
    values: dict[str, Any]

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> "Config":
        """Read a JSON file. An `optional` one that is missing reads as empty."""
        if optional and not path.exists():
            return cls(path, {})
        try:
            values = json.loads(read_text(path))
        except json.JSONDecodeError as error:
            raise DamagedFile(f"{path} is not valid JSON: {error}.") from error
        if not isinstance(values, dict):
            raise ModelError(f"{path} must hold a JSON object.")
        return cls(path, values)

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def with_defaults(self, **defaults: Any) -> "Config":
        """Return a copy with these values for the fields that the file does not mention, even as null."""
        return Config(self.path, defaults | self.values)

    def with_overrides(self, **overrides: Any) -> "Config":
        """Return a copy with these values, whatever the file says."""
        return Config(self.path, self.values | overrides)

    def error(self, name: str, problem: str) -> ModelError:
        """Return the error "PATH: NAME is VALUE, but PROBLEM." for the caller to raise."""
        shown = json.dumps(self.values[name]) if name in self else "missing"
        if len(shown) > MAX_SHOWN_LENGTH:
            shown = shown[: MAX_SHOWN_LENGTH - 3] + "..."
        return ModelError(f"{self.path}: {name} is {shown}, but {problem}.")

    def get(self, name: str, default: Any = None) -> Any:
        """Return a field's value, unchecked."""
        return self.values[name] if name in self else default

    def first_given(self, *names: str) -> str:
        """Return the first of a field's spellings that the file uses, or else the last."""
        return next((name for name in names if name in self), names[-1])

    def integer(self, name: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.get(name, default)
        if type(value) is not int or value < least:
            raise self.error(name, f"must be a whole number, {least} or more")
        return value

    def integers(self, name: str) -> list[int]:
        """Return a list for a field that is one integer, a list of them, or absent."""
        given = self.get(name, [])
        values = given if isinstance(given, list) else [given]
        if any(type(value) is not int for value in values):
            raise self.error(name, "must be a whole number or a list of them")
        return values

    def number(self, name: str, default: float | None = None) -> float:
        """Return a finite number above 0."""
        value = self.get(name, default)
        if not _is_positive(value):
            raise self.error(name, "must be a number above 0")
        return float(value)

    def numbers(self, name: str, count: int) -> list[float]:
        """Return a list of `count` finite numbers above 0."""
        values = self.get(name)
        if not isinstance(values, list) or len(values) != count or not all(map(_is_positive, values)):
            raise self.error(name, f"must list {count} numbers above 0")
        return values

    def flag(self, name: str, default: bool = False) -> bool:
        """Return a boolean. As in transformers, a null flag is false, whatever its default."""
        value = self.get(name, default and name not in self.values)
        if not isinstance(value, bool):
            raise self.error(name, "must be true or false")
        return value

    def choice(self, name: str, *supported: Any) -> Any:
        """Return one of the `supported` values. An absent field counts as the first."""
        value = self.get(name, supported[0])
        if value not in supported:
            raise self.error(name, f"latentserve supports only {_alternatives(supported)} here")
        return value

    def expect(self, name: str, *supported: Any) -> None:
        """Refuse the model if this field is present, and is none of the `supported` values."""
        self.choice(name, *supported)

    def choices(self, name: str, count: int, *supported: Any) -> list[Any]:
        """Return a list of `count` entries, each one of the `supported` values."""
        values = self.get(name)
        if not isinstance(values, list) or len(values) != count or any(value not in supported for value in values):
            raise self.error(name, f"must have {count} entries, each {_alternatives(supported)}")
        return values

    def section(self, name: str) -> "Config":
        """Return a nested object, which is empty if the field is absent."""
        values = self.get(name, {})
        if not isinstance(values, dict):
            raise self.error(name, "must be an object")
        return Config(self.path, values)


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def _alternatives(values: tuple[Any, ...]) -> str:
    return " or ".join(map(json.dumps, values))
