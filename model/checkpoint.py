"""Weights by name, one tensor at a time: from safetensors files, or made up."""

import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from latentserve.kernels.operands import Matrix, Norm
from latentserve.model.fields import Fields, ModelError

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


class Weights(ABC):
    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def tensor(self, name: str, *shape: int, index: int | None = None) -> Tensor:
        """A tensor that must have this shape, in its stored type. With `index`, only that entry of its first axis."""

    def matrix(self, name: str, outputs: int, inputs: int, *, bias: bool = False) -> Matrix:
        values = self.tensor(f"{name}.weight", outputs, inputs)
        return Matrix(values, self.tensor(f"{name}.bias", outputs) if bias else None)

    def norm(self, name: str, width: int, eps: float, device: torch.device, *, bias: bool = False) -> Norm:
        def vector(part: str) -> Tensor:
            return self.tensor(f"{name}.{part}", width).to(device, torch.float32)

        return Norm(vector("weight"), eps, vector("bias") if bias else None)


class Checkpoint(Weights):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files: dict[str, Path] = {}
        for path in weight_files(folder):
            if not path.is_file():
                raise ModelError(f"{folder} lacks {path.name}. Download it; weights are read only from safetensors.")
            with _opened(path) as file:
                self.files |= dict.fromkeys(file.keys(), path)
        self.unread = set(self.files)

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def tensor(self, name: str, *shape: int, index: int | None = None) -> Tensor:
        if name not in self.files:
            raise ModelError(f"The weights in {self.folder} lack {name}, which config.json calls for.")
        self.unread.discard(name)
        # Mapped pages count as the process's memory until the file is closed, so each tensor gets its own mapping.
        with _opened(self.files[name]) as file:
            stored = file.get_slice(name)
            if stored.get_dtype() not in ("BF16", "F16", "F32"):
                raise ModelError(f"{name} is stored as {stored.get_dtype()}. Use bf16, fp16 or fp32 weights.")
            if tuple(stored.get_shape()) != shape:
                raise ModelError(f"{name} has shape {stored.get_shape()}, but config.json calls for {list(shape)}.")
            return (file.get_tensor(name) if index is None else stored[index]).clone()

    def refuse_unread(self, num_layers: int) -> None:
        """A weight that nothing asked for belongs to a feature that would otherwise be left out in silence."""
        for name in sorted(self.unread):
            layer = re.match(r"model\.layers\.(\d+)\.", name)
            predicts_further_tokens = layer and int(layer[1]) >= num_layers
            if not predicts_further_tokens and not name.endswith("rotary_emb.inv_freq"):
                raise ModelError(f"The weights in {self.folder} hold {name}, which config.json does not call for.")


class DummyWeights(Weights):
    """Random bf16 weights, seeded by their names, at sizes that keep activations near 1."""

    def __contains__(self, name: str) -> bool:
        return False

    def tensor(self, name: str, *shape: int, index: int | None = None) -> Tensor:
        if name.endswith("norm.weight"):
            return torch.ones(shape)
        generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {index}".encode()))
        limit = (3 / shape[-1]) ** 0.5
        values = torch.empty(shape if index is None else shape[1:], dtype=torch.bfloat16)
        return values.uniform_(-limit, limit, generator=generator)


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold a folder's weights."""
    if (folder / WEIGHTS_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [folder / WEIGHTS_FILE]
    index = Fields.read(folder / INDEX_FILE)
    names = index.section("weight_map").values.values()
    if not names or any(not isinstance(name, str) or Path(name).name != name for name in names):
        raise index.refusal("weight_map", "must give each weight the name of a file in the same folder")
    return [folder / name for name in sorted(set(names))]


def joined(*parts: Matrix, gated: bool = False) -> Matrix:
    """Matrices that share an input, as one with all their outputs."""
    values = torch.cat([part.values for part in parts])
    if all(part.bias is None for part in parts):
        return Matrix(values, None, gated)
    biases = [torch.zeros(len(part.values)) if part.bias is None else part.bias.float() for part in parts]
    return Matrix(values, torch.cat(biases), gated)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ModelError(f"Cannot read {path} as safetensors ({error}). Download it again.") from error
