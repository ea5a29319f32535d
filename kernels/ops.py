"""The contract that every backend meets.

Shapes use one legend throughout the project:

    B sequences     T query tokens    K keys, of all sequences    H heads    G groups of heads
    R latent rank   D query width without rope    E rope width    V value width
    C input channels    N output channels

Tensors are fp32, bf16 or fp16, and sums are fp32. A tensor may be any view whose last axis is contiguous. A kernel
writes into `out` if it is given, and otherwise returns a new tensor of its first argument's type. No kernel of
the tuned backends has a gradient.
"""

import functools
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch import Tensor

from latentserve.kernels.batch import MAX_PROGRAMS, Batch
from latentserve.kernels.blocks import Calibrator
from latentserve.kernels.caches import PagedCache
from latentserve.kernels.low_rank import Bank, ExpertBanks
from latentserve.kernels.memory import Memory
from latentserve.kernels.memory import Weight as Weight
from latentserve.kernels.operands import (
    Decay,
    Gate,
    LogProbs,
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

Result = TypeVar("Result")
Method = TypeVar("Method", bound=Callable[..., Any])

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
KERNELS = (
    *("embed", "linear", "norm", "log_softmax", "rotate", "scatter", "write_cache", "project_k_thd", "project_v_htr"),
    *("mask_to_bias", "attend", "attend_grouped", "attend_expanded", "select_keys", "route", "experts"),
    *("lay_out", "sample", "scale", "gate", "cap", "scale_by_position", "modulate", "convolve", "delta_rule"),
    *("gelu", "low_rank"),
)


def counted(kernel: Method) -> Method:
    """Count a backend method's calls in `Backend.calls`."""

    @functools.wraps(kernel)
    def counting(self: "Ops", *args: Any, **kwargs: Any) -> Any:
        self.calls[kernel.__name__] += 1
        return kernel(self, *args, **kwargs)

    return cast(Method, counting)


class Ops(Memory):
    name: ClassVar[str]
    quantizations: ClassVar[tuple[str, ...]] = ()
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
            advice = "The cpu and triton backends have int8 and int4."
            raise ValueError(f"The {self.name} backend has no {quantization} quantization. {advice}")
        self.dtype = DTYPES.get(dtype, torch.bfloat16)
        self.threads = threads or torch.get_num_threads()
        self.quantization = quantization
        self.clamp = clamp
        self.calls: Counter[str] = Counter()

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

    def capture(self, forward: Callable[[Tensor, Batch], Any], token_ids: Tensor, batch: Batch) -> None:
        """With `graphs`, capture the graph that `step` would replay for this batch's shape, and do not run it."""

    @abstractmethod
    def lay_out(self, seats: Seats, seated: Tensor, batch: Batch) -> None:
        """Fill in the batch's `page_table`, `slots` and `visible_rows`, as `Batch.build` would.

        seated [B] int32 names each sequence's seat. One that has no keys only pads the batch, and writes nothing.
        """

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
    def low_rank(self, x: Tensor, bank: Bank, adapters: Tensor, total: Tensor) -> Tensor:
        """Add each token's own adapter's change to a product, where it lies. adapters [T] int32: places in the bank.

        x [T, C], or [T] int32 for an embedding, and total [T, N]; or x [T, H, C] and total [T, H, N]. Both are fp32.
        """

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm, *, out: Tensor | None = None) -> Tensor:
        """x [T, C] -> [T, C]. `out` may be `x`."""

    @abstractmethod
    def log_softmax(self, logits: Tensor, *, out: Tensor | None = None) -> LogProbs:
        """logits [T, N] fp32. `out` may be `logits`."""

    @abstractmethod
    def sample(self, logits: Tensor, logprobs: LogProbs, samplers: Samplers, places: Places, most: int) -> Tensor:
        """Choose a token for each row of logits [T, N] fp32, which it may overwrite.

        The bias, the penalties and the grammar's mask come first. Then the temperature, top-k, top-p and min-p, with
        ties to the lower id, leave some tokens, and the row's point falls among those in the order of their ids.

        Returns [T, 1 + most, 2] int32: the token and then its alternatives by rising id, each as an id and the bits
        of its entry in `logprobs.values`. Where there is none, as when no token is allowed, they are -1 and 0.
        A row of NaN gives `logprobs.best` alone.
        """

    # Value by value. Each takes x [T, C], and `out` may be `x`.

    @abstractmethod
    def scale(
        self, x: Tensor, factor: float = 1.0, *, residual: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """residual + factor * x."""

    @abstractmethod
    def gate(self, x: Tensor, up: Tensor, gate: Gate, *, out: Tensor | None = None) -> Tensor:
        """As a gated matrix does, where the gates x and the up-projections [T, C] are not of one product."""

    @abstractmethod
    def gelu(self, x: Tensor, *, out: Tensor | None = None) -> Tensor:
        """x times the normal distribution's mass below it."""

    @abstractmethod
    def modulate(self, x: Tensor, by: Tensor, *, sigmoid: bool = False, out: Tensor | None = None) -> Tensor:
        """x * by, or x * sigmoid(by). `by` is [T, C] or [T, 1]."""

    @abstractmethod
    def cap(self, x: Tensor, limit: float, *, out: Tensor | None = None) -> Tensor:
        """limit * tanh(x / limit)."""

    @abstractmethod
    def scale_by_position(
        self, x: Tensor, gains: Tensor, period: int, positions: Tensor, *, out: Tensor | None = None
    ) -> Tensor:
        """x * gains[position // period]. positions [T, 3] int32, of which the first axis is read."""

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

    @counted
    def attend(
        self, q_latent: Tensor, q_rope: Tensor, cache: PagedCache, batch: Batch, scale: float, **options: Any
    ) -> Tensor:
        """MLA's absorbed attention, which is the case of one group: a cache row is the key of every head."""
        return self.attend_grouped(q_latent, q_rope, cache, batch, scale, 1, **options)

    @abstractmethod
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
        support: Support | None = None,
        sink_logits: Tensor | None = None,
        lse: Tensor | None = None,
        probe: TileProbe | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """q_latent [T, H, R], q_rope [T, H, E], cache [pages, page_size, G * (R + E)] -> [T, H, R].

        A cache row holds a latent and a rope key for each group, and head h reads group `h * G // H`. The latent is
        the value and, if there is a `q_latent`, part of the key. Without one, this is grouped-query attention.

        The mask is `batch.visible_rows[window]`, and `batch.bias` is added to the scores. With `indices` from
        `select_keys`, only those keys are read. A `support` is for one group. `sink_logits` [H] fp32 are one more
        score in each row, whose value is zeros. `lse` [T, H] fp32 receives the natural log-sum-exp.

        A row that sees no key gives zeros, and an `lse` of -inf.
        """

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

    # Recurrences. `batch.moves` says which of the S states each reads and writes. All are fp32.

    @abstractmethod
    def convolve(
        self, x: Tensor, taps: Tensor, states: Tensor, batch: Batch, *, bias: Tensor | None = None, silu: bool = False
    ) -> Tensor:
        """Each channel's last four values by its taps [4, C], oldest first. x [T, C], states [S, 3, C] -> [T, C]."""

    @abstractmethod
    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, forget: Tensor, write: Tensor, decay: Decay, states: Tensor, batch: Batch
    ) -> Tensor:
        """q and k [T, G, D], v [T, H, V], forget [T, H, 1 or D], write [T, H] -> [T, H, V].

        Head h has a matrix M [D, V], and reads group `h * G // H` of q and k, at unit length. For each token:

            M *= exp(-rate * softplus(forget + bias))
            M += outer(k, sigmoid(write) * (v - k @ M))
            result = q @ M / sqrt(D)

        `states` [S, H, ceil(V / 16), D, 16] holds the matrices in strips of columns.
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
        residual: Tensor | None,
        *,
        banks: ExpertBanks | None = None,
        rows_run: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """residual + the weighted outputs of each token's experts, in the routing's order. x [T, C] -> [T, C].

        Tokens are grouped by expert. `rows_run` [experts] int32 receives the number of rows that each one ran.
        `banks` change the two products as in `low_rank`, the first before its gate.
        """
