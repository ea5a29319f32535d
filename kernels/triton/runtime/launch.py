"""How a kernel is declared and started."""

import functools
import inspect
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.batch import Bias
from latentserve.kernels.caches import PagedCache
from latentserve.kernels.triton.runtime.kernel_cache import VerifiedCache
from latentserve.kernels.triton.runtime.policy import Card, Tiles

TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
OPTIONS = {
    "enable_fp_fusion": False,  # free to fuse multiplies and adds, the compiler could round one formula in two ways
    "maxnreg": 255,  # the hardware's limit: left to choose, the assembler spills to fit more programs on the card
}

triton.knobs.cache.manager_class = triton.knobs.cache.manager_class or VerifiedCache


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, specialised only on constants and on the alignment of the arguments named `*_ptr`.

    By default Triton compiles again whenever an integer becomes 1 or a multiple of 16, or an index table starts at an
    odd place. Either would let a new length stall a request.
    """
    names = inspect.signature(function).parameters
    varying = [name for name in names if name.islower() and not name.endswith("_ptr")]
    return triton.jit(function, do_not_specialize=varying)


class Graph(NamedTuple):
    replay: Callable[[], None]
    result: Any
    owned: list[Any]  # the tensors that it points at, but for the memory of the graphs' own pool


@dataclass
class Launcher:
    card: Card
    dtype: torch.dtype  # of a product's inputs
    device: torch.device

    def __post_init__(self) -> None:
        # What attention reads for a batch with no bias. Made during a capture, it would outlive its graph's pool.
        self.no_bias = Bias(torch.zeros(1, device=self.device), torch.full((1, 2), -1, device=self.device))
        self._graphs = weakref.WeakSet[torch.cuda.CUDAGraph]()
        self._pool: Any = None
        # While capturing: the launches' tensors. They are held weakly, so that the step can reuse its buffers.
        self._captured_storages: list[weakref.ref] | None = None

    @functools.cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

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

    def __call__(self, function: Any, grid: tuple[int, ...], tiles: Tiles, *args: Any, **named: Any) -> None:
        if all(grid):
            schedule = {"num_warps": tiles.warps, "num_stages": tiles.stages}
            self.start(function, grid, args, named | schedule | OPTIONS)

    def start(self, function: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> None:
        with torch.cuda.device(self.device):  # Triton launches on the thread's current one
            function[grid](*args, **options)
        if self._captured_storages is not None:
            tensors = (value for value in (*args, *options.values()) if isinstance(value, Tensor))
            self._captured_storages += [weakref.ref(tensor.untyped_storage()) for tensor in tensors]


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def whole(cache: PagedCache) -> Tensor:
    """Kernels find a cache row from its slot alone, and a copy would lose their writes."""
    if not isinstance(cache, Tensor):
        raise ValueError("The cache is laid out for the cpu backend. Make it with this backend's new_cache.")
    if not cache.is_contiguous():
        raise ValueError(f"The cache has strides {cache.stride()}, but must be contiguous. Make it with new_cache.")
    return cache


def strided(x: Tensor) -> tuple[Tensor, int, int, int]:
    """A [T, H, width] view as the four arguments that `head_rows` takes.

    In a view of an [H, T, width] buffer the head stride grows with T, so it cannot be a constant. It goes as a
    multiple of a constant unit, from which the compiler still learns that it may use wide loads.
    """
    unit = math.gcd(8, x.shape[2], x.stride(1))
    return x, x.stride(0), x.stride(1) // unit, unit


@triton.jit
def head_rows(
    x_ptr: tl.tensor, STRIDE: tl.constexpr, step: tl.tensor, UNIT: tl.constexpr, tokens: tl.tensor, heads: tl.tensor
) -> tl.tensor:
    """Pointers to the start of x[tokens, heads]."""
    return x_ptr + tokens.to(tl.int64) * STRIDE + heads.to(tl.int64) * step * UNIT
