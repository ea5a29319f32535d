"""Reading a LoRA adapter as peft saves it: a pair of factors for each module, and perhaps some whole tensors."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.model.config import Config
from latentserve.model.digest import digest_of, file_digest
from latentserve.model.errors import ModelError
from latentserve.model.loader.convert import cache_rows, llama_kv_heads, query_rows
from latentserve.model.loader.fetch import ADAPTER_FILE
from latentserve.model.spec import ModelSpec, TensorNaming
from latentserve.model.weights.files import FLOATS, ChangeGuard, check_finite, open_weights
from latentserve.model.weights.source import WeightSource
from latentserve.model.weights.specs import ExpertStackSpec

WEIGHT_FILES = "adapter_model.safetensors", "adapter_model.bin"
PREFIX = "base_model.model."
FACTOR_NAMES = {"linear": ("lora_A.weight", "lora_B.weight"), "embed": ("lora_embedding_A", "lora_embedding_B")}
# These settings are honoured, or affect only training or which tensors are saved. Any other is refused if it is set.
KNOWN_SETTINGS = {
    *("peft_type", "peft_version", "task_type", "base_model_name_or_path", "revision", "auto_mapping"),
    *("inference_mode", "r", "lora_alpha", "use_rslora", "alpha_pattern", "rank_pattern", "lora_dropout", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("init_lora_weights", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
    "target_parameters",
}
SUPPORTED_INITS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base model's weights
PEFT_DEFAULT = 8  # of both `r` and `lora_alpha`
MAX_RANK = 2048

logger = logging.getLogger("latentserve")


class LoRAPair(NamedTuple):
    """The change `up @ down` to a matrix [N, C]. For a stack of matrices, each factor has one more leading axis."""

    down: Tensor  # [rank, C]: lora_A
    up: Tensor  # [N, rank]: lora_B, with the adapter's scale


def merge_pairs(pairs: Sequence[LoRAPair | None], outputs: Sequence[int]) -> LoRAPair | None:
    """Join the pairs of modules that share an input, and have this many outputs each. The ranks add up."""
    if not any(pairs):
        return None
    ups = (pair.up if pair else torch.zeros(count, 0) for pair, count in zip(pairs, outputs, strict=True))
    return LoRAPair(torch.cat([pair.down for pair in pairs if pair]), torch.block_diag(*ups))


class PeftAdapter:
    """An open peft folder. It notes which tensors are read, so that `finish` can refuse any that fit no weight."""

    def __init__(self, folder: Path, naming: TensorNaming, on_this_stage: Callable[[str], bool]) -> None:
        """`on_this_stage` says, by a tensor's name, whether this pipeline stage must read it."""
        self.change_guard = ChangeGuard(folder)
        self.config = _read_config(folder)
        self.path = next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), folder / WEIGHT_FILES[0])
        in_file = open_weights(self.path, may_change=True)
        saved = {name.removeprefix(PREFIX): tensor for name, tensor in in_file.items()}
        # peft may save a module's base weight beside its factors, under `base_layer`.
        self.saved_names = naming.apply({re.sub(r"\.base_layer(?!.*lora_)", "", name): name for name in saved})
        self.stored = {name: saved[saved_name] for name, saved_name in self.saved_names.items()}
        if not self.stored:
            raise ModelError(f"{self.path} holds no tensors. Gather a sharded model's weights before you save them.")
        if skipped := [name for name in saved.keys() - self.saved_names.values() if ".lora_" in name]:
            advice = "To adapt a vision tower, merge the adapter into the model"
            logger.warning(
                "%s: %d factors are not applied, such as %s. %s.", folder, len(skipped), min(skipped), advice
            )
        self.unread = set(filter(on_this_stage, self.stored))
        scaling = [self.config.get(name) for name in ("lora_alpha", "alpha_pattern", "use_rslora")]
        self.digest = digest_of([file_digest(self.path, remember=False), scaling, self._transposes_experts])

    def pair(self, module: str, outputs: int, inputs: int, op: str = "linear") -> LoRAPair | None:
        """Return a module's factors, if the adapter has any. An embedding's inputs are the vocabulary."""
        if f"{module}.{FACTOR_NAMES[op][0]}" not in self.stored:
            return None
        return self._read_pair(module, op, outputs, inputs)

    def stacked_pair(self, spec: ExpertStackSpec) -> LoRAPair | None:
        """Return the factors of a stack of experts, if the adapter names it in `target_parameters`.

        peft wraps the experts' module once for each of its two tensors, so only the shapes say which wrapper is which.
        """
        expected = len(spec.parts) * spec.outputs, spec.inputs
        for module in (spec.prefix, f"{spec.prefix}.base_layer"):
            lora_a, lora_b = (self.stored.get(f"{module}.{name}") for name in FACTOR_NAMES["linear"])
            if not lora_a or not lora_b:
                continue
            found = lora_b.shape[0], lora_a.shape[-1]
            if found not in (expected, expected[::-1]):
                continue
            down, up = self._read_pair(module, "linear", *found, spec.count, spec.stacked_name)
            down = down.unflatten(0, (spec.count, -1))
            up = up.unflatten(1, (-1, spec.count)).movedim(2, 0)
            is_square = expected[0] == expected[1]
            if found != expected or (is_square and self._transposes_experts and not spec.transposed):
                down, up = up.mT, down.mT
            return LoRAPair(down, spec.deinterleave(up.mT).mT)
        return None

    def whole_tensors(self, base: Callable[[], WeightSource]) -> dict[str, Tensor]:
        """Return the tensors that take the place of the base model's."""
        names = (name for name in sorted(self.unread) if ".lora_" not in name)
        return {name: self._read(name, *self.stored[name].shape) for name in names}

    def finish(self) -> None:
        """Check that the files did not change, and that every tensor of this stage was used."""
        self.change_guard.check()
        if self.unread:
            raise self.unknown_tensor_error(min(self.unread))

    def unknown_tensor_error(self, name: str) -> ModelError:
        return ModelError(f"{self.path} holds {name}, which fits no weight of the served model.")

    @property
    def _transposes_experts(self) -> bool:
        """Whether peft was older than 0.19, and so took the outputs of an expert's matrix for its inputs."""
        version = re.findall(r"\d+", str(self.config.get("peft_version", "")))
        return list(map(int, version)) < [0, 19]

    def _read_pair(
        self, module: str, op: str, outputs: int, inputs: int, count: int = 1, parameter: str = "weight"
    ) -> LoRAPair:
        """Read and scale the factors of one matrix or, with their ranks side by side, of `count` experts."""
        a_suffix, b_suffix = FACTOR_NAMES[op]
        a_name = f"{module}.{a_suffix}"
        saved_module = self.saved_names[a_name].removesuffix(f".{a_suffix}").removesuffix(".base_layer")
        targets = saved_module, f"{saved_module}.{parameter}"
        rank = self._setting(targets, "r", "rank_pattern")
        shape = self.stored[a_name].shape
        if shape[:1] != (rank * count,):
            problem = f"{a_name} has shape {list(shape)}, but {ADAPTER_FILE} gives it rank {rank:g}"
            raise ModelError(f"{self.path}: {problem}.")
        if rank > MAX_RANK:
            raise ModelError(f"{self.path}: {a_name} has rank {rank:g}, and the limit is {MAX_RANK}.")
        alpha = self._setting(targets, "lora_alpha", "alpha_pattern")
        scale = alpha / (math.sqrt(rank) if self.config.flag("use_rslora") else rank)
        down = self._read(a_name, shape[0], inputs).float()
        up = self._read(f"{module}.{b_suffix}", outputs, shape[0]).float()
        return LoRAPair(down, up * scale)

    def _read(self, name: str, *shape: int) -> Tensor:
        if name not in self.stored:
            raise ModelError(f"{self.path} lacks {name}.")
        self.unread.discard(name)
        stored = self.stored[name]
        if stored.shape != shape:
            raise ModelError(f"{self.path}: {name} has shape {list(stored.shape)}, and the model needs {list(shape)}.")
        tensor = stored.read()
        if tensor.dtype not in FLOATS:
            raise ModelError(f"{self.path}: {name} is stored as {tensor.dtype}. Use bf16, fp16 or fp32.")
        check_finite(tensor, f"{self.path}: {name}")
        return tensor

    def _setting(self, targets: tuple[str, ...], general: str, by_pattern: str) -> float:
        """Return a module's rank or alpha: from the first matching pattern in `by_pattern`, or else from `general`."""
        patterns = self.config.section(by_pattern)
        try:
            matching = [key for key in patterns.values for name in targets if re.fullmatch(rf"(.*\.)?({key})", name)]
        except re.error as error:
            raise self.config.error(by_pattern, f"has a key that is no pattern ({error})") from error
        return patterns.number(matching[0]) if matching else self.config.number(general, PEFT_DEFAULT)


# For each module of a converted model's MLA, the Llama's modules that it was made from.
LLAMA_MODULES = {"q_proj": ("q_proj",), "kv_a_proj_with_mqa": ("k_proj", "v_proj"), "kv_b_proj": ()}


class PeftAdapterForLlama(PeftAdapter):
    """An adapter for the Llama that the served model was converted from. Its rows move as the weights' rows did."""

    def __init__(self, folder: Path, spec: ModelSpec, on_this_stage: Callable[[str], bool]) -> None:
        super().__init__(folder, spec.naming, on_this_stage)
        self.spec = spec
        head_dim = spec.shape.value_width
        kv_width = llama_kv_heads(spec.shape) * head_dim
        self.llama_outputs = {"q_proj": spec.shape.heads * head_dim, "k_proj": kv_width, "v_proj": kv_width}

    def pair(self, module: str, outputs: int, inputs: int, op: str = "linear") -> LoRAPair | None:
        prefix, _, name = module.rpartition(".")
        if name not in LLAMA_MODULES or op != "linear":
            return super().pair(module, outputs, inputs, op)
        sizes = [self.llama_outputs[llama_name] for llama_name in LLAMA_MODULES[name]]
        pairs = []
        for llama_name, size in zip(LLAMA_MODULES[name], sizes, strict=True):
            pairs.append(super().pair(f"{prefix}.{llama_name}", size, inputs))
        merged = merge_pairs(pairs, sizes)
        return LoRAPair(merged.down, self._to_mla(merged.up.split(sizes))) if merged else None

    def whole_tensors(self, base: Callable[[], WeightSource]) -> dict[str, Tensor]:
        """Return the replaced tensors, with the Llama's q, k and v moved to their rows in MLA's matrices."""
        tensors = super().whole_tensors(base)
        prefixes = {name.rsplit(".", 2)[0] for name in tensors if name.split(".")[-2] in self.llama_outputs}
        for prefix in prefixes:
            for mla_name, llama_names in LLAMA_MODULES.items():
                rows = []
                is_replaced = []
                for llama_name in llama_names:
                    name = f"{prefix}.{llama_name}.weight"
                    shape = self.llama_outputs[llama_name], self.spec.hidden_size
                    given = tensors.pop(name, None) is not None
                    rows.append(self._read(name, *shape).float() if given else torch.zeros(shape))
                    is_replaced.append(torch.full(shape, float(given)))
                if any(mask.any() for mask in is_replaced):
                    target = f"{prefix}.{mla_name}.weight"
                    moved = self._to_mla(rows)
                    original = base().tensor(target, *moved.shape).float()
                    tensors[target] = moved.where(self._to_mla(is_replaced) != 0, original)
        return tensors

    def _to_mla(self, rows: Sequence[Tensor]) -> Tensor:
        """Move the rows of q, or those of k and v, as the conversion does."""
        return query_rows(self.spec.shape, *rows) if len(rows) == 1 else cache_rows(self.spec.shape, *rows)


def _read_config(folder: Path) -> Config:
    config = Config.read(folder / ADAPTER_FILE)
    config.expect("peft_type", "LORA")
    config.expect("task_type", "CAUSAL_LM")
    config.expect("init_lora_weights", *SUPPORTED_INITS)
    for name in sorted(config.values.keys() - KNOWN_SETTINGS):
        if config.get(name):
            raise config.error(name, "latentserve lacks that peft setting. Merge the adapter, and give that")
    return config
