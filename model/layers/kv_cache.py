"""The tensors of the KV cache: pages of rows for attention layers, and states for recurrent ones.

A page index means the same tokens in every full-attention layer. Sliding-window layers may have a pool of pages of
their own, with its own indices. A state index means the same state in every recurrent layer. The engine's KV cache
manager decides which request holds which.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from latentserve.kernels.backend import Backend
from latentserve.kernels.caches import PagedCache, tensors_of
from latentserve.kernels.operands import STRIP, TAPS
from latentserve.kernels.ops import Ops
from latentserve.model.spec import DeltaNetSpec, GqaSpec, MixerSpec, MlaSpec, ModelSpec, ShortConvSpec

NULL_PAGE = 0  # in the sliding-window pool. It is all zeros, and stands for each page that a window has left behind.
MAX_REPLAY_TOKENS = 64  # the most tokens in a step of speculative decoding for a model with recurrent layers


class CacheSize(NamedTuple):
    """How many pages and states a KV cache has."""

    full: int  # pages for full attention
    windowed: int = 0  # pages for sliding windows. With none, those layers use the same page indices as the others.
    states: int = 1


class AttentionCache(NamedTuple):
    """One attention layer's pages."""

    rows: PagedCache  # [pages, page_size, G * (R + E)]: for each group, a token's latent and then its rotated key
    index_keys: Tensor | None  # [pages, page_size, Di], in a layer with a sparse-attention indexer

    @property
    def tensors(self) -> list[Tensor]:
        """All the layer's tensors. The first axis of each is the page."""
        return [*tensors_of(self.rows), *([] if self.index_keys is None else [self.index_keys])]


class RecurrentCache(NamedTuple):
    """One recurrent layer's states."""

    conv_states: Tensor  # [states, 3, channels]: the convolution's last inputs
    delta_states: Tensor  # [states, H, strips, D, 16]: the delta rule's matrices. Without that rule, it is empty.
    saved_inputs: list[Tensor]  # [MAX_REPLAY_TOKENS, width] each: the recurrence's inputs, kept for a replay

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors that make up a state. The first axis of each is the state index."""
        return [self.conv_states, self.delta_states]

    def input_buffers(self, ops: Ops, num_tokens: int) -> list[Tensor]:
        """Return the buffers for a step's inputs to the recurrence.

        A step of at most `MAX_REPLAY_TOKENS` keeps them, so that speculative decoding can replay the recurrence over
        the accepted draft tokens.
        """
        if num_tokens <= MAX_REPLAY_TOKENS:
            return [saved[:num_tokens] for saved in self.saved_inputs]
        return [ops.empty(num_tokens, saved.shape[1]) for saved in self.saved_inputs]


LayerCache: TypeAlias = AttentionCache | RecurrentCache
KVCache: TypeAlias = tuple[LayerCache, ...]


class TokenBytes(NamedTuple):
    """The bytes that one token takes in the KV cache, over the full-attention and the sliding-window layers."""

    full: int
    windowed: int

    def of(self, tokens: int, windowed_tokens: int) -> int:
        """Return the bytes of a cache whose two pools hold this many tokens."""
        return self.full * tokens + self.windowed * windowed_tokens


def kv_source_layer(mixer: MixerSpec) -> int | None:
    """Return the earlier layer whose KV cache this mixer shares, or None if it has its own."""
    return mixer.kv_source_layer if isinstance(mixer, GqaSpec) else None


def allocate_caches(
    backend: Backend, spec: ModelSpec, layers: range, size: CacheSize, page_size: int, int8: bool
) -> Iterator[LayerCache]:
    """Yield each layer's cache, allocating it only then, so that a layer-by-layer pass need not hold them all."""
    source_layers = set(map(kv_source_layer, spec.mixers))
    shared: dict[int, LayerCache] = {}
    for index in layers:
        mixer = spec.layers[index].mixer
        if (source := kv_source_layer(mixer)) is not None:
            cache = shared[source]
        elif isinstance(mixer, MlaSpec | GqaSpec):
            cache = _allocate_pages(backend, mixer, size, page_size, int8)
        else:
            cache = _allocate_states(backend, spec, mixer, size.states)
        if index in source_layers:
            shared[index] = cache
        yield cache


def token_bytes(spec: ModelSpec, backend: Backend, int8: bool, layers: range | None = None) -> TokenBytes:
    """Return what one token takes in these layers, or in all."""
    full = 0
    windowed = 0
    for mixer in _mixers(spec, layers):
        if not isinstance(mixer, MlaSpec | GqaSpec) or kv_source_layer(mixer) is not None:
            continue
        layer_bytes = backend.kv_row_bytes(mixer.shape, int8) + _index_key_width(mixer) * backend.dtype.itemsize
        if mixer.window:
            windowed += layer_bytes
        else:
            full += layer_bytes
    return TokenBytes(full, windowed)


def state_bytes(spec: ModelSpec, layers: range | None = None) -> int:
    """Return what one recurrent state takes in these layers, or in all."""
    recurrent = (mixer for mixer in _mixers(spec, layers) if isinstance(mixer, ShortConvSpec | DeltaNetSpec))
    return torch.float32.itemsize * sum(math.prod(shape) for mixer in recurrent for shape in _state_shapes(spec, mixer))


def _allocate_pages(
    backend: Backend, mixer: MlaSpec | GqaSpec, size: CacheSize, page_size: int, int8: bool
) -> AttentionCache:
    in_window_pool = bool(mixer.window and size.windowed)
    pages = size.windowed if in_window_pool else size.full
    shape = mixer.shape
    rows = backend.new_grouped_cache(pages, page_size, shape.groups, shape.rank, shape.rope_width, int8)
    index_width = _index_key_width(mixer)
    cache = AttentionCache(rows, backend.new_cache(pages, page_size, index_width) if index_width else None)
    if in_window_pool:
        for tensor in cache.tensors:
            tensor[NULL_PAGE] = 0
    return cache


def _allocate_states(
    backend: Backend, spec: ModelSpec, mixer: ShortConvSpec | DeltaNetSpec, states: int
) -> RecurrentCache:
    conv_shape, delta_shape = _state_shapes(spec, mixer)
    input_widths = [conv_shape[1]]
    if isinstance(mixer, DeltaNetSpec):
        input_widths.append(sum(mixer.gate_widths))
    return RecurrentCache(
        conv_states=backend.empty(states, *conv_shape),
        delta_states=backend.empty(states, *delta_shape),
        saved_inputs=[backend.empty(MAX_REPLAY_TOKENS, width) for width in input_widths],
    )


def _state_shapes(spec: ModelSpec, mixer: ShortConvSpec | DeltaNetSpec) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the shapes of one sequence's convolution state and delta-rule state."""
    if isinstance(mixer, ShortConvSpec):
        return (TAPS - 1, spec.hidden_size), (0,)
    strips = -(-mixer.value_width // STRIP)
    return (TAPS - 1, sum(mixer.qkv_widths)), (mixer.heads, strips, mixer.key_width, STRIP)


def _mixers(spec: ModelSpec, layers: range | None) -> list[MixerSpec]:
    return [spec.layers[index].mixer for index in (spec.layer_indices if layers is None else layers)]


def _index_key_width(mixer: MlaSpec | GqaSpec) -> int:
    return mixer.indexer.width if isinstance(mixer, MlaSpec) and mixer.indexer else 0
