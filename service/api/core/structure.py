"""`structured_outputs`, and what a request's grammar is made from."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark
from pydantic import Field, model_validator

from latentserve.model.chat.lark import json_rule
from latentserve.model.chat.schemas import enforceable
from latentserve.service.api.core.bodies import Body, List, Text
from latentserve.service.engine.request import RequestError

MAX_SCHEMA_BYTES = 65_536
MAX_CHOICES = 4096
MAX_DEPTH = 64
LARGEST_EXACT = 2**53  # llguidance holds a number as a double
# Forcing works out all the text that a grammar dictates, however long, and may spell it with a special token.
SETTINGS = '%llguidance {"no_forcing": true}\n'


class Structure(NamedTuple):
    """What an answer's content is held to."""

    field: str  # of the request
    rule: str
    grammar: str | None = None  # a whole one, which the rule refers to

    @classmethod
    def of_schema(cls, schema: dict[str, Any], field: str) -> "Structure":
        check_schema(schema, field)
        return cls(field, json_rule(enforceable(schema)))


def grammar_source(rules: str, structure: Structure | None) -> str:
    grammars = [{"lark_grammar": SETTINGS + rules}]
    if structure and structure.grammar:
        grammars.append({"name": "given", "lark_grammar": structure.grammar})
    return json.dumps({"grammars": grammars})


class StructuredOutputs(Body):
    """Exactly one of these."""

    json_: dict[str, Any] | Text | None = Field(None, alias="json", description="A JSON schema")
    regex: Text | None = Field(None, max_length=MAX_SCHEMA_BYTES)
    choice: List[Text] | None = Field(None, min_length=1, max_length=MAX_CHOICES)
    grammar: Text | None = Field(None, max_length=MAX_SCHEMA_BYTES, description="In Lark or GBNF")
    json_object: bool = False

    @model_validator(mode="after")
    def _exactly_one(self) -> "StructuredOutputs":
        if self.json_object + sum(one is not None for one in (self.json_, self.regex, self.choice, self.grammar)) != 1:
            raise ValueError("Give exactly one of json, regex, choice and grammar")
        return self

    def structure(self) -> Structure:
        field = "structured_outputs"
        if self.regex is not None:
            return Structure(field, f"/{regex_to_lark(self.regex) or '(?:)'}/")
        if self.choice is not None:
            check_schema({"enum": self.choice}, field)
            return Structure(field, " | ".join(json.dumps(one, ensure_ascii=False) for one in self.choice))
        try:
            if self.grammar is not None:
                return Structure(field, "@given", any_to_lark(self.grammar))
            schema = json.loads(self.json_) if isinstance(self.json_, str) else self.json_
            schema = {"type": "object"} if self.json_object else schema
        except Exception as error:  # the reader of GBNF raises nothing narrower
            raise RequestError(field, f"{field} cannot be read: {error}") from error
        if not isinstance(schema, dict):
            raise RequestError(f"{field}.json", f"{field}.json must be a schema, which is a JSON object.")
        return Structure.of_schema(schema, field)


def check_schema(schema: dict[str, Any], field: str) -> None:
    size = 0
    try:
        for piece in json.JSONEncoder(check_circular=False).iterencode(schema):
            if (size := size + len(piece)) > MAX_SCHEMA_BYTES:
                raise RequestError(field, f"The schema in {field} is over the limit of {MAX_SCHEMA_BYTES} bytes.")
        numbers = list(_literals(schema))
    except RecursionError as error:
        raise RequestError(field, f"The schema in {field} is nested too deeply.") from error
    for number in numbers:
        if abs(number) > LARGEST_EXACT:
            raise RequestError(field, f"The schema names {number}, too large to be kept exact. Make it a string.")


def _literals(part: Any, literal: bool = False, depth: int = 0) -> Iterator[int]:
    """The integers under any `const` or `enum`."""
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(part, dict | list):
        for key, child in part.items() if isinstance(part, dict) else enumerate(part):
            yield from _literals(child, literal or key in ("const", "enum"), depth + 1)
    elif literal and isinstance(part, int):
        yield part
