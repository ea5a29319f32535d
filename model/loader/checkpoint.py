"""A folder of weights as transformers saves them, or the files of it that hold one part of the model."""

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
from latentserve.model.loader.gguf import open_folder
from latentserve.model.pipeline import SINGLE_PROCESS, ModelPart, PipelineGroup
from latentserve.model.quantization.checkpoints import gathered
from latentserve.model.quantization.config import read_quantization
from latentserve.model.spec import ModelSpec
from latentserve.model.weights.files import (
    FLOATS,
    ChangeGuard,
    FileTensor,
    check_finite,
    open_weights,
    shard_names,
    weight_files,
)
from latentserve.model.weights.source import Values, WeightSource, dequantized

GATE_UP, DOWN = "gate_up_proj", "down_proj"


class Transposed(NamedTuple):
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


def with_outputs_first(tensors: Mapping[str, FileTensor]) -> dict[str, FileTensor | Transposed]:
    """The same tensors, with every stack of experts as [experts, outputs, inputs]."""
    modules = [name.removesuffix(GATE_UP) for name in tensors if name.endswith(f".experts.{GATE_UP}")]
    swapped = [module for module in modules if _has_inputs_first(tensors, module)]
    prefixes = tuple(module + stack for module in swapped for stack in (GATE_UP, DOWN))
    return {
        name: Transposed(tensor) if name.startswith(prefixes) and len(tensor.shape) == 3 else tensor
        for name, tensor in tensors.items()
    }


def _has_inputs_first(tensors: Mapping[str, FileTensor], module: str) -> bool:
    """Whether `down_proj` is [experts, width, hidden] and `gate_up_proj` is [experts, hidden, 2 * width]."""
    down = tensors.get(module + DOWN)
    if down is None or len(down.shape) != 3:
        return False
    count, width, hidden = down.shape
    return tensors[module + GATE_UP].shape == (count, hidden, 2 * width)


EMBEDDING, LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Checkpoint(WeightSource):
    def __init__(
        self,
        folder: Path,
        spec: ModelSpec | None = None,
        part: ModelPart | None = None,
        peers: PipelineGroup = SINGLE_PROCESS,
        *,
        update: bool = False,
    ) -> None:
        """An `update`, such as one step of a trainer's, must be finite, and leaves nothing in the cache folder."""
        self.folder, self.peers, self.update, self.unchanged = folder, peers, update, ChangeGuard(folder)
        self.spec, quantization = spec or read_model_spec(folder), read_quantization(folder)
        self.part, self.naming = part or ModelPart.whole(self.spec), self.spec.naming
        self.quantised = self.spec.stored_bits.keeps_codes
        if quantization and quantization.method == "gguf":
            self.paths, stored = open_folder(folder)
            self.stored = self.naming.apply(stored)
        else:
            self.paths = files_for_part(self.spec, self.part, folder)
            opened = self._open(self.paths)
            stored = dict(with_outputs_first(opened) if self.naming.experts_may_be_transposed else opened)
            self.stored = gathered(quantization, stored) if quantization else stored
        self.unread = {name for name in self.stored if self.part.holds(self.spec, name)}

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    @cached_property
    def file_digests(self) -> dict[str, str]:
        return {
            path.name: file_digest(path, remember=not self.update)
            for path in tracked(self.paths, "Hashing the weights")
        }

    @cached_property
    def digest(self) -> str:
        """Of every part's files."""
        known: dict[str, str] = {}
        for stage, files in enumerate(self.peers.gather(self.file_digests)):
            for name, digest in files.items():
                if known.setdefault(name, digest) != digest:
                    raise ModelError(f"Stage {stage} has other weights in {name}. Give every stage the same model.")
        return digest_of(known[name] for name in sorted(known))

    def values(self, name: str, *shape: int, index: int | None = None) -> Values:
        values = self._read(name, shape, index)
        if isinstance(values, Tensor) and values.dtype not in FLOATS:
            raise ModelError(f"{name} is stored as {values.dtype}, and no quantization_config says how to read that.")
        if self.update:
            check_finite(values.scales if isinstance(values, Blocks) else values, f"{self.folder}: {name}")
        return values

    def _open(self, paths: list[Path]) -> dict[str, FileTensor]:
        stored: dict[str, FileTensor] = {}
        for path in paths:
            tensors = self.naming.apply(open_weights(path, may_change=self.update))
            for name in sorted(tensors.keys() & stored.keys()):
                raise ModelError(f"{path} holds {name}, and so does another shard. They are not of one checkpoint.")
            stored |= tensors
        return stored

    def _read(self, name: str, shape: tuple[int, ...], index: int | None) -> Values:
        if name not in self.stored:
            raise ModelError(f"The weights in {self.folder} lack {name}, which config.json calls for.")
        self.unread.discard(name)
        if (stored := self.stored[name]).shape != shape:
            raise ModelError(f"{name} has shape {list(stored.shape)}, but config.json calls for {list(shape)}.")
        return stored.read(index)

    def finish(self) -> None:
        self.unchanged.check()
        # transformers declares such a layer by default, so one must also have the projection that only they do.
        predicting = [f"model.layers.{layer}." for layer in self.naming.mtp_layers]
        skipped = tuple(layer for layer in predicting if f"{layer}eh_proj.weight" in self.stored)
        # A weight that nothing asked for belongs to a feature that would otherwise be left out in silence.
        for name in sorted(self.unread):
            if not name.startswith(skipped) and not self._is_idle_bias(name):
                raise ModelError(f"The weights in {self.folder} hold {name}, which config.json does not call for.")

    def _is_idle_bias(self, name: str) -> bool:
        """AutoGPTQ gave every module one, of zeros."""
        return self.quantised and name.endswith(".bias") and not dequantized(self.stored[name].read()).any()


def files_for_part(spec: ModelSpec, part: ModelPart, folder: Path) -> list[Path]:
    """Those that hold a part's tensors. The last part also has any that no part needs, so that all are hashed."""
    paths, names = weight_files(folder), spec.naming.apply(shard_names(folder))
    own = {file for name, file in names.items() if part.holds(spec, name)}
    others = set(names.values()) - own
    return [path for path in paths if not names or path.name in own or (part.has_lm_head and path.name not in others)]
