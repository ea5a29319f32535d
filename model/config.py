"""What a DeepSeek-family config.json says, checked. A feature that the decoder lacks is refused here, by name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from latentserve.model.fields import Fields, ModelError
from latentserve.model.rope import RopeConfig

__all__ = ["ExpertsConfig", "IndexerConfig", "ModelConfig", "ModelError", "Shape"]

MODEL_TYPES = ("deepseek_v2", "deepseek_v3", "deepseek_v32")
LATENT_NORM_EPS = 1e-6  # of the norms inside attention, whatever rms_norm_eps says


class Shape(NamedTuple):
    heads: int  # H
    rank: int  # R
    nope_width: int  # D
    rope_width: int  # E
    value_width: int  # V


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
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    max_positions: int
    eos_token_ids: frozenset[int]
    shape: Shape
    q_lora_rank: int | None
    rms_norm_eps: float
    attention_bias: bool
    mlp_bias: bool
    tied_head: bool
    rope: RopeConfig
    layer_windows: tuple[int | None, ...]
    experts: ExpertsConfig | None
    indexer: IndexerConfig | None

    @classmethod
    def read(cls, folder: Path | str) -> "ModelConfig":
        config = Fields.read(Path(folder, "config.json"))
        generation = Fields.read(Path(folder, "generation_config.json"), optional=True)
        model_type = config.get("model_type")
        if model_type not in MODEL_TYPES:
            raise config.refusal("model_type", f"latentserve runs {', '.join(MODEL_TYPES)}, and converts llama")
        refuse_quantized(config)
        config.choice("hidden_act", "silu", "swish")
        shape, layers = _shape(config), config.integer("num_hidden_layers")
        interleaved = model_type != "deepseek_v3" or config.flag("rope_interleave", True)
        return cls(
            model_type=model_type,
            vocab_size=config.integer("vocab_size"),
            hidden_size=config.integer("hidden_size"),
            intermediate_size=config.integer("intermediate_size"),
            num_layers=layers,
            max_positions=config.integer("max_position_embeddings"),
            eos_token_ids=_end_tokens(config) | _end_tokens(generation),
            shape=shape,
            q_lora_rank=config.integer("q_lora_rank") if "q_lora_rank" in config else None,
            rms_norm_eps=config.number("rms_norm_eps", 1e-6),
            attention_bias=config.flag("attention_bias"),
            mlp_bias=model_type == "deepseek_v2" and config.flag("mlp_bias"),
            tied_head=config.flag("tie_word_embeddings"),
            rope=RopeConfig.parse(config, shape.rope_width, interleaved=interleaved),
            layer_windows=_layer_windows(config, layers),
            experts=_experts(config, model_type, layers),
            indexer=_indexer(config, shape) if model_type == "deepseek_v32" else None,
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
        return (self.shape.nope_width + self.shape.rope_width) ** -0.5 * self.rope.score_gain


def refuse_quantized(config: Fields) -> None:
    for name in ("quantization_config", "quantization"):
        if config.get(name):
            method = config.section(name).get("quant_method", "an unnamed method")
            raise ModelError(f"{config.path}: {name} says that the weights are quantised ({method}). Use bf16 weights.")


def _shape(config: Fields) -> Shape:
    if config.integer("qk_rope_head_dim") % 2:
        raise config.refusal("qk_rope_head_dim", "must be even, as rope turns pairs")
    return Shape(
        heads=config.integer("num_attention_heads"),
        rank=config.integer("kv_lora_rank"),
        nope_width=config.integer("qk_nope_head_dim", least=0),
        rope_width=config.integer("qk_rope_head_dim"),
        value_width=config.integer("v_head_dim"),
    )


def _end_tokens(config: Fields) -> frozenset[int]:
    given = config.get("eos_token_id", [])
    ids = given if isinstance(given, list) else [given]
    if any(type(token) is not int for token in ids):
        raise config.refusal("eos_token_id", "must be a token id or a list of them")
    return frozenset(ids)


def _layer_windows(config: Fields, layers: int) -> tuple[int | None, ...]:
    if "layer_types" in config:
        unwindowed = ["full_attention"]
        if config.get("model_type") == "deepseek_v32":
            unwindowed += ["indexed_attention", "deepseek_sparse_attention"]
        kinds = config.choices("layer_types", layers, "sliding_attention", *unwindowed)
        slides = [kind == "sliding_attention" for kind in kinds]
    else:
        slides = ["sliding_window" in config and config.flag("use_sliding_window", True)] * layers
    return tuple(config.integer("sliding_window") if slide else None for slide in slides)


def _expert_layers(config: Fields, model_type: str, layers: int) -> frozenset[int]:
    if model_type == "deepseek_v32" and "mlp_layer_types" in config:
        kinds = config.choices("mlp_layer_types", layers, "dense", "sparse")
        return frozenset(layer for layer, kind in enumerate(kinds) if kind == "sparse")
    if "n_routed_experts" not in config:
        return frozenset()
    first = config.integer("first_k_dense_replace", 0 if model_type == "deepseek_v2" else 3, least=0)
    return frozenset(range(first, layers))


def _experts(config: Fields, model_type: str, layers: int) -> ExpertsConfig | None:
    expert_layers = _expert_layers(config, model_type, layers)
    if not expert_layers:
        return None
    v2 = model_type == "deepseek_v2"
    config.choice("moe_layer_freq", 1)
    method = config.choice("topk_method", *(("greedy", "group_limited_greedy") if v2 else ("noaux_tc",)))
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
        scoring=config.choice("scoring_func", "softmax" if v2 else "sigmoid"),
        top_k=top_k,
        groups=groups,
        top_groups=top_groups,
        normalize=not v2 and config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor", 1.0 if v2 else 2.5),
    )


def _indexer(config: Fields, shape: Shape) -> IndexerConfig:
    if "q_lora_rank" not in config:
        raise config.refusal("q_lora_rank", "the sparse-attention indexer reads the query latent")
    config.choice("indexer_rope_interleave", False)
    width = config.integer("index_head_dim", least=shape.rope_width)
    return IndexerConfig(config.integer("index_n_heads"), width, config.integer("index_topk"))
