"""Checking that this machine gives the same bits as the release did.

Tiny models answer fixed requests, and a digest of the tokens and logprobs is compared with that in `model/release.py`.
"""

import json
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from latentserve.kernels.backend import get_backend
from latentserve.model.digest import digest_of
from latentserve.model.families.registry import read_model_spec
from latentserve.model.load import load
from latentserve.model.release import DIGESTS
from latentserve.model.weights.files import WEIGHTS_FILE
from latentserve.model.weights.source import DummySource
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.request import Completion, Request, Sampling

COMMON = {
    "vocab_size": 200,
    "hidden_size": 72,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
}
MLA = {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "kv_lora_rank": 40,
    "v_head_dim": 18,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 16,
}
GQA = {"num_key_value_heads": 2}
MOE = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 24,
    "full_attention_interval": 2,
    "num_experts": 1,
    "shared_expert_intermediate_size": 1,
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "rope_theta": 1000.0}
CONFIGS = {
    "dense": COMMON | MLA | {"q_lora_rank": None, "first_k_dense_replace": 2, "rope_parameters": YARN},
    "experts": COMMON | MLA | MOE | {"q_lora_rank": 24, "first_k_dense_replace": 1, "moe_intermediate_size": 24},
    "grouped": COMMON | GQA | {"model_type": "qwen3", "head_dim": 20},
    "hybrid": COMMON | DELTA_NET | GQA | {"model_type": "qwen3_next", "head_dim": 24, "mlp_only_layers": [0, 1]},
}
PROMPT = [(7 * index * index + index) % 199 for index in range(400)]  # long enough to span several splits of the keys
SAMPLED = Sampling(0.9, top_p=0.9, top_k=100, min_p=0.01, seed=1, repetition_penalty=1.1, frequency_penalty=0.2)


@dataclass(frozen=True)
class Agreement:
    """One model's digest on this machine, beside the release's."""

    case: str
    digest: str
    release: str

    @property
    def passed(self) -> bool:
        return self.digest == self.release


class _RecordingSource(DummySource):
    """Dummy weights that are kept as they are asked for, so that they can be saved."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}

    def values(self, name: str, *shape: int, index: int | None = None) -> Tensor:
        return self.tensors.setdefault(name, super().values(name, *shape, index=index))


def write_model(kind: str, folder: Path) -> None:
    """Write a checkpoint of one of `CONFIGS`, with dummy weights that are the same on every machine."""
    (folder / "config.json").write_text(json.dumps(CONFIGS[kind]))
    spec = read_model_spec(folder)
    weights = _RecordingSource()
    load(spec, weights, get_backend("reference"))
    for name, weight in weights.tensors.items():
        if name.endswith("norm.weight") and "linear_attn" not in name:
            weight -= spec.norm_offset  # a gain of 1, as in the other kinds
    save_file(weights.tensors, folder / WEIGHTS_FILE, {"format": "pt"})


def answers(folder: Path, quantization: str | None, threads: int, stages: int = 1) -> list[Completion]:
    """Return a greedy completion and a sampled one. A quantised model has an int8 KV cache too."""
    engine = Engine.load(
        str(folder),
        attention_backend="cpu",
        quantization=quantization,
        kv_cache_dtype="int8" if quantization else "auto",
        kv_cache_tokens=1024,
        threads=threads,
        pipeline_parallel_size=stages,
    )
    greedy = Request(PROMPT, 12, ignore_eos=True, top_logprobs=2, prompt_logprobs=1)
    sampled = Request(PROMPT[:9], 24, SAMPLED, ignore_eos=True)
    return engine.generate([greedy, sampled])


def agreements(
    quantization: str | None, threads: int, stages: int = 1, kinds: Iterable[str] = CONFIGS
) -> Iterator[Agreement]:
    for kind in kinds:
        with tempfile.TemporaryDirectory() as folder:
            write_model(kind, Path(folder))
            completions = answers(Path(folder), quantization, threads, stages)
        tokens = [(completion.prompt_scores, completion.tokens) for completion in completions]
        case = f"{kind}, {quantization or 'bfloat16'}"
        yield Agreement(case, digest_of([json.dumps(tokens)])[:16], DIGESTS.get(case, "none"))
