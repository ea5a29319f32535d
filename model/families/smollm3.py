"""SmolLM3: a Llama in which some layers have no rope."""

from latentserve.model.config import Config
from latentserve.model.families.common import grouped, layer_count
from latentserve.model.families.rope import FULL, SLIDING
from latentserve.model.spec import ModelSpec


def smollm3(config: Config) -> ModelSpec:
    config = config.assuming(rope_theta=2e6, num_key_value_heads=4, tie_word_embeddings=True)
    layers, period = range(layer_count(config)), config.integer("no_rope_layer_interval", 4)
    config = config.fixing(no_rope_layers=config.get("no_rope_layers", [int((one + 1) % period > 0) for one in layers]))
    turned = config.choices("no_rope_layers", len(layers), 0, 1)  # despite its name, 1 means that the layer has rope
    windowed = config.flag("use_sliding_window") and "sliding_window" in config
    types = config.get("layer_types", [FULL if on else SLIDING for on in turned]) if windowed else [FULL] * len(layers)
    return grouped(config.fixing(layer_types=types)).with_mixers((one for one in layers if not turned[one]), rope=None)
