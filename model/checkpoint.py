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
from latentserve.kernels.progress import tracked
from latentserve.model.adapter import Adapter
from latentserve.model.config import read_fp8_block
from latentserve.model.digest import digest_of, file_digest
from latentserve.model.fields import Fields, ModelError
from latentserve.model.unchanged import Unchanged
from latentserve.model.weight_files import FLOATS, Stored, check_finite, open_weights, weight_files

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
    def __init__(self, folder: Path, adapter: Adapter | None = None, *, update: bool = False) -> None:
        """An `update`, such as one step of a trainer's, must be finite, and leaves nothing in the cache folder."""
        self.folder, self.adapter, self.update, self.unchanged = folder, adapter, update, Unchanged(folder)
        self.config = Fields.read(folder / "config.json")
        self.fp8_block, self.paths = read_fp8_block(self.config), weight_files(folder)
        self.stored: dict[str, Stored] = {}
        for path in self.paths:
            tensors = open_weights(path, may_change=update)
            for name in sorted(tensors.keys() & self.stored.keys()):
                raise ModelError(f"{path} holds {name}, and so does another shard. They are not of one checkpoint.")
            self.stored |= tensors
        self.unread = set(self.stored)

    def __contains__(self, name: str) -> bool:
        return name in self.stored or bool(
            self.adapter and name == HEAD and any(map(self.adapter.changes, (HEAD, EMBEDDING)))
        )

    @cached_property
    def file_digests(self) -> list[str]:
        return [file_digest(path, passing=self.update) for path in tracked(self.paths, "Hashing the weights")]

    @property
    def digest(self) -> str:
        return digest_of([*self.file_digests, *([self.adapter.digest] if self.adapter else [])])

    def tensor(self, name: str, *shape: int, index: int | None = None) -> Tensor:
        # An adapter changes the head and the embedding apart.
        untied = self.adapter and name == HEAD and name not in self.stored
        values = self._widened(EMBEDDING if untied else name, shape, index)
        if self.update:
            check_finite(values, f"{self.folder}: {name}")
        return self.adapter.merged(name, values) if self.adapter else values

    def _widened(self, name: str, shape: tuple[int, ...], index: int | None) -> Tensor:
        values = self._read(name, shape, index)
        if values.dtype == torch.float8_e4m3fn and self.fp8_block and values.ndim == 2:
            rows, columns = self.fp8_block
            grid = *shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // columns)
            values = values.float()
            for band, own in zip(values.split(rows), self._scales(f"{name}_scale_inv", grid, index), strict=True):
                band *= own.repeat_interleave(columns)[: shape[-1]]
        if values.dtype not in FLOATS:
            raise ModelError(f"{name} is stored as {values.dtype}. Use bf16, fp16, fp32, or fp8 with block scales.")
        return values

    def _scales(self, name: str, shape: tuple[int, ...], index: int | None) -> Tensor:
        scales = self._read(name, shape, index)
        if scales.dtype in (torch.uint8, torch.float8_e8m0fnu):  # a byte stands for 2 ** (byte - 127)
            return scales.view(torch.float8_e8m0fnu).float()
        if scales.dtype not in FLOATS:
            raise ModelError(f"{name} is stored as {scales.dtype}. A scale is bf16, fp16, fp32, or a uint8 exponent.")
        return scales.float()

    def _read(self, name: str, shape: tuple[int, ...], index: int | None) -> Tensor:
        if name not in self.stored:
            raise ModelError(f"The weights in {self.folder} lack {name}, which config.json calls for.")
        self.unread.discard(name)
        if (stored := self.stored[name]).shape != shape:
            raise ModelError(f"{name} has shape {list(stored.shape)}, but config.json calls for {list(shape)}.")
        return stored.read(index)

    def finish(self) -> None:
        """Call this once all has been read, and before anything made from it is used or kept."""
        self.unchanged.check()
        if self.adapter:
            self.adapter.finish()
        first = self.config.integer("num_hidden_layers")
        declared = range(first, first + self.config.integer(_prediction_field(self.config), 0, least=0))
        # transformers declares one by default, so a layer must also have the projection that only such layers do.
        predicting = [layer for layer in declared if f"model.layers.{layer}.eh_proj.weight" in self.stored]
        # A weight that nothing asked for belongs to a feature that would otherwise be left out in silence.
        for name in sorted(self.unread):
            layer = re.match(r"model\.layers\.(\d+)\.", name)
            if not (layer and int(layer[1]) in predicting) and not name.endswith("rotary_emb.inv_freq"):
                raise ModelError(f"The weights in {self.folder} hold {name}, which config.json does not call for.")


def _prediction_field(config: Fields) -> str:
    """It counts the layers that predict further tokens, which are not run. transformers knows it by two names."""
    return "num_nextn_predict_layers" if "num_nextn_predict_layers" in config else "num_mtp_layers"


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
