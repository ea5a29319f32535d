"""A prompt's way through the model, kernel by kernel: the time, the error, and where values stop being finite."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from latentserve.kernels.cases.compare import compare, outputs
from latentserve.kernels.interceptor import Call
from latentserve.model.decoder import Decoder
from latentserve.service.diagnostics.inventory import RunInfo, run_info
from latentserve.service.diagnostics.tracer import watch
from latentserve.service.engine.request import Request


@dataclass(frozen=True)
class NonFinite:
    index: list[int]  # in the kernel's output; the first axis is the token
    value: str


@dataclass(frozen=True)
class TraceEntry:
    """One call of a kernel."""

    layer: int | None  # None for the embedding and the LM head
    kernel: str
    seconds: float
    max_abs_error: float | None  # against the reference in float64, on the same input
    max_abs_value: float
    wrong_integers: int  # chosen keys or experts that differ from the reference's, as near ties may
    non_finite: NonFinite | None


@dataclass(frozen=True)
class TraceReport(RunInfo):
    first_non_finite: TraceEntry | None
    seconds_by_kernel: dict[str, float]
    results: list[TraceEntry]


def trace(decoder: Decoder, request: Request) -> Iterator[TraceReport | None]:
    """Run the prompt a layer at a time. Yields None after each layer, and then the report."""
    backend = decoder.backend
    entries: list[TraceEntry] = []

    def watcher(layer: int | None, call: Call) -> Any:
        seconds = 0.0

        def run_timed(call: Call) -> Any:
            nonlocal seconds
            backend.synchronize()
            start = time.perf_counter()
            result = call()
            backend.synchronize()
            seconds = time.perf_counter() - start
            return result

        result, difference = compare(backend, call, run_timed)
        entry = TraceEntry(
            layer=layer,
            kernel=call.method,
            seconds=seconds,
            max_abs_error=difference.error,
            max_abs_value=difference.magnitude,
            wrong_integers=difference.wrong_integers,
            non_finite=_first_non_finite(call, result),
        )
        entries.append(entry)
        return result

    yield from watch(decoder, request, watcher)
    totals: defaultdict[str, float] = defaultdict(float)
    for entry in entries:
        totals[entry.kernel] += entry.seconds
    yield TraceReport(
        **run_info(backend, decoder.spec.shape),
        first_non_finite=next((entry for entry in entries if entry.non_finite), None),
        seconds_by_kernel=dict(sorted(totals.items(), key=lambda total: -total[1])),
        results=entries,
    )


def _first_non_finite(call: Call, result: Any) -> NonFinite | None:
    output = outputs(call, result)[0]
    finite = output.isfinite()
    if finite.all():
        return None
    index = (~finite).nonzero()[0].tolist()
    return NonFinite(index, str(float(output[tuple(index)])))
