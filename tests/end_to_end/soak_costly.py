"""The part of the soak that runs costly requests, and watches what they do to another client and to memory."""

import asyncio
import json
import multiprocessing
import time
from collections import Counter
from contextlib import suppress
from urllib.parse import urlsplit

import psutil
import uvloop

SECONDS = 12  # for each input, after which its clients hang up
USER = [{"role": "user", "content": "Hi"}]
ENDLESS = {"max_tokens": 2000, "ignore_eos": True}
SCORED = {"echo": True, "logprobs": 5, "max_tokens": 1, "stream": True}


def ids(count, first=0):
    return [100 + (first + 7 * place) % 200 for place in range(count)]


def chat(schema, **fields):
    return {"messages": USER, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}, **fields}


PATTERNS = {"type": "object", "patternProperties": {f"^k{i}_[a-z]+$": {"type": "null"} for i in range(1500)}}
SLOW_TO_COMPILE = {"messages": USER, "structured_outputs": {"grammar": f"start: %json {json.dumps(PATTERNS)}"}}
SLOW_MASKS = {"anyOf": [{"type": "string", "pattern": f"^[a-z {i % 10}]{{{3000 + i}}}$"} for i in range(30)]}
TIED = {"type": "bidirectional", "spans": [[0, 4096]]}
CHECKERED = {"type": "dense", "visible": [[(row + key + 1) % 2 for key in range(1024)] for row in range(1024)]}

# A route, a body, and how many are sent at once at the usual size.
COSTLY = {
    "1,500 patternProperties": ("/v1/chat/completions", chat(PATTERNS), 6),
    "the same within a grammar": ("/v1/chat/completions", SLOW_TO_COMPILE, 6),
    "slow grammar masks, n 64": ("/v1/chat/completions", chat(SLOW_MASKS, n=64), 1),
    "echo of 2,048, n 128": ("/v1/completions", {"prompt": ids(2048), "n": 128, **SCORED}, 1),
    "echo of 64 x 500": ("/v1/completions", {"prompt": [ids(500, first % 2) for first in range(64)], **SCORED}, 1),
    "dense mask of 1,024": ("/generate", {"prompt": ids(1024), "mask": CHECKERED, "max_tokens": 1}, 1),
    "bidirectional span of 4,096": ("/generate", {"prompt": ids(4096), "mask": TIED, "max_tokens": 1}, 1),
    "n 64": ("/v1/completions", {"prompt": "Once", "n": 64, **ENDLESS}, 1),
    "1,024 prompts": ("/v1/completions", {"prompt": [ids(8, first) for first in range(1024)], **ENDLESS}, 1),
    "n 128, top_logprobs 20": ("/v1/chat/completions", {"messages": USER, "n": 128, "top_logprobs": 20}, 1),
    "tokenize 1M emoji": ("/tokenize", {"prompt": "😀" * 1_000_000}, 6),
    "tokenize 1 MiB of digits": ("/tokenize", {"prompt": "1" * 2**20}, 6),
    "detokenize 1M ids": ("/detokenize", {"tokens": ids(2**20)}, 1),
    "4,096 messages": ("/tokenize", {"messages": USER * 4096}, 1),
    "4M ids": ("/generate", {"prompt": [1] * 4_000_000}, 1),
}


async def post(url, path, data):
    reader, writer = await asyncio.open_connection(urlsplit(url).hostname, urlsplit(url).port, limit=2**20)
    writer.writelines([f"POST {path} HTTP/1.0\r\nContent-Length: {len(data)}\r\n\r\n".encode(), data])
    return reader, writer


async def send_all(url, path, body, copies):
    """The statuses, with 499 for a client that hung up and `reset` for one refused while it was still sending."""
    data = json.dumps(body).encode()

    async def one():
        reader, writer = await post(url, path, data)
        try:
            async with asyncio.timeout(SECONDS):
                status = int((await reader.readline()).split()[1])
                while await reader.read(2**20):
                    pass
                return status
        except TimeoutError:
            return 499
        except ConnectionError:
            return "reset"
        finally:
            writer.transport.abort()

    return dict(Counter(await asyncio.gather(*(one() for _ in range(copies)))))


async def short_requests(url, over):
    """For each, the steps that ended before the one that ran it, and its seconds. A second stream counts the steps."""
    steps = 0
    waits = []

    async def stream(body):
        return await post(url, "/generate", json.dumps(body | {"stream": True}).encode())

    async def count_steps():
        nonlocal steps
        while True:
            # So hot that no guess is right, and each step gives it one token.
            reader, writer = await stream({"prompt": [5], "max_tokens": 500, "ignore_eos": True, "temperature": 2})
            async for line in reader:
                steps += line.startswith(b"data: {")
            writer.close()

    counter = asyncio.create_task(count_steps())
    while not steps:
        await asyncio.sleep(0.01)
    while not waits or not over.is_set():
        reader, writer = await stream({"prompt": "The capital of France is", "max_tokens": 2})
        before = steps
        start = time.monotonic()
        while not (line := await reader.readline()).startswith(b'data: {"text"'):
            assert line, "a short request was refused"
        waits.append((max(0, steps - before - 1), time.monotonic() - start))
        writer.close()
        await asyncio.sleep(0.2)
    counter.cancel()
    return waits


def other_client(url, over, results):
    results.put(asyncio.run(short_requests(url, over)))


def memory(pid):
    """Of the server and its children."""
    total = 0
    server = psutil.Process(pid)
    for process in (server, *server.children()):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


async def with_peak_memory(pid, work):
    task = asyncio.create_task(work)
    peak = 0
    while not task.done():
        peak = max(peak, memory(pid))
        await asyncio.wait([task], timeout=0.05)
    return task.result(), peak


def run_costly(server, name, scale):
    """Returns the peak of memory, and the most steps that another client waited."""
    path, body, copies = COSTLY[name]
    over = multiprocessing.Event()
    results = multiprocessing.Queue()
    other = multiprocessing.Process(target=other_client, args=(server.url, over, results))
    other.start()
    start = time.monotonic()
    work = send_all(server.url, path, body, copies * scale)
    statuses, peak = uvloop.run(with_peak_memory(server.process.pid, work))
    print(f"{name}, x{scale}: {statuses} in {time.monotonic() - start:.1f} s, with at most {peak / 1e6:.0f} MB")
    over.set()
    steps, seconds = map(sorted, zip(*results.get(timeout=120), strict=True))
    other.join()
    median = steps[len(steps) // 2]
    print(f"  {len(steps)} short requests waited {median} steps, and at most {steps[-1]} and {seconds[-1]:.2f} s")
    return peak, steps[-1]
