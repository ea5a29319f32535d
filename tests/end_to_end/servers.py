"""Real server processes on loopback, and a client for them."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.service.requests import tokens

COMMAND = [sys.executable, "-m", "latentserve.service"]
GREETING = [{"role": "user", "content": "Hi"}]


def program(name):
    """Return a system program's path. Without it the test is skipped, except in CI."""
    path = shutil.which(name)
    if not path and not os.environ.get("LATENTSERVE_TEST_EVERYTHING"):
        pytest.skip(f"{name} is not installed")
    assert path, f"{name} is not installed"
    return path


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


class Client(httpx.Client):
    def __init__(self, url, **options):
        super().__init__(base_url=url, timeout=300, trust_env=False, **options)
        self.url = url

    def from_address(self, address):
        return Client(self.url, transport=httpx.HTTPTransport(local_address=address))

    def answer(self, route="/generate", **body):
        """Post a request that must succeed, and return its JSON."""
        response = self.post(route, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, route="/generate", **body):
        """Post a streaming request, check the stream's framing, and return its chunks."""
        *events, done, rest = self.post(route, json=body | {"stream": True}).content.decode("ascii").split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        assert all(len(event.splitlines()) == 1 for event in events)
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def metric(self, name):
        families = text_string_to_metric_families(self.get("/metrics").text)
        return sum(
            sample.value for family in families for sample in family.samples if sample.name == f"latentserve_{name}"
        )


def refusal(response, status=400):
    """Return the error of a response that must have this status, and be in OpenAI's format."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def cached_tokens(client, **headers):
    """Send a fixed prompt of 49 tokens, and return how many of them came from the prefix cache."""
    answer = client.post("/generate", json={"prompt": tokens(49), "max_tokens": 1}, headers=headers).json()
    return answer["usage"]["cached_tokens"]


@contextmanager
def serving(folder, log, *flags, command=COMMAND, start_seconds=300):
    """Run `latentserve serve`, and yield a client whose `process` and `log` are the server's."""
    with log.open("w") as output:
        arguments = [*command, "serve", str(folder), "--port", "0", "--threads", "1", *map(str, flags)]
        process = subprocess.Popen(arguments, stdout=output, stderr=output)

    def ready():
        assert process.poll() is None, log.read_text()
        return re.search(r"Ready on (\S+):", log.read_text())

    try:
        with Client(wait_until(ready, start_seconds)[1]) as client:
            client.process = process
            client.log = log
            yield client
    finally:
        process.kill()
        process.wait()
