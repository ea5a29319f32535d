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

from latentserve.kernels.caches import PagedCache
from latentserve.kernels.triton.runtime.policy import Card, Tiles

TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
OPTIONS = {
    "enable_fp_fusion": False,  # free to fuse multiplies and adds, the compiler could round one formula in two ways
    "maxnreg": 255,  # the hardware's limit: left to choose, the assembler spills to fit more programs on the card
}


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
    owned: list[Any]  # the kernels and tensors that it points at, but for the memory of the graphs' own pool


@dataclass
class Launcher:
    card: Card
    dtype: torch.dtype  # of a product's inputs
    device: torch.device

    def __post_init__(self) -> None:
        # While capturing. Tensors are not held yet, or the step's buffers could not be reused.
        self.pointed_at: list[weakref.ref] | None = None
        self.launched: list[Any] = []  # Triton unloads a kernel's code once nothing holds the kernel

    @functools.cached_property
    def graph_settings(self) -> dict[str, Any]:
        """Graphs share their buffers, as only one runs at a time."""
        stream = torch.cuda.Stream(self.device)
        return {"pool": torch.cuda.graph_pool_handle(), "stream": stream, "capture_error_mode": "thread_local"}

    def capture(self, run: Callable[[], Any]) -> Graph:
        """Freeze the launches that `run` makes, with their grids, scalars and addresses. Nothing runs."""
        graph, self.pointed_at = torch.cuda.CUDAGraph(), []
        try:
            with torch.cuda.device(self.device), torch.cuda.graph(graph, **self.graph_settings):
                result = run()
            return Graph(graph.replay, result, [*self.launched, *(storage() for storage in self.pointed_at)])
        finally:
            self.pointed_at, self.launched = None, []

    def __call__(self, function: Any, grid: tuple[int, ...], tiles: Tiles, *args: Any, **named: Any) -> None:
        if all(grid):
            schedule = {"num_warps": tiles.warps, "num_stages": tiles.stages}
            self.start(function, grid, args, named | schedule | OPTIONS)

    def start(self, function: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> None:
        try:
            self.run(function, grid, args, options)
        except Exception:  # a damaged file in Triton's cache fails in many ways, and any other fault comes again
            function.device_caches.clear()
            with triton.knobs.compilation.scope():
                triton.knobs.compilation.always_compile = True
                self.run(function, grid, args, options)

    def run(self, function: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> None:
        with torch.cuda.device(self.device):  # Triton launches on the thread's current one
            compiled = function[grid](*args, **options)
        if self.pointed_at is not None:
            tensors = (value for value in (*args, *options.values()) if isinstance(value, Tensor))
            self.pointed_at += [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
            self.launched.append(compiled)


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
