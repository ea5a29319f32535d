"""A chat template's capabilities. `probing.py` finds them, and `fitting.py` and `rendering.py` keep within them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from latentserve.model.chat.syntaxes import CallSyntax

# The `reasoning_field` of a template that reads reasoning from a content part of type `thinking`, as Mistral's do.
THINKING_PART = "a part of the content"


class ImageTokens(NamedTuple):
    """The texts by which a model's prompts hold an image."""

    placeholder: str  # what a template writes for an image, and what the image's own tokens then replace
    marker: str  # the placeholder, with any tokens that a template puts around it
    image_token: str  # the token whose embeddings the vision tower's replace


@dataclass(frozen=True)
class CallCapabilities:
    """How a template writes an assistant's past tool calls."""

    arguments_as_text: bool = False
    no_content: str | None = ""  # the content of a turn that has only calls
    ids: Literal["any", "short", "numbered"] = "short"  # `short` is nine characters; `numbered` is functions.NAME:N
    # Where the text beside calls goes: to the template, into the rendered prompt, or into a turn of its own.
    content: Literal["template", "inserted", "own turn"] = "template"
    several: bool = False  # one turn may have several calls
    unanswered: bool = False  # a call need not be followed by its result
    unparsed_arguments: bool = False  # the arguments may be text that is not a JSON object


@dataclass(frozen=True)
class Capabilities:
    """What a chat template accepts. The defaults are what all accept: alternating user and assistant text turns."""

    content_as_parts: bool = False  # it reads only lists of typed parts
    image_roles: frozenset[str] = frozenset()  # the roles whose content may have parts of type `image`
    image_marker: str = ""  # what stands for an image in the text of any other role
    reasoning_field: str | None = None  # the message key that holds reasoning, or `THINKING_PART`
    empty_content: bool = False
    system: bool = False  # the history may start with a system turn
    several_systems: bool = False  # it may start with several
    system_after: frozenset[str] = frozenset()  # the roles after which a system turn stays in its place
    repeated_roles: frozenset[str] = frozenset()  # which of user and assistant may have two turns in a row
    assistant_first: bool = False  # the history may start with an assistant turn
    assistant_after_system: bool = False  # an assistant turn may directly follow the opening system turns
    no_user: bool = False  # the history may have no user turn
    lists_tools: bool = False  # the template writes the tools' definitions into the prompt
    syntax: CallSyntax | None = None  # the syntax in which it writes past calls
    unknown_syntax: bool = False  # it writes them in a syntax that `CALL_SYNTAXES` lacks
    calls: CallCapabilities | None = None  # without these, calls become the assistant's text
    results: bool = False  # without this, results become the user's text
    stray_results: bool = False  # a tool result need not follow its call
    user_after_result: bool = False  # a user turn may directly follow a tool result

    def plainest(self) -> "Capabilities":
        """Return the defaults, which every template accepts, with the content in the form that this one reads."""
        return Capabilities(content_as_parts=self.content_as_parts, image_marker=self.image_marker)
