"""Llama 2 and 3, and the many models that keep their architecture."""

from latentserve.model.config import Config
from latentserve.model.families.common import (
    gqa_model,
)
from latentserve.model.gguf.metadata import (
    Architecture,
    ConfigDict,
    GgufModel,
)
from latentserve.model.spec import (
    ModelSpec,
)


def llama(config: Config) -> ModelSpec:
    return gqa_model(config.with_overrides(sliding_window=None, layer_types=None))


def gguf_llama(model: GgufModel) -> ConfigDict:
    model.keys.expect("expert_count", 0)  # llama.cpp files Mixtral under this architecture too
    return {}


MODEL_TYPES = {"llama": llama}
GGUF_ARCHITECTURES = {"llama": Architecture("llama", gguf_llama, permuted_qk=True)}
