"""Tiny checkpoints with an MTP head, under the names that publishers use, and transformers' logits for the head."""

import json
import shutil
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from tests.model.checkpoints import edit_json, load_oracle, write_checkpoint

HIDDEN_SIZE = 48
PER_LAYER_FIELDS = ("layer_types", "mlp_layer_types", "indexer_types")
QWEN_NAMES = {
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "shared_head.norm": "mtp.norm",
}
# Two cycles of token ids. A text takes its tokens from each in turn, so none comes twice in `TEXT_LENGTH`.
CYCLES = (range(10, 58), range(58, 106))
TEXT_LENGTH = 96


class ModelWithHead:
    """A transformers model whose last layer plays the head's, with the four tensors that go around that layer.

    The formula is that of vLLM's `qwen3_5_mtp.py`, as transformers runs no Qwen's head.
    """

    def __init__(self, folder, kind, num_layers=2, **config):
        """Draw a model of one of the kinds in `kinds.py`, with `num_layers` before the head's."""
        self.is_qwen = kind.startswith("qwen")
        self.num_layers = num_layers
        if self.is_qwen:
            config["layer_types"] = ["linear_attention", "full_attention", "full_attention"]
        self.source = write_checkpoint(Path(folder), kind, num_hidden_layers=num_layers + 1, **config)
        self.model = load_oracle(self.source)
        generator = torch.Generator().manual_seed(1)
        self.tensors = {name: 0.5 + torch.rand(HIDDEN_SIZE, generator=generator) for name in QWEN_NAMES}
        self.tensors["eh_proj"] = torch.randn(HIDDEN_SIZE, 2 * HIDDEN_SIZE, generator=generator) / 10

    def hidden_states(self, ids):
        """Return the model's normed hidden states. ids [B, T] -> [B, T, C]."""
        seen = []
        decoder = self.model.get_decoder()
        with _hooked(decoder.layers[-1].register_forward_pre_hook(lambda _, args: seen.append(args[0]))):
            decoder(ids, use_cache=False)
        return decoder.norm(seen[0])

    def head_states(self, ids, previous):
        """Return the head's normed hidden states, from a text's second token on. ids [B, T], previous [B, T, C]."""
        decoder = self.model.get_decoder()
        joined = torch.cat([self._norm("enorm", decoder.embed_tokens(ids)), self._norm("hnorm", previous)], dim=-1)
        x = joined @ self.tensors["eh_proj"].T
        seen = []
        with (
            _hooked(decoder.layers[-1].register_forward_pre_hook(lambda _, args: (x, *args[1:]))),
            _hooked(decoder.norm.register_forward_pre_hook(lambda _, args: seen.append(args[0]))),
        ):
            decoder(ids, position_ids=torch.arange(1, ids.shape[1] + 1).expand_as(ids), use_cache=False)
        return self._norm("shared_head.norm", seen[0])

    @torch.no_grad()
    def head_logprobs(self, text, drafts=()):
        """Return the head's logprobs after a text, and after each of the draft tokens that it went on from."""
        ids = torch.tensor([[*text, *drafts]])
        previous = self.hidden_states(ids[:, : len(text) - 1])
        for end in range(len(text), ids.shape[1] + 1):
            previous = torch.cat([previous, self.head_states(ids[:, 1:end], previous)[:, -1:]], dim=1)
        return self.model.lm_head(previous[0, len(text) - 1 :]).log_softmax(dim=-1)

    def train(self, num_steps):
        """Train the model and its head on texts from `cycling_text`. The head also learns to go on from itself."""
        generator = torch.Generator().manual_seed(0)
        weights = [*self.model.parameters(), *(tensor.requires_grad_() for tensor in self.tensors.values())]
        optimizer = torch.optim.Adam(weights, lr=0.01)
        for _ in range(num_steps):
            starts = torch.randint(len(CYCLES[0]), (4, 2), generator=generator).tolist()
            ids = torch.tensor([cycling_text(*pair) for pair in starts])
            hidden = self.hidden_states(ids)
            once = self.head_states(ids[:, 1:-1], hidden[:, :-2])
            twice = self.head_states(ids[:, 2:-1], once[:, :-1])
            logits = self.model.lm_head(torch.cat([hidden[:, 1:-1], once, twice], dim=1))
            targets = torch.cat([ids[:, 2:], ids[:, 2:], ids[:, 3:]], dim=1)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()
            optimizer.step()
        self.model.save_pretrained(self.source)
        return self

    def save(self, folder):
        """Write the checkpoint as its publisher would, and return its folder."""
        folder = Path(shutil.copytree(self.source, folder))
        prefix = f"model.layers.{self.num_layers}."
        tensors = load_file(folder / "model.safetensors")
        if self.is_qwen:
            in_layer = (prefix, prefix.replace("model.", "model.language_model."))
            tensors = {_in_qwen_head(name, in_layer): tensor for name, tensor in tensors.items()}
            tensors |= {f"{QWEN_NAMES[name]}.weight": tensor.detach() for name, tensor in self.tensors.items()}
        else:
            tensors |= {f"{prefix}{name}.weight": tensor.detach() for name, tensor in self.tensors.items()}
            tensors[f"{prefix}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
            tensors[f"{prefix}shared_head.head.weight"] = self.model.lm_head.weight.detach().clone()
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

        whole = json.loads((folder / "config.json").read_text())
        config = whole.get("text_config", whole)
        config |= {name: config[name][: self.num_layers] for name in PER_LAYER_FIELDS if config.get(name)}
        config["num_hidden_layers"] = self.num_layers
        config["mtp_num_hidden_layers" if self.is_qwen else "num_nextn_predict_layers"] = 1
        edit_json(folder / "config.json", **whole)
        return folder

    def _norm(self, name, x):
        gain = self.tensors[name] + self.is_qwen
        eps = self.model.config.get_text_config().rms_norm_eps
        return x * (x.square().mean(dim=-1, keepdim=True) + eps).rsqrt() * gain


def cycling_text(first_start, second_start, length=TEXT_LENGTH):
    """Return a text in which a token follows from the one two before it, so the head needs the model's hidden state."""
    starts = (first_start, second_start)
    return [CYCLES[i % 2][(starts[i % 2] + i // 2) % len(CYCLES[0])] for i in range(length)]


def transformers_head(folder):
    """Return a function from a text to the logprobs that transformers' own `MtpModel` gives for its next token."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # It finds the head's tensors by this pattern, which has the layer number of the full-size model.
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{model.config.num_hidden_layers}.*"]
    return partial(_transformers_logprobs, model, MtpModel.from_pretrained(model))


@torch.no_grad()
def _transformers_logprobs(model, head, text):
    ids = torch.tensor([text])
    hidden = model(ids[:, :-1], output_hidden_states=True).hidden_states[-1]
    _, logits, _ = head(ids[:, 1:], hidden, None, torch.arange(1, len(text))[None], None)
    return logits[0, 0].log_softmax(dim=-1)


def _in_qwen_head(name, prefixes):
    return next((name.replace(prefix, "mtp.layers.0.") for prefix in prefixes if name.startswith(prefix)), name)


@contextmanager
def _hooked(handle):
    try:
        yield
    finally:
        handle.remove()
