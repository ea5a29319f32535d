"""What layers keep: pages of rows for attention, and states for recurrences.

A page number means the same tokens in every layer with no window, and in every layer with one. A slot means the same
state in every recurrence.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from latentserve.kernels.backend import Backend
from latentserve.kernels.caches import Int8Cache, PagedCache, tensors_of
from latentserve.kernels.operands import STRIP, TAPS
from latentserve.kernels.ops import Ops
from latentserve.model.spec import DeltaNetSpec, GqaSpec, MixerSpec, MlaSpec, ModelSpec, ShortConvSpec

NULL_PAGE = 0  # of the windows' own pages. It is all zeros, and stands for each page that was given back.
MAX_REPLAY_TOKENS = 64  # a step with guesses for a recurrence has no more


class CacheSize(NamedTuple):
    """How many the cache has."""

    full: int
    windowed: int = 0  # if layers with a window have their own
    states: int = 1


class AttentionCache(NamedTuple):
    rows: PagedCache  # [pages, page_size, G * (R + E)] for each group, a token's latent and then its rotated key
    index_keys: Tensor | None  # [pages, page_size, Di] in a layer with an indexer

    @property
    def tensors(self) -> list[Tensor]:
        """The first axis of each is the page."""
        return [*tensors_of(self.rows), *([] if self.index_keys is None else [self.index_keys])]


class RecurrentCache(NamedTuple):
    earlier: Tensor  # [slots, 3, C] the convolution's last inputs
    matrices: Tensor  # [slots, H, strips, D, 16] of a delta rule. Without one, H is 0.
    inputs: list[Tensor]  # [MAX_REPLAY_TOKENS, width] each: the recurrence's, in the latest step that had so few tokens

    @property
    def tensors(self) -> list[Tensor]:
        """The first axis of each is the slot."""
        return [self.earlier, self.matrices]

    def inputs_for(self, backend: Ops, tokens: int) -> list[Tensor]:
        return [
            own[:tokens] if tokens <= MAX_REPLAY_TOKENS else backend.empty(tokens, own.shape[1]) for own in self.inputs
        ]


KVCache: TypeAlias = tuple[AttentionCache | RecurrentCache, ...]


class TokenBytes(NamedTuple):
    """What a token leaves in the layers with no window, and in those with one."""

    full: int
    windowed: int

    def of(self, tokens: int, windowed_tokens: int) -> int:
        return self.full * tokens + self.windowed * windowed_tokens


def kv_source_layer(mixer: MixerSpec) -> int | None:
    """The layer whose cache this one reads, if it has none of its own."""
    return mixer.borrows if isinstance(mixer, GqaSpec) else None


def gate_widths(mixer: DeltaNetSpec) -> tuple[int, int]:
    """Of a token's logits of writing, and of what those of forgetting are made from."""
    return mixer.heads, mixer.key_width if mixer.layout == "low rank" else mixer.heads


def _new_layer_cache(
    backend: Backend, spec: ModelSpec, mixer: MixerSpec, pages: CacheSize, page_size: int, int8: bool
) -> AttentionCache | RecurrentCache:
    """Without pages of their own, layers with a window go by the same page numbers as the others."""
    if isinstance(mixer, ShortConvSpec | DeltaNetSpec):
        earlier, matrices = (backend.empty(pages.states, *shape) for shape in _state_shapes(spec, mixer))
        widths = earlier.shape[2], *([sum(gate_widths(mixer))] if isinstance(mixer, DeltaNetSpec) else [])
        return RecurrentCache(earlier, matrices, [backend.empty(MAX_REPLAY_TOKENS, width) for width in widths])
    shape, index_width, apart = mixer.shape, _index_width(mixer), mixer.window and pages.windowed
    count = pages.windowed if apart else pages.full
    rows: PagedCache
    sizes = count, page_size, shape.groups, shape.rank, shape.rope_width
    if int8:
        rows = Int8Cache.empty(*sizes, backend.device)
    elif isinstance(mixer, GqaSpec):
        rows = backend.new_grouped_cache(*sizes)
    else:
        rows = backend.new_cache(count, page_size, shape.row_width)
    cache = AttentionCache(rows, backend.new_cache(count, page_size, index_width) if index_width else None)
    for tensor in cache.tensors if apart else ():
        tensor[NULL_PAGE] = 0
    return cache


def new_cache(
    backend: Backend, spec: ModelSpec, layers: range, pages: CacheSize, page_size: int, int8: bool
) -> Iterator[AttentionCache | RecurrentCache]:
    """Each layer's is made when it is asked for, so a pass that goes a layer at a time holds few."""
    lenders, lent = set(map(kv_source_layer, spec.mixers)), dict[int, AttentionCache | RecurrentCache]()
    for number in layers:
        lent_by = kv_source_layer(mixer := spec.layers[number].mixer)
        cache = _new_layer_cache(backend, spec, mixer, pages, page_size, int8) if lent_by is None else lent[lent_by]
        if number in lenders:
            lent[number] = cache
        yield cache


def token_bytes(spec: ModelSpec, dtype: torch.dtype, int8: bool, layers: range | None = None) -> TokenBytes:
    def size(mixer: MlaSpec | GqaSpec) -> int:
        row = mixer.shape.row_width + 4 * mixer.shape.groups if int8 else mixer.shape.row_width * dtype.itemsize
        return row + _index_width(mixer) * dtype.itemsize

    keeping = [
        one for one in _mixers(spec, layers) if isinstance(one, MlaSpec | GqaSpec) and kv_source_layer(one) is None
    ]
    return TokenBytes(
        *(sum(size(one) for one in keeping if bool(one.window) == windowed) for windowed in (False, True))
    )


def state_bytes(spec: ModelSpec, layers: range | None = None) -> int:
    """Of one slot."""
    recurrent = (mixer for mixer in _mixers(spec, layers) if isinstance(mixer, ShortConvSpec | DeltaNetSpec))
    return 4 * sum(math.prod(shape) for mixer in recurrent for shape in _state_shapes(spec, mixer))


def _mixers(spec: ModelSpec, layers: range | None) -> list[MixerSpec]:
    """Of these layers, or of all."""
    return [spec.layers[number].mixer for number in (spec.layer_indices if layers is None else layers)]


def _state_shapes(spec: ModelSpec, mixer: ShortConvSpec | DeltaNetSpec) -> tuple[tuple[int, ...], ...]:
    if isinstance(mixer, ShortConvSpec):
        return (TAPS - 1, spec.hidden_size), (0,)
    return (TAPS - 1, sum(mixer.widths)), (mixer.heads, -(-mixer.value_width // STRIP), mixer.key_width, STRIP)


def _index_width(mixer: MlaSpec | GqaSpec) -> int:
    return mixer.indexer.width if isinstance(mixer, MlaSpec) and mixer.indexer else 0
