"""Phi-3 and Phi-4: fused QKV and gate-up tensors, and RoPE that may be partial."""

from latentserve.model.config import Config
from latentserve.model.families.common import (
    activation,
    gqa_model,
)
from latentserve.model.families.rope import rope_settings, with_rope
from latentserve.model.gguf.metadata import (
    Architecture,
    ConfigDict,
    GgufModel,
)
from latentserve.model.spec import (
    MlpSpec,
    ModelSpec,
)


def phi3(config: Config) -> ModelSpec:
    config = config.with_defaults(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    if rope_settings(config).get("rope_type") in ("su", "yarn"):  # its first releases' names for LongRoPE
        config = with_rope(config, rope_type="longrope")
    spec = gqa_model(config.with_overrides(attention_bias=False, layer_types=None), partial_rope=True)
    mlp = MlpSpec(config.integer("intermediate_size"), gate=activation(config), fused=True)
    return spec.with_mixers(fused_qkv=True).with_layers(feed_forward=mlp)


def _gguf_phi3(model: GgufModel) -> ConfigDict:
    trained_context = model.keys.get("rope.scaling.original_context_length", model.keys.get("context_length"))
    return {
        "partial_rotary_factor": model.rotary_fraction(default=model.head_dim),
        "original_max_position_embeddings": trained_context,
    }


MODEL_TYPES = {"phi3": phi3}
GGUF_ARCHITECTURES = {"phi3": Architecture("phi3", _gguf_phi3, {"ffn_up": "mlp.gate_up_proj"})}
