"""Reading a checkpoint's JSON files, with errors that name the file and the field."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from latentserve.model.errors import DamagedFile, ModelError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise DamagedFile(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


@dataclass(frozen=True)
class Config:
    """A JSON object. A null field other than a flag counts as absent. A getter with no default requires its field."""

    path: Path
    values: dict[str, Any]

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> "Config":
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

    def assuming(self, **defaults: Any) -> "Config":
        """With these for the fields that it does not mention."""
        return Config(self.path, defaults | self.values)

    def fixing(self, **values: Any) -> "Config":
        """With these, whatever it says."""
        return Config(self.path, self.values | values)

    def get(self, name: str, default: Any = None) -> Any:
        return self.values[name] if name in self else default

    def refusal(self, name: str, problem: str) -> ModelError:
        shown = json.dumps(self.values[name]) if name in self else "missing"
        return ModelError(f"{self.path}: {name} is {shown if len(shown) <= 80 else shown[:77] + '...'}, but {problem}.")

    def integer(self, name: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.get(name, default)
        if type(value) is not int or value < least:
            raise self.refusal(name, f"must be a whole number, {least} or more")
        return value

    def integers(self, name: str) -> list[int]:
        """One, a list of them, or none."""
        given = self.get(name, [])
        values = given if isinstance(given, list) else [given]
        if any(type(value) is not int for value in values):
            raise self.refusal(name, "must be a whole number or a list of them")
        return values

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if not _is_positive(value):
            raise self.refusal(name, "must be a number above 0")
        return float(value)

    def numbers(self, name: str, count: int) -> list[float]:
        values = self.get(name)
        if not isinstance(values, list) or len(values) != count or not all(map(_is_positive, values)):
            raise self.refusal(name, f"must list {count} numbers above 0")
        return values

    def flag(self, name: str, default: bool = False) -> bool:
        """As in transformers, a null flag is false, whatever its default."""
        value = self.get(name, default and name not in self.values)
        if not isinstance(value, bool):
            raise self.refusal(name, "must be true or false")
        return value

    def choice(self, name: str, *supported: Any) -> Any:
        """One of `supported`, by default the first."""
        value = self.get(name, supported[0])
        if value not in supported:
            raise self.refusal(name, f"latentserve supports only {_listed(supported)} here")
        return value

    def choices(self, name: str, count: int, *supported: Any) -> list[Any]:
        values = self.get(name)
        if not isinstance(values, list) or len(values) != count or any(value not in supported for value in values):
            raise self.refusal(name, f"must have {count} entries, each {_listed(supported)}")
        return values

    def section(self, name: str) -> "Config":
        values = self.get(name, {})
        if not isinstance(values, dict):
            raise self.refusal(name, "must be an object")
        return Config(self.path, values)


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def _listed(values: tuple[Any, ...]) -> str:
    return " or ".join(map(json.dumps, values))
