"""One model's way with chats: from messages and tools to a prompt, and from that prompt to the form of its answer."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from latentserve.model.chat import channels, history
from latentserve.model.chat.habits import find_habits
from latentserve.model.chat.losses import first_lost, keeps_tools
from latentserve.model.chat.quoting import Quoting
from latentserve.model.chat.reader import Form
from latentserve.model.chat.syntaxes import CALL_SYNTAXES, REASONING_SYNTAXES, CallSyntax
from latentserve.model.chat.template import ChatError, Message
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.schemas.branch import Schema

MARK_STARTS = "<[\uff5c"


class Dialect:
    def __init__(self, tokenizer: Tokenizer, call_syntax: str = "auto", reasoning_syntax: str = "auto") -> None:
        self.tokenizer, self.source = tokenizer, "\n".join(tokenizer.templates.values())
        self.habits = find_habits(lambda messages, tools: tokenizer.render_chat(messages, tools=tools))
        shown = self.habits.syntax or self._asked_for()
        self.syntax = CALL_SYNTAXES.get(call_syntax) or shown or CALL_SYNTAXES["plain"]
        self.lists_tools = self.habits.lists_tools and (shown == self.syntax or call_syntax != "auto")
        spelled = (one for one in REASONING_SYNTAXES.values() if one.opener in self.source or one.closer in self.source)
        self.reasoning = next(spelled, None) if reasoning_syntax == "auto" else REASONING_SYNTAXES.get(reasoning_syntax)
        self.channels = self.syntax == channels.CALLS or self.reasoning == channels.REASONING

        parts = "\n".join([*self.syntax.parts, *(vars(self.reasoning).values() if self.reasoning else ())])
        added = {text: id for text, id in tokenizer.added_tokens.items() if text.strip()}
        self.marks = {
            text: id for text, id in added.items() if text[0] in MARK_STARTS and text in parts
        }  # of the syntaxes
        special = {text for text, id in added.items() if id in tokenizer.special_ids}
        spelled_out = {text for text in added if text[0] in MARK_STARTS and text in self.source}
        self.quoting = Quoting(tokenizer, sorted({*special, *spelled_out, *self.marks}))
        self.structure = {*self.marks, *(spelled_out - special)}  # which the system and the assistant may mean

    def __str__(self) -> str:
        calls = next(name for name, own in CALL_SYNTAXES.items() if own == self.syntax)
        reasoning = next((name for name, own in REASONING_SYNTAXES.items() if own == self.reasoning), "none")
        return f"tool_call_parser={calls} reasoning_parser={reasoning}"

    def render(self, messages: list[Message], tools: list[dict[str, Any]], **variables: Any) -> str:
        """A text for `quoting.encode`. `variables` are `Tokenizer.render_chat`'s.

        Some templates keep only one system turn, or none, or list tools only beside some turns. So the chat is first
        rendered with marks for its texts, and put into plainer forms until none is lost.
        """
        messages, tools = list(map(self._quoted, history.tidied(messages))), self.quoting.quoted(tools)
        variables = {
            name: own if name.endswith("_token") else self.quoting.quoted(own) for name, own in variables.items()
        }
        if self.habits.needs_descriptions:
            tools = [tool | {"function": {"description": ""} | tool["function"]} for tool in tools]
        if self.habits.syntax:
            messages = history.as_template_wants(messages, self.habits)
        else:
            messages = history.as_plain_turns(messages, self.syntax, self.lists_tools and self.habits.takes_results)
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
        form = partial(Form, syntax=self.syntax if tools else None, tools=tools, free_text=free_text)
        if self.channels:
            thinking = continues and prompt.rpartition(channels.CHANNEL)[2].startswith("analysis")
            return form(reasoning=channels.REASONING, thinking=thinking, channels=True, continues=continues)
        if (reasoning := self.reasoning) is None:
            return form()
        if continues:
            thinking = prompt.rfind(reasoning.opener) > prompt.rfind(reasoning.closer)
            return form(reasoning=reasoning if thinking else None, thinking=thinking)
        ending = prompt[-64:].rstrip()
        may_reason = None if ending.endswith(reasoning.closer) else reasoning
        return form(reasoning=may_reason, thinking=ending.endswith(reasoning.opener))

    def _asked_for(self) -> CallSyntax | None:
        """By a template that lists tools, but shows no past call that can be read. Many share Hermes' tag."""
        hinted = (one for one in CALL_SYNTAXES.values() if any(hint in self.source for hint in one.hints))
        trusted = (one for one in hinted if not (self.habits.foreign and one == CALL_SYNTAXES["hermes"]))
        return next(trusted, None) if self.habits.lists_tools else None

    def _quoted(self, message: Message) -> Message:
        if message["role"] not in ("system", "assistant"):
            return self.quoting.quoted(message)
        content = self.quoting.quoted(message["content"], but=self.structure)
        return self.quoting.quoted(message | {"content": ""}) | {"content": content}
