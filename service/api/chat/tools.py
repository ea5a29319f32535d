"""The tools that a chat offers, and which of them it lets the model call, whatever the protocol."""

import re
import secrets
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator

from latentserve.model.chat.syntaxes import NAME
from latentserve.service.api.core.bodies import Name
from latentserve.service.engine.errors import RequestError

MAX_TOOLS = 128
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
TEXT_ARGUMENT = "input"  # the one argument of a tool that takes plain text
TEXT_PARAMETERS = NO_PARAMETERS | {"properties": {TEXT_ARGUMENT: {"type": "string"}}, "required": [TEXT_ARGUMENT]}


def _check_tool_name(name: str) -> str:
    """Refuse a name that some model's syntax for calls could not spell."""
    if not re.fullmatch(NAME, name) or name != name.strip():
        raise ValueError('A name cannot be empty, have spaces at its ends, or hold ", \\, <, [ or a line break')
    return name


ToolName = Annotated[Name, AfterValidator(_check_tool_name)]


@dataclass(frozen=True)
class Tool:
    """A function that the model is told of."""

    name: str
    description: str | None
    parameters: dict[str, Any]  # a JSON schema
    strict: bool
    field: str  # its place in the request, for errors
    grammar: tuple[Literal["lark", "regex"], str] | None = None  # the argument `TEXT_ARGUMENT` must match it

    def for_template(self) -> dict[str, Any]:
        """Return the tool as chat templates read it."""
        description = {} if self.description is None else {"description": self.description}
        return {"type": "function", "function": {"name": self.name, **description, "parameters": self.parameters}}


class CallPolicy(NamedTuple):
    """A request's `tool_choice` and `parallel_tool_calls`."""

    allowed_names: list[str] | None  # None allows every tool
    required: bool  # whether the answer must be a call
    parallel: bool  # whether the answer may have several calls

    @classmethod
    def from_mode(cls, mode: str, names: list[str] | None = None, *, parallel: bool) -> "CallPolicy":
        """Read OpenAI's `none`, `auto` or `required`."""
        return cls([] if mode == "none" else names, mode == "required", parallel)

    @classmethod
    def forcing(cls, name: str) -> "CallPolicy":
        """Demand exactly one call, of the named tool."""
        return cls([name], required=True, parallel=False)

    def callable_tools(self, tools: list[Tool]) -> list[Tool]:
        """Return the tools that the model may call, and refuse a `tool_choice` that `tools` cannot satisfy."""
        by_name = {tool.name: tool for tool in tools}
        if len(by_name) < len(tools):
            raise RequestError("tools", "Two tools have the same name, so a call could mean either.")
        names = list(by_name) if self.allowed_names is None else self.allowed_names
        for name in names:
            if name not in by_name:
                raise RequestError("tool_choice", f"tool_choice names {name!a}, but tools has no such function.")
        if self.required and not names:
            raise RequestError("tool_choice", "tool_choice demands a call, but there is no tool to call.")
        return [by_name[name] for name in dict.fromkeys(names)]


def new_id() -> str:
    """Return a random id for a tool call or a content block."""
    return secrets.token_hex(12)
