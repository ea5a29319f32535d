"""Tiny encoders that transformers writes, with sentence-transformers' files, and the results that it gives."""

import json

import tokenizers
import torch
import transformers
from tokenizers import processors

from tests.model.checkpoints import _trained_tokenizer, load_oracle, write_checkpoint

MEAN = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}
SIZES = {
    "vocab_size": 320,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
}
FRAMES = {
    "bert": ("<s> $A </s>", "<s> $A </s> $B:1 </s>:1"),
    "xlm-roberta": ("<s> $A </s>", "<s> $A </s> </s> $B </s>"),
    "qwen3": ("$A </s>", "$A $B </s>"),
}
TEXTS = ["Paris", "", "The river that runs through the city is the Seine. " * 9, "a <|endoftext|> b", "É ü 北京"]


def write_encoder(folder, kind, pooling=None, **settings):
    """Write an embedding model or, without `pooling`, a reranker."""
    auto = transformers.AutoModel if pooling else transformers.AutoModelForSequenceClassification
    if kind == "qwen3":
        model = load_oracle(write_checkpoint(folder / "whole", kind, **settings)).model
    else:
        defaults = {"max_position_embeddings": 400, "pad_token_id": 0, "num_labels": 1, "initializer_range": 0.15}
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            model = auto.from_config(transformers.AutoConfig.for_model(kind, **SIZES | defaults | settings))
            for tensor in filter(lambda parameter: parameter.ndim == 1, model.parameters()):
                tensor += 0.2 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer.from_str(_trained_tokenizer())
    tokenizer.post_processor = processors.TemplateProcessing(*FRAMES[kind], [("<s>", 1), ("</s>", 2)])
    tokenizer.save(str(folder / "tokenizer.json"))
    if pooling:
        paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
        modules = [{"type": f"sentence_transformers.models.{name}", "path": path} for name, path in paths.items()]
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    return folder


def encoded(folder, *texts, longest=None):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    if longest:
        tokenizer.enable_truncation(longest)
    return tokenizer.encode(*texts)


@torch.no_grad()
def oracle_rows(folder, text):
    model = transformers.AutoModel.from_pretrained(folder)
    return model(torch.tensor([encoded(folder, text).ids])).last_hidden_state[0]


@torch.no_grad()
def oracle_score(folder, query, document, longest=None):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    pair = encoded(folder, query, document, longest=longest)
    return float(model(torch.tensor([pair.ids]), token_type_ids=torch.tensor([pair.type_ids])).logits.sigmoid())
