"""One streaming client for any server that has OpenAI's /v1/completions.

It shares the servers' cores, so it does little while they work: a thread for each stream notes when lines arrive.
"""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

TIMEOUT = 600  # seconds without a byte
DIRECT = build_opener(ProxyHandler({}))


@dataclass(frozen=True)
class Stream:
    sent: float
    arrivals: list[float]  # of each chunk that has a choice
    tokens: int = 0  # as the server counts them


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str | None
    api_key: str | None
    fields: Mapping[str, Any] = field(default_factory=dict)  # more for every request

    @classmethod
    def at(cls, url: str, api_key: str | None = None) -> "Endpoint":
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
        """Send all the prompts at once."""
        body = {"model": self.model, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, **self.fields}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        with ThreadPoolExecutor(len(prompts)) as pool:
            received = list(pool.map(self._receive, [body | {"prompt": prompt} for prompt in prompts]))
        return [self._parse(sent, lines, max_tokens) for sent, lines in received]

    def _receive(self, body: dict[str, Any]) -> tuple[float, list[tuple[float, bytes]]]:
        sent = time.perf_counter()
        with self._open("/v1/completions", json.dumps(body).encode()) as response:
            return sent, [(time.perf_counter(), line) for line in response]

    def _parse(self, sent: float, lines: list[tuple[float, bytes]], max_tokens: int) -> Stream:
        chunks = [(at, json.loads(line[5:])) for at, line in lines if line.startswith((b"data: {", b"data:{"))]
        last = chunks[-1][1] if chunks else {}
        tokens = (last.get("usage") or {}).get("completion_tokens")
        if not tokens or (tokens != max_tokens and self.fields.get("ignore_eos", True)):
            raise ValueError(f"{self.url} did not stream the {max_tokens} tokens asked for. It ended with {last}.")
        return Stream(sent, [at for at, chunk in chunks if chunk.get("choices")][:tokens], tokens)

    @contextmanager
    def _open(self, path: str, body: bytes | None = None) -> Iterator[HTTPResponse]:
        key = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        request = Request(self.url + path, body, {"Content-Type": "application/json", **key})
        try:
            with DIRECT.open(request, timeout=TIMEOUT) as response:
                yield response
        except (OSError, HTTPException, json.JSONDecodeError) as error:
            said = error.read(400).decode(errors="replace") if isinstance(error, HTTPError) else ""
            raise ValueError(f"{self.url}{path} failed: {error} {said}") from error
