"""GLM-4.5's experts, and the GLMs with MLA: 4.7-Flash, and 5 with its sparse attention."""

from latentserve.model.config import Config
from latentserve.model.families.common import grouped, latent, layer_count, with_deepseeks_experts
from latentserve.model.families.deepseek import deepseek_v32
from latentserve.model.spec import ModelSpec

COMMON = {"norm_topk_prob": True, "n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5}


def glm4_moe(config: Config) -> ModelSpec:
    config = config.assuming(**COMMON, partial_rotary_factor=0.5, first_k_dense_replace=1, n_shared_experts=1)
    config = config.fixing(mlp_bias=False, mlp_layer_types=None, sliding_window=None)
    qk_norm = "each head" if config.flag("use_qk_norm") else None
    spec = grouped(config, partial_rope=True).with_mixers(output_bias=False, qk_norm=qk_norm)
    return with_deepseeks_experts(spec, config, "sigmoid")


def glm4_moe_lite(config: Config) -> ModelSpec:
    config = config.assuming(**COMMON, routed_scaling_factor=1.8, rope_interleave=True)
    config = config.fixing(first_k_dense_replace=1, mlp_bias=False)
    return _with_one_epsilon(with_deepseeks_experts(latent(config), config, "sigmoid"))


def glm_moe_dsa(config: Config) -> ModelSpec:
    config = config.assuming(**COMMON, n_shared_experts=1)
    config = config.fixing(n_routed_experts=config.get("num_experts", config.get("n_routed_experts")))
    sharing = _without_indexer(config)
    if 0 in sharing:
        raise config.refusal("indexer_types", "the first layer has no earlier one to take its keys from")
    unused = (rf"^model\.layers\.{layer}\.self_attn\.indexer\." for layer in sharing)
    spec = _with_one_epsilon(deepseek_v32(config, indexer_interleaves=True))
    return spec.with_mixers(sharing, indexer=None).with_names({}, unused)


def _with_one_epsilon(spec: ModelSpec) -> ModelSpec:
    """The norms inside MLA take `rms_norm_eps`, as in its makers' trainer and in vLLM. transformers keeps 1e-6."""
    return spec.with_mixers(norm_eps=spec.norm_eps)


def _without_indexer(config: Config) -> list[int]:
    layers, name = range(layer_count(config)), "indexer_types" if "indexer_types" in config else "index_topk_pattern"
    if name not in config:
        period = config.integer("index_topk_freq", 1, least=0)
        offset = config.integer("index_skip_topk_offset", 2, least=0)
        return [layer for layer in layers if max(layer - offset + 1, 0) % max(period, 1)]
    listed = config.fixing(**{name: list(config.get(name))}) if isinstance(config.get(name), str) else config
    kinds = listed.choices(name, len(layers), "full", "shared", "F", "S")
    return [layer for layer in layers if kinds[layer] in ("shared", "S")]
