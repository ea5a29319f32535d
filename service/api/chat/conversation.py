"""A chat in the form that all protocols share, and its conversion into the engine's request.

A route turns its body into a `Chat`. `prepare_chat` renders and tokenizes the prompt, and compiles the grammar that
holds the model to well-formed tool calls and to any structured output.
"""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from latentserve.model.chat.answer_grammar import FREE_TEXT, answer_rules, arguments_rule, text_rule, without_calls
from latentserve.model.chat.chat_format import RenderedChat
from latentserve.model.chat.parser import AnswerFormat, AnswerParser
from latentserve.model.chat.syntaxes import CallSyntax
from latentserve.model.chat.template import Message
from latentserve.model.grammar.limits import time_limit
from latentserve.model.grammar.rules import Rules
from latentserve.model.vision.processor import ImagePatches
from latentserve.service.api.chat.tools import TEXT_ARGUMENT, CallPolicy, Tool
from latentserve.service.api.chat.truncation import truncate
from latentserve.service.api.core.fields import GenerationFields
from latentserve.service.api.core.images import load_images, open_images
from latentserve.service.api.core.messages import Content
from latentserve.service.api.core.prompts import Prompt, build_generation_request, render_chat, tokenize_chat
from latentserve.service.api.core.service import Service
from latentserve.service.api.core.structured_outputs import Structure, grammar_source, reading_schema
from latentserve.service.api.http.jobs import Job
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.grammar.thinking_budget import ThinkingBudget
from latentserve.service.engine.request import Completion, Request

# Names that `chat_template_kwargs` cannot set, as the request's other fields or the rendering functions use them.
RESERVED_VARIABLES = {"add_generation_prompt", "continue_final_message", "tools", "messages", "self", "service"}

Truncation = Annotated[Literal["auto", "disabled"], Field(description="auto drops old turns to fit the context")]
NO_BUDGET = -1  # as in vLLM
BudgetTokens = Annotated[int, Field(ge=NO_BUDGET, description="The most tokens of reasoning. -1 is no limit.")]


class MessageBuilder:
    """Builds chat messages for the protocols in which an assistant's reasoning, text and calls are separate entries."""

    def __init__(self) -> None:
        self._messages: list[Message] = []

    @property
    def messages(self) -> list[Message]:
        return [{"content": ""} | message for message in self._messages]

    def add_content(self, role: str, content: Content) -> None:
        if role == "assistant":
            self._assistant_message(without={"content"})["content"] = content
        else:
            self._messages.append({"role": "system" if role == "developer" else role, "content": content})

    def add_reasoning(self, text: str) -> None:
        self._assistant_message(without={"reasoning_content", "content", "tool_calls"})["reasoning_content"] = text

    def add_tool_call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._assistant_message(without=set()).setdefault("tool_calls", []).append(call)

    def add_tool_result(self, call_id: str, content: Content) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

    def _assistant_message(self, without: set[str]) -> Message:
        """Return the last message if it is the assistant's and has no key of `without`. Otherwise start one."""
        last = self._messages[-1] if self._messages else None
        if last is None or last["role"] != "assistant" or last.keys() & without:
            self._messages.append({"role": "assistant"})
        return self._messages[-1]


@dataclass(frozen=True)
class Chat:
    """What a chat request asks for, apart from its sampling options."""

    messages: list[Message]
    tools: list[Tool]
    call_policy: CallPolicy
    template_kwargs: dict[str, Any]
    thinking: bool | None = None  # None leaves it to the template
    reasoning_effort: str | None = None  # a hint, for a template that reads one. `none` turns thinking off.
    documents: list[dict[str, Any]] = field(default_factory=list)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    structure: Structure | None = None
    max_tokens: int | None = None
    truncation: Truncation = "disabled"
    thinking_budget: int = NO_BUDGET

    def truncated(self, service: Service) -> "Chat":
        """Return the chat without the old turns that the context has no room for."""

        def render(messages: list[Message]) -> str:
            return replace(self, messages=messages).prompt_text(service)

        return replace(self, messages=truncate(service, self.messages, render, self.max_tokens))

    def prompt_text(self, service: Service) -> str:
        """Return the prompt's text, for a route that runs nothing. No image is decoded."""
        return replace(self, messages=open_images(service, self.messages)).render(service).text

    def render(self, service: Service) -> RenderedChat:
        """Render the prompt. The messages' images must have been opened."""
        chat_format = service.chat_format("messages")
        if reserved := self.template_kwargs.keys() & RESERVED_VARIABLES:
            raise RequestError("chat_template_kwargs", f"chat_template_kwargs cannot set {min(reserved)}.")
        if self.documents and "documents" not in chat_format.template_source:
            raise RequestError("documents", "The model's chat template does not read documents. Leave it out.")

        thinking = self.template_kwargs.get("enable_thinking", self.template_kwargs.get("thinking"))
        if not isinstance(thinking, bool):
            thinking = self.thinking
        variables = chat_format.efforts.variables(thinking, self.reasoning_effort)
        if self.documents:
            variables["documents"] = self.documents
        variables = variables | self.template_kwargs
        variables["add_generation_prompt"] = self.add_generation_prompt
        variables["continue_final_message"] = self.continue_final_message

        # Under `tool_choice: none`, some models would still call a tool that they saw: one whose calls are bare JSON,
        # and one whose template has no tools, so that they are listed in its system message.
        hard_to_forbid = chat_format.syntax.bare or not chat_format.lists_tools
        hide_tools = self.call_policy.allowed_names == [] and hard_to_forbid
        tools = [] if hide_tools else [tool.for_template() for tool in self.tools]
        return render_chat(service, self.messages, tools, **variables)


class PreparedChat(NamedTuple):
    request: Request
    answer_format: AnswerFormat  # what the answer may hold. Its parser is made from this.


class _GrammarSource(NamedTuple):
    text: str
    field: str  # the request's fields that it was made from, for errors


async def prepare_chat(service: Service, job: Job, chat: Chat, body: GenerationFields) -> PreparedChat:
    if chat.truncation == "auto":
        chat = await job.prepare(chat.truncated, service)
    messages, patches = await load_images(service, job, chat.messages, body.cache_salt)
    chat = replace(chat, messages=messages)
    prompt, answer_format, source = await job.prepare(_prompt_and_grammar, service, chat, patches)
    grammar = await service.grammars.compile(job, source.text, source.field) if source else None
    # The parser finds reasoning and calls by their special tokens, so the text of those must not be skipped.
    marker_ids = service.chat_format("messages").marker_tokens.values() if answer_format.reasoning or grammar else ()
    fields: dict[str, Any] = {
        "max_tokens": service.engine.max_model_len if chat.max_tokens is None else chat.max_tokens,
        "grammar": grammar,
        "new_text": chat.add_generation_prompt and not chat.continue_final_message,
        "shown": frozenset(marker_ids),
        "stop_until": answer_format.syntax.openers if answer_format.syntax else (),
    }
    if answer_format.reasoning and chat.thinking_budget != NO_BUDGET:
        chat_format = service.chat_format("messages")
        vocab_size = service.engine.decoder.spec.vocab_size
        fields["thinking_budget"] = ThinkingBudget.of(chat.thinking_budget, chat_format, answer_format, vocab_size)
    request = await job.prepare(lambda: build_generation_request(service, body, prompt, **fields))
    return PreparedChat(request, answer_format)


def _prompt_and_grammar(
    service: Service, chat: Chat, patches: dict[bytes, ImagePatches]
) -> tuple[Prompt, AnswerFormat, _GrammarSource | None]:
    tools = chat.call_policy.callable_tools(chat.tools)
    rendered = chat.render(service)
    prompt = tokenize_chat(service, rendered, patches)
    free_text = not (chat.structure or chat.call_policy.required)
    schemas = {tool.name: tool.parameters for tool in tools}
    chat_format = service.chat_format("messages")
    answer_format = chat_format.answer_format(rendered.text, schemas, free_text, chat.continue_final_message)
    source = _answer_grammar(chat, tools, answer_format, chat_format.syntax)
    return prompt, answer_format, source


def _answer_grammar(
    chat: Chat, tools: list[Tool], answer_format: AnswerFormat, syntax: CallSyntax
) -> _GrammarSource | None:
    """Return the grammar of an answer that may call `tools`, or None if the answer is unconstrained."""
    must_call = chat.call_policy.required
    structure = None if must_call else chat.structure
    # A model may imitate the calls in its history, even when it is offered no tool.
    known_names = {call["function"]["name"] for message in chat.messages for call in message.get("tool_calls", ())}
    known_names |= {tool.name for tool in chat.tools}
    if not known_names and not structure:
        return None
    if structure and answer_format.syntax and answer_format.syntax.bare:
        problem = f"This model's calls are bare JSON, which cannot be told from an answer under {structure.field}."
        raise RequestError(structure.field, f"{problem} Set tool_choice to none or required, or leave one out.")

    rules = Rules(prefix="t")
    with time_limit():
        arguments = {tool.name: _arguments_rule(rules, syntax, tool) for tool in tools}
    if structure:
        content = structure.rule
        error_field = f"tools or {structure.field}" if tools else structure.field
    else:
        content = FREE_TEXT if tools else without_calls(rules, syntax, known_names)
        error_field = "tools"
    answer = answer_rules(answer_format, None if must_call else content, arguments, chat.call_policy.parallel)
    return _GrammarSource(grammar_source(f"{answer}\n{rules}", structure), error_field)


def _arguments_rule(rules: Rules, syntax: CallSyntax, tool: Tool) -> str:
    if not syntax.between and syntax.arguments.opener in tool.name:
        raise RequestError(tool.field, f"This model's calls cannot spell a tool's name with {syntax.arguments.opener}.")
    if tool.grammar:
        with reading_schema({"grammar": tool.grammar}, tool.field):
            return text_rule(rules, syntax, TEXT_ARGUMENT, *tool.grammar)
    with reading_schema(tool.parameters, tool.field):
        return arguments_rule(rules, syntax, tool.parameters, tool.strict)


def finish_reason(completion: Completion, parser: AnswerParser) -> str | None:
    """Return a chat's finish reason. An answer that stops in the middle of a tool call gets `length`."""
    if completion.finish_reason != "stop" or parser.arguments is None:
        return completion.finish_reason
    return "tool_calls" if parser.has_complete_call else "length"
