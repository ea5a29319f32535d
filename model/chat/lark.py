"""The grammar of an answer with reasoning and calls, in llguidance's Lark. It allows only what `Reader` can read."""

from collections.abc import Collection, Mapping

from latentserve.model.chat import channels
from latentserve.model.chat.arguments import AN_OBJECT
from latentserve.model.chat.reader import Form
from latentserve.model.chat.syntaxes import (
    ANYTHING,
    BARE_MIDDLE,
    BARE_TAG,
    SPACE,
    CallSyntax,
    Tags,
    bare_opening,
    heading_pattern,
    literal,
    pattern,
)
from latentserve.model.chat.tagged_rules import TaggedRules
from latentserve.model.schemas.branch import Branch, Schema
from latentserve.model.schemas.characters import bare, in_json
from latentserve.model.schemas.document import Document
from latentserve.model.schemas.errors import SchemaError
from latentserve.model.schemas.given_grammar import spelled, whole_match
from latentserve.model.schemas.rules import Rules, Spelling
from latentserve.model.schemas.values import CALL, Values

FREE_TEXT = f"/{ANYTHING}/"
GAP = r"[ \n]{0,4}"


def arguments_rule(rules: Rules, syntax: CallSyntax, schema: Schema, strict: bool) -> str:
    document = Document(schema, strict=strict)
    if isinstance(form := syntax.arguments, Tags):
        rule = TaggedRules(rules, document, form).rule(_objects(document, schema), _closer(syntax))
    elif form.keywords:
        rule = Values(rules, document, CALL, form).keywords(_objects(document, schema))
    else:
        rule = Values(rules, document, CALL, form).rule(schema, AN_OBJECT)
    if strict and not rule:
        raise SchemaError("fits no object, so the tool could never be called.")
    return rule or arguments_rule(rules, syntax, {}, strict)


def text_rule(rules: Rules, syntax: CallSyntax, key: str, kind: str, definition: str) -> str:
    """For one argument, a string that a grammar of this kind allows: `lark` or `regex`."""
    form, mark = syntax.arguments, "the text"
    if isinstance(form, Tags):
        before, end = pattern(form.key) + literal(key) + heading_pattern(form.value), literal(form.end)
        escapes, after = False, rf"\n?{literal(_closer(syntax))}"
    else:
        opening, closing = form.write({key: mark}, outermost=True).split(mark + form.quote)
        escapes, before, end, after = form.escapes, pattern(opening), literal(form.quote), literal(closing)
    spelling = Spelling(rules, in_json if escapes else bare)
    text = spelled(spelling, definition) if kind == "lark" else whole_match(spelling, definition)
    if not text.isupper():
        return rules.rule(f"/{before}/ {text} /{end}/ /{after}/")
    ended = rules.terminal(f"{text} /{end}/" if escapes else f"({text} & ~/{ANYTHING}{end}{ANYTHING}/) /{end}/")
    return rules.rule(f"/{before}/ {rules.rule(ended, '[lazy]')} /{after}/")


def _objects(document: Document, schema: Schema) -> list[Branch]:
    """For a syntax that takes the arguments one by one."""
    objects = document.branches(schema, AN_OBJECT)
    if any(one.listed is not None for one in objects):
        document.lacks("a list of whole objects as a tool's arguments")
    return objects


def _closer(syntax: CallSyntax) -> str:
    """What the rule for the arguments takes of the text that follows them."""
    return syntax.last.partition("\n")[0] if isinstance(syntax.arguments, Tags) else ""


def without_calls(rules: Rules, syntax: CallSyntax, names: Collection[str]) -> str:
    """A rule for text in which no call opens. A mark is stopped short of its end, or a misspelt one would follow."""
    opening = (
        f"{SPACE}{literal(BARE_TAG)}|{bare_opening(names)}" if syntax.bare else ANYTHING + literal(syntax.opener[:-1])
    )
    return rules.terminal(f"{FREE_TEXT} & ~/({opening}){ANYTHING}/")


def answer_rules(form: Form, content: str | None, arguments: Mapping[str, str], several: bool) -> str:
    """`content` is the rule for an answer that makes no call, if it may. `arguments` has each tool's rule."""
    if form.channels:
        return _channel_rules(form, content, arguments)
    ways, rules = ["content"] if content else [], [f"content: {content}"] if content else []
    more_calls = "(next call)*" if several else ""
    if syntax := form.syntax:
        ways.append(f"opening {more_calls} last")
        headed = (
            f"/{literal(name)}{syntax.after_name}{pattern(syntax.between)}/ {own}" for name, own in arguments.items()
        )
        rules += [
            f"call: {' | '.join(headed)}",
            f"next: {_regex(syntax.after_arguments + pattern(syntax.next.removeprefix(_closer(syntax))))}",
            f"last: {_regex(_last_pattern(syntax))}",
            *(_bare_opening(arguments) if syntax.bare else _marked_opening(syntax, form)),
        ]
    start = "answer"
    if reasoning := form.reasoning:
        gap, space = ("", r"\s*") if form.free_text else (f"/{GAP}/", "")
        start = "reasoned" if form.thinking else "think reasoned | answer"
        reasoned = f"thought {gap} answer"
        rules += [
            f"think[lazy]: /{space}{literal(reasoning.opener)}/",
            f"thought[lazy]: /{ANYTHING}{literal(reasoning.closer)}/",
        ]
        if syntax and form.call_opener:
            # A call's opener ends the reasoning too. The model may still close the reasoning after its calls.
            reasoned += f" | cut_thought {_regex(pattern(syntax.first))} call {more_calls} (last | last_and_closer)"
            rules += [
                f"cut_thought[lazy]: /{ANYTHING}{literal(form.call_opener)}/",
                f"last_and_closer: /{_last_pattern(syntax)}{GAP}{literal(reasoning.closer)}/",
            ]
        rules.append(f"reasoned: {reasoned}")
    return "\n".join([f"start: {start}", f"answer: {' | '.join(ways)}", *rules])


def _last_pattern(syntax: CallSyntax) -> str:
    return syntax.after_arguments + pattern(syntax.last.removeprefix(_closer(syntax)))


def _channel_rules(form: Form, content: str | None, arguments: Mapping[str, str]) -> str:
    """Messages that the model sends to itself or says in passing, and then the answer or one call."""
    channel, message, kind = map(literal, (channels.CHANNEL, channels.MESSAGE, channels.CONSTRAIN))
    ending, as_json = f"{ANYTHING}{literal(channels.END)}", f"(?: ?(?:{kind})? ?json)?{message}"
    ways = [f"/{channel}final{as_json}/ ({content})"] if content else []
    for name, own in arguments.items():
        recipient = literal(channels.RECIPIENT + name)
        ways.append(f"/({recipient}{channel}commentary|{channel}(commentary|analysis){recipient}){as_json}/ {own}")
    start = f"(aside again)* ({' | '.join(ways)})"
    if form.continues:
        start = f"rest again {start}" if form.thinking or not content else content
    return "\n".join(
        [
            f"start: {start}",
            f"aside[lazy]: /{channel}(analysis{'|commentary' * form.free_text}){message}{ending}/",
            f"rest[lazy]: /{ending}/",
            f"again: /{literal(channels.START)}/",
        ]
    )


def _marked_opening(syntax: CallSyntax, form: Form) -> list[str]:
    return [
        f"opening: opener {_regex(pattern(syntax.first))} call",
        f"opener[lazy]: /{ANYTHING * form.free_text}{literal(syntax.opener)}/",
    ]


def _bare_opening(arguments: Mapping[str, str]) -> list[str]:
    """Until a heading is whole, the answer may still be text."""
    ways = (f"heading{index} /{SPACE}/ {own}" for index, own in enumerate(arguments.values()))
    headings = (f"heading{index}[lazy]: /{bare_opening([name])}{BARE_MIDDLE}/" for index, name in enumerate(arguments))
    return [f"opening: {' | '.join(ways)}", *headings]


def _regex(text: str) -> str:
    return f"/{text}/" if text else '""'
