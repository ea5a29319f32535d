"""A chat, whichever protocol it came in, and its prompt."""

from dataclasses import dataclass, field
from typing import Any

from latentserve.model.chat.template import Message
from latentserve.service.api.chat.tools import Choice, Tool
from latentserve.service.api.core.prompts import render
from latentserve.service.api.core.service import Service
from latentserve.service.api.core.structured_outputs import Structure
from latentserve.service.engine.errors import RequestError


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Tool]
    choice: Choice
    variables: dict[str, Any]  # of the template, as `chat_template_kwargs` gives them
    thinking: bool | None = None  # None leaves it to the template
    effort: str | None = None  # a hint, for a template that reads one. `none` turns thinking off.
    documents: list[dict[str, Any]] = field(default_factory=list)
    opens_answer: bool = True
    continues: bool = False  # the last message is the answer's beginning
    structure: Structure | None = None
    max_tokens: int | None = None

    def prompt(self, service: Service) -> str:
        dialect = service.dialect("messages")
        own = {"add_generation_prompt": self.opens_answer, "continue_final_message": self.continues}
        if taken := self.variables.keys() & {*own, "tools", "messages", "self", "service"}:
            raise RequestError("chat_template_kwargs", f"chat_template_kwargs cannot set {min(taken)}.")
        if self.documents and "documents" not in dialect.source:
            raise RequestError("documents", "The model's chat template does not read documents. Leave it out.")
        switch = self.variables.get("enable_thinking", self.variables.get("thinking"))
        variables = dialect.efforts.variables(switch if isinstance(switch, bool) else self.thinking, self.effort)
        if self.documents:
            variables["documents"] = self.documents
        # A model that is told of tools in plain words, or to answer in JSON, would call them whatever the choice.
        hidden = self.choice.names == [] and (dialect.syntax.bare or not dialect.lists_tools)
        tools = [] if hidden else [tool.for_template() for tool in self.tools]
        return render(service, self.messages, tools, **variables | self.variables | own)
