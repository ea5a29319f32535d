"""Cases for the ops that work on each token by itself: norms, activations, RoPE and the KV cache's writes."""

from dataclasses import replace

from latentserve.kernels.cases.case import POSITIONS, Case, Inputs, as_int8, case, size
from latentserve.kernels.interceptor import Call
from latentserve.kernels.operands import GELU

PERIODS = 8


@case("norm", "RMS", compiled_as="norm", layer_norm=False)
@case("norm", "layer", layer_norm=True)
def norm(given: Inputs, layer_norm: bool) -> Case:
    x = given.normal(given.tokens, given.hidden)
    return Case(given.call("norm", x, given.norm(given.hidden, bias=layer_norm)), 2 * size(x), precision="float32")


@case("scale", "with a residual", compiled_as="scale")
def scale(given: Inputs) -> Case:
    x, residual = given.normal(2, given.tokens, given.hidden)
    return Case(given.call("scale", x, 0.3, residual=residual), 3 * size(x), precision="float32")


@case("gate", "GELU", compiled_as="gate")
def gate(given: Inputs) -> Case:
    x, up = given.normal(2, given.tokens, given.hidden)
    return Case(given.call("gate", x, up, GELU), 3 * size(x), precision="float32")


@case("gelu", "values", compiled_as="gelu")
def gelu(given: Inputs) -> Case:
    x = 3 * given.normal(given.tokens, given.hidden)
    return Case(given.call("gelu", x), 2 * size(x), precision="float32")


@case("modulate", "by each value", one_factor=False)
@case("modulate", "by one sigmoid", compiled_as="modulate", one_factor=True)
def modulate(given: Inputs, one_factor: bool) -> Case:
    x, by = given.normal(2, given.tokens, given.hidden)
    call = given.call("modulate", x, by[:, :1] if one_factor else by, sigmoid=one_factor)
    return Case(call, (2 if one_factor else 3) * size(x), precision="float32")


@case("cap", "logits", compiled_as="cap")
def cap(given: Inputs) -> Case:
    x = 20 * given.normal(given.tokens, given.hidden)
    return Case(given.call("cap", x, 30.0), 2 * size(x), precision="float32")


@case("scale_by_position", "eight periods", compiled_as="scale_by_position")
def scale_by_position(given: Inputs) -> Case:
    x = given.normal(given.tokens, given.hidden)
    positions = given.integers(0, POSITIONS, given.tokens, 3)
    call = given.call("scale_by_position", x, given.normal(PERIODS), POSITIONS // PERIODS, positions)
    return Case(call, 2 * size(x), precision="float32")


@case("rotate", "1-D positions", axes=1)
@case("rotate", "3-D positions", compiled_as="rotate", axes=3)
def rotate(given: Inputs, axes: int) -> Case:
    x = given.normal(given.tokens, given.shape.heads, given.shape.rope_width)
    return Case(given.call("rotate", x, *given.rope(axes)), 2 * size(x), precision="float32")


@case("scatter", "shuffled pages", compiled_as="scatter")
def scatter(given: Inputs) -> Case:
    width = given.shape.rank + given.shape.rope_width
    batch = given.batch()
    rows = given.normal(given.tokens, width)
    cache = given.cache(batch, given.stored(given.keys, width))
    bytes_moved = rows.numel() * (4 + cache.element_size())
    return Case(given.call("scatter", rows, batch.slots, cache), bytes_moved, precision="exact")


@case("scatter", "grouped")
def scatter_grouped(given: Inputs) -> Case:
    shape = given.gqa_shape
    batch = given.batch()
    cached_rows = given.stored(given.keys, shape.groups, shape.rank + shape.rope_width)
    cache = given.grouped_cache(batch, cached_rows, shape.rank)
    rows = given.normal(given.tokens, shape.row_width)
    return Case(given.call("scatter", rows, batch.slots, cache), 6 * rows.numel(), precision="exact")


@case("scatter", "int8 cache", compiled_as="scatter, int8")
def scatter_int8(given: Inputs) -> Case:
    batch = given.batch()
    rows = given.normal(given.tokens, given.shape.row_width)
    cache = as_int8(given.cache(batch, given.stored(given.keys, rows.shape[1])), given.shape.groups, given.shape.rank)
    return Case(given.call("scatter", rows, batch.slots, cache), 5 * rows.numel(), precision="exact")


@case("write_cache", "fused, 1-D positions", method="write_cache", axes=1)
@case("write_cache", "fused, 3-D positions", method="write_cache", axes=3)
@case("write_cache", "spliced, 1-D positions", method="write_cache_spliced", axes=1)
@case("write_cache", "spliced, 3-D positions", method="write_cache_spliced", axes=3)
def write_cache(given: Inputs, method: str, axes: int) -> Case:
    plain = scatter(given)
    kv, slots, cache = plain.call.arguments.values()
    fused = given.call("write_cache", kv, given.norm(given.shape.rank), *given.rope(axes), slots, cache)
    return Case(Call(given.backend, method, fused.arguments), plain.bytes)


@case("write_cache", "interleaved, 3-D positions", compiled_as="write_cache", diagnostic=False)
def write_cache_interleaved(given: Inputs) -> Case:
    """DeepSeek's RoPE is interleaved, and a batch's positions always have three columns."""
    base = write_cache(given, "write_cache", axes=3)
    return base.replacing(rope=replace(base.call.arguments["rope"], interleaved=True))
