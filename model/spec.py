"""A model's architecture as plain data. A family reads a `ModelSpec` from a config, and no later code knows the family.

Fingerprints and the int4 archive's key hash these dataclasses' values in their declared order. A field may be renamed
freely, but adding, removing or reordering one, or changing one of the strings, needs a new release.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from latentserve.kernels.operands import SILU, Gate, Shape

T = TypeVar("T")

MAX_LAYERS = 4096
FULL_ATTENTION = "full_attention"  # this and the next two are entries of a config's `layer_types`
SLIDING_ATTENTION = "sliding_attention"
LINEAR_ATTENTION = "linear_attention"
MLA_NORM_EPS = 1e-6  # DeepSeek's epsilon for the norms inside MLA, whatever `rms_norm_eps` says
# Qwen's names for the modules of an MTP head, and DeepSeek's within the head's layer.
QWEN_MTP_NAMES = {
    r"mtp\.layers\.0\.": "",
    r"mtp\.fc\.": "eh_proj.",
    r"mtp\.pre_fc_norm_embedding\.": "enorm.",
    r"mtp\.pre_fc_norm_hidden\.": "hnorm.",
    r"mtp\.norm\.": "shared_head.norm.",
    r"mtp(\.layers\.0)?\*": "*",  # in a quantisation config's list of the modules that it leaves alone
}


@dataclass(frozen=True)
class RopeSpec:
    """A rotary position embedding, with any scaling such as YaRN already applied to its frequencies."""

    frequencies: tuple[float, ...]  # radians per position. Each rotates one pair among the first columns of a key.
    attention_factor: float  # multiplies the cosines and sines
    axes: tuple[int, ...] | None  # under M-RoPE, which of a position's (t, h, w) each frequency reads
    interleaved: bool  # a pair is two neighbouring columns, and not one column from each half


class QueryScalingSpec(NamedTuple):
    """Llama 4's attention temperature: a query is multiplied by 1 + rate * ln(1 + position // period)."""

    rate: float
    period: int


@dataclass(frozen=True)
class IndexerSpec:
    """The indexer of DeepSeek sparse attention, which picks the `top_k` keys that each query reads."""

    heads: int
    width: int
    top_k: int
    rope: RopeSpec


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """The settings that MLA and GQA share."""

    shape: Shape
    scale: float  # the softmax scale
    window: int | None = None  # the length of a sliding window
    query_scaling: QueryScalingSpec | None = None
    input_bias: bool = False
    output_bias: bool = False


@dataclass(frozen=True, kw_only=True)
class MlaSpec(AttentionSpec):
    """Multi-head latent attention."""

    rope: RopeSpec
    q_lora_rank: int | None
    norm_eps: float | None = None  # for the norms of the query and KV latents, if it is not MLA_NORM_EPS
    sparse: bool = False  # the layer reads only the keys that the latest indexer picked
    indexer: IndexerSpec | None = None  # a sparse layer without one reuses an earlier layer's picks


@dataclass(frozen=True, kw_only=True)
class GqaSpec(AttentionSpec):
    """Grouped-query attention, which includes multi-head and multi-query attention."""

    rope: RopeSpec | None
    qk_norm: Literal["each head", "all heads"] | None = None
    value_norm: bool = False
    k_eq_v: bool = False  # `k_proj` makes the values as well as the keys
    sink_logits: bool = False  # each head has a learned attention sink
    fused_qkv: bool = False  # the checkpoint has one `qkv_proj`
    kv_source_layer: int | None = None  # under KV sharing, the earlier layer whose KV cache this one reads
    output_gate: bool = False  # each head's query is followed by the logits of a gate on that head's output


@dataclass(frozen=True, kw_only=True)
class RecurrentSpec:
    """A mixer that keeps one state for each sequence. It starts with a short causal convolution."""

    conv_kernel_size: int


@dataclass(frozen=True, kw_only=True)
class ShortConvSpec(RecurrentSpec):
    """LFM2's gated short convolution."""

    bias: bool


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(RecurrentSpec):
    """Gated DeltaNet, the linear attention of Qwen3-Next, Qwen3.5 and Kimi Linear."""

    heads: int  # value heads
    groups: int  # key heads. The value heads of a group share a query and a key.
    key_width: int
    value_width: int
    # "apart": Qwen3.5 has separate input projections. "by group": Qwen3-Next fuses them, one group after another.
    # "low rank": Kimi's gates are low-rank projections, and each row of its state has a decay of its own.
    layout: Literal["apart", "by group", "low rank"]

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        """The widths of a token's queries, keys and values, over all heads."""
        return self.groups * self.key_width, self.groups * self.key_width, self.heads * self.value_width

    @property
    def gate_widths(self) -> tuple[int, int]:
        """The widths of a token's write-gate (beta) logits, and of the input to its forget gate."""
        return self.heads, self.key_width if self.layout == "low rank" else self.heads


# A mixer is the half of a layer that mixes tokens: attention, or a recurrence in its place.
MixerSpec: TypeAlias = MlaSpec | GqaSpec | ShortConvSpec | DeltaNetSpec


@dataclass(frozen=True)
class MlpSpec:
    """A gated MLP, such as SwiGLU."""

    width: int  # the intermediate size
    bias: bool = False
    gate: Gate = SILU
    fused: bool = False  # the checkpoint has one `gate_up_proj`


@dataclass(frozen=True)
class MoeSpec:
    """A mixture of experts."""

    num_experts: int
    top_k: int
    expert: MlpSpec
    scoring: Literal["sigmoid", "softmax"] = "softmax"
    groups: int = 1  # under group-limited routing, a token picks experts only from its best `top_groups` of these
    top_groups: int = 1
    normalize: bool = True  # the chosen experts' weights are made to sum to 1
    scale: float = 1.0  # the routed scaling factor
    shared: MlpSpec | None = None  # the shared expert, which every token uses
    shared_gate: bool = False  # a sigmoid gate scales the shared expert's output
    score_bias: bool = False  # `e_score_correction_bias` takes part in the choice of experts
    transposed: bool = False  # a stack is [experts, inputs, outputs], with gate and up outputs interleaved


@dataclass(frozen=True)
class ParallelMoeSpec:
    """Gemma 4's feed-forward: a dense MLP beside a mixture of experts, each between norms of its own."""

    mlp: MlpSpec
    experts: MoeSpec


FeedForwardSpec: TypeAlias = MlpSpec | MoeSpec | ParallelMoeSpec


@dataclass(frozen=True)
class NormNames:
    """The module names of the norms around a layer's two branches. None means that there is no such norm."""

    before_mixer: str | None = "input_layernorm"
    after_mixer: str | None = None
    before_feed_forward: str | None = "post_attention_layernorm"
    after_feed_forward: str | None = None


@dataclass(frozen=True)
class LayerSpec:
    """One decoder layer."""

    mixer: MixerSpec
    feed_forward: FeedForwardSpec
    norms: NormNames = field(default_factory=NormNames)
    has_output_scale: bool = False  # the layer's output is multiplied by its `layer_scalar`


@dataclass(frozen=True)
class PerLayerEmbeddingSpec:
    """Gemma 4's per-layer embeddings, which a third branch of each layer adds through a gate."""

    width: int
    gate: Gate


@dataclass(frozen=True)
class TensorNaming:
    """How a checkpoint's tensor names differ from those that the layers ask for, which are Llama's and DeepSeek's."""

    renames: tuple[tuple[str, str], ...] = ()  # regular expressions and their replacements, applied in order
    skipped: tuple[str, ...] = (r"rotary_emb\.inv_freq$",)  # patterns for unused tensors, matched after renaming
    mtp_layers: range = range(0)  # multi-token prediction layers, which follow the last layer. Only the first is run.
    experts_may_be_transposed: bool = False  # only a stack's shape tells whether it is [experts, inputs, outputs]

    def apply(self, tensors: Mapping[str, T]) -> dict[str, T]:
        """Return the same entries under our names, without the skipped ones."""
        skipped = re.compile("|".join(self.skipped))
        renamed = {self.rename(name): tensor for name, tensor in tensors.items()}
        return {name: tensor for name, tensor in renamed.items() if not skipped.search(name)}

    def rename(self, name: str) -> str:
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        return name


class StoredBits(NamedTuple):
    """The bits per weight in each quantised part of a checkpoint. None means that the part is not quantised."""

    experts: float | None = None
    layers: float | None = None  # the layers' matrices other than experts
    vocabulary: float | None = None  # the embedding and the LM head
    # Lists of modules that the config names, each with its bits. The first list that matches a module wins.
    # They are tuples because a set's order would differ between pipeline stages, which compare their specs.
    modules: tuple[tuple[tuple[str, ...], float | None], ...] = ()
    fp8: bool = False  # everything that is quantised is FP8

    @property
    def keeps_codes(self) -> bool:
        """Whether `--quantization` leaves the quantised matrices alone. It rounds an FP8 checkpoint like any floats."""
        return any(self) and not self.fp8


@dataclass(frozen=True)
class ModelSpec:
    """A whole model. Families start from a plain one, and use the `with_` methods to say how they differ."""

    model_type: str
    vocab_size: int
    hidden_size: int
    max_positions: int
    eos_token_ids: frozenset[int]
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    tied_head: bool  # the LM head is the embedding's matrix
    naming: TensorNaming
    norm_offset: float = 0.0  # added to the norms' stored weights, as in Gemma's 1 + weight
    embedding_scale: float = 1.0
    logits_scale: float = 1.0
    logits_cap: float | None = None  # the limit of logit soft-capping
    per_layer_embedding: PerLayerEmbeddingSpec | None = None
    stored_bits: StoredBits = field(default_factory=StoredBits)

    @property
    def layer_indices(self) -> range:
        return range(len(self.layers))

    @property
    def mixers(self) -> list[MixerSpec]:
        return [layer.mixer for layer in self.layers]

    @cached_property
    def attentions(self) -> list[MlaSpec | GqaSpec]:
        """The mixers that are attention. Every model has at least one."""
        return [mixer for mixer in self.mixers if isinstance(mixer, MlaSpec | GqaSpec)]

    @property
    def recurrent(self) -> bool:
        """Whether the model is a hybrid, with recurrent layers beside its attention."""
        return len(self.attentions) < len(self.layers)

    @property
    def shape(self) -> Shape:
        """The shape of the first attention layer. The others have as many heads, but perhaps other widths."""
        return self.attentions[0].shape

    @property
    def windows(self) -> tuple[int | None, ...]:
        """The layers' distinct sliding windows, where None is full attention. A batch needs a mask for each."""
        return tuple(dict.fromkeys(mixer.window for mixer in self.attentions))

    @property
    def sparse(self) -> bool:
        """Whether any layer has DeepSeek sparse attention."""
        return any(isinstance(mixer, MlaSpec) and mixer.sparse for mixer in self.mixers)

    @property
    def has_experts(self) -> bool:
        return not all(isinstance(layer.feed_forward, MlpSpec) for layer in self.layers)

    @property
    def has_position_axes(self) -> bool:
        """Whether the model has M-RoPE, so that a request may give 3-D positions."""
        return any(mixer.rope and mixer.rope.axes for mixer in self.attentions)

    def with_layers(self, indices: Iterable[int] | None = None, **changes: Any) -> "ModelSpec":
        """Return a copy with these fields of `LayerSpec` changed in the given layers, or in all."""
        layers = list(self.layers)
        for index in self.layer_indices if indices is None else indices:
            layers[index] = replace(layers[index], **changes)
        return replace(self, layers=tuple(layers))

    def with_mixers(self, indices: Iterable[int] | None = None, **changes: Any) -> "ModelSpec":
        """Return a copy with these fields of the mixer changed in the given layers, or in all."""
        layers = list(self.layers)
        for index in self.layer_indices if indices is None else indices:
            layers[index] = replace(layers[index], mixer=replace(layers[index].mixer, **changes))
        return replace(self, layers=tuple(layers))

    def with_experts(self, **changes: Any) -> "ModelSpec":
        """Return a copy with these fields of `MoeSpec` changed in every layer that has one."""
        layers = list(self.layers)
        for index, layer in enumerate(layers):
            if isinstance(layer.feed_forward, MoeSpec):
                layers[index] = replace(layer, feed_forward=replace(layer.feed_forward, **changes))
        return replace(self, layers=tuple(layers))

    def with_scales(self, *, embedding: float, branches: float, logits: float) -> "ModelSpec":
        """Return a copy with muP's multipliers on the embedding, on each residual branch and on the logits.

        The residual stream is held divided by the branches' multiplier, so that they add to it unscaled. An RMSNorm
        gives the same result on that stream once its epsilon is divided by the multiplier's square.
        """
        norm_eps = self.norm_eps / (branches * branches)
        return replace(self, norm_eps=norm_eps, embedding_scale=embedding / branches, logits_scale=logits)

    def with_mtp_layer(self) -> "ModelSpec":
        """Return a copy with one more layer, that of the MTP head, whose naming skips every tensor but the head's.

        The head attends as the first attention layer does, as that one never borrows another's sparse indexer.
        """
        layer = replace(self.layers[-1], mixer=self.attentions[0])
        prefix = f"model.layers.{len(self.layers)}."
        renames = [(rf"^(model\.)?{name}", prefix + ours) for name, ours in QWEN_MTP_NAMES.items()]
        naming = replace(self.naming, renames=(*self.naming.renames, *renames), skipped=(f"^(?!{re.escape(prefix)})",))
        return replace(self, layers=(*self.layers, layer), naming=naming)

    def with_names(self, renames: dict[str, str] | None = None, skipped: Iterable[str] = ()) -> "ModelSpec":
        """Return a copy with more renames and skipped tensors. The new renames apply before those that it has."""
        naming = replace(
            self.naming,
            renames=(*(renames or {}).items(), *self.naming.renames),
            skipped=(*skipped, *self.naming.skipped),
        )
        return replace(self, naming=naming)
