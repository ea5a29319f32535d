"""Tiny checkpoints that see images, seeded pictures, and what transformers makes of the two."""

import functools
import json
import re
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.model.checkpoints import TOKENIZER_SIZE, edit_json, load_oracle, write_multimodal

NORMALIZED = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
VISION = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
QWEN_VISION = VISION | {"depth": 2, "num_heads": 2, "out_hidden_size": 48, "num_position_embeddings": 25}
QWEN_SETTINGS = NORMALIZED | {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 256, "longest_edge": 2048}}
QWEN_TOKENS = {"image_token": "<|image_pad|>", "vision_start_token": "<|vision_start|>"}
QWEN_TOKENS |= {"vision_end_token": "<|vision_end|>", "video_token": "<|video_pad|>"}
GEMMA3_TEXT = {"num_hidden_layers": 6, "layer_types": None, "rope_parameters": None, "query_pre_attn_scalar": 10}
GEMMA3_TEXT |= {"final_logit_softcapping": None}  # all of which a GGUF file can say too
GEMMA4_VISION = VISION | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 840, "patch_size": 2}
GEMMA4_SETTINGS = {"patch_size": 2, "max_soft_tokens": 70}
GEMMA4_TOKENS = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
GEMMA4_TOKENS |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
IDEFICS3_TOKENS = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
IDEFICS3_TOKENS |= {"global_image_token": "<global-img>", "end_of_utterance_token": "<end_of_utterance>"}
IDEFICS3_TOKENS |= {f"r{row}c{column}_token": f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)}
TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "{{ '<|im_end|>\\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


class Family(NamedTuple):
    model_type: str
    text_kind: str
    config: dict
    text_config: dict
    processor: str  # transformers' class, less "Processor"
    image_processor: str  # the same, less "ImageProcessorPil"
    settings: dict
    tokens: dict  # the first is the image token
    marker: str


IDEFICS3 = Family(
    "idefics3",
    "llama",
    {"vision_config": VISION | {"image_size": 18}, "scale_factor": 2, "pad_token_id": 0},
    {"rope_parameters": None},
    "Idefics3",
    "Idefics3",
    NORMALIZED | {"size": {"longest_edge": 30}, "max_image_size": {"longest_edge": 18}},
    IDEFICS3_TOKENS,
    "<image>",
)
QWEN3_VL = Family(
    "qwen3_vl",
    "qwen3_vl_text",
    {"vision_config": QWEN_VISION | {"deepstack_visual_indexes": [0, 1]}},
    {"num_hidden_layers": 3},
    "Qwen3VL",
    "Qwen2VL",
    QWEN_SETTINGS,
    QWEN_TOKENS,
    "<|vision_start|><|image_pad|><|vision_end|>",
)
GEMMA4 = Family(
    "gemma4",
    "gemma4_text",
    {"vision_config": GEMMA4_VISION | {"use_clipped_linears": True}},
    {"pad_token_id": 0},
    "Gemma4",
    "Gemma4",
    GEMMA4_SETTINGS,
    GEMMA4_TOKENS,
    "<|image|>",
)
FAMILIES = {
    "idefics3": IDEFICS3,
    "qwen3_vl": QWEN3_VL,
    "qwen3_5": QWEN3_VL._replace(
        model_type="qwen3_5", text_kind="qwen3_5_text", config={"vision_config": QWEN_VISION}, text_config={}
    ),
    "gemma3": Family(
        "gemma3",
        "gemma3_text",
        {"vision_config": VISION | {"image_size": 24, "vision_use_head": False}, "mm_tokens_per_image": 9},
        GEMMA3_TEXT,
        "Gemma3",
        "Gemma3",
        NORMALIZED | {"size": {"height": 24, "width": 24}},
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
        | {"gguf_image_token": "<pad>"},
        "<start_of_image>",
    ),
    "gemma4": GEMMA4,
    "gemma4_large": GEMMA4._replace(
        text_kind="gemma4_experts",
        config={"vision_config": GEMMA4_VISION | {"standardize": True}},
        text_config={"pad_token_id": 0, "use_bidirectional_attention": "vision"},
    ),
}
IMAGE_TOKEN_ID = TOKENIZER_SIZE


def write_vision_checkpoint(folder, kind):
    """Write a checkpoint of one of `FAMILIES`, with its processor's config, its tokens and a template for images."""
    family = FAMILIES[kind]
    config = family.config | {"image_token_index" if kind == "gemma3" else "image_token_id": IMAGE_TOKEN_ID}
    folder = write_multimodal(folder, family.model_type, family.text_kind, config, **family.text_config)
    _as_published(folder / "model.safetensors")

    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(family.tokens.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    template = TEMPLATE.replace("MARKER", family.marker)
    edit_json(folder / "tokenizer_config.json", chat_template=template, extra_special_tokens=family.tokens)
    if family.model_type == "gemma4":
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": family.settings}))
    else:
        (folder / "preprocessor_config.json").write_text(json.dumps(family.settings))
    return folder


def _as_published(path):
    """Give Gemma 3's tower its published names, and each clipped projection bounds that some of its values pass."""
    tensors = {re.sub(r"^vision_tower\.", r"\g<0>vision_model.", name): one for name, one in load_file(path).items()}
    random = np.random.default_rng(0)
    for name in sorted(tensors):
        if name.endswith(("put_min", "put_max")):
            tensors[name] = torch.tensor(random.uniform(0.7, 1.5) * (-1 if name.endswith("min") else 1))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path, {"format": "pt"})


def picture(width, height, seed=0):
    """Return smooth blotches of colour under some noise."""
    random = np.random.default_rng(seed)
    blotches = Image.fromarray(random.integers(0, 200, (5, 5, 3), np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(blotches) + random.integers(0, 32, (height, width, 3), np.uint8) // 2)


def oracle_image_processor(kind, settings=None):
    family = FAMILIES[kind]
    return getattr(transformers, f"{family.image_processor}ImageProcessorPil")(**settings or family.settings)


@functools.cache
def oracle_processor(folder, kind):
    """Return transformers' processor, without those for video and audio, which need packages that we lack."""
    others = {
        "Idefics3": {"image_seq_len": 4},
        "Gemma3": {"image_seq_length": 9},
        "Qwen3VL": {"video_processor": None},
        "Gemma4": {"video_processor": None, "feature_extractor": None},
    }
    name = FAMILIES[kind].processor
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(Path(folder))
    with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        processor_class = getattr(transformers, f"{name}Processor")
        return processor_class(image_processor=oracle_image_processor(kind), tokenizer=tokenizer, **others[name])


@torch.no_grad()
def oracle_image_logprobs(folder, kind, text, images):
    """Return the token ids of a text whose markers stand for these pictures, and transformers' logprobs for them."""
    inputs = oracle_processor(folder, kind)(text=[text], images=[images], return_tensors="pt")
    inputs.pop("num_soft_tokens_per_image", None)
    logits = load_oracle(folder)(**inputs, use_cache=False).logits
    return inputs["input_ids"][0].tolist(), logits[0].log_softmax(dim=-1)
