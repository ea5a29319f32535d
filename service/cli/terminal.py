"""`latentserve generate` and `latentserve chat`: answers on the terminal, with no server."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rich.console import Console

from latentserve.model.chat.harmony import reader_for
from latentserve.model.chat.reader import AnswerFormat
from latentserve.model.chat.template import Message
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.service.cli.options import AnswerOptions
from latentserve.service.cli.process import load_engines, raise_on_interrupt
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.request import Request, Sampling

THOUGHTS = Console(stderr=True, style="dim", highlight=False)


@dataclass(frozen=True)
class Speaker:
    engine: Engine
    tokenizer: Tokenizer
    options: AnswerOptions

    @classmethod
    def load(cls, engine_options: EngineOptions, options: AnswerOptions) -> "Speaker":
        if any(engine_options.adapters):
            raise ValueError("Only a server can choose an adapter by its name. Give --lora a bare folder.")
        if not (engine := load_engines(engine_options).generator):
            raise ValueError(f"{engine_options.model} generates no text. Use latentserve serve.")
        if engine.tokenizer is None:
            raise ValueError(f"{engine_options.model} has no tokenizer.json, so it cannot read text. Give --tokenizer.")
        return cls(engine, engine.tokenizer, options)

    def answer(self, messages: list[Message]) -> str:
        """Reasoning goes to standard error, and is no part of the answer."""
        dialect = self.engine.chat_format
        form = dialect.form(prompt := dialect.render(messages, []), {}, free_text=True)
        shown = frozenset(dialect.marks.values() if form.reasoning else ())
        return self._say(dialect.quoting.encode(prompt), form, new_text=True, shown=shown)

    def go_on(self, text: str) -> str:
        return self._say(self.tokenizer.encode(text), AnswerFormat())

    def _say(self, prompt: list[int], form: AnswerFormat, **fields: Any) -> str:
        given = {name: value for name in ("temperature", "seed") if (value := getattr(self.options, name)) is not None}
        sampling, reader = Sampling(**self.engine.sampling_defaults | given), reader_for(form)
        pieces, thinking = [], False
        for event in self.engine.stream([Request(prompt, self.options.max_tokens, sampling, **fields)]):
            if event.error:
                raise ValueError(event.error)
            for kind, text in reader.read(event.text, last=bool(event.finish_reason)):
                if kind == "reasoning":
                    THOUGHTS.out(text, end="")
                else:
                    THOUGHTS.out("\n\n" * thinking, end="")
                    print(text, end="", flush=True)
                    pieces.append(text)
                thinking = kind == "reasoning"
        print()
        if event.finish_reason == "length" and sys.stdout.isatty():
            print("(Cut short by --max-tokens, or by the end of the context.)", file=sys.stderr)
        return "".join(pieces)


def generate(prompt: str, engine: EngineOptions, options: AnswerOptions, chat: bool) -> None:
    # Text that is not UTF-8 fails here, with the byte at fault.
    prompt = _piped().read().removesuffix("\n") if prompt == "-" else os.fsencode(prompt).decode()
    speaker = Speaker.load(engine, options)
    if chat and speaker.tokenizer.chat_template is not None:
        speaker.answer([*_opening(options), {"role": "user", "content": prompt}])
    elif options.system is None:
        speaker.go_on(prompt)
    else:
        raise ValueError("--system needs a chat template. Leave it out, or leave out --raw and give --chat-template.")


def chat(engine: EngineOptions, options: AnswerOptions) -> None:
    speaker, messages = Speaker.load(engine, options), _opening(options)
    if speaker.tokenizer.chat_template is None:
        raise ValueError(f"{engine.model} has no chat template. Give --chat-template, or use latentserve generate.")
    raise_on_interrupt()
    for line in filter(str.strip, _typed_lines() if sys.stdin and sys.stdin.isatty() else _piped()):
        if line.strip() == "/new":
            messages = _opening(options)
            continue
        asked = [*messages, {"role": "user", "content": line.strip()}]
        try:
            messages = [*asked, {"role": "assistant", "content": speaker.answer(asked)}]
        except (KeyboardInterrupt, RequestError) as error:
            if not sys.stdin.isatty():
                raise
            print(f"\n{str(error) or 'Stopped.'} That turn is dropped. /new starts afresh.", file=sys.stderr)


def _opening(options: AnswerOptions) -> list[Message]:
    return [] if options.system is None else [{"role": "system", "content": os.fsencode(options.system).decode()}]


def _piped() -> io.TextIOWrapper:
    if sys.stdin is None:
        raise ValueError("Standard input is closed, so there is nothing to read.")
    return io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig")


def _typed_lines() -> Iterator[str]:
    import readline  # noqa: F401  # importing it gives `input` editing and history

    print("Ctrl-C stops an answer, /new starts afresh, and Ctrl-D leaves.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            yield input("> ")
    print()
