"""A tool's own grammar holds its text, however a family writes a string."""

import pytest

from latentserve.model.chat.answer_grammar import answer_rules, text_rule
from latentserve.model.chat.syntaxes import CALL_SYNTAXES
from latentserve.model.grammar.limits import SchemaError
from latentserve.model.grammar.rules import Rules
from latentserve.service.api.chat.tools import TEXT_PARAMETERS
from latentserve.service.api.core.structured_outputs import grammar_source
from tests.model.chat.answers import QUESTION, accepts, compiler_for, decoded, read
from tests.model.templates import TEMPLATES

LINES = 'start: "Go"i LF line+ ["."]\n?line: "+" /(.*)/ LF -> added  # free text\n%import common.LF'
NESTED = """start: sum
sum: INT
   | "(" sum SIGN sum ")"
SIGN: "+".."-"
%import common (INT)"""
GRAMMARS = [  # each with texts that fit it, and texts that do not
    ("lark", LINES, ['gO\n+a "b" \\n\n+\n.', "Go\n+<é>\n"], ["Go\n", "Go\n+a\nb\n", "Go\n+a"]),
    ("lark", NESTED, ["7", "((1+22)-3)"], ["(1+2", "1+2", "(1*2)"]),
    ("regex", r'"\d\n|x', ['"1\n', "x"], ['"1', "xx", ""]),
]


def matcher_for(chat_format, kind, definition):
    rules = Rules("t")
    form = chat_format.answer_format(chat_format.render([QUESTION], []).text, {"run": TEXT_PARAMETERS}, free_text=False)
    answer = answer_rules(form, None, {"run": text_rule(rules, chat_format.syntax, "input", kind, definition)}, False)
    return form, compiler_for(chat_format).compile(grammar_source(f"{answer}\n{rules}", None), "tools").matcher()


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name != "openai"])
def test_it_takes_the_texts_that_fit_and_no_others(chat_format, name):
    chat = chat_format(name)
    for kind, definition, fitting, others in GRAMMARS:
        form, matcher = matcher_for(chat, kind, definition)
        opening = chat.reasoning.closer if form.thinking else ""
        for text in (*fitting, *others):
            written = opening + chat.syntax.write([("run", {"input": text})])
            assert accepts(matcher, chat, written) == (text in fitting), written
            assert text in others or decoded(read(form, written)[2]) == [("run", {"input": text})]


@pytest.mark.parametrize(
    ("definition", "words"),
    [('start: "a" b', "does not define b"), ('start: "a"\n%ignore " "', "%ignore"), ("start: ~/a/", "not plain Lark")],
)
def test_what_cannot_be_enforced_is_named(definition, words):
    with pytest.raises(SchemaError, match=words):
        text_rule(Rules("t"), CALL_SYNTAXES["hermes"], "input", "lark", definition)
