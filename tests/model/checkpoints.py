"""Tiny random checkpoints that transformers writes, and the logprobs that it gives for them."""

import copy
import functools
import json
import re
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.model.kinds import (
    AS_PUBLISHED_INSIDE,
    COMMON,
    DENSE,
    GQA_FAMILIES,
    GQA_HEADS,
    KINDS,
    MLA_FAMILIES,
    MULTIMODAL,
)

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TOKENIZER_SIZE = 300
CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
CORPUS = """The capital of France is Paris, and the river that runs through the city is the Seine. The user asks and
the assistant answers. There is nothing in the world that the system likes more than a question with a short answer."""


def write_checkpoint(folder, kind="dense", **config_overrides):
    """Write a checkpoint of one of the kinds in `kinds.py`, with a tokenizer, and return its folder."""
    if kind in MULTIMODAL:
        text_overrides = AS_PUBLISHED_INSIDE.get(kind, {}) | config_overrides
        weights = write_multimodal(folder, kind, *MULTIMODAL[kind], **text_overrides) / "model.safetensors"
        # transformers saves Kimi's layers under the name that only its vision tower has for them.
        published = {
            name.replace("model.blocks.", "model.layers."): tensor for name, tensor in load_file(weights).items()
        }
        save_file({name: tensor.clone() for name, tensor in published.items()}, weights, {"format": "pt"})
        return weights.parent
    folder = _write(folder, _settings(kind, **config_overrides))
    if kind == "kimi_k2":
        edit_json(folder / "config.json", model_type=kind)
    return folder


def write_multimodal(folder, model_type, text_kind, config, **text_overrides):
    return _write(folder, {"model_type": model_type, "text_config": _settings(text_kind, **text_overrides)} | config)


def _settings(kind, **overrides):
    if kind in GQA_FAMILIES:
        return COMMON | GQA_HEADS | {"model_type": kind} | GQA_FAMILIES[kind] | overrides
    settings = COMMON | DENSE | (KINDS | MLA_FAMILIES)[kind] | overrides
    return {"num_key_value_heads": settings["num_attention_heads"]} | settings


def auto_class(config):
    multimodal = config.model_type in (*MULTIMODAL, "mistral4")
    return transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM


def write_llama(folder, dtype=torch.float32, **config_overrides):
    return _write(folder, COMMON | {"model_type": "llama", "num_key_value_heads": 1} | config_overrides, dtype)


def _write(folder, settings, dtype=torch.float32):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
        model = auto_class(config).from_config(config)
        # Large enough that a wrong mask, scale or bias shows in the logits.
        for name, tensor in sorted(model.state_dict().items()):
            if re.search(r"(norm(_\d)?\.weight|scalar|scale)$", name):
                tensor.uniform_(0.5, 1.5)
            elif tensor.is_floating_point() and tensor.ndim:
                tensor.normal_(std=0.2 if tensor.ndim == 1 else tensor.shape[-1] ** -0.5)
    model.to(dtype).save_pretrained(folder)
    write_tokenizer(folder)
    return Path(folder)


def write_tokenizer(folder):
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    Path(folder, "tokenizer.json").write_text(_trained_tokenizer(), encoding="utf-8")
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": CHATML}))
    return Path(folder)


def write_sentencepiece(folder):
    """Write a tokenizer like Llama 2's, with byte fallback, a BOS and a leading space. Truncation is left on."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁the", "▁t", "he", "▁the"]
    vocabulary = {piece: token_id for token_id, piece in enumerate(pieces)}
    inner = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "t"), ("h", "e"), ("▁t", "he")], byte_fallback=True))
    inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    inner.decoder = decoders.Sequence(steps)
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    inner.enable_truncation(4)
    inner.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    config["bos_token"] = {"__type": "AddedToken", "content": "<s>", "normalized": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@functools.cache
def _trained_tokenizer():
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENIZER_SIZE, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    return tokenizer.to_str()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load_oracle(folder):
    """Return transformers' model for a folder, in fp32. It is loaded again only if the files have changed."""
    stamps = tuple(path.stat().st_mtime_ns for path in sorted(Path(folder).iterdir()))
    return _load_oracle(str(folder), stamps)


@functools.lru_cache(maxsize=16)
def _load_oracle(folder, stamps):
    settings = json.loads(Path(folder, "config.json").read_text())
    if settings["model_type"] == "kimi_k2":
        config = transformers.AutoConfig.for_model(**settings | {"model_type": "deepseek_v3"})
    else:
        config = transformers.AutoConfig.from_pretrained(folder)
    attention = "eager" if config.model_type == "gpt_oss" else "sdpa"
    return auto_class(config).from_pretrained(folder, config=config, dtype=torch.float32, attn_implementation=attention)


def layer_masks(config, length, visible=None):
    """Return each layer's mask, [H or 1, T, T] bool: `visible`, by default causal, within the layer's window."""
    distance = torch.arange(length)[:, None] - torch.arange(length)
    seen = (distance >= 0 if visible is None else torch.as_tensor(visible).bool()).reshape(-1, length, length)
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [seen & (distance < window) if window and kind == "sliding_attention" else seen for kind in kinds]


@torch.no_grad()
def oracle_logprobs(folder, token_ids, visible=None, positions=None):
    """Return logprobs [T, vocabulary] from transformers in fp32. visible is [T, T] or [H, T, T], and positions [T]."""
    model = load_oracle(folder)
    ids = torch.as_tensor(token_ids).long()[None]
    positions = torch.arange(ids.shape[1]) if positions is None else torch.as_tensor(positions).long()

    def impose(mask, layer, args, kwargs):
        return args, kwargs | {"attention_mask": torch.where(mask[None], 0.0, torch.finfo(torch.float32).min)}

    hooks = []
    config = model.config.get_text_config()
    layers = model.get_decoder().layers
    if visible is not None or (getattr(config, "sliding_window", None) and hasattr(config, "kv_lora_rank")):
        assert not hasattr(config, "index_topk"), "transformers' sparse attention takes no mask"
        for layer, mask in zip(layers, layer_masks(config, ids.shape[1], visible), strict=True):
            hooks.append(layer.register_forward_pre_hook(functools.partial(impose, mask), with_kwargs=True))
    try:
        return model(ids, position_ids=positions[None], use_cache=False).logits[0].log_softmax(dim=-1)
    finally:
        for hook in hooks:
            hook.remove()
