"""A peft LoRA adapter, merged into a checkpoint's tensors as they are read."""

import math
import re
from pathlib import Path

import torch
from torch import Tensor

from latentserve.model.digest import digest_of, file_digest
from latentserve.model.fields import Fields, ModelError
from latentserve.model.sources.unchanged import Unchanged
from latentserve.model.sources.weight_files import FLOATS, check_finite, open_weights
from latentserve.model.spec import Naming

CONFIG_FILE, WEIGHT_FILES = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
PREFIX = "base_model.model."
# Settings that this honours, that only shape training, or whose effect shows in which tensors there are.
HARMLESS = {
    *("peft_type", "peft_version", "task_type", "base_model_name_or_path", "revision", "auto_mapping"),
    *("inference_mode", "r", "lora_alpha", "use_rslora", "alpha_pattern", "rank_pattern", "lora_dropout", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("init_lora_weights", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
}
BASE_KEEPING_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base model's weights
GRID_BITS, MAX_RANK = 21, 2048  # sums of so many products of such numbers are exact in float64


class Adapter:
    def __init__(self, folder: Path, naming: Naming) -> None:
        self.unchanged, self.config = Unchanged(folder), Fields.read(folder / CONFIG_FILE)
        self.config.choice("peft_type", "LORA")
        self.config.choice("task_type", "CAUSAL_LM")
        self.config.choice("init_lora_weights", *BASE_KEEPING_STARTS)
        for name in sorted(self.config.values.keys() - HARMLESS):
            if self.config.get(name):
                raise self.config.refusal(name, "latentserve lacks that peft setting. Merge the adapter, and give that")
        self.path = next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), folder / WEIGHT_FILES[0])
        # peft may save a layer's base weight beside its factors.
        saved = open_weights(self.path, may_change=True).items()
        self.stored = naming.applied(
            {name.removeprefix(PREFIX).replace(".base_layer.", "."): one for name, one in saved}
        )
        if not self.stored:
            raise ModelError(f"{self.path} holds no tensors. Gather a sharded model's weights before you save them.")
        self.unread = set(self.stored)
        scaling = [self.config.get(name) for name in ("lora_alpha", "alpha_pattern", "use_rslora")]
        self.digest = digest_of([file_digest(self.path, passing=True), scaling])

    def changes(self, name: str) -> bool:
        """Whether it replaces the tensor, or adds to it."""
        return name in self.stored or any(factor in self.stored for factor in _factor_names(name))

    def merged(self, name: str, base: Tensor) -> Tensor:
        if name in self.stored:
            base = self._read(name, *base.shape)
        for first, second in zip(*[iter(_factor_names(name))] * 2, strict=True):
            if first in self.stored and base.ndim == 2:
                outputs, inputs = base.mT.shape if "embedding" in first else base.shape
                rank = self._rank(name, first)
                change = _on_grid(self._read(second, outputs, rank)) @ _on_grid(self._read(first, rank, inputs))
                change = (change.mT if "embedding" in first else change).float().mul_(self._scale(name, rank))
                return change.add_(base).contiguous()
        return base

    def finish(self) -> None:
        self.unchanged.check()
        for name in sorted(self.unread):
            raise ModelError(f"{self.path} holds {name}, which fits no weight of the model that it is merged into.")

    def _read(self, name: str, *shape: int) -> Tensor:
        if name not in self.stored:
            raise ModelError(f"{self.path} lacks {name}.")
        self.unread.discard(name)
        if (stored := self.stored[name]).shape != shape:
            raise ModelError(f"{self.path}: {name} has shape {list(stored.shape)}, and the model needs {list(shape)}.")
        if (tensor := stored.read()).dtype not in FLOATS:
            raise ModelError(f"{self.path}: {name} is stored as {tensor.dtype}. Use bf16, fp16 or fp32.")
        check_finite(tensor, f"{self.path}: {name}")
        return tensor

    def _rank(self, name: str, factor: str) -> int:
        rank, shape = self._setting(name, "r", "rank_pattern"), self.stored[factor].shape
        if shape[:1] != (rank,):
            raise ModelError(
                f"{self.path}: {factor} has shape {list(shape)}, but {CONFIG_FILE} gives it rank {rank:g}."
            )
        if rank > MAX_RANK:
            raise ModelError(f"{self.path}: {factor} has rank {rank:g}, and the limit is {MAX_RANK}.")
        return int(rank)

    def _scale(self, name: str, rank: int) -> float:
        alpha = self._setting(name, "lora_alpha", "alpha_pattern")
        return alpha / (math.sqrt(rank) if self.config.flag("use_rslora") else rank)

    def _setting(self, name: str, general: str, by_pattern: str) -> float:
        """For one weight. Both default to 8 in peft."""
        patterns, module = self.config.section(by_pattern), name.removesuffix(".weight")
        try:
            own = next((key for key in patterns.values if re.fullmatch(rf"(.*\.)?({key})", module)), None)
        except re.error as error:
            raise self.config.refusal(by_pattern, f"has a key that is no pattern ({error})") from error
        return self.config.number(general, 8) if own is None else patterns.number(own)


def _factor_names(name: str) -> list[str]:
    module, _, part = name.rpartition(".")
    endings = "lora_A.weight", "lora_B.weight", "lora_embedding_A", "lora_embedding_B"
    return [f"{module}.{ending}" for ending in endings] if part == "weight" else []


def _on_grid(factor: Tensor) -> Tensor:
    """Whole multiples of one step, so that their product does not depend on the order of its sums."""
    step = math.ldexp(1, math.frexp(float(factor.abs().max()))[1] - GRID_BITS)
    return torch.round(factor.double() / step) * step
