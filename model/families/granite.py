"""Granite: a Llama with four scales, and perhaps with experts."""

from latentserve.model.config import Config
from latentserve.model.families.common import chosen_among, gate_of, layer_count
from latentserve.model.families.llama import llama
from latentserve.model.families.rope import FULL
from latentserve.model.spec import MlpSpec, ModelSpec, MoeSpec

EXPERTS_NAMES = {
    r"block_sparse_moe\.router\.(layer\.)?": "mlp.gate.",
    r"block_sparse_moe\.input_linear\.weight": "mlp.experts.gate_up_proj",
    r"block_sparse_moe\.output_linear\.weight": "mlp.experts.down_proj",
    r"block_sparse_moe\.": "mlp.",
}
MAMBA = ("mamba", "linear_attention")  # a layer's type, as published and as transformers saves it


def granite(config: Config) -> ModelSpec:
    spec = llama(config).with_mixers(scale=config.number("attention_multiplier", 1))
    spec = spec.with_names(_shared_mlp_as("mlp"))  # Granite 4's, whose GGUF files and their adapters come here too
    return spec.with_scales(
        embedding=config.number("embedding_multiplier", 1),
        branches=config.number("residual_multiplier", 1),
        logits=1 / config.number("logits_scaling", 1),
    )


def granitemoe(config: Config) -> ModelSpec:
    count = config.integer("num_local_experts")
    each = MlpSpec(config.integer("intermediate_size"), gate=gate_of(config))
    experts = MoeSpec(count, chosen_among(count, config), each)
    return granite(config).with_layers(feed_forward=experts).with_names(EXPERTS_NAMES)


def granitemoehybrid(config: Config) -> ModelSpec:
    """Granite 4, if every layer is attention. Its MLP is the shared expert of a mixture that may have no others."""
    listed = config.get("layer_types", ["mamba"])
    if isinstance(listed, list) and any(kind in MAMBA for kind in listed):
        raise config.refusal("layer_types", "latentserve lacks Mamba-2 layers. It runs Granite 4's dense models")
    config.choices("layer_types", layer_count(config), "attention", FULL)
    mlp = MlpSpec(config.integer("shared_intermediate_size"), gate=gate_of(config), fused=True)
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
