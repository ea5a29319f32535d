"""A schema's grammar lets through whatever a model may rightly mean, and nothing that `jsonschema` refuses."""

import json
import random
import re
from types import SimpleNamespace
from unittest.mock import patch

import jsonschema
import numpy as np
import pytest
from hypothesis import Phase, assume, example, given, settings
from hypothesis import strategies as st

from latentserve.model.chat.syntaxes import as_text
from latentserve.model.grammar import formats
from latentserve.model.grammar.limits import SchemaError
from latentserve.model.grammar.notation import JSON, Notation
from latentserve.service.api.core.structured_outputs import Structure
from latentserve.service.engine.errors import AnswerError, RequestError
from tests.model.chat.answers import accepts, decoded, each_syntax, matcher_for, read

SHORT = {'"': '"', "\\": "\\", "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
TEXT = st.text(st.sampled_from([*'a1 "\\/\b\f\n\r\t\x00\x7f<é東😀\u2028']), max_size=4)
PLACE = {"type": "object", "properties": {"é": {"type": "string"}, "y": {"type": "number"}}, "required": ["y"]}
SEARCH = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "maxLength": 4},
        "pattern": {"type": "string"},
        "word": {"type": "string", "pattern": r"^caf\p{L}|😀$"},
        "unit": {"enum": ["café", "a/b", 3]},
        "link": {"type": "string", "format": "uri"},
        "count": {"anyOf": [{"type": "integer", "minimum": -9}, {"type": "null"}]},
        "near": {"type": "array", "items": {"$ref": "#/$defs/place"}},
        "tags": {"type": "object", "additionalProperties": {"type": "boolean"}},
    },
    "required": ["pattern", "unit"],
    "$defs": {"place": PLACE},
}
ARGUMENTS = st.fixed_dictionaries(
    {"pattern": TEXT, "unit": st.sampled_from(["café", "a/b", 3])},
    optional={
        "path": TEXT,
        "word": st.sampled_from(["café", "caf東\n", '"😀']),
        "link": st.just("https://a.example/b?c=%20"),
        "count": st.none() | st.integers(-9, 99),
        "near": st.lists(st.fixed_dictionaries({"y": st.floats(-1e30, 1e30)}, optional={"é": TEXT}), max_size=2),
        "tags": st.dictionaries(TEXT, st.booleans(), max_size=2),
    },
)


def spelled(value, rng):
    """JSON with its keys shuffled, and each character of a string in any of its spellings."""
    if isinstance(value, dict):
        members = rng.sample(list(value.items()), len(value))
        return "{" + ", ".join(f"{spelled(key, rng)}: {spelled(member, rng)}" for key, member in members) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(spelled(item, rng) for item in value) + "]"
    if not isinstance(value, str):
        return json.dumps(value)

    def character(letter):
        units = re.findall("....", letter.encode("utf-16-be").hex())
        ways = ["".join(rf"\u{case(unit)}" for unit in units) for case in (str.lower, str.upper)]
        return rng.choice(
            [*ways, json.dumps(letter, ensure_ascii=False)[1:-1], *([f"\\{SHORT[letter]}"] if letter in SHORT else [])]
        )

    return '"' + "".join(map(character, value)) + '"'


def call(syntax, arguments, rng):
    form = syntax.arguments
    members = rng.sample(list(arguments.items()), len(arguments))
    if form == JSON:
        return syntax.write([("f", spelled(arguments, rng))])
    if isinstance(form, Notation):
        keywords = "(" + ", ".join(f"{key}={spelled(member, rng)}" for key, member in members) + ")"
        return syntax.write([("f", keywords if form.keywords else dict(members))])
    members = [
        (key, member if isinstance(member, str) else SimpleNamespace(text=spelled(member, rng)))
        for key, member in members
    ]
    with patch("latentserve.model.chat.syntaxes.as_text", lambda value: getattr(value, "text", value)):
        return syntax.write([("f", dict(members))])


def calling(chat, schema, strict):
    form = chat.answer_format("</think>", {"f": schema}, free_text=False)
    return form, matcher_for(chat, form, must_call=True, strict=strict)


def answering(chat, schema):
    return matcher_for(chat, chat.answer_format("</think>", {}, free_text=False), Structure.of_schema(schema, "schema"))


@each_syntax
@pytest.mark.parametrize("strict", [False, True])
def test_arguments_in_any_order_and_with_any_escape_come_back_unchanged(chat_format, name, strict):
    form, matcher = calling(chat := chat_format(name), SEARCH, strict)

    @settings(max_examples=25)
    @given(ARGUMENTS, st.integers(0, 999))
    @example({"pattern": "café", "path": "src", "unit": 3}, 0)
    def check(arguments, seed):
        text = call(chat.syntax, arguments, random.Random(seed))
        assert accepts(matcher, chat, text)
        assert decoded(read(form, text)[2]) == [("f", arguments)]

    check()


def test_an_answer_takes_any_escape_and_keeps_only_its_required_keys_in_order(chat_format):
    matcher = answering(chat := chat_format("plain"), SEARCH)
    assert accepts(
        matcher, chat, r'{"pattern": "caf\u00e9", "word": "caf\u00E9", "unit": "a\/b", "path": "\ud83d\ude00"}'
    )
    for wrong in (
        '{"unit": 3, "pattern": ""}',
        r'{"pattern": "\ud83d", "unit": 3}',
        r'{"pattern": "", "unit": 3, "p\u0061th": 5}',
        '{"path": "", "pattern": "", "unit": 3, "path": ""}',
    ):
        assert not accepts(matcher, chat, wrong)


def test_more_keys_than_a_rule_has_bits_for(chat_format):
    arguments = {f"k{index}": index for index in range(70)}
    schema = {
        "properties": {name: {"const": value} for name, value in arguments.items()},
        "required": [*arguments][:45],
    }
    _, matcher = calling(chat := chat_format("plain"), schema, strict=True)
    assert accepts(matcher, chat, chat.syntax.write([("f", {"k69": 69} | arguments)]))
    assert not accepts(matcher, chat, chat.syntax.write([("f", dict([*arguments.items()][:44]))]))


def wander(chat, matcher, seed):
    """A text that the grammar allows, or None if the walk did not end. It leans towards whatever closes."""
    rng = np.random.default_rng(seed)
    matcher = matcher.fork()
    text = b""
    pieces = [chat.tokenizer.token_bytes(token) for token in range(320)]
    odds = np.array([30.0 if piece in (b'"', b"}", b"]", b",", b"</arg_value>") else 1 for piece in pieces])
    odds[[token for token, piece in enumerate(pieces) if piece in (b"a", b"b", b"1", b"\\", b"[", b"{")]] = 15
    for _ in range(400):
        allowed = np.unpackbits(matcher.bitmask().view(np.uint8), bitorder="little")[:320]
        matcher.check()
        if allowed[2] and (matcher.complete or allowed.sum() == 1 or rng.random() < 0.5):
            return text.decode()
        allowed[2] = 0
        matcher.accept(token := int(rng.choice(320, p=odds * allowed / (odds * allowed).sum())))
        text += pieces[token]
    return None


NAMES = st.sampled_from(["a", "bb", "é"])
COUNTS = st.integers(0, 3)
PATTERNS = st.sampled_from(["^a", "b$", "^a|b$", r"^\W\d?$", "^(a|bb)+$", "[^a]é", "(?i:^A.$)", r"^\D{2}$", "(^$)|1"])
VALUES = st.sampled_from([None, True, 1, 1.5, "1", "a", "bb", "null", [], [1], {"a": 1}])
KINDS = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])


def some(**keywords):
    """A few of the keywords, so that most schemas leave some value."""
    names = st.lists(st.sampled_from(sorted(keywords)), max_size=3, unique=True)
    return names.flatmap(lambda chosen: st.fixed_dictionaries({name: keywords[name] for name in chosen}))


def typed(kind, keywords):
    return st.builds(lambda schema, stated: ({"type": kind} if stated else {}) | schema, keywords, st.integers(0, 4))


STRINGS = some(minLength=COUNTS, maxLength=COUNTS, pattern=PATTERNS, enum=st.lists(NAMES, min_size=1))
NUMBERS = some(minimum=COUNTS, exclusiveMaximum=st.integers(2, 40), multipleOf=st.integers(1, 3))
SCALARS = st.one_of(
    typed("string", STRINGS),
    typed("integer", NUMBERS),
    typed("number", NUMBERS),
    some(type=st.lists(KINDS, min_size=1, max_size=3, unique=True), enum=st.lists(VALUES, min_size=1), const=VALUES),
)


def objects(inner):
    by_name, by_pattern = (st.dictionaries(keys, inner, min_size=1, max_size=2) for keys in (NAMES, PATTERNS))
    counts = {"minProperties": COUNTS, "maxProperties": COUNTS, "required": st.lists(NAMES, max_size=2, unique=True)}
    rest = some(
        patternProperties=by_pattern, additionalProperties=inner | st.just(False), propertyNames=STRINGS, **counts
    )
    return st.builds(lambda named, others: {"type": "object"} | named | others, some(properties=by_name), rest)


def compounds(inner):
    several = st.lists(inner, min_size=1, max_size=2)
    arrays = some(items=inner | st.just(False), prefixItems=several, minItems=COUNTS, maxItems=COUNTS)
    unions = st.builds(lambda schema, more: schema | more, inner, some(anyOf=several, oneOf=several, allOf=several))
    return objects(inner) | typed("array", arrays) | unions


SCHEMAS = st.recursive(SCALARS, compounds, max_leaves=5)


@pytest.mark.parametrize("name", ["answer", "hermes", "glm45"])
def test_what_a_strict_schema_lets_through_is_valid(chat_format, name):
    chat = chat_format("plain" if name == "answer" else name)
    valid = []

    @settings(max_examples=80, phases=[Phase.explicit, Phase.generate])
    @given(SCHEMAS if name == "answer" else objects(SCHEMAS))
    @example({"type": "object", "propertyNames": {"enum": ["a", "bb"], "maxLength": 1}, "minProperties": 1})
    @example({"properties": {"a": {"type": ["string", "array"], "minItems": 2}}, "required": ["a"]})
    def check(schema):
        try:
            form, matcher = (None, answering(chat, schema)) if name == "answer" else calling(chat, schema, strict=True)
            texts = [text for seed in range(3) if (text := wander(chat, matcher, seed))]
        except (SchemaError, RequestError, AnswerError) as error:  # each is a 400
            assert "panic" not in str(error)
            assume(False)
        for text in texts:
            for value in [arguments for _, arguments in decoded(read(form, text)[2])] if form else [json.loads(text)]:
                jsonschema.validate(value, schema)
                valid.append(value)

    check()
    assert len(valid) > 80


@pytest.mark.parametrize("name", formats.PATTERNS)
def test_a_format_allows_its_usual_forms_and_only_valid_ones(chat_format, name):
    usual = {
        "date": ["2024-02-29"],
        "time": ["23:59:01.5+02:00"],
        "date-time": ["2026-12-31T00:00:00Z"],
        "duration": ["P1DT2H", "PT5M"],
        "email": ["a.b+c@mail.example"],
        "hostname": ["a-1.example"],
        "ipv4": ["192.0.2.255"],
        "ipv6": ["::1", "2001:db8::8:1"],
        "uri": ["https://a.example:8/b/?c=d#e", "urn:a:b"],
    }.get(name, [f"123e4567-e89b-{name[4:] or 0}2d3-a456-426614174000"])
    matcher = answering(chat := chat_format("plain"), {"type": "string", "format": name})
    assert all(accepts(matcher, chat, json.dumps(text)) for text in usual)
    assert not any(
        accepts(matcher, chat, json.dumps(text))
        for text in ("", "a b", "2023-02-29", "256.0.0.1")
        if name != "hostname" or " " in text
    )
    for text in filter(None, (wander(chat, matcher, seed) for seed in range(5))):
        jsonschema.Draft202012Validator.FORMAT_CHECKER.check(
            json.loads(text), name[:4] if name.startswith("uuid") else name
        )


DECIMAL = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]}
BEYOND_US = [
    (DECIMAL, "1.5", "look-around"),
    ({"type": "object", "minProperties": 2}, {"a": 1, "b": 2}, "minProperties"),
    ({"type": "array", "uniqueItems": True}, [1], "uniqueItems"),
    ({"type": "string", "format": "colour"}, "red", "format: 'colour'"),
    ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, 0.5, "oneOf"),
    ({"type": "str"}, "a", "type: "),
    ({"type": "string", "required": True, "pattern": "("}, "a", "required: True"),
    ({"$ref": "https://elsewhere.example/a"}, "a", "outside itself"),
    ({"type": "integer", "minimum": 2**60}, 2**61, "a number with"),
    ({"enum": []}, "a", "fits no object"),
]


@pytest.mark.parametrize("name", ["hermes", "glm45"])
@pytest.mark.parametrize(("member", "value", "words"), BEYOND_US, ids=[words for *_, words in BEYOND_US])
def test_only_a_strict_tool_is_refused_for_a_keyword(chat_format, name, member, value, words):
    chat = chat_format(name)
    schema = {"properties": {"a": member, "b": {"type": "null"}}, "required": ["a"]}
    _, matcher = calling(chat, schema, strict=False)
    assert accepts(matcher, chat, chat.syntax.write([("f", {"a": value})]))
    assert not accepts(matcher, chat, chat.syntax.write([("f", {"a": value, "b": as_text(1)})]))
    with pytest.raises(SchemaError, match=re.escape(words)):
        calling(chat, schema, strict=True)


TREE = {
    "type": "object",
    "properties": {"below": {"type": "array", "items": {"$ref": "#"}}},
    "additionalProperties": False,
}
PETS = [{"properties": {"kind": {"const": kind}}, "required": ["kind"], "type": "object"} for kind in ("cat", "dog")]


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        (TREE, {"below": [{}, {"below": []}]}, {"below": [{"a": 1}]}),
        ({"oneOf": PETS}, {"kind": "dog"}, {"kind": "cow"}),
        ({"$defs": {"a": {"$anchor": "n", "type": "null"}}, "items": {"$ref": "#n"}}, [None], [1]),
        ({"items": [{"$id": "A", "type": "null"}, {"$ref": "A"}], "additionalItems": False}, [None] * 2, [None] * 3),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": True, "maximum": 2**63 - 1}, 2, 1),
        ({"enum": [2**53 + 1, True]}, 2**53 + 1, 1),
        ({"type": "string", "x-guidance": {"lenient": True}, "minLength": 2}, "é😀", "😀"),
    ],
)
def test_references_unions_and_older_drafts(chat_format, schema, right, wrong):
    matcher = answering(chat := chat_format("plain"), schema)
    assert (accepts(matcher, chat, json.dumps(right)), accepts(matcher, chat, json.dumps(wrong))) == (True, False)
