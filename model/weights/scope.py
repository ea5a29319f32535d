"""How a layer's constructor gets its weights: by their names below a prefix, such as `model.layers.3.self_attn`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias, TypeVar

from torch import Tensor

from latentserve.kernels.operands import Gate, Norm
from latentserve.kernels.ops import Weight
from latentserve.model.spec import ModelSpec
from latentserve.model.weights.specs import LinearSpec, LoadedWeights, NormSpec, Precision, Rows, VectorSpec, WeightSpec

W = TypeVar("W")
Resolver: TypeAlias = Callable[[WeightSpec[Any]], Any]


class NormDefaults(Protocol):
    """What a scope reads of a model's spec, or of a vision tower's."""

    @property
    def hidden_size(self) -> int: ...

    @property
    def norm_eps(self) -> float: ...

    @property
    def norm_offset(self) -> float: ...


@dataclass(frozen=True, eq=False)
class WeightScope:
    """The weights below one module name. `scope / "mlp"` is the scope of a submodule.

    The caller decides where weights come from, through `resolve`: loading reads a source, calibration holds back the
    matrices that it will quantise, and a LoRA adapter reuses those of its base model.
    """

    prefix: str
    model: NormDefaults
    resolve: Resolver
    loaded: LoadedWeights  # every weight that has been asked for, here or in a scope that shares this dict

    @classmethod
    def root(cls, model: ModelSpec, resolve: Resolver, loaded: LoadedWeights | None = None) -> "WeightScope":
        return cls("model", model, resolve, {} if loaded is None else loaded)

    @classmethod
    def dry_run(cls, model: ModelSpec) -> "WeightScope":
        """Return a scope that only notes in `loaded` which specs are asked for. A layer built from it cannot run.

        Its weights are all None, so a constructor may store a weight but must not compute with it.
        """
        return cls.root(model, lambda spec: None)

    def __truediv__(self, module: str) -> "WeightScope":
        return replace(self, prefix=self.name(module))

    @property
    def hidden_size(self) -> int:
        return self.model.hidden_size

    def name(self, relative: str) -> str:
        """Return the full name of a module or tensor in this scope."""
        return f"{self.prefix}.{relative}"

    def load(self, spec: WeightSpec[W]) -> W:
        """Return the weight for a spec. Equal specs share one, as a tied embedding and LM head do."""
        if spec not in self.loaded:
            self.loaded[spec] = self.resolve(spec)
        return self.loaded[spec]

    def rows(self, module: str, outputs: int, bias: bool = False) -> Rows:
        """Return all the output rows of a linear module, as one of the `parts` for `merged`."""
        return Rows(self.name(module), outputs, bias)

    def split_rows(self, module: str, outputs: Sequence[int], bias: bool = False, groups: int = 1) -> list[Rows]:
        """Return the rows of each projection within a module that the checkpoint has fused, such as `qkv_proj`.

        With several `groups`, the module holds a share of every projection for one group of heads, then for the next.
        """
        return [
            Rows(self.name(module), count, bias, sum(outputs[:index]) // groups, sum(outputs), groups)
            for index, count in enumerate(outputs)
        ]

    def merged(
        self, parts: Sequence[Rows], inputs: int, *, gate: Gate | None = None, precision: Precision = "any"
    ) -> Weight:
        """Load projections that share an input as one matrix, so that one GEMM computes them all."""
        return self.load(LinearSpec(tuple(parts), inputs, gate, precision))

    def linear(
        self, module: str, outputs: int, inputs: int, bias: bool = False, *, precision: Precision = "any"
    ) -> Weight:
        return self.merged([self.rows(module, outputs, bias)], inputs, precision=precision)

    def vector(self, tensor: str, width: int) -> Tensor:
        return self.load(VectorSpec(self.name(tensor), width))

    def norm(
        self,
        module: str,
        width: int | None = None,
        *,
        eps: float | None = None,
        factor: float = 1.0,
        bias: bool = False,
    ) -> Norm:
        """Load an RMSNorm or, with `bias`, a LayerNorm, whose weight is multiplied by `factor`.

        The width, the epsilon and the offset of the stored weight default to the model's.
        """
        width = width or self.hidden_size
        weight = VectorSpec(self.name(f"{module}.weight"), width, self.model.norm_offset, factor)
        shift = VectorSpec(self.name(f"{module}.bias"), width) if bias else None
        return self.load(NormSpec(weight, eps or self.model.norm_eps, shift))
