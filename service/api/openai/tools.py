"""The tools that a request offers, and which of them it lets the model call."""

import re
import secrets
from typing import Any, Literal

from pydantic import field_validator

from latentserve.model.chat.syntaxes import NAME
from latentserve.service.api.core.bodies import LenientBody, List, Text
from latentserve.service.engine.errors import RequestError


class Named(LenientBody):
    name: Text


class Function(Named):
    description: Text | None = None
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False

    @field_validator("name")
    @classmethod
    def _can_be_spelled(cls, name: str) -> str:
        if not re.fullmatch(NAME, name) or name != name.strip():
            raise ValueError('A name cannot be empty, have spaces at its ends, or hold ", \\, <, [ or a line break')
        return name


class Tool(LenientBody):
    type: Literal["function"]
    function: Function

    def for_template(self) -> dict[str, Any]:
        return self.model_dump(exclude={"function": {"strict"}}, exclude_none=True)


class NamedTool(LenientBody):
    type: Literal["function"]
    function: Named


class Allowance(LenientBody):
    mode: Literal["auto", "required"] = "auto"
    tools: List[NamedTool]


class AllowedTools(LenientBody):
    type: Literal["allowed_tools"]
    allowed_tools: Allowance


ToolChoice = Literal["none", "auto", "required"] | NamedTool | AllowedTools


def callable_functions(tools: list[Tool], choice: ToolChoice) -> tuple[list[Function], bool]:
    """Those that may be called, and whether one must be."""
    offered = {tool.function.name: tool.function for tool in tools}
    if len(offered) < len(tools):
        raise RequestError("tools", "Two tools have the same name, so a call could mean either.")
    if isinstance(choice, str):
        names, demanded = [] if choice == "none" else list(offered), choice == "required"
    elif isinstance(choice, NamedTool):
        names, demanded = [choice.function.name], True
    else:
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        demanded = choice.allowed_tools.mode == "required"
    for name in names:
        if name not in offered:
            raise RequestError("tool_choice", f"tool_choice names {name!a}, but tools has no such function.")
    if demanded and not names:
        raise RequestError("tool_choice", "tool_choice demands a call, but there is no tool to call.")
    return [offered[name] for name in dict.fromkeys(names)], demanded


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
