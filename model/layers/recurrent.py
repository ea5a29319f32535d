"""Mixers that keep one state for each sequence, in the place of a row for each token.

A step's guessed tokens may be wrong, so they leave no mark on a state. The recurrence's inputs are kept instead, and
`recur` runs again over those that were right.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from latentserve.kernels.batch import Batch
from latentserve.kernels.operands import SILU, TAPS, Decay, Norm
from latentserve.kernels.ops import Ops, Weight
from latentserve.model.layers.kv_cache import RecurrentCache, gate_widths
from latentserve.model.layers.residual import HiddenStates, Norms
from latentserve.model.portable_math import exp
from latentserve.model.spec import DeltaNetSpec, ShortConvSpec
from latentserve.model.weights.specs import Linear, Need, Normed, Place, Rows, Shapes, Supply, project

LARGEST_LOG = 80.0  # of a rate that fp32 can hold


@dataclass(frozen=True)
class Taps(Need):
    """Depthwise convolutions side by side, as [4, C]. Shorter ones start with zeros."""

    modules: tuple[str, ...]
    channels: int  # of each
    taps: int

    @property
    def tensors(self) -> Shapes:
        return {f"{module}.weight": (self.channels, 1, self.taps) for module in self.modules}

    def load(self, supply: Supply) -> Tensor:
        taps = torch.cat([supply.source.tensor(name, *shape)[:, 0].float() for name, shape in self.tensors.items()])
        return functional.pad(taps, (TAPS - self.taps, 0)).T.contiguous().to(supply.backend.device)


@dataclass(frozen=True)
class Rates(Need):
    """They are stored as logarithms."""

    name: str
    shape: tuple[int, ...]

    @property
    def tensors(self) -> Shapes:
        return {self.name: self.shape}

    def load(self, supply: Supply) -> Tensor:
        logs = supply.source.tensor(self.name, *self.shape).flatten().clamp(max=LARGEST_LOG).tolist()
        return torch.tensor([exp(one) for one in logs], device=supply.backend.device)


@dataclass(frozen=True, eq=False)
class GatedConvolution:
    norms: Norms
    w_in: Weight  # a gate on the convolution's input, a gate on its output, and then the input
    taps: Tensor
    bias: Tensor | None
    w_out: Weight

    @classmethod
    def needing(cls, spec: ShortConvSpec, at: Place, norms: Norms) -> "GatedConvolution":
        taps: Any = Taps((f"{at.at}.conv",), at.hidden, spec.taps)
        w_in, w_out = (
            at.linear(f"{end}_proj", n * at.hidden, at.hidden, spec.bias) for end, n in (("in", 3), ("out", 1))
        )
        return cls(norms, w_in, taps, at.vector("conv.bias", at.hidden) if spec.bias else None, w_out)

    def forward(self, backend: Ops, flow: HiddenStates, batch: Batch, cache: RecurrentCache) -> HiddenStates:
        before, after, x = backend.linear(flow.x, self.w_in, norm=self.norms.before).chunk(3, dim=1)
        inputs = cache.inputs_for(backend, len(x))
        backend.modulate(x, before, out=inputs[0])
        mixed = backend.modulate(self.recur(backend, inputs, batch, cache), after)
        return flow._replace(x=self.norms.close(backend, flow.x, mixed, self.w_out))

    def recur(self, backend: Ops, inputs: list[Tensor], batch: Batch, cache: RecurrentCache) -> Tensor:
        return backend.convolve(inputs[0], self.taps, cache.earlier, batch, bias=self.bias)


@dataclass(frozen=True, eq=False)
class DeltaNet:
    spec: DeltaNetSpec
    norms: Norms
    w_in: Weight  # the queries, keys and values
    w_gates: Weight  # the logits of writing, and of forgetting
    w_forget: Weight | None  # if those of forgetting have a low rank
    taps: Tensor
    decay: Decay
    out_norm: Norm
    w_out_gate: Weight
    w_out_gate_up: Weight | None  # if that has a low rank. The gate is then a sigmoid, and otherwise SiLU.
    w_out: Weight

    @classmethod
    def needing(cls, spec: DeltaNetSpec, layer: Place, norms: Norms) -> "DeltaNet":
        kimis, width = spec.layout == "low rank", spec.widths[2]
        at, (q, k, v, out_gate, write, forget) = _projections(spec, layer)
        modules = ("q_conv1d", "k_conv1d", "v_conv1d") if kimis else ("conv1d",)
        taps: Any = Taps(tuple(f"{at.at}.{module}" for module in modules), sum(spec.widths) // len(modules), spec.taps)
        rates: Any = Rates(f"{at.at}.A_log", (1, 1, spec.heads, 1) if kimis else (spec.heads,))
        out_norm: Any = Normed(at.vector("o_norm.weight" if kimis else "norm.weight", spec.value_width), at.eps)
        return cls(
            spec=spec,
            norms=norms,
            w_in=Linear((q, k, v), at.hidden),
            w_gates=Linear((write, forget), at.hidden, precision="8 bits"),
            w_forget=at.linear("f_b_proj", width, spec.key_width, precision="8 bits") if kimis else None,
            taps=taps,
            decay=Decay(rates, at.vector("dt_bias", width if kimis else spec.heads)),
            out_norm=out_norm,
            w_out_gate=Linear((out_gate,), at.hidden, precision="8 bits" if kimis else "any"),
            w_out_gate_up=at.linear("g_b_proj", width, spec.key_width, precision="8 bits") if kimis else None,
            w_out=at.linear("o_proj" if kimis else "out_proj", at.hidden, width),
        )

    def forward(self, backend: Ops, flow: HiddenStates, batch: Batch, cache: RecurrentCache) -> HiddenStates:
        x, inputs, width = flow.x, cache.inputs_for(backend, len(flow.x)), self.spec.value_width
        for weight, out in zip((self.w_in, self.w_gates), inputs, strict=True):
            project(backend, x, weight, self.norms.before, out)
        mixed = backend.norm(self.recur(backend, inputs, batch, cache).flatten(0, 1), self.out_norm)
        gates = backend.linear(x, self.w_out_gate, norm=self.norms.before)
        if self.w_out_gate_up is None:
            mixed = backend.gate(gates.view(-1, width), mixed, SILU)
        else:
            mixed = backend.modulate(mixed, backend.linear(gates, self.w_out_gate_up).view(-1, width), sigmoid=True)
        return flow._replace(x=self.norms.close(backend, x, mixed.view(len(x), self.spec.widths[2]), self.w_out))

    def recur(self, backend: Ops, inputs: list[Tensor], batch: Batch, cache: RecurrentCache) -> Tensor:
        """[T, H, V]."""
        spec, (write, forget) = self.spec, inputs[1].split(gate_widths(self.spec), dim=1)
        q, k, v = backend.convolve(inputs[0], self.taps, cache.earlier, batch, silu=True).split(spec.widths, dim=1)
        forget = forget if self.w_forget is None else backend.linear(forget, self.w_forget)
        q, k = (one.unflatten(1, (spec.groups, -1)) for one in (q, k))
        v, forget = (one.unflatten(1, (spec.heads, -1)) for one in (v, forget))
        decay = Decay(self.decay.rates, self.decay.bias.view(spec.heads, -1))
        return backend.delta_rule(q, k, v, forget, write, decay, cache.matrices, batch)


def _projections(spec: DeltaNetSpec, layer: Place) -> tuple[Place, list[Rows]]:
    """The mixer's place, and the rows of its queries, keys, values, output gate, and its two kinds of logits."""
    widths = *spec.widths, spec.widths[2]
    if spec.layout == "low rank":
        at, counts = layer / "self_attn", (*spec.widths, spec.key_width, *gate_widths(spec))
        return at, [
            at.rows(f"{name}_proj", n) for name, n in zip(("q", "k", "v", "g_a", "b", "f_a"), counts, strict=True)
        ]
    at = layer / "linear_attn"
    if spec.layout == "by group":
        gates = at.parts("in_proj_ba", gate_widths(spec), runs=spec.groups)
        return at, at.parts("in_proj_qkvz", widths, runs=spec.groups) + gates
    others = (at.rows(f"in_proj_{name}", n) for name, n in zip("zba", (widths[3], *gate_widths(spec)), strict=True))
    return at, [*at.parts("in_proj_qkv", spec.widths), *others]
