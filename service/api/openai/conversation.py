"""From a chat's fields to the engine's request, and the form in which its answer is read. Responses come here too."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from latentserve.model.chat.lark import FREE_TEXT, answer_rules, arguments_rule, without_calls
from latentserve.model.chat.reader import Form, Reader
from latentserve.model.chat.syntaxes import CallSyntax
from latentserve.model.schemas.deadline import time_limit
from latentserve.model.schemas.rules import Rules
from latentserve.service.api.core.bodies import LenientBody, List, Text
from latentserve.service.api.core.load import Job
from latentserve.service.api.core.messages import Messages
from latentserve.service.api.core.prompts import build_request, encode_chat, render
from latentserve.service.api.core.service import Service
from latentserve.service.api.core.structure import grammar_source, reading_schema
from latentserve.service.api.openai.shared import UNSUPPORTED, OpenAIBody
from latentserve.service.api.openai.tools import NamedTool, Tool, ToolChoice, callable_functions
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.request import Completion, Request


class Templating(LenientBody):
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    tools: List[Tool] = Field([], max_length=128)
    tool_choice: ToolChoice = "auto"
    documents: List[dict[str, Any]] = Field([], description="For a template that reads them")
    reasoning_effort: Text | None = Field(None, description="none turns thinking off. A template may read others.")

    def render(self, service: Service, messages: Messages) -> str:
        dialect = service.dialect("messages")
        own = {
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
        }
        if taken := self.chat_template_kwargs.keys() & {*own, "tools", "messages", "self", "service"}:
            raise RequestError("chat_template_kwargs", f"chat_template_kwargs cannot set {min(taken)}.")
        variables: dict[str, Any] = (
            {"enable_thinking": False, "thinking": False} if self.reasoning_effort == "none" else {}
        )
        for name in ("documents", "reasoning_effort"):
            if (value := getattr(self, name)) and value != "none":
                if name not in dialect.source:
                    raise RequestError(name, f"The model's chat template does not read {name}. Leave it out.")
                variables[name] = value
        # A model that is told of tools in plain words, or to answer in JSON, would call them whatever the choice.
        tools = [] if self.tool_choice == "none" and (dialect.syntax.bare or not dialect.lists_tools) else self.tools
        return render(
            service, messages, [tool.for_template() for tool in tools], **variables | self.chat_template_kwargs | own
        )


class Chat(OpenAIBody, Templating):
    unsupported = UNSUPPORTED | {"prompt": (), "echo": (False,), "functions": ([],), "add_special_tokens": (False,)}

    messages: Messages
    parallel_tool_calls: bool = True


@dataclass(frozen=True)
class Conversation:
    request: Request
    form: Form

    @classmethod
    async def of(cls, service: Service, job: Job, chat: Chat) -> "Conversation":
        ids, form, source, field = await job.prepare(_lay_out, service, chat)
        grammar = await service.grammars.compile(job, source, field) if source else None
        fields = {
            "max_tokens": chat.token_ceiling(service.engine.max_model_len),
            "grammar": grammar,
            "new_text": chat.add_generation_prompt and not chat.continue_final_message,
            "shown": frozenset(service.dialect("messages").marks.values() if form.reasoning or grammar else ()),
            "stop_until": form.syntax.openers if form.syntax else (),
        }
        return cls(await job.prepare(lambda: build_request(service, chat, ids, **fields)), form)


def finish_reason(completion: Completion, reader: Reader) -> str | None:
    """A call that a stop token cuts short is no more whole than one that `max_tokens` does."""
    if completion.finish_reason != "stop" or reader.arguments is None:
        return completion.finish_reason
    return "tool_calls" if reader.called else "length"


def _lay_out(service: Service, chat: Chat) -> tuple[list[int], Form, str | None, str]:
    """The prompt, the answer's form, and its grammar with the field that this comes from."""
    (functions, must_call), structure = callable_functions(chat.tools, chat.tool_choice), chat.structure()
    prompt, tools = chat.render(service, chat.messages), {function.name: function.parameters for function in functions}
    ids, structure = encode_chat(service, prompt), None if must_call else structure
    dialect, rules = service.dialect("messages"), Rules("t")
    form = dialect.form(prompt, tools, not (structure or must_call), chat.continue_final_message)
    known = {call.function.name for message in chat.messages for call in message.tool_calls or ()}
    known |= {tool.function.name for tool in chat.tools}
    if not (known or structure):
        return ids, form, None, ""
    if structure and form.syntax and form.syntax.bare:
        problem = f"This model's calls are bare JSON, which cannot be told from an answer under {structure.field}."
        raise RequestError(structure.field, f"{problem} Set tool_choice to none or required, or leave one out.")
    arguments = dict(_argument_rules(rules, dialect.syntax, chat.tools, tools))
    content = structure.rule if structure else FREE_TEXT if tools else without_calls(rules, dialect.syntax, known)
    several = chat.parallel_tool_calls and not isinstance(chat.tool_choice, NamedTool)
    answer = answer_rules(form, None if must_call else content, arguments, several)
    fields = [*(["tools"] if tools or not structure else []), *([structure.field] if structure else [])]
    return ids, form, grammar_source(f"{answer}\n{rules}", structure), " or ".join(fields)


def _argument_rules(
    rules: Rules, syntax: CallSyntax, tools: list[Tool], names: Collection[str]
) -> Iterator[tuple[str, str]]:
    with time_limit():
        for index, function in enumerate(tool.function for tool in tools):
            if function.name in names:
                if not syntax.between and (opener := syntax.arguments.opener) in function.name:
                    raise RequestError(
                        f"tools[{index}]", f"This model's calls cannot spell a tool's name with {opener}."
                    )
                with reading_schema(function.parameters, f"tools[{index}]"):
                    yield function.name, arguments_rule(rules, syntax, function.parameters, function.strict)
