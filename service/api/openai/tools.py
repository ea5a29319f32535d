"""How OpenAI's chats give tools and template settings."""

from typing import Any, Literal

from pydantic import Field

from latentserve.service.api.chat.chat import Chat
from latentserve.service.api.chat.tools import MAX_TOOLS, NO_PARAMETERS, Choice, Tool, ToolName
from latentserve.service.api.core.bodies import LenientBody, List, Text
from latentserve.service.api.core.messages import Message
from latentserve.service.api.core.names import Name


class Named(LenientBody):
    name: Name


class Function(LenientBody):
    name: ToolName
    description: Text | None = None
    parameters: dict[str, Any] = NO_PARAMETERS
    strict: bool = False

    def as_tool(self, field: str) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict, field)


class ChatTool(LenientBody):
    type: Literal["function"]
    function: Function


class NamedTool(LenientBody):
    type: Literal["function"]
    function: Named


class Allowance(LenientBody):
    mode: Literal["auto", "required"] = "auto"
    tools: List[NamedTool]


class AllowedTools(LenientBody):
    type: Literal["allowed_tools"]
    allowed_tools: Allowance


class Templating(LenientBody):
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    tools: List[ChatTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    documents: List[dict[str, Any]] = Field([], description="For a template that reads them")
    reasoning_effort: Name | None = Field(None, description="none turns thinking off. A template may read others.")

    def chat(self, messages: list[Message], **fields: Any) -> Chat:
        tools = [tool.function.as_tool(f"tools[{index}]") for index, tool in enumerate(self.tools)]
        fields |= {"opens_answer": self.add_generation_prompt, "continues": self.continue_final_message}
        fields |= {"effort": self.reasoning_effort, "documents": self.documents}
        history = [message.for_template() for message in messages]
        return Chat(history, tools, self._choice(), self.chat_template_kwargs, **fields)

    def _choice(self) -> Choice:
        choice, several = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, str):
            return Choice.of(choice, several=several)
        if isinstance(choice, NamedTool):
            return Choice.of("required", [choice.function.name], several=False)
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        return Choice.of(choice.allowed_tools.mode, names, several=several)
