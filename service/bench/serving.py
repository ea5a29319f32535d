"""Timing servers on the same work. The *peer* is the server that ours is compared with.

Servers alternate, and each ratio is taken within one round, so that slow drift in the machine's speed cancels.
"""

import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from typing import Any, TypeAlias, TypeVar

import numpy as np

from latentserve.service.bench.client import Endpoint, Stream, start_server
from latentserve.service.bench.workloads import SCALING, WORKLOADS, Runner, Workload, random_tokens
from latentserve.service.engine.options import EngineOptions

Json: TypeAlias = dict[str, Any]
Item = TypeVar("Item")

CACHED_PROMPT = 1024  # tokens, in `prefix_cache`
LONG_PROMPT = 1500  # tokens, in `evenness`, which times chunked prefill
SAMPLED = {"temperature": 1, "top_p": 0.95}
SCORING = {"echo": True, "logprobs": 1}


def in_alternating_order(items: list[Item], round_index: int) -> list[Item]:
    """Reverse the items in every other round, so that none always goes first."""
    return items[::-1] if round_index % 2 else items


def ratio_spread(numerators: Sequence[float], denominators: Sequence[float]) -> Json:
    """Return the median and the range of the ratios, one for each round."""
    ratios = [numerator / denominator for numerator, denominator in zip(numerators, denominators, strict=True)]
    return {"median": statistics.median(ratios), "low": min(ratios), "high": max(ratios)}


def _latency_ms(seconds: list[float]) -> Json | None:
    if not seconds:
        return None
    median, p99 = (1e3 * np.percentile(seconds, [50, 99])).tolist()
    return {"median": median, "p99": p99}


def _summary(workload: Workload, rounds: list[list[Stream]]) -> Json:
    streams = [stream for round_streams in rounds for stream in round_streams]
    return {
        "tokens_per_s": statistics.median(map(workload.rate, rounds)),
        "first_token_ms": _latency_ms([stream.time_to_first_token for stream in streams]),
        "inter_token_ms": _latency_ms([latency for stream in streams for latency in stream.inter_token_latencies]),
    }


def compare(workload: Workload, ours: Runner, peer: Runner | None, rounds: int, seed: str) -> Json:
    """Time a workload on our server and on the baseline `peer`, if any. Both get the same new prompts in a round."""
    our_rounds: list[list[Stream]] = []
    peer_rounds: list[list[Stream]] = []
    sides = [(ours, our_rounds), (peer, peer_rounds)] if peer else [(ours, our_rounds)]
    for round_index in range(rounds):
        for runner, results in in_alternating_order(sides, round_index):
            results.append(workload.run(runner, f"{seed} {round_index}"))
    result = {"description": workload.description, "ours": _summary(workload, our_rounds), "peer": None, "ratio": None}
    if peer:
        result["peer"] = _summary(workload, peer_rounds)
        result["ratio"] = ratio_spread(list(map(workload.rate, our_rounds)), list(map(workload.rate, peer_rounds)))
    return result


def prefix_cache(ours: Endpoint, rounds: int, seed: str) -> Json:
    """Time prefix caching: send each prompt twice, and compare the times to its first token."""
    report = {}
    for name, extra_body in (("generating", {}), ("scoring with echo", SCORING)):
        endpoint = replace(ours, extra_body=extra_body)
        cold_ms: list[float] = []
        cached_ms: list[float] = []
        for round_index in range(rounds):
            prompt = random_tokens(f"{seed} {name} {round_index}", CACHED_PROMPT)
            for times in (cold_ms, cached_ms):
                (stream,) = endpoint.run([prompt], 1)
                times.append(1e3 * stream.time_to_first_token)
        report[name] = {
            "cold_ms": statistics.median(cold_ms),
            "cached_ms": statistics.median(cached_ms),
            "ratio": ratio_spread(cold_ms, cached_ms),
        }
    return report


def sampling(ours: Endpoint, rounds: int, seed: str) -> Json:
    """Time top-p sampling against greedy decoding, on the same batch of streams."""
    return compare(WORKLOADS["streams"], replace(ours, extra_body=SAMPLED), ours, rounds, seed)


def evenness(ours: Endpoint, rounds: int, seed: str) -> Json:
    """Time chunked prefill: how much a stream's inter-token latency grows while a long prompt is prefilled."""
    short_prompt = random_tokens(seed, 16)
    baseline_latencies = []
    median_latencies = []
    longest_latencies = []
    for round_index in range(rounds):
        (alone,) = ours.run([short_prompt], 64)
        baseline_latencies.append(statistics.median(alone.inter_token_latencies))
        with ThreadPoolExecutor(1) as pool:
            decoding = pool.submit(ours.run, [short_prompt], 320)
            time.sleep(alone.arrivals[16] - alone.sent)  # until the stream is under way
            (prefill,) = ours.run([random_tokens(f"{seed} {round_index}", LONG_PROMPT)], 1)
            (stream,) = decoding.result()
        latencies = [
            later - earlier
            for earlier, later in pairwise(stream.arrivals)
            if later > prefill.sent and earlier < prefill.arrivals[0]
        ]
        median_latencies.append(statistics.median(latencies))
        longest_latencies.append(max(latencies))
    return {
        "usual_ms": 1e3 * statistics.median(baseline_latencies),
        "median": ratio_spread(median_latencies, baseline_latencies),
        "longest": ratio_spread(longest_latencies, baseline_latencies),
    }


def scaling(options: EngineOptions, name: str) -> Json:
    """Time a workload and one ten times its size, each on a new server, with the memory that each adds."""
    sizes = []
    for workload in SCALING[name]:
        with start_server(options) as server:
            idle_mb = server.resident_megabytes()
            rate = workload.rate(workload.run(server.endpoint, "scaling"))
            added_mb = server.resident_megabytes() - idle_mb
        sizes.append({"description": workload.description, "tokens_per_s": rate, "added_mb": added_mb})
    return {"name": name, "sizes": sizes}
