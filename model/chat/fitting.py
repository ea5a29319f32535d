"""Fitting any history and any tools to a template's capabilities, with the fewest changes and no text lost.

How a turn is changed depends only on the turns before it. So when a history grows, its earlier turns keep their
tokens, and the prefix cache still has them.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any

from latentserve.model.chat.capabilities import Capabilities
from latentserve.model.chat.history import ASSISTANT, SYSTEM, TOOL, USER, Turn, result_of
from latentserve.model.chat.syntaxes import CallSyntax, as_text
from latentserve.model.chat.template import ChatError, TooCostly

Tool = dict[str, Any]  # as OpenAI's chats give one

TOOLS_TEXT = """You have these tools:
{tools}

To use a tool, answer with a call in exactly this form, and nothing else:
{example}
If no tool is needed, answer in plain words."""
SCHEMA_TEXT = "Its arguments follow this JSON schema: {schema}"
NO_RESULT = "This call has no result."
RESULT_TEXT = "Result of {name}: {content}"
# Without this line a small model repeats its call. Telling it not to repeat the call makes that more likely.
AFTER_RESULTS = "Unless you need another tool, write the answer to my question in plain sentences."


def fit_history(turns: list[Turn], caps: Capabilities, syntax: CallSyntax, add_generation_prompt: bool) -> list[Turn]:
    """Return turns that a template with these capabilities renders whole.

    `syntax` is for calls that must become text. With `add_generation_prompt`, a new answer follows the last turn.
    """
    turns = list(_fit_tool_use(turns, caps, add_generation_prompt))
    if not caps.calls:
        turns = [_calls_as_text(turn, syntax) for turn in turns]
    turns = _fit_system_turns(turns, caps)
    turns = list(_insert_empty_turns(turns, caps, add_generation_prompt))
    turns = list(_merge_repeated_roles(turns, caps))
    if caps.calls and caps.calls.content == "own turn":
        turns = list(_separate_content_from_calls(turns))
    return turns


def _fit_tool_use(turns: list[Turn], caps: Capabilities, add_generation_prompt: bool) -> Iterator[Turn]:
    """Fit the tool calls and their results. Each run of turns with calls is fitted with the results that follow it."""
    call_turns: list[Turn] = []
    previous_role = None
    for (are_results, have_calls), group in groupby(turns, key=lambda turn: (turn.role == TOOL, bool(turn.calls))):
        run = list(group)
        if are_results:
            numbers = {call.number for turn in call_turns for call in turn.calls}
            matched = [result for result in run if result.call_number in numbers]
            orphans = [result for result in run if result.call_number not in numbers]  # they answer no call
            if not caps.results:
                yield from (*call_turns, _results_as_text(run))
            elif orphans and not (caps.stray_results and previous_role in (USER, ASSISTANT)):
                yield from (*_pair_results(call_turns, matched, caps), _results_as_text(orphans))
            else:
                yield from (*_pair_results(call_turns, matched, caps), *orphans)
        elif not have_calls:
            yield from (*_pair_results(call_turns, [], caps), *run)
        call_turns = run if have_calls else []
        previous_role = run[-1].role
    last = list(_pair_results(call_turns, [], caps))
    while last and last[-1].role == TOOL and not add_generation_prompt:
        last.pop()
    yield from last


def _pair_results(call_turns: list[Turn], results: list[Turn], caps: Capabilities) -> Iterator[Turn]:
    """Yield turns with calls and their results. A missing result is filled in if the template needs it."""
    by_number = {result.call_number: result for result in results}
    fills_missing = caps.calls is not None and not caps.calls.unanswered
    # Most templates match results to calls by position, so a gap would shift the later results to the wrong calls.
    last_answered = max((result.call_number or 0 for result in results), default=-1)

    def results_of(turn: Turn) -> Iterator[Turn]:
        for call in turn.calls:
            if fills_missing or call.number <= last_answered:
                yield by_number.get(call.number) or result_of(call, NO_RESULT)

    one_call_per_turn = caps.calls is not None and not caps.calls.several
    if one_call_per_turn:
        call_turns = [single for turn in call_turns for single in _one_call_each(turn)]
    if one_call_per_turn or fills_missing:
        for turn in call_turns:
            yield turn
            yield from results_of(turn)
    else:
        yield from call_turns
        for turn in call_turns:
            yield from results_of(turn)


def _one_call_each(turn: Turn) -> list[Turn]:
    first, *rest = turn.calls
    return [replace(turn, calls=(first,)), *(Turn(ASSISTANT, calls=(call,)) for call in rest)]


def _results_as_text(results: list[Turn]) -> Turn:
    lines = [RESULT_TEXT.format(name=result.name or "the tool", content=result.content) for result in results]
    return Turn(USER, "\n".join([*lines, "", AFTER_RESULTS]))


def _calls_as_text(turn: Turn, syntax: CallSyntax) -> Turn:
    if not turn.calls:
        return turn
    written = syntax.write((call.name, call.arguments) for call in turn.calls)
    return replace(turn, content=f"{turn.content}\n{written}".lstrip(), calls=())


def _fit_system_turns(turns: list[Turn], caps: Capabilities) -> list[Turn]:
    """Turn each system turn that the template would drop, move or refuse into user text in the same place."""
    opening = list(takewhile(lambda turn: turn.role == SYSTEM, turns))
    rest = turns[len(opening) :]
    if opening and not caps.system:
        first_question = rest[:1] if rest and rest[0].role == USER else []
        rest = [replace(_merged(opening + first_question), role=USER), *rest[len(first_question) :]]
        opening = []
    elif opening and not caps.several_systems:
        opening = [_merged(opening)]

    fitted = opening
    previous_role = None  # of the latest turn that is not the system's
    for turn in rest:
        is_misplaced = turn.role == SYSTEM and previous_role not in caps.system_after
        fitted.append(replace(turn, role=USER) if is_misplaced else turn)
        if fitted[-1].role != SYSTEM:
            previous_role = fitted[-1].role
    return fitted


def _insert_empty_turns(turns: list[Turn], caps: Capabilities, add_generation_prompt: bool) -> Iterator[Turn]:
    """Put an empty turn between two roles that the template does not take side by side."""
    opening = list(takewhile(lambda turn: turn.role == SYSTEM, turns))
    rest = turns[len(opening) :]
    yield from opening
    assistant_may_open = caps.assistant_after_system if opening else caps.assistant_first
    if rest and rest[0].role == ASSISTANT and not assistant_may_open:
        rest.insert(0, Turn(USER))
    if not caps.no_user and all(turn.role != USER for turn in rest):
        rest.insert(
            len(rest) if add_generation_prompt else 0, Turn(USER)
        )  # at the end, it leaves the earlier turns alone
    previous_role = None
    for turn in rest:
        if (previous_role, turn.role) == (TOOL, USER) and not caps.user_after_result:
            yield Turn(ASSISTANT)
        yield turn
        previous_role = turn.role


def _merge_repeated_roles(turns: list[Turn], caps: Capabilities) -> Iterator[Turn]:
    for role, run in groupby(turns, key=lambda turn: turn.role):
        if role in (SYSTEM, TOOL) or role in caps.repeated_roles:
            yield from run
            continue
        pending = []
        for turn in run:
            pending.append(turn)
            if turn.calls:  # text that follows calls cannot join their turn, where it would come before them
                yield _merged(pending)
                pending = []
        if pending:
            yield _merged(pending)


def _merged(turns: list[Turn]) -> Turn:
    """Join turns of which only the last may have calls."""
    content = _paragraphs(turn.content for turn in turns)
    reasoning = _paragraphs(turn.reasoning for turn in turns)
    return replace(turns[0], content=content, reasoning=reasoning, calls=turns[-1].calls)


def _paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _separate_content_from_calls(turns: list[Turn]) -> Iterator[Turn]:
    for turn in turns:
        if turn.calls and turn.content:
            yield replace(turn, calls=())
            yield Turn(ASSISTANT, calls=turn.calls)
        else:
            yield turn


# Tools go through the template if it lists them, and otherwise into the system's text.


def list_tools_in_system_turn(turns: list[Turn], tools: list[Tool], syntax: CallSyntax) -> list[Turn]:
    """Describe the tools in the first system turn, for a template that cannot list them."""
    example = syntax.write([("tool_name", {"argument": "value"})])
    text = TOOLS_TEXT.format(tools=as_text(tools), example=example)
    first, *rest = turns
    if first.role == SYSTEM:
        return [replace(first, content=f"{first.content}\n\n{text}"), *rest]
    return [Turn(SYSTEM, text), *turns]


def fit_tools(tools: list[Tool], render: Callable[[list[Tool]], object]) -> list[Tool]:
    """Simplify each tool that the template fails on, until it does not. `render` renders a list of tools.

    Templates that rewrite a schema, as into TypeScript, expect less than JSON Schema allows.
    """

    def renders(some: list[Tool]) -> bool:
        try:
            render(some)
        except TooCostly:
            raise
        except ChatError:
            return False
        return True

    def fitted(tool: Tool) -> Tool:
        function = tool["function"]
        for simplify in (_with_description, _with_defaults_as_text, _with_schema_in_description):
            if renders([tool | {"function": function}]):
                break
            function = simplify(tool["function"])
        return tool | {"function": function}

    return tools if renders(tools) else list(map(fitted, tools))


def _with_description(function: dict[str, Any]) -> dict[str, Any]:
    return {"description": ""} | function


def _with_defaults_as_text(function: dict[str, Any]) -> dict[str, Any]:
    """Make the default of each `enum` or `oneOf` a string, because a template may concatenate it with text."""

    def converted(schema: Any) -> Any:
        if isinstance(schema, list):
            return list(map(converted, schema))
        if not isinstance(schema, dict):
            return schema
        schema = {keyword: converted(value) for keyword, value in schema.items()}
        is_choice = isinstance(schema.get("enum") or schema.get("oneOf"), list)
        return schema | {"default": as_text(schema["default"])} if is_choice and "default" in schema else schema

    return converted(_with_description(function))


def _with_schema_in_description(function: dict[str, Any]) -> dict[str, Any]:
    schema = SCHEMA_TEXT.format(schema=as_text(function.get("parameters", {})))
    description = f"{function.get('description', '')}\n{schema}".lstrip()
    return function | {"description": description, "parameters": {"type": "object", "properties": {}}}
