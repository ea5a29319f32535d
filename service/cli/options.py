"""The flags of the commands other than `serve`, beside the engine's."""

from dataclasses import dataclass
from typing import Literal

from latentserve.service.engine.options import Dtype, option


@dataclass(frozen=True)
class AnswerOptions:
    """The flags of `generate` and `chat`."""

    system: str | None = option(None, "A system message.")
    max_tokens: int = option(256, "The most tokens in an answer.", min=0)
    temperature: float | None = option(None, "By default 0, or the checkpoint's under --generation-config auto.", min=0)
    seed: int | None = option(None, "For sampling.")
    url: str | None = option(None, "A running server to use. MODEL is then one of its models.")
    api_key: str | None = option(None, "The API key of the server at --url.")


@dataclass(frozen=True)
class KernelOptions:
    """The flags of `check` and `bench kernels`."""

    backend: str = option("auto", "triton, cpu, reference, or a backend of your own as module:Class.")
    kernels: list[str] | None = option(None, "Names, with commas between them. By default, all.")
    shape: str = option("default", "A name, such as deepseek-v3 or llama-3-8b, or H,R,D,E,V and any G.")
    dtype: Dtype = option("auto", "Of the KV cache and of GEMMs' inputs.")
    quantization: Literal["int8", "int4"] | None = option(None, "Quantise the weights.")
    threads: int | None = option(None, "By default, the cgroup quota or the affinity.", min=1, max=1024)
    seed: int = option(0, "For the random inputs.", min=0, max=2**63 - 1)


@dataclass(frozen=True)
class AttentionBenchOptions:
    """The flags of `bench attention`."""

    tokens: str = option("128,1024,4096", "Sequence lengths, with commas between them.")
    heads: str = option("12,12,64", "Query heads, key heads and their width.")
    batch: int = option(1, "Sequences in each call.", min=1)
    dtype: Dtype = option("float32", "Of the tensors.")
    threads: int | None = option(None, "By default, the cgroup quota or the affinity.", min=1, max=1024)


@dataclass(frozen=True)
class BenchOptions:
    """The flags of `bench serve`."""

    peer: str | None = option(None, "The URL of an OpenAI-compatible server to take turns with.")
    peer_name: str = option("the peer", "What the table and the plot call it.")
    peer_api_key: str | None = option(None, "The peer's API key.")
    url: str | None = option(None, "A latentserve on this machine, with these same flags. By default, one is started.")
    api_key: str | None = option(None, "The API key of the server at --url.")
    workloads: str = option(
        "",
        "Of decode and prefill, each also with -deep, -4k, -7k or -16k; streams, streams-8, mixed, cache, sampling, "
        "evenness, host, speculation and transformers; else all. Or scaling.",
    )
    rounds: int = option(5, "Turns that each server takes at each workload.", min=1)
