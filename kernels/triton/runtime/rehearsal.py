"""One call of every kernel, laid out as a model with a given attention shape would make it.

The tensors are never filled: the calls are there to be compiled. The hidden size is taken to be H * V, and the
vocabulary, the experts and the indexer are DeepSeek-V3.2's. For a shape of one group, the grouped call is Llama 3's.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from latentserve.kernels.backend import Backend
from latentserve.kernels.batch import Batch, Chunk
from latentserve.kernels.blocks import OWN_FORMS, Blocks, Form
from latentserve.kernels.caches import Int8Cache
from latentserve.kernels.low_rank import Bank, Factors
from latentserve.kernels.operands import (
    GELU,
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
)
from latentserve.kernels.ops import Weight

PAGE = 16
VOCABULARY = 129_280
EXPERTS, EXPERT_WIDTH, EXPERTS_CHOSEN = 256, 2048, 8
INDEX_HEADS, INDEX_WIDTH, KEYS_CHOSEN = 64, 128, 2048
Q4_K, Q6_K = Form(range(16), 256, offsets=torch.float16, factors=True), Form(range(-32, 32), 256, 16, factors=True)
GROUPED = 32, 8, 128, 128  # H, G, R, E


def rehearsal(
    backend: Backend, shape: Sequence[int], lengths: Sequence[tuple[int, int]] = ((1, 700), (40, 40))
) -> dict[str, Callable[[], object]]:
    """`shape` is (H, R, D, E, V, G), and `lengths` holds a (q_len, kv_len) for each sequence."""
    heads, rank, nope_width, rope_width, value_width, groups = shape
    batch = Batch.build(backend, [Chunk(q_len, kv_len, range(kv_len // PAGE + 1)) for q_len, kv_len in lengths], PAGE)
    tokens, keys, hidden = sum(batch.q_lens), sum(batch.kv_lens), heads * value_width
    empty, integers = backend.empty, partial(backend.empty, dtype=torch.int32)

    def matrix(*size: int, gated: Gate | bool = False, exact: bool = False) -> Weight:
        return backend.pack(Matrix(empty(*size), gated=gated), exact=exact)

    def in_blocks(form: Form, outputs: int, inputs: int, count: int | None = None, gated: bool = False) -> Weight:
        blocks, groups = -(-inputs // form.block), -(-inputs // form.block) * form.block // form.group
        parts = {"scales": empty(outputs, blocks, dtype=form.scales)}
        parts |= {"offsets": empty(outputs, blocks, dtype=form.offsets)} if form.offsets else {}
        factors = ("factors", "offset_factors")[: form.factors * len(parts)]
        parts |= {name: empty(outputs, groups, dtype=torch.int8) for name in factors}
        one = Blocks.of(form, empty(outputs, inputs, dtype=torch.uint8), None, **parts)
        one = one.with_parts({"balance": empty(inputs)}) if form.turned else one
        return backend.pack_blocks([one] * (count or 1), count, gated=gated)

    x, norm, head = empty(tokens, hidden), Norm(empty(hidden), 1e-6), matrix(VOCABULARY, hidden)
    kv, latent_norm = empty(tokens, rank + rope_width), Norm(empty(rank), 1e-6)
    cache, rope = (
        backend.new_cache(8, PAGE, rank + rope_width),
        Rope(empty(8, 2, rope_width // 2), integers(rope_width // 2), True),
    )
    queries, q_latent = empty(tokens, heads, nope_width + rope_width), empty(tokens, heads, rank)
    q_nope, q_rope = queries[..., :nope_width], queries[..., nope_width:]
    attend = partial(backend.attend, q_latent, q_rope, cache, batch, 0.1)
    int8_cache = Int8Cache.empty(8, PAGE, 1, rank, rope_width, backend.device)
    expanded = queries, empty(keys, *queries.shape[1:]), empty(keys, heads, value_width)
    index = empty(tokens, INDEX_HEADS, INDEX_WIDTH), empty(tokens, INDEX_HEADS), backend.new_cache(8, PAGE, INDEX_WIDTH)
    router = Router("sigmoid", EXPERTS_CHOSEN, 8, 4, True, 2.5, empty(EXPERTS))
    routing = Routing(integers(tokens, EXPERTS_CHOSEN), empty(tokens, EXPERTS_CHOSEN))
    gpt_oss = Gate(1.702, limit=7.0, shift=1.0)
    biased = [
        backend.pack(Matrix(empty(EXPERTS, *size), empty(EXPERTS, size[0]), gate))
        for size, gate in (((2 * EXPERT_WIDTH, hidden), gpt_oss), ((hidden, EXPERT_WIDTH), False))
    ]
    stacks = matrix(EXPERTS, 2 * EXPERT_WIDTH, hidden, gated=True), matrix(EXPERTS, hidden, EXPERT_WIDTH)
    htr = empty(heads, tokens, rank).transpose(0, 1)
    g_heads, groups, g_rank, g_rope = (heads, groups, rank, rope_width) if groups > 1 else GROUPED
    grouped = None, empty(tokens, g_heads, g_rope), backend.new_cache(8, PAGE, groups * (g_rank + g_rope))
    whole, real, rows = integers(4), empty(4), integers(tokens)
    seats = Seats(integers(4, 16), whole, whole, whole, whole, integers(4, 256, 2))
    samplers = Samplers(*[real] * 6, *[whole] * 4, *[integers(4, 256), empty(4, VOCABULARY)])
    places = Places(rows, rows, rows, rows, rows, empty(tokens, dtype=torch.int64), integers(4, VOCABULARY // 32))
    logits = empty(tokens, VOCABULARY)
    by_group, by_head = empty(tokens, 16, 128), empty(tokens, 32, 128)
    delta = by_group, by_group, by_head, by_head, empty(tokens, 32)
    bank = Bank.of([Factors(empty(1, 16, hidden), empty(1, 16, 64), integers(hidden // 64 + 1, 3), hidden)])
    return {
        "lay_out": partial(backend.lay_out, seats, integers(len(lengths)), batch),
        "embed": partial(backend.embed, integers(tokens), head),
        "linear": partial(backend.linear, x, matrix(hidden, hidden), residual=x),
        "linear, narrow": partial(backend.linear, x, matrix(rank + rope_width, hidden), norm=norm),
        "linear, gated": partial(backend.linear, x, matrix(8 * hidden, hidden, gated=True), norm=norm),
        "linear, output head": partial(backend.linear, x, head, norm=norm),
        "linear, exact": partial(backend.linear, x, matrix(EXPERTS, hidden, exact=True)),
        "linear, int4": partial(backend.linear, x, in_blocks(OWN_FORMS["int4"], 8 * hidden, hidden, gated=True)),
        "linear, Q4_K": partial(backend.linear, x, in_blocks(Q4_K, hidden, hidden), residual=x),
        "linear, Q6_K": partial(backend.linear, x, (coded_head := in_blocks(Q6_K, VOCABULARY, hidden))),
        "embed, Q6_K": partial(backend.embed, integers(tokens), coded_head),
        "norm": partial(backend.norm, x, norm),
        "log_softmax": partial(backend.log_softmax, logits),
        "sample": partial(
            backend.sample, logits, LogProbs(logits, integers(tokens), empty(tokens)), samplers, places, 5
        ),
        "rotate": partial(backend.rotate, q_rope, rope, batch.positions, out=q_rope),
        "scatter": partial(backend.scatter, kv, batch.slots, cache),
        "write_cache": partial(backend.write_cache, kv, latent_norm, rope, batch.positions, batch.slots, cache),
        "project_k_thd": partial(backend.project_k_thd, q_nope, matrix(heads, rank, nope_width)),
        "project_v_htr": partial(backend.project_v_htr, htr, matrix(heads, value_width, rank)),
        "mask_to_bias": partial(backend.mask_to_bias, empty(tokens, keys, dtype=torch.bool), (1, 1, tokens, keys)),
        "attend": attend,
        "attend, sparse": partial(attend, indices=integers(tokens, KEYS_CHOSEN)),
        "scatter, int8": partial(backend.scatter, kv, batch.slots, int8_cache),
        "attend, int8": partial(backend.attend, q_latent, q_rope, int8_cache, batch, 0.1),
        "attend_grouped": partial(backend.attend_grouped, *grouped, batch, 0.1, groups),
        "attend_grouped, sinks": partial(
            backend.attend_grouped, *grouped, batch, 0.1, groups, sink_logits=empty(g_heads)
        ),
        "attend_expanded": partial(backend.attend_expanded, *expanded, batch, 0.1),
        "select_keys": partial(backend.select_keys, *index, batch, KEYS_CHOSEN),
        "route": partial(backend.route, empty(tokens, EXPERTS), router),
        "experts": partial(backend.experts, x, routing, *stacks, x),
        "experts, biased": partial(backend.experts, x, routing, biased[0], biased[1], None),
        "scale": partial(backend.scale, x, 0.5, residual=x),
        "gate": partial(backend.gate, x, x, GELU),
        "gelu": partial(backend.gelu, x),
        "low_rank": partial(backend.low_rank, x, bank, rows, x),
        "low_rank, embedding": partial(backend.low_rank, rows, bank, rows, x),
        "modulate": partial(backend.modulate, x, x[:, :1], sigmoid=True),
        "convolve": partial(backend.convolve, x, empty(4, hidden), empty(batch.states, 3, hidden), batch, silu=True),
        "delta_rule": partial(
            backend.delta_rule, *delta, Decay(empty(32), empty(32, 128)), empty(batch.states, 32, 8, 128, 16), batch
        ),
        "cap": partial(backend.cap, logits, 30.0),
        "scale_by_position": partial(backend.scale_by_position, x, real, 8192, batch.positions),
    }
