"""A model as plain data. A family reads one from a config, and nothing after that knows which family it was."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from latentserve.kernels.operands import SILU, Gate, Shape

Stored = TypeVar("Stored")


@dataclass(frozen=True)
class RopeSpec:
    frequencies: tuple[float, ...]  # radians for each position. They turn the first columns of a key, a pair for each.
    attention_factor: float  # on the cosines and sines
    axes: tuple[int, ...] | None  # which of (t, h, w) each frequency reads, if positions may be 3-D
    interleaved: bool


class QueryGrowth(NamedTuple):
    """A query is scaled by 1 + rate * ln(1 + position // period)."""

    rate: float
    period: int


@dataclass(frozen=True)
class IndexerSpec:
    heads: int
    width: int
    top_k: int
    rope: RopeSpec


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    shape: Shape
    scale: float  # of the scores
    window: int | None = None
    query_growth: QueryGrowth | None = None
    input_bias: bool = False
    output_bias: bool = False


@dataclass(frozen=True, kw_only=True)
class MlaSpec(AttentionSpec):
    rope: RopeSpec
    q_lora_rank: int | None
    norm_eps: float | None = None  # of the norms on the query and key-value latents, if it is not DeepSeek's
    sparse: bool = False  # it reads only the keys that the latest indexer chose
    indexer: IndexerSpec | None = None


@dataclass(frozen=True, kw_only=True)
class GqaSpec(AttentionSpec):
    rope: RopeSpec | None
    qk_norm: Literal["each head", "all heads"] | None = None
    value_norm: bool = False
    keys_as_values: bool = False  # one projection makes both
    sink_logits: bool = False
    fused: bool = False  # q, k and v are one tensor
    borrows: int | None = None  # the earlier layer whose keys and values it reads, in place of its own
    output_gate: bool = False  # after each head's query come the logits of a gate on its result


@dataclass(frozen=True, kw_only=True)
class RecurrentSpec:
    """A mixer that keeps one state for each sequence. It starts with a short convolution."""

    taps: int


@dataclass(frozen=True, kw_only=True)
class ShortConvSpec(RecurrentSpec):
    bias: bool


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(RecurrentSpec):
    heads: int
    groups: int  # of heads that share a query and a key
    key_width: int
    value_width: int
    # Qwen3.5's modules; Qwen3-Next's, which fuses them group by group; or Kimi's, whose rows each decay on their own.
    layout: Literal["apart", "by group", "low rank"]

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of a token's queries, keys and values."""
        return self.groups * self.key_width, self.groups * self.key_width, self.heads * self.value_width


MixerSpec: TypeAlias = MlaSpec | GqaSpec | ShortConvSpec | DeltaNetSpec


@dataclass(frozen=True)
class MlpSpec:
    width: int
    bias: bool = False
    gate: Gate = SILU
    fused: bool = False  # the gate and the up-projection are one tensor


@dataclass(frozen=True)
class MoeSpec:
    count: int
    top_k: int
    each: MlpSpec
    scoring: Literal["sigmoid", "softmax"] = "softmax"
    groups: int = 1
    top_groups: int = 1
    normalize: bool = True
    scale: float = 1.0
    shared: MlpSpec | None = None  # which every token uses
    shared_gate: bool = False  # a logit for each token scales that
    steered: bool = False  # a bias takes part in the choice
    transposed: bool = False  # a stack is [experts, inputs, outputs], with gates and up-projections in turn


@dataclass(frozen=True)
class ParallelMoeSpec:
    """An MLP and experts, each between norms of its own."""

    mlp: MlpSpec
    experts: MoeSpec


@dataclass(frozen=True)
class NormNames:
    """Of the norms around a layer's two branches, where it has them."""

    before_mixer: str | None = "input_layernorm"
    after_mixer: str | None = None
    before_feed_forward: str | None = "post_attention_layernorm"
    after_feed_forward: str | None = None


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec
    feed_forward: MlpSpec | MoeSpec | ParallelMoeSpec
    norms: NormNames = field(default_factory=NormNames)
    scaled: bool = False  # its output, by a weight of its own


@dataclass(frozen=True)
class LayerInputsSpec:
    """Each layer has an embedding of its own, which a third branch lets in through a gate."""

    width: int
    gate: Gate


@dataclass(frozen=True)
class Naming:
    """How a checkpoint's tensors depart from the names that the layers ask for, which are Llama's and DeepSeek's."""

    renames: tuple[tuple[str, str], ...] = ()  # each a pattern and its replacement
    skipped: tuple[str, ...] = (r"rotary_emb\.inv_freq$",)  # patterns for those that nothing needs, after renaming
    predicting: range = range(0)  # layers past the last, which predict further tokens and are not run
    experts_may_be_transposed: bool = False  # a stack's shape tells whether it is [experts, inputs, outputs]

    def applied(self, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
        skipped = re.compile("|".join(self.skipped))
        renamed = {self.renamed(name): tensor for name, tensor in tensors.items()}
        return {name: tensor for name, tensor in renamed.items() if not skipped.search(name)}

    def renamed(self, name: str) -> str:
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        return name


class StoredBits(NamedTuple):
    """For each weight, in the parts of a checkpoint that are quantised."""

    experts: float | None = None
    layers: float | None = None  # apart from their experts
    vocabulary: float | None = None
    # Modules that the config names, with their bits, or None if they are not quantised. The first match holds.
    # They are not sets, whose order would differ between the stages that compare their specs.
    modules: tuple[tuple[tuple[str, ...], float | None], ...] = ()
    fp8: bool = False  # all that is quantised is FP8

    @property
    def keeps_codes(self) -> bool:
        """Whether `--quantization` leaves the quantised matrices alone. It rounds an FP8 checkpoint like any floats."""
        return any(self) and not self.fp8


@dataclass(frozen=True)
class ModelSpec:
    model_type: str
    vocab_size: int
    hidden_size: int
    max_positions: int
    eos_token_ids: frozenset[int]
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    tied_head: bool
    naming: Naming
    norm_offset: float = 0.0  # added to the weights of norms
    embedding_scale: float = 1.0
    logits_scale: float = 1.0
    logits_cap: float | None = None
    layer_inputs: LayerInputsSpec | None = None
    stored_bits: StoredBits = field(default_factory=StoredBits)

    def with_layers(self, **changes: Any) -> "ModelSpec":
        return replace(self, layers=tuple(replace(layer, **changes) for layer in self.layers))

    def with_mixers(self, layers: Iterable[int] | None = None, **changes: Any) -> "ModelSpec":
        """In these layers, or in all."""
        changed = list(self.layers)
        for number in range(len(changed)) if layers is None else layers:
            changed[number] = replace(changed[number], mixer=replace(changed[number].mixer, **changes))
        return replace(self, layers=tuple(changed))

    def with_recurrent(self, layers: Iterable[int], mixer: ShortConvSpec | DeltaNetSpec) -> "ModelSpec":
        changed = list(self.layers)
        for number in layers:
            changed[number] = replace(changed[number], mixer=mixer)
        return replace(self, layers=tuple(changed))

    def with_feed_forward(
        self, layers: Iterable[int], feed_forward: MlpSpec | MoeSpec | ParallelMoeSpec
    ) -> "ModelSpec":
        changed = list(self.layers)
        for number in layers:
            changed[number] = replace(changed[number], feed_forward=feed_forward)
        return replace(self, layers=tuple(changed))

    def with_experts(self, **changes: Any) -> "ModelSpec":
        """In the layers that have them."""
        sparse = {
            number: own for number in self.layer_indices if isinstance(own := self.layers[number].feed_forward, MoeSpec)
        }
        return self.with_feed_forward(sparse, replace(sparse[min(sparse)], **changes)) if sparse else self

    def with_scales(self, *, embedding: float, branches: float, logits: float) -> "ModelSpec":
        """The residual stream is held divided by its branches' scale, so that they add to it as they are."""
        eps = self.norm_eps / (branches * branches)
        return replace(self, norm_eps=eps, embedding_scale=embedding / branches, logits_scale=logits)

    def with_names(self, renames: dict[str, str], skipped: Iterable[str] = ()) -> "ModelSpec":
        """The renames come before any that it has."""
        own = self.naming
        naming = replace(own, renames=(*renames.items(), *own.renames), skipped=(*skipped, *own.skipped))
        return replace(self, naming=naming)

    @property
    def layer_indices(self) -> range:
        """Of its layers."""
        return range(len(self.layers))

    @property
    def mixers(self) -> list[MixerSpec]:
        return [layer.mixer for layer in self.layers]

    @cached_property
    def attentions(self) -> list[MlaSpec | GqaSpec]:
        """There is at least one."""
        return [mixer for mixer in self.mixers if isinstance(mixer, MlaSpec | GqaSpec)]

    @property
    def recurrent(self) -> bool:
        return len(self.attentions) < len(self.layers)

    @property
    def shape(self) -> Shape:
        """The first attention's. Others have as many heads."""
        return self.attentions[0].shape

    @property
    def windows(self) -> tuple[int | None, ...]:
        """The distinct windows of the layers, where None is no window. A batch needs a mask for each."""
        return tuple(dict.fromkeys(mixer.window for mixer in self.attentions))

    @property
    def sparse(self) -> bool:
        return any(isinstance(mixer, MlaSpec) and mixer.sparse for mixer in self.mixers)

    @property
    def has_experts(self) -> bool:
        return not all(isinstance(layer.feed_forward, MlpSpec) for layer in self.layers)

    @property
    def has_position_axes(self) -> bool:
        return any(mixer.rope and mixer.rope.axes for mixer in self.attentions)
