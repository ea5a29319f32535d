"""What each kernel asks of its operands, in the legend of `contract.py`. The values in index tensors are trusted."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any, Protocol, cast

from torch import Tensor

from latentserve.kernels.backend import Backend
from latentserve.kernels.batch import Batch
from latentserve.kernels.blocks import Blocks
from latentserve.kernels.caches import TRANSPOSED_PAGE_SIZE, Int8Cache, PagedCache, TransposedKeyCache
from latentserve.kernels.low_rank import Bank, ExpertBanks
from latentserve.kernels.operands import (
    STRIP,
    TAPS,
    Decay,
    Gate,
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
from latentserve.kernels.ops import KERNELS, Method, counted
from latentserve.kernels.recording import unguarded
from latentserve.kernels.shapes import Shapes


class Shaped(Protocol):
    """A packed weight of one of our own backends."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def outputs(self) -> int: ...


class Operands(Shapes):
    """One call's operands. Each public method checks those of the backend's method of the same name."""

    def pack(self, matrix: Matrix, *, exact: bool = False) -> None:
        self._refuse_gradient("matrix", matrix.values)
        if matrix.bias is not None:
            self._refuse_gradient("bias", matrix.bias)
            self._fit("bias", matrix.bias.shape, *matrix.values.shape[:-1])
        if matrix.gated and matrix.values.shape[-2] % 2:
            raise self._refusal(f"a gated matrix has two halves, but this has {matrix.values.shape[-2]} rows.")

    pack_sensitive = pack

    def pack_stack(self, matrices: Iterable[Tensor], count: int) -> Iterator[Tensor]:
        """The matrices, each checked as it is read."""
        for matrix in self._counted(matrices, count):
            self._refuse_gradient("a matrix", matrix)
            yield matrix

    def pack_blocks(self, matrices: Iterable[Blocks], count: int | None) -> Iterator[Blocks]:
        kinds = set()
        for matrix in self._counted(matrices, count or 1):
            kinds.add((matrix.form, *matrix.parts))
            if len(kinds) > 1:
                raise self._refusal("the matrices of a stack must be of one form.")
            yield matrix

    def _counted(self, matrices: Iterable[Any], count: int) -> Iterator[Any]:
        read = 0
        for read, matrix in enumerate(matrices, start=1):
            self._fit("a matrix", matrix.shape, "N", "C")
            if read > count:
                break
            yield matrix
        if read != count:
            raise self._refusal(f"count is {count}, and there are {'more' if read > count else read} matrices.")

    def embed(self, token_ids: Tensor, weight: Shaped, *, out: Tensor | None = None) -> None:
        self._tensor("token_ids", token_ids, "T")
        self._fit("weight", weight.shape, "N", "C")
        self._tensor("out", out, "T", "C")

    def linear(
        self,
        x: Tensor,
        weight: Shaped,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        out: Tensor | None = None,
    ) -> None:
        self._fit("weight", weight.shape, "N", "C")
        self._tensor("x", x, "T", "C")
        self._norm(norm, "C")
        self._tensor("residual", residual, "T", weight.outputs)
        self._tensor("out", out, "T", weight.outputs)

    def low_rank(self, x: Tensor, bank: Bank, adapters: Tensor, total: Tensor) -> None:
        self._fit("bank", bank.shape, "H", "N", "C", "R")
        rows = ("T", "H") if x.ndim == 3 else ("T",)
        self._tensor("x", x, *((*rows, "C") if x.is_floating_point() else ("T",)))
        self._tensor("adapters", adapters, "T")
        self._tensor("total", total, *rows, "N")

    def norm(self, x: Tensor, norm: Norm, *, out: Tensor | None = None) -> None:
        self._tensor("x", x, "T", "C")
        self._norm(norm, "C")
        self._tensor("out", out, "T", "C")

    def log_softmax(self, logits: Tensor, *, out: Tensor | None = None) -> None:
        self._tensor("logits", logits, "T", "N")
        self._tensor("out", out, "T", "N")

    def sample(self, logits: Tensor, logprobs: LogProbs, samplers: Samplers, places: Places, most: int) -> None:
        self._tensor("logits", logits, "T", "N")
        self._tensor("logprobs.values", logprobs.values, "T", "N")
        self._tensor("logprobs.best", logprobs.best, "T")
        self._tensor("logprobs.best_values", logprobs.best_values, "T")
        self._bundle("samplers", samplers, "seats", history=("seats", "tokens"), bias=("seats", "N"))
        self._bundle("places", places, "T", allowed=("rows", -(-logits.shape[1] // 32)))

    def lay_out(self, seats: Seats, seated: Tensor, batch: Batch) -> None:
        self._tensor("seated", seated, len(batch.q_lens))
        self._bundle("seats", seats, "seats", pages=("seats", "M"), mask_rows=("seats", "keys", 2))

    def scale(
        self, x: Tensor, factor: float = 1.0, *, residual: Tensor | None = None, out: Tensor | None = None
    ) -> None:
        self._alike(x=x, residual=residual, out=out)

    def gate(self, x: Tensor, up: Tensor, gate: Gate, *, out: Tensor | None = None) -> None:
        self._alike(x=x, up=up, out=out)

    def gelu(self, x: Tensor, *, out: Tensor | None = None) -> None:
        self._alike(x=x, out=out)

    def modulate(self, x: Tensor, by: Tensor, *, sigmoid: bool = False, out: Tensor | None = None) -> None:
        self._alike(x=x, out=out)
        self._tensor("by", by, "T", 1 if by.shape[-1] == 1 else "C")

    def cap(self, x: Tensor, limit: float, *, out: Tensor | None = None) -> None:
        self._alike(x=x, out=out)

    def scale_by_position(
        self, x: Tensor, gains: Tensor, period: int, positions: Tensor, *, out: Tensor | None = None
    ) -> None:
        self._alike(x=x, out=out)
        self._tensor("gains", gains, "periods")
        self._tensor("positions", positions, "T", 3)

    def rotate(self, x: Tensor, rope: Rope, positions: Tensor, *, out: Tensor | None = None) -> None:
        self._tensor("x", x, "T", "H", 2 * rope.axes.shape[0])
        self._rope(rope, positions)
        self._tensor("out", out, *x.shape)

    def scatter(self, rows: Tensor, slots: Tensor, cache: PagedCache) -> None:
        self._tensor("rows", rows, "T", "width")
        self._tensor("slots", slots, "T")
        self._cache(cache, "page_size")

    def write_cache(self, kv: Tensor, norm: Norm, rope: Rope, positions: Tensor, slots: Tensor, cache: Tensor) -> None:
        self._norm(norm, "R")
        self._tensor("kv", kv, "T", self.sizes["R"] + 2 * rope.axes.shape[0])
        self._rope(rope, positions)
        if not isinstance(cache, Tensor):
            raise self._refusal("an int8 or turned cache needs each row whole. Use write_cache_spliced.")
        self.scatter(kv, slots, cache)

    def project_k_thd(self, q_nope: Tensor, w_k: Shaped, *, out: Tensor | None = None) -> None:
        self._fit("w_k", w_k.shape, "H", "R", "D")
        self._tensor("q_nope", q_nope, "T", "H", "D")
        self._tensor("out", out, "T", "H", "R")

    def project_v_htr(self, mixed: Tensor, w_v: Shaped, *, out: Tensor | None = None) -> None:
        self._fit("w_v", w_v.shape, "H", "V", "R")
        self._tensor("mixed", mixed, "T", "H", "R")
        self._tensor("out", out, "T", "H", "V")

    def attend_grouped(
        self,
        q_latent: Tensor | None,
        q_rope: Tensor,
        cache: PagedCache,
        batch: Batch,
        scale: float,
        groups: int,
        *,
        indices: Tensor | None = None,
        support: Support | None = None,
        sink_logits: Tensor | None = None,
        out: Tensor | None = None,
        **options: Any,
    ) -> None:
        self.sizes["T"] = sum(batch.q_lens)
        self._tensor("q_rope", q_rope, "T", "H", "E")
        self._tensor("q_latent", q_latent, "T", "H", "R")
        self._cache(cache, batch.page_size)
        self._groups(groups)
        rank = self.sizes.setdefault("R", max(1, cache.shape[2] // groups - q_rope.shape[2]))
        self._fit("cache", cache.shape, "pages", batch.page_size, groups * (rank + q_rope.shape[2]))
        if not isinstance(cache, Tensor):
            self._fit("the cache's groups and rank", (cache.groups, cache.rank), groups, rank)
        if isinstance(cache, TransposedKeyCache):
            part_pages = options.get("probe") and options["probe"].kv_tile % TRANSPOSED_PAGE_SIZE
            if q_latent is not None or indices is not None or support or part_pages:
                raise self._refusal("a turned cache is read by whole pages, with no q_latent. Use new_cache.")
        if support:
            self._fit("support.keys", support.keys.shape, "H", cache.shape[2])
            self._fit("support.values", support.values.shape, "H", "R")
            self._fit("groups, with a support,", (groups,), 1)
        self._tensor("indices", indices, "T", "top_k")
        self._tensor("sink_logits", sink_logits, "H")
        self._tensor("out", out, "T", "H", "R")
        self._walk(batch, indices=indices, **options)

    def attend_expanded(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        batch: Batch,
        scale: float,
        *,
        out: Tensor | None = None,
        **options: Any,
    ) -> None:
        self._tensor("queries", queries, sum(batch.q_lens), "H", "width")
        self._tensor("keys", keys, sum(batch.kv_lens), "G", "width")
        self._tensor("values", values, len(keys), "G", "V")
        self._groups(keys.shape[1])
        self._tensor("out", out, len(queries), "H", "V")
        self._walk(batch, **options)

    def select_keys(
        self, queries: Tensor, head_weights: Tensor, cache: Tensor, batch: Batch, top_k: int, **options: Any
    ) -> None:
        self._tensor("queries", queries, sum(batch.q_lens), "Hi", "Di")
        self._tensor("head_weights", head_weights, len(queries), "Hi")
        self._tensor("cache", cache, "pages", batch.page_size, "Di")
        self._walk(batch, **options)

    def convolve(
        self, x: Tensor, taps: Tensor, states: Tensor, batch: Batch, *, bias: Tensor | None = None, silu: bool = False
    ) -> None:
        self._tensor("x", x, sum(batch.q_lens), "C")
        self._tensor("taps", taps, TAPS, "C")
        self._tensor("bias", bias, "C")
        self._states(states, batch, TAPS - 1, "C")

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, forget: Tensor, write: Tensor, decay: Decay, states: Tensor, batch: Batch
    ) -> None:
        self._tensor("q", q, sum(batch.q_lens), "G", "D")
        self._tensor("k", k, *q.shape)
        self._tensor("v", v, len(q), "H", "V")
        self._groups(q.shape[1])
        self._tensor("forget", forget, len(q), "H", 1 if forget.shape[-1] == 1 else "D")
        self._tensor("write", write, len(q), "H")
        self._tensor("decay.rates", decay.rates, "H")
        self._tensor("decay.bias", decay.bias, *forget.shape[1:])
        self._states(states, batch, "H", -(-v.shape[2] // STRIP), "D", STRIP)

    def route(self, logits: Tensor, router: Router) -> None:
        self._tensor("logits", logits, "T", "experts")
        self._tensor("router.bias", router.bias, "experts")
        self._tensor("router.gains", router.gains, "experts")
        size, left_over = divmod(logits.shape[1], router.groups)
        if left_over or router.top_groups > router.groups or router.top_k > size * router.top_groups:
            chosen = f"{router.top_k} in {router.top_groups} of {router.groups} groups"
            raise self._refusal(f"the router cannot choose {chosen} from {logits.shape[1]} experts.")

    def experts(
        self,
        x: Tensor,
        routing: Routing,
        gate_up: Shaped,
        down: Shaped,
        residual: Tensor | None,
        *,
        banks: ExpertBanks | None = None,
        rows_run: Tensor | None = None,
        out: Tensor | None = None,
    ) -> None:
        self._fit("gate_up", gate_up.shape, "experts", 2 * gate_up.outputs, "C")
        self._fit("down", down.shape, "experts", "C", gate_up.outputs)
        self._alike(x=x, residual=residual, out=out)
        self._tensor("routing.experts", routing.experts, "T", "top_k")
        self._tensor("routing.weights", routing.weights, "T", "top_k")
        self._tensor("rows_run", rows_run, "experts")
        if banks:
            self._tensor("banks.adapters", banks.adapters, "T")
            for bank, weight in ((banks.gate_up, gate_up), (banks.down, down)):
                self._fit("a bank", bank.shape[:3] if bank else weight.shape, *weight.shape)

    def _cache(self, cache: PagedCache, page_size: str | int) -> None:
        if isinstance(cache, TransposedKeyCache):
            self._fit("cache", cache.shape, "pages", page_size, "width")
        elif isinstance(cache, Int8Cache):
            self._tensor("cache", cache.codes, "pages", page_size, "width")
            self._tensor("cache.scales", cache.scales, "pages", page_size, "G", 2)
        else:
            self._tensor("cache", cache, "pages", page_size, "width")

    def _states(self, states: Tensor, batch: Batch, *axes: str | int) -> None:
        self._tensor("states", states, "S", *axes)
        if batch.moves is None:
            raise self._refusal("a recurrence can honour only a causal mask, or one of packed documents.")
        if len(states) < batch.states or not states.is_contiguous() or states.itemsize < 4:
            raise self._refusal(f"states must be contiguous fp32, with {batch.states} slots at least.")

    def _norm(self, norm: Norm | None, width: str) -> None:
        if norm:
            self._tensor("norm.weight", norm.weight, width)
            self._tensor("norm.bias", norm.bias, width)

    def _rope(self, rope: Rope, positions: Tensor) -> None:
        self._fit("rope.table", rope.table.shape, "positions", 2, rope.axes.shape[0])
        self._fit("positions", positions.shape, *(("T",) if positions.ndim == 1 else ("T", 3)))

    def _groups(self, groups: int) -> None:
        if groups < 1 or self.sizes["H"] % groups:
            raise self._refusal(f"{self.sizes['H']} heads cannot be shared evenly among {groups} groups.")

    def _walk(
        self,
        batch: Batch,
        window: int | None = None,
        indices: Tensor | None = None,
        lse: Tensor | None = None,
        probe: TileProbe | None = None,
    ) -> None:
        if window not in batch.visible_rows:
            raise self._refusal(f"the batch has no mask for window={window}. Name it in Batch.build's `windows`.")
        if batch.bias and batch.bias.heads - {self.sizes.get("H")}:
            raise self._refusal(f"a dense mask for {max(batch.bias.heads)} heads does not fit these queries.")
        self._tensor("lse", lse, sum(batch.q_lens), "H")
        if probe:
            walked = max(batch.kv_lens) if indices is None else min(max(batch.kv_lens), indices.shape[1])
            q_tile = probe.q_tile if indices is None else 1
            needed = sum(-(-length // q_tile) for length in batch.q_lens), -(-walked // probe.kv_tile), 2
            if any(size < least for size, least in zip(probe.visits.shape, needed, strict=True)):
                raise self._refusal(f"probe.visits has shape {list(probe.visits.shape)}, and needs {list(needed)}.")


def checked(method: Method) -> Method:
    """Refuse operands that do not fit together, before a kernel could read past them. A kernel is `counted` too."""
    check, run = getattr(Operands, method.__name__), counted(method) if method.__name__ in KERNELS else method

    @functools.wraps(method)
    def checking(self: Backend, *args: Any, **kwargs: Any) -> Any:
        check(Operands(method.__name__, self.plain_torch), *args, **kwargs)
        with nullcontext() if self.plain_torch else unguarded():
            return run(self, *args, **kwargs)

    return cast(Method, checking)
