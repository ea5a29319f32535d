"""Chat templates, rendered as transformers renders them. A template comes with a download, so it runs in a sandbox."""

import functools
import io
import json
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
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
CHECK_INTERVAL = 0.005  # seconds between two readings of the processor time, which is slow to read


class ChatError(ValueError):
    """There is no chat template, or it rejects the messages."""


class TooCostly(ChatError):
    """Rendering takes too much time or memory, so a plainer form of the chat is not worth a try."""


class _Clock:
    """The processor time that is left for rendering one chat."""

    def __init__(self) -> None:
        self.deadline = time.thread_time() + MAX_SECONDS
        self.next_check = 0.0

    def check(self) -> None:
        if time.monotonic() < self.next_check:
            return
        check_cancelled()
        if time.thread_time() > self.deadline:
            raise TooCostly(f"The chat takes over {MAX_SECONDS} s to render. Send fewer messages or tools.")
        self.next_check = time.monotonic() + CHECK_INTERVAL


_clock: ContextVar[_Clock | None] = ContextVar("rendering_clock", default=None)


@contextmanager
def time_limit() -> Iterator[None]:
    """All rendering within the block shares `MAX_SECONDS`. Within another such block, it adds no time."""
    token = _clock.set(_clock.get() or _Clock())
    try:
        yield
    finally:
        _clock.reset(token)


def check_time() -> None:
    if clock := _clock.get():
        clock.check()


def render(template: str, messages: list[Message], variables: dict[str, Any]) -> str:
    try:
        compiled = _compiled(template)
        with time_limit():
            return _joined(compiled.generate(variables | {"messages": messages}))
    except TooCostly:
        raise
    except Exception as error:  # a template is a program, and odd messages can make it fail in any way
        raise ChatError(f"The model's chat template cannot render these messages: {error}") from error


def check_template(template: str) -> None:
    try:
        _compiled(template)
    except TemplateSyntaxError as error:
        raise ChatError(f"The chat template is not valid Jinja: line {error.lineno}: {error.message}") from error


def render_unfinished(template: str, messages: list[Message], variables: dict[str, Any]) -> str:
    """Render a chat for `continue_final_message`: stop at the end of the last message's text, before its closer."""
    mark = uuid.uuid4().hex
    # The space after the mark shows whether the template trims its messages.
    content = _with_ending(messages[-1].get("content"), f"{mark} ")
    marked = render(template, [*messages[:-1], messages[-1] | {"content": content}], variables)
    text, found, rest = marked.rpartition(mark)
    if not found:
        raise ChatError("The model's chat template leaves out the last message, so it cannot be continued.")
    return text if rest.startswith(" ") else text.rstrip()


def _with_ending(content: Any, ending: str) -> str | list[dict[str, str]]:
    """Add to a message's text, which may be the last of its parts."""
    if isinstance(content, str):
        return content + ending
    if isinstance(content, list) and content and "text" in content[-1]:
        return [*content[:-1], content[-1] | {"text": content[-1]["text"] + ending}]
    raise ChatError("The last message has no text to continue.")


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, which also looks at the clock before each call."""

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        check_time()
        return super().call(context, function, *arguments, **keywords)


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> Template:
    """Compile a template so that every call, and every iteration of a loop, looks at the clock."""
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
    environment.filters |= {"tojson": _to_json, "from_json": json.loads, "timed": _timed}
    environment.globals |= {"raise_exception": _reject, "strftime_now": lambda form: datetime.now().strftime(form)}
    tree = environment.parse(template)
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, "timed", [], [], None, None, lineno=loop.lineno)
    return environment.from_string(tree.set_environment(environment))  # type: ignore[arg-type]


@pass_context  # so that Jinja does not run it on a constant while it compiles
def _timed(_: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        check_time()
        yield item


def _joined(pieces: Iterable[str]) -> str:
    text = io.StringIO(newline="")
    for piece in pieces:
        if text.tell() + len(piece) > MAX_CHARACTERS:
            raise TooCostly(f"The chat has over {MAX_CHARACTERS} characters. Send fewer messages or tools.")
        text.write(piece)
    return text.getvalue()


@pass_context
def _to_json(context: Context, value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """The `tojson` filter. Jinja's own escapes HTML and sorts keys, which is not what models were trained on."""
    return _joined(_timed(context, json.JSONEncoder(ensure_ascii=ensure_ascii, **options).iterencode(value)))


def _reject(reason: str) -> NoReturn:
    raise ChatError(reason)
