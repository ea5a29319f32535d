"""The least that a model must read and multiply for a workload. Weights that are zero count for nothing."""

import re
from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open

from latentserve.model.config import ModelConfig
from latentserve.service.bench.workloads import Workload


@dataclass(frozen=True)
class ModelWork:
    layer_weights: float  # that one token uses
    head_weights: float
    weight_bytes: float  # of each
    cache_bytes: int  # for each token

    @classmethod
    def read(cls, folder: Path, weight_bytes: float, cache_itemsize: int) -> "ModelWork":
        config, weights = ModelConfig.read(folder), 0.0
        share = config.experts.top_k / config.experts.count if config.experts else 1
        for path in folder.glob("*.safetensors"):
            with safe_open(path, "pt") as file:
                for name in file.offset_keys():
                    if (layer := re.match(r"model\.layers\.(\d+)\.", name)) and int(layer[1]) < config.num_layers:
                        weights += int(file.get_tensor(name).bool().count_nonzero()) * (
                            share if ".experts." in name else 1
                        )
        row = config.cache_width * cache_itemsize
        return cls(weights, config.vocab_size * config.hidden_size, weight_bytes, row)

    def per_token(self, workload: Workload) -> tuple[float, float]:
        """Bytes, and operations in products with weights, for each token of the workload's rate."""
        all_bytes = (self.layer_weights + self.head_weights) * self.weight_bytes
        if workload.judged_by == "prefill":
            return (all_bytes + workload.context * self.cache_bytes) / workload.prompt, 2 * self.layer_weights
        moved = all_bytes / workload.streams + (workload.context - workload.output / 2) * self.cache_bytes
        tokens_run = 1 + workload.prompt / workload.output if workload.judged_by == "whole" else 1
        return moved, 2 * (self.layer_weights * tokens_run + self.head_weights)
