"""How each family writes its tool calls and its reasoning: what `--tool-call-parser` and `--reasoning-parser` choose.

An answer's calls are `opener`, `first`, a name, `between`, the arguments, and then either `next` and another name, or
`last`. Each space and line break in those parts is optional, because templates of one family differ in them.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from latentserve.model.grammar.notation import JSON, Notation

ANYTHING = "(?s:.*)"
BARE_TAG = "<|python_tag|>"  # may come before a *bare* call, which is plain JSON with no marker around it
SPACE = r"[ \t\r\n]{0,40}"
NAME = r'[^\s"\\<\[\x00-\x1f][^"\\<\[\x00-\x1f]*'  # a tool's name, with no character that could end one


@dataclass(frozen=True)
class ArgumentTags:
    """XML-like arguments. Each is written as `key`, its name, `value`, its value, and `end`.

    A string has no quotes or escapes, and any other value is JSON.
    """

    key: str
    value: str
    end: str
    not_string: str | None = None  # replaces `value` before a non-string. Without it, the tool's schema gives the type.
    python_constants: bool = False  # a whole value may be True, False or None
    opener = "<"

    def write(self, arguments: Mapping[str, Any]) -> str:
        def value_tag(value: Any) -> str:
            return self.value if isinstance(value, str) else self.not_string or self.value

        return "".join(
            f"{self.key}{name}{value_tag(value)}{as_text(value)}{self.end}\n" for name, value in arguments.items()
        )


@dataclass(frozen=True)
class CallSyntax:
    """One family's tool calls. The module's docstring says how the first five fields fit together."""

    opener: str
    first: str
    between: str
    next: str
    last: str
    bare: bool = False  # a call is plain JSON, which counts as a call only if it opens the answer and names a tool
    arguments: Notation | ArgumentTags = JSON
    numbered: bool = False  # a call is named by its id, which is `functions.NAME:NUMBER`
    after_name: str = ""  # this and the next are patterns for a call id that the model may add
    after_arguments: str = ""
    hints: tuple[str, ...] = ()  # texts in a template's source that identify this syntax if it renders no past calls
    content_before: str = "{}"  # the format string for an answer's text that comes before the opener

    @property
    def openers(self) -> tuple[str, ...]:
        """The texts after which a call may be under way."""
        return ('"parameters"', '"arguments"') if self.bare else (self.opener,)

    @property
    def parts(self) -> tuple[str, ...]:
        """All the fixed texts of the syntax, in which any of its special tokens can be found."""
        in_arguments = [text for text in vars(self.arguments).values() if isinstance(text, str)]
        around_calls = self.opener, self.first, self.between, self.next, self.last
        return *around_calls, *in_arguments, self.after_name.replace("\\", ""), BARE_TAG if self.bare else ""

    def write(self, calls: Iterable[tuple[str, Any]]) -> str:
        """Write calls, each given as its name and its arguments."""
        written = []
        for number, (name, arguments) in enumerate(calls):
            heading = f"{name}:{number}" if self.numbered else name
            written.append(heading + self.between + self._arguments(arguments))
        return self.opener + self.first + self.next.join(written) + self.last

    def _arguments(self, arguments: Any) -> str:
        if not isinstance(arguments, Mapping):
            return as_text(arguments)
        if isinstance(self.arguments, ArgumentTags):
            return self.arguments.write(arguments)
        return self.arguments.write(arguments, outermost=True)


def as_text(value: Any) -> str:
    """Return a string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def literal(text: str) -> str:
    """Return a pattern for exactly this text, which Python and llguidance read alike."""
    return re.sub(r"[\\.+*?()|\[\]{}^$/]", r"\\\g<0>", text).replace("\n", r"\n")


def loose(text: str) -> str:
    """Return a pattern for the text in which each space and line break is optional."""
    return "".join(literal(character) + ("?" if character.isspace() else "") for character in text)


def value_tag_pattern(text: str) -> str:
    """Return a `loose` pattern for the tag before an unquoted value.

    The tag's trailing whitespace is required, or it could not be told from whitespace that starts the value.
    """
    stripped = text.rstrip()
    return loose(stripped) + literal(text[len(stripped) :])


def bare_opening(names: Iterable[str]) -> str:
    """Return a pattern for a bare call, up to the end of its name, which is its only group."""
    kind = f'(?:"type"{SPACE}:{SPACE}"function"{SPACE},{SPACE})?'
    name = f'"name"{SPACE}:{SPACE}"({"|".join(map(literal, names))})"'
    return rf"{SPACE}(?:{literal(BARE_TAG)}{SPACE})?\{{{SPACE}{kind}{name}"


BARE_MIDDLE = f'{SPACE},{SPACE}"(?:parameters|arguments)"{SPACE}:'  # what lies between a bare call's name and arguments

_NAME = '{"name": "'
_ARGUMENTS = '", "arguments": '
_ID = "[a-zA-Z0-9]{9}"  # Mistral's
# DeepSeek's special tokens.
_CALLS, _CALL, _SEPARATOR, _CALL_END, _CALLS_END = (
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)

_DSML = "\uff5cDSML\uff5c"
_INVOKE = f'\n<{_DSML}invoke name="'
_KIMI_CALL = "<|tool_call_begin|>functions."

CALL_SYNTAXES = {
    "hermes": CallSyntax(
        "<tool_call>",
        f"\n{_NAME}",
        _ARGUMENTS,
        f"}}\n</tool_call>\n<tool_call>\n{_NAME}",
        "}\n</tool_call>",
        hints=("<tool_call>",),
    ),
    "llama3_json": CallSyntax(
        '{"name":', ' "', '", "parameters": ', f"}}; {_NAME}", "}", bare=True, after_arguments=SPACE
    ),
    "mistral": CallSyntax(
        "[TOOL_CALLS]", f" [{_NAME}", _ARGUMENTS, f"}}, {_NAME}", "}]", after_arguments=f'(?:, "id": "{_ID}")?'
    ),
    "mistral_args": CallSyntax("[TOOL_CALLS]", "", "[ARGS]", "[TOOL_CALLS]", "", after_name=rf"(?:\[CALL_ID\]{_ID})?"),
    "deepseek_v3": CallSyntax(
        _CALLS,
        f"{_CALL}function{_SEPARATOR}",
        "\n```json\n",
        f"\n```{_CALL_END}\n{_CALL}function{_SEPARATOR}",
        f"\n```{_CALL_END}{_CALLS_END}",
    ),
    "deepseek_v31": CallSyntax(_CALLS, _CALL, _SEPARATOR, _CALL_END + _CALL, _CALL_END + _CALLS_END),
    "glm45": CallSyntax(
        "<tool_call>",
        "",
        "\n",
        "</tool_call>\n<tool_call>",
        "</tool_call>",
        arguments=ArgumentTags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"),
    ),
    "qwen3_coder": CallSyntax(
        "<tool_call>",
        "\n<function=",
        ">\n",
        "</function>\n</tool_call>\n<tool_call>\n<function=",
        "</function>\n</tool_call>",
        arguments=ArgumentTags("<parameter=", ">\n", "\n</parameter>", python_constants=True),
    ),
    "deepseek_v32": CallSyntax(
        f"<{_DSML}function_calls>",
        _INVOKE,
        '">\n',
        f"</{_DSML}invoke>{_INVOKE}",
        f"</{_DSML}invoke>\n</{_DSML}function_calls>",
        arguments=ArgumentTags(
            f'<{_DSML}parameter name="', '" string="true">', f"</{_DSML}parameter>", '" string="false">'
        ),
    ),
    "kimi_k2": CallSyntax(
        "<|tool_calls_section_begin|>",
        _KIMI_CALL,
        "<|tool_call_argument_begin|>",
        f"<|tool_call_end|>{_KIMI_CALL}",
        "<|tool_call_end|><|tool_calls_section_end|>",
        numbered=True,
        after_name=":[0-9]{1,4}",
        hints=("<|tool_calls_section_begin|>",),
    ),
    "gemma4": CallSyntax(
        "<|tool_call>",
        "call:",
        "",
        "<tool_call|><|tool_call>call:",
        "<tool_call|>",
        arguments=Notation('<|"|>', bare_keys=True),
    ),
    "lfm2": CallSyntax(
        "<|tool_call_start|>",
        "[",
        "",
        ", ",
        "]<|tool_call_end|>",
        arguments=Notation(keywords=True, single_quotes=True),
        hints=("<|tool_list_start|>", "List of tools: ["),
    ),
    "granite": CallSyntax("<|tool_call|>", f"[{_NAME}", _ARGUMENTS, f"}}, {_NAME}", "}]", hints=("<|tool_call|>",)),
    # Harmony's. An answer in it is parsed by harmony.py, and has one call at most.
    "openai": CallSyntax(
        " to=functions.",
        "",
        "<|channel|>commentary <|constrain|>json<|message|>",
        "<|call|><|start|>assistant to=functions.",
        "",
        content_before="<|channel|>commentary<|message|>{}<|end|><|start|>assistant",
    ),
    # SmolLM2's, and what a model is asked for if its template shows no other.
    "plain": CallSyntax("<tool_call>", f"[{_NAME}", _ARGUMENTS, f"}}, {_NAME}", "}]</tool_call>"),
}


@dataclass(frozen=True)
class ReasoningSyntax:
    """The markers around a model's reasoning."""

    opener: str
    closer: str
    # The whitespace that the model writes around its closer. Forced to close without it, a model tends to reason on.
    before_closer: str = ""
    after_closer: str = ""


ANSWER_TAGS = "<response>", "</response>"  # which Granite 3.3 is asked to put around what follows its reasoning
_THINK = ReasoningSyntax("<think>", "</think>", before_closer="\n", after_closer="\n\n")
REASONING_SYNTAXES = {
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "qwen3", "glm45", "kimi_k2"), _THINK),
    "mistral": ReasoningSyntax("[THINK]", "[/THINK]"),
    "gemma4": ReasoningSyntax("<|channel>thought", "<channel|>"),
    "granite": ReasoningSyntax("Here is my thought process:", "Here is my response:"),
    "openai_gptoss": ReasoningSyntax("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
}
