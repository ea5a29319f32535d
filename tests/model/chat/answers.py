"""Sample tools, and helpers that parse an answer and hold it to its grammar."""

import functools
import json
from itertools import pairwise

import pytest

from latentserve.model.chat.answer_grammar import FREE_TEXT, answer_rules, arguments_rule
from latentserve.model.chat.harmony import parser_for
from latentserve.model.grammar.rules import Rules
from latentserve.service.api.core.structured_outputs import grammar_source
from latentserve.service.engine.grammar.matcher import GrammarCompiler
from tests.model.templates import TEMPLATES

PLACE = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"], "additionalProperties": False}
SCHEMAS = {
    "find": {
        "$id": "https://tools.example/find",
        "type": "object",
        "properties": {
            "text": {"type": "string", "maxLength": 30},
            "count": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
            "unit": {"enum": ["1", "km"]},
            "near": {"$ref": "https://tools.example/find#/$defs/place"},
        },
        "required": ["text"],
        "additionalProperties": False,
        "$defs": {"place": PLACE},
    },
    "find.all": {"type": "object", "properties": {}, "additionalProperties": False},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]
QUESTION = {"role": "user", "content": "Where?"}
each_syntax = pytest.mark.parametrize("name", TEMPLATES)


def read(form, text, cuts=()):
    """Parse a text that arrives cut at these places. Returns the reasoning, the content, and the calls."""
    parser = parser_for(form)
    edges = [0, *sorted(cuts), len(text)]
    found = {"reasoning": "", "content": "", "calls": []}
    for index, (start, end) in enumerate(pairwise(edges)):
        for kind, piece in parser.read(text[start:end], last=index == len(edges) - 2):
            if kind == "name":
                found["calls"].append([piece, ""])
            elif kind == "arguments":
                found["calls"][-1][1] += piece
            else:
                found[kind] += piece
    return tuple(found.values())


def decoded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


def history(calls, content="", **fields):
    """Return a chat in which the assistant made these calls, and got their results."""
    made = [
        {"id": f"call_{i}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for i, (name, arguments) in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "RESULT"} for call in made]
    return [QUESTION, {"role": "assistant", "content": content, "tool_calls": made, **fields}, *results]


def text_of(chat, messages, tools=TOOLS):
    return chat.quoting.offsets(chat.render(messages, tools).text)[0]


def matcher_for(chat, form, structure=None, must_call=False, strict=False, content=FREE_TEXT, rules=None):
    rules = rules or Rules("t")
    arguments = {name: arguments_rule(rules, chat.syntax, schema, strict) for name, schema in form.tools.items()}
    answer = answer_rules(form, None if must_call else structure.rule if structure else content, arguments, True)
    return compiler_for(chat).compile(grammar_source(f"{answer}\n{rules}", structure), "tools").matcher()


@functools.cache
def compiler_for(chat):
    return GrammarCompiler(chat.tokenizer, 320, frozenset({2}), chat.marker_tokens.values())


def accepts(matcher, chat, text):
    """Return whether the grammar allows this whole text."""
    matcher = matcher.fork()
    return all(map(matcher.inner.consume_token, chat.tokenizer.encode(text))) and matcher.inner.is_accepting()
