"""DeepSeek-V2, V3 and V3.2."""

from dataclasses import replace

from latentserve.model.config import Config
from latentserve.model.families.common import latent, with_deepseeks_experts
from latentserve.model.spec import IndexerSpec, ModelSpec

V3_ROUTER = {"norm_topk_prob": True, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3}


def deepseek_v2(config: Config) -> ModelSpec:
    config = config.fixing(rope_interleave=True, norm_topk_prob=False, mlp_layer_types=None)
    return with_deepseeks_experts(latent(config), config, "softmax")


def deepseek_v3(config: Config) -> ModelSpec:
    config = config.assuming(**V3_ROUTER, rope_interleave=True).fixing(mlp_bias=False, mlp_layer_types=None)
    return with_deepseeks_experts(latent(config), config, "sigmoid")


def deepseek_v32(config: Config, *, indexer_interleaves: bool = False) -> ModelSpec:
    config = config.assuming(**V3_ROUTER).fixing(rope_interleave=True, mlp_bias=False)
    if "q_lora_rank" not in config:
        raise config.refusal("q_lora_rank", "the sparse-attention indexer reads the query latent")
    spec = latent(config, ("indexed_attention", "deepseek_sparse_attention"))
    rope = spec.attentions[0].rope
    assert rope
    rope = replace(rope, interleaved=config.choice("indexer_rope_interleave", indexer_interleaves))
    width = config.integer("index_head_dim", least=spec.shape.rope_width)
    indexer = IndexerSpec(config.integer("index_n_heads"), width, config.integer("index_topk"), rope)
    return with_deepseeks_experts(spec.with_mixers(sparse=True, indexer=indexer), config, "sigmoid")
