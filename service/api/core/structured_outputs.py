"""`structured_outputs`, and what a request's grammar is made from."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple

from llguidance import regex_to_lark
from pydantic import AfterValidator, Field, model_validator

from latentserve.model.grammar.deadline import time_limit
from latentserve.model.grammar.errors import SchemaError, TooComplex
from latentserve.model.grammar.json_rules import ANSWER, Values
from latentserve.model.grammar.rules import Rules
from latentserve.model.grammar.schema import Document
from latentserve.service.api.core.bodies import Body, List, Text, whole_characters
from latentserve.service.api.core.gbnf import as_lark
from latentserve.service.engine.errors import RequestError

MAX_SCHEMA_BYTES = 65_536
MAX_SCHEMA_TEXT = 2**20  # characters of one that is sent as a string, which the body's limits do not see into
MAX_CHOICES = 4096
NOTES = ("title", "description", "$comment")
# Forcing works out all the text that a grammar dictates, however long, and may spell it with a special token.
SETTINGS = '%llguidance {"no_forcing": true}\n'


SchemaText = Annotated[str, Field(max_length=MAX_SCHEMA_TEXT), AfterValidator(whole_characters)]


class Structure(NamedTuple):
    """What an answer's content is held to."""

    field: str  # of the request
    rule: str
    definitions: str = ""  # that the rule refers to
    grammar: str | None = None  # a whole one, which the rule refers to

    @classmethod
    def of_schema(cls, schema: dict[str, Any], field: str) -> "Structure":
        with reading_schema(schema, field):
            if not (rule := Values(rules := Rules("s"), Document(schema, strict=True), ANSWER).rule(schema)):
                raise SchemaError("cannot be followed: no answer fits it.")
        return cls(field, rule, str(rules))


def grammar_source(rules: str, structure: Structure | None) -> str:
    grammars = [{"lark_grammar": f"{SETTINGS}{rules}\n{structure.definitions if structure else ''}"}]
    if structure and structure.grammar:
        grammars.append({"name": "given", "lark_grammar": structure.grammar})
    return json.dumps({"grammars": grammars})


class StructuredOutputs(Body):
    """Exactly one of these."""

    json_: dict[str, Any] | SchemaText | None = Field(None, alias="json", description="A JSON schema")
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
            with reading_schema({"enum": self.choice}, field):
                return Structure(field, " | ".join(json.dumps(one, ensure_ascii=False) for one in self.choice))
        if self.grammar is not None:
            with reading_schema({}, field):
                return Structure(field, "@given", grammar=as_lark(self.grammar))
        try:
            schema = json.loads(self.json_) if isinstance(self.json_, str) else self.json_
            schema = {"type": "object"} if self.json_object else schema
        except (ValueError, RecursionError) as error:
            raise RequestError(field, f"{field} cannot be read: {error}") from error
        if not isinstance(schema, dict):
            raise RequestError(f"{field}.json", f"{field}.json must be a schema, which is a JSON object.")
        return Structure.of_schema(schema, field)


@contextmanager
def reading_schema(schema: dict[str, Any], field: str) -> Iterator[None]:
    """Refuse one that is too large, and name the field in what is raised about it."""
    try:
        if len(json.dumps(_without_notes(schema), ensure_ascii=False).encode()) > MAX_SCHEMA_BYTES:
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


def _without_notes(part: Any) -> Any:
    """They cost a grammar nothing."""
    if isinstance(part, dict):
        return {key: _without_notes(own) for key, own in part.items() if key not in NOTES or not isinstance(own, str)}
    return list(map(_without_notes, part)) if isinstance(part, list) else part
