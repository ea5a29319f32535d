"""The least that a model must read and multiply for a workload. Weights that are zero count for nothing."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open

from latentserve.model.families.registry import read_model_spec
from latentserve.model.layers.kv_cache import token_bytes
from latentserve.model.sizes import sizes_of
from latentserve.service.bench.workloads import Workload


@dataclass(frozen=True)
class ModelWork:
    layer_weights: float  # that one token uses
    head_weights: float
    weight_bytes: float  # of each
    cache_bytes: int  # for each token

    @classmethod
    def read(cls, folder: Path, quantization: str | None, cache_itemsize: int) -> "ModelWork":
        spec, zeros = read_model_spec(folder), 0
        for path in () if any(spec.stored_bits) else folder.glob("*.safetensors"):
            with safe_open(path, "pt") as file:
                for name in (
                    name for name in file.offset_keys() if ".self_attn." in name
                ):  # where conversion puts them
                    zeros += int((file.get_tensor(name) == 0).sum())
        row = sum(token_bytes(spec, torch.uint8, int8=False)) * cache_itemsize
        sizes = sizes_of(spec)
        return cls(
            sizes.active - zeros, spec.vocab_size * spec.hidden_size, sizes.bytes(quantization) / sizes.total, row
        )

    def per_token(self, workload: Workload) -> tuple[float, float]:
        """Bytes, and operations in products with weights, for each token of the workload's rate."""
        all_bytes = (self.layer_weights + self.head_weights) * self.weight_bytes
        if workload.judged_by == "prefill":
            return (all_bytes + workload.context * self.cache_bytes) / workload.prompt, 2 * self.layer_weights
        moved = all_bytes / workload.streams + (workload.context - workload.output / 2) * self.cache_bytes
        tokens_run = 1 + workload.prompt / workload.output if workload.judged_by == "whole" else 1
        return moved, 2 * (self.layer_weights * tokens_run + self.head_weights)
