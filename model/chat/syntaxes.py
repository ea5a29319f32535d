"""How each family writes its tool calls and its reasoning.

An answer's calls are `opener`, `first`, a name, `between`, the arguments, and then either `next` and another name, or
`last`. Each space and line break in those parts may be left out, as one family's templates differ in them.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

ARGUMENT_KEY, ARGUMENT_VALUE, ARGUMENT_END = "<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"
ANYTHING = "(?s:.*)"
BARE_TAG = "<|python_tag|>"  # which may come before a bare call
SPACE = r"[ \t\r\n]{0,40}"
NAME = r'[^\s"\\<\[\x00-\x1f][^"\\<\[\x00-\x1f]*'  # what no syntax could mistake for the name's end


@dataclass(frozen=True)
class CallSyntax:
    opener: str
    first: str
    between: str
    next: str
    last: str
    bare: bool = False  # a call is plain JSON, so it is one only if it opens the answer and names a tool
    tagged: bool = False  # each argument has tags of its own, and is not in a JSON object
    after_name: str = ""  # patterns for an id that the model may add
    after_arguments: str = ""

    @property
    def openers(self) -> tuple[str, ...]:
        """Once one is written, a call may be under way."""
        return ('"parameters"', '"arguments"') if self.bare else (self.opener,)

    @property
    def parts(self) -> tuple[str, ...]:
        tags = (ARGUMENT_KEY, ARGUMENT_VALUE, ARGUMENT_END) if self.tagged else ()
        between_calls = self.opener, self.first, self.between, self.next, self.last
        return *between_calls, *tags, self.after_name.replace("\\", ""), BARE_TAG * self.bare

    def write(self, calls: Iterable[tuple[str, Any]]) -> str:
        """From each call's name and arguments."""
        written = (name + self.between + self._arguments(arguments) for name, arguments in calls)
        return self.opener + self.first + self.next.join(written) + self.last

    def _arguments(self, arguments: Any) -> str:
        if not (self.tagged and isinstance(arguments, Mapping)):
            return as_text(arguments)
        pairs = ((key, as_text(value)) for key, value in arguments.items())
        return "".join(f"{ARGUMENT_KEY}{key}{ARGUMENT_VALUE}{text}{ARGUMENT_END}\n" for key, text in pairs)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def literal(text: str) -> str:
    """A pattern for the text, which Python and llguidance read alike."""
    return re.sub(r"[\\.+*?()|\[\]{}^$/]", r"\\\g<0>", text).replace("\n", r"\n")


def pattern(part: str) -> str:
    """The same, with each space and line break optional."""
    return "".join(literal(character) + "?" * character.isspace() for character in part)


def bare_opening(names: Iterable[str]) -> str:
    """A pattern for a bare call, up to the end of its name, which is its only group."""
    kind = f'(?:"type"{SPACE}:{SPACE}"function"{SPACE},{SPACE})?'
    name = f'"name"{SPACE}:{SPACE}"({"|".join(map(literal, names))})"'
    return rf"{SPACE}(?:{literal(BARE_TAG)}{SPACE})?\{{{SPACE}{kind}{name}"


BARE_MIDDLE = f'{SPACE},{SPACE}"(?:parameters|arguments)"{SPACE}:'  # from there on to its arguments

_NAME, _ARGUMENTS, _ID = '{"name": "', '", "arguments": ', "[a-zA-Z0-9]{9}"
_CALLS, _CALL, _SEPARATOR, _CALL_END, _CALLS_END = (
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)

CALL_SYNTAXES = {
    "hermes": CallSyntax(
        "<tool_call>", f"\n{_NAME}", _ARGUMENTS, f"}}\n</tool_call>\n<tool_call>\n{_NAME}", "}\n</tool_call>"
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
    "glm45": CallSyntax("<tool_call>", "", "\n", "</tool_call>\n<tool_call>", "</tool_call>", tagged=True),
    # SmolLM2's, and what a model is asked for if its template shows no other.
    "plain": CallSyntax("<tool_call>", f"[{_NAME}", _ARGUMENTS, f"}}, {_NAME}", "}]</tool_call>"),
}


@dataclass(frozen=True)
class ReasoningSyntax:
    opener: str
    closer: str


_THINK = ReasoningSyntax("<think>", "</think>")
REASONING_SYNTAXES = {
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "qwen3", "glm45"), _THINK),
    "mistral": ReasoningSyntax("[THINK]", "[/THINK]"),
}
