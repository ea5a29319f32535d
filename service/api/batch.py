"""`latentserve run-batch`: OpenAI's batch files, answered by the server's own routes with no socket.

The output file is the only record of progress. A line is written whole once it is answered, and a later run skips the
ids that are there. Those ids are kept in a temporary database, so memory does not grow with the file.
"""

import asyncio
import fcntl
import hashlib
import json
import logging
import math
import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, starmap
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from starlette.types import ASGIApp, Message

from latentserve.service.api.app import create_app
from latentserve.service.api.core.body_limits import MAX_BYTES
from latentserve.service.api.core.grammars import Grammars
from latentserve.service.api.core.reply import Json
from latentserve.service.api.core.service import Service
from latentserve.service.engine.options import EngineOptions
from latentserve.service.options import ServerOptions
from latentserve.service.process import load_engine

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/generate", "/score", "/tokenize")
SPARE = 2  # lines in flight for each of the engine's seats, so that one is ready whenever a seat is free
RETRY_SECONDS = 0.5


class Line(NamedTuple):
    number: int
    custom_id: Any
    url: str = ""
    body: bytes = b""
    problem: str | None = None

    @property
    def key(self) -> bytes:
        return _key(self.custom_id, self.number if self.problem else None)


def _key(custom_id: Any, bad_line: int | None) -> bytes:
    """A bad line may have no id, or another's, so its number stands for it."""
    return hashlib.sha256(json.dumps([custom_id, bad_line]).encode()).digest()[:16]


class Keys:
    def __init__(self, database: sqlite3.Connection, name: str) -> None:
        self.database, self.name = database, name
        database.execute(f"CREATE TABLE {name} (key BLOB PRIMARY KEY) WITHOUT ROWID")

    def add(self, key: bytes) -> bool:
        """Whether it is new."""
        return self.database.execute(f"INSERT OR IGNORE INTO {self.name} VALUES (?)", [key]).rowcount == 1


def _texts(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, with their numbers. An overlong one is cut."""
    for number, text in enumerate(iter(lambda: file.readline(MAX_BYTES + 1), b""), start=1):
        rest = text
        while rest and not rest.endswith(b"\n"):
            rest = file.readline(MAX_BYTES)
        if text.removeprefix(b"\xef\xbb\xbf").strip():
            yield number, text


def _read(number: int, text: bytes) -> Line:
    if len(text) > MAX_BYTES:
        return Line(number, None, problem=f"It is over {MAX_BYTES} bytes.")
    try:
        given = json.loads(text.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        return Line(number, None, problem=f"It is not JSON in UTF-8: {error}.")
    if not isinstance(given, dict) or type(custom_id := given.get("custom_id")) not in (str, int):
        return Line(number, None, problem="It must be an object with a custom_id, a url and a body.")
    if given.get("url") not in ROUTES or given.get("method", "POST") not in ("POST", "post"):
        return Line(number, custom_id, problem=f"It must POST to one of {', '.join(ROUTES)}.")
    if not isinstance(body := given.get("body"), dict) or body.get("stream"):
        return Line(number, custom_id, problem="Its body must be an object, and cannot ask for a stream.")
    return Line(number, custom_id, given["url"], json.dumps(body).encode())


def _note_answered(output: BinaryIO, answered: Keys) -> None:
    """A last line that a kill cut short is dropped."""
    end = 0
    for number, text in enumerate(output, start=1):
        if not text.endswith(b"\n") and b'{"id": "batch_req_'.startswith(text[:18]):
            break
        if text.strip():
            try:
                done = json.loads(text)
                answered.add(_key(done["custom_id"], done["error"] and done["error"]["line"]))
            except (ValueError, LookupError, TypeError) as error:
                raise ValueError(
                    f"Line {number} of {output.name} is no batch's answer. Choose another output."
                ) from error
        end += len(text)
    output.truncate(end)


async def _post(app: ASGIApp, line: Line) -> Json:
    headers = [(b"content-length", b"%d" % len(line.body))]
    scope = {
        "type": "http",
        "method": "POST",
        "path": line.url,
        "root_path": "",
        "query_string": b"",
        "headers": headers,
    }
    inbox, sent = asyncio.Queue[Message](), list[Message]()
    inbox.put_nowait({"type": "http.request", "body": line.body})

    async def send(message: Message) -> None:
        sent.append(message)

    await app(scope, inbox.get, send)
    request_id, body = dict(sent[0]["headers"])[b"x-request-id"], b"".join(part.get("body", b"") for part in sent)
    return {"status_code": sent[0]["status"], "request_id": request_id.decode(), "body": json.loads(body)}


async def _answer(app: ASGIApp, line: Line) -> Json:
    answer = {"id": f"batch_req_{secrets.token_hex(12)}", "custom_id": line.custom_id, "response": None, "error": None}
    if line.problem:
        return answer | {
            "error": {"code": "invalid_line", "message": f"Line {line.number}: {line.problem}", "line": line.number}
        }
    while (response := await _post(app, line))["status_code"] == 429:  # it met the other lines, and is not at fault
        await asyncio.sleep(RETRY_SECONDS)
    if response["status_code"] == 503:
        raise ValueError(response["body"]["error"]["message"])
    return answer | {"response": response}


async def _run(options: EngineOptions, name: str | None, lines: Iterator[Line], output: BinaryIO) -> tuple[int, int]:
    """How many lines it answered, and how many of those with an error."""
    if (first := next(lines, None)) is None:
        return 0, 0
    engine, lines, counts = load_engine(options), chain([first], lines), [0, 0]
    service = Service(ServerOptions(served_model_name=name, diagnostics=False, stall_timeout=math.inf), options.model)
    engine.warm_up()
    service.start(engine, Grammars(engine))
    app = create_app(service)

    async def work() -> None:
        for line in lines:
            answer = await _answer(app, line)
            output.write(json.dumps(answer).encode() + b"\n")
            output.flush()
            counts[0] += 1
            counts[1] += bool(answer["error"]) or answer["response"]["status_code"] != 200

    try:
        await asyncio.gather(*(work() for _ in range(SPARE * engine.scheduler.max_sequences)))
    finally:
        service.stop()
    return counts[0], counts[1]


def run_batch(source: Path, target: Path, options: EngineOptions, served_model_name: str | None) -> None:
    logging.getLogger("latentserve").addFilter(lambda record: record.funcName != "_log")  # a line for each request
    try:
        if target.exists() and target.samefile(source):
            raise ValueError(f"The output {target} is the input. Choose another.")
        with source.open("rb") as given, target.open("a+b") as output, closing(sqlite3.connect("")) as database:
            fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
            answered, seen = Keys(database, "answered"), Keys(database, "seen")
            output.seek(0)
            _note_answered(output, answered)
            total = sum(1 for _ in _texts(given)) if given.seekable() else None
            if total is not None:
                given.seek(0)
            with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as bar:

                def lacking() -> Iterator[Line]:
                    for line in starmap(_read, bar.track(_texts(given), total, description="Lines")):
                        if not seen.add(line.key):
                            line = Line(line.number, line.custom_id, problem="An earlier line has the same custom_id.")
                        if answered.add(line.key):
                            yield line

                done, failed = asyncio.run(_run(options, served_model_name, lacking(), output))
    except BlockingIOError as error:
        raise ValueError(f"Another run is writing {target}. Wait for it, or choose another output.") from error
    except OSError as error:
        raise ValueError(f"Cannot use {error.filename or target}: {error.strerror}.") from error
    print(f"Answered {done} lines, {failed} of them with an error. {target} now has every line's answer.")
