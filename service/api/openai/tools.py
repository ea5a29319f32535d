"""Tool calls. One that `tool_choice` demands is enforced as a JSON schema."""

import json
import secrets
from typing import Any, Literal

from latentserve.service.api.core.fields import LenientBody, Text
from latentserve.service.api.core.reply import Json
from latentserve.service.engine.request import RequestError


class Function(LenientBody):
    name: Text
    description: Text | None = None
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}


class Tool(LenientBody):
    type: Literal["function"]
    function: Function


ToolChoice = Literal["none", "auto", "required"] | Tool


def call_schema(tools: list[Tool], choice: ToolChoice) -> Json:
    """The schema of `{"name": .., "arguments": ..}` for the tools that may be chosen."""
    functions = [
        tool.function for tool in tools if not isinstance(choice, Tool) or choice.function.name == tool.function.name
    ]
    if not functions:
        raise RequestError("tool_choice", "tool_choice demands a call, but tools has no such function.")
    definitions = {
        f"tool{index}": _rebased(one.parameters, f"#/$defs/tool{index}") for index, one in enumerate(functions)
    }
    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": function.name}, "arguments": {"$ref": f"#/$defs/{key}"}},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for function, key in zip(functions, definitions, strict=True)
    ]
    return {"anyOf": calls, "$defs": definitions}


def _rebased(schema: Any, root: str) -> Any:
    """A schema whose references to its own parts still work once it stands at `root`."""
    if isinstance(schema, list):
        return [_rebased(part, root) for part in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _rebased(part, root) for key, part in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = root + target[1:]
    return moved


def tool_call(text: str) -> Json | None:
    """None if the answer ended before the call was whole."""
    try:
        call = json.loads(text)
    except ValueError:
        return None
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
    return {"index": 0, "id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
