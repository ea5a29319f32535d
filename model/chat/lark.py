"""The grammar of an answer with reasoning and calls, in llguidance's Lark. It allows only what `Reader` can read."""

import json
from collections.abc import Collection, Iterator
from typing import Any

from llguidance import regex_to_lark

from latentserve.model.chat.arguments import members, object_schema
from latentserve.model.chat.reader import Form
from latentserve.model.chat.schemas import Schema, branches, enforceable, listed_values, may_be
from latentserve.model.chat.syntaxes import (
    ARGUMENT_END,
    ARGUMENT_KEY,
    ARGUMENT_VALUE,
    CallSyntax,
    as_text,
    literal,
    pattern,
)

# Free whitespace lets a small model fill its whole answer with it.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANYTHING, GAP = "(?s:.*)", r"[ \n]{0,4}"


def json_rule(schema: dict[str, Any], lenient: bool = False) -> str:
    """`lenient` passes over the keywords that cannot be enforced."""
    return "%json " + json.dumps({"x-guidance": LAYOUT | {"lenient": lenient}} | schema, separators=(",", ":"))


def answer_rules(form: Form, content: str | None, must_call: bool, several: bool, strict: Collection[str]) -> str:
    """`content` is the rule for an answer that makes no call, or None for any text."""
    ways, rules = [] if must_call else ["content"], [f"content: {content or f'/{ANYTHING}/'}"]
    if syntax := form.syntax:
        before = "" if content or must_call else r"\s*" if form.calls_lead else ANYTHING
        ways.append("opener first call (next call)* last" if several else "opener first call last")
        rules += [
            f"opener[lazy]: /{before}(?:{'|'.join(map(literal, syntax.openers))})/",
            f"first: {_regex(pattern(syntax.first))}",
            f"next: {_regex(syntax.after_arguments + pattern(syntax.next))}",
            f"last: {_regex(syntax.after_arguments + pattern(syntax.last))}",
            f"call: {' | '.join(f'call{index}' for index in range(len(form.tools)))}",
        ]
        for index, (name, schema) in enumerate(form.tools.items()):
            rules += _call_rules(f"call{index}", syntax, name, schema, lenient=name not in strict)
    start = "answer"
    if reasoning := form.reasoning:
        gap = f"/{GAP}/" if content or must_call else ""
        start = f"thought {gap} answer" if form.thinking else f"(think thought {gap})? answer"
        space = "" if content or must_call else r"\s*"
        rules += [
            f"think[lazy]: /{space}{literal(reasoning.opener)}/",
            f"thought[lazy]: /{ANYTHING}{literal(reasoning.closer)}/",
        ]
    return "\n".join([f"start: {start}", f"answer: {' | '.join(ways)}", *rules])


def _regex(text: str) -> str:
    return f"/{text}/" if text else '""'


def _call_rules(rule: str, syntax: CallSyntax, name: str, schema: Schema, lenient: bool) -> Iterator[str]:
    heading = f"/{literal(name)}{syntax.after_name}{pattern(syntax.between)}/"
    if not syntax.tagged:
        yield f"{rule}: {heading} {json_rule(enforceable(schema) | {'type': 'object'}, lenient)}"
        return
    named, required, arguments = members(schema), object_schema(schema).get("required"), []
    for index, (key, member) in enumerate(named.items()):
        arguments.append(f"{rule}_{index}" + ("" if isinstance(required, list) and key in required else "?"))
        yield from _argument_rules(f"{rule}_{index}", literal(key), member, schema, lenient)
    if not named and (others := object_schema(schema).get("additionalProperties", True)) is not False:
        arguments.append(f"{rule}_any*")
        yield from _argument_rules(f"{rule}_any", r"[^<\n]+", others, schema, lenient)
    yield f"{rule}: {heading} {' '.join(arguments)}"


def _argument_rules(rule: str, key: str, member: Schema, root: Schema, lenient: bool) -> Iterator[str]:
    """A string stands bare, up to the tag that ends it."""
    end, values, home = literal(ARGUMENT_END), [], "#/$defs/root"
    for index, branch in enumerate(branches(member, root)):
        if (listed := listed_values(branch)) is not None:
            values += [f"/{literal(as_text(value))}{end}/" for value in listed]
            continue
        if may_be(branch, "string"):
            values.append(f"{rule}_{index}")
            yield f"{rule}_{index}[lazy]: {rule.upper()}_{index}"
            yield f"{rule.upper()}_{index}: ({_string_terminal(enforceable(branch, root))}) /{end}/"
        kinds = branch.get("type", [])
        if others := [kind for kind in (kinds if isinstance(kinds, list) else [kinds]) if kind != "string"]:
            referred = {"$defs": {"root": enforceable(root, root, home)}} if '"$ref"' in json.dumps(branch) else {}
            values.append(
                f"{json_rule(enforceable(branch, root, home) | referred | {'type': others}, lenient)} /{end}/"
            )
    yield rf"{rule}: /{pattern(ARGUMENT_KEY)}{key}{pattern(ARGUMENT_VALUE)}/ ({' | '.join(values)}) /\n/?"


def _string_terminal(schema: dict[str, Any]) -> str:
    least, most = (own if isinstance(own := schema.get(name), int) else "" for name in ("minLength", "maxLength"))
    terminal = f"/(?s:.{{{least or 0},{most}}})/ & ~/{ANYTHING}{literal(ARGUMENT_END)}{ANYTHING}/"
    if isinstance(wanted := schema.get("pattern"), str):
        body = regex_to_lark(wanted.removeprefix("^").removesuffix("$"))
        terminal += (
            f" & /{'' if wanted.startswith('^') else ANYTHING}(?:{body}){'' if wanted.endswith('$') else ANYTHING}/"
        )
    return terminal
