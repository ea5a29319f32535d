"""Timing `kernels.functional` from Python, with each call's own cost, beside torch's and transformers' attention.

Every mask is built beforehand, in the form that its function takes. A peer is timed only if its result equals ours.
"""

import os
import statistics
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from latentserve.kernels import functional, masks
from latentserve.kernels.backend import Backend
from latentserve.service.diagnostics.timing import time_rounds

OURS = "latentserve"
PROBLEMS_PER_LENGTH = 5
NUM_DOCUMENTS = 8
MAX_WINDOW = 1024
TURNS = 2  # how many times each function takes its turn, so that a slow spell of the machine falls on all
TOLERANCE = 0.05  # a peer with another mask or scale is further off than this


class Heads(NamedTuple):
    heads: int
    kv_heads: int
    width: int


@dataclass(frozen=True)
class Problem:
    """One attention problem, and the calls that solve it, by name."""

    case: str
    tokens: int
    calls: dict[str, Callable[[], Tensor]]


@dataclass(frozen=True)
class Timing:
    case: str
    tokens: int
    seconds: dict[str, float]  # each call's median
    allocated_bytes: int  # by our first call, its result included

    @property
    def speedup(self) -> float:
        """How many times as fast as the fastest peer we are."""
        return min(seconds for name, seconds in self.seconds.items() if name != OURS) / self.seconds[OURS]


def attention_problems(backend: Backend, batch: int, shape: Heads, tokens: int) -> Iterator[Problem]:
    """Yield a causal prompt, a decode step at that depth, packed documents and a sliding window."""
    query = _normal(backend, batch, shape.heads, tokens, shape.width)
    key = _normal(backend, batch, shape.kv_heads, tokens, shape.width)
    value = _normal(backend, *key.shape)
    is_grouped = shape.kv_heads < shape.heads
    sdpa = partial(scaled_dot_product_attention, enable_gqa=is_grouped)

    for case, queries in (("causal", query), ("decode", query[:, :, -1:].contiguous())):
        ours = partial(functional.attention, queries, key, value, masks.causal())
        theirs = partial(sdpa, queries, key, value, is_causal=case == "causal")
        yield Problem(case, tokens, {OURS: ours, "SDPA": theirs})

    starts = np.sort(np.random.default_rng(0).choice(tokens, min(tokens, NUM_DOCUMENTS - 1), replace=False))
    document = torch.from_numpy(np.searchsorted(starts, np.arange(tokens), "right")).to(backend.device)
    window = min(max(1, tokens // 4), MAX_WINDOW)

    def in_document(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (k <= q) & (document[q] == document[k])

    def in_window(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (k <= q) & (q - k < window)

    for case, mask, mask_mod in (
        ("documents", masks.documents(tokens, starts.tolist()), in_document),
        ("window", masks.window(window), in_window),
    ):
        visible = torch.from_numpy(mask.visible(0, tokens)).to(backend.device)
        additive = query.new_zeros(tokens, tokens).masked_fill_(~visible[0], -torch.inf)
        block_mask = create_block_mask(mask_mod, None, None, tokens, tokens, backend.device)
        torch.compiler.reset()  # past a few compilations of one function, torch runs it uncompiled
        flex = torch.compile(flex_attention, dynamic=False, fullgraph=True)
        calls: dict[str, Callable[[], Tensor]] = {
            OURS: partial(functional.attention, query, key, value, mask),
            "SDPA": partial(sdpa, query, key, value, additive),
            "FlexAttention": partial(flex, query, key, value, block_mask=block_mask, enable_gqa=is_grouped),
        }
        yield Problem(case, tokens, calls)


def mla_problem(backend: Backend, batch: int, tokens: int) -> Problem:
    """Make a decode step of one DeepSeek-V2-Lite layer, from its queries and cached latents to its heads' outputs."""
    from transformers import DeepseekV3Config
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention

    config = DeepseekV3Config(hidden_size=2048, num_attention_heads=16, num_key_value_heads=16, q_lora_rank=None)
    layer = DeepseekV3Attention(config, layer_idx=0).to(backend.device, backend.dtype)
    heads = config.num_attention_heads
    nope_width = config.qk_nope_head_dim
    query = _normal(backend, batch, heads, 1, nope_width + config.qk_rope_head_dim)
    q_nope, q_rope = query.tensor_split([nope_width], dim=3)
    latent = _normal(backend, batch, tokens, config.kv_lora_rank)
    k_rope = _normal(backend, batch, tokens, config.qk_rope_head_dim)
    w_k, w_v = layer.kv_b_proj.weight.unflatten(0, (heads, -1)).tensor_split([nope_width], dim=1)

    def expanded() -> Tensor:
        key, value = layer.expand_kv(latent[:, None], k_rope[:, None])
        return scaled_dot_product_attention(query, key, value, scale=layer.scaling)

    def absorbed() -> Tensor:
        q_latent = torch.einsum("bhtd,hdr->bhr", q_nope, w_k)
        scores = (q_latent @ latent.mT + q_rope[:, :, 0] @ k_rope.mT) * layer.scaling
        return torch.einsum("bhr,hvr->bhv", scores.softmax(dim=2) @ latent, w_v)[:, :, None]

    ours = partial(functional.mla, q_nope, q_rope, latent, k_rope, w_k, w_v.mT, masks.causal(), scale=layer.scaling)
    calls: dict[str, Callable[[], Tensor]] = {OURS: ours, "transformers": expanded, "torch, absorbed": absorbed}
    return Problem("MLA decode", tokens, calls)


@torch.no_grad()
def measure(backend: Backend, batch: int, shape: Heads, lengths: Sequence[int]) -> Iterator[Timing]:
    """Time every problem, on the device and in the type of `backend`."""
    torch.manual_seed(0)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or torch's profiler logs each start and stop
    # The first calls compile, and the first profile imports. Neither belongs to a problem's memory.
    for tokens in (1, 2):
        operand = _normal(backend, 1, 1, tokens, shape.width)
        _with_allocated_bytes(partial(functional.attention, operand, operand, operand))
    for tokens in lengths:
        for problem in attention_problems(backend, batch, shape, tokens):
            yield time_problem(backend, problem)
        yield time_problem(backend, mla_problem(backend, batch, tokens))


def time_problem(backend: Backend, problem: Problem) -> Timing:
    result, allocated_bytes = _with_allocated_bytes(problem.calls[OURS])
    for call in problem.calls.values():
        torch.testing.assert_close(call(), result, atol=TOLERANCE, rtol=TOLERANCE)
    rounds: dict[str, list[float]] = {name: [] for name in problem.calls}
    for _ in range(TURNS):
        for name, call in problem.calls.items():
            rounds[name] += time_rounds(backend, call)
    seconds = {name: statistics.median(times) for name, times in rounds.items()}
    return Timing(problem.case, problem.tokens, seconds, allocated_bytes)


def _with_allocated_bytes(call: Callable[[], Tensor]) -> tuple[Tensor, int]:
    """Make a call, and add all that torch allocated for it to the peak of what Python and NumPy held."""
    tracemalloc.start()
    with torch.profiler.profile(profile_memory=True) as profiler:
        result = call()
        _, python_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    events = profiler.events()
    torch_bytes = sum(max(0, event.self_cpu_memory_usage + event.self_device_memory_usage) for event in events)
    return result, python_bytes + torch_bytes


def _normal(backend: Backend, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=backend.dtype, device=backend.device)
