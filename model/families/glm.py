"""GLM-4.5 with GQA and experts, GLM-4.7-Flash with MLA, and GLM-5 with DeepSeek sparse attention."""

from latentserve.model.config import Config
from latentserve.model.families.common import (
    gqa_model,
    mla_model,
    num_layers,
    with_deepseek_moe,
)
from latentserve.model.families.deepseek import deepseek_v32, gguf_deepseek, gguf_moe
from latentserve.model.gguf.metadata import (
    SIGMOID,
    Architecture,
    ConfigDict,
    GgufModel,
)
from latentserve.model.spec import (
    ModelSpec,
)

DEFAULTS = {"norm_topk_prob": True, "n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5}


def glm4_moe(config: Config) -> ModelSpec:
    config = config.with_defaults(**DEFAULTS, partial_rotary_factor=0.5, first_k_dense_replace=1, n_shared_experts=1)
    config = config.with_overrides(mlp_bias=False, mlp_layer_types=None, sliding_window=None)
    qk_norm = "each head" if config.flag("use_qk_norm") else None
    spec = gqa_model(config, partial_rope=True).with_mixers(output_bias=False, qk_norm=qk_norm)
    return with_deepseek_moe(spec, config, "sigmoid")


def glm4_moe_lite(config: Config) -> ModelSpec:
    config = config.with_defaults(**DEFAULTS, routed_scaling_factor=1.8, rope_interleave=True)
    config = config.with_overrides(first_k_dense_replace=1, mlp_bias=False)
    return _with_model_eps_in_mla(with_deepseek_moe(mla_model(config), config, "sigmoid"))


def glm_moe_dsa(config: Config) -> ModelSpec:
    config = config.with_defaults(**DEFAULTS, n_shared_experts=1)
    config = config.with_overrides(n_routed_experts=config.get("num_experts", config.get("n_routed_experts")))
    sharing = _layers_without_indexer(config)
    if 0 in sharing:
        raise config.error("indexer_types", "the first layer has no earlier one to take its keys from")
    spec = _with_model_eps_in_mla(deepseek_v32(config, indexer_interleaves=True)).with_mixers(sharing, indexer=None)
    return spec.with_names(skipped=(rf"^model\.layers\.{index}\.self_attn\.indexer\." for index in sharing))


def _with_model_eps_in_mla(spec: ModelSpec) -> ModelSpec:
    """Give the norms inside MLA `rms_norm_eps`, as GLM's own trainer and vLLM do. transformers keeps 1e-6."""
    return spec.with_mixers(norm_eps=spec.norm_eps)


def _layers_without_indexer(config: Config) -> list[int]:
    """Return the layers that reuse an earlier indexer's top-k keys, from a list, a string like "FSSF", or a period."""
    layers = range(num_layers(config))
    name = config.first_given("indexer_types", "index_topk_pattern")
    if name not in config:
        period = max(config.integer("index_topk_freq", 1, least=0), 1)
        offset = config.integer("index_skip_topk_offset", 2, least=0)
        return [index for index in layers if max(index - offset + 1, 0) % period]
    if isinstance(config.get(name), str):
        config = config.with_overrides(**{name: list(config.get(name))})
    types = config.choices(name, len(layers), "full", "shared", "F", "S")
    return [index for index in layers if types[index] in ("shared", "S")]


def _gguf_glm4_moe(model: GgufModel) -> ConfigDict:
    model.keys.expect("expert_gating_func", SIGMOID)
    return gguf_moe(model) | {
        "partial_rotary_factor": model.rotary_fraction(default=model.head_dim),
        "use_qk_norm": any(model.layers_have("attn_q_norm.weight")),
    }


def _gguf_glm_dsa(model: GgufModel) -> ConfigDict:
    keys = model.keys
    has_indexer = keys.get("attention.indexer.types") or model.layers_have("indexer.proj.weight")
    if "attention.indexer.types" not in keys and keys.integer("context_length") >= 1 << 20:
        # GLM-5.2's first files copy each indexer into the layers that share it, and do not say which those are.
        has_indexer = [index < 2 or index % 4 == 2 for index in range(model.num_layers)]
    types = ["full" if present else "shared" for present in has_indexer]
    return gguf_deepseek(model) | {"indexer_types": types[: model.num_layers]}


MODEL_TYPES = {"glm4_moe": glm4_moe, "glm4_moe_lite": glm4_moe_lite, "glm_moe_dsa": glm_moe_dsa}
GGUF_ARCHITECTURES = {
    "glm-dsa": Architecture("glm_moe_dsa", _gguf_glm_dsa),
    "glm4moe": Architecture("glm4_moe", _gguf_glm4_moe),
}
