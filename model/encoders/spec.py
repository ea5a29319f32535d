"""An encoder as plain data, from its config and from the files that sentence-transformers keeps beside it."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from latentserve.kernels.operands import Shape
from latentserve.model.config import Config, read_text
from latentserve.model.errors import DamagedFile, ModelError
from latentserve.model.families.registry import read_model_spec
from latentserve.model.loader.fetch import MODULES_FILE
from latentserve.model.spec import GqaSpec, LayerSpec, MlpSpec, ModelSpec, Naming

EncoderTask = Literal["embedding", "rerank"]
BERTS = ("bert", "roberta", "xlm-roberta")
SETTINGS_FILES = "sentence_bert_config.json", "config_sentence_transformers.json"
POOLINGS = {"mean": "mean_tokens", "cls": "cls_token", "lasttoken": "lasttoken", "max": "max_tokens"}  # and older names
BERT_NAMES = {
    r"^(bert|roberta)\.": "",
    r"^encoder\.layer\.": "model.layers.",
    r"attention\.self\.(q|k|v)\w+": r"self_attn.\1_proj",
    r"attention\.output\.dense": "self_attn.o_proj",
    r"LayerNorm\.gamma": "LayerNorm.weight",
    r"LayerNorm\.beta": "LayerNorm.bias",
    r"^classifier\.dense": "pooler.dense",
    r"^classifier\.out_proj": "classifier",
    r"^(?!model\.)": "model.",
}


@dataclass(frozen=True)
class BertSpec:
    token_types: int
    padding: int | None  # RoBERTa's positions count on from this token's id, and pass over it


@dataclass(frozen=True)
class EncoderSpec:
    model: ModelSpec
    bert: BertSpec | None  # otherwise it has a decoder's layers
    both_ways: bool
    context: int
    width: int  # of a vector, which may have been cut
    pooling: str | None  # a reranker has a classifier in its place
    normalised: bool = False
    pools_prompt: bool = True
    lower_case: bool = False
    prompts: tuple[tuple[str, str], ...] = ()  # by name. That of a text which names none has the name "".


def encoder_task(folder: Path) -> EncoderTask | None:
    config = Config.read(folder / "config.json")
    if config.get("model_type") in BERTS:
        return "rerank" if "ForSequenceClassification" in str(config.get("architectures")) else "embedding"
    return "embedding" if "Pooling" in _modules(folder) else None


def read_encoder_spec(folder: Path, get: Callable[[list[str]], object]) -> EncoderSpec:
    """`get` downloads more of the folder's files."""
    config, modules, kind = Config.read(folder / "config.json"), _modules(folder), encoder_task(folder)
    for name in modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise ModelError(
            f"{folder / MODULES_FILE} has a {name} module, and latentserve runs only Pooling and Normalize."
        )
    pooling_files = [f"{modules['Pooling']}/config.json"] if "Pooling" in modules else []
    get([*SETTINGS_FILES, *pooling_files] if modules else [])
    own, general = (Config.read(folder / name, optional=True) for name in SETTINGS_FILES)
    _check_input_settings(own)
    pooling = Config.read(folder / pooling_files[0]) if pooling_files else Config(folder, {})
    model, bert = _bert(config, kind) if config.get("model_type") in BERTS else (_decoder(folder, config), None)
    longest = model.max_positions - (bert.padding + 1 if bert and bert.padding is not None else 0)
    usual = Config.read(folder / "tokenizer_config.json", optional=True).number("model_max_length", longest)
    prompts = {name: str(text or "") for name, text in general.section("prompts").values.items()}
    return EncoderSpec(
        model=model,
        bert=bert,
        both_ways=bool(bert) or not config.flag("is_causal", True),
        context=min(longest, own.integer("max_seq_length", int(usual))),
        width=min(model.hidden_size, general.integer("truncate_dim", model.hidden_size)),
        pooling=_mode(pooling) if kind == "embedding" else None,
        normalised="Normalize" in modules,
        pools_prompt=pooling.flag("include_prompt", True),
        lower_case=own.flag("do_lower_case"),
        prompts=(*prompts.items(), ("", prompts.get(general.get("default_prompt_name", ""), ""))),
    )


def _check_input_settings(own: Config) -> None:
    if "message" in own.section("modality_config"):
        problem = "`message` puts each text in a chat template, which latentserve does not do for an encoder"
        raise own.refusal("modality_config", f"{problem}. If the model was trained on plain text, remove that entry")
    for name in filter(own.get, ("processing_kwargs", "query_length", "document_length", "query_expansion")):
        raise own.refusal(name, "latentserve does not follow it")


def _modules(folder: Path) -> dict[str, str]:
    """Each one's folder, by its kind."""
    try:
        listed = json.loads(read_text(path)) if (path := folder / MODULES_FILE).exists() else []
        return {one["type"].rpartition(".")[2]: Path(one["path"]).name for one in listed}
    except (json.JSONDecodeError, LookupError, TypeError, AttributeError) as error:
        raise DamagedFile(f"{path} must list modules, each with a type and a path.") from error


def _mode(pooling: Config) -> str:
    older = [name for name in pooling.values if name.startswith("pooling_mode_") and pooling.flag(name)]
    known = {f"pooling_mode_{name}": mode for mode, name in POOLINGS.items()}
    joined = " and ".join(known.get(name, name) for name in older) or None
    return pooling.assuming(pooling_mode=joined).choice("pooling_mode", *POOLINGS)


def _bert(config: Config, kind: EncoderTask | None) -> tuple[ModelSpec, BertSpec]:
    config.choice("hidden_act", "gelu")
    config.choice("position_embedding_type", "absolute")
    config.choice("is_decoder", False)
    if kind == "rerank" and len(config.section("id2label").values) != 1:
        raise config.refusal("id2label", "a reranker has one label")
    heads, hidden = config.integer("num_attention_heads"), config.integer("hidden_size")
    width = hidden // heads
    shape, scale = Shape(heads, width, 0, width, width, groups=heads), 1 / math.sqrt(width)
    attention = GqaSpec(shape=shape, scale=scale, rope=None, input_bias=True, output_bias=True)
    unused = r"\.(position_ids|token_type_ids)$", r"^model\.(cls|lm_head)\.", *[r"\.pooler\."] * (kind != "rerank")
    model = ModelSpec(
        model_type=config.get("model_type"),
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden,
        max_positions=config.integer("max_position_embeddings", 512),
        eos_token_ids=frozenset(),
        layers=(LayerSpec(attention, MlpSpec(config.integer("intermediate_size"))),)
        * config.integer("num_hidden_layers"),
        norm_eps=config.number("layer_norm_eps", 1e-12),
        tied_head=False,
        naming=Naming(tuple(BERT_NAMES.items()), unused),
    )
    padding = None if model.model_type == "bert" else config.integer("pad_token_id", 1, least=0)
    return model, BertSpec(config.integer("type_vocab_size", 2), padding)


def _decoder(folder: Path, config: Config) -> ModelSpec:
    """It may have been saved without its head, and then its tensors' names lack `model.`."""
    model = read_model_spec(folder)
    if model.recurrent:
        raise config.refusal("model_type", "a model with recurrent layers cannot embed here")
    if model.windows != (None,) and not config.flag("is_causal", True):
        raise config.refusal("is_causal", "a layer with a window can look only back")
    return replace(model, tied_head=False).with_names({r"^(?=(layers|embed_tokens|norm)\.)": "model."}, [r"^lm_head\."])
