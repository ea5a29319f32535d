"""Qwen3-VL and Qwen3.5: one tile at about the picture's own resolution, with a 2-D RoPE."""

import math
from dataclasses import dataclass, replace

from PIL import Image

from latentserve.model.config import Config
from latentserve.model.gguf.metadata import ConfigDict
from latentserve.model.spec import MAX_LAYERS, RopeSpec
from latentserve.model.vision.families.common import (
    COLUMN,
    ROW,
    axial_frequencies,
    pixel_settings,
    plain_block,
    tower_naming,
)
from latentserve.model.vision.mmproj import Mmproj, ProjectorType
from latentserve.model.vision.processor import CHANNELS, ImageLayout, ImageProcessor, Tile
from latentserve.model.vision.spec import PositionTableSpec, ProjectorSpec, VisionSpec

MAX_ASPECT_RATIO = 200
MMPROJ_TOKENS = 8, 4096  # llama.cpp's bounds on an image, for a file that gives none
DEEPSTACK_TEXT_TYPES = "qwen3_vl_text", "qwen3_vl_moe_text"
DEFAULTS = {"hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "hidden_act": "gelu_pytorch_tanh"}
NAMES = {
    r"^(model\.)?visual\.": "vision.",
    r"^vision\.patch_embed\.proj\.": "vision.patch_embedding.",
    r"^vision\.pos_embed\.": "vision.position_embedding.",
    r"^vision\.blocks\.": "vision.layers.",
    r"^vision\.merger\.norm\.": "vision.projector.patch_norm.",
    r"^vision\.merger\.": "vision.projector.",
    r"^vision\.deepstack_merger_list\.": "vision.deepstack.",
    r"\.norm1\.": ".pre_attention_norm.",
    r"\.norm2\.": ".pre_mlp_norm.",
    r"\.attn\.qkv\.": ".self_attn.qkv_proj.",
    r"\.attn\.proj\.": ".self_attn.o_proj.",
    r"\.linear_fc1\.": ".up_proj.",
    r"\.mlp\.linear_fc2\.": ".mlp.down_proj.",
    r"\.linear_fc2\.": ".out_proj.",
}


@dataclass(frozen=True, kw_only=True)
class QwenProcessor(ImageProcessor):
    """Rounds a picture's sides to whole squares of patches, and scales it only if its area is out of bounds."""

    placeholder = "<|image_pad|>"

    min_pixels: int
    max_pixels: int

    @property
    def marker(self) -> str:
        return f"<|vision_start|>{self.placeholder}<|vision_end|>"

    def layout(self, width: int, height: int) -> ImageLayout:
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            problem = f"The image is {width} by {height} pixels, and this model takes an aspect ratio"
            raise ValueError(f"{problem} of {MAX_ASPECT_RATIO} at most. Crop or pad it.")
        square = self.patch_size * self.merge_size
        rows, columns = (round(side / square) for side in (height, width))
        if rows * columns * square**2 > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            rows, columns = (max(1, math.floor(side / shrink / square)) for side in (height, width))
        elif rows * columns * square**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (height * width))
            rows, columns = (math.ceil(side * grow / square) for side in (height, width))
        tile = Tile(rows * self.merge_size, columns * self.merge_size)
        return ImageLayout(self.image_token * (rows * columns), (tile,), self.merge_size)


def qwen3_vl(config: Config, settings: Config, output_size: int) -> VisionSpec:
    spec = qwen3_5(config, settings, output_size)
    vision = config.section("vision_config").with_defaults(deepstack_visual_indexes=[8, 16, 24])
    layers = vision.integers("deepstack_visual_indexes")
    if layers != sorted(set(layers) & set(range(spec.num_layers))):
        raise vision.error("deepstack_visual_indexes", f"must list some of the {spec.num_layers} layers, in order")
    return replace(spec, deepstack_layers=tuple(layers))


def qwen3_5(config: Config, settings: Config, output_size: int) -> VisionSpec:
    vision = config.section("vision_config").with_defaults(**DEFAULTS)
    vision.expect("in_channels", CHANNELS)
    vision.expect("out_hidden_size", output_size)
    size = settings.section("size")
    processor = QwenProcessor(
        image_token=QwenProcessor.placeholder,
        patch_size=vision.integer("patch_size", 16),
        merge_size=vision.integer("spatial_merge_size", 2),
        min_pixels=settings.integer("min_pixels", size.get("shortest_edge", 56 * 56)),
        max_pixels=settings.integer("max_pixels", size.get("longest_edge", 28 * 28 * 1280)),
        **pixel_settings(settings, Image.Resampling.BICUBIC),
    )
    settings.expect("patch_size", processor.patch_size)
    settings.expect("merge_size", processor.merge_size)
    if vision.integer("depth", 27) > MAX_LAYERS:
        raise vision.error("depth", f"the limit is {MAX_LAYERS}")

    block = plain_block(vision, "num_heads")
    frequencies = axial_frequencies(vision, block.head_dim, 10_000.0)
    axes = (ROW,) * len(frequencies) + (COLUMN,) * len(frequencies)
    return VisionSpec(
        processor=processor,
        hidden_size=vision.integer("hidden_size"),
        output_size=output_size,
        norm_eps=1e-6,
        patch_shape=(CHANNELS, vision.integer("temporal_patch_size", 2), processor.patch_size, processor.patch_size),
        positions=PositionTableSpec("interpolated", math.isqrt(vision.integer("num_position_embeddings", 2304))),
        num_layers=vision.integer("depth", 27),
        block=replace(block, fused_qkv=True, ropes=(RopeSpec(2 * frequencies, 1.0, axes, interleaved=False),)),
        projector=ProjectorSpec(head="mlp"),
        naming=tower_naming(NAMES),
    )


def _mmproj_configs(mmproj: Mmproj, text: Config) -> tuple[ConfigDict, ConfigDict]:
    keys = mmproj.keys
    vision = mmproj.vision_config()
    flags = []
    if "is_deepstack_layers" in keys:
        flags = keys.choices("is_deepstack_layers", vision["num_hidden_layers"], False, True)
    deepstack = [index for index, flag in enumerate(flags) if flag]
    if bool(deepstack) != (text.get("model_type") in DEEPSTACK_TEXT_TYPES):
        raise keys.error("is_deepstack_layers", "Qwen3-VL's tower has such layers, and Qwen3.5's has none")
    vision |= {
        "depth": vision["num_hidden_layers"],
        "num_heads": vision["num_attention_heads"],
        "spatial_merge_size": keys.integer("spatial_merge_size", 2),
        "num_position_embeddings": mmproj.shape("v.position_embd.weight")[0],
        "deepstack_visual_indexes": deepstack,
    }
    fewest, most = (tokens * (vision["patch_size"] * vision["spatial_merge_size"]) ** 2 for tokens in MMPROJ_TOKENS)
    settings = {"min_pixels": keys.get("image_min_pixels", fewest), "max_pixels": keys.get("image_max_pixels", most)}
    return {"model_type": "qwen3_vl", "vision_config": vision}, mmproj.processor_settings() | settings


PROJECTOR_TYPES = {
    "qwen3vl_merger": ProjectorType(
        (*DEEPSTACK_TEXT_TYPES, "qwen3_5_text", "qwen3_5_moe_text"), QwenProcessor.placeholder, _mmproj_configs
    )
}
MODEL_TYPES = {"qwen3_vl": qwen3_vl, "qwen3_vl_moe": qwen3_vl, "qwen3_5": qwen3_5, "qwen3_5_moe": qwen3_5}
