"""The server under test, as a child process on loopback."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from latentserve.service.bench.client import Endpoint
from latentserve.service.engine.options import EngineOptions


@dataclass(frozen=True)
class Started:
    endpoint: Endpoint
    process: psutil.Process
    seconds_to_ready: float

    def megabytes(self) -> float:
        return self.process.memory_info().rss / 1e6


@contextmanager
def started(options: EngineOptions) -> Iterator[Started]:
    settings = {
        f"LATENTSERVE_{name.upper()}": "\n".join(value) if isinstance(value, list) else str(value)
        for name, value in asdict(options).items()
        if value is not None
    }
    environment = {name: value for name, value in os.environ.items() if name != "LATENTSERVE_API_KEY"} | settings
    command = [
        sys.executable,
        "-m",
        "latentserve.service",
        "serve",
        "--host",
        "127.0.0.1",
        "--port",
        "0",
        "--diagnostics",
    ]
    with tempfile.NamedTemporaryFile() as log:
        begin, process = time.monotonic(), subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        try:
            while not (ready := re.search(r"Ready on (\S+):", said := Path(log.name).read_text(errors="replace"))):
                if process.poll() is not None:
                    raise ValueError(f"The server did not start. It said:\n{said}")
                time.sleep(0.05)
            seconds = time.monotonic() - begin
            yield Started(Endpoint.at(ready[1]), psutil.Process(process.pid), seconds)
        finally:
            process.kill()
            process.wait()
