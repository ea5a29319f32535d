"""Granite: a Llama with four scales, and perhaps with experts."""

from latentserve.model.families.common import chosen_among, gate_of
from latentserve.model.families.llama import llama
from latentserve.model.fields import Fields
from latentserve.model.spec import ExpertsSpec, MlpSpec, ModelSpec

EXPERTS_NAMES = {
    r"block_sparse_moe\.router\.(layer\.)?": "mlp.gate.",
    r"block_sparse_moe\.input_linear\.weight": "mlp.experts.gate_up_proj",
    r"block_sparse_moe\.output_linear\.weight": "mlp.experts.down_proj",
    r"block_sparse_moe\.": "mlp.",
}


def granite(config: Fields) -> ModelSpec:
    spec = llama(config).with_mixers(scale=config.number("attention_multiplier", 1))
    return spec.with_scales(
        embedding=config.number("embedding_multiplier", 1),
        branches=config.number("residual_multiplier", 1),
        logits=1 / config.number("logits_scaling", 1),
    )


def granitemoe(config: Fields) -> ModelSpec:
    count = config.integer("num_local_experts")
    each = MlpSpec(config.integer("intermediate_size"), gate=gate_of(config))
    experts = ExpertsSpec(count, chosen_among(count, config), each)
    return granite(config).with_layers(feed_forward=experts).with_names(EXPERTS_NAMES)
