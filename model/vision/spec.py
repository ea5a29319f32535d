"""A vision tower's architecture as plain data. A family reads it from a config, and no later code knows the family."""

from dataclasses import dataclass
from typing import Literal

from latentserve.kernels.operands import Gate
from latentserve.model.spec import RopeSpec, TensorNaming
from latentserve.model.vision.processor import ImageProcessor

PREFIX = "vision"  # a family renames each of its tower's tensors to a name below this module


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    """The transformer blocks of a tower, which are all alike. The defaults are those of SigLIP's."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # the softmax scale
    mlp_width: int
    activation: Gate
    gated: bool = False  # the MLP has a `gate_proj`
    bias: bool = True  # the projections have biases, and the norms are LayerNorms
    fused_qkv: bool = False
    post_norms: bool = False  # each branch has a norm at its end too
    qkv_norms: bool = False  # each head's query, key and value are normed
    clipped: bool = False  # each projection clamps its inputs and outputs to bounds that the checkpoint has
    ropes: tuple[RopeSpec, ...] = ()  # each rotates a head's next columns. A patch's position is (0, row, column).


@dataclass(frozen=True)
class PositionTableSpec:
    """The learned position embeddings that are added to the patches.

    A "grid" has one for each patch of a square tile, and an "interpolated" one is such a grid, stretched bilinearly
    over a tile of any size. With "axes", a patch adds one embedding for its column and another for its row.
    """

    kind: Literal["grid", "interpolated", "axes"]
    side: int


@dataclass(frozen=True, kw_only=True)
class ProjectorSpec:
    """What turns each square of patches into one of the decoder's embeddings. The fields are in the order of use."""

    patch_norm: bool = True  # a LayerNorm of each patch
    pooled: bool = False  # a square's patches are averaged, and otherwise concatenated
    scale: float = 1.0
    standardized: bool = False  # (x - std_bias) * std_scale
    norm: Literal["layer", "1 + weight", "no weight"] | None = None  # the last two are RMSNorms
    head: Literal["linear", "transposed", "mlp"] = "linear"  # a transposed matrix is stored as [inputs, outputs]


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    """A whole tower, with its image processor and what it asks of the decoder."""

    processor: ImageProcessor
    hidden_size: int
    output_size: int  # the decoder's hidden size
    norm_eps: float
    patch_shape: tuple[int, ...]  # how the patch embedding's weight has its inputs, as in `PatchEmbeddingSpec`
    positions: PositionTableSpec
    num_layers: int
    block: BlockSpec
    projector: ProjectorSpec
    naming: TensorNaming
    norm_offset: float = 0.0  # added to the stored weights of the blocks' norms
    stored_bits: float | None = None  # the mean bits per weight of its matrices, if its file has them quantised
    deepstack_layers: tuple[int, ...] = ()  # the outputs of these are projected too, and added to the decoder's first
    bidirectional: Literal["all layers", "window layers"] | None = None  # where an image's tokens see its later ones
    pad_token_id: int | None = None  # the token whose per-layer embeddings an image's tokens take
