"""Weight specs: plain data that says which checkpoint tensors a weight is made from, and how.

A layer asks a `WeightScope` for each of its weights by spec. The same specs load a model, size it before its download,
calibrate it, and tell a LoRA adapter's loader where each module's rows have gone.
"""

import functools
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from latentserve.kernels.backend import Backend
from latentserve.kernels.blocks import Blocks
from latentserve.kernels.operands import Gate, Matrix, Norm
from latentserve.kernels.ops import Ops, Weight
from latentserve.model.errors import ModelError
from latentserve.model.weights.formats import requantize_int8
from latentserve.model.weights.source import Values, WeightSource, dequantized, select_rows

MAX_FLOAT16_GAIN = 2.0**13  # a norm whose every weight is larger expects inputs too small for float16

W = TypeVar("W", covariant=True)
TensorShapes: TypeAlias = dict[str, tuple[int, ...]]
# How far a backend may quantise a matrix: as far as it is asked to, to int8 at most, or not at all.
Precision: TypeAlias = Literal["any", "8 bits", "exact"]

logger = logging.getLogger("latentserve")


class WeightSpec(ABC, Generic[W]):
    """The recipe for one weight of type W. Specs are hashable, and equal ones share their weight."""

    @property
    @abstractmethod
    def tensors(self) -> TensorShapes:
        """The names and shapes of the checkpoint tensors that the weight is made from."""

    @abstractmethod
    def load(self, source: WeightSource, backend: Backend) -> W:
        """Read the tensors, and return the weight as the backend's ops take it."""


LoadedWeights: TypeAlias = dict[WeightSpec[Any], Any]


class MatrixSpec(WeightSpec[Weight]):
    """A GEMM's matrix, or a stack of them. Calibration can quantise it before the backend packs it."""

    count: int | None  # the matrices in a stack
    gate: Gate | None  # if the outputs are gates and then up-projections, the activation that the GEMM fuses
    precision: Precision = "any"

    @property
    @abstractmethod
    def name(self) -> str:
        """A name that no other weight of the model has. The int4 archive stores the weight under it."""

    @abstractmethod
    def values(self, source: WeightSource) -> Iterator[Values]:
        """Yield each matrix [N, C], reading it only when it is asked for."""

    @abstractmethod
    def bias(self, source: WeightSource) -> Tensor | None: ...


class Rows(NamedTuple):
    """One projection's output rows in a checkpoint: a whole linear module, or part of a fused one like `qkv_proj`."""

    module: str
    outputs: int
    has_bias: bool = False
    start: int = 0  # where the rows begin within each group
    fused_outputs: int | None = None  # all the outputs of a fused module
    groups: int = 1  # a fused module's rows are in this many groups, and each holds an equal share of every projection

    @property
    def module_outputs(self) -> int:
        return self.fused_outputs or self.outputs

    def read(self, source: WeightSource, tensor: str, *inputs: int) -> Values:
        """Read these rows of the module's "weight" or "bias"."""
        return self.select(source.values(f"{self.module}.{tensor}", self.module_outputs, *inputs))

    def select(self, whole: Values) -> Values:
        """Take these rows from a tensor that has all the module's outputs."""
        within_group = slice(self.start, self.start + self.outputs // self.groups)
        if self.groups == 1:
            return select_rows(whole, within_group)
        indices = torch.arange(whole.shape[0]).view(self.groups, -1)[:, within_group]
        return select_rows(whole, indices.flatten())


@dataclass(frozen=True)
class LinearSpec(MatrixSpec):
    """One linear module, or several that share an input and are merged into one matrix."""

    parts: tuple[Rows, ...]
    inputs: int
    gate: Gate | None = None
    precision: Precision = "any"
    groups: int = 1  # as in `merge_rows`
    count = None

    @property
    def name(self) -> str:
        return f"{self.parts[0].module} from {self.parts[0].start}"

    @property
    def tensors(self) -> TensorShapes:
        weights = {f"{part.module}.weight": (part.module_outputs, self.inputs) for part in self.parts}
        return weights | {f"{part.module}.bias": (part.module_outputs,) for part in self.parts if part.has_bias}

    def values(self, source: WeightSource) -> Iterator[Values]:
        yield merge_rows([part.read(source, "weight", self.inputs) for part in self.parts], self.groups)

    def bias(self, source: WeightSource) -> Tensor | None:
        if not any(part.has_bias for part in self.parts):
            return None
        biases = [
            dequantized(part.read(source, "bias")).float() if part.has_bias else torch.zeros(part.outputs)
            for part in self.parts
        ]
        return dequantized(merge_rows(biases, self.groups))

    def load(self, source: WeightSource, backend: Backend) -> Weight:
        """Return a packed matrix or, if the parts are quantised differently, an `UnmergedLinear`."""
        matrices = [_for_packing(part.read(source, "weight", self.inputs), source, backend) for part in self.parts]
        if self.gate or _can_merge(matrices):
            return self._pack(merge_rows(matrices, self.groups), source, backend)
        weights = (
            replace(self, parts=(part,))._pack(matrix, source, backend)
            for part, matrix in zip(self.parts, matrices, strict=True)
        )
        return UnmergedLinear(tuple(weights), tuple(part.outputs for part in self.parts), self.groups)

    def _pack(self, values: Values, source: WeightSource, backend: Backend) -> Weight:
        bias = self.bias(source)
        gated = self.gate or False
        if not isinstance(values, Tensor) and self.precision != "exact":
            return _stack_packer(backend, values)([values], None, gated=gated, bias=bias)
        matrix = Matrix(dequantized(values), bias, gated)
        # What the makers of a quantised checkpoint left in 16 bits is taken to be sensitive.
        if self.precision == "8 bits" or (self.precision == "any" and source.quantized):
            return backend.pack_sensitive(matrix)
        return backend.pack(matrix, exact=self.precision == "exact")


@dataclass(frozen=True)
class ExpertStackSpec(MatrixSpec):
    """A matrix for each expert. A checkpoint has either one tensor for them all, or modules for each expert."""

    prefix: str  # the name of the experts' module
    stacked_name: str  # the name of the one tensor, such as "gate_up_proj"
    parts: tuple[str, ...]  # the names of one expert's modules, such as "gate_proj" and "up_proj"
    count: int
    outputs: int  # of each part
    inputs: int
    gate: Gate | None = None
    has_bias: bool = False
    transposed: bool = False  # the one tensor is [experts, inputs, outputs], with the parts' outputs interleaved

    @property
    def name(self) -> str:
        return f"{self.prefix}.{self.stacked_name}"

    @property
    def tensors(self) -> TensorShapes:
        rows = len(self.parts) * self.outputs
        shapes: TensorShapes = {}
        shapes[self.name] = (self.count, self.inputs, rows) if self.transposed else (self.count, rows, self.inputs)
        if self.has_bias:
            shapes[f"{self.name}_bias"] = self.count, rows
        return shapes

    def values(self, source: WeightSource) -> Iterator[Values]:
        shape = self.tensors[self.name]
        for expert in range(self.count):
            if self.name not in source:
                names = (f"{self.prefix}.{expert}.{part}.weight" for part in self.parts)
                yield merge_rows([source.values(name, self.outputs, self.inputs) for name in names])
            elif self.transposed:
                yield self.deinterleave(source.tensor(self.name, *shape, index=expert)).mT.contiguous()
            else:
                yield source.values(self.name, *shape, index=expert)

    def bias(self, source: WeightSource) -> Tensor | None:
        name = f"{self.name}_bias"
        return self.deinterleave(source.tensor(name, *self.tensors[name])) if self.has_bias else None

    def load(self, source: WeightSource, backend: Backend) -> Weight:
        matrices = (_for_packing(values, source, backend) for values in self.values(source))
        first = next(matrices)
        alike = chain([first], (self._check_same_form(first, matrix) for matrix in matrices))
        return _stack_packer(backend, first)(alike, self.count, gated=self.gate or False, bias=self.bias(source))

    def deinterleave(self, outputs: Tensor) -> Tensor:
        """Reorder the last axis so that the parts follow one another, if this stack interleaves them."""
        if not self.transposed:
            return outputs
        return outputs.unflatten(-1, (-1, len(self.parts))).mT.flatten(-2)

    def _check_same_form(self, first: Values, other: Values) -> Values:
        if getattr(first, "form", None) != getattr(other, "form", None):
            advice = "Use another release of the model."
            raise ModelError(f"The experts in {self.prefix} are not all quantised alike. {advice}")
        return other


@dataclass(frozen=True)
class VectorSpec(WeightSpec[Tensor]):
    """The fp32 vector (stored + offset) * factor. With no name, `stored` is all zeros."""

    name: str | None
    width: int
    offset: float = 0.0
    factor: float = 1.0

    @property
    def tensors(self) -> TensorShapes:
        return {self.name: (self.width,)} if self.name else {}

    def load(self, source: WeightSource, backend: Backend) -> Tensor:
        stored = source.tensor(self.name, self.width).float() if self.name else torch.zeros(self.width)
        return ((stored + self.offset) * self.factor).to(backend.device)


@dataclass(frozen=True)
class ScalarSpec(WeightSpec[float]):
    """A tensor of one element, as a Python number."""

    name: str

    @property
    def tensors(self) -> TensorShapes:
        return {self.name: (1,)}

    def load(self, source: WeightSource, backend: Backend) -> float:
        return float(source.tensor(self.name, 1))


@dataclass(frozen=True)
class NormSpec(WeightSpec[Norm]):
    """An RMSNorm or, with a bias, a LayerNorm."""

    weight: VectorSpec
    eps: float
    bias: VectorSpec | None = None

    @property
    def tensors(self) -> TensorShapes:
        return self.weight.tensors | (self.bias.tensors if self.bias else {})

    def load(self, source: WeightSource, backend: Backend) -> Norm:
        weight = self.weight.load(source, backend)
        if backend.dtype == torch.float16 and weight.min() > MAX_FLOAT16_GAIN:
            problem = f"What {self.weight.name} norms underflows in float16, as a converted model's latent does."
            raise ModelError(f"{problem} Use --dtype bfloat16 or float32.")
        return Norm(weight, self.eps, self.bias.load(source, backend) if self.bias else None)


@dataclass(frozen=True, eq=False)
class UnmergedLinear:
    """The weight of a `LinearSpec` whose parts cannot be merged, as in a GGUF file that gives each its own type."""

    weights: tuple[Weight, ...]
    outputs: tuple[int, ...]
    groups: int  # as in `merge_rows`


def merged_linear(ops: Ops, x: Tensor, weight: Weight, norm: Norm | None, out: Tensor | None = None) -> Tensor:
    """Run `ops.linear` on a weight that may be an `UnmergedLinear`. x [T, C] -> [T, N]. `out` must be contiguous."""
    if not isinstance(weight, UnmergedLinear):
        return ops.linear(x, weight, norm=norm, out=out)
    if out is None:
        out = ops.empty(len(x), sum(weight.outputs))
    widths = [outputs // weight.groups for outputs in weight.outputs]
    by_group = out.view(-1, sum(widths))
    for part, width, end in zip(weight.weights, widths, accumulate(widths), strict=True):
        columns = by_group[:, end - width : end]
        if weight.groups == 1:
            ops.linear(x, part, norm=norm, out=columns)
        else:
            ops.scale(ops.linear(x, part, norm=norm).view(-1, width), out=columns)  # a strided copy
    return out


def merge_rows(parts: Sequence[Any], groups: int = 1) -> Values:
    """Join tensors or matrices by their outputs: each part's first group, then each part's second, and so on."""
    if len(parts) == 1:
        return parts[0]
    if not _can_merge(parts):
        if all(isinstance(part, Tensor) or part.form.fp8 for part in parts):
            parts = [dequantized(part) for part in parts]
        else:
            _warn_requantized()
            parts = [requantize_int8(dequantized(part)) for part in parts]
    merged = torch.cat(list(parts)) if isinstance(parts[0], Tensor) else parts[0].joined(parts[1:])
    if groups == 1:
        return merged
    rows_by_part = torch.arange(merged.shape[0]).split([part.shape[0] for part in parts])
    order = torch.cat([rows.view(groups, -1) for rows in rows_by_part], dim=1)
    return select_rows(merged, order.flatten())


def _can_merge(parts: Sequence[Values]) -> bool:
    first = parts[0]
    if isinstance(first, Tensor):
        return all(isinstance(part, Tensor) for part in parts)
    return all(map(first.joins, parts[1:]))


def _stack_packer(backend: Backend, values: Values) -> Callable[..., Weight]:
    """Return the backend's method that packs matrices of this kind."""
    if isinstance(values, Tensor):
        return backend.pack_stack
    return backend.pack_blocks if isinstance(values, Blocks) else backend.pack_file_blocks


def _for_packing(values: Values, source: WeightSource, backend: Backend) -> Values:
    """Dequantise FP8 for a backend that will quantise it again. Other formats keep their codes."""
    return dequantized(values) if backend.quantization and not source.quantized else values


@functools.cache
def _warn_requantized() -> None:
    logger.warning("Some gates are not quantised as their up-projections are, so both are held in int8.")
