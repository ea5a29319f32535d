"""`latentserve run-batch`: a file of requests in OpenAI's batch format, answered by the server's routes with no socket.

The output file also records the run's progress, so a later run does only what is missing or failed. What is known of
each line is kept in a temporary SQLite database, so memory does not grow with the files.
"""

import asyncio
import hashlib
import json
import math
import secrets
import shutil
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import httpx
from filelock import FileLock, Timeout

from latentserve.kernels.progress import PROGRESS, progress_task
from latentserve.kernels.staging import staged
from latentserve.model.loader.names import DEFAULT_SOURCE
from latentserve.service.api.app import create_app
from latentserve.service.api.core.grammars import Grammars
from latentserve.service.api.core.registry import ModelRegistry
from latentserve.service.api.core.state import LoadedModel, ServerState
from latentserve.service.api.http.body import MAX_BODY_BYTES
from latentserve.service.api.http.encoding import Json
from latentserve.service.api.options import ServedModels, ServerOptions
from latentserve.service.cli.batch_migration import fingerprint_in_0_3
from latentserve.service.cli.process import load_engines
from latentserve.service.engine.engines import Engines
from latentserve.service.engine.options import EngineOptions

ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/generate", "/score", "/tokenize"),
    *("/v1/embeddings", "/v1/rerank", "/v2/rerank", "/rerank"),
)
RESULT_PREFIX = b'{"id": "batch_req_'  # how every line of the output starts
UTF8_BOM = b"\xef\xbb\xbf"
IN_FLIGHT_PER_SEQUENCE = 2  # times --max-num-seqs, so that a request is waiting whenever a sequence finishes
RETRY_SECONDS = 0.5


def run_batch(input_path: Path, output_path: Path, options: EngineOptions, served_model_name: str | None) -> int:
    """Answer the requests that the output lacks, and return how many of them failed."""
    output = output_path.resolve()
    lock = FileLock(output.with_name(f".{output.name}.lock"), blocking=False)
    try:
        if output.exists() and output.samefile(input_path):
            raise ValueError(f"The output {output_path} is the input. Choose another.")
        if output.exists() and not output.is_file():
            raise ValueError(f"The output {output_path} is not a plain file, which a later run could go on with.")
        with input_path.open("rb") as input_file, lock, closing(sqlite3.connect("")) as database:
            batch = Batch(database, input_file, output)
            engines = load_engines(options)
            # A vision tower changes no answer that a model gave without it, so it may join a run that had none.
            text_only = engines.combine_fingerprints(lambda fingerprint, _: fingerprint.without_tower().name)
            batch.check_fingerprint(engines.fingerprint, text_only, fingerprint_in_0_3(engines))
            if count := batch.num_without_digest:
                print(f"{count} answers name no request or model, and are kept as they are.", file=sys.stderr)
            with PROGRESS:
                engines.warm_up()
                num_failed = asyncio.run(_answer_pending(batch, engines, options, served_model_name))
    except Timeout as error:
        raise ValueError(f"Another run is writing {output_path}. Wait for it, or choose another output.") from error
    except OSError as error:
        raise ValueError(f"Cannot use {error.filename or output_path}: {error.strerror}.") from error
    ending = "says why. Run again to retry them" if num_failed else "has every line's answer"
    print(f"Answered {batch.num_pending} lines, {num_failed} of them with an error. {output_path} {ending}.")
    return num_failed


class InputLine(NamedTuple):
    """One request of the input file. A line that is no valid request has a `problem`, and is not sent."""

    number: int
    custom_id: Any
    url: str = ""
    body: bytes = b""
    digest: str | None = None  # of its url and body, by which a later run sees that it has changed
    problem: str | None = None

    @classmethod
    def parse(cls, number: int, text: bytes) -> "InputLine":
        if len(text) > MAX_BODY_BYTES:
            return cls(number, None, problem=f"It is over {MAX_BODY_BYTES} bytes.")
        try:
            raw = json.loads(text.decode("utf-8-sig"))
        except (ValueError, RecursionError) as error:
            return cls(number, None, problem=f"It is not JSON in UTF-8: {error}.")
        if not isinstance(raw, dict) or type(raw.get("custom_id")) not in (str, int):
            return cls(number, None, problem="It must be an object with a custom_id, a url and a body.")
        custom_id = raw["custom_id"]
        if raw.get("url") not in ROUTES or raw.get("method", "POST") not in ("POST", "post"):
            return cls(number, custom_id, problem=f"It must POST to one of {', '.join(ROUTES)}.")
        body = raw.get("body")
        if not isinstance(body, dict) or body.get("stream"):
            return cls(number, custom_id, problem="Its body must be an object, and cannot ask for a stream.")
        # Only the top-level fields are sorted. Their order means nothing, but the order of a schema's fields does.
        digest = hashlib.sha256(json.dumps([raw["url"], sorted(body.items())]).encode()).hexdigest()[:32]
        return cls(number, custom_id, raw["url"], json.dumps(body).encode(), digest)

    def result(self, response: Json | None, fingerprint: str) -> Json:
        """Return the output file's line for this request."""
        error = {"code": "invalid_line", "message": f"Line {self.number}: {self.problem}", "line": self.number}
        return {
            "id": f"batch_req_{secrets.token_hex(12)}",
            "custom_id": self.custom_id,
            "response": response,
            "error": error if self.problem else None,
            "request_digest": self.digest,
            "system_fingerprint": fingerprint,
        }


class OutputLine(NamedTuple):
    """One result in the output file of an earlier run."""

    number: int
    text: bytes
    result: Json
    key: bytes  # the database key of its `custom_id`
    succeeded: bool


def _succeeded(result: Json) -> bool:
    return not result["error"] and result["response"]["status_code"] == 200


def _id_key(custom_id: Any) -> bytes:
    """Return a database key of fixed size, which tells the string "1" from the number 1."""
    return hashlib.sha256(json.dumps(custom_id).encode()).digest()[:16]


class Batch:
    """The input's requests, matched against the output's results. The constructor changes no file."""

    def __init__(self, database: sqlite3.Connection, input_file: BinaryIO, output: Path) -> None:
        self.database = database
        self.output = output
        database.execute("CREATE TABLE requests (id PRIMARY KEY) WITHOUT ROWID")  # all valid lines of the input
        database.execute("CREATE TABLE pending (number PRIMARY KEY, text, problem)")  # the lines to answer now
        database.execute("CREATE TABLE successes (id PRIMARY KEY, number, digest, fingerprint) WITHOUT ROWID")
        for line in self._read_output():
            if line.succeeded:
                row = (line.key, line.number, line.result.get("request_digest"), line.result.get("system_fingerprint"))
                database.execute("INSERT OR IGNORE INTO successes VALUES (?, ?, ?, ?)", row)
        for number, text in _read_input(input_file):
            self._add_request(InputLine.parse(number, text), text)
        (self.num_pending,) = database.execute("SELECT count(*) FROM pending").fetchone()
        (self.num_without_digest,) = database.execute("SELECT count(*) FROM successes WHERE digest IS NULL").fetchone()

    def _add_request(self, line: InputLine, text: bytes) -> None:
        key = _id_key(line.custom_id)
        problem = line.problem
        if not problem:
            is_new = self.database.execute("INSERT OR IGNORE INTO requests VALUES (?)", [key]).rowcount
            problem = None if is_new else "An earlier line has the same custom_id."
        success = self.database.execute("SELECT number, digest FROM successes WHERE id = ?", [key]).fetchone()
        if problem or not success:
            self.database.execute("INSERT INTO pending VALUES (?, ?, ?)", [line.number, text, problem])
            return
        output_number, digest = success
        if digest not in (None, line.digest):
            raise ValueError(
                f"The request on line {line.number} has changed since line {output_number} of {self.output} answered "
                "it. Delete that answer to have it made again, give the request a new custom_id, or choose another "
                "output."
            )

    def check_fingerprint(self, fingerprint: str, *earlier_fingerprints: str) -> None:
        """Refuse to add to results that another model or other flags gave, in this release or the one before."""
        accepted = [fingerprint, *earlier_fingerprints]
        query = f"SELECT fingerprint FROM successes WHERE fingerprint NOT IN ({', '.join('?' * len(accepted))})"
        row = self.database.execute(query, accepted).fetchone()
        if row:
            raise ValueError(
                f"{self.output} holds answers from {row[0]}, and this model, with these flags and this release, is "
                f"{fingerprint}. Run it as it was run before, or choose another output."
            )

    def pending_lines(self) -> Iterator[InputLine]:
        for number, text, problem in self.database.execute("SELECT * FROM pending"):
            yield InputLine.parse(number, text)._replace(problem=problem)

    def open_output(self) -> BinaryIO:
        """Open the output for appending, without the failures that will be retried or a line that a kill cut short."""
        if self.output.exists():
            with staged(self.output, durable=True) as staging, staging.open("wb") as file:
                shutil.copymode(self.output, staging)
                file.writelines(self._lines_to_keep())
        return self.output.open("ab")

    def _lines_to_keep(self) -> Iterator[bytes]:
        for line in self._read_output():
            is_requested = self.database.execute("SELECT 1 FROM requests WHERE id = ?", [line.key]).fetchone()
            will_be_redone = line.result["error"] or is_requested
            if line.succeeded or not will_be_redone:
                yield line.text if line.text.endswith(b"\n") else line.text + b"\n"

    def _read_output(self) -> Iterator[OutputLine]:
        if not self.output.exists():
            return
        with self.output.open("rb") as file:
            for number, text in enumerate(file, start=1):
                try:
                    result = json.loads(text)
                    line = OutputLine(number, text, result, _id_key(result["custom_id"]), _succeeded(result))
                except (ValueError, LookupError, TypeError) as error:
                    is_cut_short = not text.endswith(b"\n") and RESULT_PREFIX.startswith(text[: len(RESULT_PREFIX)])
                    if text.strip() and not is_cut_short:
                        problem = f"Line {number} of {self.output} is no batch's answer."
                        raise ValueError(f"{problem} Choose another output.") from error
                else:
                    yield line


def _read_input(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yield the lines that are not blank, with their numbers. An overlong line is cut just past the limit."""
    for number, text in enumerate(iter(lambda: file.readline(MAX_BODY_BYTES + 1), b""), start=1):
        rest = text
        while rest and not rest.endswith(b"\n"):
            rest = file.readline(MAX_BODY_BYTES)
        if text.removeprefix(UTF8_BOM).strip():
            yield number, text


async def _answer_pending(batch: Batch, engines: Engines, options: EngineOptions, model_name: str | None) -> int:
    """Send the pending lines through the application, and append each result as it comes. Returns how many failed."""
    state = ServerState(ServerOptions(diagnostics=False, stall_timeout=math.inf), logs_requests=False)
    models = ServedModels.of([(model_name or options.model or DEFAULT_SOURCE, options)])
    registry = ModelRegistry(state, models, load_engines)
    registry.start(LoadedModel(engines, Grammars(engines.generator)))
    transport = httpx.ASGITransport(create_app(registry), raise_app_exceptions=False)
    lines = batch.pending_lines()  # all the tasks take from this one iterator

    async def answer_lines() -> int:
        num_failed = 0
        for line in lines:
            response = None if line.problem else await _post(client, line)
            result = line.result(response, engines.fingerprint)
            output.write(json.dumps(result).encode() + b"\n")
            output.flush()
            if not _succeeded(result):
                num_failed += 1
            PROGRESS.advance(progress_bar)
        return num_failed

    try:
        async with httpx.AsyncClient(transport=transport, base_url="http://batch", trust_env=False) as client:
            with batch.open_output() as output, progress_task("Answering", batch.num_pending) as progress_bar:
                num_tasks = IN_FLIGHT_PER_SEQUENCE * options.max_num_seqs
                return sum(await asyncio.gather(*(answer_lines() for _ in range(num_tasks))))
    finally:
        state.stop()


async def _post(client: httpx.AsyncClient, line: InputLine) -> Json:
    while (response := await client.post(line.url, content=line.body)).status_code == 429:
        await asyncio.sleep(RETRY_SECONDS)  # the other lines filled the server, so this one is not at fault
    if response.status_code == 503:
        raise ValueError(response.json()["error"]["message"])
    request_id = response.headers.get("x-request-id")
    return {"status_code": response.status_code, "request_id": request_id, "body": response.json()}
