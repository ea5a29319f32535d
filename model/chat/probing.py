"""Finding a chat template's capabilities, by rendering sample histories and reading what comes out.

A sample is spelled with a letter for each turn:

    S system    U user    A assistant    T a tool's result
    C a call    D two calls    R a call with reasoning and text before it    X a call that was cut short
"""

import json
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from typing import Any

from latentserve.model.chat import harmony
from latentserve.model.chat.capabilities import THINKING_PART, CallCapabilities, Capabilities, ImageTokens
from latentserve.model.chat.history import ASSISTANT, SYSTEM, TOOL, USER, Turn, image_tag, read_history
from latentserve.model.chat.parser import AnswerFormat
from latentserve.model.chat.rendering import RenderChat, locate_turns, render_turns
from latentserve.model.chat.syntaxes import CALL_SYNTAXES, CallSyntax
from latentserve.model.chat.template import ChatError, Message

TOOL_NAME = "sample_tool"
PURPOSE = "sample_purpose"
REASONING = "sample_reasoning"
SCHEMA = {"type": "object", "properties": {"word": {"type": "string", "description": "A word"}}, "required": ["word"]}
SAMPLE_TOOL = {"type": "function", "function": {"name": TOOL_NAME, "description": PURPOSE, "parameters": SCHEMA}}
ARGUMENTS = {"word": "sample_word"}
CALL = {"id": "call_with_a_long_id", "function": {"name": TOOL_NAME, "arguments": ARGUMENTS}}
MESSAGES: dict[str, Message] = {
    "S": {"role": SYSTEM, "content": "sample_rule"},
    "U": {"role": USER, "content": "sample_question"},
    "A": {"role": ASSISTANT, "content": "sample_answer"},
    "T": {"role": TOOL, "content": "sample_result"},
    "C": {"role": ASSISTANT, "tool_calls": [CALL]},
    "D": {"role": ASSISTANT, "tool_calls": [CALL, CALL | {"id": "another_call"}]},
    "R": {"role": ASSISTANT, "content": "sample_remark", "reasoning_content": REASONING, "tool_calls": [CALL]},
    "X": {"role": ASSISTANT, "tool_calls": [{"function": {"name": TOOL_NAME, "arguments": '{"word":'}}]},
}
REASONING_FIELDS = "reasoning_content", "thinking", "reasoning", THINKING_PART
THINKING_ON = {"enable_thinking": True, "thinking": True}
TAG_STARTS = "<[|\uff5c \n"  # characters that two different tags may both start with


def find_capabilities(
    render: RenderChat, tools: list[dict[str, Any]] | None, image_tokens: ImageTokens | None = None
) -> Capabilities:
    """Probe a template. It may render a history differently when given tools, so `tools` is `[SAMPLE_TOOL]` or None."""
    probe = _Probe(partial(render, tools=tools))
    probe.find_content_type()
    probe.find_delimiters()
    probe.find_call_syntax()
    probe.find_results()
    probe.find_reasoning_field()
    probe.find_turn_order()
    probe.find_call_limits()
    probe.find_system_turns()
    probe.find_empty_content()
    probe.find_tool_list()
    if image_tokens:
        probe.find_image_roles(image_tokens)
    return probe.found


class _Probe:
    """Probes one template. Each `find_` method adds to `found`, and renders its samples with what was found before."""

    def __init__(self, render: RenderChat) -> None:
        self.render = render
        self.found = Capabilities()
        # The text that a well-formed prompt has around its turns. Each is empty if the template has none.
        self.generation_prompt = ""
        self.assistant_header = ""
        self.end_of_turn = ""
        self.end_of_results = ""

    def find_content_type(self) -> None:
        as_parts = replace(self.found, content_as_parts=True)
        if not self._gaps("UAU") and self._gaps("UAU", as_parts):
            self.found = as_parts

    def find_delimiters(self) -> None:
        gaps = self._gaps("UAU")
        if not gaps:
            return
        _, before_answer, after_answer, ending = gaps
        closing = common_prefix(ending, self._ending("UAU"))
        self.generation_prompt = ending[len(closing) :]
        self.assistant_header = _first_line(common_prefix(before_answer, ending)[len(closing) :])
        self.end_of_turn = _first_line(common_prefix(before_answer, after_answer))

    def find_call_syntax(self) -> None:
        for ids, as_text, no_content in product(("short", "numbered"), (False, True), ("", None)):
            calls = CallCapabilities(as_text, no_content, ids)  # type: ignore[arg-type]
            text = self._text("UCT", replace(self.found, calls=calls)).rpartition("sample_question")[2]
            if "sample_word" in text:
                self.found = replace(self.found, unknown_syntax=True)
            syntax = next((syntax for syntax in CALL_SYNTAXES.values() if _reads_sample_call(syntax, text)), None)
            if syntax and "sample_result" in text:
                self.found = replace(self.found, syntax=syntax, unknown_syntax=False)
                self._adopt_calls_if_each_has_opener(
                    replace(calls, ids="numbered") if syntax.numbered else calls, syntax
                )
                return

    def _adopt_calls_if_each_has_opener(self, calls: CallCapabilities, syntax: CallSyntax) -> None:
        """Adopt `calls` if every call gets its opener. Some templates write one only for a history's first call."""
        trial = replace(self.found, calls=calls)
        openers = self._text("UCTAUCTCT", trial).count(syntax.opener) - self._text("UAU").count(syntax.opener)
        if openers >= 3:
            self.found = trial

    def find_results(self) -> None:
        gaps = self._gaps("UCTAU")
        if not gaps:
            return
        if not self.found.calls and self._text("UAT") == self._text_with_result_as_user():
            return  # the template writes a tool result exactly as it writes a user turn
        self.end_of_results = _last_tag(common_prefix(gaps[3], self._ending("UCT")))
        self.found = replace(
            self.found,
            results=True,
            stray_results=self._accepts("UT", "UTTAU", "UATAU", "UCTTAU"),
            user_after_result=self._accepts("UCTU", "UCTUCTAU"),
        )

    def _text_with_result_as_user(self) -> str:
        *turns, result = self._turns("UAT", self.found)
        return self._rendered([*turns, Turn(USER, result.content)], self.found)

    def find_reasoning_field(self) -> None:
        """Find the field that reasoning is rendered from. If none is, use `reasoning_content` unless it is refused."""
        turns = self._turns("UCT" if self.found.results else "UA", self.found)
        turns[1] = replace(turns[1], reasoning=REASONING)
        texts = {
            field: self._rendered(turns, replace(self.found, reasoning_field=field), **THINKING_ON)
            for field in REASONING_FIELDS
        }
        # A template that reads no parts may print the list of them, with its types.
        shown = [field for field, text in texts.items() if REASONING in text and not _prints_parts(text)]
        usual = REASONING_FIELDS[0] if texts[REASONING_FIELDS[0]] else None
        self.found = replace(self.found, reasoning_field=shown[0] if shown else usual)

    def find_turn_order(self) -> None:
        repeats = {USER: ["UU", "UUAU", "UAUU"], ASSISTANT: ["UAAU", "UAA"]}
        if self.found.calls:
            repeats[ASSISTANT] += ["UACTAU", "UCTACT"]
        repeated = frozenset(role for role, samples in repeats.items() if self._accepts(*samples))
        self.found = replace(self.found, repeated_roles=repeated, assistant_first=self._accepts("AU", "AUAU"))

    def find_call_limits(self) -> None:
        if not (calls := self.found.calls):
            return
        if calls.ids == "short" and self._accepts_with(replace(calls, ids="any"), "UCT"):
            calls = replace(calls, ids="any")
        several = self._accepts_with(calls, "UDTT", "UDTTAU")
        unanswered = ["UC", "UCU", "UCAU", "UCCTT", *(["UDT", "UDTAU"] if several else [])]
        calls = replace(
            calls,
            several=several,
            unanswered=self._accepts_with(calls, *unanswered),
            unparsed_arguments=self._accepts_with(replace(calls, unparsed_arguments=True), "UXT"),
        )
        self.found = replace(self.found, calls=self._with_place_for_content(calls))

    def _with_place_for_content(self, calls: CallCapabilities) -> CallCapabilities | None:
        """Find where text beside calls can go. Returns None if it has no place, so the calls too must become text."""
        assert self.found.syntax
        samples = "URT", "URTRTAU"
        if self._accepts_with(calls, *samples):
            return calls
        inserted = replace(calls, content="inserted")
        if not self.found.syntax.bare and self._accepts_with(inserted, *samples):  # a bare call must open its turn
            return inserted
        return replace(calls, content="own turn") if ASSISTANT in self.found.repeated_roles else None

    def find_system_turns(self) -> None:
        system = self._accepts("SU", "SUA", "SUAU")
        # A template may take the turn after the first for the user's, whatever its role.
        several = system and self._accepts("SSU", "SSSUAU") and self._gaps("SSU")[1] != self._gaps("SU")[1]
        histories = {USER: "U", ASSISTANT: "UA"} | ({TOOL: "UCT"} if self.found.results else {})
        after = frozenset(
            role
            for role, history in histories.items()
            if self._accepts(*(history + rest for rest in ("S", "SSU", "SAU")))
        )
        no_user = (not system or self._accepts("S")) and (not self.found.assistant_first or self._accepts("A"))
        self.found = replace(
            self.found,
            system=system,
            several_systems=several,
            system_after=after,
            assistant_after_system=system and self._accepts("SAU"),
            no_user=no_user,
        )

    def find_empty_content(self) -> None:
        sample = "S" * self.found.system + ("UCTAU" if self.found.results else "UAU")
        turns = [replace(turn, content="") for turn in self._turns(sample, self.found)]
        self.found = replace(
            self.found, empty_content=bool(self._rendered(turns, replace(self.found, empty_content=True)))
        )

    def find_tool_list(self) -> None:
        """Find whether the template lists the tools for every history. Some drop them in the middle of a tool loop."""
        samples = ["U", "UA", "UAU", *["SU"] * self.found.system, *["UCT"] * self.found.results]
        if all(PURPOSE in self._text(sample) for sample in samples):
            no_user = self.found.no_user and PURPOSE in self._text("S" if self.found.system else "A")
            self.found = replace(self.found, lists_tools=True, no_user=no_user)

    def find_image_roles(self, tokens: ImageTokens) -> None:
        """Find the roles in which the template writes a placeholder for an image part, and keeps the text beside it."""
        samples = {USER: "U"} | ({TOOL: "UCT"} if self.found.results else {})
        roles = set()
        for role, sample in samples.items():
            trial = replace(self.found, image_roles=frozenset([role]))
            *turns, last = self._turns(sample, trial)
            text = self._rendered([*turns, replace(last, content=image_tag(0) + last.content)], trial)
            if text.count(tokens.placeholder) == 1 and last.content in text:
                roles.add(role)
        self.found = replace(self.found, image_roles=frozenset(roles), image_marker=tokens.marker)

    def _accepts_with(self, calls: CallCapabilities, *samples: str) -> bool:
        trial = replace(self.found, calls=calls)
        return all(self._is_well_formed(sample, trial) for sample in samples)

    def _accepts(self, *samples: str) -> bool:
        """Return whether every sample renders well under the capabilities that have been found so far."""
        return all(self._is_well_formed(sample, self.found) for sample in samples)

    def _is_well_formed(self, sample: str, caps: Capabilities) -> bool:
        """Return whether the prompt has every text in order, and each turn is opened and closed as usual.

        `caps` are the capabilities that are assumed while the sample is rendered.
        """
        gaps = self._gaps(sample, caps)
        if not gaps:
            return False
        roles = [None, *(MESSAGES[letter]["role"] for letter in sample), None]
        for (before, after), gap in zip(pairwise(roles), gaps, strict=True):
            needed = []
            if before == TOOL and after != TOOL:
                needed.append(self.end_of_results)
            if after == ASSISTANT and before != TOOL:  # after a result, the assistant's turn may simply go on
                needed.append(self.assistant_header)
            if after in (USER, SYSTEM) and before not in (None, SYSTEM):
                needed.append(self.end_of_turn)
            if after is None and before in (USER, SYSTEM):
                needed.append(self.generation_prompt)
            if not all(text in gap for text in needed):
                return False
        return True

    def _gaps(self, sample: str, caps: Capabilities | None = None, **variables: Any) -> list[str]:
        """Return what the template writes before, between and after the sample's turns, or nothing if it drops one."""
        caps = caps or self.found
        try:
            text, spans = locate_turns(partial(self.render, **variables), self._turns(sample, caps), caps)
        except ChatError:
            return []
        starts = [0, *(span.end for span in spans)]
        ends = [*(span.start for span in spans), len(text)]
        return [text[start:end] for start, end in zip(starts, ends, strict=True)]

    def _ending(self, sample: str) -> str:
        """Return what the template writes after the sample's last text, when no answer is to follow."""
        return "".join(self._gaps(sample, add_generation_prompt=False)[-1:])

    def _text(self, sample: str, caps: Capabilities | None = None) -> str:
        caps = caps or self.found
        return self._rendered(self._turns(sample, caps), caps)

    def _rendered(self, turns: list[Turn], caps: Capabilities, **variables: Any) -> str:
        """Return the prompt, or an empty text if the template refuses the turns."""
        try:
            return render_turns(partial(self.render, **variables), turns, caps)
        except ChatError:
            return ""

    def _turns(self, sample: str, caps: Capabilities) -> list[Turn]:
        turns = read_history([MESSAGES[letter] for letter in sample])
        if caps.calls:
            return turns
        return [Turn(ASSISTANT, "sample_call") if turn.calls else turn for turn in turns]


def common_prefix(first: str, second: str) -> str:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return first[: next(differences, len(second))]


def _first_line(text: str) -> str:
    """Return the first line of a delimiter, without the beginning of a tag that the text ends in."""
    return text.strip().partition("\n")[0].rstrip(TAG_STARTS)


def _last_tag(text: str) -> str:
    return "".join(re.findall(r"<[^<>]+>|\[[^][]+\]", text)[-1:])


def _prints_parts(text: str) -> bool:
    return "'thinking'" in text or '"thinking"' in text


def _reads_sample_call(syntax: CallSyntax, text: str) -> bool:
    """Return whether this syntax's parser reads the sample call back from the rendered text."""
    # Most syntaxes hold JSON that looks like a bare call. Only the key of the arguments tells them apart.
    if syntax.bare and syntax.between not in text:
        return False
    start = text.find(syntax.opener)
    answer_format = AnswerFormat(syntax=syntax, tools={TOOL_NAME: SCHEMA}, harmony=syntax == harmony.CALLS)
    pieces = harmony.parser_for(answer_format).read(text[start:]) if start >= 0 else []
    with suppress(ValueError):
        return len(pieces) > 1 and (pieces[0].text, json.loads(pieces[1].text)) == (TOOL_NAME, ARGUMENTS)
    return False
