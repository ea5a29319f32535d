"""The grammar of an answer with reasoning and calls, in llguidance's Lark. It allows only what `Reader` can read."""

from collections.abc import Collection, Mapping

from latentserve.model.chat import harmony
from latentserve.model.chat.arguments import AN_OBJECT
from latentserve.model.chat.reader import AnswerFormat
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
from latentserve.model.grammar.characters import bare, in_json
from latentserve.model.grammar.custom_lark import spelled, whole_match
from latentserve.model.grammar.errors import SchemaError
from latentserve.model.grammar.json_rules import CALL, Key, Members, Values
from latentserve.model.grammar.rules import Rules, Spelling
from latentserve.model.grammar.schema import Branch, Document, Schema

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


def answer_rules(form: AnswerFormat, content: str | None, arguments: Mapping[str, str], several: bool) -> str:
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


def _channel_rules(form: AnswerFormat, content: str | None, arguments: Mapping[str, str]) -> str:
    """Messages that the model sends to itself or says in passing, and then the answer or one call."""
    channel, message, kind = map(literal, (harmony.CHANNEL, harmony.MESSAGE, harmony.CONSTRAIN))
    ending, as_json = f"{ANYTHING}{literal(harmony.END)}", f"(?: ?(?:{kind})? ?json)?{message}"
    ways = [f"/{channel}final{as_json}/ ({content})"] if content else []
    for name, own in arguments.items():
        recipient = literal(harmony.RECIPIENT + name)
        ways.append(f"/({recipient}{channel}commentary|{channel}(commentary|analysis){recipient}){as_json}/ {own}")
    start = f"(aside again)* ({' | '.join(ways)})"
    if form.continues:
        start = f"rest again {start}" if form.thinking or not content else content
    return "\n".join(
        [
            f"start: {start}",
            f"aside[lazy]: /{channel}(analysis{'|commentary' * form.free_text}){message}{ending}/",
            f"rest[lazy]: /{ending}/",
            f"again: /{literal(harmony.START)}/",
        ]
    )


def _marked_opening(syntax: CallSyntax, form: AnswerFormat) -> list[str]:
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


class TaggedRules:
    def __init__(self, rules: Rules, document: Document, tags: Tags) -> None:
        self.rules, self.document, self.tags, self.end = rules, document, tags, literal(tags.end)
        self.holds_end = f"{ANYTHING}{self.end}{ANYTHING}"
        self.spelling, self.json = Spelling(rules, bare), Values(rules, document, CALL, barred=self.holds_end)

    def rule(self, objects: list[Branch], closer: str) -> str | None:
        if not self.tags.not_string:
            self._check_readable(objects)
        members = Members(self.document, self.spelling, self._argument, "", f"/{literal(closer)}/", ordered=False)
        ways = list(filter(None, map(members.rule, objects)))
        return self.rules.rule(" | ".join(ways)) if ways else None

    def _check_readable(self, objects: list[Branch]) -> None:
        """A reader does not know which of several objects a call is, so `1` must be a string in all or in none."""
        for name in {name for one in objects[1:] and objects for named in one.all("properties") for name in named}:
            kinds = (
                {kind for way in self.document.branches(*one.member(name)) for kind in way.kinds} for one in objects
            )
            if len(distinct := {frozenset(own) for own in kinds if own}) > 1 and any(
                "string" in own for own in distinct
            ):
                self.document.lacks(f"alternatives that disagree on whether {name!a} is a string")

    def _argument(self, key: Key, schemas: tuple[Schema, ...]) -> str | None:
        tags, branches = self.tags, self.document.branches(*schemas)
        compounds = [compound for branch in branches for compound in self.json.compounds(branch)]
        scalars = [scalar for branch in branches for scalar in self.json.scalars(branch, tags.pythons_too)]
        if tags.not_string:
            ways = {
                tags.value: self._ways(self._strings(branches, []), []),
                tags.not_string: self._ways(scalars, compounds),
            }
        else:
            ways = {tags.value: self._ways(scalars + self._strings(branches, compounds), compounds)}
        endings = "|".join(map(heading_pattern, ways))
        name = f"({key.allowed}) & ~/{ANYTHING}({endings}){ANYTHING}/" + f" & ~({key.excluded})" * bool(key.excluded)
        headed = [
            self.rules.terminal(f"/{pattern(tags.key)}/ ({name}) /{heading_pattern(ending)}/") + f" ({' | '.join(own)})"
            for ending, own in ways.items()
            if own
        ]
        return rf"({' | '.join(headed)}) /\n/?" if headed else None

    def _strings(self, branches: list[Branch], compounds: list[tuple[str, str]]) -> list[str]:
        """The lexer does not go back, so a value's first character must tell a free string from a list or the like."""
        lookalike = rf"/\s*({'|'.join(first for first, _ in compounds)}){ANYTHING}/"
        exact, texts = self.document.strict and all(branch.parts for branch in branches), []
        for branch in branches:
            if (text := self.spelling.strings(branch)) and compounds and branch.listed is None:
                text = f"{text} & ~{lookalike}" if exact else f"{text} | {lookalike}"
            texts += [text] if text else []
        return texts

    def _ways(self, texts: list[str], compounds: list[tuple[str, str]]) -> list[str]:
        ways = [f"{rule} /{self.end}/" for _, rule in compounds]
        if texts:
            whole = self.rules.terminal(f"(({' | '.join(texts)}) & ~/{self.holds_end}/) /{self.end}/")
            ways.append(self.rules.rule(whole, "[lazy]"))
        return ways
