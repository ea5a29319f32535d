"""What a backend is, and how one is chosen. A backend runs the ops of `ops.py`, and lays out weights and KV caches."""

import importlib
import os
import sys
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.blocks import OWN_FORMS, Blocks, Calibrator
from latentserve.kernels.caches import Int8Cache, PagedCache, tensors_of
from latentserve.kernels.dispatch import OPS, Op
from latentserve.kernels.file_blocks import FileBlocks
from latentserve.kernels.operands import Gate, Matrix, Shape
from latentserve.kernels.ops import Ops, Weight
from latentserve.kernels.recording import allow_torch_ops

Result = TypeVar("Result")

BACKENDS = {"reference": "ReferenceBackend", "cpu": "CpuBackend", "triton": "TritonBackend"}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Backend(Ops):
    """One implementation of every op. A subclass lists its `kernels`, or overrides an op's method outright."""

    name: ClassVar[str]
    kernels: ClassVar[Mapping[str, Callable[..., Any]]] = {}  # by the name of their op
    quantizations: ClassVar[tuple[str, ...]] = ()
    calibrator: Calibrator | None = None  # set if its quantisation gains from seeing a model's activations
    graphs = False  # whether bucketed steps are captured in CUDA graphs
    interpreted = False  # whether GPU kernels are being run, slowly, without a GPU

    def __init__(
        self, dtype: str = "auto", *, threads: int | None = None, quantization: str | None = None, clamp: bool = True
    ) -> None:
        """`dtype` is the type of a GEMM's inputs, and sets the KV cache's precision; `auto` is bf16.

        Without `clamp` (the causal clamp and tile skipping), attention visits every key tile, and gives the same bits.
        """
        if dtype != "auto" and dtype not in DTYPES:
            raise ValueError(f"Unknown dtype {dtype!r}. Choose auto, {', '.join(DTYPES)}.")
        if quantization is not None and quantization not in self.quantizations:
            advice = "The cpu and triton backends have int8 and int4."
            raise ValueError(f"The {self.name} backend has no {quantization} quantization. {advice}")
        self.dtype = DTYPES.get(dtype, torch.bfloat16)
        self.threads = threads or torch.get_num_threads()
        self.quantization = quantization
        self.clamp = clamp
        self.calls: Counter[str] = Counter()  # by op

    # Running ops

    def dispatch(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Check the operands and allocate the outputs by the op's declaration, count the call, and run the kernel."""
        if op.composite:
            self.calls[op.name] += 1
            return op.declaration(self, *args, **kwargs)
        with nullcontext() if self.plain_torch else allow_torch_ops():
            result = op.declaration(self, *args, **kwargs)
            self.calls[op.name] += 1
            arguments = {**op.defaults, **op.named(args, kwargs)}
            for setting in op.settings:
                arguments[setting] = getattr(self, setting)
            if op.has_output:
                arguments["out"] = result
            self.run_kernel(self.kernels[op.name], arguments)
        return result

    def run_kernel(self, kernel: Callable[..., Any], arguments: dict[str, Any]) -> None:
        """Call one of this backend's `kernels`. A backend overrides this to pass its launcher too."""
        kernel(**arguments)

    def step(self, forward: Callable[[Tensor, Batch], Result], token_ids: Tensor, batch: Batch) -> Result:
        """Run `forward(token_ids, batch)`. The result is valid until the next step.

        A backend may record the kernel launches once and replay them on later batches of the same shape. So `forward`
        may only call ops and take views, and any other torch operation may raise.
        """
        return forward(token_ids, batch)

    def capture(self, forward: Callable[[Tensor, Batch], Any], token_ids: Tensor, batch: Batch) -> None:
        """With `graphs`, capture the CUDA graph that `step` would replay for this batch's shape, and do not run it."""

    def call(self, function: Callable[..., Tensor], tensors: Sequence[Tensor | None], *settings: Hashable) -> Tensor:
        """Return `function(self, *tensors, *settings)`, which is a new tensor.

        A backend may keep the launches, and repeat them for the same settings and other tensors of the same shapes and
        strides. So `function` may only pass the tensors to ops, as views that start where the tensors do.
        """
        return function(self, *tensors, *settings)

    def synchronize(self) -> None:
        """Wait until all kernels have finished."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def launch_settings(self, kernel: str, heads: int, rank: int, rope_width: int) -> dict[str, Any]:
        """Return the tile sizes and the like that the op named `kernel` uses for a model of this shape, for display."""
        return {}

    # Packing weights

    @property
    def bytes_per_weight(self) -> float:
        """The fewest bytes that a packed parameter takes. A model that cannot fit is refused before download."""
        return OWN_FORMS[self.quantization].bytes_per_weight if self.quantization in OWN_FORMS else 2

    @abstractmethod
    def pack(self, matrix: Matrix, *, exact: bool = False) -> Weight:
        """Pack one [N, C] matrix. An `exact` one is never quantised, and neither it nor its input is rounded."""

    def pack_sensitive(self, matrix: Matrix) -> Weight:
        """Pack a matrix that needs 8 bits at least, as the embedding and the LM head do."""
        return self.pack(matrix)

    @abstractmethod
    def pack_stack(
        self, matrices: Iterable[Tensor], count: int, *, gated: Gate | bool = False, bias: Tensor | None = None
    ) -> Weight:
        """Pack `count` [N, C] matrices, one for each expert. They are read one at a time, to bound memory."""

    def pack_blocks(
        self, matrices: Iterable[Blocks], count: int | None, *, gated: Gate | bool = False, bias: Tensor | None = None
    ) -> Weight:
        """Pack `count` quantised matrices of one `Form`, or one if `count` is None. This default dequantises them."""
        values = map(Blocks.values, matrices)
        if count is None:
            return self.pack(Matrix(next(values), bias, gated))
        return self.pack_stack(values, count, gated=gated, bias=bias)

    def pack_file_blocks(
        self,
        matrices: Iterable[FileBlocks],
        count: int | None,
        *,
        gated: Gate | bool = False,
        bias: Tensor | None = None,
    ) -> Weight:
        """Pack quantised matrices that are still as their file holds them. This default unpacks them to `Blocks`."""
        return self.pack_blocks(map(FileBlocks.unpacked, matrices), count, gated=gated, bias=bias)

    def pack_heads(self, weight: Tensor) -> Weight:
        """Pack MLA's `w_k` [H, D, R] or `w_v` [H, R, V]."""
        return self.pack_stack(weight.mT, len(weight))

    def begin_load(self) -> None:
        """Keep the weights that are packed from now on apart from earlier ones, so that either can be freed alone."""

    def keep(self, tensor: Tensor) -> Tensor:
        """Put a plain tensor in the memory where weights are kept."""
        return tensor.contiguous().to(self.device)

    def opened(self, weight: Weight) -> Weight:
        """View a gated weight without its activation, so that its GEMM gives the gates and then the up-projections."""
        return replace(weight, opened=True)

    @abstractmethod
    def unpack(self, weight: Weight) -> Matrix:
        """Return the values that a packed weight stands for, after any rounding."""

    # Allocating KV caches

    def new_cache(self, pages: int, page_size: int, width: int) -> Tensor:
        """Allocate [pages, page_size, width]. A slot may hold anything, NaN included, until it is written."""
        return torch.empty(pages, page_size, width, dtype=self.dtype, device=self.device)

    def new_grouped_cache(
        self, pages: int, page_size: int, groups: int, rank: int, rope_width: int, int8: bool = False
    ) -> PagedCache:
        """Allocate an attention layer's KV cache, in the layout that this backend reads fastest. MLA has one group."""
        if int8:
            return Int8Cache.empty(pages, page_size, groups, rank, rope_width, self.device)
        return self.new_cache(pages, page_size, groups * (rank + rope_width))

    def kv_row_bytes(self, shape: Shape, int8: bool) -> int:
        """Return the bytes that a token takes in one layer's KV cache."""
        one_row = self.new_grouped_cache(1, 1, shape.groups, shape.rank, shape.rope_width, int8)
        return sum(tensor.nbytes for tensor in tensors_of(one_row))


def get_backend(
    name: str = "auto",
    dtype: str = "auto",
    *,
    threads: int | None = None,
    quantization: str | None = None,
    clamp: bool = True,
) -> Backend:
    """Make a backend. `auto` is Triton with a GPU, else `cpu`. Triton with no GPU runs in its interpreter.

    `module:Class` names a backend of your own.
    """
    backend_class = _import_custom(name) if ":" in name else _import_built_in(name)
    return backend_class(dtype, threads=threads, quantization=quantization, clamp=clamp)


def _import_built_in(name: str) -> type[Backend]:
    if name == "auto":
        name = "triton" if torch.cuda.is_available() else "cpu"
    if name not in BACKENDS:
        raise ValueError(f"Unknown backend {name!r}. Choose auto, {', '.join(BACKENDS)}, or your own as module:Class.")
    try:
        module = importlib.import_module(f"latentserve.kernels.{name}.backend")
    except ModuleNotFoundError as error:
        raise ValueError(f"The {name} backend needs the {error.name} package. Install it with pip.") from error
    return getattr(module, BACKENDS[name])


def _import_custom(name: str) -> type[Backend]:
    module, _, attribute = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        backend_class = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"Cannot load the backend {name}: {error}. Write it as module:Class.") from error
    if not (isinstance(backend_class, type) and issubclass(backend_class, Backend)):
        raise ValueError(f"{name} is not a subclass of Backend. Subclass ReferenceBackend.")
    if lacking := ", ".join(missing_methods(backend_class)):
        raise ValueError(f"The backend {name} lacks {lacking}. Subclass ReferenceBackend, which has every kernel.")
    return backend_class


def missing_methods(backend_class: type[Backend]) -> list[str]:
    """List the abstract methods of a backend, and the ops for which it has neither a kernel nor an override."""
    inherited = {name for name in OPS if getattr(backend_class, name) is getattr(Ops, name) and not OPS[name].composite}
    return sorted(backend_class.__abstractmethods__ | (inherited - backend_class.kernels.keys()))
