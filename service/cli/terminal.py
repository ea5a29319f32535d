"""`latentserve generate` and `latentserve chat`: answers on the terminal, with no server."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console

from latentserve.model.chat.harmony import parser_for
from latentserve.model.chat.image_files import ImageError, ImageFile
from latentserve.model.chat.parser import AnswerFormat
from latentserve.model.chat.template import Message
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.service.cli.options import AnswerOptions
from latentserve.service.cli.process import load_engines, raise_on_interrupt
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.request import Request, Sampling

REASONING_CONSOLE = Console(stderr=True, style="dim", highlight=False)


@dataclass(frozen=True)
class TerminalModel:
    """An engine that prints its answers as it generates them. Reasoning goes to standard error."""

    engine: Engine
    tokenizer: Tokenizer
    options: AnswerOptions

    @classmethod
    def load(cls, engine_options: EngineOptions, options: AnswerOptions) -> "TerminalModel":
        if any(engine_options.adapters):
            raise ValueError("Only a server can choose an adapter by its name. Give --lora a bare folder.")
        engine = load_engines(engine_options).generator
        if not engine:
            raise ValueError(f"{engine_options.model} generates no text. Use latentserve serve.")
        if engine.tokenizer is None:
            raise ValueError(f"{engine_options.model} has no tokenizer.json, so it cannot read text. Give --tokenizer.")
        return cls(engine, engine.tokenizer, options)

    def answer(self, messages: list[Message]) -> str:
        """Answer a chat, and return the answer without its reasoning."""
        chat_format = self.engine.chat_format
        try:
            rendered = self.engine.render_chat(messages)
            answer_format = chat_format.answer_format(rendered.text, {}, free_text=True)
            shown = frozenset(chat_format.marker_tokens.values() if answer_format.reasoning else ())
            max_tokens = self.options.max_tokens
            request = self.engine.request_for(rendered, max_tokens=max_tokens, sampling=self._sampling(), shown=shown)
        except ImageError as error:
            raise RequestError("image", f"An image cannot be used. {error}") from error
        return self._stream(request, answer_format)

    def complete(self, text: str) -> str:
        """Continue a text, with no chat template."""
        request = Request(self.tokenizer.encode(text), self.options.max_tokens, self._sampling())
        return self._stream(request, AnswerFormat())

    def _sampling(self) -> Sampling:
        flags: dict[str, Any] = {"temperature": self.options.temperature, "seed": self.options.seed}
        given = {name: value for name, value in flags.items() if value is not None}
        return Sampling(**self.engine.sampling_defaults | given)

    def _stream(self, request: Request, answer_format: AnswerFormat) -> str:
        parser = parser_for(answer_format)
        content = []
        after_reasoning = False
        for event in self.engine.stream([request]):
            if event.error:
                raise ValueError(event.error)
            for kind, text in parser.read(event.text, last=bool(event.finish_reason)):
                if kind == "reasoning":
                    REASONING_CONSOLE.out(text, end="")
                else:
                    if after_reasoning:
                        REASONING_CONSOLE.out("\n\n", end="")
                    print(text, end="", flush=True)
                    content.append(text)
                after_reasoning = kind == "reasoning"
        print()
        if event.finish_reason == "length" and sys.stdout.isatty():
            print("(Cut short by --max-tokens, or by the end of the context.)", file=sys.stderr)
        return "".join(content)


def generate(
    prompt: str, engine: EngineOptions, options: AnswerOptions, use_template: bool, image_paths: list[Path]
) -> None:
    prompt = _piped_input().read().removesuffix("\n") if prompt == "-" else _strict_utf8(prompt)
    images = list(map(_open_image, image_paths))
    model = TerminalModel.load(engine, options)
    if use_template and model.tokenizer.chat_template is not None:
        model.answer([*_system_messages(options), {"role": "user", "content": [*images, prompt]}])
    elif options.system is None and not images:
        model.complete(prompt)
    else:
        flag = "--image" if images else "--system"
        raise ValueError(f"{flag} needs a chat template. Leave it out, or leave out --raw and give --chat-template.")


def chat(engine: EngineOptions, options: AnswerOptions) -> None:
    model = TerminalModel.load(engine, options)
    history = _system_messages(options)
    if model.tokenizer.chat_template is None:
        raise ValueError(f"{engine.model} has no chat template. Give --chat-template, or use latentserve generate.")
    raise_on_interrupt()
    interactive = bool(sys.stdin and sys.stdin.isatty())
    images: list[ImageFile] = []  # for the next question
    for line in map(str.strip, _typed_lines() if interactive else _piped_input()):
        if not line:
            continue
        if line == "/new":
            history = _system_messages(options)
            images = []
            continue
        command, _, argument = line.partition(" ")
        try:
            if command == "/image":
                images.append(_open_image(Path(argument.strip())))
                continue
            question = {"role": "user", "content": [*images, line]}
            images = []
            answer = model.answer([*history, question])
        except (KeyboardInterrupt, RequestError) as error:
            if not interactive:
                raise
            print(f"\n{str(error) or 'Stopped.'} That turn is dropped. /new starts afresh.", file=sys.stderr)
        else:
            history += [question, {"role": "assistant", "content": answer}]


def _open_image(path: Path) -> ImageFile:
    try:
        return ImageFile.open(Path(os.path.expanduser(path)).read_bytes())
    except OSError as error:
        raise RequestError("image", f"Cannot read the image {path}: {error.strerror}.") from error
    except ImageError as error:
        raise RequestError("image", f"The image {path} cannot be used. {error}") from error


def _strict_utf8(argument: str) -> str:
    """Return a command-line argument as text. One that is not UTF-8 raises an error that names the byte at fault."""
    return os.fsencode(argument).decode()


def _system_messages(options: AnswerOptions) -> list[Message]:
    return [] if options.system is None else [{"role": "system", "content": _strict_utf8(options.system)}]


def _piped_input() -> io.TextIOWrapper:
    if sys.stdin is None:
        raise ValueError("Standard input is closed, so there is nothing to read.")
    return io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig")


def _typed_lines() -> Iterator[str]:
    import readline  # noqa: F401  # importing it gives `input` editing and history

    print(
        "/image FILE adds a picture to the next turn. Ctrl-C stops an answer, /new starts afresh, and Ctrl-D leaves.",
        file=sys.stderr,
    )
    with suppress(EOFError):
        while True:
            yield input("> ")
    print()
