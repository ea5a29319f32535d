"""The files of `latentserve run-batch`: requests in OpenAI's batch format, and the answers that record its progress.

What is known of each line is kept in a temporary database, so memory does not grow with the files.
"""

import hashlib
import json
import secrets
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from latentserve.kernels.staging import staged
from latentserve.service.api.core.reply import Json
from latentserve.service.api.http.body import MAX_BYTES

ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/generate", "/score", "/tokenize"),
    *("/v1/embeddings", "/v1/rerank", "/v2/rerank", "/rerank"),
)
OPENING = b'{"id": "batch_req_'  # of every answer


class Line(NamedTuple):
    number: int
    custom_id: Any
    url: str = ""
    body: bytes = b""
    digest: str | None = None  # of its request
    problem: str | None = None

    def answered(self, response: Json | None, fingerprint: str) -> Json:
        error = {"code": "invalid_line", "message": f"Line {self.number}: {self.problem}", "line": self.number}
        return {
            "id": f"batch_req_{secrets.token_hex(12)}",
            "custom_id": self.custom_id,
            "response": response,
            "error": error if self.problem else None,
            "request_digest": self.digest,
            "system_fingerprint": fingerprint,
        }


def succeeded(answer: Json) -> bool:
    return not answer["error"] and answer["response"]["status_code"] == 200


class Batch:
    """The input's lines, set against the output's. Making one changes no file."""

    def __init__(self, database: sqlite3.Connection, source: BinaryIO, target: Path) -> None:
        self.database, self.target = database, target
        database.execute("CREATE TABLE lines (id PRIMARY KEY) WITHOUT ROWID")
        database.execute("CREATE TABLE lacking (number PRIMARY KEY, text, problem)")
        database.execute("CREATE TABLE answers (id PRIMARY KEY, number, digest, fingerprint) WITHOUT ROWID")
        for number, _, answer in self._answers():
            if succeeded(answer):
                row = _key(answer["custom_id"]), number, answer.get("request_digest"), answer.get("system_fingerprint")
                database.execute("INSERT OR IGNORE INTO answers VALUES (?, ?, ?, ?)", row)
        for number, text in _texts(source):
            self._note(_read(number, text), text)
        (self.count,) = database.execute("SELECT count(*) FROM lacking").fetchone()
        (self.unmarked,) = database.execute("SELECT count(*) FROM answers WHERE digest IS NULL").fetchone()

    def _note(self, line: Line, text: bytes) -> None:
        key, problem = _key(line.custom_id), line.problem
        if not problem and not self.database.execute("INSERT OR IGNORE INTO lines VALUES (?)", [key]).rowcount:
            problem = "An earlier line has the same custom_id."
        done = self.database.execute("SELECT number, digest FROM answers WHERE id = ?", [key]).fetchone()
        if problem or not done:
            self.database.execute("INSERT INTO lacking VALUES (?, ?, ?)", [line.number, text, problem])
        elif done[1] not in (None, line.digest):
            raise ValueError(
                f"The request on line {line.number} has changed since line {done[0]} of {self.target} answered it. "
                "Delete that answer to have it made again, give the request a new custom_id, or choose another output."
            )

    def check_fingerprint(self, ours: str) -> None:
        for (theirs,) in self.database.execute("SELECT fingerprint FROM answers WHERE fingerprint != ?", [ours]):
            raise ValueError(
                f"{self.target} holds answers from {theirs}, and this model, with these flags and this release, is "
                f"{ours}. Run it as it was run before, or choose another output."
            )

    def lacking(self) -> Iterator[Line]:
        for number, text, problem in self.database.execute("SELECT * FROM lacking"):
            yield _read(number, text)._replace(problem=problem)

    def open_output(self) -> BinaryIO:
        """To add to. Failures that are about to be tried again leave it, as does a last line that a kill cut short."""
        if self.target.exists():
            with staged(self.target, durable=True) as staging, staging.open("wb") as file:
                shutil.copymode(self.target, staging)
                file.writelines(self._kept())
        return self.target.open("ab")

    def _kept(self) -> Iterator[bytes]:
        for _, text, answer in self._answers():
            is_asked = self.database.execute("SELECT 1 FROM lines WHERE id = ?", [_key(answer["custom_id"])]).fetchone()
            if succeeded(answer) or not (answer["error"] or is_asked):
                yield text if text.endswith(b"\n") else text + b"\n"

    def _answers(self) -> Iterator[tuple[int, bytes, Json]]:
        if not self.target.exists():
            return
        with self.target.open("rb") as file:
            for number, text in enumerate(file, start=1):
                try:
                    answer = json.loads(text)
                    answer["custom_id"], succeeded(answer)
                except (ValueError, LookupError, TypeError) as error:
                    if text.strip() and (text.endswith(b"\n") or not OPENING.startswith(text[: len(OPENING)])):
                        problem = f"Line {number} of {self.target} is no batch's answer."
                        raise ValueError(f"{problem} Choose another output.") from error
                else:
                    yield number, text, answer


def _key(custom_id: Any) -> bytes:
    return hashlib.sha256(json.dumps(custom_id).encode()).digest()[:16]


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
    # The order of the body's own fields means nothing, but that of a schema's does.
    digest = hashlib.sha256(json.dumps([given["url"], sorted(body.items())]).encode()).hexdigest()[:32]
    return Line(number, custom_id, given["url"], json.dumps(body).encode(), digest)
