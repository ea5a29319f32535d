"""The tools of the Responses API: functions, custom tools that take text, and namespaces of either.

OpenAI also has *hosted* tools, such as `web_search`, which its own servers run. This server runs none, so it drops
them from `tools`.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from latentserve.service.api.chat.tools import MAX_TOOLS, TEXT_PARAMETERS, CallPolicy, Tool, ToolName
from latentserve.service.api.core.bodies import LenientBody, List, Text
from latentserve.service.api.openai.response_items import ToolReference, qualified_name
from latentserve.service.api.openai.tools import Function
from latentserve.service.engine.errors import RequestError

CLIENT_TOOL_TYPES = ("function", "custom", "namespace")


class FunctionTool(Function):
    type: Literal["function"]


class PlainText(LenientBody):
    type: Literal["text"]


class GivenGrammar(LenientBody):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: Text


class CustomTool(LenientBody):
    """A tool whose input is text, which may have to match a grammar."""

    type: Literal["custom"]
    name: ToolName
    description: Text | None = None
    format: PlainText | GivenGrammar | None = None

    def as_tool(self, field: str) -> Tool:
        """Return this tool as a function of one string argument, with any grammar added to its description."""
        tool = Tool(self.name, self.description, TEXT_PARAMETERS, strict=True, field=field)
        grammar = self.format
        if not isinstance(grammar, GivenGrammar):
            return tool
        instruction = f"The input must match this {grammar.syntax} grammar:\n{grammar.definition}"
        description = f"{self.description or ''}\n{instruction}".lstrip()
        return replace(tool, description=description, grammar=(grammar.syntax, grammar.definition))


class Namespace(LenientBody):
    type: Literal["namespace"]
    name: ToolName
    description: Text = ""
    tools: List[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]] = Field(max_length=MAX_TOOLS)


def _is_hosted(raw: Any) -> bool:
    return isinstance(raw, dict) and isinstance(raw.get("type"), str) and raw["type"] not in CLIENT_TOOL_TYPES


def _drop_hosted_tools(raw: Any) -> Any:
    """Drop hosted tools. None has a name, so a named tool of an unknown `type` is kept for validation to refuse."""
    return [tool for tool in raw if not _is_hosted(tool) or "name" in tool] if isinstance(raw, list) else raw


def _check_count(tools: list[FunctionTool | CustomTool | Namespace]) -> list[FunctionTool | CustomTool | Namespace]:
    count = sum(len(tool.tools) if isinstance(tool, Namespace) else 1 for tool in tools)
    if count > MAX_TOOLS:
        raise ValueError(f"There are {count} tools, with those in namespaces, and the limit is {MAX_TOOLS}")
    return tools


Tools = Annotated[
    List[Annotated[FunctionTool | CustomTool | Namespace, Field(discriminator="type")]],
    Field(max_length=MAX_TOOLS, description="Hosted tools, such as web_search, are left out"),
    BeforeValidator(_drop_hosted_tools),
    AfterValidator(_check_count),
]


class FlatTool(NamedTuple):
    """A tool, taken out of any namespace."""

    tool: Tool  # as the model knows it
    namespace: str | None
    declared: FunctionTool | CustomTool  # as the client wrote it


def flatten_tools(tools: Tools) -> Iterator[FlatTool]:
    for index, entry in enumerate(tools):
        if not isinstance(entry, Namespace):
            yield FlatTool(entry.as_tool(f"tools[{index}]"), None, entry)
            continue
        for member_index, member in enumerate(entry.tools):
            tool = member.as_tool(f"tools[{index}].tools[{member_index}]")
            # The namespace's own description is given once, before its first tool's.
            descriptions = (entry.description if member_index == 0 else "", tool.description)
            description = "\n".join(filter(None, descriptions)) or None
            tool = replace(tool, name=qualified_name(entry.name, tool.name), description=description)
            yield FlatTool(tool, entry.name, member)


class ChosenTool(ToolReference):
    """A reference to one of `tools`. As `tool_choice`, it demands a call of that tool."""

    type: Literal["function", "custom"]


def _drop_hosted_choices(raw: Any) -> Any:
    return [tool for tool in raw if not _is_hosted(tool)] if isinstance(raw, list) else raw


class AllowedTools(LenientBody):
    """A `tool_choice` that lets the model call only some of `tools`."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[List[ChosenTool], BeforeValidator(_drop_hosted_choices)]


def _refuse_hosted_choice(raw: Any) -> Any:
    if _is_hosted(raw) and raw["type"] != "allowed_tools":
        raise RequestError("tool_choice", f"tool_choice demands {raw['type']!a}, and this server hosts no tool.")
    return raw


ChoiceObject = Annotated[ChosenTool | AllowedTools, Field(discriminator="type")]
ToolChoice = Annotated[Literal["none", "auto", "required"] | ChoiceObject, BeforeValidator(_refuse_hosted_choice)]


def call_policy(choice: ToolChoice, tools: list[FlatTool], parallel: bool) -> CallPolicy:
    """Read `tool_choice`. OpenAI's SDK has no field for a chosen tool's namespace, so a unique bare name is enough."""
    qualified_names = defaultdict[str, list[str]](list)
    for flat in tools:
        qualified_names[flat.declared.name].append(flat.tool.name)

    def resolve(chosen: ChosenTool) -> str:
        matches = qualified_names[chosen.qualified_name]
        return matches[0] if len(matches) == 1 else chosen.qualified_name

    if isinstance(choice, str):
        return CallPolicy.from_mode(choice, parallel=parallel)
    if isinstance(choice, ChosenTool):
        return CallPolicy.forcing(resolve(choice))
    return CallPolicy.from_mode(choice.mode, list(map(resolve, choice.tools)), parallel=parallel)
