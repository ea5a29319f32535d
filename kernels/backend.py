"""The contract that every backend meets, and the choice of one.

Shapes use one legend throughout the project:

    B sequences     T query tokens    K keys, of all sequences    H heads    G groups of heads
    R latent rank   D query width without rope    E rope width    V value width
    C input channels    N output channels

Tensors are fp32, bf16 or fp16, and sums are fp32. A tensor may be any view whose last axis is contiguous. A kernel
writes into `out` if it is given, and otherwise returns a new tensor of its first argument's type. No kernel of
the tuned backends has a gradient.
"""

import functools
import importlib
import os
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.bias import MAX_PROGRAMS
from latentserve.kernels.int8_cache import PagedCache
from latentserve.kernels.operands import (
    LogProbs,
    Matrix,
    Norm,
    Places,
    Rope,
    Router,
    Routing,
    Samplers,
    Seats,
    Support,
    TileProbe,
)
from latentserve.kernels.reference import layout, sampling
from latentserve.kernels.rounding import Calibrator
from latentserve.kernels.ungrouped import collect, spread

Weight: TypeAlias = Any  # a matrix in the layout of the backend that packed it
Result = TypeVar("Result")

BACKENDS = {"reference": "ReferenceBackend", "cpu": "CpuBackend", "triton": "TritonBackend"}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
KERNELS = (
    *("embed", "linear", "norm", "log_softmax", "rotate", "scatter", "write_cache", "project_k_thd", "project_v_htr"),
    *("mask_to_bias", "attend", "attend_grouped", "attend_expanded", "select_keys", "route", "experts"),
    *("lay_out", "sample"),
)


class Backend(ABC):
    name: ClassVar[str]
    quantizations: ClassVar[tuple[str, ...]] = ()
    int8_cache: ClassVar[bool] = False  # `scatter`, `attend` and `attend_grouped` also take an `Int8Cache`
    device = torch.device("cpu")
    plain_torch: ClassVar[bool] = False  # its kernels take any strides, and carry gradients
    calibrator: Calibrator | None = None  # if its quantisation gains from seeing a model's activations
    graphs = False  # bucketed steps are captured in CUDA graphs
    interpreted = False  # kernels for a GPU are being run, slowly, without one

    def __init__(
        self, dtype: str = "auto", *, threads: int | None = None, quantization: str | None = None, clamp: bool = True
    ) -> None:
        """`dtype` is the cache's type and that of a product's inputs; `auto` is bf16. Without `clamp`, attention
        visits every key tile, and gives the same bits."""
        if dtype != "auto" and dtype not in DTYPES:
            raise ValueError(f"Unknown dtype {dtype!r}. Choose auto, {', '.join(DTYPES)}.")
        if quantization is not None and quantization not in self.quantizations:
            advice = "The cpu backend has int8 and int4."
            raise ValueError(f"The {self.name} backend has no {quantization} quantization. {advice}")
        self.dtype = DTYPES.get(dtype, torch.bfloat16)
        self.threads = threads or torch.get_num_threads()
        self.quantization = quantization
        self.clamp = clamp
        self.calls: Counter[str] = Counter()

    # Memory

    @property
    def bytes_per_weight(self) -> float:
        """The least that a packed weight takes. A model that cannot fit is refused before it is downloaded."""
        return 1 if self.quantization else 2

    @abstractmethod
    def pack(self, matrix: Matrix, *, exact: bool = False) -> Weight:
        """Lay out one [N, C] matrix. An `exact` one is never quantised, and neither it nor its input is rounded."""

    def pack_sensitive(self, matrix: Matrix) -> Weight:
        """`pack` for a matrix that needs 8 bits at least, as the vocabulary does."""
        return self.pack(matrix)

    @abstractmethod
    def pack_stack(self, matrices: Iterable[Tensor], count: int, *, gated: bool = False) -> Weight:
        """Lay out `count` [N, C] matrices, one for each expert. They are read one at a time, to bound memory."""

    def pack_heads(self, weight: Tensor) -> Weight:
        """Lay out `w_k` [H, D, R] or `w_v` [H, R, V]."""
        return self.pack_stack(weight.mT, len(weight))

    @abstractmethod
    def unpack(self, weight: Weight) -> Matrix:
        """The values that a packed weight stands for, after any rounding."""

    def new_cache(self, pages: int, page_size: int, width: int) -> Tensor:
        """[pages, page_size, width]. A slot may hold anything, NaN included, until it is written."""
        return torch.empty(pages, page_size, width, dtype=self.dtype, device=self.device)

    # Running

    @property
    def free_rows(self) -> int:
        """So many rows cost a step about as much as one: a CPU's register tile, or what keeps a card from idling."""
        return 6 if self.device.type == "cpu" else 256

    def step(self, forward: Callable[[Tensor, Batch], Result], token_ids: Tensor, batch: Batch) -> Result:
        """Run `forward(token_ids, batch)`. The result is good until the next step.

        A backend may record the kernel calls once and replay them on later batches of the same shape. So `forward`
        may only call kernels and take views, and any other torch operation may raise.
        """
        return forward(token_ids, batch)

    def bucket(self, count: int) -> int:
        """How many tokens or sequences a step of `count` is padded to, so that there are few shapes to record."""
        return count

    def lay_out(self, seats: Seats, seated: Tensor, batch: Batch) -> None:
        """Fill in the batch's `page_table`, `slots` and `visible_rows`, as `Batch.build` would.

        seated [B] int32 names each sequence's seat. One that has no keys only pads the batch, and writes nothing.
        """
        layout.lay_out(seats, seated, batch)

    def synchronize(self) -> None:
        """Wait until all kernels have finished."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def launch_settings(self, kernel: str, heads: int, rank: int, rope_width: int) -> dict[str, Any]:
        """The tile sizes and the like that one of `KERNELS` uses for a model of this shape, for display."""
        return {}

    # Dense kernels

    @abstractmethod
    def embed(self, token_ids: Tensor, weight: Weight, *, out: Tensor | None = None) -> Tensor:
        """Look up rows of a packed [N, C] matrix. token_ids [T] int32 -> [T, C] fp32."""

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        weight: Weight,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """residual + gate(norm(x) @ weight.T + bias). x [T, C], residual [T, N] -> [T, N]."""

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm, *, out: Tensor | None = None) -> Tensor:
        """x [T, C] -> [T, C]. `out` may be `x`."""

    @abstractmethod
    def log_softmax(self, logits: Tensor, *, out: Tensor | None = None) -> LogProbs:
        """logits [T, N] fp32. `out` may be `logits`."""

    def sample(self, logits: Tensor, logprobs: LogProbs, samplers: Samplers, places: Places, most: int) -> Tensor:
        """Choose a token for each row of logits [T, N] fp32, which it may overwrite.

        The bias, the penalties and the grammar's mask come first. Then the temperature, top-k, top-p and min-p, with
        ties to the lower id, leave some tokens, and the row's point falls among those in the order of their ids.

        Returns [T, 1 + most, 2] int32: the token and then its alternatives by rising id, each as an id and the bits
        of its entry in `logprobs.values`. Where there is none, as when no token is allowed, they are -1 and 0.
        A row of NaN gives `logprobs.best` alone.
        """
        return sampling.sample(logits, logprobs, samplers, places, most)

    # Rope and the cache

    @abstractmethod
    def rotate(self, x: Tensor, rope: Rope, positions: Tensor, *, out: Tensor | None = None) -> Tensor:
        """Turn each pair, leaving it in its place. x [T, H, E], positions [T] or [T, 3] int32. `out` may be `x`."""

    @abstractmethod
    def scatter(self, rows: Tensor, slots: Tensor, cache: PagedCache) -> None:
        """Round rows [T, width] into the cache's slots [T]. A slot of -1 is left out."""

    @abstractmethod
    def write_cache(self, kv: Tensor, norm: Norm, rope: Rope, positions: Tensor, slots: Tensor, cache: Tensor) -> None:
        """Split kv [T, R + E], norm the latent, rotate the key and scatter both, in one kernel."""

    def write_cache_spliced(
        self, kv: Tensor, norm: Norm, rope: Rope, positions: Tensor, slots: Tensor, cache: PagedCache
    ) -> None:
        """`write_cache` as separate kernels, each of which can be looked at."""
        rank = len(norm.weight)
        rows = self.empty(*kv.shape)
        self.norm(kv[:, :rank], norm, out=rows[:, :rank])
        self.rotate(kv[:, None, rank:], rope, positions, out=rows[:, None, rank:])
        self.scatter(rows, slots, cache)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """A buffer for kernels to write. Within `step`, buffers must come from here."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    # Attention

    @abstractmethod
    def project_k_thd(self, q_nope: Tensor, w_k: Weight, *, out: Tensor | None = None) -> Tensor:
        """Carry queries into latent space. q_nope [T, H, D], w_k [H, D, R] -> [T, H, R]."""

    @abstractmethod
    def project_v_htr(self, mixed: Tensor, w_v: Weight, *, out: Tensor | None = None) -> Tensor:
        """Carry results out of latent space. mixed [T, H, R], w_v [H, R, V] -> [T, H, V]."""

    @abstractmethod
    def mask_to_bias(
        self,
        visible: Tensor,
        shape: tuple[int, int, int, int],
        dtype: torch.dtype = torch.float32,
        *,
        max_programs: int = MAX_PROGRAMS,
    ) -> Tensor:
        """0 where `visible` is true, else `filter_value(dtype)`. visible broadcasts to shape = [B, H, Tq, Tk]."""

    @abstractmethod
    def attend(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: PagedCache,
        batch: Batch,
        scale: float,
        *,
        window: int | None = None,
        indices: Tensor | None = None,
        support: Support | None = None,
        lse: Tensor | None = None,
        probe: TileProbe | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Absorbed attention. q_latent [T, H, R], q_rope [T, H, E], cache [pages, page_size, R + E] -> [T, H, R].

        A cache row is the key of every head, and its first R values are the value. The mask is
        `batch.visible_rows[window]`, and `batch.bias` is added to the scores. With `indices` from `select_keys`,
        only those keys are read. `lse` [T, H] fp32 receives the natural log-sum-exp. A row that sees no key gives
        zeros, and an `lse` of -inf.
        """

    def attend_grouped(
        self,
        q_latent: Tensor | None,
        q_rope: Tensor,
        cache: PagedCache,
        batch: Batch,
        scale: float,
        groups: int,
        *,
        window: int | None = None,
        indices: Tensor | None = None,
        lse: Tensor | None = None,
        probe: TileProbe | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """`attend` is the case of one group. cache [pages, page_size, G * (R + E)] -> [T, H, R].

        A cache row holds a latent and a rope key for each group, and head h reads group `h * G // H`. With no
        `q_latent`, the latent is only the value and the rope key is the whole key: that is grouped-query attention.

        This default hands `attend` queries that are zero outside their group, which is up to G times the work.
        """
        wide_latent, wide_rope, support = spread(q_latent, q_rope, cache.shape[2], groups)
        options: dict[str, Any] = {"window": window, "indices": indices, "support": support, "lse": lse, "probe": probe}
        mixed = collect(self.attend(wide_latent, wide_rope, cache, batch, scale, **options), support)
        return mixed if out is None else out.copy_(mixed)

    @abstractmethod
    def attend_expanded(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        batch: Batch,
        scale: float,
        *,
        window: int | None = None,
        lse: Tensor | None = None,
        probe: TileProbe | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """As `attend`, unpaged. queries [T, H, D + E], keys [K, G, D + E], values [K, G, V] -> [T, H, V]."""

    @abstractmethod
    def select_keys(
        self,
        queries: Tensor,
        head_weights: Tensor,
        cache: Tensor,
        batch: Batch,
        top_k: int,
        *,
        window: int | None = None,
    ) -> Tensor:
        """The sparse-attention indexer. queries [T, Hi, Di], head_weights [T, Hi], cache [pages, page_size, Di].

        A key scores `sum_h w_h * Hi ** -0.5 * relu(Di ** -0.5 * q_h . k)`. Returns [T, top_k] int32: each token's
        best visible keys, numbered within its sequence, rising, then -1s. Ties go to the lower index.
        """

    # Experts

    @abstractmethod
    def route(self, logits: Tensor, router: Router) -> Routing:
        """logits [T, experts] fp32."""

    @abstractmethod
    def experts(
        self,
        x: Tensor,
        routing: Routing,
        gate_up: Weight,
        down: Weight,
        residual: Tensor,
        *,
        rows_run: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """residual + the weighted outputs of each token's experts, in the routing's order. x [T, C] -> [T, C].

        Tokens are grouped by expert. `rows_run` [experts] int32 receives the number of rows that each one ran.
        """


Method = TypeVar("Method", bound=Callable[..., Any])


def counted(kernel: Method) -> Method:
    """Count a backend method's calls in `Backend.calls`."""

    @functools.wraps(kernel)
    def counting(self: Backend, *args: Any, **kwargs: Any) -> Any:
        self.calls[kernel.__name__] += 1
        return kernel(self, *args, **kwargs)

    return cast(Method, counting)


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
    return (_own if ":" in name else _built_in)(name)(dtype, threads=threads, quantization=quantization, clamp=clamp)


def _built_in(name: str) -> type[Backend]:
    if name == "auto":
        name = "triton" if torch.cuda.is_available() else "cpu"
    if name not in BACKENDS:
        raise ValueError(f"Unknown backend {name!r}. Choose auto, {', '.join(BACKENDS)}, or your own as module:Class.")
    try:
        module = importlib.import_module(f"latentserve.kernels.{name}.backend")
    except ModuleNotFoundError as error:
        raise ValueError(f"The {name} backend needs the {error.name} package. Install it with pip.") from error
    return getattr(module, BACKENDS[name])


def _own(name: str) -> type[Backend]:
    module, _, attribute = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        own = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"Cannot load the backend {name}: {error}. Write it as module:Class.") from error
    if not (isinstance(own, type) and issubclass(own, Backend)):
        raise ValueError(f"{name} is not a subclass of latentserve.kernels.backend.Backend.")
    if own.__abstractmethods__:
        raise ValueError(f"The backend {name} lacks {', '.join(sorted(own.__abstractmethods__))}.")
    return own
