"""OLMo 2 and 3: norms after each branch and none before, and q and k normed across their heads."""

from latentserve.model.config import Config
from latentserve.model.families.common import grouped, one_full_layer_in
from latentserve.model.families.rope import with_local_rope
from latentserve.model.spec import ModelSpec, NormNames

NORMS = NormNames(None, "post_attention_layernorm", None, "post_feedforward_layernorm")


def olmo2(config: Config) -> ModelSpec:
    return _olmo(config.fixing(sliding_window=None, layer_types=None))


def olmo3(config: Config) -> ModelSpec:
    config = one_full_layer_in(4, config.assuming(sliding_window=4096, rope_theta=500_000.0))
    return _olmo(with_local_rope(config, config.number("rope_theta")))


def _olmo(config: Config) -> ModelSpec:
    spec = grouped(config.assuming(rms_norm_eps=1e-5).fixing(mlp_bias=False))
    return spec.with_mixers(qk_norm="all heads").with_layers(norms=NORMS)
