"""The work that servers are timed on, and the rate that each kind is judged by."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from latentserve.service.bench.client import Stream

TOKEN_IDS = range(20, 100)  # in any vocabulary


class Runner(Protocol):
    def run(self, prompts: Sequence[list[int]], max_tokens: int) -> list[Stream]: ...


def random_tokens(seed: str, count: int) -> list[int]:
    return random.Random(seed).choices(TOKEN_IDS, k=count)


@dataclass(frozen=True)
class Workload:
    description: str
    judged_by: Literal["decode", "prefill", "whole"]
    streams: int
    prompt: int  # tokens that no server has seen
    output: int
    depth: int = 0  # tokens before them, which an untimed request puts in the server's cache

    @property
    def context(self) -> int:
        return self.depth + self.prompt + self.output

    def run(self, runner: Runner, seed: str) -> list[Stream]:
        prefix = random_tokens("prefix", self.depth)
        if prefix:
            runner.run([prefix], 1)
        prompts = [prefix + random_tokens(f"{seed} {self} {stream}", self.prompt) for stream in range(self.streams)]
        return runner.run(prompts, self.output)

    def rate(self, streams: list[Stream]) -> float:
        """Tokens a second: of the prompt until the first token, after the first token, or of output over all."""
        sent, end = min(stream.sent for stream in streams), max(stream.arrivals[-1] for stream in streams)
        if self.judged_by == "prefill":
            return self.streams * self.prompt / (end - sent)
        if self.judged_by == "decode":
            return self.streams * (self.output - 1) / (end - min(stream.arrivals[0] for stream in streams))
        return self.streams * self.output / (end - sent)


WORKLOADS = {
    "decode": Workload("decode, 1 stream", "decode", 1, 16, 128),
    "decode-deep": Workload("decode at depth 2,048", "decode", 1, 16, 64, depth=2048),
    "decode-4k": Workload("decode at depth 4,096", "decode", 1, 16, 64, depth=4096),
    "decode-7k": Workload("decode at depth 7,000", "decode", 1, 16, 64, depth=7000),
    "decode-16k": Workload("decode at depth 16,384", "decode", 1, 16, 64, depth=16384),
    "streams-8": Workload("decode, 8 streams", "decode", 8, 4, 64),
    "streams": Workload("decode, 16 streams", "decode", 16, 4, 128),
    "prefill": Workload("prefill, 512 tokens", "prefill", 1, 512, 1),
    "prefill-deep": Workload("prefill of 512 at depth 2,048", "prefill", 1, 512, 1, depth=2048),
    "prefill-4k": Workload("prefill of 512 at depth 4,096", "prefill", 1, 512, 1, depth=4096),
    "prefill-7k": Workload("prefill of 512 at depth 7,000", "prefill", 1, 512, 1, depth=7000),
    "prefill-16k": Workload("prefill of 512 at depth 16,384", "prefill", 1, 512, 1, depth=16384),
    "mixed": Workload("8 streams, 256 in and 64 out", "whole", 8, 256, 64),
}

# Each pair is ten times apart.
SCALING = {
    "prefill": (Workload("800 tokens", "prefill", 1, 800, 1), Workload("8,000 tokens", "prefill", 1, 8000, 1)),
    "decode": (
        Workload("at depth 800", "decode", 1, 16, 64, depth=784),
        Workload("at depth 8,000", "decode", 1, 16, 64, depth=7984),
    ),
    "streams": (Workload("16 streams", "whole", 16, 32, 64), Workload("160 streams", "whole", 160, 32, 64)),
}
