"""Tiny random checkpoints that transformers writes, and the logprobs that it gives for them."""

import copy
import functools
import json
from pathlib import Path

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END_TOKEN_ID = 2
TOKENIZER_SIZE = 300
CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
CORPUS = """The capital of France is Paris, and the river that runs through the city is the Seine. The user asks and
the assistant answers. There is nothing in the world that the system likes more than a question with a short answer."""

COMMON = {
    "vocab_size": 320,  # more than the tokenizer has, as in published models
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "bos_token_id": None,
    "eos_token_id": END_TOKEN_ID,
}
DENSE = {
    "model_type": "deepseek_v3",
    "q_lora_rank": None,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 12,
    "v_head_dim": 14,
    "first_k_dense_replace": 2,
}
EXPERTS = {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 20,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64, "rope_theta": 1000.0}
KINDS = {
    "dense": {"tie_word_embeddings": True},
    "low_rank": {"q_lora_rank": 20, "attention_bias": True, "rope_interleave": False},
    "experts": EXPERTS,
    "yarn": {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.0}},
    "v2": EXPERTS | {"model_type": "deepseek_v2", "topk_method": "group_limited_greedy", "mlp_bias": True},
    "v32": EXPERTS
    | {"model_type": "deepseek_v32", "q_lora_rank": 20, "index_n_heads": 24, "index_head_dim": 16, "index_topk": 8},
    "window": {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "mrope": {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 2, 1]}},
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
LATENT_FAMILIES = {
    "youtu": {"model_type": "youtu", "q_lora_rank": 20},
    "glm4_moe_lite": EXPERTS | {"model_type": "glm4_moe_lite", "first_k_dense_replace": 2},  # which it ignores
    "minicpm3": {"model_type": "minicpm3", "q_lora_rank": 20, "scale_emb": 3, "scale_depth": 0.9, "dim_model_base": 32},
    "kimi_k2": EXPERTS,  # transformers runs it as deepseek_v3
}
GROUPS = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 10}
GROUPED_FAMILIES = {
    "llama": {"attention_bias": True, "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}},
    "mistral": {"sliding_window": 7, "num_key_value_heads": 6},
    "qwen2": {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": {"rope_parameters": YARN},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "norm_topk_prob": True}
    | {"mlp_only_layers": [0]},
}
FAMILIES = [*LATENT_FAMILIES, *GROUPED_FAMILIES]


def write_checkpoint(folder, kind="dense", **config_overrides):
    if kind in GROUPED_FAMILIES:
        return _write(folder, COMMON | GROUPS | {"model_type": kind} | GROUPED_FAMILIES[kind] | config_overrides)
    settings = COMMON | DENSE | (KINDS | LATENT_FAMILIES)[kind] | config_overrides
    folder = _write(folder, {"num_key_value_heads": settings["num_attention_heads"]} | settings)
    if kind == "kimi_k2":
        edit_json(folder / "config.json", model_type=kind)
    return folder


def write_llama(folder, dtype=torch.float32, **config_overrides):
    return _write(folder, COMMON | {"model_type": "llama", "num_key_value_heads": 1} | config_overrides, dtype)


def _write(folder, settings, dtype=torch.float32):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
        model = transformers.AutoModelForCausalLM.from_config(config)
        # Large enough that a wrong mask, scale or bias shows in the logits.
        for name, tensor in sorted(model.state_dict().items()):
            if name.endswith("norm.weight"):
                tensor.uniform_(0.5, 1.5)
            else:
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
    """As Llama 2's: with byte fallback, a BOS and a leading space. Truncation is left on."""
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
    stamps = tuple(path.stat().st_mtime_ns for path in sorted(Path(folder).iterdir()))
    return _load_oracle(str(folder), stamps)


@functools.lru_cache(maxsize=16)
def _load_oracle(folder, stamps):
    settings, options = json.loads(Path(folder, "config.json").read_text()), {}
    if settings["model_type"] == "kimi_k2":
        options["config"] = transformers.AutoConfig.for_model(**settings | {"model_type": "deepseek_v3"})
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, dtype=torch.float32, attn_implementation="sdpa", **options)


def layer_masks(config, length, visible=None):
    """For each layer, [H or 1, T, T] bool: `visible`, by default causal, within the layer's window."""
    distance = torch.arange(length)[:, None] - torch.arange(length)
    seen = (distance >= 0 if visible is None else torch.as_tensor(visible).bool()).reshape(-1, length, length)
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [seen & (distance < window) if window and kind == "sliding_attention" else seen for kind in kinds]


@torch.no_grad()
def oracle_logprobs(folder, token_ids, visible=None, positions=None):
    """[T, vocabulary] from transformers in fp32. visible is [T, T] or [H, T, T], and positions [T]."""
    model, ids = load_oracle(folder), torch.as_tensor(token_ids).long()[None]
    positions = torch.arange(ids.shape[1]) if positions is None else torch.as_tensor(positions).long()

    def impose(mask, layer, args, kwargs):
        return args, kwargs | {"attention_mask": mask[None]}

    hooks = []
    has_own_window = model.config.model_type in GROUPED_FAMILIES
    if visible is not None or (getattr(model.config, "sliding_window", None) and not has_own_window):
        assert model.config.model_type != "deepseek_v32", "transformers' sparse attention takes no mask"
        for layer, mask in zip(model.model.layers, layer_masks(model.config, ids.shape[1], visible), strict=True):
            hooks.append(layer.register_forward_pre_hook(functools.partial(impose, mask), with_kwargs=True))
    try:
        return model(ids, position_ids=positions[None], use_cache=False).logits[0].log_softmax(dim=-1)
    finally:
        for hook in hooks:
            hook.remove()
