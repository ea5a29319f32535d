"""Declaring a Triton kernel, launching it, and capturing launches in a CUDA graph."""

import copy
import functools
import inspect
import math
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.caches import PagedCache
from latentserve.kernels.triton.runtime.kernel_cache import VerifiedCache
from latentserve.kernels.triton.runtime.policy import Card, TileConfig

Arguments = ParamSpec("Arguments")
Build = TypeVar("Build")
Result = TypeVar("Result")

STEP_CACHE_SIZE = 8  # the lists of three masks fit. Those of sparse layers, which each make their own, cannot pile up.
TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
OPTIONS = {
    "enable_fp_fusion": False,  # if it could fuse multiplies and adds, one formula might round in two ways
    "maxnreg": 255,  # the hardware's limit: left to choose, the assembler spills to fit more programs on the card
}

triton.knobs.cache.manager_class = triton.knobs.cache.manager_class or VerifiedCache


def kernel(function: Callable[..., None]) -> Any:
    """Declare a kernel that is specialised only on constants, and on the alignment of the arguments named `*_ptr`.

    By default Triton compiles again whenever an integer becomes 1 or a multiple of 16, or an index table's alignment
    changes. Either would let a new length stall a request.
    """
    names = inspect.signature(function).parameters
    varying = [name for name in names if name.islower() and not name.endswith("_ptr")]
    return triton.jit(function, do_not_specialize=varying)


class Graph(NamedTuple):
    """A captured step. Each replay writes its results to the same tensors."""

    replay: Callable[[], None]
    result: Any
    owned: list[Any]  # keeps alive the tensors that it points at, except those in the graphs' own memory pool


@dataclass(eq=False)
class Launcher:
    """Launches kernels on one device. Subclasses run them in the interpreter, or only compile them."""

    card: Card
    dtype: torch.dtype  # of a GEMM's inputs
    device: torch.device

    def __post_init__(self) -> None:
        self.call_once: Callable[..., Any] = operator.call  # during a step, it has a cache
        self._graphs = weakref.WeakSet[torch.cuda.CUDAGraph]()
        self._pool: Any = None
        self.kernels: set[Any] = set()  # every compiled kernel that it has met
        self._only_compiles = False
        # While capturing: the launches' tensors. They are held weakly, so that the step can reuse its buffers.
        self._captured_storages: list[weakref.ref] | None = None

    @functools.cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    @contextmanager
    def one_step(self) -> Iterator[None]:
        """Mark the launches of one forward pass, during which a batch's tensors do not change."""
        self.call_once = functools.lru_cache(STEP_CACHE_SIZE)(operator.call)
        try:
            yield
        finally:
            self.call_once = operator.call

    def capture(self, run: Callable[[], Any]) -> Graph:
        """Capture the launches that `run` makes in a CUDA graph, with their grids, scalars and addresses.

        Nothing runs until the graph is replayed. Graphs share one memory pool, as only one runs at a time.
        """
        live_graphs = list(self._graphs)  # held, so that the collector cannot free the pool during the capture
        if not live_graphs:  # torch refuses a pool whose graphs have all gone, if any of its tensors is left
            self._pool = torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        self._captured_storages = []
        try:
            with (
                torch.cuda.device(self.device),
                torch.cuda.graph(graph, self._pool, self._capture_stream, capture_error_mode="thread_local"),
            ):
                result = run()
            self._graphs.add(graph)
            return Graph(graph.replay, result, [storage() for storage in self._captured_storages])
        finally:
            self._captured_storages = None

    def __call__(self, function: Any, grid: tuple[int, ...], config: TileConfig, /, **arguments: Any) -> None:
        """Launch a kernel, unless its grid is empty."""
        if all(grid) or self._only_compiles:
            schedule = {"num_warps": config.num_warps, "num_stages": config.num_stages}
            action = self.compile if self._only_compiles else self.start
            action(function, grid, arguments | schedule | OPTIONS)

    def run_build(self, run: Callable[["Launcher", Build], None], chosen: Build, builds: Sequence[Build]) -> None:
        """Run one build of an op. If that compiles a kernel, compile the others too, so that no later batch waits."""
        num_kernels = len(self.kernels)
        run(self, chosen)
        if len(self.kernels) > num_kernels:
            compiler = copy.copy(self)
            compiler._only_compiles = True
            for build in builds:
                run(compiler, build)

    def compile(self, function: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
        with torch.cuda.device(self.device):
            self.kernels.add(function.warmup(grid=grid, **arguments))

    def start(self, function: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
        with torch.cuda.device(self.device):  # Triton launches on the thread's current one
            self.kernels.add(function[grid](**arguments))
        if self._captured_storages is not None:
            tensors = (value for value in arguments.values() if isinstance(value, Tensor))
            self._captured_storages += [weakref.ref(tensor.untyped_storage()) for tensor in tensors]


def once_a_step(
    build: Callable[Concatenate[Launcher, Arguments], Result],
) -> Callable[Concatenate[Launcher, Arguments], Result]:
    """Cache a function's results until the step ends, so that layers share them. Tensors are compared by identity."""

    def cached(launch: Launcher, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return launch.call_once(build, launch, *args, **kwargs)

    return cached


def cdiv(size: int, block: int) -> int:
    """Divide and round up. On the host, `triton.cdiv` takes microseconds."""
    return -(-size // block)


def contiguous_cache(cache: PagedCache) -> Tensor:
    """Check that a KV cache is one contiguous tensor. Kernels find a row by its slot, and a copy would lose writes."""
    if not isinstance(cache, Tensor):
        raise ValueError("The cache is laid out for the cpu backend. Make it with this backend's new_grouped_cache.")
    if not cache.is_contiguous():
        raise ValueError(f"The cache has strides {cache.stride()}, but must be contiguous. Make it with new_cache.")
    return cache


def row_arguments(name: str, rows: Tensor | None) -> dict[str, Any]:
    """Pass a [T, width] view, or None, as the arguments `name_ptr` and `NAME_STRIDE`."""
    return {f"{name}_ptr": rows, f"{name.upper()}_STRIDE": 0 if rows is None else rows.stride(0)}


def head_arguments(name: str, heads: Tensor) -> dict[str, Any]:
    """Pass a [T, H, width] view as `name_ptr`, `NAME_STRIDE`, `name_head_units` and `NAME_UNIT`, for `head_row_ptrs`.

    In a view of an [H, T, width] buffer the head stride grows with T, so it cannot be a constant. It goes as a
    multiple of a constant unit, from which the compiler still learns that it may use wide loads.
    """
    unit = math.gcd(8, heads.shape[2], heads.stride(1))
    return row_arguments(name, heads) | {f"{name}_head_units": heads.stride(1) // unit, f"{name.upper()}_UNIT": unit}


@triton.jit
def head_row_ptrs(
    x_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    head_units: tl.tensor,
    UNIT: tl.constexpr,
    tokens: tl.tensor,
    heads: tl.tensor,
) -> tl.tensor:
    """Return pointers to the start of x[tokens, heads]."""
    return x_ptr + tokens.to(tl.int64) * STRIDE + heads.to(tl.int64) * head_units * UNIT
