"""Timing servers on the same work, in turns."""

import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from latentserve.service.bench.client import Endpoint, Stream
from latentserve.service.bench.ours import started
from latentserve.service.bench.workloads import SCALING, WORKLOADS, Runner, Workload, random_tokens
from latentserve.service.engine.options import EngineOptions

Json: TypeAlias = dict[str, Any]

CACHED_PROMPT, LONG_PROMPT = 1024, 1500
SAMPLED = {"temperature": 1, "top_p": 0.95}
SCORING = {"echo": True, "logprobs": 1}


def spread(values: Sequence[float]) -> Json:
    return {"median": statistics.median(values), "low": min(values), "high": max(values)}


def _milliseconds(seconds: list[float]) -> Json | None:
    return (
        dict(zip(("median", "p99"), (1e3 * np.percentile(seconds, [50, 99])).tolist(), strict=True))
        if seconds
        else None
    )


def _summary(workload: Workload, rounds: list[list[Stream]]) -> Json:
    streams = [stream for one in rounds for stream in one]
    return {
        "tokens_per_s": statistics.median(map(workload.rate, rounds)),
        "first_token_ms": _milliseconds([stream.arrivals[0] - stream.sent for stream in streams]),
        "inter_token_ms": _milliseconds([b - a for stream in streams for a, b in pairwise(stream.arrivals)]),
    }


def compare(workload: Workload, ours: Runner, peer: Runner | None, rounds: int, seed: str) -> Json:
    """Who goes first changes with each round. A ratio is taken within a round, so that slow drift cancels."""
    runners = [ours, peer] if peer else [ours]
    runs: list[list[list[Stream]]] = [[] for _ in runners]
    for number in range(rounds):
        for runner, own in list(zip(runners, runs, strict=True))[:: -1 if number % 2 else 1]:
            own.append(workload.run(runner, f"{seed} {number}"))
    result = {"description": workload.description, "ours": _summary(workload, runs[0]), "peer": None, "ratio": None}
    if peer:
        ratios = [workload.rate(own) / workload.rate(theirs) for own, theirs in zip(*runs, strict=True)]
        result |= {"peer": _summary(workload, runs[1]), "ratio": spread(ratios)}
    return result


def prefix_cache(ours: Endpoint, rounds: int, seed: str) -> Json:
    """The same prompt twice: the time to its first token, cold and then cached."""
    report = {}
    for name, fields in (("generating", {}), ("scoring with echo", SCORING)):
        prompts = [random_tokens(f"{seed} {name} {number}", CACHED_PROMPT) for number in range(rounds)]
        streams = [replace(ours, fields=fields).run([prompt], 1)[0] for prompt in prompts for _ in range(2)]
        waits = [1e3 * (stream.arrivals[0] - stream.sent) for stream in streams]
        cold, cached = waits[::2], waits[1::2]
        ratio = spread([first / second for first, second in zip(cold, cached, strict=True)])
        report[name] = {"cold_ms": statistics.median(cold), "cached_ms": statistics.median(cached), "ratio": ratio}
    return report


def sampling(ours: Endpoint, rounds: int, seed: str) -> Json:
    """Many streams that sample, in turns with the same that are greedy."""
    return compare(WORKLOADS["streams"], replace(ours, fields=SAMPLED), ours, rounds, seed)


def evenness(ours: Endpoint, rounds: int, seed: str) -> Json:
    """One stream's gaps: the usual one, and those while a long prompt is read beside it."""
    usual, medians, longest = [], [], []
    for number in range(rounds):
        (quiet,) = ours.run([random_tokens(seed, 16)], 64)
        usual.append(statistics.median(b - a for a, b in pairwise(quiet.arrivals)))
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(ours.run, [random_tokens(seed, 16)], 320)
            time.sleep(quiet.arrivals[16] - quiet.sent)
            (prompt,), (stream,) = ours.run([random_tokens(f"{seed} {number}", LONG_PROMPT)], 1), running.result()
        gaps = [b - a for a, b in pairwise(stream.arrivals) if b > prompt.sent and a < prompt.arrivals[0]]
        medians.append(statistics.median(gaps) / usual[-1])
        longest.append(max(gaps) / usual[-1])
    return {"usual_ms": 1e3 * statistics.median(usual), "median": spread(medians), "longest": spread(longest)}


def scaling(options: EngineOptions, name: str) -> Json:
    """A workload and one ten times its size, each on a new server, with the memory that it adds to an idle one."""
    sizes = []
    for workload in SCALING[name]:
        with started(options) as server:
            idle, rate = server.megabytes(), workload.rate(workload.run(server.endpoint, "scaling"))
            sizes.append(
                {"description": workload.description, "tokens_per_s": rate, "added_mb": server.megabytes() - idle}
            )
    return {"name": name, "sizes": sizes}
