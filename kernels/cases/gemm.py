"""Cases for the ops that read weights: the embedding, GEMMs, the mixture of experts, and LoRA."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from latentserve.kernels.blocks import NVFP4, OWN_FORMS, Blocks, Form, fp8_form
from latentserve.kernels.cases.case import Case, Inputs, case, nbytes, sum_or_zero
from latentserve.kernels.low_rank import Bank, ExpertBanks, Factors
from latentserve.kernels.operands import GELU, SILU, Gate, Matrix, Router, Routing
from latentserve.kernels.ops import Weight

CLAMPED_SWIGLU = Gate(slope=1.702, limit=1.0, shift=1.0)  # gpt-oss's, with a limit that normal values reach
INT4 = OWN_FORMS["int4"]
Q4_K = Form(range(16), 256, offsets=torch.float16, factors=True)
Q6_K = Form(range(-32, 32), 256, 16, factors=True)
LORA_RANKS = 3, 8, 16


def _weight_bytes(inputs: Inputs, *matrices: Tensor) -> float:
    if not inputs.backend.quantization:
        return nbytes(*matrices)
    return sum(matrix.numel() for matrix in matrices) * inputs.backend.bytes_per_weight


def _quantized_weight(inputs: Inputs, form: Form, outputs: int, gated: bool = False) -> Weight:
    """Pack a matrix [outputs, hidden] of random codes in this form."""
    num_blocks = -(-inputs.hidden // form.block)
    num_groups = num_blocks * form.block // form.group
    largest = max(map(abs, form.levels)) * (8 if form.factors else 1)
    parts = {"scales": (inputs.normal(outputs, num_blocks) / (largest * inputs.hidden**0.5)).to(form.scales)}
    if form.fp8_factors:
        parts["factors"] = inputs.integers(48, 80, outputs, num_groups).to(torch.int8)  # from 0.5 to 7.5, in E4M3
    elif form.factors:
        parts["factors"] = inputs.integers(-8, 8, outputs, num_groups).to(torch.int8)
    if form.offsets:
        parts["offsets"] = -parts["scales"].to(form.offsets)
        parts["offset_factors"] = inputs.integers(-8, 8, outputs, num_groups).to(torch.int8)
    codes = inputs.integers(0, len(form.levels), outputs, num_blocks * form.block).byte()
    if form.fp8:
        codes = codes.masked_fill(codes % 128 == 127, 0)  # these are NaN
    blocks = replace(Blocks.of(form, codes, None, **parts), inputs=inputs.hidden)
    if form.uses_hadamard:
        blocks = blocks.with_parts({"balance": 1 + inputs.normal(inputs.hidden) / 8})
    return inputs.backend.pack_blocks([blocks], None, gated=gated)


@case("embed", "rows", compiled_as="embed")
def embed(inputs: Inputs) -> Case:
    table = inputs.stored(inputs.sizes.embedding_rows, inputs.hidden)
    call = inputs.call("embed", inputs.integers(0, len(table), inputs.tokens), inputs.backend.pack(Matrix(table)))
    return Case(call, inputs.tokens * inputs.hidden * (4 + table.element_size()), precision="exact")


@case("embed", "Q6_K", compiled_as="embed, Q6_K", diagnostic=False)
def quantized_embed(inputs: Inputs) -> Case:
    rows = inputs.sizes.embedding_rows
    call = inputs.call("embed", inputs.integers(0, rows, inputs.tokens), _quantized_weight(inputs, Q6_K, rows))
    return Case(call, inputs.tokens * inputs.hidden * (4 + Q6_K.bytes_per_weight), precision="exact")


@case("linear", "plain")
def linear(inputs: Inputs) -> Case:
    x = inputs.normal(inputs.tokens, inputs.hidden)
    matrix = inputs.matrix(2 * inputs.hidden, inputs.hidden)

    def baseline() -> Callable[[], Any]:
        return partial(torch.nn.functional.linear, x.to(inputs.torch_dtype), matrix.to(inputs.torch_dtype))

    call = inputs.call("linear", x, inputs.backend.pack(Matrix(matrix)))
    bytes_moved = 3 * nbytes(x) + _weight_bytes(inputs, matrix)
    return Case(call, bytes_moved, 2 * inputs.tokens * matrix.numel(), "weights", ("linear", baseline))


@case("linear", "norm, bias, gate and residual", gate=SILU)
@case("linear", "GELU gate", gate=GELU)
def fused_linear(inputs: Inputs, gate: Gate) -> Case:
    x = inputs.normal(inputs.tokens, inputs.hidden)
    matrix = inputs.matrix(2 * inputs.hidden, inputs.hidden)
    weight = inputs.backend.pack(Matrix(matrix, inputs.normal(len(matrix)), gate))
    call = inputs.call("linear", x, weight, norm=inputs.norm(inputs.hidden), residual=x)
    return Case(call, 2 * nbytes(x) + _weight_bytes(inputs, matrix), 2 * inputs.tokens * matrix.numel(), "weights")


@case("linear", "o_proj", compiled_as="linear", diagnostic=False, layer="o_proj")
@case("linear", "kv_a_proj", compiled_as="linear, narrow", diagnostic=False, layer="kv_a_proj")
@case("linear", "gate_up_proj", compiled_as="linear, gated", diagnostic=False, layer="gate_up_proj")
@case("linear", "lm_head", compiled_as="linear, output head", diagnostic=False, layer="lm_head")
@case("linear", "router", compiled_as="linear, exact", diagnostic=False, layer="router")
@case("linear", "int4", compiled_as="linear, int4", diagnostic=False, layer="gate_up_proj", form=INT4)
@case("linear", "int4, o_proj", compiled_as="linear, int4, split", diagnostic=False, layer="o_proj", form=INT4)
@case("linear", "int8", compiled_as="linear, int8", diagnostic=False, layer="o_proj", form=OWN_FORMS["int8"])
@case("linear", "Q4_K", compiled_as="linear, Q4_K", diagnostic=False, layer="o_proj", form=Q4_K)
@case("linear", "Q6_K", compiled_as="linear, Q6_K", diagnostic=False, layer="lm_head", form=Q6_K)
@case("linear", "FP8", compiled_as="linear, FP8", diagnostic=False, layer="o_proj", form=fp8_form(128))
@case("linear", "NVFP4", compiled_as="linear, NVFP4", diagnostic=False, layer="o_proj", form=NVFP4)
def model_linear(inputs: Inputs, layer: str, form: Form | None = None) -> Case:
    """Call a GEMM as a model's `layer` does. A GPU's tiles, and so the compiled kernel, depend on its width."""
    outputs = {
        "o_proj": inputs.hidden,
        "kv_a_proj": inputs.shape.rank + inputs.shape.rope_width,
        "gate_up_proj": 8 * inputs.hidden,
        "lm_head": inputs.sizes.vocabulary,
        "router": inputs.sizes.experts,
    }[layer]
    gated = layer == "gate_up_proj"
    if form:
        weight = _quantized_weight(inputs, form, outputs, gated)
    else:
        matrix = Matrix(inputs.matrix(outputs, inputs.hidden), gated=gated)
        weight = inputs.backend.pack(matrix, exact=layer == "router")
    x = inputs.normal(inputs.tokens, inputs.hidden)
    call = inputs.call("linear", x, weight)
    if layer == "o_proj":
        call = call.replacing(residual=x)
    elif layer != "router" and not form:
        call = call.replacing(norm=inputs.norm(inputs.hidden))
    num_weights = outputs * inputs.hidden
    bytes_moved = nbytes(x) + num_weights * (form or inputs.backend).bytes_per_weight
    return Case(call, bytes_moved, 2 * inputs.tokens * num_weights, "int8" if form and not form.fp8 else "weights")


def _projection(inputs: Inputs, method: str, x: Tensor, weight: Tensor) -> Case:
    def baseline() -> Callable[[], Any]:
        left = x.to(inputs.torch_dtype).contiguous()
        right = weight.to(inputs.torch_dtype).contiguous()
        return lambda: torch.bmm(left.transpose(0, 1), right).transpose(0, 1).contiguous()

    call = inputs.call(method, x, inputs.backend.pack_heads(weight))
    bytes_moved = nbytes(x, weight) + 4 * inputs.tokens * inputs.shape.heads * weight.shape[2]
    flops = 2 * inputs.tokens * weight.numel()
    return Case(call, bytes_moved, flops, torch_form=("transpose, bmm, transpose", baseline))


@case("project_k_thd", "strided", compiled_as="project_k_thd")
def project_k_thd(inputs: Inputs) -> Case:
    """The input is a slice of the query, as in the model."""
    heads, rank, nope_width, rope_width, *_ = inputs.shape
    q_nope = inputs.normal(inputs.tokens, heads, nope_width + rope_width)[..., :nope_width]
    return _projection(inputs, "project_k_thd", q_nope, inputs.matrix(heads, rank, nope_width).mT)


@case("project_v_htr", "strided", compiled_as="project_v_htr")
def project_v_htr(inputs: Inputs) -> Case:
    """The input is a view of an [H, T, R] buffer."""
    heads, rank, *_, value_width, _ = inputs.shape
    mixed = inputs.normal(heads, inputs.tokens, rank).transpose(0, 1)
    return _projection(inputs, "project_v_htr", mixed, inputs.matrix(heads, value_width, rank).mT)


@case("route", "sigmoid", compiled_as="route", softmax=False)
@case("route", "softmax, with gains", softmax=True)
def route(inputs: Inputs, softmax: bool) -> Case:
    """The scores are spaced out, so that no rounding can change the choice."""
    num_experts, top_k, groups, top_groups = inputs.sizes.router
    ranks = inputs.normal(inputs.tokens, num_experts).argsort(dim=1, stable=True)
    bias = torch.zeros(num_experts, device=inputs.device)
    router = Router("sigmoid", top_k, groups, top_groups, normalize=True, scale=2.5, bias=bias)
    if softmax:
        router = replace(router, scoring="softmax", gains=inputs.normal(num_experts))
    return Case(inputs.call("route", ranks / 16 - 2, router), 4 * ranks.numel(), precision="float32")


@case("experts", "grouped", compiled_as="experts", biased=False)
@case("experts", "biased, with a clamped gate", compiled_as="experts, biased", biased=True)
def experts(inputs: Inputs, biased: bool) -> Case:
    count = inputs.sizes.experts
    x = inputs.normal(inputs.tokens, inputs.hidden)
    gate_up = inputs.matrix(count, 2 * inputs.sizes.expert_width, inputs.hidden)
    down = inputs.matrix(count, inputs.hidden, inputs.sizes.expert_width)
    weights, chosen = inputs.normal(inputs.tokens, count).softmax(dim=1).topk(inputs.sizes.experts_chosen)
    gate_up_bias = inputs.normal(*gate_up.shape[:2]) if biased else None
    down_bias = inputs.normal(*down.shape[:2]) if biased else None
    call = inputs.call(
        "experts",
        x,
        Routing(chosen.int(), weights),
        inputs.backend.pack_stack(gate_up, count, gated=CLAMPED_SWIGLU if biased else SILU, bias=gate_up_bias),
        inputs.backend.pack_stack(down, count, bias=down_bias),
        residual=None if biased else x,
        rows_run=inputs.integers(0, 1, count),
    )
    is_used = (chosen.reshape(-1, 1) == torch.arange(count, device=inputs.device)).any(dim=0)
    bytes_moved = 2 * nbytes(x) + sum_or_zero(is_used) * _weight_bytes(inputs, gate_up[0], down[0])
    return Case(call, bytes_moved, 2 * chosen.numel() * (gate_up[0].numel() + down[0].numel()), "weights")


def _lora_bank(inputs: Inputs, num_a: int, num_b: int, outputs: int, width: int) -> Bank:
    """Make a bank as for two fused modules, each of which has half of the outputs and half of the ranks.

    `num_a` and `num_b` are how many matrices LoRA's A and B have: one for each head or expert, or one for all.
    """
    generator = torch.Generator().manual_seed(inputs.seed)  # on the host, as `Factors.of` reads the values
    factors: list[Factors | None] = [None]
    for rank in LORA_RANKS:
        down = torch.randn(num_a, rank, width, generator=generator) * width**-0.5
        up = torch.randn(num_b, outputs, rank, generator=generator) * rank**-0.5
        up[:, : outputs // 2, rank // 2 :] = 0
        up[:, outputs // 2 :, : rank // 2] = 0
        factors.append(Factors.of(down, up, inputs.backend))
    return Bank.of(factors)


def _adapter_indices(inputs: Inputs) -> Tensor:
    """The tokens take each adapter in turn, and then none."""
    return (torch.arange(inputs.tokens, device=inputs.device).int() + 1) % (len(LORA_RANKS) + 1)


def _low_rank(inputs: Inputs, x: Tensor, bank: Bank, base: Tensor) -> Case:
    factor_bytes = sum(nbytes(factors.down, factors.up) for factors in bank.factors if factors)
    call = inputs.call("low_rank", x, bank, _adapter_indices(inputs), base)
    return Case(call, nbytes(x, base, base) + factor_bytes, precision="float32")


@case("low_rank", "rows", compiled_as="low_rank", embedding=False)
@case("low_rank", "an embedding", compiled_as="low_rank, embedding", embedding=True)
def lora_rows(inputs: Inputs, embedding: bool) -> Case:
    x, base = inputs.normal(2, inputs.tokens, inputs.hidden)
    if embedding:
        x = inputs.integers(0, inputs.hidden, inputs.tokens)
    return _low_rank(inputs, x, _lora_bank(inputs, 1, 1, inputs.hidden, inputs.hidden), base)


@case("low_rank", "heads")
def lora_heads(inputs: Inputs) -> Case:
    heads, rank, *_, value_width, _ = inputs.shape
    x = inputs.normal(inputs.tokens, heads, rank)
    base = inputs.normal(inputs.tokens, heads, value_width)
    return _low_rank(inputs, x, _lora_bank(inputs, 1, heads, value_width, rank), base)


@case("experts", "with adapters")
def lora_experts(inputs: Inputs) -> Case:
    base = experts(inputs, biased=True)
    gate_up, down = (_lora_bank(inputs, weight.shape[0], *weight.shape) for weight in base.call.weights)
    return base.replacing(banks=ExpertBanks(_adapter_indices(inputs), gate_up, down))
