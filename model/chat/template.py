"""Chat templates, rendered as transformers renders them. A template comes with a download, so it runs in a sandbox."""

import functools
import io
import json
import time
import uuid
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from latentserve.model.cancellation import check_cancelled

Message = dict[str, Any]

MAX_SECONDS = 2  # of processor time
MAX_CHARACTERS = 2**24
DEADLINE = "the deadline"  # a variable that no template can spell


class ChatError(ValueError):
    """There is no chat template, or it rejects the messages."""


def render(template: str, messages: list[Message], variables: dict[str, Any]) -> str:
    try:
        own = {"messages": messages, DEADLINE: time.thread_time() + MAX_SECONDS}
        return _joined(_compiled(template).generate(variables | own))
    except Exception as error:  # a template is a program, and odd messages can make it fail in any way
        raise ChatError(f"The model's chat template cannot render these messages: {error}") from error


def check_template(template: str) -> None:
    try:
        _compiled(template)
    except TemplateSyntaxError as error:
        raise ChatError(f"The chat template is not valid Jinja: line {error.lineno}: {error.message}") from error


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


class _Sandbox(ImmutableSandboxedEnvironment):
    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        _check_time(context)
        return super().call(context, function, *arguments, **keywords)


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> Template:
    """Every call and every turn of a loop looks at the clock."""
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
    environment.filters |= {"tojson": _to_json, "timed": _timed}
    environment.globals |= {"raise_exception": _reject, "strftime_now": lambda form: datetime.now().strftime(form)}
    tree = environment.parse(template)
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, "timed", [], [], None, None, lineno=loop.lineno)
    return environment.from_string(tree.set_environment(environment))  # type: ignore[arg-type]


def _check_time(context: Context) -> None:
    check_cancelled()
    if time.thread_time() > context[DEADLINE]:
        raise ChatError(f"it takes over {MAX_SECONDS} s. Send fewer messages or tools.")


@pass_context
def _timed(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_time(context)
        yield item


def _joined(pieces: Iterable[str]) -> str:
    text = io.StringIO(newline="")
    for piece in pieces:
        if text.tell() + len(piece) > MAX_CHARACTERS:
            raise ChatError(f"its text has over {MAX_CHARACTERS} characters. Send fewer messages or tools.")
        text.write(piece)
    return text.getvalue()


@pass_context
def _to_json(context: Context, value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    return _joined(_timed(context, json.JSONEncoder(ensure_ascii=ensure_ascii, **options).iterencode(value)))


def _reject(reason: str) -> NoReturn:
    raise ChatError(reason)
