"""The Lark grammar of an answer with reasoning and tool calls. It allows only what `AnswerParser` can parse."""

from collections.abc import Collection, Mapping

from latentserve.model.chat import harmony
from latentserve.model.chat.arguments import AN_OBJECT
from latentserve.model.chat.parser import AnswerFormat
from latentserve.model.chat.syntaxes import (
    ANYTHING,
    BARE_MIDDLE,
    BARE_TAG,
    SPACE,
    ArgumentTags,
    CallSyntax,
    bare_opening,
    literal,
    loose,
    value_tag_pattern,
)
from latentserve.model.grammar.characters import in_json, unescaped
from latentserve.model.grammar.custom_lark import embed_grammar, whole_match
from latentserve.model.grammar.json_rules import CALL_STYLE, Compound, JsonRules, ObjectRules, TextSet
from latentserve.model.grammar.limits import SchemaError
from latentserve.model.grammar.rules import Rules, StringRules
from latentserve.model.grammar.schema import Branch, Schema, SchemaDocument

FREE_TEXT = f"/{ANYTHING}/"
GAP = r"[ \n]{0,4}"


def answer_rules(answer: AnswerFormat, content: str | None, arguments: Mapping[str, str], parallel: bool) -> str:
    """Return an answer's Lark rules, beginning with `start`. They refer to rules that the caller has already defined.

    `content` is the rule for an answer with no call, or None if a call is required. `arguments` has the rule for each
    tool's arguments, by the tool's name. `parallel` allows several calls.
    """
    if answer.harmony:
        return _harmony_rules(answer, content, arguments)
    alternatives = []
    rules = []
    if content:
        alternatives.append("content")
        rules.append(f"content: {content}")
    more_calls = "(next call)*" if parallel else ""
    if syntax := answer.syntax:
        alternatives.append(f"opening {more_calls} last")
        after_name = syntax.after_name + loose(syntax.between)
        calls = (f"/{literal(name)}{after_name}/ {rule}" for name, rule in arguments.items())
        rules += [
            f"call: {' | '.join(calls)}",
            f"next: {_regex(_after_arguments(syntax, syntax.next))}",
            f"last: {_regex(_after_arguments(syntax, syntax.last))}",
            *(_bare_opening(arguments) if syntax.bare else _tagged_opening(syntax, answer.free_text)),
        ]
    start = "answer"
    if answer.reasoning:
        start = "reasoned" if answer.thinking else "think reasoned | answer"
        rules += _reasoning_rules(answer, more_calls)
    return "\n".join([f"start: {start}", f"answer: {' | '.join(alternatives)}", *rules])


def arguments_rule(rules: Rules, syntax: CallSyntax, schema: Schema, strict: bool) -> str:
    """Return the rule for a tool's arguments. If no object fits the schema, raise if `strict`, or else allow any."""
    document = SchemaDocument(schema, strict=strict)
    notation = syntax.arguments
    if isinstance(notation, ArgumentTags):
        rule = _TaggedArgumentRules(rules, document, notation).rule(_objects(document, schema), _closer(syntax))
    elif notation.keywords:
        rule = JsonRules(rules, document, CALL_STYLE, notation).keyword_arguments(_objects(document, schema))
    else:
        rule = JsonRules(rules, document, CALL_STYLE, notation).rule(schema, AN_OBJECT)
    if strict and not rule:
        raise SchemaError("fits no object, so the tool could never be called.")
    return rule or arguments_rule(rules, syntax, {}, strict)


def text_rule(rules: Rules, syntax: CallSyntax, key: str, kind: str, definition: str) -> str:
    """Return the rule for a tool whose one argument, `key`, is a string that must match a client's grammar.

    `definition` is that grammar, and `kind` is "lark" or "regex".
    """
    notation = syntax.arguments
    if isinstance(notation, ArgumentTags):
        escapes = False
        before = loose(notation.key) + literal(key) + value_tag_pattern(notation.value)
        end = literal(notation.end)
        after = rf"\n?{literal(_closer(syntax))}"
    else:
        placeholder = "the text"
        opening, closing = notation.write({key: placeholder}, outermost=True).split(placeholder + notation.quote)
        escapes = notation.escapes
        before = loose(opening)
        end = literal(notation.quote)
        after = literal(closing)
    strings = StringRules(rules, in_json if escapes else unescaped)
    text = embed_grammar(strings, definition) if kind == "lark" else whole_match(strings, definition)
    if not text.isupper():  # it is a rule, and so cannot be part of a terminal
        return rules.rule(f"/{before}/ {text} /{end}/ /{after}/")
    if not escapes:  # an unescaped string cannot contain its own closing delimiter
        text = f"({text} & ~/{ANYTHING}{end}{ANYTHING}/)"
    with_end = rules.terminal(f"{text} /{end}/")
    return rules.rule(f"/{before}/ {rules.rule(with_end, '[lazy]')} /{after}/")


def without_calls(rules: Rules, syntax: CallSyntax, names: Collection[str]) -> str:
    """Return a terminal for text in which no call opens."""
    if syntax.bare:
        opening = f"{SPACE}{literal(BARE_TAG)}|{bare_opening(names)}"
    else:
        # The opener is forbidden one character early, or the model would go on to write a misspelt one.
        opening = ANYTHING + literal(syntax.opener[:-1])
    return rules.terminal(f"{FREE_TEXT} & ~/({opening}){ANYTHING}/")


def _reasoning_rules(answer: AnswerFormat, more_calls: str) -> list[str]:
    """Define `think`, which opens the reasoning, and `reasoned`, which is all that follows."""
    assert answer.reasoning
    closer = literal(answer.reasoning.closer)
    leading_space = r"\s*" if answer.free_text else ""
    gap = "" if answer.free_text else f"/{GAP}/"
    reasoned = f"thought {gap} answer"
    rules = [
        f"think[lazy]: /{leading_space}{literal(answer.reasoning.opener)}/",
        f"thought[lazy]: /{ANYTHING}{closer}/",
    ]
    if answer.syntax and answer.call_opener:
        # A call's opener ends the reasoning too. The model may still close the reasoning after its calls.
        reasoned += f" | cut_thought {_regex(loose(answer.syntax.first))} call {more_calls} (last | last_and_closer)"
        rules += [
            f"cut_thought[lazy]: /{ANYTHING}{literal(answer.call_opener)}/",
            f"last_and_closer: /{_after_arguments(answer.syntax, answer.syntax.last)}{GAP}{closer}/",
        ]
    return [*rules, f"reasoned: {reasoned}"]


def _harmony_rules(answer: AnswerFormat, content: str | None, arguments: Mapping[str, str]) -> str:
    """Allow any number of messages of analysis or commentary, and then the final answer or one call.

    `aside` is one such message, `rest` finishes a message that the prompt has begun, and `again` opens the next.
    """
    channel, message, constrain = map(literal, (harmony.CHANNEL, harmony.MESSAGE, harmony.CONSTRAIN))
    up_to_end = f"{ANYTHING}{literal(harmony.END)}"
    header_end = f"(?: ?(?:{constrain})? ?json)?{message}"
    alternatives = [f"/{channel}final{header_end}/ ({content})"] if content else []
    for name, rule in arguments.items():
        recipient = literal(harmony.RECIPIENT + name)
        header = f"({recipient}{channel}commentary|{channel}(commentary|analysis){recipient})"
        alternatives.append(f"/{header}{header_end}/ {rule}")
    start = f"(aside again)* ({' | '.join(alternatives)})"
    if answer.continues:
        start = f"rest again {start}" if answer.thinking or not content else content
    aside_channels = "analysis|commentary" if answer.free_text else "analysis"
    rules = [
        f"start: {start}",
        f"aside[lazy]: /{channel}({aside_channels}){message}{up_to_end}/",
        f"rest[lazy]: /{up_to_end}/",
        f"again: /{literal(harmony.START)}/",
    ]
    return "\n".join(rules)


def _tagged_opening(syntax: CallSyntax, after_text: bool) -> list[str]:
    """Define `opening`, which is the opener and the first call. With `after_text`, free text may come before them."""
    return [
        f"opening: opener {_regex(loose(syntax.first))} call",
        f"opener[lazy]: /{ANYTHING if after_text else ''}{literal(syntax.opener)}/",
    ]


def _bare_opening(arguments: Mapping[str, str]) -> list[str]:
    """Define `opening` for a call that is plain JSON. Its *heading* is all that comes before its arguments.

    Each tool's heading is one lexeme, because until a heading is whole the answer may still be text.
    """
    calls = (f"heading{index} /{SPACE}/ {rule}" for index, rule in enumerate(arguments.values()))
    headings = (f"heading{index}[lazy]: /{bare_opening([name])}{BARE_MIDDLE}/" for index, name in enumerate(arguments))
    return [f"opening: {' | '.join(calls)}", *headings]


def _objects(document: SchemaDocument, schema: Schema) -> list[Branch]:
    """Return a schema's object branches, for a syntax that writes the arguments one by one."""
    objects = document.branches(schema, AN_OBJECT)
    if any(branch.enum is not None for branch in objects):
        document.cannot_enforce("a list of whole objects as a tool's arguments")
    return objects


def _closer(syntax: CallSyntax) -> str:
    """Return the tag that ends tagged arguments. Their rule includes it, as a JSON object's rule includes its brace."""
    return syntax.last.partition("\n")[0] if isinstance(syntax.arguments, ArgumentTags) else ""


def _after_arguments(syntax: CallSyntax, following: str) -> str:
    """Return a pattern for what is left of `next` or `last` once the arguments' rule has ended."""
    return syntax.after_arguments + loose(following.removeprefix(_closer(syntax)))


def _regex(pattern: str) -> str:
    return f"/{pattern}/" if pattern else '""'


class _TaggedArgumentRules:
    """Rules for arguments that each have tags of their own. A string is unquoted, and runs up to its end tag."""

    def __init__(self, rules: Rules, document: SchemaDocument, tags: ArgumentTags) -> None:
        self.rules = rules
        self.document = document
        self.tags = tags
        self.end = literal(tags.end)
        self.contains_end = f"{ANYTHING}{self.end}{ANYTHING}"
        self.strings = StringRules(rules, unescaped)
        self.json = JsonRules(rules, document, CALL_STYLE, forbidden=self.contains_end)

    def rule(self, objects: list[Branch], closer: str) -> str | None:
        """Return the rule for the arguments of one of these objects, and then `closer`."""
        if not self.tags.not_string and len(objects) > 1:
            self._check_unambiguous(objects)
        members = ObjectRules(self.document, self.strings, self._argument, "", f"/{literal(closer)}/", ordered=False)
        alternatives = list(filter(None, map(members.rule, objects)))
        return self.rules.rule(" | ".join(alternatives)) if alternatives else None

    def _check_unambiguous(self, objects: list[Branch]) -> None:
        """Refuse a strict schema whose object branches disagree on whether an argument is a string.

        The parser does not know which branch a call follows, so it could not tell whether `1` is a string.
        """
        for name in {name for branch in objects for properties in branch.all("properties") for name in properties}:
            type_sets = set()
            for branch in objects:
                values = self.document.branches(*branch.property_schemas(name))
                if types := frozenset(json_type for value in values for json_type in value.types):
                    type_sets.add(types)
            if len(type_sets) > 1 and any("string" in types for types in type_sets):
                self.document.cannot_enforce(f"alternatives that disagree on whether {name!a} is a string")

    def _argument(self, key: TextSet, schemas: tuple[Schema, ...]) -> str | None:
        """Return the rule for one argument, from its opening tag to its end tag, or None if no value fits."""
        tags = self.tags
        branches = self.document.branches(*schemas)
        compounds = [compound for branch in branches for compound in self.json.compounds(branch)]
        scalars = [scalar for branch in branches for scalar in self.json.scalars(branch, tags.python_constants)]
        if tags.not_string:
            values_after = {
                tags.value: self._values(self._strings(branches, []), []),
                tags.not_string: self._values(scalars, compounds),
            }
        else:
            values_after = {tags.value: self._values(scalars + self._strings(branches, compounds), compounds)}
        any_value_tag = "|".join(map(value_tag_pattern, values_after))
        name = f"({key.allowed}) & ~/{ANYTHING}({any_value_tag}){ANYTHING}/"
        if key.excluded:
            name += f" & ~({key.excluded})"
        alternatives = []
        for value_tag, values in values_after.items():
            if values:
                opening = self.rules.terminal(f"/{loose(tags.key)}/ ({name}) /{value_tag_pattern(value_tag)}/")
                alternatives.append(f"{opening} ({' | '.join(values)})")
        return rf"({' | '.join(alternatives)}) /\n/?" if alternatives else None

    def _strings(self, branches: list[Branch], compounds: list[Compound]) -> list[str]:
        """Return the terminals for an argument's string values.

        The lexer does not backtrack, so a value's first character must tell a free string from an array or an object.
        """
        like_compound = rf"/\s*({'|'.join(compound.first_character for compound in compounds)}){ANYTHING}/"
        # A strict schema that constrains the value forbids a string that starts like an array or an object. Otherwise
        # any such text is allowed, and the array or object in it goes unchecked.
        exact = self.document.strict and all(branch.parts for branch in branches)
        texts = []
        for branch in branches:
            text = self.strings.allowed_by(branch)
            if text and compounds and branch.enum is None:
                text = f"{text} & ~{like_compound}" if exact else f"{text} | {like_compound}"
            if text:
                texts.append(text)
        return texts

    def _values(self, lexemes: list[str], compounds: list[Compound]) -> list[str]:
        """Return the alternatives for a value and its end tag."""
        alternatives = [f"{compound.rule} /{self.end}/" for compound in compounds]
        if lexemes:
            with_end = self.rules.terminal(f"(({' | '.join(lexemes)}) & ~/{self.contains_end}/) /{self.end}/")
            alternatives.append(self.rules.rule(with_end, "[lazy]"))
        return alternatives
