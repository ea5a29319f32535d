"""A model's chat format: from messages and tools to a prompt, and from that prompt to the format of its answer."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from latentserve.model.chat import harmony
from latentserve.model.chat.capabilities import Capabilities, ImageTokens
from latentserve.model.chat.efforts import Efforts
from latentserve.model.chat.fim import FimFormat
from latentserve.model.chat.fitting import Tool, fit_history, fit_tools, list_tools_in_system_turn
from latentserve.model.chat.history import ASSISTANT, IMAGE_TAG_REGEX, SYSTEM, USER, Turn, read_history, tag_images
from latentserve.model.chat.image_files import ImageFile
from latentserve.model.chat.parser import AnswerFormat
from latentserve.model.chat.probing import PURPOSE, SAMPLE_TOOL, find_capabilities
from latentserve.model.chat.quoting import Quoting
from latentserve.model.chat.rendering import locate_turns, render_turns
from latentserve.model.chat.syntaxes import ANSWER_TAGS, CALL_SYNTAXES, REASONING_SYNTAXES, CallSyntax, ReasoningSyntax
from latentserve.model.chat.template import ChatError, Message, TooCostly, time_limit
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.grammar.schema import Schema

MARKER_STARTS = "<[\uff5c"  # an added token that starts otherwise is taken for a plain word


class RenderedChat(NamedTuple):
    """A chat's prompt as text."""

    text: str  # with one placeholder for each image
    images: list[ImageFile]  # in the order of their placeholders


class ChatFormat:
    """What a model's chat template can take, and how the model writes calls and reasoning, found by probing."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        call_syntax: str = "auto",
        reasoning_syntax: str = "auto",
        image_tokens: ImageTokens | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.image_tokens = image_tokens
        self.template_source = "\n".join(tokenizer.templates.values())
        # A template's capabilities may differ when it is given tools.
        self.with_tools = find_capabilities(tokenizer.render_chat, [SAMPLE_TOOL], image_tokens)
        self.without_tools = find_capabilities(tokenizer.render_chat, None, image_tokens)
        self.efforts = Efforts(self._render_question)
        self.fim = FimFormat.find(tokenizer)

        detected = self.with_tools.syntax or self._hinted_syntax()
        self.syntax = CALL_SYNTAXES.get(call_syntax) or detected or CALL_SYNTAXES["plain"]
        # The template's own list of tools is of use only if we know the syntax that it asks for.
        self.lists_tools = self.with_tools.lists_tools and (detected == self.syntax or call_syntax != "auto")
        is_auto = reasoning_syntax == "auto"
        self.reasoning = self._detect_reasoning() if is_auto else REASONING_SYNTAXES.get(reasoning_syntax)
        self.answer_tags = ANSWER_TAGS if all(tag in self.template_source for tag in ANSWER_TAGS) else None
        self.is_harmony = self.syntax == harmony.CALLS or self.reasoning == harmony.REASONING

        reasoning_markers = (self.reasoning.opener, self.reasoning.closer) if self.reasoning else ()
        syntax_text = "\n".join([*self.syntax.parts, *reasoning_markers])

        added = {text: id for text, id in tokenizer.added_tokens.items() if text.strip()}
        special = {text for text, id in added.items() if id in tokenizer.special_ids}
        in_template = {text for text in added if text[0] in MARKER_STARTS and text in self.template_source}
        # The added tokens of the call and reasoning syntaxes, and their ids. The parser needs them left in the text.
        self.marker_tokens = {
            text: id for text, id in added.items() if text[0] in MARKER_STARTS and text in syntax_text
        }
        for_images = {text for text in added if text in "".join(image_tokens)} if image_tokens else set()
        self.quoting = Quoting(tokenizer, sorted({*special, *in_template, *self.marker_tokens, *for_images}))
        # These tokens are not quoted in system and assistant messages, where their text is meant as the token.
        self.trusted_tokens = {*self.marker_tokens, *(in_template - special - for_images)}

    def __str__(self) -> str:
        calls = next(name for name, syntax in CALL_SYNTAXES.items() if syntax == self.syntax)
        reasoning = next((name for name, syntax in REASONING_SYNTAXES.items() if syntax == self.reasoning), "none")
        return f"tool_call_parser={calls} reasoning_parser={reasoning}"

    def render(self, messages: list[Message], tools: list[Tool], **variables: Any) -> RenderedChat:
        """Fit a chat to the template and render it, for `quoting.encode`. `variables` go to `Tokenizer.render_chat`.

        A message's content is a text, or a list of texts and `ImageFile`s.

        The capabilities come from samples. If the template still refuses this chat, or drops a part of it, the chat
        is rendered as plain turns of the user and the assistant.
        """
        if not messages:
            raise ChatError("A chat needs at least one message.")
        if variables.get("continue_final_message") and messages[-1].get("tool_calls"):
            raise ChatError("The last message has tool calls, so its text cannot be continued.")
        with time_limit():
            messages, images = tag_images(messages)
            turns = list(map(self._quoted, read_history(messages)))
            tools = self.quoting.quoted(tools)
            variables = {
                name: value if name.endswith("_token") else self.quoting.quoted(value)
                for name, value in variables.items()
            }
            capabilities = self._capabilities(has_tools=bool(tools))
            try:
                return self._render(turns, images, tools, capabilities, variables)
            except TooCostly:
                raise
            except ChatError:
                return self._render(turns, images, tools, capabilities.plainest(), variables)

    def _capabilities(self, has_tools: bool) -> Capabilities:
        capabilities = self.with_tools if has_tools and self.lists_tools else self.without_tools
        # A template that prints any role takes results too, but its model may never have seen one.
        knows_results = self.lists_tools or capabilities.syntax is not None
        return capabilities if knows_results else replace(capabilities, results=False)

    def _render(
        self,
        turns: list[Turn],
        images: list[ImageFile],
        tools: list[Tool],
        capabilities: Capabilities,
        variables: dict[str, Any],
    ) -> RenderedChat:
        if tools and capabilities.lists_tools:
            tools = fit_tools(tools, lambda subset: self._render_question(tools=subset))
        elif tools:
            turns = list_tools_in_system_turn(turns, tools, self.syntax)
            tools = []
        continues = variables.get("continue_final_message")
        add_generation_prompt = variables.get("add_generation_prompt", True) and not continues
        turns = fit_history(turns, capabilities, self.syntax, add_generation_prompt)
        render = partial(self.tokenizer.render_chat, **variables)
        marked_prompt, _ = locate_turns(partial(render, tools=[SAMPLE_TOOL] if tools else None), turns, capabilities)
        if tools and PURPOSE not in marked_prompt:
            raise ChatError("The model's chat template leaves out the tools.")
        text = render_turns(partial(render, tools=tools or None), turns, capabilities)
        if not images:
            return RenderedChat(text, [])
        assert self.image_tokens, "only a model with a vision tower is given images"
        # Tool results may have changed places, to follow the order of their calls.
        in_order = [images[int(number)] for turn in turns for number in IMAGE_TAG_REGEX.findall(turn.content)]
        num_placeholders = text.count(self.image_tokens.placeholder)
        if num_placeholders != len(in_order):
            raise ChatError(
                f"The model's chat template writes {num_placeholders} placeholders for {len(in_order)} images."
            )
        return RenderedChat(text, in_order)

    def _render_question(self, **variables: Any) -> str:
        render = partial(self.tokenizer.render_chat, **variables)
        return render_turns(render, [Turn(USER, "Why?")], self.without_tools)

    def encode_answer(self, text: str) -> list[int]:
        """Tokenize a text as it would stand in an assistant's message."""
        return self.tokenizer.encode_continuation(
            self.quoting.quoted(text, keep=self.trusted_tokens), self.quoting.encode
        )

    def answer_format(
        self, prompt: str, tools: Mapping[str, Schema], free_text: bool, continues: bool = False
    ) -> AnswerFormat:
        """Return the format of the answer to a rendered prompt, whose end may have opened or closed the reasoning."""
        answer = AnswerFormat(
            syntax=self.syntax if tools else None,
            tools=tools,
            free_text=free_text,
            answer_tags=self.answer_tags if free_text else None,
        )
        if self.is_harmony:
            thinking = continues and prompt.rpartition(harmony.CHANNEL)[2].startswith("analysis")
            return replace(answer, reasoning=harmony.REASONING, thinking=thinking, harmony=True, continues=continues)
        reasoning = self.reasoning
        if reasoning is None:
            return answer
        if continues:
            thinking = prompt.rfind(reasoning.opener) > prompt.rfind(reasoning.closer)
            return replace(answer, reasoning=reasoning if thinking else None, thinking=thinking)
        ending = prompt[-64:].rstrip()
        is_closed = ending.endswith(reasoning.closer)
        return replace(answer, reasoning=None if is_closed else reasoning, thinking=ending.endswith(reasoning.opener))

    def _detect_reasoning(self) -> ReasoningSyntax | None:
        for syntax in REASONING_SYNTAXES.values():
            if syntax.opener in self.template_source or syntax.closer in self.template_source:
                return syntax
        return None

    def _hinted_syntax(self) -> CallSyntax | None:
        """Guess the call syntax from the template's source, for a template whose rendered calls do not reveal it."""
        if not self.with_tools.lists_tools:
            return None
        for syntax in CALL_SYNTAXES.values():
            if self.with_tools.unknown_syntax and syntax == CALL_SYNTAXES["hermes"]:
                continue  # many other syntaxes share its tag
            if any(hint in self.template_source for hint in syntax.hints):
                return syntax
        return None

    def _quoted(self, turn: Turn) -> Turn:
        quoted = self.quoting.quoted
        calls = tuple(
            replace(call, id=quoted(call.id), name=quoted(call.name), arguments=quoted(call.arguments))
            for call in turn.calls
        )
        return replace(
            turn,
            content=quoted(turn.content, keep=self.trusted_tokens if turn.role in (SYSTEM, ASSISTANT) else ()),
            reasoning=quoted(turn.reasoning),
            calls=calls,
            name=quoted(turn.name),
            call_id=quoted(turn.call_id),
        )
