"""Speculation on real text, in turns with our own plain decoding and with a peer's speculation."""

import statistics
from dataclasses import replace

from latentserve.service.bench.client import Endpoint, Stream
from latentserve.service.bench.jobs import JOBS, Job
from latentserve.service.bench.serving import Json, spread


def _rate(streams: list[Stream]) -> float:
    """Tokens a second, after the first."""
    seconds = max(stream.arrivals[-1] for stream in streams) - min(stream.arrivals[0] for stream in streams)
    return sum(stream.tokens - 1 for stream in streams) / seconds if seconds else float("nan")


def _time(job: Job, servers: dict[str, Endpoint], rounds: int) -> Json:
    chats = ({"messages": [{"role": "user", "content": question}]} for question in job.questions)
    prompts = [servers["guessing"].post("/tokenize", chat)["tokens"] for chat in chats]
    rates: dict[str, list[float]] = {name: [] for name in servers}
    for number in range(rounds):
        for name, server in list(servers.items())[:: -1 if number % 2 else 1]:
            asking = replace(server, fields={"ignore_eos": False, **job.fields})
            rates[name].append(_rate(asking.run(prompts, job.max_tokens)))
    ours = rates["guessing"]
    return {
        "description": job.description,
        "kind": job.kind,
        "tokens_per_s": {name: statistics.median(own) for name, own in rates.items()},
        "ratios": {
            name: spread([a / b for a, b in zip(ours, own, strict=True)])
            for name, own in rates.items()
            if own is not ours
        },
    }


def measure(guessing: Endpoint, plain: Endpoint, peer: Endpoint | None, rounds: int) -> Json:
    servers = {"guessing": guessing, "plain": plain} | ({"peer": peer} if peer else {})
    jobs = [_time(job, servers, rounds) for job in JOBS]
    means = {
        kind: statistics.geometric_mean(job["ratios"]["plain"]["median"] for job in jobs if job["kind"] == kind)
        for kind in ("copying", "fresh")
    }
    return {"jobs": jobs, "means": means}
