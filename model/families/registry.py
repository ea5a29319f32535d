"""The families of models. Each is a function from a config to a `ModelSpec`, and refuses what it cannot honour."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from latentserve.model.config import Config
from latentserve.model.families import (
    deepseek,
    gemma3,
    gemma4,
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
    youtu,
)
from latentserve.model.families.rope import SERVED_CONTEXT
from latentserve.model.quantization.config import read_quantization
from latentserve.model.spec import ModelSpec, StoredBits

FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    "deepseek_v2": deepseek.deepseek_v2,
    "deepseek_v3": deepseek.deepseek_v3,
    "deepseek_v32": deepseek.deepseek_v32,
    "gemma3_text": gemma3.gemma3_text,
    "gemma4_text": gemma4.gemma4_text,
    "gemma4_unified_text": gemma4.gemma4_unified_text,
    "glm4_moe": glm.glm4_moe,
    "glm4_moe_lite": glm.glm4_moe_lite,
    "glm_moe_dsa": glm.glm_moe_dsa,
    "gpt_oss": gpt_oss.gpt_oss,
    "granite": granite.granite,
    "granitemoe": granite.granitemoe,
    "granitemoehybrid": granite.granitemoehybrid,
    "kimi_k2": deepseek.deepseek_v3,
    "kimi_linear": kimi_linear.kimi_linear,
    "lfm2": lfm2.lfm2,
    "lfm2_moe": lfm2.lfm2_moe,
    "llama": llama.llama,
    "minicpm3": minicpm.minicpm3,
    "ministral3": mistral.ministral3,
    "mistral": mistral.mistral,
    "mistral4": mistral.mistral4,
    "olmo2": olmo.olmo2,
    "olmo3": olmo.olmo3,
    "phi3": phi.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_5_moe_text": qwen_hybrid.qwen3_5_moe_text,
    "qwen3_5_text": qwen_hybrid.qwen3_5_text,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_next": qwen_hybrid.qwen3_next,
    "qwen3_vl_moe_text": qwen.qwen3_vl_moe_text,
    "qwen3_vl_text": qwen.qwen3_vl_text,
    "smollm3": smollm3.smollm3,
    "youtu": youtu.youtu,
}


class Multimodal(NamedTuple):
    """A checkpoint whose text model is served alone. These are what transformers takes where its config is silent."""

    text_type: str
    tied_head: bool = True


MULTIMODAL = {
    "gemma3": Multimodal("gemma3_text"),
    "gemma4": Multimodal("gemma4_text"),
    "gemma4_unified": Multimodal("gemma4_unified_text"),
    "kimi_k25": Multimodal("deepseek_v3"),
    "mistral3": Multimodal("mistral"),
    "qwen3_5": Multimodal("qwen3_5_text", tied_head=False),
    "qwen3_5_moe": Multimodal("qwen3_5_moe_text", tied_head=False),
    "qwen3_vl": Multimodal("qwen3_vl_text", tied_head=False),
    "qwen3_vl_moe": Multimodal("qwen3_vl_moe_text", tied_head=False),
}
# These apply to every model. A text model that was saved from a multimodal one keeps its names, and so does an adapter.
TEXT_NAMES = {r"^(model\.)?language_model\.lm_head\.": "lm_head.", r"^(model\.)?language_model\.(model\.)?": "model."}
TOWERS = r"vision_(tower|embedder)|visual|audio_tower|embed_(vision|audio)|(mm|multi_modal)_projector"
OTHER_TOWERS = rf"^(model\.)?({TOWERS})\."


def read_model_spec(folder: Path | str, context: int | None = None) -> ModelSpec:
    """The model in a folder, to be served with at most `context` tokens."""
    config = Config.read(Path(folder, "config.json"))
    generation = Config.read(Path(folder, "generation_config.json"), optional=True)
    if multimodal := MULTIMODAL.get(str(config.get("model_type"))):
        spec = _read(config.section("text_config").assuming(model_type=multimodal.text_type), context)
        tied = spec.tied_head or config.flag("tie_word_embeddings", multimodal.tied_head)
        spec = replace(spec, tied_head=tied)
    else:
        spec = _read(config, context)
    spec = spec.with_names(TEXT_NAMES, [OTHER_TOWERS])
    ends = spec.eos_token_ids.union(config.integers("eos_token_id"), generation.integers("eos_token_id"))
    quantization = read_quantization(Path(folder))
    return replace(spec, eos_token_ids=ends, stored_bits=quantization.stored if quantization else StoredBits())


def _read(config: Config, context: int | None) -> ModelSpec:
    if not (family := FAMILIES.get(str(config.get("model_type")))):
        raise config.refusal("model_type", f"latentserve runs only {', '.join(sorted({*FAMILIES, *MULTIMODAL}))}")
    return family(config.fixing(**{SERVED_CONTEXT: context}))
