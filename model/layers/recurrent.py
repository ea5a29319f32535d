"""The recurrent mixers of hybrid models. They keep one state for each sequence, in place of a cache row for each token.

Under speculative decoding a draft token may be rejected, so it must leave no mark on a state. The step saves the
recurrence's inputs instead, and `recurrence` runs again over the tokens that were accepted.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from latentserve.kernels.backend import Backend
from latentserve.kernels.batch import Batch
from latentserve.kernels.operands import SILU, TAPS, Decay
from latentserve.kernels.ops import Ops
from latentserve.model.layers.kv_cache import RecurrentCache
from latentserve.model.layers.residual import BranchNorms, HiddenStates
from latentserve.model.portable_math import exp
from latentserve.model.spec import DeltaNetSpec, ShortConvSpec
from latentserve.model.weights.scope import WeightScope
from latentserve.model.weights.source import WeightSource
from latentserve.model.weights.specs import NormSpec, Rows, TensorShapes, VectorSpec, WeightSpec, merged_linear

MAX_LOG_RATE = 80.0  # fp32 can still hold its exponential


class ShortConv:
    """LFM2's mixer: a short causal convolution, with a gate on its input and another on its output."""

    def __init__(self, spec: ShortConvSpec, weights: WeightScope, norms: BranchNorms) -> None:
        hidden_size = weights.hidden_size
        self.norms = norms
        self.w_in = weights.linear("in_proj", 3 * hidden_size, hidden_size, spec.bias)
        self.conv_weight = weights.load(ConvWeightSpec((weights.name("conv"),), hidden_size, spec.conv_kernel_size))
        self.conv_bias = weights.vector("conv.bias", hidden_size) if spec.bias else None
        self.w_out = weights.linear("out_proj", hidden_size, hidden_size, spec.bias)

    def forward(self, ops: Ops, hidden: HiddenStates, batch: Batch, cache: RecurrentCache) -> HiddenStates:
        """Compute x + mixer(norm(x))."""
        input_gate, output_gate, values = ops.linear(hidden.x, self.w_in, norm=self.norms.pre).chunk(3, dim=1)
        inputs = cache.input_buffers(ops, len(values))
        ops.modulate(values, input_gate, out=inputs[0])
        out = ops.modulate(self.recurrence(ops, inputs, batch, cache), output_gate)
        return hidden._replace(x=self.norms.project_and_add(ops, hidden.x, out, self.w_out))

    def recurrence(self, ops: Ops, inputs: list[Tensor], batch: Batch, cache: RecurrentCache) -> Tensor:
        """Run the part that reads and writes states. The one input is [T, C], and so is the result."""
        return ops.convolve(inputs[0], self.conv_weight, cache.conv_states, batch, bias=self.conv_bias)


class GatedDeltaNet:
    """Linear attention by the gated delta rule, after a short convolution over the queries, keys and values.

    In Kimi Delta Attention, the "low rank" layout, the forget gate and the output gate each take a second projection,
    and the output gate is a sigmoid where Qwen's is SiLU.
    """

    def __init__(self, spec: DeltaNetSpec, weights: WeightScope, norms: BranchNorms) -> None:
        is_kimi = spec.layout == "low rank"
        hidden_size = weights.hidden_size
        v_width = spec.qkv_widths[2]
        self.spec = spec
        self.norms = norms

        q, k, v, output_gate, beta, forget = _input_projections(spec, weights)
        self.w_qkv = weights.merged([q, k, v], hidden_size)
        self.w_beta_forget = weights.merged([beta, forget], hidden_size, precision="8 bits")
        self.w_output_gate = weights.merged([output_gate], hidden_size, precision="8 bits" if is_kimi else "any")
        self.w_forget_up = self.w_output_gate_up = None
        if is_kimi:
            self.w_forget_up = weights.linear("f_b_proj", v_width, spec.key_width, precision="8 bits")
            self.w_output_gate_up = weights.linear("g_b_proj", v_width, spec.key_width, precision="8 bits")

        convs = tuple(map(weights.name, ("q_conv1d", "k_conv1d", "v_conv1d") if is_kimi else ("conv1d",)))
        channels = sum(spec.qkv_widths) // len(convs)
        self.conv_weight = weights.load(ConvWeightSpec(convs, channels, spec.conv_kernel_size))
        a_log_shape = (1, 1, spec.heads, 1) if is_kimi else (spec.heads,)
        self.decay_rates = weights.load(DecayRatesSpec(weights.name("A_log"), a_log_shape))
        self.dt_bias = weights.vector("dt_bias", v_width if is_kimi else spec.heads)

        # Unlike the model's other norms, this one's weight is stored with no offset.
        norm_weight = VectorSpec(weights.name("o_norm.weight" if is_kimi else "norm.weight"), spec.value_width)
        self.out_norm = weights.load(NormSpec(norm_weight, weights.model.norm_eps))
        self.w_out = weights.linear("o_proj" if is_kimi else "out_proj", hidden_size, v_width)

    def forward(self, ops: Ops, hidden: HiddenStates, batch: Batch, cache: RecurrentCache) -> HiddenStates:
        """Compute x + mixer(norm(x))."""
        x = hidden.x
        head_width = self.spec.value_width
        inputs = cache.input_buffers(ops, len(x))
        merged_linear(ops, x, self.w_qkv, self.norms.pre, out=inputs[0])
        merged_linear(ops, x, self.w_beta_forget, self.norms.pre, out=inputs[1])
        out = ops.norm(self.recurrence(ops, inputs, batch, cache).flatten(0, 1), self.out_norm)

        gate = ops.linear(x, self.w_output_gate, norm=self.norms.pre)
        if self.w_output_gate_up is None:
            out = ops.gate(gate.view(-1, head_width), out, SILU)
        else:
            out = ops.modulate(out, ops.linear(gate, self.w_output_gate_up).view(-1, head_width), sigmoid=True)
        out = out.view(len(x), self.spec.heads * head_width)
        return hidden._replace(x=self.norms.project_and_add(ops, x, out, self.w_out))

    def recurrence(self, ops: Ops, inputs: list[Tensor], batch: Batch, cache: RecurrentCache) -> Tensor:
        """Run the part that reads and writes states. The outputs of `w_qkv` and `w_beta_forget` -> [T, H, V]."""
        spec = self.spec
        qkv, beta_forget = inputs
        qkv = ops.convolve(qkv, self.conv_weight, cache.conv_states, batch, silu=True)
        q, k, v = qkv.split(spec.qkv_widths, dim=1)
        beta, forget = beta_forget.split(spec.gate_widths, dim=1)
        if self.w_forget_up is not None:
            forget = ops.linear(forget, self.w_forget_up)
        return ops.delta_rule(
            q.unflatten(1, (spec.groups, -1)),
            k.unflatten(1, (spec.groups, -1)),
            v.unflatten(1, (spec.heads, -1)),
            forget.unflatten(1, (spec.heads, -1)),
            beta,
            Decay(self.decay_rates, self.dt_bias.view(spec.heads, -1)),
            cache.delta_states,
            batch,
        )


def _input_projections(spec: DeltaNetSpec, weights: WeightScope) -> list[Rows]:
    """Return where the checkpoint has q, k, v, the output gate (z), beta (b) and the forget gate (a)."""
    q_width, k_width, v_width = spec.qkv_widths
    beta_width, forget_width = spec.gate_widths
    if spec.layout == "low rank":
        return [
            weights.rows("q_proj", q_width),
            weights.rows("k_proj", k_width),
            weights.rows("v_proj", v_width),
            weights.rows("g_a_proj", spec.key_width),
            weights.rows("b_proj", beta_width),
            weights.rows("f_a_proj", forget_width),
        ]
    if spec.layout == "by group":
        return [
            *weights.split_rows("in_proj_qkvz", (q_width, k_width, v_width, v_width), groups=spec.groups),
            *weights.split_rows("in_proj_ba", (beta_width, forget_width), groups=spec.groups),
        ]
    return [
        *weights.split_rows("in_proj_qkv", (q_width, k_width, v_width)),
        weights.rows("in_proj_z", v_width),
        weights.rows("in_proj_b", beta_width),
        weights.rows("in_proj_a", forget_width),
    ]


@dataclass(frozen=True)
class ConvWeightSpec(WeightSpec[Tensor]):
    """Depthwise convolutions side by side, as one [TAPS, channels] tensor. A shorter kernel is zero-padded."""

    modules: tuple[str, ...]
    channels: int  # of each module
    kernel_size: int

    @property
    def tensors(self) -> TensorShapes:
        return {f"{module}.weight": (self.channels, 1, self.kernel_size) for module in self.modules}

    def load(self, source: WeightSource, backend: Backend) -> Tensor:
        weight = torch.cat([source.tensor(name, *shape)[:, 0].float() for name, shape in self.tensors.items()])
        return functional.pad(weight, (TAPS - self.kernel_size, 0)).T.contiguous().to(backend.device)


@dataclass(frozen=True)
class DecayRatesSpec(WeightSpec[Tensor]):
    """Each head's decay rate [H], which is exp(`A_log`)."""

    name: str
    shape: tuple[int, ...]

    @property
    def tensors(self) -> TensorShapes:
        return {self.name: self.shape}

    def load(self, source: WeightSource, backend: Backend) -> Tensor:
        logs = source.tensor(self.name, *self.shape).flatten().clamp(max=MAX_LOG_RATE)
        return torch.tensor([exp(value) for value in logs.tolist()], device=backend.device)
