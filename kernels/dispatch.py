"""How an op is declared, checked and bound to each backend's kernel. The ops themselves are in `ops.py`.

An op is a method marked with `@op`. Its body plays the part of a PyTorch meta kernel: it checks the operands, and
returns the outputs, allocated but not yet filled. A backend fills them with a function marked `@implements`.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Annotated, Any, Protocol, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from latentserve.kernels.blocks import Blocks
from latentserve.kernels.file_blocks import Quantized
from latentserve.kernels.operands import Matrix

Function = TypeVar("Function", bound=Callable[..., Any])
Item = TypeVar("Item", bound=Tensor | Quantized)
QuantizedItem = TypeVar("QuantizedItem", bound=Quantized)

Weight: TypeAlias = Annotated[Any, "a matrix in the layout of the backend that packed it"]
Axis: TypeAlias = str | int  # a size, or a name that is bound to the size of the first axis checked against it


@dataclass(frozen=True)
class Op:
    """What is known about an op from its declaration."""

    name: str
    declaration: Callable[..., Any]
    parameters: tuple[str, ...]  # in order, without `self`
    defaults: Mapping[str, Any]
    weights: tuple[str, ...]  # the parameters that are packed weights
    mutates: tuple[str, ...]  # the parameters that it writes, apart from `out`
    settings: tuple[str, ...]  # attributes of the backend that its kernels take as well
    has_output: bool  # whether its kernels take `out`
    composite: bool  # whether the declaration is the whole op, written in terms of other ops

    def named(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return a call's arguments by name, without the defaults."""
        return dict(zip(self.parameters, args, strict=False), **kwargs)


OPS: dict[str, Op] = {}  # every op, in the order of declaration


def op(
    *, mutates: tuple[str, ...] = (), settings: tuple[str, ...] = (), in_place: bool = False, composite: bool = False
) -> Callable[[Function], Function]:
    """Declare a method as an op, whose calls go to `self.dispatch`. An `in_place` op returns one of its operands."""

    def declare(declaration: Function) -> Function:
        signature = inspect.signature(declaration)
        _, *parameters = (item for item in signature.parameters.values() if item.kind is not item.VAR_KEYWORD)
        declared = OPS[declaration.__name__] = Op(
            name=declaration.__name__,
            declaration=declaration,
            parameters=tuple(item.name for item in parameters),
            defaults={item.name: item.default for item in parameters if item.default is not item.empty},
            weights=tuple(item.name for item in parameters if item.annotation is Weight),
            mutates=mutates,
            settings=settings,
            has_output=signature.return_annotation is not None and not in_place,
            composite=composite,
        )

        @functools.wraps(declaration)
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            return self.dispatch(declared, args, kwargs)

        return cast(Function, call)

    return declare


def implements(method: Callable[..., Any]) -> Callable[[Function], Function]:
    """Mark a function as a backend's kernel for the op `method`, such as `Ops.gelu`.

    It is called by keyword, with all the op's parameters, its `settings`, and the allocated `out`. Before those, the
    cpu and triton backends pass their launcher.
    """
    declared = OPS[method.__name__]
    expected = {*declared.parameters, *declared.settings, *(["out"] if declared.has_output else [])}

    def mark(function: Function) -> Function:
        if inspect.signature(function).parameters.keys() - {"launch"} != expected:
            raise TypeError(f"{function.__qualname__} implements {declared.name}, so must take {sorted(expected)}.")
        vars(function)["implements"] = declared.name
        return function

    return mark


def kernels_in(*modules: ModuleType) -> dict[str, Callable[..., Any]]:
    """Collect the functions of these modules that are marked with `@implements`, by the name of their op."""
    functions = (value for module in modules for value in vars(module).values() if inspect.isfunction(value))
    return {vars(function)["implements"]: function for function in functions if "implements" in vars(function)}


class Allocator(Protocol):
    """What `Shapes` needs of a backend."""

    @property
    def plain_torch(self) -> bool: ...

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor: ...


class Shapes:
    """Checks one call's operands against shapes that are written with named axes, and allocates its outputs."""

    def __init__(self, backend: Allocator, name: str) -> None:
        self.backend = backend
        self.name = name
        self.sizes: dict[str, int] = {}
        self.last_tensor: Tensor | None = None

    def refusal(self, problem: str) -> ValueError:
        """Return the error for the caller to raise, with the op's name before the problem."""
        return ValueError(f"{self.name}: {problem}")

    def fit(self, name: str, shape: tuple[int, ...], *axes: Axis) -> None:
        """Check a shape, and learn the size of each named axis that is new."""
        fits = len(shape) == len(axes)
        for axis, size in zip(axes, shape, strict=False):
            fits &= size == (self.sizes.setdefault(axis, size) if isinstance(axis, str) else axis)
        if not fits:
            wanted = ", ".join(f"{axis}={self.sizes[axis]}" if axis in self.sizes else str(axis) for axis in axes)
            raise self.refusal(f"{name} has shape {list(shape)}, and the other operands call for [{wanted}].")

    def tensor(self, name: str, tensor: Tensor | None, *axes: Axis) -> None:
        """Check a tensor's shape, and that the backend can read it. An optional operand that is None passes."""
        if tensor is None:
            return
        self.fit(name, tensor.shape, *axes)
        self.no_gradient(name, tensor)
        if tensor.stride(-1) != 1 and tensor.shape[-1] > 1 and not self.backend.plain_torch:
            raise self.refusal(f"{name} must have a contiguous last axis. Pass {name}.contiguous().")
        self.last_tensor = tensor

    def fields(self, name: str, bundle: object, axis: str, **others: tuple[Axis, ...]) -> None:
        """Check a dataclass of tensors. Each is a vector along `axis`, unless `others` gives its axes."""
        for field, tensor in vars(bundle).items():
            self.fit(f"{name}.{field}", tensor.shape, *others.get(field, (axis,)))

    def no_gradient(self, name: str, tensor: Tensor) -> None:
        if tensor.requires_grad and torch.is_grad_enabled() and not self.backend.plain_torch:
            advice = "Call it under torch.no_grad(), or train with the reference backend."
            raise self.refusal(f"{name} requires a gradient, and this backend computes none. {advice}")

    def output(self, out: Tensor | None, dtype: torch.dtype, *axes: Axis) -> Tensor:
        """Return the caller's `out`, checked, or else a new tensor of this type and shape."""
        if out is not None:
            self.tensor("out", out, *axes)
            return out
        shape = [self.sizes[axis] if isinstance(axis, str) else axis for axis in axes]
        if self.backend.plain_torch and self.last_tensor is not None:  # torch works wherever the operands are
            return torch.empty(shape, dtype=dtype, device=self.last_tensor.device)
        return self.backend.empty(*shape, dtype=dtype)

    # Weights that are about to be packed

    def matrix(self, matrix: Matrix) -> None:
        self.no_gradient("matrix", matrix.values)
        if matrix.bias is not None:
            self.no_gradient("bias", matrix.bias)
            self.fit("bias", matrix.bias.shape, *matrix.values.shape[:-1])
        if matrix.gated and matrix.values.shape[-2] % 2:
            raise self.refusal(f"a gated matrix has two halves, but this has {matrix.values.shape[-2]} rows.")

    def stack(self, matrices: Iterable[Tensor], count: int) -> Iterator[Tensor]:
        """Yield the matrices of a stack, and check each as it is read."""
        for matrix in self._exactly(count, matrices):
            self.no_gradient("a matrix", matrix)
            yield matrix

    def quantized_stack(self, matrices: Iterable[QuantizedItem], count: int | None) -> Iterator[QuantizedItem]:
        """Yield quantised matrices, and check each as it is read. Without a `count` there must be one."""
        forms = set()
        for matrix in self._exactly(count or 1, matrices):
            forms.add((matrix.form, *matrix.parts) if isinstance(matrix, Blocks) else (matrix.form,))
            if len(forms) > 1:
                raise self.refusal("the matrices of a stack must be of one form.")
            yield matrix

    def _exactly(self, count: int, matrices: Iterable[Item]) -> Iterator[Item]:
        num_read = 0
        for num_read, matrix in enumerate(matrices, start=1):
            self.fit("a matrix", matrix.shape, "N", "C")
            if num_read > count:
                raise self.refusal(f"count is {count}, and there are more matrices.")
            yield matrix
        if num_read != count:
            raise self.refusal(f"count is {count}, and there are {num_read} matrices.")
