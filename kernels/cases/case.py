"""What a case is, how one is registered, and the seeded random operands that it is built from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, TypeAlias, TypeVar

import torch
from torch import Tensor

from latentserve.kernels import masks
from latentserve.kernels.backend import Backend
from latentserve.kernels.batch import Batch, Chunk
from latentserve.kernels.caches import PagedCache, tensors_of, write_rows
from latentserve.kernels.interceptor import Call
from latentserve.kernels.masks import Mask
from latentserve.kernels.operands import Norm, Rope, Shape

Lengths: TypeAlias = Sequence[tuple[int, int]]  # each sequence's q_len and kv_len
Precision: TypeAlias = Literal["exact", "float32", "dtype", "weights", "int8"]  # what operands may be rounded to
Builder = TypeVar("Builder", bound=Callable[..., "Case"])

PAGE_SIZE = 16
SMALL_GQA = Shape(8, 64, 0, 64, 64, groups=2)
POSITIONS = 512  # rows of the RoPE table


@dataclass(frozen=True)
class Case:
    """One call of an op, with the work that the call cannot avoid."""

    call: Call
    bytes: float  # read or written at least once
    flops: float = 0  # in GEMMs
    precision: Precision = "dtype"
    torch_form: tuple[str, Callable[[], Callable[[], Any]]] | None = None  # a torch baseline's name, and its set-up

    def replacing(self, **arguments: Any) -> "Case":
        """Return the same case with these arguments added or changed."""
        return replace(self, call=self.call.replacing(**arguments))


@dataclass(frozen=True)
class Sizes:
    """The sizes that an attention `Shape` does not give. The defaults are small enough to check and time quickly."""

    max_hidden: int = 2048
    vocabulary: int = 4099
    embedding_rows: int = 300
    experts: int = 8
    expert_width: int = 96
    experts_chosen: int = 2
    router: tuple[int, int, int, int] = (64, 4, 1, 1)  # its experts, top_k, groups and top_groups
    index_heads: int = 16  # this and the next are powers of four, so the indexer scores small integers exactly
    index_width: int = 64
    index_top_k: int | None = None  # by default, a quarter of the longest sequence
    gqa: Shape = SMALL_GQA  # the GQA cases use this if the model's own shape has only one group
    delta_rule: tuple[int, int, int] = (4, 8, 128)  # G, H, and both D and V


# DeepSeek-V3.2's, with Llama 3's GQA and Qwen3.5's delta rule. They are for compiling, where tensors have no memory.
FULL_SIZES = Sizes(
    max_hidden=1 << 20,
    vocabulary=129_280,
    embedding_rows=129_280,
    experts=256,
    expert_width=2048,
    experts_chosen=8,
    router=(256, 8, 8, 4),
    index_heads=64,
    index_width=128,
    index_top_k=2048,
    gqa=Shape(32, 128, 0, 128, 128, groups=8),
    delta_rule=(16, 32, 128),
)


@dataclass(frozen=True)
class Inputs:
    """Makes seeded random operands for one model shape and one batch. On the meta device they have only shapes."""

    backend: Backend
    shape: Shape
    lengths: Lengths
    seed: int = 0
    sizes: Sizes = Sizes()

    @property
    def device(self) -> torch.device:
        return self.backend.device

    @cached_property
    def generator(self) -> torch.Generator:
        return torch.Generator("cpu" if self.device.type == "meta" else self.device).manual_seed(self.seed)

    @property
    def tokens(self) -> int:
        return sum(q_len for q_len, _ in self.lengths)

    @property
    def keys(self) -> int:
        return sum(kv_len for _, kv_len in self.lengths)

    @property
    def hidden(self) -> int:
        """The hidden size. A shape does not give it, so it is taken to be H * V."""
        return min(self.shape.heads * self.shape.value_width, self.sizes.max_hidden)

    @property
    def gqa_shape(self) -> Shape:
        return self.shape if self.shape.groups > 1 else self.sizes.gqa

    @property
    def torch_dtype(self) -> torch.dtype:
        """The type of torch's baselines. Its 16-bit GEMMs are slower than fp32 on most CPUs, so there it gets fp32."""
        return self.backend.dtype if self.device.type == "cuda" else torch.float32

    def call(self, method: str, *args: Any, **kwargs: Any) -> Call:
        return Call.of(self.backend, method, *args, **kwargs)

    def stored(self, *shape: int, scale: float = 1) -> Tensor:
        """Draw normal values in the type in which the backend stores weights and the KV cache."""
        values = torch.empty(shape, dtype=self.backend.dtype, device=self.device)
        return values if values.is_meta else values.normal_(0, scale, generator=self.generator)

    def normal(self, *shape: int) -> Tensor:
        """Draw normal values in fp32, as activations are. The backend's type holds each of them exactly."""
        return self.stored(*shape).float()

    def matrix(self, *shape: int) -> Tensor:
        """Draw weights [.., N, C], scaled so that inputs of unit variance give outputs of unit variance."""
        return self.stored(*shape, scale=max(shape[-1], 1) ** -0.5)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator, device=self.device).int()

    def norm(self, width: int, *, bias: bool = False) -> Norm:
        return Norm(1 + self.normal(width) / 8, 1e-6, self.normal(width) if bias else None)

    def rope(self, axes: int) -> tuple[Rope, Tensor]:
        """Make an interleaved RoPE with positions [T] or, for three axes, a NeoX-style one with [T, 3]."""
        pairs = torch.arange(self.shape.rope_width // 2, device=self.device)
        angles = torch.arange(POSITIONS, device=self.device)[:, None] * 10_000 ** -(pairs / len(pairs))
        rope = Rope(torch.stack([angles.cos(), angles.sin()], dim=1), (pairs % axes).int(), interleaved=axes == 1)
        return rope, self.integers(0, POSITIONS, self.tokens, axes).squeeze(1)

    def batch(self, mask: Callable[[int], Mask] = lambda _: masks.causal(), window: int | None = None) -> Batch:
        """Build the batch on shuffled pages, with a mask made for each sequence's length."""
        free = torch.randperm(self._num_pages, generator=self.generator, device=self.generator.device).tolist()
        chunks = [
            Chunk(q_len, kv_len, [free.pop() for _ in range(math.ceil(kv_len / PAGE_SIZE))], mask(kv_len))
            for q_len, kv_len in self.lengths
        ]
        return Batch.build(self.backend, chunks, PAGE_SIZE, [window])

    def cache(self, batch: Batch, rows: Tensor) -> Tensor:
        """Make a KV cache with rows [K, width] in the batch's slots, and NaN in all the others."""
        cache = self.backend.new_cache(self._num_pages, PAGE_SIZE, rows.shape[1]).fill_(math.nan)
        cache.flatten(0, 1)[batch.key_slots()] = rows.to(cache.dtype)
        return cache

    def kv_cache(self, batch: Batch, rows: Tensor, shape: Shape, int8: bool = False) -> PagedCache:
        """Make a KV cache as `cache` does, but in the layout that the backend gives a model's layers."""
        cache = self.backend.new_grouped_cache(
            self._num_pages, PAGE_SIZE, shape.groups, shape.rank, shape.rope_width, int8
        )
        for tensor in tensors_of(cache):
            tensor.fill_(math.nan if tensor.is_floating_point() else -1)
        write_rows(rows.flatten(1), batch.key_slots(), cache)
        return cache

    @property
    def _num_pages(self) -> int:
        return 1 + sum(math.ceil(kv_len / PAGE_SIZE) for _, kv_len in self.lengths)


@dataclass(frozen=True)
class Recipe:
    """A registered way to build a case."""

    kernel: str
    name: str
    build: Callable[[Inputs], Case]
    compiled_as: str | None  # its label in the offline compiler's report, if it is compiled there
    diagnostic: bool  # whether `check` and `bench kernels` run it

    def __call__(self, inputs: Inputs) -> Case:
        return self.build(inputs)


def case(
    kernel: str, name: str, *, compiled_as: str | None = None, diagnostic: bool = True, **options: Any
) -> Callable[[Builder], Builder]:
    """Register a function, called with `Inputs` and these `options`, as a case of the op `kernel`. It may be stacked.

    Every op needs one case that is `compiled_as` its own name.
    """

    def register(build: Builder) -> Builder:
        recipe = Recipe(kernel, name, partial(build, **options), compiled_as, diagnostic)
        vars(build).setdefault("recipes", []).insert(0, recipe)
        return build

    return register


def nbytes(*tensors: Tensor) -> int:
    """Return the bytes that these tensors' elements take."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def sum_or_zero(counts: Tensor) -> int:
    """Sum a tensor, for a case's `bytes` or `flops`. A meta tensor has no values, and its case is never timed."""
    return 0 if counts.is_meta else int(counts.sum())
