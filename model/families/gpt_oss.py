"""gpt-oss: an attention sink for each head, and experts with biases and a clamped SwiGLU."""

from latentserve.kernels.operands import Gate
from latentserve.model.config import Config
from latentserve.model.families.common import (
    experts_per_token,
    gqa_model,
    with_full_attention_every,
)
from latentserve.model.gguf.metadata import (
    ROPE_THETA,
    SLIDING_WINDOW,
    Architecture,
    ConfigDict,
    GgufModel,
)
from latentserve.model.spec import (
    MlpSpec,
    ModelSpec,
    MoeSpec,
)

DEFAULTS = {
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
    "rope_theta": 150_000.0,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "head_dim": 64,
    "num_key_value_heads": 8,
    "sliding_window": 128,
}


def gpt_oss(config: Config) -> ModelSpec:
    config = with_full_attention_every(2, config.with_defaults(**DEFAULTS))
    gate = Gate(slope=config.number("swiglu_alpha", 1.702), limit=config.number("swiglu_limit", 7), shift=1.0)
    num_experts = config.integer(config.first_given("num_local_experts", "num_experts"))
    expert = MlpSpec(config.integer("intermediate_size"), bias=True, gate=gate)
    moe = MoeSpec(num_experts, experts_per_token(config, num_experts), expert, transposed=True)
    spec = gqa_model(config).with_mixers(sink_logits=True).with_layers(feed_forward=moe)
    return spec.with_names({r"mlp\.router\.": "mlp.gate."})


def _gguf_gpt_oss(model: GgufModel) -> ConfigDict:
    model.keys.expect("rope.freq_base_swa", model.keys.number(ROPE_THETA))
    return {"layer_types": model.layer_types(2), "rope_parameters": model.rope(truncate=False)}


MODEL_TYPES = {"gpt_oss": gpt_oss}
GGUF_ARCHITECTURES = {"gpt-oss": Architecture("gpt_oss", _gguf_gpt_oss, required=(SLIDING_WINDOW,))}
