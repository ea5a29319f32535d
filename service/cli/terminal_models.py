"""Where the terminal's answers come from: an engine in this process, or a running server."""

import base64
import json
import sys
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, NamedTuple, TypeAlias

import httpx

from latentserve.model.chat.harmony import parser_for
from latentserve.model.chat.image_files import ImageError, ImageFile
from latentserve.model.chat.parser import AnswerFormat, Piece
from latentserve.model.chat.template import Message
from latentserve.service.cli.options import AnswerOptions
from latentserve.service.cli.process import load_engines
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.request import Request, Sampling

CONNECT_SECONDS = 10  # reading has no limit, as the server may first load the model


class Delta(NamedTuple):
    """What one token added to an answer."""

    pieces: list[Piece]  # of reasoning or content
    finish_reason: str | None


Deltas: TypeAlias = Generator[Delta, None, None]


def _given_sampling(options: AnswerOptions) -> dict[str, Any]:
    flags = {"temperature": options.temperature, "seed": options.seed}
    return {name: value for name, value in flags.items() if value is not None}


class LocalModel:
    """A model that is loaded in this process."""

    def __init__(self, engine_options: EngineOptions, options: AnswerOptions) -> None:
        if any(engine_options.adapters):
            raise ValueError("Only a server can choose an adapter by its name. Give --lora a bare folder.")
        engine = load_engines(engine_options).generator
        if not engine:
            raise ValueError(f"{engine_options.model} generates no text. Use latentserve serve.")
        if engine.tokenizer is None:
            raise ValueError(f"{engine_options.model} has no tokenizer.json, so it cannot read text. Give --tokenizer.")
        self.engine = engine
        self.tokenizer = engine.tokenizer
        self.has_chat_template = engine.tokenizer.chat_template is not None
        self.max_tokens = options.max_tokens
        self.sampling = Sampling(**engine.sampling_defaults | _given_sampling(options))

    def answer(self, messages: list[Message]) -> Deltas:
        chat_format = self.engine.chat_format
        try:
            rendered = self.engine.render_chat(messages)
            answer_format = chat_format.answer_format(rendered.text, {}, free_text=True)
            shown = frozenset(chat_format.marker_tokens.values() if answer_format.reasoning else ())
            request = self.engine.request_for(rendered, max_tokens=self.max_tokens, sampling=self.sampling, shown=shown)
        except ImageError as error:
            raise RequestError("image", f"An image cannot be used. {error}") from error
        return self._stream(request, answer_format)

    def complete(self, text: str) -> Deltas:
        """Continue a text, with no chat template."""
        return self._stream(Request(self.tokenizer.encode(text), self.max_tokens, self.sampling), AnswerFormat())

    def _stream(self, request: Request, answer_format: AnswerFormat) -> Deltas:
        parser = parser_for(answer_format)
        for event in self.engine.stream([request]):
            if event.error:
                raise ValueError(event.error)
            yield Delta(parser.read(event.text, last=bool(event.finish_reason)), event.finish_reason)


class RemoteModel:
    """A model of a running server. Every failure is a `RequestError`, so a conversation outlives it."""

    def __init__(self, url: str, engine_options: EngineOptions, options: AnswerOptions) -> None:
        for field in fields(engine_options):
            if field.name != "model" and getattr(engine_options, field.name) not in (field.default, []):
                print(f"--{field.name.replace('_', '-')} has no effect with --url.", file=sys.stderr)
        if options.api_key and not (options.api_key.isascii() and options.api_key.isprintable()):
            raise ValueError("--api-key must be printable ASCII.")
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self.headers = {"Authorization": f"Bearer {options.api_key.strip()}"} if options.api_key else {}
        model = {"model": engine_options.model} if engine_options.model else {}
        self.body = model | {"max_tokens": options.max_tokens, "temperature": 0} | _given_sampling(options)
        with self._request("GET", "/tokenizer_info", params=model) as response:
            self.has_chat_template = bool(json.loads(response.read()).get("chat_template"))

    def answer(self, messages: list[Message]) -> Deltas:
        for choice in self._choices("/v1/chat/completions", messages=list(map(_as_json, messages))):
            delta = choice["delta"]
            pieces = [Piece("reasoning", delta.get("reasoning_content")), Piece("content", delta.get("content"))]
            yield Delta([piece for piece in pieces if piece.text], choice["finish_reason"])

    def complete(self, text: str) -> Deltas:
        """Continue a text, with no chat template."""
        for choice in self._choices("/v1/completions", prompt=text):
            yield Delta([Piece("content", choice["text"])], choice["finish_reason"])

    def _choices(self, path: str, **prompt: Any) -> Iterator[dict[str, Any]]:
        """Yield the choice in each chunk of a stream. Leaving early hangs up, which stops the server's work."""
        with self._request("POST", path, json=self.body | prompt | {"stream": True}) as response:
            for line in response.iter_lines():
                if line == "data: [DONE]":
                    return
                if line.startswith("data: "):
                    chunk = json.loads(line.removeprefix("data: "))
                    if "error" in chunk:
                        raise RequestError("url", chunk["error"]["message"])
                    yield from chunk["choices"]
        raise RequestError("url", f"The answer from {self.url} was cut off.")

    @contextmanager
    def _request(self, method: str, path: str, **arguments: Any) -> Iterator[httpx.Response]:
        timeout = httpx.Timeout(None, connect=CONNECT_SECONDS)
        try:
            # With a transport of its own, the client does not send the key to a proxy that the environment names.
            with (
                httpx.Client(transport=httpx.HTTPTransport(), headers=self.headers, timeout=timeout) as client,
                client.stream(method, self.url + path, **arguments) as response,
            ):
                if response.status_code != httpx.codes.OK:
                    raise RequestError("url", f"{self.url}{path} gave a {response.status_code}. {_reason(response)}")
                yield response
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            message = f"The request to {self.url} failed: {str(error).rstrip('.')}."
            if "CERTIFICATE_VERIFY_FAILED" in message:
                message += " To trust a certificate of your own, set SSL_CERT_FILE to it, or to its issuer's."
            raise RequestError("url", message) from error
        except json.JSONDecodeError as error:
            raise RequestError("url", f"{self.url}{path} gave no JSON. Is it a latentserve server?") from error


def _reason(response: httpx.Response) -> str:
    try:
        return json.loads(response.read())["error"]["message"]
    except (ValueError, LookupError, TypeError):
        return f"{response.reason_phrase}."


def _as_json(message: Message) -> Message:
    """Return a message with its parts in OpenAI's form."""
    content = message["content"]
    return message if isinstance(content, str) else message | {"content": list(map(_part_as_json, content))}


def _part_as_json(part: str | ImageFile) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": f"data:;base64,{base64.b64encode(part.data).decode()}"}}


TerminalModel: TypeAlias = LocalModel | RemoteModel


def open_model(engine_options: EngineOptions, options: AnswerOptions) -> TerminalModel:
    if options.url is None:
        return LocalModel(engine_options, options)
    return RemoteModel(options.url, engine_options, options)
