"""Image processors: from a picture's size to its placeholder tokens, and from its pixels to patches.

They give the tokens and pixels of transformers' PIL processors. Pixels stay bytes until the tower reads them, so an
image that waits takes a quarter of the memory.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

CHANNELS = 3


def positions_in_3d(coordinates: NDArray[np.int64]) -> NDArray[np.int64]:
    """Turn rows and columns [n, 2] into positions (0, row, column), each of which is contiguous, as kernels need."""
    positions = np.zeros((len(coordinates), 3), np.int64)
    positions[:, 1:] = coordinates
    return positions


class Tile(NamedTuple):
    """A grid of patches that attend to each other: a whole picture, or one crop of it."""

    rows: int
    columns: int
    box: tuple[float, float, float, float] = (0, 0, 1, 1)  # left, top, right and bottom, as fractions of the picture

    @property
    def num_patches(self) -> int:
        return self.rows * self.columns

    def coordinates(self, merge_size: int) -> NDArray[np.int64]:
        """Return each patch's row and column, [patches, 2]. The patches that merge into one embedding are adjacent."""
        blocks = np.indices((self.rows, self.columns)).reshape(
            2, -1, merge_size, self.columns // merge_size, merge_size
        )
        return blocks.transpose(1, 3, 2, 4, 0).reshape(-1, 2)


@dataclass(frozen=True)
class ImageLayout:
    """How a picture of some size enters a prompt."""

    text: str  # replaces the processor's `placeholder`, and has its `image_token` once for each embedding
    tiles: tuple[Tile, ...]
    merge_size: int  # a square of patches with this side becomes one embedding

    @property
    def num_patches(self) -> int:
        return sum(tile.num_patches for tile in self.tiles)

    @property
    def num_embeddings(self) -> int:
        return self.num_patches // self.merge_size**2

    def positions(self) -> NDArray[np.int64]:
        """Return each embedding's M-RoPE (t, h, w), [embeddings, 3], counted from the first one's position."""
        cells = np.concatenate([self._cells(tile) for tile in self.tiles])
        return positions_in_3d(cells)

    def boxes(self) -> NDArray[np.float64]:
        """Return the left, top, right and bottom of what each embedding covers, as fractions of the picture."""
        boxes = []
        for tile in self.tiles:
            left, top, right, bottom = tile.box
            cell_size = self.merge_size * np.array([(right - left) / tile.columns, (bottom - top) / tile.rows])
            corners = self._cells(tile)[:, ::-1] * cell_size + (left, top)
            boxes.append(np.hstack([corners, corners + cell_size]))
        return np.concatenate(boxes)

    def _cells(self, tile: Tile) -> NDArray[np.int64]:
        """Return the row and column of each of a tile's embeddings."""
        return np.indices((tile.rows // self.merge_size, tile.columns // self.merge_size)).reshape(2, -1).T


class ImagePatches(NamedTuple):
    """A picture as a tower takes it."""

    layout: ImageLayout
    pixels: NDArray[np.uint8]  # [patches, P * P * 3], in the order of `Tile.coordinates`. A patch is rows of RGB.


class Normalization(NamedTuple):
    """A tower reads a byte as (byte * rescale - mean) / std, with a mean and a deviation for each channel."""

    rescale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class ImageProcessor(ABC):
    """What all families' processors share. A family says which tiles a picture has, and what text stands for them."""

    placeholder: ClassVar[str]  # what a chat template writes for an image

    image_token: str
    patch_size: int
    merge_size: int
    resample: int  # one of Pillow's filters
    normalization: Normalization

    @property
    def marker(self) -> str:
        """All that a chat template writes for an image, which may have tokens around the placeholder."""
        return self.placeholder

    @abstractmethod
    def layout(self, width: int, height: int) -> ImageLayout:
        """Lay out a picture of this size. Raises `ValueError` if the model cannot take its shape."""

    def patches(self, image: Image.Image) -> ImagePatches:
        """Resize an RGB picture, and cut it into patches."""
        layout = self.layout(*image.size)
        patch = self.patch_size
        merge = self.merge_size
        pixels = np.empty((layout.num_patches, patch * patch * CHANNELS), np.uint8)
        start = 0
        for tile, picture in zip(layout.tiles, self.tile_images(image, layout), strict=True):
            whole_patches = np.asarray(picture)[: tile.rows * patch, : tile.columns * patch]
            blocks = whole_patches.reshape(-1, merge, patch, tile.columns // merge, merge, patch * CHANNELS)
            by_patch = blocks.transpose(0, 3, 1, 4, 2, 5)
            pixels[start : start + tile.num_patches].reshape(by_patch.shape)[:] = by_patch
            start += tile.num_patches
        return ImagePatches(layout, pixels)

    def tile_images(self, image: Image.Image, layout: ImageLayout) -> Iterator[Image.Image]:
        """Yield the picture of each tile. By default there is one, which is the whole picture resized."""
        (tile,) = layout.tiles
        yield self.resized(image, tile.columns * self.patch_size, tile.rows * self.patch_size)

    def resized(self, image: Image.Image, width: int, height: int) -> Image.Image:
        return image if image.size == (width, height) else image.resize((width, height), self.resample)
