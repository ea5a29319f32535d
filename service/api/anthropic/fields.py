"""The body of POST /v1/messages, and its translation into a `Chat`."""

import re
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from latentserve.service.api.chat.conversation import NO_BUDGET, BudgetTokens, Chat, MessageBuilder
from latentserve.service.api.chat.tools import MAX_TOOLS, NO_PARAMETERS, CallPolicy, Tool, ToolName
from latentserve.service.api.core.bodies import Id, LenientBody, List, Name, Text, example
from latentserve.service.api.core.fields import EXAMPLE_MESSAGES, GenerationFields, Stops, sampling_field
from latentserve.service.api.core.messages import (
    MAX_MESSAGES,
    UNSUPPORTED_IN_MESSAGE,
    ImageBlock,
    TextPart,
    ToolResultContent,
    read_content,
    refuse_unreadable_part,
)
from latentserve.service.api.core.structured_outputs import Structure
from latentserve.service.engine.errors import RequestError

SCHEMA_FIELDS = {"input_schema", "parameters", "function"}  # where the protocols put a tool's schema
# Claude Code opens a system block with this line. It is no instruction, and differs in each request.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class TextBlock(TextPart):
    type: Literal["text"]


class ToolUse(LenientBody):
    type: Literal["tool_use"]
    id: Id
    name: Name
    input: dict[str, Any] = {}

    def add_to(self, builder: MessageBuilder) -> None:
        builder.add_tool_call(self.id, self.name, self.input)


class ToolResult(LenientBody):
    type: Literal["tool_result"]
    tool_use_id: Id
    content: ToolResultContent = ""
    is_error: bool = False

    def add_to(self, builder: MessageBuilder) -> None:
        content = read_content(self.content)
        if self.is_error:
            content = f"Error: {content}" if isinstance(content, str) else ["Error:", *content]
        builder.add_tool_result(self.tool_use_id, content)


class Thought(LenientBody):
    """A block of an earlier answer's reasoning."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: Text = ""

    def add_to(self, builder: MessageBuilder) -> None:
        builder.add_reasoning(self.thinking)


def _string_as_block(raw: Any) -> Any:
    return [{"type": "text", "text": raw}] if isinstance(raw, str) else raw


AnyBlock = Annotated[
    TextBlock | ImageBlock | ToolUse | ToolResult | Thought,
    Field(discriminator="type"),
    BeforeValidator(refuse_unreadable_part),
]
OR_STRING = BeforeValidator(_string_as_block, json_schema_input_type=str | list[dict[str, Any]])


class Turn(LenientBody):
    """One entry of `messages`."""

    unsupported = UNSUPPORTED_IN_MESSAGE | {"tool_calls": ([],)}

    role: Literal["system", "user", "assistant"]
    content: Annotated[List[AnyBlock], OR_STRING]

    def add_to(self, builder: MessageBuilder) -> None:
        for is_content, run in groupby(self.content, key=lambda block: block.type in ("text", "image")):
            blocks: list[Any] = list(run)
            if is_content:
                builder.add_content(self.role, read_content(blocks))
            else:
                for block in blocks:
                    block.add_to(builder)


class GivenTool(LenientBody):
    """A tool that the client runs."""

    type: Literal["custom"] = "custom"
    name: ToolName
    description: Text | None = None
    input_schema: dict[str, Any] = NO_PARAMETERS
    strict: bool = False

    def as_tool(self, field: str) -> Tool:
        return Tool(self.name, self.description, self.input_schema, self.strict, field)


def _is_hosted_tool(raw: Any) -> bool:
    """Whether this is one of Anthropic's own tools, such as web search, which have a special `type` and no schema.

    A tool with an unknown `type` and a schema is the client's mistake, so it is kept for validation to refuse.
    """
    return isinstance(raw, dict) and raw.get("type") not in (None, "custom") and not raw.keys() & SCHEMA_FIELDS


def _drop_hosted_tools(raw: Any) -> Any:
    return [tool for tool in raw if not _is_hosted_tool(tool)] if isinstance(raw, list) else raw


class ToolChoice(LenientBody):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name = ""
    disable_parallel_tool_use: bool = False

    def call_policy(self) -> CallPolicy:
        if self.type == "tool":
            return CallPolicy.forcing(self.name)
        mode = "required" if self.type == "any" else self.type
        return CallPolicy.from_mode(mode, parallel=not self.disable_parallel_tool_use)


class Thinking(LenientBody):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: BudgetTokens = NO_BUDGET


class OutputFormat(LenientBody):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(LenientBody):
    effort: Name | None = None
    format: OutputFormat | None = None


class CountBody(GenerationFields):
    """The body of /v1/messages/count_tokens, which has all the fields that shape a prompt."""

    model_config = ConfigDict(extra="ignore") | example(messages=EXAMPLE_MESSAGES, max_tokens=32)

    messages: List[Turn] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Annotated[List[TextBlock], OR_STRING] = []
    tools: Annotated[List[GivenTool], Field(max_length=MAX_TOOLS), BeforeValidator(_drop_hosted_tools)] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(None, description="The same as output_config.format")
    chat_template_kwargs: dict[str, Any] = {}
    max_tokens: int | None = Field(None, ge=0)
    container: None = Field(None, description="Not supported")
    mcp_servers: List[Any] = Field([], max_length=0, description="Not supported")

    def as_chat(self) -> Chat:
        messages = self._template_messages()
        last = messages[-1]
        # In this protocol, a last message from the assistant is the beginning of the answer.
        continues = last["role"] == "assistant" and bool(last["content"]) and "tool_calls" not in last
        output_format = self.output_config.format or self.output_format
        if continues and output_format:
            raise RequestError("messages", "An answer that is begun cannot be held to a format. Leave one out.")
        structure = Structure.of_schema(output_format.schema_, "output_config.format") if output_format else None
        return Chat(
            messages,
            [tool.as_tool(f"tools[{index}]") for index, tool in enumerate(self.tools)],
            self.tool_choice.call_policy(),
            self.chat_template_kwargs,
            thinking=self.thinking.type != "disabled" if self.thinking else None,
            reasoning_effort=self.output_config.effort,
            add_generation_prompt=not continues,
            continue_final_message=continues,
            structure=self.structure_or(structure),
            max_tokens=self.max_tokens,
            thinking_budget=self.thinking.budget_tokens if self.thinking else NO_BUDGET,
        )

    def _template_messages(self) -> list[dict[str, Any]]:
        builder = MessageBuilder()
        instructions = (BILLING_LINE.sub("", block.text) for block in self.system)
        if system := "\n".join(filter(None, instructions)):
            builder.add_content("system", system)
        for turn in self.messages:
            turn.add_to(builder)
        messages = builder.messages
        if not messages:
            raise RequestError("messages", "messages has no content.")
        return messages


class MessagesBody(CountBody):
    """The body of /v1/messages."""

    temperature: float = sampling_field("temperature", default=1)
    stop: Stops = Field([], alias="stop_sequences")
    top_logprobs: Literal[0] = Field(0, description="Not supported")
    return_token_ids: bool = False
