"""A streaming client for any server that has OpenAI's /v1/completions, and a way to start ours as a subprocess.

The client shares the servers' cores, so it does little while they work: a thread for each stream notes when its lines
arrive, and they are parsed afterwards.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from http.client import HTTPException, HTTPResponse
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import psutil

from latentserve.service.engine.options import EngineOptions

TIMEOUT = 600  # seconds without a byte
NO_PROXY = build_opener(ProxyHandler({}))

TimedLine = tuple[float, bytes]


@dataclass(frozen=True)
class Stream:
    """The times of one streamed completion, by `time.perf_counter`."""

    sent: float
    arrivals: list[float]  # of each chunk that has a choice
    num_tokens: int = 0  # as the server counts them

    @property
    def time_to_first_token(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def inter_token_latencies(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]


@dataclass(frozen=True)
class Endpoint:
    """An OpenAI-compatible server."""

    url: str
    model: str | None
    api_key: str | None
    extra_body: Mapping[str, Any] = field(default_factory=dict)  # fields for every completion request

    @classmethod
    def connect(cls, url: str, api_key: str | None = None) -> "Endpoint":
        """Return the endpoint for the first model that the server lists."""
        root = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        match cls(root, None, api_key).get("/v1/models"):
            case {"data": [{"id": model}, *_]}:
                return cls(root, model, api_key)
        raise ValueError(f"{root}/v1/models lists no model. Give the root of an OpenAI-compatible server.")

    def get(self, path: str) -> Any:
        with self._open(path) as response:
            return json.load(response)

    def post(self, path: str, body: dict[str, Any]) -> Any:
        with self._open(path, json.dumps(body).encode()) as response:
            return json.load(response)

    def run(self, prompts: Sequence[list[int]], max_tokens: int) -> list[Stream]:
        """Send all the prompts at once, and time their streams."""
        body = {
            "model": self.model,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            **self.extra_body,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        with ThreadPoolExecutor(len(prompts)) as pool:
            received = list(pool.map(self._receive, [body | {"prompt": prompt} for prompt in prompts]))
        return [self._parse(sent, lines, max_tokens) for sent, lines in received]

    def _receive(self, body: dict[str, Any]) -> tuple[float, list[TimedLine]]:
        sent = time.perf_counter()
        with self._open("/v1/completions", json.dumps(body).encode()) as response:
            return sent, [(time.perf_counter(), line) for line in response]

    def _parse(self, sent: float, lines: list[TimedLine], max_tokens: int) -> Stream:
        chunks = [
            (arrival, json.loads(line.removeprefix(b"data:")))
            for arrival, line in lines
            if line.startswith((b"data: {", b"data:{"))
        ]
        last = chunks[-1][1] if chunks else {}
        num_tokens = (last.get("usage") or {}).get("completion_tokens")
        may_end_early = not self.extra_body.get("ignore_eos", True)
        if not num_tokens or (num_tokens != max_tokens and not may_end_early):
            raise ValueError(f"{self.url} did not stream the {max_tokens} tokens asked for. It ended with {last}.")
        arrivals = [arrival for arrival, chunk in chunks if chunk.get("choices")]
        return Stream(sent, arrivals[:num_tokens], num_tokens)

    @contextmanager
    def _open(self, path: str, body: bytes | None = None) -> Iterator[HTTPResponse]:
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        try:
            with NO_PROXY.open(Request(self.url + path, body, headers), timeout=TIMEOUT) as response:
                yield response
        except (OSError, HTTPException, json.JSONDecodeError) as error:
            detail = error.read(400).decode(errors="replace") if isinstance(error, HTTPError) else ""
            raise ValueError(f"{self.url}{path} failed: {error} {detail}") from error


@dataclass(frozen=True)
class ChildServer:
    endpoint: Endpoint
    process: psutil.Process
    seconds_to_ready: float

    def resident_megabytes(self) -> float:
        return self.process.memory_info().rss / 1e6


@contextmanager
def start_server(options: EngineOptions) -> Iterator[ChildServer]:
    """Run `latentserve serve` on a free loopback port for as long as the block lasts."""
    access_settings = ("LATENTSERVE_API_KEY", "LATENTSERVE_SSL_", "LATENTSERVE_CONFIG")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(access_settings)}
    for name, value in asdict(options).items():
        if value is not None:
            environment[f"LATENTSERVE_{name.upper()}"] = "\n".join(value) if isinstance(value, list) else str(value)
    flags = ["--host", "127.0.0.1", "--port", "0", "--diagnostics"]
    command = [sys.executable, "-m", "latentserve.service", "serve", *flags]
    with tempfile.NamedTemporaryFile() as log:
        start = time.monotonic()
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        try:
            url = _wait_until_ready(process, Path(log.name))
            seconds = time.monotonic() - start
            yield ChildServer(Endpoint.connect(url), psutil.Process(process.pid), seconds)
        finally:
            process.kill()
            process.wait()


def _wait_until_ready(process: subprocess.Popen, log: Path) -> str:
    """Return the URL on the server's Ready line."""
    while True:
        output = log.read_text(errors="replace")
        if ready := re.search(r"Ready on (\S+):", output):
            return ready[1]
        if process.poll() is not None:
            raise ValueError(f"The server did not start. It said:\n{output}")
        time.sleep(0.05)
