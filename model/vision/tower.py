"""A vision tower's forward pass, in pieces, so that other requests' steps can run between them.

The kernels are batch-invariant, so the bits depend neither on the pieces nor on which tiles are packed together.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from latentserve.kernels.backend import Backend
from latentserve.kernels.batch import Batch, Chunk
from latentserve.kernels.blocks import OWN_FORMS
from latentserve.kernels.masks import Mask
from latentserve.model.digest import digest_of
from latentserve.model.layers.rope import RopeTables
from latentserve.model.sizes import count_matrix_parameters
from latentserve.model.spec import TensorNaming
from latentserve.model.vision.layers import Block, PatchEmbedding, Piece, PositionTaps, Projector
from latentserve.model.vision.processor import CHANNELS, ImageLayout, ImagePatches, Tile, positions_in_3d
from latentserve.model.vision.spec import PREFIX, ProjectorSpec, VisionSpec
from latentserve.model.vision.weights import TransposedLinearSpec
from latentserve.model.weights.scope import WeightScope
from latentserve.model.weights.source import WeightSource
from latentserve.model.weights.specs import LinearSpec

PAGE_SIZE = 16
# The most and the fewest patches in a piece, times `Backend.free_rows`. Fewer would not amortise reading the weights.
LARGEST_PIECE = 64
SMALLEST_PIECE = 16
WARM_UP_SIDE = 12  # in patches
DEEPSTACK_PROJECTOR = ProjectorSpec(patch_norm=False, norm="layer", head="mlp")


class TowerModules:
    """The modules of a tower, whose constructors ask for its weights."""

    def __init__(self, spec: VisionSpec, weights: WeightScope) -> None:
        self.embedding = PatchEmbedding(spec, weights)
        self.blocks = [Block(spec, weights / f"layers.{index}") for index in range(spec.num_layers)]
        self.projector = Projector(spec, spec.projector, weights / "projector")
        self.deepstack = {
            layer: Projector(spec, DEEPSTACK_PROJECTOR, weights / f"deepstack.{index}")
            for index, layer in enumerate(spec.deepstack_layers)
        }


def tower_bytes(spec: VisionSpec, backend: Backend) -> int:
    """Return the memory that a tower's matrices take, before any is downloaded."""
    weights = WeightScope(PREFIX, spec, lambda weight: None, {})
    TowerModules(spec, weights)
    float_bytes = 2 if backend.quantization else backend.bytes_per_weight
    matrix_bytes = OWN_FORMS["int8"].bytes_per_weight if backend.quantization else float_bytes
    if spec.stored_bits:
        matrix_bytes = spec.stored_bits / 8
    sizes = {}  # by tensor, as several weights may come from one
    for weight in weights.loaded:
        bytes_per_weight = matrix_bytes if isinstance(weight, LinearSpec | TransposedLinearSpec) else float_bytes
        for name, shape in weight.tensors.items():
            sizes[name] = bytes_per_weight * count_matrix_parameters({name: shape})
    return int(sum(sizes.values()))


class VisionTower:
    """A loaded tower. It keeps nothing for an image, so any number may be under way at once."""

    def __init__(self, spec: VisionSpec, backend: Backend, modules: TowerModules, digest: str) -> None:
        self.spec = spec
        self.backend = backend
        self.modules = modules
        self.digest = digest  # of its weights, its architecture and its image processor

        block = spec.block
        self._kv_work = 2 * spec.hidden_size * block.kv_heads * block.head_dim  # multiply-adds for a patch in a block
        mlp_work = (3 if block.gated else 2) * spec.hidden_size * block.mlp_width
        self._forward_work = 2 * spec.hidden_size * block.heads * block.head_dim + mlp_work
        self._work_per_key = 2 * block.heads * block.head_dim

    @classmethod
    def load(cls, spec: VisionSpec, source: WeightSource, backend: Backend) -> "VisionTower":
        digest = digest_of([source.digest, replace(spec, naming=TensorNaming())])
        modules = TowerModules(spec, WeightScope(PREFIX, spec, lambda weight: weight.load(source, backend), {}))
        source.finish()
        return cls(spec, backend, modules, digest)

    def encode(self, image: ImagePatches, chunk_size: int | None = None) -> Generator[float, None, Tensor]:
        """Return an image's embeddings, [embeddings, 1 + deepstack layers, the decoder's width] in fp32.

        After each piece of up to `chunk_size` patches in one block, it yields that piece's multiply-adds.
        """
        layout = image.layout
        merged = layout.merge_size**2
        chunk_size = chunk_size or self._chunk_size(max(tile.num_patches for tile in layout.tiles))
        depth = 1 + len(self.spec.deepstack_layers)
        out = torch.empty(layout.num_embeddings, depth, self.spec.output_size, device=self.backend.device)
        start = 0
        for tiles in _pack(layout.tiles, chunk_size):
            end = start + sum(tile.num_patches for tile in tiles)
            yield from self._encode_tiles(
                tiles, image.pixels[start:end], chunk_size, out[start // merged : end // merged]
            )
            start = end
        return out

    def warm_up(self) -> None:
        """Compile the tower's kernels on a small tile, so that the first image holds up no stream."""
        processor = self.spec.processor
        squares = max(1, min(WARM_UP_SIDE, self.spec.positions.side) // processor.merge_size)
        tile = Tile(squares * processor.merge_size, squares * processor.merge_size)
        pixels = np.zeros((tile.num_patches, processor.patch_size**2 * CHANNELS), np.uint8)
        for _ in self.encode(ImagePatches(ImageLayout("", (tile,), processor.merge_size), pixels)):
            pass

    def _chunk_size(self, num_keys: int) -> int:
        """Choose the patches in a piece: fewer in a large tile, where attention is most of the work."""
        attention_ratio = num_keys * self._work_per_key / self._forward_work
        multiple = max(1, int(LARGEST_PIECE / SMALLEST_PIECE / max(1, attention_ratio)))
        return multiple * SMALLEST_PIECE * self.backend.free_rows

    def _encode_tiles(
        self, tiles: Sequence[Tile], pixels: NDArray[np.uint8], chunk_size: int, out: Tensor
    ) -> Iterator[float]:
        """Take packed tiles through the whole tower. Only one block's keys and values are held at a time."""
        ops = self.backend
        spec = self.spec
        modules = self.modules
        pieces, num_pages = self._pieces(tiles, chunk_size)
        cache = ops.new_grouped_cache(
            num_pages, PAGE_SIZE, spec.block.kv_heads, spec.block.head_dim, spec.block.head_dim
        )
        tables = RopeTables(max(max(tile.rows, tile.columns) for tile in tiles), ops.device)
        ropes = [tables.rope(rope) for rope in spec.block.ropes]
        tables.fill_up_to(tables.max_positions)

        x = torch.empty(len(pixels), spec.hidden_size, device=ops.device)
        indices, weights = map(np.concatenate, zip(*map(modules.embedding.taps, tiles), strict=True))
        for rows, *_ in pieces:
            modules.embedding.forward(ops, pixels[rows], PositionTaps(indices[rows], weights[rows]), x[rows])
            yield pixels[rows].size * spec.hidden_size

        forward_work = self._forward_work + self._work_per_key * max(tile.num_patches for tile in tiles)
        for index, block in enumerate(modules.blocks):
            for piece in pieces:
                block.write_kv(ops, x[piece.rows], piece, ropes, cache)
                yield len(piece.slots) * self._kv_work
            for piece in pieces:
                block.forward(ops, x[piece.rows], piece, ropes, cache)
                yield len(piece.slots) * forward_work
            if index in modules.deepstack:
                depth = 1 + spec.deepstack_layers.index(index)
                yield from self._project(modules.deepstack[index], x, chunk_size, out[:, depth])
        yield from self._project(modules.projector, x, chunk_size, out[:, 0])

    def _pieces(self, tiles: Sequence[Tile], chunk_size: int) -> tuple[list[Piece], int]:
        """Return the pieces of packed tiles, and the pages that their keys take."""
        page_bounds = [0, *accumulate(math.ceil(tile.num_patches / PAGE_SIZE) for tile in tiles)]
        chunks = []
        for tile, pages in zip(tiles, pairwise(page_bounds), strict=True):
            length = tile.num_patches
            sees_all = Mask(np.zeros(length, np.int64), np.full(length, length))
            positions = positions_in_3d(tile.coordinates(self.spec.processor.merge_size))
            chunks.append(Chunk(length, length, range(*pages), sees_all, positions))
        whole = Batch.build(self.backend, chunks, PAGE_SIZE)
        parts = _split(len(whole.slots), chunk_size)
        # Every patch sees its whole tile, so pieces of one length share a mask, which has a row for every key.
        by_length = {len(whole.slots): whole}
        pieces = []
        for rows in parts:
            length = rows.stop - rows.start
            if length not in by_length:
                by_length[length] = whole.rows(rows)
            pieces.append(Piece(rows, whole.slots[rows], whole.positions[rows], by_length[length]))
        return pieces, page_bounds[-1]

    def _project(self, projector: Projector, x: Tensor, chunk_size: int, out: Tensor) -> Iterator[float]:
        squares = x.unflatten(0, (len(out), -1))
        for rows in _split(len(out), math.ceil(chunk_size * SMALLEST_PIECE / LARGEST_PIECE)):
            projector.forward(self.backend, squares[rows].flatten(0, 1), out[rows])
            yield len(out[rows]) * projector.work


def _pack(tiles: Sequence[Tile], chunk_size: int) -> Iterator[list[Tile]]:
    """Yield runs of tiles that fit in one piece. A tile that is larger than a piece comes alone."""
    packed: list[Tile] = []
    for tile in tiles:
        if packed and sum(other.num_patches for other in packed) + tile.num_patches > chunk_size:
            yield packed
            packed = []
        packed.append(tile)
    yield packed


def _split(length: int, chunk_size: int) -> list[slice]:
    return [slice(start, min(start + chunk_size, length)) for start in range(0, length, chunk_size)]
