"""Grouped-query attention: latent attention with several groups in a cache row, and no `w_k` or `w_v`.

A group's latent is its value, and its rope key is its whole key.
"""

import torch
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.contract import Backend
from latentserve.kernels.operands import Matrix, Norm, Rope
from latentserve.model.cache import LayerCache
from latentserve.model.checkpoint import Weights
from latentserve.model.config import ModelConfig


class GroupedAttention:
    def __init__(self, backend: Backend, weights: Weights, config: ModelConfig, layer: int, rope: Rope) -> None:
        heads, width, *_, groups = self.shape = config.shape
        hidden, eps, device = config.hidden_size, config.rms_norm_eps, backend.device
        at, bias = f"model.layers.{layer}.self_attn", config.attention_bias or config.family.qkv_bias
        self.rope, self.scale, self.window = rope, config.softmax_scale, config.layer_windows[layer]
        self.input_norm = weights.norm(f"model.layers.{layer}.input_layernorm", hidden, eps, device)
        self.q_norm, self.k_norm = (
            weights.norm(f"{at}.{name}_norm", width, eps, device) if config.family.head_norms else None for name in "qk"
        )
        self.w_q = backend.pack(weights.matrix(f"{at}.q_proj", heads * width, hidden, bias=bias))
        values_and_keys = (weights.matrix(f"{at}.{name}_proj", groups * width, hidden, bias=bias) for name in "vk")
        self.w_kv = backend.pack(_as_cache_row(*values_and_keys, groups=groups))
        self.w_o = backend.pack(weights.matrix(f"{at}.o_proj", hidden, heads * width, bias=config.attention_bias))

    def forward(self, backend: Backend, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        """x + attention(norm(x)). x [T, C] -> [T, C]."""
        heads, width, *_, groups = self.shape
        self.write(backend, x, batch, cache)
        q = backend.linear(x, self.w_q, norm=self.input_norm, out=backend.empty(len(x), heads * width))
        q = self._place(backend, q.unflatten(1, (heads, width)), self.q_norm, batch)
        mixed = backend.attend_grouped(None, q, cache.rows, batch, self.scale, groups, window=self.window)
        return backend.linear(mixed.flatten(1), self.w_o, residual=x)

    def write(self, backend: Backend, x: Tensor, batch: Batch, cache: LayerCache) -> None:
        """Leave the tokens' values and keys in the cache."""
        _, width, *_, groups = self.shape
        rows = backend.linear(x, self.w_kv, norm=self.input_norm, out=backend.empty(len(x), groups * 2 * width))
        self._place(backend, rows.unflatten(1, (groups, -1))[..., width:], self.k_norm, batch)
        backend.scatter(rows, batch.slots, cache.rows)

    def _place(self, backend: Backend, by_head: Tensor, norm: Norm | None, batch: Batch) -> Tensor:
        """Norm and rotate each head where it lies. by_head [T, H or G, E]."""
        if norm:
            each = by_head.view(-1, by_head.shape[2])
            backend.norm(each, norm, out=each)
        return backend.rotate(by_head, self.rope, batch.positions, out=by_head)


def _as_cache_row(values: Matrix, keys: Matrix, *, groups: int) -> Matrix:
    """One matrix whose outputs are each group's value, and then its key."""

    def by_group(*parts: Tensor) -> Tensor:
        return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1).flatten(0, 1)

    bias = None if values.bias is None or keys.bias is None else by_group(values.bias, keys.bias)
    return Matrix(by_group(values.values, keys.values), bias)
