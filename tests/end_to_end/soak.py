"""Overload and misuse against a server that it starts on loopback. It reports times and memory, so it is no test.

python -m tests.end_to_end.soak MINUTES [MODEL]

It first runs each costly input alone, and then ten times as many at once. With 0 minutes, that is all that it does.
"""

import asyncio
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import urlopen

import psutil

from latentserve.model.loader.names import DEFAULT_MODEL
from tests.end_to_end.servers import serving, wait_until
from tests.end_to_end.soak_costly import COSTLY, USER, run_costly

MEMORY_CAP = 3 << 30  # of data, while input past the limits is sent
SIZING_GUIDE = 0.5e9 + 270e6 + 8192 * 23e3 + 1.2e9  # bytes: the program, the default model, the pool and open requests
FLAGS = "--threads", 2, "--kv-cache-tokens", 8192, "--max-queued-requests", 256
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"enum": [f"{i:030}" for i in range(100_000)]}}}
PAST_A_LIMIT = {
    "body": ("/generate", " " * (17 << 20)),
    "nesting": ("/generate", "[" * (15 << 20)),
    "arrays": ("/generate", "[" + "[]," * (5 << 20)),
    "values": ("/generate", '{"prompt": [' + "1," * (7 << 20) + "1]}"),
    "prompt as text": ("/generate", {"prompt": "word " * (3 << 20)}),
    "prompt as ids": ("/generate", {"prompt": [1] * 4_000_000}),
    "messages": ("/generate", {"messages": USER * 40_000}),
    "stop": ("/generate", {"prompt": "a", "stop": ["a"] * 200_000}),
    "dense mask": ("/generate", {"prompt": "a", "mask": {"type": "dense", "visible": [[1] * 2000] * 2000}}),
    "prompts": ("/v1/completions", {"prompt": ["a"] * 200_000}),
    "n": ("/v1/completions", {"prompt": "a", "n": 10**9}),
    "schema": ("/v1/chat/completions", {"messages": USER, "response_format": SCHEMA}),
    "tokenize": ("/tokenize", {"prompt": "a" * (15 << 20)}),
    "benchmark": ("/diagnostics/benchmark", {"q_lens": [10**9]}),
}


async def exchange(url, path, body=None, *, leave_after=None, pause=0):
    """The status and the body, or 499 after hanging up. With `pause`, it reads slowly."""
    reader, writer = await asyncio.open_connection(urlsplit(url).hostname, urlsplit(url).port, limit=1024)
    data = b"" if body is None else body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\n"
    writer.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
    received = b""
    try:
        async with asyncio.timeout(leave_after):
            while piece := await reader.read(1024):
                received += piece
                await asyncio.sleep(pause)
    except TimeoutError:
        return 499, b""
    finally:
        writer.close()
    return 500 if b'data: {"error"' in received else int(received[9:12]), received.partition(b"\r\n\r\n")[2]


def probe(url, over, slowest):
    while not over.wait(0.05):
        start = time.monotonic()
        urlopen(f"{url}/health").close()
        slowest.value = max(slowest.value, time.monotonic() - start)


@contextmanager
def probed(url):
    """Times /health on new connections, from a process that the other clients do not hold up."""
    over = multiprocessing.Event()
    slowest = multiprocessing.Value("d")
    prober = multiprocessing.Process(target=probe, args=(url, over, slowest))
    prober.start()
    try:
        yield slowest
    finally:
        over.set()
        prober.join()
    print(f"  /health: {'FAILED' if prober.exitcode else 'always 200'}, in at most {slowest.value:.3f} s")


async def burst(server):
    bodies = [{"prompt": f"The number {i} is", "max_tokens": 4} for i in range(10)]
    expected = [server.answer(**body)["token_ids"] for body in bodies]
    replies = enumerate(await asyncio.gather(*(exchange(server.url, "/generate", bodies[i % 10]) for i in range(1000))))
    return Counter(
        status if status != 200 else "right" if json.loads(body)["token_ids"] == expected[i % 10] else "wrong"
        for i, (status, body) in replies
    )


def misuse(draw):
    """A route, a body, and how to read the answer."""
    prompt = [draw.randrange(20, 300) for _ in range(draw.choice([3, 20, 60, draw.randrange(1, 400)]))]
    body = {"prompt": prompt, "max_tokens": draw.randrange(40), "temperature": draw.choice([0, 1])}
    chat = {"messages": [{"role": "user", "content": str(prompt[:8])}], "max_tokens": 12, "n": 2}
    return draw.choice(
        [
            ("/generate", body, {}),
            ("/generate", body | {"stream": True, "mask": {"type": "window", "size": 8}}, {}),
            ("/v1/completions", body | {"echo": True, "logprobs": 3}, {}),
            ("/v1/chat/completions", chat | {"response_format": {"type": "json_object"}}, {}),
            ("/generate", body | {"stream": draw.random() < 0.5, "max_tokens": 999}, {"leave_after": draw.random()}),
            ("/generate", body | {"stream": True, "top_logprobs": 20}, {"pause": 0.2}),
            ("/generate", json.dumps(body).encode()[: draw.randrange(30)], {}),
            ("/generate", body | {draw.choice(["top_k", "mask", "stop", "nothing"]): 0.5}, {}),
        ]
    )


async def soak(server, minutes):
    statuses = Counter()
    end = time.monotonic() + 60 * minutes

    async def client(draw):
        while time.monotonic() < end:
            path, body, manner = misuse(draw)
            statuses[(await exchange(server.url, path, body, **manner))[0]] += 1

    clients = asyncio.gather(*(client(random.Random(seed)) for seed in range(12)))
    while not (await asyncio.wait([clients], timeout=60))[0]:
        print(f"  {psutil.Process(server.process.pid).memory_info().rss / 1e6:.0f} MB, {dict(statuses)}", flush=True)
    clients.result()
    return statuses


def costly(server):
    rows = []
    for name in COSTLY:
        for scale in (1, 10):
            with probed(server.url) as slowest:
                peak, steps = run_costly(server, name, scale)
            rows.append((slowest.value, steps, peak))
            wait_until(lambda: not server.metric("request_memory_bytes") + server.metric("kv_cache_usage_perc"), 30)
    seconds, steps, peak = map(max, zip(*rows, strict=True))
    print(f"At worst: /health in {seconds:.2f} s of 0.5, a wait of {steps} steps of 2,", end=" ")
    print(f"and {peak / 1e6:.0f} MB of the guide's {SIZING_GUIDE / 1e6:.0f}")


def main(minutes, model=DEFAULT_MODEL):
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with tempfile.TemporaryDirectory() as folder, serving(model, Path(folder, "log"), *FLAGS) as server:
        costly(server)
        if not float(minutes):
            return
        with probed(server.url):
            print("A burst of 1,000:", dict(asyncio.run(burst(server))))
        with probed(server.url):
            print("The soak:", dict(asyncio.run(soak(server, float(minutes)))))
        wait_until(lambda: not server.metric("kv_cache_usage_perc"), 10)
        print("No page is held. Tracebacks in the log:", server.log.read_text().count("Traceback"))
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        for name, (path, body) in PAST_A_LIMIT.items():
            content = body if isinstance(body, str) else json.dumps(body)
            start = time.monotonic()
            print(f"{name}: {server.post(path, content=content).status_code} in {time.monotonic() - start:.2f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
