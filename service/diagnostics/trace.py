"""A prompt's way through the model, kernel by kernel: the time, the error, and where values stop being finite."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from latentserve.kernels.cases.compare import compare, outputs
from latentserve.kernels.interceptor import Call
from latentserve.model.decoder import Decoder
from latentserve.service.diagnostics.inventory import Setting, setting
from latentserve.service.diagnostics.tracer import watch
from latentserve.service.engine.request import Request


@dataclass(frozen=True)
class NonFinite:
    index: list[int]  # in the kernel's output; the first axis is the token
    value: str


@dataclass(frozen=True)
class TraceEntry:
    layer: int | None  # None for the embedding and the head
    kernel: str
    seconds: float
    max_abs_error: float | None  # against the reference in float64, on the same input
    max_abs_value: float
    wrong_integers: int  # chosen keys or experts that differ from the reference's, as near ties may
    non_finite: NonFinite | None


@dataclass(frozen=True)
class TraceReport(Setting):
    first_non_finite: TraceEntry | None
    seconds_by_kernel: dict[str, float]
    results: list[TraceEntry]


def trace(decoder: Decoder, request: Request) -> Iterator[TraceReport | None]:
    """None after each layer, and at last the report."""
    entries: list[TraceEntry] = []

    def watcher(layer: int | None, call: Call) -> Any:
        clock = []

        def timed(call: Call) -> Any:
            decoder.backend.synchronize()
            start, result = time.perf_counter(), call()
            decoder.backend.synchronize()
            clock.append(time.perf_counter() - start)
            return result

        result, difference = compare(decoder.backend, call, timed)
        errors = difference.error, difference.magnitude, difference.wrong_integers
        entries.append(TraceEntry(layer, call.method, clock[0], *errors, _first_non_finite(call, result)))
        return result

    yield from watch(decoder, request, watcher)
    totals: defaultdict[str, float] = defaultdict(float)
    for entry in entries:
        totals[entry.kernel] += entry.seconds
    yield TraceReport(
        **setting(decoder.backend, decoder.spec.shape),
        first_non_finite=next((entry for entry in entries if entry.non_finite), None),
        seconds_by_kernel=dict(sorted(totals.items(), key=lambda total: -total[1])),
        results=entries,
    )


def _first_non_finite(call: Call, result: Any) -> NonFinite | None:
    output = outputs(call, result)[0]
    if (finite := output.isfinite()).all():
        return None
    index = (~finite).nonzero()[0].tolist()
    return NonFinite(index, str(float(output[tuple(index)])))
