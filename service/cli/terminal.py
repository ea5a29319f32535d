"""`latentserve generate` and `latentserve chat`: answers on the terminal, from this process or a running server."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from rich.console import Console

from latentserve.model.chat.image_files import ImageError, ImageFile
from latentserve.model.chat.template import Message
from latentserve.service.cli.options import AnswerOptions
from latentserve.service.cli.process import raise_on_interrupt
from latentserve.service.cli.terminal_models import Deltas, open_model
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.options import EngineOptions

REASONING_CONSOLE = Console(stderr=True, style="dim", highlight=False)


def _print_answer(deltas: Deltas) -> str:
    """Print an answer as it comes, with its reasoning on standard error. Returns it without the reasoning."""
    content = []
    after_reasoning = False
    finish_reason = None
    with closing(deltas):  # so that Ctrl-C ends the request at once
        for delta in deltas:
            finish_reason = delta.finish_reason
            for kind, text in delta.pieces:
                if kind == "reasoning":
                    REASONING_CONSOLE.out(text, end="")
                else:
                    if after_reasoning:
                        REASONING_CONSOLE.out("\n\n", end="")
                    print(text, end="", flush=True)
                    content.append(text)
                after_reasoning = kind == "reasoning"
    print()
    if finish_reason == "length" and sys.stdout.isatty():
        print("(Cut short by --max-tokens, or by the end of the context.)", file=sys.stderr)
    return "".join(content)


def generate(
    prompt: str, engine: EngineOptions, options: AnswerOptions, use_template: bool, image_paths: list[Path]
) -> None:
    prompt = _piped_input().read().removesuffix("\n") if prompt == "-" else _strict_utf8(prompt)
    images = list(map(_open_image, image_paths))
    model = open_model(engine, options)
    if use_template and model.has_chat_template:
        _print_answer(model.answer([*_system_messages(options), {"role": "user", "content": [*images, prompt]}]))
    elif options.system is None and not images:
        _print_answer(model.complete(prompt))
    else:
        flag = "--image" if images else "--system"
        raise ValueError(f"{flag} needs a chat template. Leave it out, or leave out --raw and give --chat-template.")


def chat(engine: EngineOptions, options: AnswerOptions) -> None:
    model = open_model(engine, options)
    history = _system_messages(options)
    if not model.has_chat_template:
        raise ValueError("The model has no chat template. Give --chat-template, or use latentserve generate.")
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
            answer = _print_answer(model.answer([*history, question]))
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
