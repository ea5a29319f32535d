"""From a chat to the engine's request, and the form in which its answer is read."""

from collections.abc import Iterator
from dataclasses import dataclass

from latentserve.model.chat.answer_grammar import FREE_TEXT, answer_rules, arguments_rule, text_rule, without_calls
from latentserve.model.chat.reader import AnswerFormat, Reader
from latentserve.model.chat.syntaxes import CallSyntax
from latentserve.model.grammar.deadline import time_limit
from latentserve.model.grammar.rules import Rules
from latentserve.service.api.chat.chat import Chat
from latentserve.service.api.chat.tools import INPUT, Tool
from latentserve.service.api.core.fields import Generation
from latentserve.service.api.core.prompts import build_request, encode_chat
from latentserve.service.api.core.service import Service
from latentserve.service.api.core.structured_outputs import grammar_source, reading_schema
from latentserve.service.api.http.jobs import Job
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.request import Completion, Request


@dataclass(frozen=True)
class Conversation:
    request: Request
    form: AnswerFormat

    @classmethod
    async def of(cls, service: Service, job: Job, chat: Chat, body: Generation) -> "Conversation":
        ids, form, source, field = await job.prepare(_lay_out, service, chat)
        grammar = await service.grammars.compile(job, source, field) if source else None
        fields = {
            "max_tokens": service.engine.max_model_len if chat.max_tokens is None else chat.max_tokens,
            "grammar": grammar,
            "new_text": chat.opens_answer and not chat.continues,
            "shown": frozenset(service.dialect("messages").marks.values() if form.reasoning or grammar else ()),
            "stop_until": form.syntax.openers if form.syntax else (),
        }
        return cls(await job.prepare(lambda: build_request(service, body, ids, **fields)), form)


def finish_reason(completion: Completion, reader: Reader) -> str | None:
    """A call that a stop token cuts short is no more whole than one that `max_tokens` does."""
    if completion.finish_reason != "stop" or reader.arguments is None:
        return completion.finish_reason
    return "tool_calls" if reader.called else "length"


def _lay_out(service: Service, chat: Chat) -> tuple[list[int], AnswerFormat, str | None, str]:
    """The prompt, the answer's form, and its grammar with the field that this comes from."""
    offered, must_call, prompt = chat.choice.among(chat.tools), chat.choice.demanded, chat.prompt(service)
    ids, structure = encode_chat(service, prompt), None if must_call else chat.structure
    dialect, rules, tools = service.dialect("messages"), Rules("t"), {tool.name: tool.parameters for tool in offered}
    form = dialect.form(prompt, tools, not (structure or must_call), chat.continues)
    known = {call["function"]["name"] for message in chat.messages for call in message.get("tool_calls", ())}
    known |= {tool.name for tool in chat.tools}
    if not (known or structure):
        return ids, form, None, ""
    if structure and form.syntax and form.syntax.bare:
        problem = f"This model's calls are bare JSON, which cannot be told from an answer under {structure.field}."
        raise RequestError(structure.field, f"{problem} Set tool_choice to none or required, or leave one out.")
    arguments = dict(_argument_rules(rules, dialect.syntax, offered))
    content = structure.rule if structure else FREE_TEXT if tools else without_calls(rules, dialect.syntax, known)
    answer = answer_rules(form, None if must_call else content, arguments, chat.choice.several)
    fields = [*(["tools"] if tools or not structure else []), *([structure.field] if structure else [])]
    return ids, form, grammar_source(f"{answer}\n{rules}", structure), " or ".join(fields)


def _argument_rules(rules: Rules, syntax: CallSyntax, tools: list[Tool]) -> Iterator[tuple[str, str]]:
    with time_limit():
        for tool in tools:
            if not syntax.between and (opener := syntax.arguments.opener) in tool.name:
                raise RequestError(tool.field, f"This model's calls cannot spell a tool's name with {opener}.")
            with reading_schema({"grammar": tool.grammar} if tool.grammar else tool.parameters, tool.field):
                if tool.grammar:
                    yield tool.name, text_rule(rules, syntax, INPUT, *tool.grammar)
                else:
                    yield tool.name, arguments_rule(rules, syntax, tool.parameters, tool.strict)
