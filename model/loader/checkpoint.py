"""The weight source for a checkpoint's folder: safetensors or pickles, quantised or not, or a GGUF file's links."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.blocks import Blocks
from latentserve.kernels.progress import tracked
from latentserve.model.digest import digest_of, file_digest
from latentserve.model.errors import ModelError
from latentserve.model.families.registry import read_model_spec
from latentserve.model.loader import gguf
from latentserve.model.pipeline import SINGLE_PROCESS, ModelPart, PipelineGroup
from latentserve.model.quantization.checkpoints import assemble_weights
from latentserve.model.quantization.config import read_quantization
from latentserve.model.spec import ModelSpec
from latentserve.model.weights.files import (
    FLOATS,
    ChangeGuard,
    FileTensor,
    check_finite,
    open_weights,
    read_weight_map,
    weight_files,
)
from latentserve.model.weights.source import StoredTensor, Values, WeightSource, dequantized, unpacked

EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"


class Checkpoint(WeightSource):
    """A folder's weights or, under pipeline parallelism, the files of it that hold one stage's part.

    It notes which tensors are read, so that `finish` can refuse any that the model did not ask for.
    """

    def __init__(
        self,
        folder: Path,
        spec: ModelSpec | None = None,
        part: ModelPart | None = None,
        peers: PipelineGroup = SINGLE_PROCESS,
        *,
        update: bool = False,
    ) -> None:
        """`update` marks a weight update, as from a trainer. Its values must be finite, and no digest is cached."""
        self.change_guard = ChangeGuard(folder)
        self.folder = folder
        self.spec = spec or read_model_spec(folder)
        self.part = part or ModelPart.whole(self.spec)
        self.peers = peers
        self.update = update
        self.quantized = self.spec.stored_bits.keeps_codes
        self.stored: Mapping[str, StoredTensor]
        quantization = read_quantization(folder)
        if quantization and quantization.method == "gguf":
            self.paths, tensors = gguf.open_folder(folder, len(self.spec.layers))
            self.stored = self.spec.naming.apply(tensors)
        else:
            self.paths = files_for_part(self.spec, self.part, folder)
            in_files = self._open_files()
            self.stored = assemble_weights(quantization, in_files) if quantization else in_files
        self.unread = {name for name in self.stored if self.part.holds(self.spec, name)}

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    @cached_property
    def file_digests(self) -> dict[str, str]:
        """The digest of each of this stage's files, by its name."""
        paths = tracked(self.paths, "Hashing the weights")
        return {path.name: file_digest(path, remember=not self.update) for path in paths}

    @cached_property
    def digest(self) -> str:
        """A digest of the files of every stage, which is the same as one process's."""
        digests: dict[str, str] = {}
        for stage, files in enumerate(self.peers.gather(self.file_digests)):
            for name, digest in files.items():
                if digests.setdefault(name, digest) != digest:
                    raise ModelError(f"Stage {stage} has other weights in {name}. Give every stage the same model.")
        return digest_of(digests[name] for name in sorted(digests))

    def values(self, name: str, *shape: int, index: int | None = None) -> Values:
        if name not in self.stored:
            raise ModelError(f"The weights in {self.folder} lack {name}, which config.json calls for.")
        self.unread.discard(name)
        stored = self.stored[name]
        if stored.shape != shape:
            raise ModelError(f"{name} has shape {list(stored.shape)}, but config.json calls for {list(shape)}.")
        values = stored.read(index)
        if isinstance(values, Tensor) and values.dtype not in FLOATS:
            raise ModelError(f"{name} is stored as {values.dtype}, and no quantization_config says how to read that.")
        if self.update:
            values = unpacked(values)
            check_finite(values.scales if isinstance(values, Blocks) else values, f"{self.folder}: {name}")
        return values

    def finish(self) -> None:
        """Refuse a tensor that nothing read, as it belongs to a feature that would otherwise be left out in silence."""
        self.change_guard.check()
        # transformers declares a multi-token prediction layer by default, so a real one must also have its `eh_proj`.
        declared = [f"model.layers.{index}." for index in self.spec.naming.mtp_layers]
        mtp_prefixes = tuple(prefix for prefix in declared if f"{prefix}eh_proj.weight" in self.stored)
        for name in sorted(self.unread):
            if not name.startswith(mtp_prefixes) and not self._is_zero_bias(name):
                raise ModelError(f"The weights in {self.folder} hold {name}, which config.json does not call for.")

    def _is_zero_bias(self, name: str) -> bool:
        """Return whether a tensor is an all-zero bias, which AutoGPTQ saves for a module that has none."""
        return self.quantized and name.endswith(".bias") and not dequantized(self.stored[name].read()).any()

    def _open_files(self) -> Mapping[str, StoredTensor]:
        tensors: dict[str, FileTensor] = {}
        for path in self.paths:
            shard = self.spec.naming.apply(open_weights(path, may_change=self.update))
            if repeated := shard.keys() & tensors.keys():
                problem = f"{path} holds {min(repeated)}, and so does another shard"
                raise ModelError(f"{problem}. They are not of one checkpoint.")
            tensors |= shard
        return _with_outputs_first(tensors) if self.spec.naming.experts_may_be_transposed else tensors


def files_for_part(spec: ModelSpec, part: ModelPart, folder: Path) -> list[Path]:
    """Return the files that hold a part's tensors. The last part also gets unused files, so that all are hashed."""
    paths = weight_files(folder)
    weight_map = spec.naming.apply(read_weight_map(folder))
    if not weight_map:
        return paths
    needed = {file for name, file in weight_map.items() if part.holds(spec, name)}
    needed_by_any = set(weight_map.values())
    return [path for path in paths if path.name in needed or (part.has_lm_head and path.name not in needed_by_any)]


class _TransposedStack(NamedTuple):
    """A stack of matrices, or of their scales, that is read with its last two axes swapped."""

    stored: FileTensor

    @property
    def shape(self) -> tuple[int, ...]:
        count, rows, columns = self.stored.shape
        return count, columns, rows

    @property
    def dtype(self) -> torch.dtype:
        return self.stored.dtype

    def read(self, index: int | None = None) -> Tensor:
        return self.stored.read(index).mT.contiguous()


def _with_outputs_first(tensors: Mapping[str, FileTensor]) -> dict[str, StoredTensor]:
    """Return the same tensors, with every stack of experts as [experts, outputs, inputs].

    Qwen3-VL's mixtures were published as [experts, inputs, outputs]. transformers now saves them the other way round
    under the same names, so only the shapes tell the two apart.
    """
    modules = [name.removesuffix("gate_up_proj") for name in tensors if name.endswith(".experts.gate_up_proj")]
    transposed = [module for module in modules if _has_inputs_first(tensors, module)]
    prefixes = tuple(module + stack for module in transposed for stack in ("gate_up_proj", "down_proj"))
    return {
        name: _TransposedStack(tensor) if name.startswith(prefixes) and len(tensor.shape) == 3 else tensor
        for name, tensor in tensors.items()
    }


def _has_inputs_first(tensors: Mapping[str, FileTensor], module: str) -> bool:
    """Return whether `down_proj` is [experts, width, hidden] and `gate_up_proj` is [experts, hidden, 2 * width]."""
    down = tensors.get(f"{module}down_proj")
    if down is None or len(down.shape) != 3:
        return False
    count, width, hidden_size = down.shape
    return tensors[f"{module}gate_up_proj"].shape == (count, hidden_size, 2 * width)
