"""The weight specs that only a vision tower has."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.backend import Backend
from latentserve.kernels.operands import Matrix
from latentserve.kernels.ops import Weight
from latentserve.model.weights.source import WeightSource
from latentserve.model.weights.specs import TensorShapes, WeightSpec


@dataclass(frozen=True)
class PatchEmbeddingSpec(WeightSpec[Weight]):
    """The patch embedding, as a GEMM over a patch's rows of RGB pixels. Neither it nor its input is rounded.

    A checkpoint has its inputs as [P * P * 3], as a convolution's [3, P, P], or as [3, frames, P, P] for video.
    """

    module: str
    outputs: int
    input_shape: tuple[int, ...]
    has_bias: bool

    @property
    def tensors(self) -> TensorShapes:
        bias: TensorShapes = {f"{self.module}.bias": (self.outputs,)} if self.has_bias else {}
        return {f"{self.module}.weight": (self.outputs, *self.input_shape)} | bias

    def load(self, source: WeightSource, backend: Backend) -> Weight:
        weight = source.tensor(f"{self.module}.weight", self.outputs, *self.input_shape)
        if weight.ndim == 5:  # every frame of a still picture is the same
            weight = sum(weight.float().unbind(2), torch.zeros(()))
        if weight.ndim == 4:
            weight = weight.permute(0, 2, 3, 1).flatten(1)
        bias = source.tensor(f"{self.module}.bias", self.outputs).float() if self.has_bias else None
        return backend.pack(Matrix(weight.contiguous(), bias), exact=True)


@dataclass(frozen=True)
class PositionEmbeddingSpec(WeightSpec[Tensor]):
    """A table of position embeddings, or a stack of them, as [rows, C]. No GEMM reads it, so it is not packed."""

    name: str
    shape: tuple[int, ...]

    @property
    def tensors(self) -> TensorShapes:
        return {self.name: self.shape}

    def load(self, source: WeightSource, backend: Backend) -> Tensor:
        return source.tensor(self.name, *self.shape).flatten(0, -2).to(backend.device)


@dataclass(frozen=True)
class TransposedLinearSpec(WeightSpec[Weight]):
    """A matrix that is stored as [inputs, outputs]."""

    name: str
    outputs: int
    inputs: int

    @property
    def tensors(self) -> TensorShapes:
        return {self.name: (self.inputs, self.outputs)}

    def load(self, source: WeightSource, backend: Backend) -> Weight:
        return backend.pack_sensitive(Matrix(source.tensor(self.name, self.inputs, self.outputs).T.contiguous()))


class Bounds(NamedTuple):
    """What a clipped projection clamps its inputs and its outputs to."""

    input_min: float = -math.inf
    input_max: float = math.inf
    output_min: float = -math.inf
    output_max: float = math.inf


@dataclass(frozen=True)
class BoundsSpec(WeightSpec[Bounds]):
    """A module's `Bounds`. As in transformers and llama.cpp, one that is not stored is infinite."""

    module: str

    @property
    def tensors(self) -> TensorShapes:
        return {f"{self.module}.{bound}": () for bound in Bounds._fields}

    def load(self, source: WeightSource, backend: Backend) -> Bounds:
        names = zip(Bounds._fields, self.tensors, strict=True)
        return Bounds(**{bound: float(source.tensor(name)) for bound, name in names if name in source})
