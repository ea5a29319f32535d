"""SmolLM3: a Llama in which some layers have no RoPE."""

from latentserve.model.config import Config
from latentserve.model.families.common import (
    gqa_model,
    num_layers,
)
from latentserve.model.gguf.metadata import (
    ROPE_THETA,
    Architecture,
    ConfigDict,
    GgufModel,
)
from latentserve.model.spec import (
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    ModelSpec,
)


def smollm3(config: Config) -> ModelSpec:
    config = config.with_defaults(rope_theta=2e6, num_key_value_heads=4, tie_word_embeddings=True)
    layers = range(num_layers(config))
    period = config.integer("no_rope_layer_interval", 4)
    if "no_rope_layers" in config:
        has_rope = config.choices("no_rope_layers", len(layers), 0, 1)  # despite its name, 1 means that there is RoPE
    else:
        has_rope = [(index + 1) % period > 0 for index in layers]
    if config.flag("use_sliding_window") and "sliding_window" in config:
        types = config.get("layer_types", [FULL_ATTENTION if rope else SLIDING_ATTENTION for rope in has_rope])
    else:
        types = [FULL_ATTENTION] * len(layers)
    spec = gqa_model(config.with_overrides(layer_types=types))
    return spec.with_mixers((index for index in layers if not has_rope[index]), rope=None)


def _gguf_smollm3(model: GgufModel) -> ConfigDict:
    return {"no_rope_layers": model.keys.get("attention.rope_pattern")}


MODEL_TYPES = {"smollm3": smollm3}
GGUF_ARCHITECTURES = {"smollm3": Architecture("smollm3", _gguf_smollm3, permuted_qk=True, required=(ROPE_THETA,))}
