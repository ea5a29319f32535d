"""From a chat's fields to the engine's request, and the form in which its answer is read. Responses come here too."""

from dataclasses import dataclass
from typing import Any

from pydantic import Field

from latentserve.model.chat.lark import answer_rules
from latentserve.model.chat.reader import Form, Reader
from latentserve.model.chat.schemas import enforceable
from latentserve.service.api.core.bodies import LenientBody, List, Text
from latentserve.service.api.core.load import Job
from latentserve.service.api.core.messages import Messages
from latentserve.service.api.core.prompts import build_request, encode_chat, render
from latentserve.service.api.core.service import Service
from latentserve.service.api.core.structure import check_schema, grammar_source
from latentserve.service.api.openai.shared import UNSUPPORTED, OpenAIBody
from latentserve.service.api.openai.tools import NamedTool, Tool, ToolChoice, callable_functions
from latentserve.service.engine.request import Completion, Request, RequestError

MAX_TOOLS_BYTES = 2**20  # of the grammar that they make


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
        # A model that is told of tools in plain words would call them whatever the choice.
        tools = [] if self.tool_choice == "none" and not dialect.lists_tools else self.tools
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
    form = service.dialect("messages").form(prompt, tools, not (structure or must_call), chat.continue_final_message)
    if not (tools or structure):
        return ids, form, None, ""
    if structure and form.syntax and form.syntax.opener.startswith("{"):
        problem = f"This model's calls are bare JSON, which cannot be told from an answer under {structure.field}."
        raise RequestError(structure.field, f"{problem} Set tool_choice to none or required, or leave one out.")
    for index, tool in enumerate(chat.tools):
        if tool.function.name in tools:
            check_schema(enforceable(tool.function.parameters), f"tools[{index}]")
    several = chat.parallel_tool_calls and not isinstance(chat.tool_choice, NamedTool)
    strict = {function.name for function in functions if function.strict}
    rules = answer_rules(form, structure.rule if structure else None, must_call, several, strict)
    if len(rules) > MAX_TOOLS_BYTES:
        raise RequestError("tools", f"The tools' schemas come to over {MAX_TOOLS_BYTES} bytes. Offer fewer at once.")
    fields = [*(["tools"] if tools else []), *([structure.field] if structure else [])]
    return ids, form, grammar_source(rules, structure), " or ".join(fields)
