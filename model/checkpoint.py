"""Weights by name, one tensor at a time: from a checkpoint's files, or made up."""

import math
import re
import zlib
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.operands import Matrix, Norm
from latentserve.model.adapter import Adapter
from latentserve.model.digest import digest_of, file_digest
from latentserve.model.fields import ModelError
from latentserve.model.weight_files import WeightFile, open_weights, weight_files

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Weights(ABC):
    @property
    def digest(self) -> str:
        """Of all the values."""
        return "dummy"

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def tensor(self, name: str, *shape: int, index: int | None = None) -> Tensor:
        """A tensor that must have this shape, in its stored type, or in fp32 if that is fp8.

        With `index`, only that entry of its first axis.
        """

    def matrix(self, name: str, outputs: int, inputs: int, *, bias: bool = False) -> Matrix:
        """To be quantised. If that is already done, it may have no columns: use `tensor` to look at values."""
        values = self.tensor(f"{name}.weight", outputs, inputs)
        return Matrix(values, self.tensor(f"{name}.bias", outputs) if bias else None)

    def norm(self, name: str, width: int, eps: float, device: torch.device, *, bias: bool = False) -> Norm:
        def vector(part: str) -> Tensor:
            return self.tensor(f"{name}.{part}", width).to(device, torch.float32)

        return Norm(vector("weight"), eps, vector("bias") if bias else None)


class Checkpoint(Weights):
    def __init__(
        self,
        folder: Path,
        fp8_block: tuple[int, int] | None = None,
        adapter: Adapter | None = None,
        passing: bool = False,
    ) -> None:
        """A `passing` folder, such as one step of a trainer's, leaves nothing of its own in the cache folder."""
        self.folder, self.fp8_block, self.adapter, self.passing = folder, fp8_block, adapter, passing
        self.files: dict[str, WeightFile] = {}
        for file in map(open_weights, weight_files(folder)):
            self.files |= dict.fromkeys(file.names, file)
        self.unread = set(self.files)

    def __contains__(self, name: str) -> bool:
        return name in self.files or bool(
            self.adapter and name == HEAD and any(map(self.adapter.changes, (HEAD, EMBEDDING)))
        )

    @cached_property
    def digest(self) -> str:
        files = [file_digest(path, passing=self.passing) for path in weight_files(self.folder)]
        return digest_of([*files, *([self.adapter.digest] if self.adapter else [])])

    def tensor(self, name: str, *shape: int, index: int | None = None) -> Tensor:
        if not self.adapter:
            return self._own(name, shape, index)
        untied = name == HEAD and name not in self.files  # an adapter changes the head and the embedding apart
        return self.adapter.merged(name, self._own(EMBEDDING if untied else name, shape, index))

    def _own(self, name: str, shape: tuple[int, ...], index: int | None) -> Tensor:
        stored = self._stored(name, shape, index)
        if stored.dtype == torch.float8_e4m3fn and self.fp8_block and stored.ndim == 2:
            rows, columns = self.fp8_block
            grid = *shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // columns)
            values, scales = stored.float(), self._stored(f"{name}_scale_inv", grid, index).float()
            for band, own in zip(values.split(rows), scales, strict=True):
                band *= own.repeat_interleave(columns)[: shape[-1]]
            return values
        if stored.dtype not in FLOATS:
            raise ModelError(f"{name} is stored as {stored.dtype}. Use bf16, fp16, fp32, or fp8 with block scales.")
        return stored.clone()

    def _stored(self, name: str, shape: tuple[int, ...], index: int | None) -> Tensor:
        if name not in self.files:
            raise ModelError(f"The weights in {self.folder} lack {name}, which config.json calls for.")
        self.unread.discard(name)
        stored = self.files[name].mapped(name)
        if stored.shape != shape:
            raise ModelError(f"{name} has shape {list(stored.shape)}, but config.json calls for {list(shape)}.")
        return stored if index is None else stored[index]

    def refuse_unread(self, num_layers: int) -> None:
        """A weight that nothing asked for belongs to a feature that would otherwise be left out in silence."""
        if self.adapter:
            self.adapter.refuse_unread()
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
        shape = shape if index is None else shape[1:]
        # Raw bits and one product are the same on every processor, and torch's distributions are not.
        bits = np.random.PCG64(zlib.crc32(f"{name} {index}".encode())).random_raw(-(-math.prod(shape) // 8))
        steps = torch.from_numpy(bits.view(np.int8)[: math.prod(shape)]).view(shape)
        return steps.bfloat16().add_(0.5).mul_(math.sqrt(3 / shape[-1]) / 128)


def joined(*parts: Matrix, gated: bool = False) -> Matrix:
    """Matrices that share an input, as one with all their outputs."""
    values = torch.cat([part.values for part in parts])
    if all(part.bias is None for part in parts):
        return Matrix(values, None, gated)
    biases = [torch.zeros(len(part.values)) if part.bias is None else part.bias.float() for part in parts]
    return Matrix(values, torch.cat(biases), gated)
