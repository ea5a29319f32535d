"""The GPU benchmarks of `make gpu-check`, each with its baselines. All weights and inputs are random.

A kernel is timed by replaying a CUDA graph of its call, as the server does, and so is the torch call beside it.
"""

import functools
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import linear, scaled_dot_product_attention

from latentserve.kernels.cases.case import Case, Inputs, nbytes
from latentserve.kernels.cases.catalogue import CASES
from latentserve.kernels.interceptor import Call
from latentserve.kernels.operands import Matrix, Routing, Shape
from latentserve.kernels.triton.backend import TritonBackend
from latentserve.model.load import load_folder
from latentserve.model.loader.convert import convert
from latentserve.service.bench.client import Stream
from latentserve.service.bench.serving import compare
from latentserve.service.bench.transformers_peer import Clock, TransformersPeer
from latentserve.service.bench.workloads import Workload
from latentserve.service.diagnostics.settings import SHAPES, Lengths
from latentserve.service.diagnostics.timing import Ceilings, seconds
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.request import Request

Figures = dict[str, float]

TOP_P = 0.9


@dataclass(frozen=True)
class Sizes:
    """The problem sizes of the benchmarks: `REAL` for a GPU, and `TOY` for Triton's interpreter."""

    shapes: dict[str, Shape]  # of attention
    decode: Lengths
    skewed: Lengths
    prompt: int
    batch: int  # the tokens of a decode step
    matrix: tuple[int, int]  # outputs and inputs. In int4 it is still twice an H100's L2 cache.
    experts: tuple[int, int, int, int]  # the number of experts, top-k, the intermediate size and the hidden size
    vocabulary: int
    llama: dict[str, int]  # the config of the default model's source
    new_tokens: int
    rounds: int


def _llama(vocabulary: int, hidden: int, width: int, layers: int, heads: int, kv_heads: int) -> dict[str, int]:
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": width, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads}


REAL = Sizes(
    shapes=SHAPES,
    decode=[(1, 4096)] * 128,
    skewed=[(1, 33_000)] + [(1, 500)] * 63,
    prompt=4096,
    batch=64,
    matrix=(28_672, 8192),
    experts=(64, 6, 1408, 2048),
    vocabulary=129_280,
    llama=_llama(49_152, 576, 1536, 30, 9, 3),
    new_tokens=128,
    rounds=3,
)
TOY = Sizes(
    shapes=dict.fromkeys(SHAPES, SHAPES["odd"]) | {"llama-3-8b": Shape(4, 16, 0, 16, 16, groups=2)},
    decode=[(1, 16)] * 2,
    skewed=[(1, 30), (1, 2)],
    prompt=8,
    batch=2,
    matrix=(32, 64),
    experts=(2, 1, 16, 32),
    vocabulary=32,
    llama=_llama(128, 32, 32, 1, 2, 1),
    new_tokens=2,
    rounds=1,
)


@functools.cache
def shared_backend(quantization: str | None = None) -> TritonBackend:
    return TritonBackend(quantization=quantization)


@functools.cache
def _ceilings() -> Ceilings:
    return Ceilings.measure(shared_backend())


def _random(quantization: str | None = None) -> Inputs:
    """Return a source of random tensors for a kernel that has no attention shape."""
    return Inputs(shared_backend(quantization), SHAPES["default"], ())


def replay_seconds(backend: TritonBackend, call: Callable[[], Any]) -> float:
    """Time a call without Python's cost, which can be more than a kernel's own."""
    call()  # a first call compiles the kernel, and lets cuBLAS allocate its workspace
    graph = backend.launch.capture(call)
    return seconds(backend, graph.replay)


def _rates(case: Case, **baselines: Callable[[], Any]) -> Figures:
    """Time a case. Return its rates, its shares of the GPU's ceilings, and its speedup over each baseline."""
    backend = cast(TritonBackend, case.call.backend)
    taken = replay_seconds(backend, case.call)
    figures = {
        "microseconds": 1e6 * taken,
        "gb_per_s": case.bytes / taken / 1e9,
        "share_of_copy": _ceilings().seconds_to_move(case.bytes) / taken,
    }
    if case.flops:
        figures["tflop_per_s"] = case.flops / taken / 1e12
        figures["share_of_matmul"] = case.flops / taken / 1e9 / _ceilings().gflop_per_s
    return figures | {f"times {name}": replay_seconds(backend, call) / taken for name, call in baselines.items()}


def _beside_torch(case: Case) -> Figures:
    assert case.torch_form
    name, set_up = case.torch_form
    return _rates(case, **{name: set_up()})


# Attention


def attention_case(shape: Shape, lengths: Lengths) -> Case:
    """Return the causal attention that the server runs by default for this shape."""
    kernel = "attend_grouped" if shape.groups > 1 else "attend"
    return CASES[kernel, "causal"](Inputs(shared_backend(), shape, lengths))


def decode(sizes: Sizes, model: str) -> Figures:
    return _rates(attention_case(sizes.shapes[model], sizes.decode))


def skewed_decode(sizes: Sizes, model: str) -> Figures:
    """Time one long sequence among short ones, beside the same keys shared evenly."""
    mean_keys = sum(keys for _, keys in sizes.skewed) // len(sizes.skewed)
    even = attention_case(sizes.shapes[model], [(1, mean_keys)] * len(sizes.skewed))
    return _rates(attention_case(sizes.shapes[model], sizes.skewed), **{"an even batch": even.call})


def _causal_sdpa(shape: Shape, tokens: int) -> Callable[[], Tensor]:
    """Return torch's fused causal attention. For MLA it takes the expanded form, which has the least arithmetic."""
    kv_heads = shape.groups if shape.groups > 1 else shape.heads
    key_width = shape.nope_width + shape.rope_width
    queries = _random().stored(1, shape.heads, tokens, key_width)
    keys = _random().stored(1, kv_heads, tokens, key_width)
    values = _random().stored(1, kv_heads, tokens, shape.value_width)
    return partial(scaled_dot_product_attention, queries, keys, values, is_causal=True, enable_gqa=shape.groups > 1)


def default_prefill(sizes: Sizes, model: str) -> Figures:
    shape = sizes.shapes[model]
    return _rates(attention_case(shape, [(sizes.prompt, sizes.prompt)]), SDPA=_causal_sdpa(shape, sizes.prompt))


def _flex_attention(arguments: dict[str, Any]) -> Callable[[], Any]:
    """Return compiled FlexAttention on the operands and the 2-vec mask of a call of `attend_expanded`."""
    operands = [arguments[name].transpose(0, 1).contiguous()[None] for name in ("queries", "keys", "values")]
    end, start = arguments["batch"].visible_rows[None].T.contiguous()

    def sees(batch: Any, head: Any, query: Any, key: Any) -> Any:
        return (start[key] <= query) & (query < end[key])

    blocks = create_block_mask(sees, None, None, len(end), len(end), device=end.device)
    attend: Any = torch.compile(flex_attention, dynamic=False, backend="inductor" if end.is_cuda else "eager")
    return partial(attend, *operands, block_mask=blocks, scale=arguments["scale"])


def expanded_case(sizes: Sizes, mask: str) -> Case:
    inputs = Inputs(shared_backend(), sizes.shapes["deepseek-v2-lite"], [(sizes.prompt, sizes.prompt)])
    return CASES["attend_expanded", mask](inputs)


def expanded_prefill(sizes: Sizes, mask: str) -> Figures:
    shape = sizes.shapes["deepseek-v2-lite"]
    case = expanded_case(sizes, mask)
    assert case.torch_form
    sdpa = _causal_sdpa(shape, sizes.prompt) if mask == "causal" else case.torch_form[1]()
    return _rates(case, SDPA=sdpa, FlexAttention=_flex_attention(case.call.arguments))


def projection(sizes: Sizes, kernel: str) -> Figures:
    case = CASES[kernel, "strided"](
        Inputs(shared_backend(), sizes.shapes["deepseek-v3"], [(sizes.prompt, sizes.prompt)])
    )
    return _beside_torch(case)


# GEMMs and sampling


@functools.lru_cache(maxsize=1)
def _weights(shape: tuple[int, int], quantization: str | None) -> tuple[Tensor, Matrix]:
    matrix = _random().matrix(*shape)
    return matrix, shared_backend(quantization).pack(Matrix(matrix))


def gemm_case(sizes: Sizes, quantization: str | None, phase: str) -> Case:
    """Return a linear layer, with cuBLAS on the same weights in bf16 as its baseline."""
    tokens = {"decode": 1, "batch": sizes.batch, "prefill": sizes.prompt}[phase]
    matrix, packed = _weights(sizes.matrix, quantization)
    x = _random().normal(tokens, matrix.shape[1])
    moved = nbytes(x, packed.values) + 4 * tokens * len(matrix)
    call = Call.of(shared_backend(quantization), "linear", x, packed)
    cublas = partial(linear, x.to(matrix.dtype), matrix)
    return Case(call, moved, 2 * tokens * matrix.numel(), torch_form=("cuBLAS", lambda: cublas))


def gemm(sizes: Sizes, quantization: str | None, phase: str) -> Figures:
    return _beside_torch(gemm_case(sizes, quantization, phase))


def experts_case(sizes: Sizes, phase: str) -> Case:
    """Return a layer of experts, beside cuBLAS's batched GEMMs on as many rows, shared evenly among them."""
    count, top_k, width, hidden = sizes.experts
    tokens = sizes.prompt if phase == "prefill" else sizes.batch
    backend = shared_backend()
    random = _random()
    gate_up = random.matrix(count, 2 * width, hidden)
    down = random.matrix(count, hidden, width)
    x = random.normal(tokens, hidden)
    weights, chosen = random.normal(tokens, count).softmax(dim=1).topk(top_k)
    stacks = backend.pack_stack(gate_up, count, gated=True), backend.pack_stack(down, count)
    call = Call.of(backend, "experts", x, Routing(chosen.int(), weights), *stacks, x)
    moved = 2 * nbytes(x) + len(chosen.unique()) * nbytes(gate_up[0], down[0])
    rows = random.stored(count, tokens * top_k // count, hidden)

    def batched() -> Tensor:
        gate, up = (rows @ gate_up.mT).chunk(2, dim=-1)
        return (torch.nn.functional.silu(gate) * up) @ down.mT

    return Case(call, moved, 2 * chosen.numel() * 3 * width * hidden, torch_form=("cuBLAS", lambda: batched))


def experts(sizes: Sizes, phase: str) -> Figures:
    return _beside_torch(experts_case(sizes, phase))


def top_p(sizes: Sizes) -> Figures:
    """Time top-p sampling of a decode step, beside the usual sort in torch."""
    backend = shared_backend()
    every_setting = CASES["sample", "every setting"](replace(_random(), lengths=[(1, 1)] * sizes.batch)).call.arguments
    logits = 3 * _random().normal(sizes.batch, sizes.vocabulary)
    samplers = every_setting["samplers"]
    for setting in (samplers.min_p, samplers.top_k, samplers.penalised, samplers.biased):
        setting.zero_()
    samplers.temperature.fill_(1)
    samplers.top_p.fill_(TOP_P)
    samplers = replace(samplers, bias=logits.new_zeros(len(samplers.bias), sizes.vocabulary))
    places = every_setting["places"]
    places.given.fill_(-1)
    places.grammar.fill_(-1)
    places = replace(places, allowed=places.allowed.new_zeros(1, -(-sizes.vocabulary // 32)))
    call = Call.of(backend, "sample", logits, backend.log_softmax(logits), samplers, places, 0)
    noise = torch.empty_like(logits).exponential_()

    def by_sorting() -> Tensor:
        probabilities, ids = logits.softmax(dim=1).sort(dim=1, descending=True)
        kept = probabilities.masked_fill(probabilities.cumsum(dim=1) - probabilities >= TOP_P, 0)
        return ids.gather(1, (kept / noise).argmax(dim=1, keepdim=True))

    return _rates(Case(call, nbytes(logits)), sorting=by_sorting)


# A whole model


@dataclass(frozen=True)
class InProcess:
    """A `Runner` that calls an engine directly, with one prompt at a time."""

    engine: Engine

    def run(self, prompts: Sequence[list[int]], max_tokens: int) -> list[Stream]:
        (prompt,) = prompts
        clock = Clock()
        clock.put(prompt)
        for event in self.engine.stream([Request(prompt, max_tokens, ignore_eos=True)]):
            clock.put(event)
        return [Stream(clock.times[0], clock.times[1:])]


def whole_model(sizes: Sizes) -> Figures:
    """Time one stream through the engine in wall-clock time, beside transformers' `generate`."""
    config = transformers.LlamaConfig(
        **sizes.llama, rope_theta=1e5, max_position_embeddings=8192, tie_word_embeddings=True
    )
    transformers.logging.disable_progress_bar()
    source = transformers.LlamaForCausalLM(config).bfloat16()
    backend = shared_backend()
    with tempfile.TemporaryDirectory() as folder:
        source.save_pretrained(f"{folder}/llama")
        convert(f"{folder}/llama", Path(folder, "mla"))
        options = EngineOptions(kv_cache_tokens=8192, speculative_tokens=0)
        engine = Engine(load_folder(Path(folder, "mla"), backend), None, options)
    engine.warm_up()
    workload = Workload("decode", "decode", 1, 4, sizes.new_tokens)
    result = compare(workload, InProcess(engine), TransformersPeer(source.to(backend.device), 1), sizes.rounds, "gpu")
    return {
        "tokens_per_s": result["ours"]["tokens_per_s"],
        "times transformers": result["ratio"]["median"],
        "graphs": backend.graphs,
    }


# The most important come first. FlexAttention is last, as it takes the longest to compile.
FIGURES: dict[str, Callable[[Sizes], Figures]] = {
    "MLA decode, 16 heads": partial(decode, model="deepseek-v2-lite"),
    "MLA decode, 128 heads": partial(decode, model="deepseek-v3"),
    "MLA decode, a skewed batch": partial(skewed_decode, model="deepseek-v2-lite"),
    "MLA prefill": partial(default_prefill, model="deepseek-v2-lite"),
    "the default model's shape, decode": whole_model,
    "GQA decode": partial(decode, model="llama-3-8b"),
    "GQA prefill": partial(default_prefill, model="llama-3-8b"),
    **{
        f"{quantization or 'bf16'} GEMM, {phase}": partial(gemm, quantization=quantization, phase=phase)
        for quantization in (None, "int4", "int8")
        for phase in ("decode", "prefill")
    },
    "experts, decode": partial(experts, phase="decode"),
    "experts, prefill": partial(experts, phase="prefill"),
    "top-p": top_p,
    "THD projection": partial(projection, kernel="project_k_thd"),
    "HTR projection": partial(projection, kernel="project_v_htr"),
    "expanded prefill, causal": partial(expanded_prefill, mask="causal"),
    "expanded prefill, documents": partial(expanded_prefill, mask="2-vec documents"),
}


def measure(name: str, toy: bool) -> Figures:
    return FIGURES[name](TOY if toy else REAL)
