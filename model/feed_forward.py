"""The second half of a layer: one gated MLP, or a mixture of experts."""

from collections.abc import Iterator

import torch
from torch import Tensor

from latentserve.kernels.contract import Backend
from latentserve.kernels.operands import Matrix, Norm, Router
from latentserve.model.checkpoint import Weights, joined
from latentserve.model.config import ExpertsConfig, ModelConfig


class Mlp:
    def __init__(
        self, backend: Backend, weights: Weights, config: ModelConfig, at: str, width: int, norm: Norm
    ) -> None:
        hidden, bias = config.hidden_size, config.mlp_bias
        gate_and_up = (weights.matrix(f"{at}.{name}", width, hidden, bias=bias) for name in ("gate_proj", "up_proj"))
        self.norm = norm
        self.gate_up = backend.pack(joined(*gate_and_up, gated=True))
        self.down = backend.pack(weights.matrix(f"{at}.down_proj", hidden, width, bias=bias))

    def forward(self, backend: Backend, x: Tensor) -> Tensor:
        """x + mlp(norm(x)). x [T, C] -> [T, C]."""
        return backend.linear(backend.linear(x, self.gate_up, norm=self.norm), self.down, residual=x)


class Experts:
    def __init__(
        self, backend: Backend, weights: Weights, config: ModelConfig, at: str, experts: ExpertsConfig, norm: Norm
    ) -> None:
        count, width, hidden = experts.count, experts.width, config.hidden_size
        has_bias = experts.scoring == "sigmoid"
        bias = weights.tensor(f"{at}.gate.e_score_correction_bias", count) if has_bias else torch.zeros(count)
        self.norm = norm
        self.w_router = backend.pack(Matrix(weights.tensor(f"{at}.gate.weight", count, hidden)), exact=True)
        self.router = Router(
            scoring=experts.scoring,
            top_k=experts.top_k,
            groups=experts.groups,
            top_groups=experts.top_groups,
            normalize=experts.normalize,
            scale=experts.scale,
            bias=bias.to(backend.device, torch.float32),
        )

        def each_expert(stacked: str, parts: tuple[str, ...], outputs: int, inputs: int) -> Iterator[Tensor]:
            """Published checkpoints have a tensor for each expert's part; transformers can also save one stack."""
            for expert in range(count):
                if f"{at}.experts.{stacked}" in weights:
                    yield weights.tensor(f"{at}.experts.{stacked}", count, len(parts) * outputs, inputs, index=expert)
                else:
                    names = (f"{at}.experts.{expert}.{part}.weight" for part in parts)
                    yield torch.cat([weights.tensor(name, outputs, inputs) for name in names])

        gates_and_ups = each_expert("gate_up_proj", ("gate_proj", "up_proj"), width, hidden)
        self.gate_up = backend.pack_stack(gates_and_ups, count, gated=True)
        self.down = backend.pack_stack(each_expert("down_proj", ("down_proj",), hidden, width), count)
        self.shared = None
        if experts.shared:
            self.shared = Mlp(backend, weights, config, f"{at}.shared_experts", experts.shared * width, norm)

    def forward(self, backend: Backend, x: Tensor) -> Tensor:
        """x + shared(norm(x)) + routed(norm(x)). x [T, C] -> [T, C]."""
        normed = backend.norm(x, self.norm)
        routing = backend.route(backend.linear(normed, self.w_router), self.router)
        residual = self.shared.forward(backend, x) if self.shared else x
        return backend.experts(normed, routing, self.gate_up, self.down, residual)


def load_feed_forward(backend: Backend, weights: Weights, config: ModelConfig, layer: int) -> Mlp | Experts:
    at = f"model.layers.{layer}"
    norm = weights.norm(f"{at}.post_attention_layernorm", config.hidden_size, config.rms_norm_eps, backend.device)
    if config.experts and layer in config.experts.layers:
        return Experts(backend, weights, config, f"{at}.mlp", config.experts, norm)
    return Mlp(backend, weights, config, f"{at}.mlp", config.intermediate_size, norm)
