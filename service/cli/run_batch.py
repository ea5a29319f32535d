"""`latentserve run-batch`: a file of requests, answered by the server's own routes with no socket."""

import asyncio
import json
import math
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import httpx
from filelock import FileLock, Timeout

from latentserve.kernels.progress import PROGRESS, doing
from latentserve.service.api.app import create_app
from latentserve.service.api.core.grammars import Grammars
from latentserve.service.api.core.reply import Json
from latentserve.service.api.core.service import Service
from latentserve.service.api.options import ServerOptions
from latentserve.service.cli.batch_files import Batch, Line, succeeded
from latentserve.service.cli.process import load_engines
from latentserve.service.engine.engines import Engines
from latentserve.service.engine.options import EngineOptions

SPARE = 2  # lines in flight for each of the engine's seats, so that one is ready whenever a seat is free
RETRY_SECONDS = 0.5


def run_batch(source: Path, target: Path, options: EngineOptions, served_model_name: str | None) -> int:
    """Returns how many lines failed."""
    output = target.resolve()
    lock = FileLock(output.with_name(f".{output.name}.lock"), blocking=False)
    try:
        if output.exists() and output.samefile(source):
            raise ValueError(f"The output {target} is the input. Choose another.")
        if output.exists() and not output.is_file():
            raise ValueError(f"The output {target} is not a plain file, which a later run could go on with.")
        with source.open("rb") as given, lock, closing(sqlite3.connect("")) as database:
            batch, engines = Batch(database, given, output), load_engines(options)
            batch.check_fingerprint(engines.fingerprint)
            if batch.unmarked:
                print(f"{batch.unmarked} answers name no request or model, and are kept as they are.", file=sys.stderr)
            with PROGRESS:
                engines.warm_up()
                failed = asyncio.run(_run(batch, engines, options, served_model_name))
    except Timeout as error:
        raise ValueError(f"Another run is writing {target}. Wait for it, or choose another output.") from error
    except OSError as error:
        raise ValueError(f"Cannot use {error.filename or target}: {error.strerror}.") from error
    ending = "says why. Run again to retry them" if failed else "has every line's answer"
    print(f"Answered {batch.count} lines, {failed} of them with an error. {target} {ending}.")
    return failed


async def _run(batch: Batch, engines: Engines, options: EngineOptions, name: str | None) -> int:
    service = Service(ServerOptions(served_model_name=name, diagnostics=False, stall_timeout=math.inf), options)
    service.logs_requests = False
    service.start(engines, Grammars(engines.generator))
    transport, lines = httpx.ASGITransport(create_app(service), raise_app_exceptions=False), batch.lacking()

    async def work() -> int:
        failed = 0
        for line in lines:
            answer = line.answered(None if line.problem else await _post(client, line), engines.fingerprint)
            output.write(json.dumps(answer).encode() + b"\n")
            output.flush()
            failed += not succeeded(answer)
            PROGRESS.advance(task)
        return failed

    try:
        async with httpx.AsyncClient(transport=transport, base_url="http://batch", trust_env=False) as client:
            with batch.open_output() as output, doing("Answering", batch.count) as task:
                return sum(await asyncio.gather(*(work() for _ in range(SPARE * options.max_num_seqs))))
    finally:
        service.stop()


async def _post(client: httpx.AsyncClient, line: Line) -> Json:
    while (response := await client.post(line.url, content=line.body)).status_code == 429:
        await asyncio.sleep(RETRY_SECONDS)  # it met the other lines, and is not at fault
    if response.status_code == 503:
        raise ValueError(response.json()["error"]["message"])
    request_id = response.headers.get("x-request-id")
    return {"status_code": response.status_code, "request_id": request_id, "body": response.json()}
