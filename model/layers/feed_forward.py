"""The second half of a layer: one gated MLP, a mixture of experts, or both side by side."""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from latentserve.kernels.operands import Norm, Router
from latentserve.kernels.ops import Ops, Weight
from latentserve.model.layers.residual import Norms
from latentserve.model.spec import MlpSpec, MoeSpec, ParallelMoeSpec
from latentserve.model.weights.specs import Linear, Normed, Place, Stack


@dataclass(frozen=True, eq=False)
class Mlp:
    norms: Norms
    gate_up: Weight
    down: Weight

    @classmethod
    def needing(cls, spec: MlpSpec, at: Place, norms: Norms) -> "Mlp":
        rows = {"gate_up_proj": 2 * spec.width} if spec.fused else dict.fromkeys(("gate_proj", "up_proj"), spec.width)
        gate_up = Linear(tuple(at.rows(name, count, spec.bias) for name, count in rows.items()), at.hidden, spec.gate)
        return cls(norms, gate_up, at.linear("down_proj", at.hidden, spec.width, spec.bias))

    def forward(self, backend: Ops, x: Tensor) -> Tensor:
        """x + mlp(norm(x)). x [T, C] -> [T, C]."""
        return self.norms.close(backend, x, self.inner(backend, x), self.down)

    def inner(self, backend: Ops, x: Tensor) -> Tensor:
        return backend.linear(x, self.gate_up, norm=self.norms.before)


@dataclass(frozen=True, eq=False)
class Experts:
    norm: Norm
    w_router: Weight
    router: Router
    gate_up: Weight
    down: Weight
    shared: Mlp | None
    w_shared_gate: Weight | None

    @classmethod
    def needing(cls, spec: MoeSpec, at: Place, norm: Norm) -> "Experts":
        each, hidden, stacks = spec.each, at.hidden, (at / "experts").at
        bias = at.vector("gate.e_score_correction_bias" if spec.steered else None, spec.count)
        stored = each.bias, spec.transposed
        return cls(
            norm=norm,
            w_router=at.linear("gate", spec.count, hidden, each.bias, precision="exact"),
            router=Router(spec.scoring, spec.top_k, spec.groups, spec.top_groups, spec.normalize, spec.scale, bias),
            gate_up=Stack(
                stacks, "gate_up_proj", ("gate_proj", "up_proj"), spec.count, each.width, hidden, each.gate, *stored
            ),
            down=Stack(stacks, "down_proj", ("down_proj",), spec.count, hidden, each.width, None, *stored),
            shared=Mlp.needing(spec.shared, at / "shared_experts", Norms(norm, None)) if spec.shared else None,
            w_shared_gate=at.linear("shared_expert_gate", 1, hidden, precision="exact") if spec.shared_gate else None,
        )

    def forward(self, backend: Ops, x: Tensor) -> Tensor:
        """x + shared(norm(x)) + routed(norm(x)). x [T, C] -> [T, C]."""
        normed = backend.norm(x, self.norm)
        routing = backend.route(backend.linear(normed, self.w_router), self.router)
        return backend.experts(normed, routing, self.gate_up, self.down, self._with_shared(backend, x, normed))

    def _with_shared(self, backend: Ops, x: Tensor, normed: Tensor) -> Tensor:
        if not self.shared:
            return x
        inner = self.shared.inner(backend, x)
        if self.w_shared_gate is not None:
            backend.modulate(inner, backend.linear(normed, self.w_shared_gate), sigmoid=True, out=inner)
        return backend.linear(inner, self.shared.down, residual=x)


@dataclass(frozen=True, eq=False)
class SideBySide:
    """Gemma 4's. The MLP, the router and the experts each norm the input in their own way."""

    norms: Norms
    mlp: Mlp
    experts: Experts
    router_norm: Norm
    after_experts: Norm

    @classmethod
    def needing(cls, spec: ParallelMoeSpec, at: Place, norms: Norms) -> "SideBySide":
        count, experts = spec.experts.count, Experts.needing(spec.experts, at, at.norm("pre_feedforward_layernorm_2"))
        router = replace(experts.router, gains=at.vector("router.per_expert_scale", count))
        router_norm: Any = Normed(at.vector("router.scale", at.hidden, factor=1 / math.sqrt(at.hidden)), at.eps)
        return cls(
            norms=norms,
            mlp=Mlp.needing(spec.mlp, at / "mlp", Norms(norms.before, at.norm("post_feedforward_layernorm_1"))),
            experts=replace(
                experts, router=router, w_router=at.linear("router.proj", count, at.hidden, precision="exact")
            ),
            router_norm=router_norm,
            after_experts=at.norm("post_feedforward_layernorm_2"),
        )

    def forward(self, backend: Ops, x: Tensor) -> Tensor:
        experts = self.experts
        routing = backend.route(backend.linear(x, experts.w_router, norm=self.router_norm), experts.router)
        routed = backend.experts(backend.norm(x, experts.norm), routing, experts.gate_up, experts.down, None)
        routed = backend.norm(routed, self.after_experts)
        return self.norms.add(
            backend, x, self.mlp.norms.close(backend, routed, self.mlp.inner(backend, x), self.mlp.down)
        )
