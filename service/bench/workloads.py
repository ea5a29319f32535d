"""The workloads that servers are timed on, and the least memory traffic and arithmetic that each needs."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from safetensors import safe_open

from latentserve.kernels.backend import Backend
from latentserve.model.families.registry import read_model_spec
from latentserve.model.layers.kv_cache import token_bytes
from latentserve.model.sizes import sizes_of
from latentserve.service.bench.client import Stream

TOKEN_IDS = range(20, 100)  # every vocabulary has these


class Runner(Protocol):
    """Anything that can be timed: a server, or a model in this process."""

    def run(self, prompts: Sequence[list[int]], max_tokens: int) -> list[Stream]: ...


def random_tokens(seed: str, count: int) -> list[int]:
    return random.Random(seed).choices(TOKEN_IDS, k=count)


@dataclass(frozen=True)
class Workload:
    """Some streams that start together, each with a random prompt."""

    description: str
    rate_of: Literal["decode", "prefill", "whole"]  # the phase that `rate` measures
    streams: int
    prompt: int  # tokens that no server has seen
    output: int
    depth: int = 0  # as in llama-bench: tokens before the prompt, which an untimed request puts in the prefix cache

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
        """Return the throughput, in tokens a second.

        `prefill` counts prompt tokens, `decode` the output after the first token, and `whole` all output over all time.
        """
        sent = min(stream.sent for stream in streams)
        first_token = min(stream.arrivals[0] for stream in streams)
        end = max(stream.arrivals[-1] for stream in streams)
        if self.rate_of == "prefill":
            return self.streams * self.prompt / (end - sent)
        if self.rate_of == "decode":
            return self.streams * (self.output - 1) / (end - first_token)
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

# In each pair, the second workload is ten times the size of the first.
SCALING = {
    "prefill": (Workload("800 tokens", "prefill", 1, 800, 1), Workload("8,000 tokens", "prefill", 1, 8000, 1)),
    "decode": (
        Workload("at depth 800", "decode", 1, 16, 64, depth=784),
        Workload("at depth 8,000", "decode", 1, 16, 64, depth=7984),
    ),
    "streams": (Workload("16 streams", "whole", 16, 32, 64), Workload("160 streams", "whole", 160, 32, 64)),
}


@dataclass(frozen=True)
class ModelCost:
    """What a model must read and multiply, for a roofline. Weights that are zero count for nothing."""

    layer_weights: float  # the active parameters in the layers, which one token uses
    head_weights: float  # in the LM head
    bytes_per_weight: float
    kv_bytes_per_token: int

    @classmethod
    def read(cls, folder: Path, quantization: str | None, backend: Backend, int8_cache: bool) -> "ModelCost":
        spec = read_model_spec(folder)
        sizes = sizes_of(spec)
        num_zeros = 0 if any(spec.stored_bits) else _count_attention_zeros(folder)
        return cls(
            layer_weights=sizes.active - num_zeros,
            head_weights=spec.vocab_size * spec.hidden_size,
            bytes_per_weight=sizes.bytes(quantization) / sizes.total,
            kv_bytes_per_token=sum(token_bytes(spec, backend, int8_cache)),
        )

    def per_token(self, workload: Workload) -> tuple[float, float]:
        """Return the bytes read and the GEMM FLOPs, for each token that the workload's rate counts."""
        weight_bytes = (self.layer_weights + self.head_weights) * self.bytes_per_weight
        if workload.rate_of == "prefill":
            kv_bytes = workload.context * self.kv_bytes_per_token
            return (weight_bytes + kv_bytes) / workload.prompt, 2 * self.layer_weights
        mean_context = workload.context - workload.output / 2
        bytes_read = weight_bytes / workload.streams + mean_context * self.kv_bytes_per_token
        tokens_run = 1 + workload.prompt / workload.output if workload.rate_of == "whole" else 1
        return bytes_read, 2 * (self.layer_weights * tokens_run + self.head_weights)


def _count_attention_zeros(folder: Path) -> int:
    """Count the zeros in the attention weights, which is where converting a model to MLA puts them."""
    count = 0
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                if ".self_attn." in name:
                    count += int((file.get_tensor(name) == 0).sum())
    return count
