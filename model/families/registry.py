"""The registry of model families: from a checkpoint's config.json to its spec, and from a GGUF file to that config."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from latentserve.model.config import Config
from latentserve.model.families import (
    deepseek,
    gemma,
    glm,
    gpt_oss,
    granite,
    kimi_linear,
    lfm2,
    llama,
    minicpm,
    mistral,
    olmo,
    phi,
    qwen,
    qwen_hybrid,
    smollm3,
)
from latentserve.model.families.rope import SERVED_CONTEXT
from latentserve.model.gguf.metadata import Architecture, GgufModel
from latentserve.model.quantization.config import read_quantization
from latentserve.model.spec import ModelSpec, StoredBits

_FAMILY_FILES = (
    deepseek,
    gemma,
    glm,
    gpt_oss,
    granite,
    kimi_linear,
    lfm2,
    llama,
    minicpm,
    mistral,
    olmo,
    phi,
    qwen,
    qwen_hybrid,
    smollm3,
)
FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    model_type: read for file in _FAMILY_FILES for model_type, read in file.MODEL_TYPES.items()
}
GGUF_ARCHITECTURES: dict[str, Architecture] = {
    name: architecture for file in _FAMILY_FILES for name, architecture in file.GGUF_ARCHITECTURES.items()
}


class Multimodal(NamedTuple):
    """A multimodal checkpoint, as far as its text model goes. The first two fields are transformers' defaults."""

    text_type: str
    tied_head: bool = True
    renames: dict[str, str] | None = None  # for names that `TEXT_NAMES` and `TOWERS` do not cover
    skipped: tuple[str, ...] = ()


IDEFICS3 = Multimodal("llama", False, {r"^model\.text_model\.": "model."}, (r"^model\.(vision_model|connector)\.",))
MULTIMODAL = {
    "gemma3": Multimodal("gemma3_text"),
    "gemma4": Multimodal("gemma4_text"),
    "gemma4_unified": Multimodal("gemma4_unified_text"),
    "idefics3": IDEFICS3,
    "kimi_k25": Multimodal("deepseek_v3"),
    "mistral3": Multimodal("mistral"),
    "qwen3_5": Multimodal("qwen3_5_text", tied_head=False),
    "qwen3_5_moe": Multimodal("qwen3_5_moe_text", tied_head=False),
    "qwen3_vl": Multimodal("qwen3_vl_text", tied_head=False),
    "qwen3_vl_moe": Multimodal("qwen3_vl_moe_text", tied_head=False),
    "smolvlm": IDEFICS3,
}
# These renames apply to every model, because a text model or an adapter saved from a multimodal one keeps its names.
TEXT_NAMES = {r"^(model\.)?language_model\.lm_head\.": "lm_head.", r"^(model\.)?language_model\.(model\.)?": "model."}
TOWERS = r"vision_(tower|embedder)|visual|audio_tower|embed_(vision|audio)|(mm|multi_modal)_projector"
OTHER_TOWERS = rf"^(model\.)?({TOWERS})\."


def read_model_spec(folder: Path | str, max_model_len: int | None = None) -> ModelSpec:
    """Read the spec of the model in a folder. `max_model_len` chooses between LongRoPE's two sets of factors."""
    config = Config.read(Path(folder, "config.json"))
    generation = Config.read(Path(folder, "generation_config.json"), optional=True)
    if multimodal := MULTIMODAL.get(str(config.get("model_type"))):
        text_config = config.section("text_config").with_defaults(model_type=multimodal.text_type)
        spec = _read_family(text_config, max_model_len)
        spec = replace(spec, tied_head=spec.tied_head or config.flag("tie_word_embeddings", multimodal.tied_head))
        spec = spec.with_names(multimodal.renames, multimodal.skipped)
    else:
        spec = _read_family(config, max_model_len)
    eos_token_ids = spec.eos_token_ids.union(config.integers("eos_token_id"), generation.integers("eos_token_id"))
    quantization = read_quantization(Path(folder))
    return replace(
        spec.with_names(TEXT_NAMES, skipped=[OTHER_TOWERS]),
        eos_token_ids=eos_token_ids,
        stored_bits=quantization.stored if quantization else StoredBits(),
    )


def gguf_architecture(model: GgufModel) -> Architecture:
    """Look up a GGUF file's `general.architecture`."""
    if model.architecture not in GGUF_ARCHITECTURES:
        known = ", ".join(sorted(GGUF_ARCHITECTURES))
        raise model.header.metadata.error("general.architecture", f"latentserve reads only {known}")
    return GGUF_ARCHITECTURES[model.architecture]


def _read_family(config: Config, max_model_len: int | None) -> ModelSpec:
    read = FAMILIES.get(str(config.get("model_type")))
    if not read:
        raise config.error("model_type", f"latentserve runs only {', '.join(sorted({*FAMILIES, *MULTIMODAL}))}")
    return read(config.with_overrides(**{SERVED_CONTEXT: max_model_len}))
