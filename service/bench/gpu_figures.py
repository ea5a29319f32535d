"""The GPU's figures, each beside what it is measured against. All weights and inputs are random."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from latentserve.kernels.backend import get_backend
from latentserve.kernels.contract import Backend
from latentserve.model.conversion.convert import convert
from latentserve.model.load import load_folder
from latentserve.model.spec import Shape
from latentserve.service.bench.client import Stream
from latentserve.service.bench.serving import compare
from latentserve.service.bench.transformers_peer import Clock, TransformersPeer
from latentserve.service.bench.workloads import Workload
from latentserve.service.diagnostics.catalogue import CASES
from latentserve.service.diagnostics.ceilings import Ceilings
from latentserve.service.diagnostics.inputs import Inputs
from latentserve.service.diagnostics.settings import SHAPES
from latentserve.service.diagnostics.timing import seconds
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.request import Request

Figures = dict[str, float]


@dataclass(frozen=True)
class Sizes:
    few_heads: Shape
    many_heads: Shape
    sequences: int
    tokens: int
    new_tokens: int
    rounds: int
    llama: tuple[int, ...]  # vocabulary, hidden width, MLP width, layers, heads, key-value heads


REAL = Sizes(SHAPES["deepseek-v2-lite"], SHAPES["deepseek-v3"], 128, 4096, 128, 3, (49152, 576, 1536, 30, 9, 3))
TOY = Sizes(SHAPES["odd"], Shape(4, 16, 8, 8, 16), 2, 16, 2, 1, (128, 32, 32, 1, 2, 1))


def decode(backend: Backend, ceilings: Ceilings, shape: Shape, sizes: Sizes) -> Figures:
    case = CASES["attend", "causal"](Inputs(backend, shape, [(1, sizes.tokens)] * sizes.sequences))
    taken = seconds(backend, case.call)
    return {
        "gb_per_s": case.bytes / taken / 1e9,
        "share_of_copy": ceilings.seconds_to_move(case.bytes) / taken,
        "tflop_per_s": case.flops / taken / 1e12,
        "share_of_matmul": case.flops / taken / 1e9 / ceilings.gflop_per_s,
    }


def against_torch(backend: Backend, sizes: Sizes, shape: Shape, kernel: str, name: str) -> Figures:
    case = CASES[kernel, name](Inputs(backend, shape, [(sizes.tokens, sizes.tokens)]))
    assert case.torch_form
    taken, (form, set_up) = seconds(backend, case.call), case.torch_form
    baselines = {form: set_up()} | (
        {"FlexAttention": _flex(case.call.arguments)} if kernel == "attend_expanded" else {}
    )
    ratios = {f"times {label}": seconds(backend, call) / taken for label, call in baselines.items()}
    return {"tflop_per_s": case.flops / taken / 1e12, **ratios}


def quantised_product(backend: Backend, shape: Shape, quantization: str, tokens: int) -> Figures:
    own = get_backend(backend.name, quantization=quantization)
    plain, case = (CASES["linear", "plain"](Inputs(one, shape, [(tokens, tokens)])) for one in (backend, own))
    taken = seconds(own, case.call)
    rates = {"gb_per_s": case.bytes / taken / 1e9, "tflop_per_s": case.flops / taken / 1e12}
    return rates | {"times 16 bits": seconds(backend, plain.call) / taken}


def _flex(given: dict[str, Any]) -> Callable[[], Any]:
    operands = [given[name].transpose(0, 1).contiguous()[None] for name in ("queries", "keys", "values")]
    end, start = given["batch"].visible_rows[None].T.contiguous()

    def sees(batch: Any, head: Any, query: Any, key: Any) -> Any:
        return (start[key] <= query) & (query < end[key])

    blocks = create_block_mask(sees, None, None, len(end), len(end), device=end.device)
    attend: Any = torch.compile(flex_attention, dynamic=False, backend="inductor" if end.is_cuda else "eager")
    return partial(attend, *operands, block_mask=blocks, scale=given["scale"])


@dataclass(frozen=True)
class InProcess:
    engine: Engine

    def run(self, prompts: Sequence[list[int]], max_tokens: int) -> list[Stream]:
        (prompt,), clock = prompts, Clock()
        clock.put(prompt)
        for event in self.engine.stream([Request(prompt, max_tokens, ignore_eos=True)]):
            clock.put(event)
        return [Stream(clock.times[0], clock.times[1:])]


def whole_model(backend: Backend, sizes: Sizes) -> Figures:
    names = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    settings = dict(zip((*names, "num_key_value_heads"), sizes.llama, strict=True))
    config = transformers.LlamaConfig(
        **settings, rope_theta=1e5, max_position_embeddings=8192, tie_word_embeddings=True
    )
    source = transformers.LlamaForCausalLM(config).bfloat16()
    with tempfile.TemporaryDirectory() as folder:
        source.save_pretrained(f"{folder}/llama")
        convert(f"{folder}/llama", Path(folder, "mla"))
        engine = Engine(load_folder(Path(folder, "mla"), backend), None, EngineOptions(kv_cache_tokens=8192))
    engine.warm_up()
    workload = Workload("decode", "decode", 1, 4, sizes.new_tokens)
    result = compare(workload, InProcess(engine), TransformersPeer(source.to(backend.device), 1), sizes.rounds, "gpu")
    speed = {"tokens_per_s": result["ours"]["tokens_per_s"], "times transformers": result["ratio"]["median"]}
    return speed | {"graphs": backend.graphs}


def measurements(backend: Backend, sizes: Sizes) -> dict[str, Callable[[], Figures]]:
    few, many, beside = sizes.few_heads, sizes.many_heads, partial(against_torch, backend, sizes)
    decoding = partial(decode, backend, Ceilings.measure(backend))
    return {
        f"decode, {few.heads} heads": partial(decoding, few, sizes),
        f"decode, {many.heads} heads": partial(decoding, many, sizes),
        "THD projection": partial(beside, many, "project_k_thd", "strided"),
        "HTR projection": partial(beside, many, "project_v_htr", "strided"),
        **{
            f"{name} product, {tokens} tokens": partial(quantised_product, backend, many, name, tokens)
            for name in backend.quantizations
            for tokens in (1, sizes.tokens)
        },
        "the default model's shape, decode": partial(whole_model, backend, sizes),
        "expanded prefill, causal": partial(beside, few, "attend_expanded", "causal"),
        "expanded prefill, documents": partial(beside, few, "attend_expanded", "2-vec documents"),
    }
