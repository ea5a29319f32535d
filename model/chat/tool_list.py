"""Getting a chat's tools into its prompt: through the template if it lists them, and otherwise as the system's text."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from latentserve.model.chat.history import SYSTEM, Turn
from latentserve.model.chat.syntaxes import CallSyntax, as_text
from latentserve.model.chat.template import ChatError, TooCostly

Tool = dict[str, Any]  # as OpenAI's chats give one

TOOLS_TEXT = """You have these tools:
{tools}

To use a tool, answer with a call in exactly this form, and nothing else:
{example}
If no tool is needed, answer in plain words."""
SCHEMA_TEXT = "Its arguments follow this JSON schema: {schema}"


def list_tools_in_system_turn(turns: list[Turn], tools: list[Tool], syntax: CallSyntax) -> list[Turn]:
    example = syntax.write([("tool_name", {"argument": "value"})])
    text = TOOLS_TEXT.format(tools=as_text(tools), example=example)
    first, *rest = turns
    if first.role == SYSTEM:
        return [replace(first, content=f"{first.content}\n\n{text}"), *rest]
    return [Turn(SYSTEM, text), *turns]


def fit_tools(tools: list[Tool], render: Callable[[list[Tool]], object]) -> list[Tool]:
    """Simplify each tool that the template fails on, until it does not. `render` renders a list of tools.

    Templates that rewrite a schema, as into TypeScript, expect less than JSON Schema allows.
    """

    def renders(some: list[Tool]) -> bool:
        try:
            render(some)
        except TooCostly:
            raise
        except ChatError:
            return False
        return True

    def fitted(tool: Tool) -> Tool:
        function = tool["function"]
        for simplify in (_with_description, _with_defaults_as_text, _with_schema_in_description):
            if renders([tool | {"function": function}]):
                break
            function = simplify(tool["function"])
        return tool | {"function": function}

    return tools if renders(tools) else list(map(fitted, tools))


def _with_description(function: dict[str, Any]) -> dict[str, Any]:
    return {"description": ""} | function


def _with_defaults_as_text(function: dict[str, Any]) -> dict[str, Any]:
    """Make the default of each `enum` or `oneOf` a string, because a template may concatenate it with text."""

    def converted(schema: Any) -> Any:
        if isinstance(schema, list):
            return list(map(converted, schema))
        if not isinstance(schema, dict):
            return schema
        schema = {keyword: converted(value) for keyword, value in schema.items()}
        is_choice = isinstance(schema.get("enum") or schema.get("oneOf"), list)
        return schema | {"default": as_text(schema["default"])} if is_choice and "default" in schema else schema

    return converted(_with_description(function))


def _with_schema_in_description(function: dict[str, Any]) -> dict[str, Any]:
    schema = SCHEMA_TEXT.format(schema=as_text(function.get("parameters", {})))
    description = f"{function.get('description', '')}\n{schema}".lstrip()
    return function | {"description": description, "parameters": {"type": "object", "properties": {}}}
