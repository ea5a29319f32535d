"""How each family writes its tool calls and its reasoning.

An answer's calls are `opener`, `first`, a name, `between`, the arguments, and then either `next` and another name, or
`last`. Each space and line break in those parts may be left out, as one family's templates differ in them.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from latentserve.model.grammar.notation import JSON, Notation

ANYTHING = "(?s:.*)"
BARE_TAG = "<|python_tag|>"  # which may come before a bare call
SPACE = r"[ \t\r\n]{0,40}"
NAME = r'[^\s"\\<\[\x00-\x1f][^"\\<\[\x00-\x1f]*'  # what no syntax could mistake for the name's end


@dataclass(frozen=True)
class Tags:
    """An argument is `key`, its key, `value`, its value and `end`. A string stands bare, and other values are JSON."""

    key: str
    value: str
    end: str
    not_string: str | None = None  # in the place of `value`. Without it, the tool's schema must tell.
    pythons_too: bool = False  # a whole value may be True, False or None
    opener = "<"

    def write(self, arguments: Mapping[str, Any]) -> str:
        def heading(value: Any) -> str:
            return self.value if isinstance(value, str) else self.not_string or self.value

        return "".join(f"{self.key}{key}{heading(own)}{as_text(own)}{self.end}\n" for key, own in arguments.items())


@dataclass(frozen=True)
class CallSyntax:
    opener: str
    first: str
    between: str
    next: str
    last: str
    bare: bool = False  # a call is plain JSON, so it is one only if it opens the answer and names a tool
    arguments: Notation | Tags = JSON
    numbered: bool = False  # a name is followed by a colon and a number, and with `functions.` is the call's id
    after_name: str = ""  # patterns for an id that the model may add
    after_arguments: str = ""
    hints: tuple[str, ...] = ()  # by which a template that writes no calls asks for these
    content_before: str = "{}"  # how an answer's text stands before the opener

    @property
    def openers(self) -> tuple[str, ...]:
        """Once one is written, a call may be under way."""
        return ('"parameters"', '"arguments"') if self.bare else (self.opener,)

    @property
    def parts(self) -> tuple[str, ...]:
        inner = [own for own in vars(self.arguments).values() if isinstance(own, str)]
        between_calls = self.opener, self.first, self.between, self.next, self.last
        return *between_calls, *inner, self.after_name.replace("\\", ""), BARE_TAG * self.bare

    def write(self, calls: Iterable[tuple[str, Any]]) -> str:
        """From each call's name and arguments."""
        written = (
            name + f":{number}" * self.numbered + self.between + self._arguments(arguments)
            for number, (name, arguments) in enumerate(calls)
        )
        return self.opener + self.first + self.next.join(written) + self.last

    def _arguments(self, arguments: Any) -> str:
        if not isinstance(arguments, Mapping):
            return as_text(arguments)
        if isinstance(self.arguments, Tags):
            return self.arguments.write(arguments)
        return self.arguments.write(arguments, outermost=True)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def literal(text: str) -> str:
    """A pattern for the text, which Python and llguidance read alike."""
    return re.sub(r"[\\.+*?()|\[\]{}^$/]", r"\\\g<0>", text).replace("\n", r"\n")


def pattern(part: str) -> str:
    """The same, with each space and line break optional."""
    return "".join(literal(character) + "?" * character.isspace() for character in part)


def heading_pattern(part: str) -> str:
    """The same again, for what a bare value follows. A space at its end must be there, or it would be the value's."""
    return pattern(part.rstrip()) + literal(part[len(part.rstrip()) :])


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

_DSML = "\uff5cDSML\uff5c"
_INVOKE, _KIMIS_CALL = f'\n<{_DSML}invoke name="', "<|tool_call_begin|>functions."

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
        arguments=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"),
    ),
    "qwen3_coder": CallSyntax(
        "<tool_call>",
        "\n<function=",
        ">\n",
        "</function>\n</tool_call>\n<tool_call>\n<function=",
        "</function>\n</tool_call>",
        arguments=Tags("<parameter=", ">\n", "\n</parameter>", pythons_too=True),
    ),
    "deepseek_v32": CallSyntax(
        f"<{_DSML}function_calls>",
        _INVOKE,
        '">\n',
        f"</{_DSML}invoke>{_INVOKE}",
        f"</{_DSML}invoke>\n</{_DSML}function_calls>",
        arguments=Tags(f'<{_DSML}parameter name="', '" string="true">', f"</{_DSML}parameter>", '" string="false">'),
    ),
    "kimi_k2": CallSyntax(
        "<|tool_calls_section_begin|>",
        _KIMIS_CALL,
        "<|tool_call_argument_begin|>",
        f"<|tool_call_end|>{_KIMIS_CALL}",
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
    # Harmony's. An answer in it is read by channels.py, and has one call at most.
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
    opener: str
    closer: str


ANSWER_TAGS = "<response>", "</response>"  # which Granite 3.3 is asked to put around what follows its reasoning
_THINK = ReasoningSyntax("<think>", "</think>")
REASONING_SYNTAXES = {
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "qwen3", "glm45", "kimi_k2"), _THINK),
    "mistral": ReasoningSyntax("[THINK]", "[/THINK]"),
    "gemma4": ReasoningSyntax("<|channel>thought", "<channel|>"),
    "granite": ReasoningSyntax("Here is my thought process:", "Here is my response:"),
    "openai_gptoss": ReasoningSyntax("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
}
