"""One streaming client for any server that has OpenAI's /v1/completions."""

import asyncio
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import httpx

TIMEOUT = 600  # seconds without a byte


@dataclass(frozen=True)
class Stream:
    sent: float
    arrivals: list[float]  # of each chunk that has a choice
    tokens: int


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str | None
    api_key: str | None

    @classmethod
    def at(cls, url: str, api_key: str | None = None) -> "Endpoint":
        root = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        return cls(root, cls(root, None, api_key).get("/v1/models")["data"][0]["id"], api_key)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    def get(self, path: str) -> Any:
        try:
            return httpx.get(self.url + path, headers=self.headers, trust_env=False).raise_for_status().json()
        except (httpx.HTTPError, httpx.InvalidURL, json.JSONDecodeError) as error:
            raise ValueError(f"Cannot read {self.url}{path}: {error}") from error

    def run(self, prompts: Sequence[list[int]], max_tokens: int, **fields: Any) -> list[Stream]:
        """Send all the prompts at once."""

        async def together() -> list[Stream]:
            limits = httpx.Limits(max_connections=None)
            async with httpx.AsyncClient(headers=self.headers, timeout=TIMEOUT, limits=limits, trust_env=False) as http:
                return await asyncio.gather(*(self._stream(http, prompt, max_tokens, fields) for prompt in prompts))

        try:
            return asyncio.run(together())
        except httpx.HTTPError as error:
            raise ValueError(f"A request to {self.url} failed: {error!r}") from error

    async def _stream(self, http: httpx.AsyncClient, prompt: list[int], max_tokens: int, fields: dict) -> Stream:
        body = {"model": self.model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}, **fields}
        sent, lines = time.perf_counter(), []
        async with http.stream("POST", f"{self.url}/v1/completions", json=body) as response:
            async for line in response.aiter_lines():  # parsed afterwards, as the client shares the server's cores
                lines.append((time.perf_counter(), line))
        chunks = [
            (at, json.loads(line[5:])) for at, line in lines if line.startswith("data:") and "[DONE]" not in line[:14]
        ]
        tokens = (chunks[-1][1].get("usage") or {}).get("completion_tokens") if chunks else None
        if tokens != max_tokens:
            said = " ".join(line for _, line in lines[-4:])[-400:]
            raise ValueError(
                f"{self.url} gave {tokens} of {max_tokens} tokens, with status {response.status_code}: {said}"
            )
        return Stream(sent, [at for at, chunk in chunks if chunk.get("choices")][:max_tokens], tokens)
