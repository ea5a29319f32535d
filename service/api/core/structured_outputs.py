"""Structured outputs: from a request's JSON schema, regex, choices or grammar to Lark source for llguidance."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import GrammarParser, RuleNode, resolve
from pydantic import AfterValidator, Field, model_validator

from latentserve.model.grammar.json_rules import ANSWER_STYLE, JsonRules
from latentserve.model.grammar.limits import SchemaError, TooComplex, check_time, time_limit
from latentserve.model.grammar.rules import Rules
from latentserve.model.grammar.schema import SchemaDocument
from latentserve.service.api.core.bodies import Body, List, Text, check_unicode
from latentserve.service.engine.errors import RequestError

MAX_SCHEMA_BYTES = 65_536
MAX_SCHEMA_TEXT = 2**20  # characters of a schema sent as a string, which escapes the body's limits on structure
MAX_CHOICES = 4096
ANNOTATION_KEYWORDS = ("title", "description", "$comment")
# llguidance's forcing (fast-forward tokens) is off. It works out all the text that a grammar dictates, however long,
# and may spell that text with a special token.
LLGUIDANCE_SETTINGS = '%llguidance {"no_forcing": true}\n'
# This tells Lark from GBNF. llguidance's own pattern lets the indent span lines, so on many blank lines it takes
# quadratic time and holds the GIL.
LARK_START = re.compile(r"^[^\S\n]*(%llguidance\b|start\s*:)", re.MULTILINE)

SchemaText = Annotated[str, Field(max_length=MAX_SCHEMA_TEXT), AfterValidator(check_unicode)]


class Structure(NamedTuple):
    """The constraint on an answer's content, in Lark."""

    field: str  # the request's field that asked for it
    rule: str  # the expression that the content must match
    definitions: str = ""  # rules that `rule` refers to
    grammar: str | None = None  # the user's whole grammar, which `rule` refers to as `@given`

    @classmethod
    def of_schema(cls, schema: dict[str, Any], field: str) -> "Structure":
        rules = Rules(prefix="s")
        with reading_schema(schema, field):
            rule = JsonRules(rules, SchemaDocument(schema, strict=True), ANSWER_STYLE).rule(schema)
            if not rule:
                raise SchemaError("cannot be followed: no answer fits it.")
        return cls(field, rule, str(rules))


def grammar_source(rules: str, structure: Structure | None) -> str:
    """Return llguidance's JSON for Lark `rules`, which must define `start` and may use the structure's rules."""
    definitions = structure.definitions if structure else ""
    grammars = [{"lark_grammar": f"{LLGUIDANCE_SETTINGS}{rules}\n{definitions}"}]
    if structure and structure.grammar:
        grammars.append({"name": "given", "lark_grammar": structure.grammar})
    return json.dumps({"grammars": grammars})


class StructuredOutputs(Body):
    """vLLM's field for constraining an answer. Give exactly one of these."""

    json_: dict[str, Any] | SchemaText | None = Field(None, alias="json", description="A JSON schema")
    regex: Text | None = Field(None, max_length=MAX_SCHEMA_BYTES)
    choice: List[Text] | None = Field(None, min_length=1, max_length=MAX_CHOICES)
    grammar: Text | None = Field(None, max_length=MAX_SCHEMA_BYTES, description="In Lark or GBNF")
    json_object: bool = False

    @model_validator(mode="after")
    def _check_exactly_one(self) -> "StructuredOutputs":
        num_given = sum(value is not None for value in (self.json_, self.regex, self.choice, self.grammar))
        if num_given + self.json_object != 1:
            raise ValueError("Give exactly one of json, regex, choice and grammar")
        return self

    def structure(self) -> Structure:
        field = "structured_outputs"
        if self.regex is not None:
            return Structure(field, f"/{regex_to_lark(self.regex) or '(?:)'}/")
        if self.choice is not None:
            with reading_schema({"enum": self.choice}, field):
                return Structure(field, " | ".join(json.dumps(text, ensure_ascii=False) for text in self.choice))
        if self.grammar is not None:
            with reading_schema({}, field):
                return Structure(field, "@given", grammar=as_lark(self.grammar))
        if self.json_object:
            return Structure.of_schema({"type": "object"}, field)
        try:
            schema = json.loads(self.json_) if isinstance(self.json_, str) else self.json_
        except (ValueError, RecursionError) as error:
            raise RequestError(field, f"{field} cannot be read: {error}") from error
        if not isinstance(schema, dict):
            raise RequestError(f"{field}.json", f"{field}.json must be a schema, which is a JSON object.")
        return Structure.of_schema(schema, field)


@contextmanager
def reading_schema(schema: dict[str, Any], field: str) -> Iterator[None]:
    """Refuse a schema that is too large, run the block under a time limit, and blame `field` for what it raises."""
    try:
        if len(json.dumps(_without_annotations(schema), ensure_ascii=False).encode()) > MAX_SCHEMA_BYTES:
            raise SchemaError(f"is over the limit of {MAX_SCHEMA_BYTES} bytes.")
        with time_limit():
            yield
    except RecursionError as error:
        raise RequestError(field, f"The schema in {field} is nested too deeply.") from error
    except UnicodeEncodeError as error:
        raise RequestError(field, f"The schema in {field} holds half of a surrogate pair.") from error
    except SchemaError as error:
        code = "schema_too_complex" if isinstance(error, TooComplex) else None
        raise RequestError(field, f"The schema in {field} {error}", code) from error


def _without_annotations(schema: Any) -> Any:
    """Drop titles, descriptions and comments, which cost a grammar nothing and so do not count towards its size."""
    if isinstance(schema, list):
        return list(map(_without_annotations, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: _without_annotations(value)
        for key, value in schema.items()
        if not (key in ANNOTATION_KEYWORDS and isinstance(value, str))
    }


class _TimedRules(dict[str, RuleNode]):
    """GBNF rules that check the time limit at each pass over them, as `resolve` may make a pass for every rule."""

    def values(self) -> Any:
        check_time()
        return super().values()


def as_lark(grammar: str) -> str:
    """Return a Lark grammar as it is, and convert a GBNF one with llguidance's converter."""
    if LARK_START.search(grammar):
        return grammar
    try:
        rules = _TimedRules(GrammarParser().parse(grammar))
        resolve(rules)
        return "\n".join(["%llguidance {}", *map(str, rules.values())])
    except SchemaError:
        raise
    except Exception as error:  # the converter raises nothing narrower
        raise SchemaError(f"cannot be read: {error}") from error
