"""An encoder as plain data, read from its config and from the files that sentence-transformers keeps beside it."""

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
from latentserve.model.spec import GqaSpec, LayerSpec, MlpSpec, ModelSpec, TensorNaming

EncoderTask = Literal["embedding", "rerank"]
BERT_TYPES = ("bert", "roberta", "xlm-roberta")
SETTINGS_FILES = "sentence_bert_config.json", "config_sentence_transformers.json"
# Each pooling mode, and its name in the flags of older configs, such as `pooling_mode_mean_tokens`.
POOLING_MODES = {"mean": "mean_tokens", "cls": "cls_token", "lasttoken": "lasttoken", "max": "max_tokens"}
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
    """What a BERT's embedding needs beyond the `ModelSpec`."""

    token_types: int
    pad_token_id: int | None  # only for RoBERTa, whose positions count on from this id and skip such tokens


@dataclass(frozen=True)
class EncoderSpec:
    """An embedding model or a reranker."""

    model: ModelSpec
    bert: BertSpec | None  # None if the model has a decoder's layers
    bidirectional: bool
    context: int  # the most tokens in a text
    width: int  # of a vector, after any truncation
    pooling: str | None  # None for a reranker, which has a classifier instead
    normalized: bool = False
    pools_prompt: bool = True  # whether the tokens of a text's prompt take part in pooling
    lower_case: bool = False
    prompts: tuple[tuple[str, str], ...] = ()  # each prompt's name and text. The default one has the name "".


def encoder_task(folder: Path) -> EncoderTask | None:
    """Return what the model in a folder is for, or None if it generates text."""
    config = Config.read(folder / "config.json")
    if config.get("model_type") in BERT_TYPES:
        return "rerank" if "ForSequenceClassification" in str(config.get("architectures")) else "embedding"
    return "embedding" if "Pooling" in _read_modules(folder) else None


def read_encoder_spec(folder: Path, download: Callable[[list[str]], object]) -> EncoderSpec:
    """Read an encoder's spec. `download` brings the named files into the folder, if the model has them."""
    config = Config.read(folder / "config.json")
    task = encoder_task(folder)
    modules = _read_modules(folder)
    if unsupported := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        problem = f"has a {min(unsupported)} module, and latentserve runs only Pooling and Normalize"
        raise ModelError(f"{folder / MODULES_FILE} {problem}.")
    pooling_files = [f"{modules['Pooling']}/config.json"] if "Pooling" in modules else []
    download([*SETTINGS_FILES, *pooling_files] if modules else [])
    input_settings, model_settings = (Config.read(folder / name, optional=True) for name in SETTINGS_FILES)
    _check_input_settings(input_settings)
    pooling = Config.read(folder / pooling_files[0]) if pooling_files else Config(folder, {})

    if config.get("model_type") in BERT_TYPES:
        model = _bert_model(config, task)
        pad_token_id = None if model.model_type == "bert" else config.integer("pad_token_id", 1, least=0)
        bert = BertSpec(config.integer("type_vocab_size", 2), pad_token_id)
        max_tokens = model.max_positions - (0 if pad_token_id is None else pad_token_id + 1)
    else:
        model = _decoder_model(folder, config)
        bert = None
        max_tokens = model.max_positions
    tokenizer_config = Config.read(folder / "tokenizer_config.json", optional=True)
    tokenizer_limit = int(tokenizer_config.number("model_max_length", max_tokens))
    prompts = {name: str(text or "") for name, text in model_settings.section("prompts").values.items()}
    default_prompt = prompts.get(model_settings.get("default_prompt_name", ""), "")
    return EncoderSpec(
        model=model,
        bert=bert,
        bidirectional=bool(bert) or not config.flag("is_causal", True),
        context=min(max_tokens, input_settings.integer("max_seq_length", tokenizer_limit)),
        width=min(model.hidden_size, model_settings.integer("truncate_dim", model.hidden_size)),
        pooling=_pooling_mode(pooling) if task == "embedding" else None,
        normalized="Normalize" in modules,
        pools_prompt=pooling.flag("include_prompt", True),
        lower_case=input_settings.flag("do_lower_case"),
        prompts=(*prompts.items(), ("", default_prompt)),
    )


def _check_input_settings(settings: Config) -> None:
    if "message" in settings.section("modality_config"):
        problem = "`message` puts each text in a chat template, which latentserve does not do for an encoder"
        raise settings.error("modality_config", f"{problem}. If the model was trained on plain text, remove that entry")
    for name in ("processing_kwargs", "query_length", "document_length", "query_expansion"):
        if settings.get(name):
            raise settings.error(name, "latentserve does not follow it")


def _read_modules(folder: Path) -> dict[str, str]:
    """Return the subfolder of each sentence-transformers module, by the name of its class."""
    path = folder / MODULES_FILE
    try:
        modules = json.loads(read_text(path)) if path.exists() else []
        return {module["type"].rpartition(".")[2]: Path(module["path"]).name for module in modules}
    except (json.JSONDecodeError, LookupError, TypeError, AttributeError) as error:
        raise DamagedFile(f"{path} must list modules, each with a type and a path.") from error


def _pooling_mode(pooling: Config) -> str:
    """Return the one pooling mode. Several flags in an older config join into an unknown name, which is refused."""
    flags = [name for name in pooling.values if name.startswith("pooling_mode_") and pooling.flag(name)]
    mode_of_flag = {f"pooling_mode_{name}": mode for mode, name in POOLING_MODES.items()}
    from_flags = " and ".join(mode_of_flag.get(flag, flag) for flag in flags) or None
    return pooling.with_defaults(pooling_mode=from_flags).choice("pooling_mode", *POOLING_MODES)


def _bert_model(config: Config, task: EncoderTask | None) -> ModelSpec:
    config.expect("hidden_act", "gelu")
    config.expect("position_embedding_type", "absolute")
    config.expect("is_decoder", False)
    if task == "rerank" and len(config.section("id2label").values) != 1:
        raise config.error("id2label", "a reranker has one label")
    heads = config.integer("num_attention_heads")
    hidden_size = config.integer("hidden_size")
    head_dim = hidden_size // heads
    shape = Shape(heads, rank=head_dim, nope_width=0, rope_width=head_dim, value_width=head_dim, groups=heads)
    attention = GqaSpec(shape=shape, scale=1 / math.sqrt(head_dim), rope=None, input_bias=True, output_bias=True)
    layer = LayerSpec(attention, MlpSpec(config.integer("intermediate_size")))
    skipped = [r"\.(position_ids|token_type_ids)$", r"^model\.(cls|lm_head)\."]
    if task != "rerank":
        skipped.append(r"\.pooler\.")
    return ModelSpec(
        model_type=config.get("model_type"),
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden_size,
        max_positions=config.integer("max_position_embeddings", 512),
        eos_token_ids=frozenset(),
        layers=(layer,) * config.integer("num_hidden_layers"),
        norm_eps=config.number("layer_norm_eps", 1e-12),
        tied_head=False,
        naming=TensorNaming(tuple(BERT_NAMES.items()), tuple(skipped)),
    )


def _decoder_model(folder: Path, config: Config) -> ModelSpec:
    model = read_model_spec(folder)
    if model.recurrent:
        raise config.error("model_type", "a model with recurrent layers cannot embed here")
    if model.windows != (None,) and not config.flag("is_causal", True):
        raise config.error("is_causal", "a layer with a window can look only back")
    renames = {r"^(?=(layers|embed_tokens|norm)\.)": "model."}  # a model saved without its LM head lacks that prefix
    return replace(model, tied_head=False).with_names(renames, skipped=[r"^lm_head\."])
