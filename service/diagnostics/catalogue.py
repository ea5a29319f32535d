"""Every case, by kernel and name."""

from collections.abc import Callable, Sequence
from functools import partial

from latentserve.kernels.operands import GELU
from latentserve.service.diagnostics import adapter_cases as adapter
from latentserve.service.diagnostics import attention_cases as attention
from latentserve.service.diagnostics import dense_cases as dense
from latentserve.service.diagnostics import recurrence_cases as recurrence
from latentserve.service.diagnostics import step_cases as step
from latentserve.service.diagnostics import value_cases as value
from latentserve.service.diagnostics.case import Case
from latentserve.service.diagnostics.inputs import Inputs

INT8 = "int8 cache"

CASES: dict[tuple[str, str], Callable[[Inputs], Case]] = {
    ("embed", "rows"): dense.embed,
    ("linear", "plain"): dense.linear,
    ("linear", "norm, bias, gate and residual"): dense.fused_linear,
    ("linear", "GELU gate"): partial(dense.fused_linear, gate=GELU),
    ("norm", "RMS"): partial(dense.norm, centred=False),
    ("norm", "layer"): partial(dense.norm, centred=True),
    ("log_softmax", "rows"): dense.log_softmax,
    ("rotate", "1-D positions"): partial(dense.rotate, axes=1),
    ("rotate", "3-D positions"): partial(dense.rotate, axes=3),
    ("scatter", "shuffled pages"): partial(dense.write, method="scatter"),
    ("scatter", "grouped"): dense.scatter_grouped,
    ("scatter", INT8): dense.scatter_int8,
    ("write_cache", "fused, 1-D positions"): partial(dense.write, method="write_cache"),
    ("write_cache", "fused, 3-D positions"): partial(dense.write, method="write_cache", axes=3),
    ("write_cache", "spliced, 1-D positions"): partial(dense.write, method="write_cache_spliced"),
    ("write_cache", "spliced, 3-D positions"): partial(dense.write, method="write_cache_spliced", axes=3),
    ("project_k_thd", "strided"): partial(dense.project, method="project_k_thd"),
    ("project_v_htr", "strided"): partial(dense.project, method="project_v_htr"),
    ("mask_to_bias", "broadcast"): attention.mask_to_bias,
    ("attend", "causal"): attention.absorbed,
    ("attend", "causal, clamp counted"): attention.counted_tiles,
    ("attend", "causal, clamp off"): attention.unclamped,
    ("attend", "2-vec documents"): partial(attention.absorbed, mask=attention.documents),
    ("attend", "2-vec bidirectional"): partial(attention.absorbed, mask=attention.bidirectional),
    ("attend", "bias"): partial(attention.absorbed, mask=attention.checkerboard),
    ("attend", "sliding window"): partial(attention.absorbed, windowed=True),
    ("attend", "sparse"): attention.sparse,
    ("attend", INT8): attention.on_int8_cache,
    ("attend_grouped", "causal"): attention.grouped,
    ("attend_grouped", "causal, clamp counted"): partial(attention.counted_tiles, path=attention.grouped),
    ("attend_grouped", "2-vec documents"): partial(attention.grouped, mask=attention.documents),
    ("attend_grouped", "bias"): partial(attention.grouped, mask=attention.checkerboard),
    ("attend_grouped", "sliding window"): partial(attention.grouped, windowed=True),
    ("attend_grouped", "sink logits"): attention.with_sink_logits,
    ("attend_grouped", INT8): partial(attention.on_int8_cache, path=attention.grouped),
    ("attend_expanded", "causal"): attention.expanded,
    ("attend_expanded", "2-vec documents"): partial(attention.expanded, mask=attention.documents),
    ("select_keys", "with ties"): attention.select_keys,
    ("route", "sigmoid"): dense.route,
    ("route", "softmax, with gains"): dense.route_with_gains,
    ("experts", "grouped"): dense.experts,
    ("experts", "biased, with a clamped gate"): partial(dense.experts, biased=True),
    ("experts", "with adapters"): adapter.experts,
    ("lay_out", "three kinds of mask"): step.lay_out,
    ("sample", "every setting"): step.sample,
    ("scale", "with a residual"): value.scale,
    ("gate", "GELU"): value.gate,
    ("cap", "logits"): value.cap,
    ("scale_by_position", "eight periods"): value.scale_by_position,
    ("modulate", "by each value"): partial(value.modulate, one_factor=False),
    ("modulate", "by one sigmoid"): partial(value.modulate, one_factor=True),
    ("convolve", "with a bias"): partial(recurrence.convolve, silu=False),
    ("convolve", "with SiLU"): partial(recurrence.convolve, silu=True),
    ("delta_rule", "a decay for each head"): partial(recurrence.delta_rule, by_row=False),
    ("delta_rule", "a decay for each channel"): partial(recurrence.delta_rule, by_row=True),
    ("gelu", "values"): value.gelu,
    ("low_rank", "rows"): partial(adapter.rows, embedding=False),
    ("low_rank", "an embedding"): partial(adapter.rows, embedding=True),
    ("low_rank", "heads"): adapter.heads,
}


def cases_of(kernels: Sequence[str]) -> list[tuple[str, str]]:
    return [(kernel, case) for kernel, case in CASES if kernel in kernels]
