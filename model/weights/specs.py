"""What a layer needs, as plain data: which of a source's tensors each weight is made from, and how.

A layer is first made with needs in the place of its weights. `needs_in` lists them, and `filled` puts weights there.
"""

import functools
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache
from itertools import accumulate, chain
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from latentserve.kernels.backend import Backend
from latentserve.kernels.blocks import Blocks
from latentserve.kernels.operands import Gate, Matrix, Norm
from latentserve.kernels.ops import Ops, Weight
from latentserve.model.errors import ModelError
from latentserve.model.layers.rope import RopeTables
from latentserve.model.quantization.formats import in_8_bits
from latentserve.model.spec import QueryGrowth, RopeSpec
from latentserve.model.weights.source import Values, WeightSource, dequantized, select_rows

logger = logging.getLogger("latentserve")


@dataclass(frozen=True, eq=False)
class Apart:
    weights: tuple[Weight, ...]
    outputs: tuple[int, ...]
    groups: int  # as in `fused`


def can_fuse(parts: Sequence[Values]) -> bool:
    first = parts[0]
    if isinstance(first, Blocks):
        return all(isinstance(part, Blocks) and first.joins(part) for part in parts[1:])
    return all(isinstance(part, Tensor) for part in parts)


def fused(parts: Sequence[Any], groups: int = 1) -> Values:
    """The outputs are each part's first group, then each part's second, and so on."""
    if len(parts) == 1:
        return parts[0]
    if not can_fuse(parts) and all(isinstance(part, Tensor) or part.form.fp8 for part in parts):
        parts = [dequantized(part) for part in parts]
    elif not can_fuse(parts):
        _say_rounded_again()
        parts = [in_8_bits(dequantized(part)) for part in parts]
    whole = parts[0].joined(parts[1:]) if isinstance(parts[0], Blocks) else torch.cat(list(parts))
    rows = torch.arange(whole.shape[0]).split([part.shape[0] for part in parts])
    return (
        whole if groups == 1 else select_rows(whole, torch.cat([own.view(groups, -1) for own in rows], dim=1).flatten())
    )


@functools.cache
def _say_rounded_again() -> None:
    logger.warning("Some gates are not quantised as their up-projections are, so both are held in int8.")


def project(backend: Ops, x: Tensor, weight: Weight, norm: Norm | None, out: Tensor | None = None) -> Tensor:
    """`Backend.linear` for a weight that may be `Apart`. x [T, C] -> [T, N], contiguous, as any `out` must be."""
    if not isinstance(weight, Apart):
        return backend.linear(x, weight, norm=norm, out=out)
    out = backend.empty(len(x), sum(weight.outputs)) if out is None else out
    widths = [outputs // weight.groups for outputs in weight.outputs]
    for own, width, end in zip(weight.weights, widths, accumulate(widths), strict=True):
        place = out.view(-1, sum(widths))[:, end - width : end]
        if weight.groups == 1:
            backend.linear(x, own, norm=norm, out=place)
        else:
            backend.scale(backend.linear(x, own, norm=norm).view(-1, width), out=place)
    return out


FLOAT16_GAIN = 2.0**13  # a norm whose every weight is larger expects inputs that float16 cannot hold

Shapes = dict[str, tuple[int, ...]]
Part = TypeVar("Part")


class Supply(NamedTuple):
    source: WeightSource
    backend: Backend
    ropes: RopeTables

    def to_pack(self, values: Values) -> Values:
        """FP8 is widened for a backend that quantises, unless the source keeps its codes."""
        return dequantized(values) if self.backend.quantization and not self.source.quantised else values


class Need(ABC):
    @property
    def tensors(self) -> Shapes:
        return {}

    @abstractmethod
    def load(self, supply: Supply) -> Any: ...


class Matrices(Need):
    """One matrix, or a stack of them. They can be rounded before a backend sees them."""

    count: int | None
    gate: Gate | None
    precision: Literal["any", "8 bits", "exact"] = "any"

    @property
    @abstractmethod
    def name(self) -> str:
        """No other weight of the model has it."""

    @abstractmethod
    def values(self, source: WeightSource) -> Iterator[Values]:
        """[N, C] each, read only as they are needed."""

    @abstractmethod
    def bias(self, source: WeightSource) -> Tensor | None: ...


class Rows(NamedTuple):
    """A linear module's outputs or, if it is fused and has so many `in_all`, some of them."""

    module: str
    outputs: int
    has_bias: bool = False
    first: int = 0
    in_all: int | None = None
    runs: int = 1  # the fused outputs are so many equal runs, and these are from `first` in each

    def of(self, source: WeightSource, part: str, *inputs: int) -> Values:
        return self.among(source.values(f"{self.module}.{part}", self.in_all or self.outputs, *inputs))

    def among(self, whole: Values) -> Values:
        own = slice(self.first, self.first + self.outputs // self.runs)
        return select_rows(
            whole, torch.arange(whole.shape[0]).view(self.runs, -1)[:, own].flatten() if self.runs > 1 else own
        )


@dataclass(frozen=True)
class Linear(Matrices):
    """Modules that share an input, as one matrix with all their outputs."""

    parts: tuple[Rows, ...]
    inputs: int
    gate: Gate | None = None
    precision: Literal["any", "8 bits", "exact"] = "any"
    groups: int = 1  # the outputs are each part's first group, then each part's second, and so on
    count = None

    @property
    def tensors(self) -> Shapes:
        weights = {f"{part.module}.weight": (part.in_all or part.outputs, self.inputs) for part in self.parts}
        return weights | {f"{part.module}.bias": (part.in_all or part.outputs,) for part in self.parts if part.has_bias}

    @property
    def name(self) -> str:
        return f"{self.parts[0].module} from {self.parts[0].first}"

    def values(self, source: WeightSource) -> Iterator[Values]:
        yield fused([part.of(source, "weight", self.inputs) for part in self.parts], self.groups)

    def bias(self, source: WeightSource) -> Tensor | None:
        if not any(part.has_bias for part in self.parts):
            return None
        each = [
            dequantized(one.of(source, "bias")).float() if one.has_bias else torch.zeros(one.outputs)
            for one in self.parts
        ]
        return dequantized(fused(each, self.groups))

    def load(self, supply: Supply) -> Weight:
        parts = [supply.to_pack(part.of(supply.source, "weight", self.inputs)) for part in self.parts]
        if self.gate or can_fuse(parts):
            return self._packed(supply, fused(parts, self.groups))
        alone = (replace(self, parts=(rows,))._packed(supply, own) for rows, own in zip(self.parts, parts, strict=True))
        return Apart(tuple(alone), tuple(rows.outputs for rows in self.parts), self.groups)

    def _packed(self, supply: Supply, values: Values) -> Weight:
        """What the makers of a quantised file left in 16 bits is taken to be sensitive."""
        backend, bias, gated = supply.backend, self.bias(supply.source), self.gate or False
        if isinstance(values, Blocks) and self.precision != "exact":
            return backend.pack_blocks([values], None, gated=gated, bias=bias)
        matrix = Matrix(dequantized(values), bias, gated)
        if self.precision == "8 bits" or (self.precision == "any" and supply.source.quantised):
            return backend.pack_sensitive(matrix)
        return backend.pack(matrix, exact=self.precision == "exact")


@dataclass(frozen=True)
class Stack(Matrices):
    """A matrix for each expert. A checkpoint has one tensor for them all, or one for each part of each."""

    at: str
    stacked: str
    parts: tuple[str, ...]
    count: int
    outputs: int  # of each part
    inputs: int
    gate: Gate | None = None
    has_bias: bool = False
    transposed: bool = False

    @property
    def name(self) -> str:
        return f"{self.at}.{self.stacked}"

    @property
    def tensors(self) -> Shapes:
        rows = len(self.parts) * self.outputs
        bias = {f"{self.name}_bias": (self.count, rows)} if self.has_bias else {}
        return {
            self.name: (self.count, self.inputs, rows) if self.transposed else (self.count, rows, self.inputs),
            **bias,
        }

    def values(self, source: WeightSource) -> Iterator[Values]:
        for expert in range(self.count):
            if self.name not in source:
                names = (f"{self.at}.{expert}.{part}.weight" for part in self.parts)
                yield fused([source.values(name, self.outputs, self.inputs) for name in names])
            elif self.transposed:
                yield self.in_order(source.tensor(self.name, *self.tensors[self.name], index=expert)).mT.contiguous()
            else:
                yield source.values(self.name, *self.tensors[self.name], index=expert)

    def bias(self, source: WeightSource) -> Tensor | None:
        name = f"{self.name}_bias"
        return self.in_order(source.tensor(name, *self.tensors[name])) if self.has_bias else None

    def load(self, supply: Supply) -> Weight:
        values = map(supply.to_pack, self.values(supply.source))
        first, gated, bias = next(values), self.gate or False, self.bias(supply.source)
        pack: Any = supply.backend.pack_blocks if isinstance(first, Blocks) else supply.backend.pack_stack
        return pack(chain([first], (self._like(first, own) for own in values)), self.count, gated=gated, bias=bias)

    def _like(self, first: Values, other: Values) -> Values:
        if getattr(first, "form", None) != getattr(other, "form", None):
            raise ModelError(f"The experts in {self.at} are not all quantised alike. Use another release of the model.")
        return other

    def in_order(self, outputs: Tensor) -> Tensor:
        """Along the last axis, from the parts in turn to one after the other."""
        return outputs.unflatten(-1, (-1, len(self.parts))).mT.flatten(-2) if self.transposed else outputs


@dataclass(frozen=True)
class Vector(Need):
    """In fp32. With no name, it is all `offset`."""

    name: str | None
    width: int
    offset: float = 0.0
    factor: float = 1.0

    @property
    def tensors(self) -> Shapes:
        return {self.name: (self.width,)} if self.name else {}

    def load(self, supply: Supply) -> Tensor:
        values = supply.source.tensor(self.name, self.width).float() if self.name else torch.zeros(self.width)
        return ((values + self.offset) * self.factor).to(supply.backend.device)


@dataclass(frozen=True)
class Number(Need):
    name: str

    @property
    def tensors(self) -> Shapes:
        return {self.name: (1,)}

    def load(self, supply: Supply) -> float:
        return float(supply.source.tensor(self.name, 1))


@dataclass(frozen=True)
class Normed(Need):
    weight: Vector
    eps: float
    bias: Vector | None = None

    @property
    def tensors(self) -> Shapes:
        return self.weight.tensors | (self.bias.tensors if self.bias else {})

    def load(self, supply: Supply) -> Norm:
        weight = self.weight.load(supply)
        if supply.backend.dtype == torch.float16 and weight.min() > FLOAT16_GAIN:
            problem = f"What {self.weight.name} norms underflows in float16, as a converted model's latent does."
            raise ModelError(f"{problem} Use --dtype bfloat16 or float32.")
        return Norm(weight, self.eps, self.bias.load(supply) if self.bias else None)


@dataclass(frozen=True)
class ByPosition(Need):
    spec: RopeSpec | QueryGrowth

    def load(self, supply: Supply) -> Any:
        return supply.ropes[self.spec] if isinstance(self.spec, RopeSpec) else supply.ropes.growth(self.spec)


@dataclass(frozen=True)
class Place:
    """Where in a model some weights are. Its needs are typed as the weights that will take their place."""

    at: str
    hidden: int
    eps: float
    norm_offset: float

    def __truediv__(self, module: str) -> "Place":
        return replace(self, at=f"{self.at}.{module}")

    def rows(self, module: str, count: int, bias: bool = False) -> Rows:
        return Rows(f"{self.at}.{module}", count, bias)

    def parts(self, module: str, counts: Sequence[int], bias: bool = False, runs: int = 1) -> list[Rows]:
        """Of a fused module."""
        whole = self.rows(module, sum(counts), bias)._replace(in_all=sum(counts), runs=runs)
        return [whole._replace(outputs=count, first=sum(counts[:i]) // runs) for i, count in enumerate(counts)]

    def linear(self, module: str, outputs: int, inputs: int, bias: bool = False, **options: Any) -> Any:
        return Linear((self.rows(module, outputs, bias),), inputs, **options)

    def vector(self, name: str | None, width: int, **options: float) -> Any:
        return Vector(name and f"{self.at}.{name}", width, **options)

    def norm(
        self, module: str | None, width: int | None = None, *, eps: float | None = None, factor: float = 1.0
    ) -> Any:
        """None if there is no such module."""
        weight = self.vector(f"{module}.weight", width or self.hidden, offset=self.norm_offset, factor=factor)
        return Normed(weight, eps or self.eps) if module else None

    def by_position(self, spec: RopeSpec | QueryGrowth | None) -> Any:
        return spec and ByPosition(spec)


def needs_in(part: Any) -> list[Need]:
    """Each of them once."""
    found: list[Need] = []
    filled(part, found.append)
    return found


def filled(part: Part, weight_for: Callable[[Need], Any]) -> Part:
    """Equal needs share a weight."""
    once = cache(weight_for)

    def fill(own: Any) -> Any:
        if isinstance(own, Need):
            return once(own)
        if not is_dataclass(own) or isinstance(own, type):
            return own
        return replace(own, **{name: fill(inner) for name, inner in _fields(own).items()})

    return fill(part)


def refilled(needing: Any, loaded: Part, weight_for: Callable[[Need, Any], Any]) -> Part:
    """A part that `filled` made, with whatever weight is given for each need and the one that it has."""
    if isinstance(needing, Need):
        return weight_for(needing, loaded)
    if not is_dataclass(needing):
        return loaded
    own = {name: refilled(part, getattr(loaded, name), weight_for) for name, part in _fields(needing).items()}
    return replace(loaded, **own)  # type: ignore[type-var]


def _fields(part: Any) -> dict[str, Any]:
    return {field.name: getattr(part, field.name) for field in fields(part)}


def matrix_values(tensors: Mapping[str, tuple[int, ...]]) -> int:
    return sum(math.prod(shape) for name, shape in tensors.items() if len(shape) > 1 and not name.endswith("bias"))
