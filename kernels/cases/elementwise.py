"""Cases for the ops that work on each token by itself: norms, activations, RoPE and the KV cache's writes."""

from dataclasses import replace

from latentserve.kernels.caches import IntegerCache
from latentserve.kernels.cases.case import POSITIONS, Case, Inputs, Precision, case, nbytes
from latentserve.kernels.interceptor import Call
from latentserve.kernels.operands import GELU

PERIODS = 8


@case("norm", "RMS", compiled_as="norm", layer_norm=False)
@case("norm", "layer", layer_norm=True)
def norm(inputs: Inputs, layer_norm: bool) -> Case:
    x = inputs.normal(inputs.tokens, inputs.hidden)
    return Case(inputs.call("norm", x, inputs.norm(inputs.hidden, bias=layer_norm)), 2 * nbytes(x), precision="float32")


@case("scale", "with a residual", compiled_as="scale")
def scale(inputs: Inputs) -> Case:
    x, residual = inputs.normal(2, inputs.tokens, inputs.hidden)
    return Case(inputs.call("scale", x, 0.3, residual=residual), 3 * nbytes(x), precision="float32")


@case("gate", "GELU", compiled_as="gate")
def gate(inputs: Inputs) -> Case:
    x, up = inputs.normal(2, inputs.tokens, inputs.hidden)
    return Case(inputs.call("gate", x, up, GELU), 3 * nbytes(x), precision="float32")


@case("gelu", "values", compiled_as="gelu")
def gelu(inputs: Inputs) -> Case:
    x = 3 * inputs.normal(inputs.tokens, inputs.hidden)
    return Case(inputs.call("gelu", x), 2 * nbytes(x), precision="float32")


@case("modulate", "by each value", one_factor=False)
@case("modulate", "by one sigmoid", compiled_as="modulate", one_factor=True)
def modulate(inputs: Inputs, one_factor: bool) -> Case:
    x, by = inputs.normal(2, inputs.tokens, inputs.hidden)
    call = inputs.call("modulate", x, by[:, :1] if one_factor else by, sigmoid=one_factor)
    return Case(call, (2 if one_factor else 3) * nbytes(x), precision="float32")


@case("cap", "logits", compiled_as="cap")
def cap(inputs: Inputs) -> Case:
    x = 20 * inputs.normal(inputs.tokens, inputs.hidden)
    return Case(inputs.call("cap", x, 30.0), 2 * nbytes(x), precision="float32")


@case("scale_by_position", "eight periods", compiled_as="scale_by_position")
def scale_by_position(inputs: Inputs) -> Case:
    x = inputs.normal(inputs.tokens, inputs.hidden)
    positions = inputs.integers(0, POSITIONS, inputs.tokens, 3)
    call = inputs.call("scale_by_position", x, inputs.normal(PERIODS), POSITIONS // PERIODS, positions)
    return Case(call, 2 * nbytes(x), precision="float32")


@case("rotate", "1-D positions", axes=1)
@case("rotate", "3-D positions", compiled_as="rotate", axes=3)
def rotate(inputs: Inputs, axes: int) -> Case:
    x = inputs.normal(inputs.tokens, inputs.shape.heads, inputs.shape.rope_width)
    return Case(inputs.call("rotate", x, *inputs.rope(axes)), 2 * nbytes(x), precision="float32")


@case("scatter", "shuffled pages", compiled_as="scatter")
def scatter(inputs: Inputs) -> Case:
    width = inputs.shape.rank + inputs.shape.rope_width
    batch = inputs.batch()
    rows = inputs.normal(inputs.tokens, width)
    cache = inputs.cache(batch, inputs.stored(inputs.keys, width))
    bytes_moved = rows.numel() * (4 + cache.element_size())
    return Case(inputs.call("scatter", rows, batch.slots, cache), bytes_moved, precision="exact")


@case("scatter", "grouped", grouped=True, int8=False)
@case("scatter", "int8 cache", compiled_as="scatter, int8", grouped=False, int8=True)
def scatter_to_kv_cache(inputs: Inputs, grouped: bool, int8: bool) -> Case:
    """The CPU sums a vector's norm or Hadamard transform in fp32, so its codes may differ from torch's by 1."""
    shape = inputs.gqa_shape if grouped else inputs.shape
    batch = inputs.batch()
    cache = inputs.kv_cache(batch, inputs.stored(inputs.keys, shape.row_width), shape, int8)
    rows = inputs.normal(inputs.tokens, shape.row_width)
    bytes_moved = nbytes(rows) + inputs.tokens * inputs.backend.kv_row_bytes(shape, int8)
    precision: Precision = "exact"
    if isinstance(cache, IntegerCache):
        precision = "int8" if int8 else "dtype"
    return Case(inputs.call("scatter", rows, batch.slots, cache), bytes_moved, precision=precision)


@case("rotate_and_scatter", "half of each head", compiled_as="rotate_and_scatter")
def rotate_and_scatter(inputs: Inputs) -> Case:
    head_width = 2 * inputs.shape.rope_width
    shape = inputs.gqa_shape._replace(rank=head_width, rope_width=head_width)
    batch = inputs.batch()
    cache = inputs.kv_cache(batch, inputs.stored(inputs.keys, shape.row_width), shape)
    queries = inputs.normal(inputs.tokens, shape.heads, head_width)
    rows = inputs.normal(inputs.tokens, shape.row_width)
    call = inputs.call("rotate_and_scatter", queries, rows, *inputs.rope(3), batch.slots, cache)
    return Case(call, nbytes(queries, rows) + 2 * rows.numel())


@case("write_cache", "fused, 1-D positions", method="write_cache", axes=1)
@case("write_cache", "fused, 3-D positions", method="write_cache", axes=3)
@case("write_cache", "spliced, 1-D positions", method="write_cache_spliced", axes=1)
@case("write_cache", "spliced, 3-D positions", method="write_cache_spliced", axes=3)
def write_cache(inputs: Inputs, method: str, axes: int) -> Case:
    plain = scatter_to_kv_cache(replace(inputs, shape=inputs.shape._replace(groups=1)), grouped=False, int8=False)
    kv, slots, cache = plain.call.arguments.values()
    fused = inputs.call("write_cache", kv, inputs.norm(inputs.shape.rank), *inputs.rope(axes), slots, cache)
    return Case(Call(inputs.backend, method, fused.arguments), plain.bytes)


@case("write_cache", "interleaved, 3-D positions", compiled_as="write_cache", diagnostic=False)
def write_cache_interleaved(inputs: Inputs) -> Case:
    """DeepSeek's RoPE is interleaved, and a batch's positions always have three columns."""
    base = write_cache(inputs, "write_cache", axes=3)
    return base.replacing(rope=replace(base.call.arguments["rope"], interleaved=True))
