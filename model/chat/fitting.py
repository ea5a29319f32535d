"""Fitting any history to a template's capabilities, with the fewest changes and no text lost.

How a turn is changed depends only on the turns before it. So when a history grows, its earlier turns keep their
tokens, and the prefix cache still has them.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby, takewhile

from latentserve.model.chat.capabilities import Capabilities
from latentserve.model.chat.history import ASSISTANT, SYSTEM, TOOL, USER, Turn, result_of
from latentserve.model.chat.syntaxes import CallSyntax

NO_RESULT = "This call has no result."
RESULT_TEXT = "Result of {name}: {content}"
# Without this line a small model repeats its call. Telling it not to repeat the call makes that more likely.
AFTER_RESULTS = "Unless you need another tool, write the answer to my question in plain sentences."


def fit_history(turns: list[Turn], takes: Capabilities, syntax: CallSyntax, opens_answer: bool) -> list[Turn]:
    """Return turns that a template with the capabilities `takes` renders whole.

    `syntax` is for calls that must become text. `opens_answer` says that a new answer follows the last turn.
    """
    turns = list(_fit_tool_use(turns, takes, opens_answer))
    if not takes.calls:
        turns = [_calls_as_text(turn, syntax) for turn in turns]
    turns = _fit_system_turns(turns, takes)
    turns = list(_insert_empty_turns(turns, takes, opens_answer))
    turns = list(_merge_repeated_roles(turns, takes))
    if takes.calls and takes.calls.content == "own turn":
        turns = list(_separate_content_from_calls(turns))
    return turns


def _fit_tool_use(turns: list[Turn], takes: Capabilities, opens_answer: bool) -> Iterator[Turn]:
    """Fit the tool calls and their results. Each run of turns with calls is fitted with the results that follow it."""
    callers: list[Turn] = []
    previous_role = None
    for (are_results, have_calls), group in groupby(turns, key=lambda turn: (turn.role == TOOL, bool(turn.calls))):
        run = list(group)
        if are_results:
            numbers = {call.number for turn in callers for call in turn.calls}
            answers = [result for result in run if result.call_number in numbers]
            strays = [result for result in run if result.call_number not in numbers]
            if not takes.results:
                yield from (*callers, _results_as_text(run))
            elif strays and not (takes.stray_results and previous_role in (USER, ASSISTANT)):
                yield from (*_pair_results(callers, answers, takes), _results_as_text(strays))
            else:
                yield from (*_pair_results(callers, answers, takes), *strays)
        elif not have_calls:
            yield from (*_pair_results(callers, [], takes), *run)
        callers = run if have_calls else []
        previous_role = run[-1].role
    last = list(_pair_results(callers, [], takes))
    while last and last[-1].role == TOOL and not opens_answer:
        last.pop()
    yield from last


def _pair_results(callers: list[Turn], answers: list[Turn], takes: Capabilities) -> Iterator[Turn]:
    """Yield turns with calls and their results. A missing result is filled in if the template needs it."""
    by_number = {answer.call_number: answer for answer in answers}
    fills_all = takes.calls is not None and not takes.calls.unanswered
    # Most templates match results to calls by position, so a gap would shift the later results to the wrong calls.
    last_answered = max((answer.call_number or 0 for answer in answers), default=-1)

    def results_of(turn: Turn) -> Iterator[Turn]:
        for call in turn.calls:
            if fills_all or call.number <= last_answered:
                yield by_number.get(call.number) or result_of(call, NO_RESULT)

    splits = takes.calls is not None and not takes.calls.several
    if splits:
        callers = [single for turn in callers for single in _one_call_each(turn)]
    if splits or fills_all:
        for turn in callers:
            yield turn
            yield from results_of(turn)
    else:
        yield from callers
        for turn in callers:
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


def _fit_system_turns(turns: list[Turn], takes: Capabilities) -> list[Turn]:
    """Turn each system turn that the template would drop, move or refuse into user text in the same place."""
    opening = list(takewhile(lambda turn: turn.role == SYSTEM, turns))
    rest = turns[len(opening) :]
    if opening and not takes.system:
        first_question = rest[:1] if rest and rest[0].role == USER else []
        rest = [replace(_merged(opening + first_question), role=USER), *rest[len(first_question) :]]
        opening = []
    elif opening and not takes.several_systems:
        opening = [_merged(opening)]

    fitted = opening
    previous_role = None  # of the latest turn that is not the system's
    for turn in rest:
        is_misplaced = turn.role == SYSTEM and previous_role not in takes.system_after
        fitted.append(replace(turn, role=USER) if is_misplaced else turn)
        if fitted[-1].role != SYSTEM:
            previous_role = fitted[-1].role
    return fitted


def _insert_empty_turns(turns: list[Turn], takes: Capabilities, opens_answer: bool) -> Iterator[Turn]:
    """Put an empty turn between two roles that the template does not take side by side."""
    opening = list(takewhile(lambda turn: turn.role == SYSTEM, turns))
    rest = turns[len(opening) :]
    yield from opening
    takes_assistant = takes.assistant_after_system if opening else takes.assistant_first
    if rest and rest[0].role == ASSISTANT and not takes_assistant:
        rest.insert(0, Turn(USER))
    if not takes.no_user and all(turn.role != USER for turn in rest):
        rest.insert(len(rest) if opens_answer else 0, Turn(USER))  # at the end, it leaves the earlier turns alone
    previous_role = None
    for turn in rest:
        if (previous_role, turn.role) == (TOOL, USER) and not takes.user_after_result:
            yield Turn(ASSISTANT)
        yield turn
        previous_role = turn.role


def _merge_repeated_roles(turns: list[Turn], takes: Capabilities) -> Iterator[Turn]:
    for role, run in groupby(turns, key=lambda turn: turn.role):
        if role in (SYSTEM, TOOL) or role in takes.repeated_roles:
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
