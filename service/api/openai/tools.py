"""The fields with which /v1/chat/completions and /tokenize give tools and set the chat template's variables."""

from typing import Any, Literal

from pydantic import Field

from latentserve.service.api.chat.conversation import Chat
from latentserve.service.api.chat.tools import MAX_TOOLS, NO_PARAMETERS, CallPolicy, Tool, ToolName
from latentserve.service.api.core.bodies import LenientBody, List, Name, Text
from latentserve.service.api.core.messages import Message
from latentserve.service.api.core.structured_outputs import Structure


class Function(LenientBody):
    name: ToolName
    description: Text | None = None
    parameters: dict[str, Any] = NO_PARAMETERS
    strict: bool = False

    def as_tool(self, field: str) -> Tool:
        """Convert to a `Tool`. `field` is its path in the request, such as `tools[0]`, for error messages."""
        return Tool(self.name, self.description, self.parameters, self.strict, field)


class ChatTool(LenientBody):
    type: Literal["function"]
    function: Function


class Named(LenientBody):
    name: Name


class NamedTool(LenientBody):
    """A reference to one of `tools`. As `tool_choice`, it demands a call of that tool."""

    type: Literal["function"]
    function: Named


class Allowance(LenientBody):
    """The tools that may be called, and whether a call is required."""

    mode: Literal["auto", "required"] = "auto"
    tools: List[NamedTool]


class AllowedTools(LenientBody):
    """A `tool_choice` that lets the model call only some of `tools`."""

    type: Literal["allowed_tools"]
    allowed_tools: Allowance


class TemplateFields(LenientBody):
    """All that the chat template reads, apart from the messages."""

    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    tools: List[ChatTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    documents: List[dict[str, Any]] = Field([], description="For a template that reads them")
    reasoning_effort: Name | None = Field(None, description="none turns thinking off. A template may read others.")

    def chat_of(
        self, messages: list[Message], structure: Structure | None = None, max_tokens: int | None = None
    ) -> Chat:
        return Chat(
            [message.for_template() for message in messages],
            [tool.function.as_tool(f"tools[{index}]") for index, tool in enumerate(self.tools)],
            self._call_policy(),
            self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            documents=self.documents,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            structure=structure,
            max_tokens=max_tokens,
        )

    def _call_policy(self) -> CallPolicy:
        choice = self.tool_choice
        if isinstance(choice, str):
            return CallPolicy.from_mode(choice, parallel=self.parallel_tool_calls)
        if isinstance(choice, NamedTool):
            return CallPolicy.forcing(choice.function.name)
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        return CallPolicy.from_mode(choice.allowed_tools.mode, names, parallel=self.parallel_tool_calls)
