"""Phi-3 and Phi-4: fused tensors, and a rope that may turn only part of a key."""

from latentserve.model.config import Config
from latentserve.model.families.common import gate_of, grouped
from latentserve.model.families.rope import rope_settings, with_rope
from latentserve.model.spec import MlpSpec, ModelSpec


def phi3(config: Config) -> ModelSpec:
    config = config.assuming(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    if rope_settings(config).get("rope_type") in ("su", "yarn"):  # its first releases' names for longrope
        config = with_rope(config, rope_type="longrope")
    spec = grouped(config.fixing(attention_bias=False, layer_types=None), partial_rope=True).with_mixers(fused=True)
    return spec.with_layers(feed_forward=MlpSpec(config.integer("intermediate_size"), gate=gate_of(config), fused=True))
