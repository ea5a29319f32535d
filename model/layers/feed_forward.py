"""The second half of a layer: a gated MLP, a mixture of experts (MoE), or both in parallel."""

import math

from torch import Tensor

from latentserve.kernels.operands import Norm, Router
from latentserve.kernels.ops import Ops, Weight
from latentserve.model.layers.residual import BranchNorms
from latentserve.model.spec import MlpSpec, MoeSpec, ParallelMoeSpec
from latentserve.model.weights.scope import WeightScope
from latentserve.model.weights.specs import ExpertStackSpec, NormSpec, VectorSpec


class Mlp:
    """A gated MLP. One GEMM computes the input norm, both input projections and the activation."""

    def __init__(self, spec: MlpSpec, weights: WeightScope, norms: BranchNorms) -> None:
        if spec.fused:
            gate_up = [weights.rows("gate_up_proj", 2 * spec.width, spec.bias)]
        else:
            gate_up = [weights.rows(module, spec.width, spec.bias) for module in ("gate_proj", "up_proj")]
        self.norms = norms
        self.gate_up = weights.merged(gate_up, weights.hidden_size, gate=spec.gate)
        self.down = weights.linear("down_proj", weights.hidden_size, spec.width, spec.bias)

    def forward(self, ops: Ops, x: Tensor) -> Tensor:
        """Compute x + mlp(norm(x)). x [T, C] -> [T, C]."""
        return self.norms.project_and_add(ops, x, self.activations(ops, x), self.down)

    def activations(self, ops: Ops, x: Tensor) -> Tensor:
        """Compute the input of the down projection. x [T, C] -> [T, width]."""
        return ops.linear(x, self.gate_up, norm=self.norms.pre)


class Moe:
    """A mixture of routed experts, perhaps with a shared expert that every token uses."""

    def __init__(self, spec: MoeSpec, weights: WeightScope, norm: Norm) -> None:
        hidden_size = weights.hidden_size
        self.norm = norm
        self.w_router = weights.linear("gate", spec.num_experts, hidden_size, spec.expert.bias, precision="exact")
        self.router = _load_router(spec, weights)
        self.gate_up, self.down = _load_experts(spec, weights)
        self.shared = Mlp(spec.shared, weights / "shared_experts", BranchNorms(norm)) if spec.shared else None
        self.w_shared_gate = None
        if spec.shared_gate:
            self.w_shared_gate = weights.linear("shared_expert_gate", 1, hidden_size, precision="exact")

    def forward(self, ops: Ops, x: Tensor) -> Tensor:
        """Compute x + shared(norm(x)) + routed(norm(x)). x [T, C] -> [T, C]."""
        normed = ops.norm(x, self.norm)
        routing = ops.route(ops.linear(normed, self.w_router), self.router)
        residual = x
        if self.shared:
            activations = self.shared.activations(ops, x)
            if self.w_shared_gate is not None:
                ops.modulate(activations, ops.linear(normed, self.w_shared_gate), sigmoid=True, out=activations)
            residual = ops.linear(activations, self.shared.down, residual=x)
        return ops.experts(normed, routing, self.gate_up, self.down, residual)


class ParallelMoe:
    """Gemma 4's dense MLP beside routed experts. The MLP, the router and the experts each norm x in their own way."""

    def __init__(self, spec: ParallelMoeSpec, weights: WeightScope, norms: BranchNorms) -> None:
        hidden_size = weights.hidden_size
        num_experts = spec.experts.num_experts
        self.norms = norms
        mlp_norms = BranchNorms(norms.pre, weights.norm("post_feedforward_layernorm_1"))
        self.mlp = Mlp(spec.mlp, weights / "mlp", mlp_norms)

        router_scale = VectorSpec(weights.name("router.scale"), hidden_size, factor=1 / math.sqrt(hidden_size))
        self.router_norm = weights.load(NormSpec(router_scale, weights.model.norm_eps))
        self.w_router = weights.linear("router.proj", num_experts, hidden_size, precision="exact")
        self.router = _load_router(spec.experts, weights, weights.vector("router.per_expert_scale", num_experts))

        self.experts_pre_norm = weights.norm("pre_feedforward_layernorm_2")
        self.gate_up, self.down = _load_experts(spec.experts, weights)
        self.experts_post_norm = weights.norm("post_feedforward_layernorm_2")

    def forward(self, ops: Ops, x: Tensor) -> Tensor:
        """Compute x + post_norm(mlp(x) + routed(x)). x [T, C] -> [T, C]."""
        routing = ops.route(ops.linear(x, self.w_router, norm=self.router_norm), self.router)
        routed = ops.experts(ops.norm(x, self.experts_pre_norm), routing, self.gate_up, self.down, None)
        routed = ops.norm(routed, self.experts_post_norm)
        both = self.mlp.norms.project_and_add(ops, routed, self.mlp.activations(ops, x), self.mlp.down)
        return self.norms.add(ops, x, both)


def _load_router(spec: MoeSpec, weights: WeightScope, gains: Tensor | None = None) -> Router:
    bias_name = weights.name("gate.e_score_correction_bias") if spec.score_bias else None
    bias = weights.load(VectorSpec(bias_name, spec.num_experts))
    return Router(spec.scoring, spec.top_k, spec.groups, spec.top_groups, spec.normalize, spec.scale, bias, gains)


def _load_experts(spec: MoeSpec, weights: WeightScope) -> tuple[Weight, Weight]:
    """Return the stacks of the experts' gate and up projections, and of their down projections."""
    gate_up = ExpertStackSpec(
        prefix=weights.name("experts"),
        stacked_name="gate_up_proj",
        parts=("gate_proj", "up_proj"),
        count=spec.num_experts,
        outputs=spec.expert.width,
        inputs=weights.hidden_size,
        gate=spec.expert.gate,
        has_bias=spec.expert.bias,
        transposed=spec.transposed,
    )
    down = ExpertStackSpec(
        prefix=weights.name("experts"),
        stacked_name="down_proj",
        parts=("down_proj",),
        count=spec.num_experts,
        outputs=weights.hidden_size,
        inputs=spec.expert.width,
        has_bias=spec.expert.bias,
        transposed=spec.transposed,
    )
    return weights.load(gate_up), weights.load(down)
