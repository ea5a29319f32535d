"""What the families' configs have in common: SigLIP's tower, the processors' settings, and 2-D RoPE."""

import math
from typing import Any

from latentserve.model.config import Config
from latentserve.model.families.common import activation, num_layers
from latentserve.model.portable_math import power
from latentserve.model.spec import TensorNaming
from latentserve.model.vision.processor import CHANNELS, ImageProcessor, Normalization
from latentserve.model.vision.spec import PREFIX, BlockSpec, PositionTableSpec, ProjectorSpec, VisionSpec

ROW = 1  # this and the next are axes of a patch's position
COLUMN = 2
PILLOW_FILTERS = range(6)
SIGLIP_DEFAULTS = {"num_hidden_layers": 12, "intermediate_size": 3072, "hidden_act": "gelu_pytorch_tanh"}
# SigLIP's names below its own module, and ours.
SIGLIP_NAMES = {
    r"^vision\.(embeddings|encoder)\.": "vision.",
    r"^vision\.post_layernorm\.": "vision.projector.patch_norm.",
    r"\.layer_norm1\.": ".pre_attention_norm.",
    r"\.layer_norm2\.": ".pre_mlp_norm.",
    r"\.self_attn\.out_proj\.": ".self_attn.o_proj.",
    r"\.mlp\.fc1\.": ".mlp.up_proj.",
    r"\.mlp\.fc2\.": ".mlp.down_proj.",
}


def tower_naming(renames: dict[str, str], *skipped: str) -> TensorNaming:
    """Return a naming that skips every tensor which these renames do not bring below the tower's prefix."""
    return TensorNaming(tuple(renames.items()), (rf"^(?!{PREFIX}\.)", *skipped))


def pixel_settings(settings: Config, resample: int, normalizes: bool = True) -> dict[str, Any]:
    """Read the filter and the normalisation of an `ImageProcessor`. The arguments are the family's defaults."""
    settings.expect("do_resize", True)
    rescale = settings.number("rescale_factor", 1 / 255) if settings.flag("do_rescale", True) else 1.0
    normalization = Normalization(rescale, (0.0,) * CHANNELS, (1.0,) * CHANNELS)
    if settings.flag("do_normalize", normalizes):
        mean = settings.get("image_mean")
        if not isinstance(mean, list) or len(mean) != CHANNELS or any(type(one) not in (int, float) for one in mean):
            raise settings.error("image_mean", f"must list {CHANNELS} numbers")
        normalization = Normalization(rescale, tuple(mean), tuple(settings.numbers("image_std", CHANNELS)))
    return {"resample": settings.choice("resample", resample, *PILLOW_FILTERS), "normalization": normalization}


def plain_block(vision: Config, heads_field: str = "num_attention_heads") -> BlockSpec:
    """Read a block with multi-head attention, LayerNorms and an MLP with no gate."""
    heads = vision.integer(heads_field)
    head_dim, left_over = divmod(vision.integer("hidden_size"), heads)
    if left_over:
        raise vision.error(heads_field, "must divide hidden_size")
    return BlockSpec(
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        scale=1 / math.sqrt(head_dim),
        mlp_width=vision.integer("intermediate_size"),
        activation=activation(vision),
    )


def siglip(
    vision: Config, processor: ImageProcessor, projector: ProjectorSpec, output_size: int, naming: TensorNaming
) -> VisionSpec:
    """Read SigLIP's tower, which takes square tiles of one size."""
    vision = vision.with_defaults(**SIGLIP_DEFAULTS)
    vision.expect("num_channels", CHANNELS)
    side = vision.integer("image_size") // processor.patch_size
    if not side or side % processor.merge_size:
        raise vision.error("image_size", f"its patches must make whole squares of {processor.merge_size}")
    return VisionSpec(
        processor=processor,
        hidden_size=vision.integer("hidden_size"),
        output_size=output_size,
        norm_eps=vision.number("layer_norm_eps", 1e-6),
        patch_shape=(CHANNELS, processor.patch_size, processor.patch_size),
        positions=PositionTableSpec("grid", side),
        num_layers=num_layers(vision),
        block=plain_block(vision),
        projector=projector,
        naming=naming,
    )


def axial_frequencies(vision: Config, head_dim: int, default_theta: float) -> tuple[float, ...]:
    """Return the frequencies of one axis of a 2-D RoPE, which rotates half of a head."""
    settings = vision.section("rope_parameters")
    settings.expect("rope_type", "axial", "default")
    if head_dim % 4:
        raise vision.error("hidden_size", "a 2-D RoPE needs heads whose width is a multiple of 4")
    theta = settings.number("rope_theta", vision.number("rope_theta", default_theta))
    pairs = head_dim // 4
    return tuple(power(theta, -pair / pairs) for pair in range(pairs))
