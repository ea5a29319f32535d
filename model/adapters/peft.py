"""A LoRA adapter as peft saves it: pairs of factors, and perhaps some whole tensors."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from latentserve.model.config import Config
from latentserve.model.digest import digest_of, file_digest
from latentserve.model.errors import ModelError
from latentserve.model.loader.fetch import ADAPTER_FILE
from latentserve.model.spec import Naming
from latentserve.model.weights.files import FLOATS, ChangeGuard, check_finite, open_weights
from latentserve.model.weights.source import WeightSource
from latentserve.model.weights.specs import Stack

WEIGHT_FILES = "adapter_model.safetensors", "adapter_model.bin"
PREFIX = "base_model.model."
FACTORS = {"linear": ("lora_A.weight", "lora_B.weight"), "embed": ("lora_embedding_A", "lora_embedding_B")}
# Settings that this honours, that only shape training, or whose effect shows in which tensors there are.
HARMLESS = {
    *("peft_type", "peft_version", "task_type", "base_model_name_or_path", "revision", "auto_mapping"),
    *("inference_mode", "r", "lora_alpha", "use_rslora", "alpha_pattern", "rank_pattern", "lora_dropout", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("init_lora_weights", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
    "target_parameters",
}
BASE_KEEPING_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base model's weights
MAX_RANK = 2048


class Pair(NamedTuple):
    """The change `up @ down`. A stack's have one more axis before these."""

    down: Tensor  # [R, C]
    up: Tensor  # [N, R]


class Saved:
    def __init__(self, folder: Path, naming: Naming, is_own: Callable[[str], bool]) -> None:
        """Tensors that are not its own are another part's."""
        self.unchanged, self.config = ChangeGuard(folder), Config.read(folder / ADAPTER_FILE)
        self.config.choice("peft_type", "LORA")
        self.config.choice("task_type", "CAUSAL_LM")
        self.config.choice("init_lora_weights", *BASE_KEEPING_STARTS)
        for name in sorted(self.config.values.keys() - HARMLESS):
            if self.config.get(name):
                raise self.config.refusal(name, "latentserve lacks that peft setting. Merge the adapter, and give that")
        self.path = next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), folder / WEIGHT_FILES[0])
        saved = {name.removeprefix(PREFIX): one for name, one in open_weights(self.path, may_change=True).items()}
        # peft may save a layer's base weight beside its factors.
        self.names = naming.applied({re.sub(r"\.base_layer(?!.*lora_)", "", name): name for name in saved})
        self.stored = {ours: saved[theirs] for ours, theirs in self.names.items()}
        if not self.stored:
            raise ModelError(f"{self.path} holds no tensors. Gather a sharded model's weights before you save them.")
        self.unread = set(filter(is_own, self.stored))
        scaling = [self.config.get(name) for name in ("lora_alpha", "alpha_pattern", "use_rslora")]
        self.digest = digest_of([file_digest(self.path, passing=True), scaling, self._crosses_stacks])

    def pair(self, module: str, outputs: int, inputs: int, kernel: str = "linear") -> Pair | None:
        """With its scale. An embedding's inputs are the vocabulary."""
        if f"{module}.{FACTORS[kernel][0]}" not in self.stored:
            return None
        return self._pair(module, kernel, outputs, inputs)

    def stacked(self, need: Stack) -> Pair | None:
        """From peft's `target_parameters`, which wraps the experts' module once for each of its two tensors."""
        sizes = len(need.parts) * need.outputs, need.inputs
        for module in (need.at, f"{need.at}.base_layer"):
            first, second = (self.stored.get(f"{module}.{name}") for name in FACTORS["linear"])
            if first and second and (found := (second.shape[0], first.shape[-1])) in (sizes, sizes[::-1]):
                down, up = self._pair(module, "linear", *found, need.count, need.stacked)
                down, up = down.unflatten(0, (need.count, -1)), up.unflatten(1, (-1, need.count)).movedim(2, 0)
                if found != sizes or (sizes[0] == sizes[1] and self._crosses_stacks and not need.transposed):
                    down, up = up.mT, down.mT
                return Pair(down, need.in_order(up.mT).mT)
        return None

    def wholes(self, base: Callable[[], WeightSource]) -> dict[str, Tensor]:
        """Tensors that take the place of the base's."""
        return {
            name: self._read(name, *self.stored[name].shape) for name in sorted(self.unread) if ".lora_" not in name
        }

    def finish(self) -> None:
        self.unchanged.check()
        for name in sorted(self.unread):
            raise self.misfit(name)

    def misfit(self, name: str) -> ModelError:
        return ModelError(f"{self.path} holds {name}, which fits no weight of the served model.")

    @property
    def _crosses_stacks(self) -> bool:
        """Before 0.19, peft took the outputs of an expert's matrix for its inputs."""
        return [*map(int, re.findall(r"\d+", str(self.config.get("peft_version", ""))))] < [0, 19]

    def _pair(
        self, module: str, kernel: str, outputs: int, inputs: int, count: int = 1, tensor: str = "weight"
    ) -> Pair:
        first, second = (f"{module}.{name}" for name in FACTORS[kernel])
        target = self.names[first].removesuffix(f".{FACTORS[kernel][0]}").removesuffix(".base_layer")
        targets = target, f"{target}.{tensor}"
        rank, shape = self._setting(targets, "r", "rank_pattern"), self.stored[first].shape
        if shape[:1] != (rank * count,):
            raise ModelError(
                f"{self.path}: {first} has shape {list(shape)}, but {ADAPTER_FILE} gives it rank {rank:g}."
            )
        if rank > MAX_RANK:
            raise ModelError(f"{self.path}: {first} has rank {rank:g}, and the limit is {MAX_RANK}.")
        alpha = self._setting(targets, "lora_alpha", "alpha_pattern")
        scale = alpha / (math.sqrt(rank) if self.config.flag("use_rslora") else rank)
        return Pair(self._read(first, shape[0], inputs).float(), self._read(second, outputs, shape[0]).float() * scale)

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

    def _setting(self, targets: tuple[str, ...], general: str, by_pattern: str) -> float:
        """For a module, or a tensor of it. Both default to 8 in peft."""
        patterns = self.config.section(by_pattern)
        try:
            fitting = [key for key in patterns.values for one in targets if re.fullmatch(rf"(.*\.)?({key})", one)]
        except re.error as error:
            raise self.config.refusal(by_pattern, f"has a key that is no pattern ({error})") from error
        return patterns.number(fitting[0]) if fitting else self.config.number(general, 8)
