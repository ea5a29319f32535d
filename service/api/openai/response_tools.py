"""The tools of a response: functions, custom tools that take text, and namespaces of either."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from latentserve.service.api.chat.tools import MAX_TOOLS, TEXT_PARAMETERS, Choice, Tool, ToolName
from latentserve.service.api.core.bodies import LenientBody, List, Text
from latentserve.service.api.openai.response_items import Namespaced, full_name
from latentserve.service.api.openai.tools import Function
from latentserve.service.engine.errors import RequestError

OWN_KINDS = ("function", "custom", "namespace")


class FunctionTool(Function):
    type: Literal["function"]


class PlainText(LenientBody):
    type: Literal["text"]


class GivenGrammar(LenientBody):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: Text


class CustomTool(LenientBody):
    type: Literal["custom"]
    name: ToolName
    description: Text | None = None
    format: PlainText | GivenGrammar | None = None

    def as_tool(self, field: str) -> Tool:
        """To the model it is a function of one string, whose description has the grammar."""
        if not isinstance(format := self.format, GivenGrammar):
            return Tool(self.name, self.description, TEXT_PARAMETERS, True, field)
        told = f"{self.description or ''}\nThe input must match this {format.syntax} grammar:\n{format.definition}"
        return Tool(self.name, told.lstrip(), TEXT_PARAMETERS, True, field, (format.syntax, format.definition))


class Namespace(LenientBody):
    type: Literal["namespace"]
    name: ToolName
    description: Text = ""
    tools: List[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]] = Field(max_length=MAX_TOOLS)


def _is_hosted(given: Any) -> bool:
    return isinstance(given, dict) and isinstance(given.get("type"), str) and given["type"] not in OWN_KINDS


def _without_hosted(given: Any) -> Any:
    """No hosted tool has a name, so one that does is a mistyped function, and is left to be refused."""
    return [tool for tool in given if not _is_hosted(tool) or "name" in tool] if isinstance(given, list) else given


def _within_limit(tools: list[FunctionTool | CustomTool | Namespace]) -> list[FunctionTool | CustomTool | Namespace]:
    count = sum(len(tool.tools) if isinstance(tool, Namespace) else 1 for tool in tools)
    if count > MAX_TOOLS:
        raise ValueError(f"There are {count} tools, with those in namespaces, and the limit is {MAX_TOOLS}")
    return tools


Tools = Annotated[
    List[Annotated[FunctionTool | CustomTool | Namespace, Field(discriminator="type")]],
    Field(max_length=MAX_TOOLS, description="Hosted tools, such as web_search, are left out"),
    BeforeValidator(_without_hosted),
    AfterValidator(_within_limit),
]


def flattened(tools: Tools) -> Iterator[tuple[Tool, str | None, FunctionTool | CustomTool]]:
    """Each as the model knows it, with its namespace, and as it was given."""
    for index, given in enumerate(tools):
        if not isinstance(given, Namespace):
            yield given.as_tool(f"tools[{index}]"), None, given
            continue
        for place, inner in enumerate(given.tools):
            tool = inner.as_tool(f"tools[{index}].tools[{place}]")
            told = "\n".join(filter(None, (given.description * (not place), tool.description))) or None
            yield replace(tool, name=full_name(given.name, tool.name), description=told), given.name, inner


class ChosenTool(Namespaced):
    type: Literal["function", "custom"]


def _only_own(given: Any) -> Any:
    return [tool for tool in given if not _is_hosted(tool)] if isinstance(given, list) else given


class AllowedTools(LenientBody):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[List[ChosenTool], BeforeValidator(_only_own)]


def _not_hosted(given: Any) -> Any:
    if _is_hosted(given) and given["type"] != "allowed_tools":
        raise RequestError("tool_choice", f"tool_choice demands {given['type']!a}, and this server hosts no tool.")
    return given


Chosen = Annotated[ChosenTool | AllowedTools, Field(discriminator="type")]
ToolChoice = Annotated[Literal["none", "auto", "required"] | Chosen, BeforeValidator(_not_hosted)]


def choice_of(given: ToolChoice, tools: Tools, several: bool) -> Choice:
    """The SDK has no field for a chosen tool's namespace, so it may be left out where only one has that name."""
    meant = defaultdict[str, list[str]](list)
    for tool, _, own in flattened(tools):
        meant[own.name].append(tool.name)

    def name(chosen: ChosenTool) -> str:
        return names[0] if len(names := meant[chosen.full_name]) == 1 else chosen.full_name

    if isinstance(given, str):
        return Choice.of(given, several=several)
    if isinstance(given, ChosenTool):
        return Choice.of("required", [name(given)], several=False)
    return Choice.of(given.mode, list(map(name, given.tools)), several=several)
