"""Gemma 3, which squeezes a picture into SigLIP's square, and Gemma 4, which keeps its shape within a budget."""

import math
from dataclasses import dataclass, replace

from PIL import Image

from latentserve.model.config import Config
from latentserve.model.families.common import activation, num_layers
from latentserve.model.gguf.metadata import ConfigDict
from latentserve.model.spec import RopeSpec
from latentserve.model.vision.families.common import (
    COLUMN,
    ROW,
    SIGLIP_NAMES,
    axial_frequencies,
    pixel_settings,
    siglip,
    tower_naming,
)
from latentserve.model.vision.mmproj import Mmproj, ProjectorType
from latentserve.model.vision.processor import CHANNELS, ImageLayout, ImageProcessor, Normalization, Tile
from latentserve.model.vision.spec import BlockSpec, PositionTableSpec, ProjectorSpec, VisionSpec

GEMMA3_NAMES = {
    r"^(model\.)?vision_tower\.(vision_model\.)?": "vision.",
    r"^(model\.)?multi_modal_projector\.mm_soft_emb_norm\.": "vision.projector.norm.",
    r"^(model\.)?multi_modal_projector\.mm_input_projection_weight": "vision.projector.out_proj.weight",
} | SIGLIP_NAMES
GEMMA4_NAMES = {
    r"^(model\.)?vision_tower\.(encoder\.)?": "vision.",
    r"^(model\.)?embed_vision\.embedding_projection\.": "vision.projector.out_proj.",
    r"^vision\.patch_embedder\.input_proj\.": "vision.patch_embedding.",
    r"^vision\.patch_embedder\.position_embedding_table": "vision.position_embedding.weight",
    r"^vision\.std_": "vision.projector.std_",
    r"\.linear\.": ".",
    r"\.input_layernorm\.": ".pre_attention_norm.",
    r"\.post_attention_layernorm\.": ".post_attention_norm.",
    r"\.(pre|post)_feedforward_layernorm\.": r".\1_mlp_norm.",
}


@dataclass(frozen=True, kw_only=True)
class Gemma3Processor(ImageProcessor):
    """Resizes every picture to one square."""

    placeholder = "<start_of_image>"

    size: int

    def layout(self, width: int, height: int) -> ImageLayout:
        side = self.size // self.patch_size
        tokens = self.image_token * (side // self.merge_size) ** 2
        return ImageLayout(f"\n\n<start_of_image>{tokens}<end_of_image>\n\n", (Tile(side, side),), self.merge_size)


@dataclass(frozen=True, kw_only=True)
class Gemma4Processor(ImageProcessor):
    """Scales a picture, up or down, to the largest size of its shape that has at most `max_tokens` embeddings."""

    placeholder = "<|image|>"

    max_tokens: int

    def layout(self, width: int, height: int) -> ImageLayout:
        square = self.patch_size * self.merge_size
        factor = math.sqrt(self.max_tokens * square**2 / (height * width))
        rows, columns = (math.floor(factor * side / square) for side in (height, width))
        if not rows:
            rows, columns = 1, min(width // height, self.max_tokens)
        elif not columns:
            rows, columns = min(height // width, self.max_tokens), 1
        tile = Tile(rows * self.merge_size, columns * self.merge_size)
        return ImageLayout(f"<|image>{self.image_token * (rows * columns)}<image|>", (tile,), self.merge_size)


def gemma3(config: Config, settings: Config, output_size: int) -> VisionSpec:
    vision = config.section("vision_config").with_defaults(hidden_size=768, num_attention_heads=12, image_size=224)
    size = vision.integer("image_size")
    patch_size = vision.integer("patch_size", 16)
    if size % patch_size:
        raise vision.error("patch_size", "must divide image_size")
    if settings.get("size") != {"height": size, "width": size}:
        raise settings.error("size", f"the tower takes a height and a width of {size}")
    settings.expect("do_pan_and_scan", False)
    processor = Gemma3Processor(
        image_token="<image_soft_token>",
        patch_size=patch_size,
        merge_size=max(1, size // patch_size // math.isqrt(config.integer("mm_tokens_per_image", 256))),
        size=size,
        **pixel_settings(settings, Image.Resampling.BILINEAR),
    )
    projector = ProjectorSpec(pooled=True, norm="1 + weight", head="transposed")
    naming = tower_naming(GEMMA3_NAMES, r"^vision\.head\.")  # SigLIP's own pooling head, which Gemma does not use
    return replace(siglip(vision, processor, projector, output_size, naming), bidirectional="all layers")


def gemma4(config: Config, settings: Config, output_size: int) -> VisionSpec:
    vision = config.section("vision_config").with_defaults(num_hidden_layers=16)
    text = config.section("text_config")
    hidden_size = vision.integer("hidden_size", 768)
    processor = Gemma4Processor(
        image_token=Gemma4Processor.placeholder,
        patch_size=vision.integer("patch_size", 16),
        merge_size=vision.integer("pooling_kernel_size", 3),
        max_tokens=settings.integer("max_soft_tokens", 280),
        **pixel_settings(settings, Image.Resampling.BICUBIC, normalizes=False),
    )
    settings.expect("patch_size", processor.patch_size)
    settings.expect("pooling_kernel_size", processor.merge_size)
    positions = PositionTableSpec("axes", vision.integer("position_embedding_size", 10 * 1024))
    if processor.max_tokens * processor.merge_size > positions.side:
        raise settings.error("max_soft_tokens", f"the tower has positions for only {positions.side} patches in a row")
    return VisionSpec(
        processor=replace(processor, normalization=_centred(processor.normalization)),
        hidden_size=hidden_size,
        output_size=output_size,
        norm_eps=vision.number("rms_norm_eps", 1e-6),
        patch_shape=(processor.patch_size**2 * CHANNELS,),
        positions=positions,
        num_layers=num_layers(vision),
        block=_gemma4_block(vision),
        projector=ProjectorSpec(
            patch_norm=False,
            pooled=True,
            scale=math.sqrt(hidden_size),
            standardized=vision.flag("standardize"),
            norm="no weight",
        ),
        naming=tower_naming(GEMMA4_NAMES),
        bidirectional="window layers" if text.get("use_bidirectional_attention") == "vision" else None,
        pad_token_id=text.integer("pad_token_id", 0, least=0),
    )


def _centred(normalization: Normalization) -> Normalization:
    """Fold in the tower's own first step, which takes a value x to 2 * (x - 0.5)."""
    rescale, means, stds = normalization
    centres = tuple(mean + std / 2 for mean, std in zip(means, stds, strict=True))
    return Normalization(rescale, centres, tuple(std / 2 for std in stds))


def _gemma4_block(vision: Config) -> BlockSpec:
    heads = vision.integer("num_attention_heads", 12)
    kv_heads = vision.integer("num_key_value_heads", 12)
    if heads % kv_heads:
        raise vision.error("num_key_value_heads", f"must divide the {heads} attention heads")
    head_dim = vision.integer("head_dim", 64)
    frequencies = axial_frequencies(vision, head_dim, 100.0)
    return BlockSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=1.0,
        mlp_width=vision.integer("intermediate_size", 3072),
        activation=activation(vision.with_overrides(hidden_act=vision.get("hidden_activation", "gelu_pytorch_tanh"))),
        gated=True,
        bias=False,
        post_norms=True,
        qkv_norms=True,
        clipped=vision.flag("use_clipped_linears"),
        ropes=tuple(
            RopeSpec(frequencies, 1.0, (axis,) * len(frequencies), interleaved=False) for axis in (COLUMN, ROW)
        ),
    )


def _gemma3_configs(mmproj: Mmproj, text: Config) -> tuple[ConfigDict, ConfigDict]:
    vision = mmproj.vision_config()
    size = vision["image_size"]
    side = size // vision["patch_size"] // mmproj.keys.integer("projector.scale_factor", 4)
    config = {"model_type": "gemma3", "vision_config": vision, "mm_tokens_per_image": side * side}
    return config, mmproj.processor_settings() | {"size": {"height": size, "width": size}}


def _gemma4_configs(mmproj: Mmproj, text: Config) -> tuple[ConfigDict, ConfigDict]:
    vision = mmproj.vision_config()
    head_dim = mmproj.shape("v.blk.0.attn_q_norm.weight")[0]
    vision |= {
        "head_dim": head_dim,
        "num_key_value_heads": mmproj.shape("v.blk.0.attn_k.weight")[0] // head_dim,
        "rms_norm_eps": vision["layer_norm_eps"],
        "pooling_kernel_size": mmproj.keys.integer("projector.scale_factor", 3),
        "position_embedding_size": math.prod(mmproj.shape("v.position_embd.weight")[:-1]) // 2,
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in mmproj.header.tensors,
        "standardize": "v.std_bias" in mmproj.header.tensors,
    }
    # No key says so, but only the small models, which have per-layer embeddings, keep an image causal.
    text_config = {"use_bidirectional_attention": None if text.get("hidden_size_per_layer_input") else "vision"}
    return {"model_type": "gemma4", "vision_config": vision, "text_config": text_config}, mmproj.processor_settings()


MODEL_TYPES = {"gemma3": gemma3, "gemma4": gemma4}
PROJECTOR_TYPES = {
    # Gemma 3's own image token is past the end of many GGUF files' vocabularies.
    "gemma3": ProjectorType(("gemma3_text",), Gemma3Processor.placeholder, _gemma3_configs, image_token="<pad>"),
    "gemma4v": ProjectorType(("gemma4_text",), Gemma4Processor.placeholder, _gemma4_configs),
}
