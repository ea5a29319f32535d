"""One model's way with chats: from messages and tools to a prompt, and from that prompt to the form of its answer."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from latentserve.model.chat import history
from latentserve.model.chat.habits import find_habits
from latentserve.model.chat.losses import first_lost, keeps_tools
from latentserve.model.chat.quoting import Quoting
from latentserve.model.chat.reader import Form
from latentserve.model.chat.syntaxes import CALL_SYNTAXES, REASONING_SYNTAXES
from latentserve.model.chat.template import ChatError, Message
from latentserve.model.schemas.branch import Schema
from latentserve.model.tokenizer import Tokenizer


class Dialect:
    def __init__(self, tokenizer: Tokenizer, call_syntax: str = "auto", reasoning_syntax: str = "auto") -> None:
        self.tokenizer, self.source = tokenizer, "\n".join(tokenizer.templates.values())
        self.habits = find_habits(lambda messages, tools: tokenizer.render_chat(messages, tools=tools))
        asks_for_hermes = self.habits.lists_tools and not self.habits.foreign and "<tool_call>" in self.source
        shown = self.habits.syntax or (CALL_SYNTAXES["hermes"] if asks_for_hermes else None)
        self.syntax = CALL_SYNTAXES.get(call_syntax) or shown or CALL_SYNTAXES["plain"]
        self.lists_tools = self.habits.lists_tools and (shown == self.syntax or call_syntax != "auto")
        spelled = (one for one in REASONING_SYNTAXES.values() if one.opener in self.source or one.closer in self.source)
        self.reasoning = next(spelled, None) if reasoning_syntax == "auto" else REASONING_SYNTAXES.get(reasoning_syntax)

        parts = "\n".join([*self.syntax.parts, *(vars(self.reasoning).values() if self.reasoning else ())])
        added = {text: id for text, id in tokenizer.added_tokens.items() if text.strip()}
        self.marks = {text: id for text, id in added.items() if text[0] in "<[" and text in parts}  # of the syntaxes
        special = {text for text, id in added.items() if id in tokenizer.special_ids}
        spelled_out = {text for text in added if text[0] in "<[" and text in self.source}
        self.quoting = Quoting(tokenizer, sorted({*special, *spelled_out, *self.marks}))
        self.structure = {*self.marks, *(spelled_out - special)}  # which the system and the assistant may mean

    def render(self, messages: list[Message], tools: list[dict[str, Any]], **variables: Any) -> str:
        """A text for `quoting.encode`. `variables` are `Tokenizer.render_chat`'s.

        Some templates keep only one system turn, or none, or list tools only beside some turns. So the chat is first
        rendered with marks for its texts, and put into plainer forms until none is lost.
        """
        messages, tools = list(map(self._quoted, history.tidied(messages))), self.quoting.quoted(tools)
        variables = {
            name: own if name.endswith("_token") else self.quoting.quoted(own) for name, own in variables.items()
        }
        if self.habits.syntax:
            messages = history.as_template_wants(messages, self.habits)
        else:
            messages = history.as_plain_turns(messages, self.syntax)
        render: Callable[..., str] = partial(self.tokenizer.render_chat, **variables)
        if tools and not (self.lists_tools and keeps_tools(render, messages, tools)):
            messages, tools = history.with_tools_listed(messages, tools, self.syntax, self.habits), []
        for plainer in (list, history.with_one_system_turn, history.with_no_system_turn):
            if not (lost := first_lost(render, messages := plainer(messages), tools)):
                return render(messages, tools=tools or None)
            role = lost["role"]
        raise ChatError(f"The model's chat template leaves out a {role} message. Give it another --chat-template.")

    def encode_answer(self, text: str) -> list[int]:
        """As it would stand in an assistant's message."""
        return self.tokenizer.encode_sequel(self.quoting.quoted(text, but=self.structure), self.quoting.encode)

    def form(self, prompt: str, tools: Mapping[str, Schema], free_text: bool, continues: bool = False) -> Form:
        form, reasoning = (
            partial(Form, syntax=self.syntax if tools else None, tools=tools, free_text=free_text),
            self.reasoning,
        )
        if reasoning is None:
            return form()
        if continues:
            thinking = prompt.rfind(reasoning.opener) > prompt.rfind(reasoning.closer)
            return form(reasoning=reasoning if thinking else None, thinking=thinking)
        ending = prompt[-64:].rstrip()
        may_reason = None if ending.endswith(reasoning.closer) else reasoning
        return form(reasoning=may_reason, thinking=ending.endswith(reasoning.opener))

    def _quoted(self, message: Message) -> Message:
        if message["role"] not in ("system", "assistant"):
            return self.quoting.quoted(message)
        content = self.quoting.quoted(message["content"], but=self.structure)
        return self.quoting.quoted(message | {"content": ""}) | {"content": content}
