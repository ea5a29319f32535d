"""A vision tower's modules: the patch embedding, the transformer block and the projector.

Every sum is an op's. What torch does here is to copy, clamp, add or multiply element by element, which gives the same
bits on every processor and in any batch.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.caches import PagedCache
from latentserve.kernels.operands import Norm, Rope
from latentserve.kernels.ops import Ops
from latentserve.model.layers.residual import BranchNorms
from latentserve.model.vision.processor import CHANNELS, Tile
from latentserve.model.vision.spec import ProjectorSpec, VisionSpec
from latentserve.model.vision.weights import (
    BoundsSpec,
    PatchEmbeddingSpec,
    PositionEmbeddingSpec,
    TransposedLinearSpec,
)
from latentserve.model.weights.scope import WeightScope
from latentserve.model.weights.specs import LinearSpec, NormSpec, Precision, Rows, VectorSpec, merged_linear

PRECISION: Precision = "8 bits"  # a tower is bound by arithmetic, which int4 would not speed up


class PositionTaps(NamedTuple):
    """Each patch's position embedding, as a weighted sum of rows of the table."""

    indices: NDArray[np.int64]  # [patches, taps]
    weights: NDArray[np.float32]  # [patches, taps]


class PatchEmbedding:
    """Turns patches of bytes into the first block's hidden states."""

    def __init__(self, spec: VisionSpec, weights: WeightScope) -> None:
        self.spec = spec
        side = spec.positions.side
        table_rows = (2, side) if spec.positions.kind == "axes" else (side * side,)
        table = PositionEmbeddingSpec(weights.name("position_embedding.weight"), (*table_rows, spec.hidden_size))
        self.table = weights.load(table)
        module = weights.name("patch_embedding")
        self.weight = weights.load(PatchEmbeddingSpec(module, spec.hidden_size, spec.patch_shape, spec.block.bias))

    def taps(self, tile: Tile) -> PositionTaps:
        """Return the position embeddings of a tile's patches."""
        side = self.spec.positions.side
        coordinates = tile.coordinates(self.spec.processor.merge_size)
        if self.spec.positions.kind == "interpolated":
            return _bilinear_taps(coordinates, tile, side)
        rows, columns = coordinates.T
        indices = np.stack([columns, side + rows] if self.spec.positions.kind == "axes" else [rows * side + columns], 1)
        return PositionTaps(indices, np.ones(indices.shape, np.float32))

    def forward(self, ops: Ops, pixels: NDArray[np.uint8], taps: PositionTaps, out: Tensor) -> None:
        """pixels [T, P * P * 3] -> out [T, C]."""
        rescale, mean, std = self.spec.processor.normalization
        pixels_per_patch = pixels.shape[1] // CHANNELS
        gains = np.tile(rescale / np.array(std), pixels_per_patch).astype(np.float32)
        shifts = np.tile(np.array(mean) / np.array(std), pixels_per_patch).astype(np.float32)
        normalized = torch.from_numpy(pixels * gains - shifts).to(ops.device)

        indices, weights = (torch.from_numpy(array.T.copy()).to(ops.device) for array in taps)
        positions = self.table.index_select(0, indices[0]) * weights[0, :, None]
        for tap in range(1, len(indices)):
            positions += self.table.index_select(0, indices[tap]) * weights[tap, :, None]
        ops.linear(normalized, self.weight, residual=positions, out=out)


def _bilinear_taps(coordinates: NDArray[np.int64], tile: Tile, side: int) -> PositionTaps:
    """Stretch a square table over a tile, so that their corners meet."""
    places = coordinates * (side - 1) / np.maximum(1, [tile.rows - 1, tile.columns - 1])
    before = places.astype(np.int64)
    neighbours = np.stack([before, np.minimum(before + 1, side - 1)], axis=2)  # [patches, row or column, 2]
    shares = np.stack([1 - (places - before), places - before], axis=2)
    indices = neighbours[:, 0, :, None] * side + neighbours[:, 1, None, :]
    weights = shares[:, 0, :, None] * shares[:, 1, None, :]
    return PositionTaps(indices.reshape(-1, 4), weights.reshape(-1, 4).astype(np.float32))


class Projection:
    """Linear modules that share an input. They are one GEMM, unless each is clipped to bounds of its own."""

    def __init__(self, spec: LinearSpec, weights: WeightScope, clipped: bool) -> None:
        self.spec = spec
        self.bounds = [weights.load(BoundsSpec(part.module)) for part in spec.parts] if clipped else []
        apart = [LinearSpec((part,), spec.inputs, precision=spec.precision) for part in spec.parts]
        self.weights = [weights.load(matrix) for matrix in (apart if clipped else [spec])]

    def forward(self, ops: Ops, x: Tensor, norm: Norm | None = None) -> Tensor:
        """x [T, C] -> [T, N]."""
        if not self.bounds:
            return merged_linear(ops, x, self.weights[0], norm)
        x = ops.norm(x, norm) if norm else x
        parts = []
        for weight, bounds in zip(self.weights, self.bounds, strict=True):
            projected = ops.linear(x.clamp(bounds.input_min, bounds.input_max), weight)
            parts.append(projected.clamp_(bounds.output_min, bounds.output_max))
        if len(parts) == 1:
            return parts[0]
        if self.spec.gate:
            return ops.gate(parts[0], parts[1], self.spec.gate, out=parts[0])
        return torch.cat([part.view(len(x), self.spec.groups, -1) for part in parts], dim=2).flatten(1)

    def add_to(self, ops: Ops, residual: Tensor, x: Tensor, norm: Norm | None, out: Tensor | None = None) -> Tensor:
        """End a residual branch: residual + norm(projection(x))."""
        if not (norm or self.bounds):
            return ops.linear(x, self.weights[0], residual=residual, out=out)
        output = self.forward(ops, x)
        return ops.scale(ops.norm(output, norm, out=output) if norm else output, residual=residual, out=out)


class Piece(NamedTuple):
    """Some consecutive patches, which go through a block together."""

    rows: slice
    slots: Tensor  # [T] where their keys and values go
    positions: Tensor  # [T, 3]
    batch: Batch  # what attention reads of them: their number, their tiles' pages and the mask


class Block:
    """One pre-norm transformer block. Every piece of a tile does `write_kv`, and then every piece does `forward`.

    Keys and values go through a paged KV cache in GQA's layout, which is what the fastest attention kernel reads.
    """

    def __init__(self, tower: VisionSpec, weights: WeightScope) -> None:
        spec = self.spec = tower.block
        hidden_size = tower.hidden_size

        def projection(parts: list[Rows], inputs: int, groups: int = 1, gated: bool = False) -> Projection:
            matrix = LinearSpec(tuple(parts), inputs, spec.activation if gated else None, PRECISION, groups)
            return Projection(matrix, weights, spec.clipped)

        def norms(branch: str) -> BranchNorms:
            post = weights.norm(f"post_{branch}_norm", bias=spec.bias) if spec.post_norms else None
            return BranchNorms(weights.norm(f"pre_{branch}_norm", bias=spec.bias), post)

        attention = weights / "self_attn"
        widths = [heads * spec.head_dim for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
        if spec.fused_qkv:
            q, k, v = attention.split_rows("qkv_proj", widths, spec.bias)
        else:
            q, k, v = (
                attention.rows(f"{name}_proj", size, spec.bias) for name, size in zip("qkv", widths, strict=True)
            )
        self.attention_norms = norms("attention")
        self.w_q = projection([q], hidden_size)
        self.w_kv = projection([v, k], hidden_size, groups=spec.kv_heads)
        self.w_o = projection([attention.rows("o_proj", hidden_size, spec.bias)], q.outputs)
        self.q_norm = self.k_norm = self.v_norm = None
        if spec.qkv_norms:
            self.q_norm = attention.norm("q_norm", spec.head_dim)
            self.k_norm = attention.norm("k_norm", spec.head_dim)
            self.v_norm = _weightless_norm(weights, spec.head_dim)

        mlp = weights / "mlp"
        modules = ["gate_proj", "up_proj"] if spec.gated else ["up_proj"]
        self.mlp_norms = norms("mlp")
        self.w_up = projection(
            [mlp.rows(name, spec.mlp_width, spec.bias) for name in modules], hidden_size, 1, spec.gated
        )
        self.w_down = projection([mlp.rows("down_proj", hidden_size, spec.bias)], spec.mlp_width)

    def write_kv(self, ops: Ops, x: Tensor, piece: Piece, ropes: list[Rope], cache: PagedCache) -> None:
        """Write the keys and values of x [T, C] to the cache."""
        rows = self.w_kv.forward(ops, x, self.attention_norms.pre)
        values, keys = rows.view(len(x), self.spec.kv_heads, -1).chunk(2, dim=2)
        _norm_heads(ops, values, self.v_norm)
        _norm_heads(ops, keys, self.k_norm)
        _rotate(ops, keys, ropes, piece.positions)
        ops.scatter(rows, piece.slots, cache)

    def forward(self, ops: Ops, x: Tensor, piece: Piece, ropes: list[Rope], cache: PagedCache) -> None:
        """Take x [T, C] through the block, in place."""
        spec = self.spec
        queries = self.w_q.forward(ops, x, self.attention_norms.pre).view(len(x), spec.heads, spec.head_dim)
        _norm_heads(ops, queries, self.q_norm)
        _rotate(ops, queries, ropes, piece.positions)
        mixed = ops.attend_grouped(None, queries, cache, piece.batch, spec.scale, spec.kv_heads)
        attended = self.w_o.add_to(ops, x, mixed.flatten(1), self.attention_norms.post)

        activations = self.w_up.forward(ops, attended, self.mlp_norms.pre)
        if not spec.gated:  # a plain activation is a gated one whose up-projections are all 1
            ones = activations.new_ones(spec.mlp_width).expand_as(activations)
            ops.gate(activations, ones, spec.activation, out=activations)
        self.w_down.add_to(ops, attended, activations, self.mlp_norms.post, out=x)


def _weightless_norm(weights: WeightScope, width: int) -> Norm:
    return weights.load(NormSpec(VectorSpec(None, width, offset=1.0), weights.model.norm_eps))


def _norm_heads(ops: Ops, heads: Tensor, norm: Norm | None) -> None:
    """Apply any norm to each of heads [T, H, D], in place."""
    if norm:
        vectors = heads.view(-1, heads.shape[2])
        ops.norm(vectors, norm, out=vectors)


def _rotate(ops: Ops, heads: Tensor, ropes: list[Rope], positions: Tensor) -> None:
    """Rotate heads [T, H, D] in place. Each RoPE takes the next columns."""
    start = 0
    for rope in ropes:
        columns = heads[..., start : start + 2 * len(rope.axes)]
        ops.rotate(columns, rope, positions, out=columns)
        start += columns.shape[2]


class Projector:
    """Merges each square of patches, and projects it to the decoder's width."""

    def __init__(self, tower: VisionSpec, spec: ProjectorSpec, weights: WeightScope) -> None:
        self.spec = spec
        self.merged = tower.processor.merge_size**2
        width = tower.hidden_size * (1 if spec.pooled else self.merged)
        self.work = width * (tower.output_size + (width if spec.head == "mlp" else 0))  # multiply-adds an embedding

        self.patch_norm = weights.norm("patch_norm", bias=True) if spec.patch_norm else None
        self.std_bias = weights.vector("std_bias", width) if spec.standardized else None
        self.std_scale = weights.vector("std_scale", width) if spec.standardized else None
        self.norm: Norm | None = None
        if spec.norm == "layer":
            self.norm = weights.norm("norm", width, bias=True)
        elif spec.norm == "1 + weight":
            self.norm = weights.load(NormSpec(VectorSpec(weights.name("norm.weight"), width, 1.0), tower.norm_eps))
        elif spec.norm == "no weight":
            self.norm = _weightless_norm(weights, width)

        self.w_up = (
            weights.linear("up_proj", width, width, bias=True, precision=PRECISION) if spec.head == "mlp" else None
        )
        if spec.head == "transposed":
            self.w_out = weights.load(TransposedLinearSpec(weights.name("out_proj.weight"), tower.output_size, width))
        else:
            has_bias = spec.head == "mlp"
            self.w_out = weights.linear("out_proj", tower.output_size, width, has_bias, precision=PRECISION)

    def forward(self, ops: Ops, x: Tensor, out: Tensor) -> None:
        """x [n * merged, C] -> out [n, the decoder's width]."""
        if self.patch_norm:
            x = ops.norm(x, self.patch_norm)
        x = self._pool(ops, x) if self.spec.pooled else x.view(len(out), -1)
        if self.std_bias is not None and self.std_scale is not None:
            x = (x - self.std_bias) * self.std_scale
        if self.spec.head == "mlp":
            activations = ops.linear(x, self.w_up, norm=self.norm)
            ops.linear(ops.gelu(activations, out=activations), self.w_out, out=out)
        else:
            ops.linear(x, self.w_out, norm=self.norm, out=out)

    def _pool(self, ops: Ops, x: Tensor) -> Tensor:
        """Average each square's patches, in their order, and scale the result."""
        total = None
        for patches in x.unflatten(0, (-1, self.merged)).unbind(1):
            total = ops.scale(patches, self.spec.scale / self.merged, residual=total)
        assert total is not None
        return total
