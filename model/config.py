"""What a config.json says, checked. A feature that the decoder lacks is refused here, by name."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from latentserve.model.families import FAMILIES, Family
from latentserve.model.fields import Fields, ModelError
from latentserve.model.rope import RopeConfig, context_length

CHOICE_METHODS = {"softmax": ("greedy", "group_limited_greedy"), "sigmoid": ("noaux_tc",)}
LATENT_NORM_EPS = 1e-6  # of the norms inside attention, whatever rms_norm_eps says


class Shape(NamedTuple):
    """Under grouped-query attention D is 0, and R, E and V are all a head's width."""

    heads: int  # H
    rank: int  # R
    nope_width: int  # D
    rope_width: int  # E
    value_width: int  # V
    groups: int = 1  # G

    @property
    def row_width(self) -> int:
        """Of the cache."""
        return self.groups * (self.rank + self.rope_width)


@dataclass(frozen=True)
class ExpertsConfig:
    layers: frozenset[int]
    count: int
    shared: int  # further experts that every token uses
    width: int
    scoring: Literal["sigmoid", "softmax"]
    top_k: int
    groups: int
    top_groups: int
    normalize: bool
    scale: float


@dataclass(frozen=True)
class IndexerConfig:
    heads: int
    width: int
    top_k: int


@dataclass(frozen=True)
class ModelConfig:
    model_type: str
    family: Family = field(repr=False)  # the type names it, and a fingerprint hashes the repr
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    max_positions: int
    eos_token_ids: frozenset[int]
    shape: Shape
    q_lora_rank: int | None
    rms_norm_eps: float
    embedding_scale: float
    logits_scale: float
    attention_bias: bool
    mlp_bias: bool
    tied_head: bool
    rope: RopeConfig
    layer_windows: tuple[int | None, ...]
    experts: ExpertsConfig | None
    indexer: IndexerConfig | None
    fp8_block: tuple[int, int] | None  # the rows and columns that share a scale

    @classmethod
    def read(cls, folder: Path | str) -> "ModelConfig":
        published = Fields.read(Path(folder, "config.json"))
        generation = Fields.read(Path(folder, "generation_config.json"), optional=True)
        model_type = published.get("model_type")
        if not isinstance(model_type, str) or model_type not in FAMILIES:
            raise published.refusal("model_type", f"latentserve runs only {', '.join(FAMILIES)}")
        family = FAMILIES[model_type]
        config, latent = family.settings(published), family.attention == "latent"
        config.choice("hidden_act", "silu", "swish")
        shape, layers = _latent_shape(config) if latent else grouped_shape(config), config.integer("num_hidden_layers")
        # The residual stream is held divided by its branches' scale, so that they add to it as they are.
        branch_scale = config.number("branch_scale")
        return cls(
            model_type=model_type,
            family=family,
            vocab_size=config.integer("vocab_size"),
            hidden_size=config.integer("hidden_size"),
            intermediate_size=config.integer("intermediate_size"),
            num_layers=layers,
            max_positions=context_length(config),
            eos_token_ids=frozenset(config.integers("eos_token_id") + generation.integers("eos_token_id")),
            shape=shape,
            q_lora_rank=config.integer("q_lora_rank") if latent and "q_lora_rank" in config else None,
            rms_norm_eps=config.number("rms_norm_eps", 1e-6) / (branch_scale * branch_scale),
            embedding_scale=config.number("embedding_scale") / branch_scale,
            logits_scale=config.number("logits_scale"),
            attention_bias=config.flag("attention_bias"),
            mlp_bias=config.flag("mlp_bias"),
            tied_head=config.flag("tie_word_embeddings"),
            rope=RopeConfig.parse(config, shape.rope_width, interleaved=latent and config.flag("rope_interleave")),
            layer_windows=_layer_windows(config, family, layers),
            experts=_experts(config, family, layers),
            indexer=_indexer(config, shape) if family.indexer else None,
            fp8_block=read_fp8_block(config),
        )

    @property
    def sparse(self) -> bool:
        return self.indexer is not None

    @property
    def has_position_axes(self) -> bool:
        return self.rope.axes is not None

    @property
    def windows(self) -> tuple[int | None, ...]:
        """The distinct windows of the layers, where None is no window. A batch needs a mask for each."""
        return tuple(dict.fromkeys(self.layer_windows))

    @property
    def softmax_scale(self) -> float:
        gain = self.rope.score_gain if self.family.attention == "latent" else 1
        return gain / math.sqrt(self.shape.nope_width + self.shape.rope_width)

    @property
    def cache_width(self) -> int:
        """The values that a token leaves in all layers."""
        return self.num_layers * (self.shape.row_width + (self.indexer.width if self.indexer else 0))

    @property
    def weight_count(self) -> int:
        """The values in the model's matrices, but for an indexer's."""
        return self._layer_weights(active=False) + self.hidden_size * self.vocab_size * (1 if self.tied_head else 2)

    @property
    def active_weight_count(self) -> int:
        """Those that each token of a prompt is multiplied by."""
        return self._layer_weights(active=True)

    def _layer_weights(self, *, active: bool) -> int:
        (heads, rank, nope_width, rope_width, value_width, _), hidden = self.shape, self.hidden_size
        queries = heads * (nope_width + rope_width)
        attention = (self.shape.row_width + heads * value_width) * hidden
        attention += (hidden + queries) * self.q_lora_rank if self.q_lora_rank else hidden * queries
        if self.family.attention == "latent":
            attention += heads * (nope_width + value_width) * rank
        mlp_widths = self.num_layers * 3 * self.intermediate_size
        if experts := self.experts:
            mixture = (
                3 * ((experts.top_k if active else experts.count) + experts.shared) * experts.width + experts.count
            )
            mlp_widths += len(experts.layers) * (mixture - 3 * self.intermediate_size)
        return self.num_layers * attention + hidden * mlp_widths


def read_fp8_block(config: Fields) -> tuple[int, int] | None:
    """Weights that are quantised in any other way are refused."""
    for name in ("quantization_config", "quantization"):
        if config.get(name):
            settings = config.section(name)
            if (method := settings.get("quant_method", "an unnamed method")) != "fp8":
                problem = f"{name} says that the weights are quantised ({method})"
                raise ModelError(
                    f"{config.path}: {problem}. Use the bf16 or fp8 release, with --quantization if need be."
                )
            settings.choice("activation_scheme", "dynamic")
            settings.numbers("weight_block_size", 2)
            rows, columns = settings.integers("weight_block_size")
            return rows, columns
    return None


def _latent_shape(config: Fields) -> Shape:
    if config.integer("qk_rope_head_dim") % 2:
        raise config.refusal("qk_rope_head_dim", "must be even, as rope turns pairs")
    return Shape(
        heads=config.integer("num_attention_heads"),
        rank=config.integer("kv_lora_rank"),
        nope_width=config.integer("qk_nope_head_dim", least=0),
        rope_width=config.integer("qk_rope_head_dim"),
        value_width=config.integer("v_head_dim"),
    )


def grouped_shape(config: Fields) -> Shape:
    heads = config.integer("num_attention_heads")
    groups = config.integer("num_key_value_heads", heads)
    width = config.integer("head_dim", config.integer("hidden_size") // heads)
    if heads % groups:
        raise config.refusal("num_key_value_heads", f"must divide the {heads} attention heads")
    if width % 2:
        raise config.refusal("head_dim", "must be even, as rope turns pairs")
    return Shape(heads, rank=width, nope_width=0, rope_width=width, value_width=width, groups=groups)


def _layer_windows(config: Fields, family: Family, layers: int) -> tuple[int | None, ...]:
    if "layer_types" in config:
        sparse = ["indexed_attention", "deepseek_sparse_attention"] if family.indexer else []
        kinds = config.choices("layer_types", layers, "sliding_attention", "full_attention", *sparse)
        slides = [kind == "sliding_attention" for kind in kinds]
    else:
        windowed = "sliding_window" in config and config.flag("use_sliding_window", True)
        slides = [windowed and layer >= config.integer("max_window_layers", 0, least=0) for layer in range(layers)]
    return tuple(config.integer("sliding_window") if slide else None for slide in slides)


def _expert_layers(config: Fields, layers: int) -> frozenset[int]:
    if "mlp_layer_types" in config:
        kinds = config.choices("mlp_layer_types", layers, "dense", "sparse")
        return frozenset(layer for layer, kind in enumerate(kinds) if kind == "sparse")
    if "n_routed_experts" not in config:
        return frozenset()
    return frozenset(range(config.integer("first_k_dense_replace", 0, least=0), layers))


def _experts(config: Fields, family: Family, layers: int) -> ExpertsConfig | None:
    expert_layers = _expert_layers(config, layers)
    if not expert_layers:
        return None
    config.choice("moe_layer_freq", 1)
    method = config.choice("topk_method", *CHOICE_METHODS[family.scoring])
    count, top_k = config.integer("n_routed_experts"), config.integer("num_experts_per_tok")
    groups, top_groups = (1, 1) if method == "greedy" else (config.integer("n_group"), config.integer("topk_group"))
    if count % groups:
        raise config.refusal("n_group", f"must divide the {count} routed experts")
    if top_groups > groups:
        raise config.refusal("topk_group", f"there are only {groups} groups")
    if top_k > count // groups * top_groups:
        raise config.refusal("num_experts_per_tok", f"a token has only {count // groups * top_groups} to choose from")
    return ExpertsConfig(
        layers=expert_layers,
        count=count,
        shared=config.integer("n_shared_experts", 0, least=0),
        width=config.integer("moe_intermediate_size"),
        scoring=config.choice("scoring_func", family.scoring),
        top_k=top_k,
        groups=groups,
        top_groups=top_groups,
        normalize=config.flag("norm_topk_prob"),
        scale=config.number("routed_scaling_factor", 1.0),
    )


def _indexer(config: Fields, shape: Shape) -> IndexerConfig:
    if "q_lora_rank" not in config:
        raise config.refusal("q_lora_rank", "the sparse-attention indexer reads the query latent")
    config.choice("indexer_rope_interleave", False)
    width = config.integer("index_head_dim", least=shape.rope_width)
    return IndexerConfig(config.integer("index_n_heads"), width, config.integer("index_topk"))
