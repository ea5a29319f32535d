"""Idefics3 and SmolVLM: SigLIP over square crops of a picture, and then over the whole of it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from PIL import Image

from latentserve.model.config import Config
from latentserve.model.gguf.metadata import ConfigDict
from latentserve.model.vision.families.common import SIGLIP_NAMES, pixel_settings, siglip, tower_naming
from latentserve.model.vision.mmproj import Mmproj, ProjectorType
from latentserve.model.vision.processor import ImageLayout, ImageProcessor, Tile
from latentserve.model.vision.spec import ProjectorSpec, VisionSpec

MAX_EDGE = 4096
DELIMITER = "<fake_token_around_image>"
NAMES = {
    r"^model\.vision_model\.": "vision.",
    r"^model\.connector\.modality_projection\.proj\.": "vision.projector.out_proj.",
} | SIGLIP_NAMES


@dataclass(frozen=True, kw_only=True)
class Idefics3Processor(ImageProcessor):
    """Scales a picture's longer side to `longest_edge`, and then stretches both sides to whole tiles."""

    placeholder = "<image>"

    longest_edge: int
    tile_size: int
    splits: bool

    def layout(self, width: int, height: int) -> ImageLayout:
        columns, rows = self._crops(width, height)
        side = self.tile_size // self.patch_size
        tokens = self.image_token * (side // self.merge_size) ** 2
        text = ""
        tiles = []
        if rows * columns > 1:
            for row in range(rows):
                for column in range(columns):
                    text += f"{DELIMITER}<row_{row + 1}_col_{column + 1}>{tokens}"
                    box = column / columns, row / rows, (column + 1) / columns, (row + 1) / rows
                    tiles.append(Tile(side, side, box))
                text += "\n"
            text += "\n"
        text += f"{DELIMITER}<global-img>{tokens}{DELIMITER}"
        return ImageLayout(text, (*tiles, Tile(side, side)), self.merge_size)

    def tile_images(self, image: Image.Image, layout: ImageLayout) -> Iterator[Image.Image]:
        size = self.tile_size
        columns, rows = self._crops(*image.size)
        image = self.resized(image, *self._scaled(*image.size))
        image = self.resized(image, columns * size, rows * size)
        if rows * columns > 1:
            for top in range(0, image.height, size):
                for left in range(0, image.width, size):
                    yield image.crop((left, top, left + size, top + size))
        yield self.resized(image, size, size)

    def _scaled(self, width: int, height: int) -> tuple[int, int]:
        """Return the size whose longer side is `longest_edge`, and whose other side is even."""
        scaled_width, scaled_height = _with_longer_side(width, height, self.longest_edge)
        if width >= height:
            return scaled_width, max(1, scaled_height + scaled_height % 2)
        return max(1, scaled_width + scaled_width % 2), scaled_height

    def _crops(self, width: int, height: int) -> tuple[int, int]:
        """Return how many tiles cover the picture, across and down."""
        if not self.splits:
            return 1, 1
        width, height = self._scaled(width, height)
        longer_side = math.ceil(max(width, height) / self.tile_size) * self.tile_size
        width, height = _with_longer_side(width, height, longer_side)
        return max(1, math.ceil(width / self.tile_size)), max(1, math.ceil(height / self.tile_size))


def _with_longer_side(width: int, height: int, length: int) -> tuple[int, int]:
    aspect_ratio = width / height
    return (length, int(length / aspect_ratio)) if width >= height else (int(length * aspect_ratio), length)


def idefics3(config: Config, settings: Config, output_size: int) -> VisionSpec:
    vision = config.section("vision_config")
    vision = vision.with_defaults(hidden_size=1152, num_attention_heads=16, image_size=224, patch_size=32)
    processor = Idefics3Processor(
        image_token="<image>",
        patch_size=vision.integer("patch_size"),
        merge_size=config.integer("scale_factor", 2),
        longest_edge=settings.section("size").integer("longest_edge", 4 * 364),
        tile_size=settings.section("max_image_size").integer("longest_edge", 364),
        splits=settings.flag("do_image_splitting", True),
        **pixel_settings(settings, Image.Resampling.LANCZOS),
    )
    if processor.longest_edge > MAX_EDGE:
        raise settings.error("size", f"the longest edge is {MAX_EDGE} at most")
    if processor.tile_size != vision.integer("image_size"):
        raise settings.error("max_image_size", f"the tower takes tiles of {vision.integer('image_size')} pixels")
    return siglip(vision, processor, ProjectorSpec(), output_size, tower_naming(NAMES))


def _mmproj_configs(mmproj: Mmproj, text: Config) -> tuple[ConfigDict, ConfigDict]:
    keys = mmproj.keys
    tile_size = keys.integer("image_size")
    config = {"model_type": "idefics3", "scale_factor": keys.integer("projector.scale_factor", 2)}
    settings = {
        "size": {"longest_edge": keys.integer("preproc_image_size", tile_size)},
        "max_image_size": {"longest_edge": tile_size},
    }
    return config | {"vision_config": mmproj.vision_config()}, mmproj.processor_settings() | settings


MODEL_TYPES = {"idefics3": idefics3, "smolvlm": idefics3}
PROJECTOR_TYPES = {"idefics3": ProjectorType(("llama",), DELIMITER, _mmproj_configs)}
