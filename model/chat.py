"""Chat templates, rendered as transformers renders them. A template comes with a download, so it runs in a sandbox."""

import functools
import json
import uuid
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

Message = dict[str, Any]


class ChatError(ValueError):
    """There is no chat template, or it rejects the messages."""


def render(template: str, messages: list[Message], variables: dict[str, Any]) -> str:
    try:
        return _compiled(template).render(variables | {"messages": messages})
    except Exception as error:  # a template is a program, and odd messages can make it fail in any way
        raise ChatError(f"The model's chat template cannot render these messages: {error}") from error


def render_unfinished(template: str, messages: list[Message], variables: dict[str, Any]) -> str:
    """Stop where the last message's text stops, before whatever the template closes it with."""
    content = messages[-1].get("content")
    if not isinstance(content, str):
        raise ChatError("The last message has no text to continue.")
    mark = uuid.uuid4().hex
    # The space after the mark shows whether the template trims its messages.
    marked = render(template, [*messages[:-1], messages[-1] | {"content": f"{content}{mark} "}], variables)
    text, found, rest = marked.rpartition(mark)
    if not found:
        raise ChatError("The model's chat template leaves out the last message, so it cannot be continued.")
    return text if rest.startswith(" ") else text.rstrip()


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _reject, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment.from_string(template)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _reject(reason: str) -> NoReturn:
    raise ChatError(reason)
