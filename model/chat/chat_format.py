"""One model's way with chats: from messages and tools to a prompt, and from that prompt to the form of its answer."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from latentserve.model.chat import harmony
from latentserve.model.chat.capabilities import Capabilities
from latentserve.model.chat.efforts import Efforts
from latentserve.model.chat.fitting import fit_history
from latentserve.model.chat.history import ASSISTANT, SYSTEM, USER, Turn, read_history
from latentserve.model.chat.probing import PURPOSE, SAMPLE_TOOL, find_capabilities
from latentserve.model.chat.quoting import Quoting
from latentserve.model.chat.reader import AnswerFormat
from latentserve.model.chat.rendering import locate_turns, render_turns
from latentserve.model.chat.syntaxes import ANSWER_TAGS, CALL_SYNTAXES, REASONING_SYNTAXES, CallSyntax
from latentserve.model.chat.template import ChatError, Message, TooCostly, time_limit
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.chat.tool_list import Tool, fit_tools, list_tools_in_system_turn
from latentserve.model.grammar.schema import Schema

MARK_STARTS = "<[\uff5c"


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, call_syntax: str = "auto", reasoning_syntax: str = "auto") -> None:
        self.tokenizer, self.source = tokenizer, "\n".join(tokenizer.templates.values())
        self.with_tools = find_capabilities(tokenizer.render_chat, [SAMPLE_TOOL])
        self.without_tools = find_capabilities(tokenizer.render_chat, None)
        self.efforts = Efforts(self._render_question)
        shown = self.with_tools.syntax or self._asked_for()
        self.syntax = CALL_SYNTAXES.get(call_syntax) or shown or CALL_SYNTAXES["plain"]
        self.lists_tools = self.with_tools.lists_tools and (shown == self.syntax or call_syntax != "auto")
        spelled = (one for one in REASONING_SYNTAXES.values() if one.opener in self.source or one.closer in self.source)
        self.reasoning = next(spelled, None) if reasoning_syntax == "auto" else REASONING_SYNTAXES.get(reasoning_syntax)
        self.answer_tags = ANSWER_TAGS if all(tag in self.source for tag in ANSWER_TAGS) else None
        self.channels = self.syntax == harmony.CALLS or self.reasoning == harmony.REASONING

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

    def render(self, messages: list[Message], tools: list[Tool], **variables: Any) -> str:
        """Fit a chat to the template and render it, for `quoting.encode`. `variables` are `Tokenizer.render_chat`'s.

        The capabilities come from samples. If the template still refuses this chat, or drops a part of it, the chat
        is rendered as plain turns of the user and the assistant.
        """
        if not messages:
            raise ChatError("A chat needs at least one message.")
        if variables.get("continue_final_message") and messages[-1].get("tool_calls"):
            raise ChatError("The last message has tool calls, so its text cannot be continued.")
        with time_limit():
            turns = list(map(self._quoted, read_history(messages)))
            tools = self.quoting.quoted(tools)
            variables = {
                name: value if name.endswith("_token") else self.quoting.quoted(value)
                for name, value in variables.items()
            }
            takes = self._capabilities(has_tools=bool(tools))
            try:
                return self._render(turns, tools, takes, variables)
            except TooCostly:
                raise
            except ChatError:
                return self._render(turns, tools, takes.plainest(), variables)

    def _capabilities(self, has_tools: bool) -> Capabilities:
        takes = self.with_tools if has_tools and self.lists_tools else self.without_tools
        # A template that prints any role takes results too, but its model may never have seen one.
        knows_results = self.lists_tools or takes.syntax is not None
        return takes if knows_results else replace(takes, results=False)

    def _render(self, turns: list[Turn], tools: list[Tool], takes: Capabilities, variables: dict[str, Any]) -> str:
        if tools and takes.lists_tools:
            tools = fit_tools(tools, lambda some: self._render_question(tools=some))
        elif tools:
            turns = list_tools_in_system_turn(turns, tools, self.syntax)
            tools = []
        opens_answer = variables.get("add_generation_prompt", True) and not variables.get("continue_final_message")
        turns = fit_history(turns, takes, self.syntax, opens_answer)
        render = partial(self.tokenizer.render_chat, **variables)
        outline, _ = locate_turns(partial(render, tools=[SAMPLE_TOOL] if tools else None), turns, takes)
        if tools and PURPOSE not in outline:
            raise ChatError("The model's chat template leaves out the tools.")
        return render_turns(partial(render, tools=tools or None), turns, takes)

    def _render_question(self, **variables: Any) -> str:
        render = partial(self.tokenizer.render_chat, **variables)
        return render_turns(render, [Turn(USER, "Why?")], self.without_tools)

    def encode_answer(self, text: str) -> list[int]:
        """As it would stand in an assistant's message."""
        return self.tokenizer.encode_sequel(self.quoting.quoted(text, but=self.structure), self.quoting.encode)

    def form(self, prompt: str, tools: Mapping[str, Schema], free_text: bool, continues: bool = False) -> AnswerFormat:
        form = partial(AnswerFormat, syntax=self.syntax if tools else None, tools=tools, free_text=free_text)
        if free_text:
            form = partial(form, answer_tags=self.answer_tags)
        if self.channels:
            thinking = continues and prompt.rpartition(harmony.CHANNEL)[2].startswith("analysis")
            return form(reasoning=harmony.REASONING, thinking=thinking, channels=True, continues=continues)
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
        trusted = (one for one in hinted if not (self.with_tools.unknown_syntax and one == CALL_SYNTAXES["hermes"]))
        return next(trusted, None) if self.with_tools.lists_tools else None

    def _quoted(self, turn: Turn) -> Turn:
        quoted = self.quoting.quoted
        calls = tuple(
            replace(call, id=quoted(call.id), name=quoted(call.name), arguments=quoted(call.arguments))
            for call in turn.calls
        )
        return replace(
            turn,
            content=quoted(turn.content, but=self.structure if turn.role in (SYSTEM, ASSISTANT) else ()),
            reasoning=quoted(turn.reasoning),
            calls=calls,
            name=quoted(turn.name),
            call_id=quoted(turn.call_id),
        )
