"""Granite: a Llama with four multipliers, and perhaps with experts."""

from latentserve.model.config import Config
from latentserve.model.families.common import (
    activation,
    experts_per_token,
    num_layers,
)
from latentserve.model.families.llama import gguf_llama, llama
from latentserve.model.gguf.metadata import (
    Architecture,
    ConfigDict,
    GgufModel,
)
from latentserve.model.spec import (
    FULL_ATTENTION,
    LINEAR_ATTENTION,
    MlpSpec,
    ModelSpec,
    MoeSpec,
)

MOE_NAMES = {
    r"block_sparse_moe\.router\.(layer\.)?": "mlp.gate.",
    r"block_sparse_moe\.input_linear\.weight": "mlp.experts.gate_up_proj",
    r"block_sparse_moe\.output_linear\.weight": "mlp.experts.down_proj",
    r"block_sparse_moe\.": "mlp.",
}
MAMBA_TYPES = ("mamba", LINEAR_ATTENTION)  # a layer's type, as published and as transformers saves it


def granite(config: Config) -> ModelSpec:
    spec = llama(config).with_mixers(scale=config.number("attention_multiplier", 1))
    spec = spec.with_names(_shared_mlp_as("mlp"))  # Granite 4's names: its GGUF files and their adapters come here too
    return spec.with_scales(
        embedding=config.number("embedding_multiplier", 1),
        branches=config.number("residual_multiplier", 1),
        logits=1 / config.number("logits_scaling", 1),
    )


def granitemoe(config: Config) -> ModelSpec:
    num_experts = config.integer("num_local_experts")
    expert = MlpSpec(config.integer("intermediate_size"), gate=activation(config))
    moe = MoeSpec(num_experts, experts_per_token(config, num_experts), expert)
    return granite(config).with_layers(feed_forward=moe).with_names(MOE_NAMES)


def granitemoehybrid(config: Config) -> ModelSpec:
    """Granite 4, if every layer is attention. Its config calls the MLP a shared expert, even with no routed experts."""
    types = config.get("layer_types", ["mamba"])
    if isinstance(types, list) and any(kind in MAMBA_TYPES for kind in types):
        raise config.error("layer_types", "latentserve lacks Mamba-2 layers. It runs Granite 4's dense models")
    config.choices("layer_types", num_layers(config), "attention", FULL_ATTENTION)
    mlp = MlpSpec(config.integer("shared_intermediate_size"), gate=activation(config), fused=True)
    if config.integer("num_local_experts", least=0):
        spec = granitemoe(config).with_experts(shared=mlp).with_names(_shared_mlp_as("mlp.shared_experts"))
    else:
        spec = granite(config).with_layers(feed_forward=mlp)
    has_rope = config.choice("position_embedding_type", "nope", "rope") == "rope"
    return spec if has_rope else spec.with_mixers(rope=None)


def _shared_mlp_as(module: str) -> dict[str, str]:
    return {
        r"shared_mlp\.input_linear\.": f"{module}.gate_up_proj.",
        r"shared_mlp\.output_linear\.": f"{module}.down_proj.",
    }


def _gguf_granitemoe(model: GgufModel) -> ConfigDict:
    model.keys.expect("rope.scaling.finetuned", True)  # in this architecture, false would mean that there is no RoPE
    return {"attention_multiplier": model.keys.number("attention.scale", model.head_dim**-0.5)}


def _gguf_granite(model: GgufModel) -> ConfigDict:
    return gguf_llama(model) | _gguf_granitemoe(model)


MODEL_TYPES = {"granite": granite, "granitemoe": granitemoe, "granitemoehybrid": granitemoehybrid}
GGUF_ARCHITECTURES = {
    "granite": Architecture("granite", _gguf_granite, permuted_qk=True, required=("logit_scale",)),
    "granitemoe": Architecture("granitemoe", _gguf_granitemoe, permuted_qk=True, required=("logit_scale",)),
}
