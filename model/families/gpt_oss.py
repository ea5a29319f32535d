"""gpt-oss: a sink logit for each head, and experts with biases and a clamped gate."""

from latentserve.kernels.operands import Gate
from latentserve.model.config import Config
from latentserve.model.families.common import chosen_among, grouped, one_full_layer_in
from latentserve.model.spec import MlpSpec, ModelSpec, MoeSpec

ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def gpt_oss(config: Config) -> ModelSpec:
    config = config.assuming(rope_parameters=ROPE, rope_theta=150_000.0, rms_norm_eps=1e-5, attention_bias=True)
    config = one_full_layer_in(2, config.assuming(head_dim=64, num_key_value_heads=8, sliding_window=128))
    gate = Gate(slope=config.number("swiglu_alpha", 1.702), limit=config.number("swiglu_limit", 7), shift=1.0)
    count = config.integer("num_local_experts" if "num_local_experts" in config else "num_experts")
    each = MlpSpec(config.integer("intermediate_size"), bias=True, gate=gate)
    experts = MoeSpec(count, chosen_among(count, config), each, transposed=True)
    spec = grouped(config).with_mixers(sink_logits=True).with_layers(feed_forward=experts)
    return spec.with_names({r"mlp\.router\.": "mlp.gate."})
