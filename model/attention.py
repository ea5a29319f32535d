"""Multi-head latent attention.

A token leaves one cache row for all heads: a latent, and a rotated key. `kv_b_proj` would expand the latent into
each head's key and value. The absorbed form instead moves its two halves, `w_k` and `w_v`, to the query's side, and
attends over the rows as they are.
"""

from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.contract import Backend
from latentserve.kernels.int8_cache import Int8Cache, PagedCache, read_rows
from latentserve.kernels.operands import Matrix, Rope, Support
from latentserve.model.cache import LayerCache
from latentserve.model.checkpoint import Weights, joined
from latentserve.model.config import LATENT_NORM_EPS, ModelConfig, Shape
from latentserve.model.fields import ModelError
from latentserve.model.indexer import Indexer

CONVERTED_GAIN = 2.0**13  # only a latent that was shrunk by conversion has a norm weight this large


class LatentAttention:
    def __init__(
        self,
        backend: Backend,
        weights: Weights,
        config: ModelConfig,
        layer: int,
        rope: Rope,
        *,
        expanded: bool,
        spliced: bool,
    ) -> None:
        heads, rank, nope_width, rope_width, value_width, _ = self.shape = config.shape
        hidden, device, at = config.hidden_size, backend.device, f"model.layers.{layer}.self_attn"
        self.rope, self.scale, self.window = rope, config.softmax_scale, config.layer_windows[layer]
        self.spliced = spliced
        self.input_norm = weights.norm(f"model.layers.{layer}.input_layernorm", hidden, config.rms_norm_eps, device)
        self.kv_norm = weights.norm(f"{at}.kv_a_layernorm", rank, LATENT_NORM_EPS, device)
        if backend.dtype == torch.float16 and self.kv_norm.weight.min() > CONVERTED_GAIN:
            raise ModelError("A converted checkpoint's latent underflows in float16. Use --dtype bfloat16 or float32.")

        # Each list becomes one matrix: the projections of the layer's input, and those of the query latent.
        of_input = [weights.matrix(f"{at}.kv_a_proj_with_mqa", rank + rope_width, hidden, bias=config.attention_bias)]
        of_q_latent = []
        self.q_norm = self.indexer = None
        q_name = f"{at}.q_b_proj" if config.q_lora_rank else f"{at}.q_proj"
        q_shape = heads * (nope_width + rope_width), config.q_lora_rank or hidden
        q = weights.matrix(q_name, *q_shape)
        if config.q_lora_rank is None:
            of_input.append(q)
        else:
            of_input.append(weights.matrix(f"{at}.q_a_proj", config.q_lora_rank, hidden, bias=config.attention_bias))
            of_q_latent.append(q)
            self.q_norm = weights.norm(f"{at}.q_a_layernorm", config.q_lora_rank, LATENT_NORM_EPS, device)
            if index := config.indexer:
                of_input.append(weights.matrix(f"{at}.indexer.wk", index.width, hidden))
                of_input.append(weights.matrix(f"{at}.indexer.weights_proj", index.heads, hidden))
                of_q_latent.append(weights.matrix(f"{at}.indexer.wq_b", index.heads * index.width, config.q_lora_rank))
                key_norm = weights.norm(f"{at}.indexer.k_norm", index.width, LATENT_NORM_EPS, device, bias=True)
                self.indexer = Indexer(index, key_norm, replace(rope, interleaved=False), self.window)
        self.w_in = backend.pack(joined(*of_input))
        self.w_q = backend.pack(joined(*of_q_latent)) if of_q_latent else None

        kv_b = weights.tensor(f"{at}.kv_b_proj.weight", heads * (nope_width + value_width), rank)
        w_k, w_v = kv_b.unflatten(0, (heads, -1)).split([nope_width, value_width], dim=1)
        self.w_k, self.w_v = backend.pack_heads(w_k), backend.pack_heads(w_v.mT)
        self.w_expand = backend.pack_sensitive(Matrix(kv_b)) if expanded and self.window is None else None
        q_values = weights.tensor(f"{q_name}.weight", *q_shape)
        self.support = find_support(q_values, w_k, w_v, config.shape, interleaved=rope.interleaved)
        self.w_o = backend.pack(weights.matrix(f"{at}.o_proj", hidden, heads * value_width, bias=config.attention_bias))

    def forward(self, backend: Backend, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        """x + attention(norm(x)). x [T, C] -> [T, C]."""
        nope_width = self.shape.nope_width
        q, indices = self._queries(backend, self.write(backend, x, batch, cache), batch, cache)
        q_rope = q[..., nope_width:]
        backend.rotate(q_rope, self.rope, batch.positions, out=q_rope)
        if self.w_expand is not None and max(batch.q_lens) > 1:
            values = self._expand_prompts(backend, q, batch, cache.rows)
        else:
            values = self._absorbed(backend, q, batch, cache.rows, indices)
        return backend.linear(values.flatten(1), self.w_o, residual=x)

    def write(self, backend: Backend, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        """Leave the tokens' keys in the cache. Returns the rest of the input's projections."""
        projected, width = backend.linear(x, self.w_in, norm=self.input_norm), self.shape.row_width
        written = projected[:, :width], self.kv_norm, self.rope, batch.positions, batch.slots
        if self.spliced or isinstance(cache.rows, Int8Cache):
            backend.write_cache_spliced(*written, cache.rows)
        else:
            backend.write_cache(*written, cache.rows)
        if self.indexer and self.q_norm:
            self.indexer.write(backend, projected[:, width + len(self.q_norm.weight) :], batch, cache)
        return projected[:, width:]

    def _queries(self, backend: Backend, q: Tensor, batch: Batch, cache: LayerCache) -> tuple[Tensor, Tensor | None]:
        """From the rest of the input's projections: the queries [T, H, D + E], and the keys chosen for them, if any."""
        heads, width, indices = self.shape.heads, self.shape.nope_width + self.shape.rope_width, None
        if self.q_norm:
            q_latent, for_indexer = q[:, : len(self.q_norm.weight)], q[:, len(self.q_norm.weight) :]
            q = backend.linear(q_latent, self.w_q, norm=self.q_norm)
            if self.indexer:
                indices = self.indexer.select(backend, q[:, heads * width :], for_indexer, batch, cache)
        return q[:, : heads * width].unflatten(1, (heads, width)), indices

    def _absorbed(self, backend: Backend, q: Tensor, batch: Batch, rows: PagedCache, indices: Tensor | None) -> Tensor:
        """q [T, H, D + E] -> [T, H, V]."""
        q_nope, q_rope = q[..., : self.shape.nope_width], q[..., self.shape.nope_width :]
        q_latent = backend.project_k_thd(q_nope, self.w_k)
        mixed = backend.attend(
            q_latent, q_rope, rows, batch, self.scale, window=self.window, indices=indices, support=self.support
        )
        return backend.project_v_htr(mixed, self.w_v)

    def _expanded(self, backend: Backend, q: Tensor, batch: Batch, rows: PagedCache) -> Tensor:
        """As `_absorbed`, by way of each head's own keys and values."""
        heads, rank, nope_width, rope_width, value_width, _ = self.shape
        latent, k_rope = read_rows(rows, batch.key_slots()).float().split([rank, rope_width], dim=1)
        by_head = backend.linear(latent, self.w_expand).unflatten(1, (heads, -1))
        k_nope, values = by_head.split([nope_width, value_width], dim=2)
        keys = torch.cat([k_nope, k_rope[:, None].expand(-1, heads, -1)], dim=2)
        return backend.attend_expanded(q, keys, values, batch, self.scale)

    def _expand_prompts(self, backend: Backend, q: Tensor, batch: Batch, rows: PagedCache) -> Tensor:
        """Prompt chunks go expanded. Single tokens stay absorbed, as one query cannot repay expanding every key."""
        results, first, row = [], 0, 0
        for is_prompt, run in groupby(batch.q_lens, key=lambda q_len: q_len > 1):
            q_lens = list(run)
            part, own = batch.part(first, first + len(q_lens)), q[row : row + sum(q_lens)]
            if is_prompt:
                results.append(self._expanded(backend, own, part, rows))
            elif len(own):
                results.append(self._absorbed(backend, own, part, rows, None))
            first, row = first + len(q_lens), row + len(own)
        return torch.cat(results)


def find_support(q: Tensor, w_k: Tensor, w_v: Tensor, shape: Shape, *, interleaved: bool) -> Support | None:
    """The cache columns that each head uses, or None if all use all. w_k [H, D, R], w_v [H, V, R]."""
    rope = q.any(dim=1).unflatten(0, (shape.heads, -1))[:, shape.nope_width :]
    pairs, within_pair = (rope.unflatten(1, (-1, 2)), 2) if interleaved else (rope.unflatten(1, (2, -1)), 1)
    rotated = pairs.any(dim=within_pair, keepdim=True).expand_as(pairs).flatten(1)  # a turn mixes a pair's columns
    keys, values = torch.cat([w_k.any(dim=1), rotated], dim=1), w_v.any(dim=1)
    return None if keys.all() and values.all() else Support(keys, values)
