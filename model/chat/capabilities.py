"""What a chat template takes. `probing.py` finds it out, and `fitting.py` and `rendering.py` keep within it."""

from dataclasses import dataclass
from typing import Literal

from latentserve.model.chat.syntaxes import CallSyntax

THINKING_PART = "a part of the content"  # of type `thinking`, where Mistral's templates read reasoning


@dataclass(frozen=True)
class CallCapabilities:
    """How a template writes an assistant's past tool calls."""

    arguments_as_text: bool = False
    no_content: str | None = ""  # the content of a turn that has only calls
    ids: Literal["any", "short", "numbered"] = "short"  # `short` is nine characters; `numbered` is functions.NAME:N
    # Where the text beside calls goes: to the template, into the rendered prompt, or into a turn of its own.
    content: Literal["template", "spliced", "own turn"] = "template"
    several: bool = False  # calls in one turn
    unanswered: bool = False  # calls whose results do not follow them
    unparsed_arguments: bool = False  # text that is no JSON object


@dataclass(frozen=True)
class Capabilities:
    """The defaults are the least that any chat template takes: texts of the user and the assistant, in turn."""

    content_as_parts: bool = False  # it reads only lists of typed parts
    reasoning_field: str | None = None  # a message's key, or `THINKING_PART`
    empty_content: bool = False
    system: bool = False  # a system turn at the start
    several_systems: bool = False  # at the start
    system_after: frozenset[str] = frozenset()  # the roles after which a system turn stays in its place
    repeated_roles: frozenset[str] = frozenset()  # those of the user and the assistant that may have adjacent turns
    assistant_first: bool = False  # at the very start
    assistant_after_system: bool = False  # before any turn of the user's
    no_user: bool = False  # a history with no user's turn
    lists_tools: bool = False
    syntax: CallSyntax | None = None  # in which it writes past calls
    unknown_syntax: bool = False  # it writes them in a syntax that has no entry
    calls: CallCapabilities | None = None  # without these, calls become the assistant's text
    results: bool = False  # without this, results become the user's text
    stray_results: bool = False  # results that do not follow their calls
    user_after_result: bool = False

    def plainest(self) -> "Capabilities":
        return Capabilities(content_as_parts=self.content_as_parts)
