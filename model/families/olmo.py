"""OLMo 2 and 3: a norm after each branch and none before it, and a QK norm across all heads."""

from latentserve.model.config import Config
from latentserve.model.families.common import (
    gqa_model,
    with_full_attention_every,
)
from latentserve.model.families.rope import with_local_rope
from latentserve.model.gguf.metadata import (
    ROPE_THETA,
    SLIDING_WINDOW,
    Architecture,
    ConfigDict,
    GgufModel,
)
from latentserve.model.spec import (
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    ModelSpec,
    NormNames,
)

NORMS = NormNames(
    before_mixer=None,
    after_mixer="post_attention_layernorm",
    before_feed_forward=None,
    after_feed_forward="post_feedforward_layernorm",
)


def olmo2(config: Config) -> ModelSpec:
    return _olmo(config.with_overrides(sliding_window=None, layer_types=None))


def olmo3(config: Config) -> ModelSpec:
    config = with_full_attention_every(4, config.with_defaults(sliding_window=4096, rope_theta=500_000.0))
    return _olmo(with_local_rope(config, config.number("rope_theta")))


def _olmo(config: Config) -> ModelSpec:
    spec = gqa_model(config.with_defaults(rms_norm_eps=1e-5).with_overrides(mlp_bias=False))
    return spec.with_mixers(qk_norm="all heads").with_layers(norms=NORMS)


def _gguf_olmo2(model: GgufModel) -> ConfigDict:
    """llama.cpp stores OLMo 3 as an OLMo 2 with a sliding window."""
    keys = model.keys
    if not keys.get(SLIDING_WINDOW):
        return {}
    model.require(ROPE_THETA)
    local_rope = {"rope_theta": keys.number("rope.freq_base_swa", keys.number(ROPE_THETA))}
    return {
        "model_type": "olmo3",
        "layer_types": model.layer_types(4),
        "rope_parameters": {FULL_ATTENTION: model.rope(), SLIDING_ATTENTION: local_rope},
    }


MODEL_TYPES = {"olmo2": olmo2, "olmo3": olmo3}
GGUF_ARCHITECTURES = {"olmo2": Architecture("olmo2", _gguf_olmo2)}
