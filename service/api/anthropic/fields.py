"""The body of POST /v1/messages, and the chat that it stands for."""

import re
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from latentserve.service.api.chat.chat import Chat
from latentserve.service.api.chat.tools import MAX_TOOLS, NO_PARAMETERS, Choice, Tool, ToolName
from latentserve.service.api.chat.turns import Turns
from latentserve.service.api.core.bodies import LenientBody, List, Text
from latentserve.service.api.core.fields import QUESTION, Generation, Stops, sampling_field
from latentserve.service.api.core.messages import MAX_MESSAGES, UNSUPPORTED_IN_MESSAGE, ResultContent, joined
from latentserve.service.api.core.names import Id, Name
from latentserve.service.api.core.structured_outputs import Structure
from latentserve.service.engine.errors import RequestError

EXAMPLE: dict[str, Any] = {"messages": QUESTION, "max_tokens": 32}
SCHEMA_FIELDS = {"input_schema", "parameters", "function"}  # of a tool, in any protocol
# Claude Code opens a system block with this line. It is no instruction, and differs in each request.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class ToolUse(LenientBody):
    type: Literal["tool_use"]
    id: Id
    name: Name
    input: dict[str, Any] = {}

    def add_to(self, turns: Turns) -> None:
        turns.add_call(self.id, self.name, self.input)


class ToolResult(LenientBody):
    type: Literal["tool_result"]
    tool_use_id: Id
    content: ResultContent = ""
    is_error: bool = False

    def add_to(self, turns: Turns) -> None:
        turns.add_result(self.tool_use_id, "Error: " * self.is_error + joined(self.content))


class Thought(LenientBody):
    type: Literal["thinking", "redacted_thinking"]
    thinking: Text = ""

    def add_to(self, turns: Turns) -> None:
        turns.add_reasoning(self.thinking)


class TextBlock(LenientBody):
    type: Literal["text"]
    text: Text


def _in_blocks(given: Any) -> Any:
    return [{"type": "text", "text": given}] if isinstance(given, str) else given


AnyBlock = Annotated[TextBlock | ToolUse | ToolResult | Thought, Field(discriminator="type")]
InBlocks = BeforeValidator(_in_blocks, json_schema_input_type=str | list[dict[str, Any]])


class Turn(LenientBody):
    unsupported = UNSUPPORTED_IN_MESSAGE | {"tool_calls": ([],)}

    role: Literal["system", "user", "assistant"]
    content: Annotated[List[AnyBlock], InBlocks]

    def add_to(self, turns: Turns) -> None:
        for are_texts, run in groupby(self.content, key=lambda block: block.type == "text"):
            blocks: list[Any] = list(run)
            if are_texts:
                turns.add_text(self.role, "\n".join(block.text for block in blocks))
            for block in () if are_texts else blocks:
                block.add_to(turns)


class GivenTool(LenientBody):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: Text | None = None
    input_schema: dict[str, Any] = NO_PARAMETERS
    strict: bool = False


def _is_hosted(given: Any) -> bool:
    """Anthropic's own come with no schema that a model could be told. One with a schema is a mistyped tool."""
    return isinstance(given, dict) and given.get("type") not in (None, "custom") and not given.keys() & SCHEMA_FIELDS


def _without_hosted(given: Any) -> Any:
    return [one for one in given if not _is_hosted(one)] if isinstance(given, list) else given


class ToolChoice(LenientBody):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name = ""
    disable_parallel_tool_use: bool = False

    def choice(self) -> Choice:
        mode, named = "required" if self.type in ("any", "tool") else self.type, self.type == "tool"
        return Choice.of(mode, [self.name] if named else None, several=not (named or self.disable_parallel_tool_use))


class Thinking(LenientBody):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(LenientBody):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(LenientBody):
    effort: Name | None = None
    format: OutputFormat | None = None


class CountBody(Generation):
    model_config = ConfigDict(extra="ignore", json_schema_extra={"examples": [EXAMPLE]})

    messages: List[Turn] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Annotated[List[TextBlock], InBlocks] = []
    tools: Annotated[List[GivenTool], Field(max_length=MAX_TOOLS), BeforeValidator(_without_hosted)] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(None, description="The same as output_config.format")
    chat_template_kwargs: dict[str, Any] = {}
    max_tokens: int | None = Field(None, ge=0)
    container: None = Field(None, description="Not supported")
    mcp_servers: List[Any] = Field([], max_length=0, description="Not supported")

    def as_chat(self) -> Chat:
        turns, format = Turns(), self.output_config.format or self.output_format
        instructions = (BILLING_LINE.sub("", block.text) for block in self.system)
        if system := "\n".join(filter(None, instructions)):
            turns.add_text("system", system)
        for turn in self.messages:
            turn.add_to(turns)
        if not (messages := turns.messages):
            raise RequestError("messages", "messages has no content.")
        last = messages[-1]
        continues = last["role"] == "assistant" and bool(last["content"]) and "tool_calls" not in last
        if continues and format:
            raise RequestError("messages", "An answer that is begun cannot be held to a format. Leave one out.")
        tools = (
            Tool(one.name, one.description, one.input_schema, one.strict, f"tools[{index}]")
            for index, one in enumerate(self.tools)
        )
        formatted = Structure.of_schema(format.schema_, "output_config.format") if format else None
        return Chat(
            messages,
            list(tools),
            self.tool_choice.choice(),
            self.chat_template_kwargs,
            thinking=self.thinking.type != "disabled" if self.thinking else None,
            effort=self.output_config.effort,
            opens_answer=not continues,
            continues=continues,
            structure=self.either_structure(formatted),
            max_tokens=self.max_tokens,
        )


class MessagesBody(CountBody):
    temperature: float = sampling_field("temperature", default=1)
    stop: Stops = Field([], alias="stop_sequences")
    top_logprobs: Literal[0] = Field(0, description="Not supported")
    prompt_logprobs: Literal[False] = Field(False, description="Not supported")
    return_token_ids: bool = False
