"""The tools that a chat offers, and which of them it lets the model call."""

import re
import secrets
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator

from latentserve.model.chat.syntaxes import NAME
from latentserve.service.api.core.names import Name
from latentserve.service.engine.errors import RequestError

MAX_TOOLS = 128
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
INPUT = "input"  # the one argument of a tool that takes plain text
TEXT_PARAMETERS = NO_PARAMETERS | {"properties": {INPUT: {"type": "string"}}, "required": [INPUT]}


def _can_be_spelled(name: str) -> str:
    if not re.fullmatch(NAME, name) or name != name.strip():
        raise ValueError('A name cannot be empty, have spaces at its ends, or hold ", \\, <, [ or a line break')
    return name


ToolName = Annotated[Name, AfterValidator(_can_be_spelled)]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None
    parameters: dict[str, Any]
    strict: bool
    field: str  # where the client wrote it
    grammar: tuple[Literal["lark", "regex"], str] | None = None  # of its `INPUT`

    def for_template(self) -> dict[str, Any]:
        described = {} if self.description is None else {"description": self.description}
        return {"type": "function", "function": {"name": self.name, **described, "parameters": self.parameters}}


class Choice(NamedTuple):
    names: list[str] | None = None  # of those that may be called, if not all
    demanded: bool = False
    several: bool = True

    @classmethod
    def of(cls, mode: str, names: list[str] | None = None, *, several: bool = True) -> "Choice":
        """`mode` is none, auto or required."""
        return cls([] if mode == "none" else names, mode == "required", several)

    def among(self, tools: list[Tool]) -> list[Tool]:
        offered = {tool.name: tool for tool in tools}
        if len(offered) < len(tools):
            raise RequestError("tools", "Two tools have the same name, so a call could mean either.")
        names = list(offered) if self.names is None else self.names
        for name in names:
            if name not in offered:
                raise RequestError("tool_choice", f"tool_choice names {name!a}, but tools has no such function.")
        if self.demanded and not names:
            raise RequestError("tool_choice", "tool_choice demands a call, but there is no tool to call.")
        return [offered[name] for name in dict.fromkeys(names)]


def new_id(prefix: str) -> str:
    return f"{prefix}{secrets.token_hex(12)}"
