"""`latentserve check` and `latentserve bench kernels`. They need no model and no web packages."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, TypeVar

import torch
from rich.console import Console
from rich.progress import track

from latentserve.kernels.backend import Backend, get_backend
from latentserve.kernels.cases.case import Inputs
from latentserve.kernels.cases.catalogue import cases_of
from latentserve.kernels.operands import Shape
from latentserve.service.cli.options import KernelOptions
from latentserve.service.cli.tables import print_table
from latentserve.service.diagnostics import benchmark
from latentserve.service.diagnostics.ceilings import Ceilings
from latentserve.service.diagnostics.check import CheckReport, check
from latentserve.service.diagnostics.inventory import Setting
from latentserve.service.diagnostics.same_bits import CONFIGS, agreements
from latentserve.service.diagnostics.settings import read_kernels, read_lengths, read_shape
from latentserve.service.engine.machine import limit_torch_threads, usable_cores

Item = TypeVar("Item")


def run_check(options: KernelOptions, as_json: bool) -> bool:
    backend, shape, kernels = _read(options)
    results = _with_progress(check(backend, shape, kernels, options.seed), "Checking", len(cases_of(kernels)))
    report = CheckReport.of(backend, shape, results)
    whole = backend.name == "cpu" and backend.dtype == torch.bfloat16 and not options.kernels
    bits = _with_progress(agreements(backend.quantization, backend.threads), "Hashing", len(CONFIGS)) if whole else []
    passed = report.passed and all(one.passed for one in bits)
    if as_json:
        same_bits = [asdict(one) | {"passed": one.passed} for one in bits]
        print(json.dumps(asdict(report) | {"passed": passed, "same_bits": same_bits}, indent=2))
        return passed
    rows = [
        (one.kernel, one.case, _small(one.max_abs_error), _small(one.tolerance), "ok" if one.passed else "WRONG")
        for one in results
    ]
    print_table(_title(report), ("kernel", "case", "error", "tolerance", "result"), rows, labels=2)
    for result in results:
        if result.problem:
            print(f"{result.kernel} ({result.case}): {result.problem}")
    wrong = dict.fromkeys(result.kernel for result in results if not result.passed)
    print(f"Wrong: {', '.join(wrong)}" if wrong else f"All {len(results)} cases agree with float64.")
    for one in bits:
        verdict = "the release's bits" if one.passed else f"OTHER BITS than the release's {one.release}"
        print(f"The built-in model ({one.case}) gives {one.digest}: {verdict}.")
    return passed


def run_benchmark(
    options: KernelOptions, q_lens: str, kv_lens: str, as_json: bool, given_ceilings: str = ""
) -> dict[str, Any]:
    """`given_ceilings` is an earlier report's, as JSON. Without it they are measured."""
    backend, shape, kernels = _read(options)
    default = benchmark.default_lengths(backend.interpreted)
    lengths = read_lengths(_integers("--q-lens", q_lens), _integers("--kv-lens", kv_lens), default)
    inputs = Inputs(backend, shape, lengths, options.seed)
    ceilings = Ceilings(**json.loads(given_ceilings)) if given_ceilings else Ceilings.measure(backend)
    results = _with_progress(benchmark.benchmark(inputs, ceilings, kernels), "Timing", len(cases_of(kernels)))
    report, savings = benchmark.BenchmarkReport.of(inputs, ceilings, results), []
    if "attend" in kernels and lengths is benchmark.LENGTHS:
        savings = _with_progress(benchmark.savings(backend, shape, options.seed), "Comparing", len(benchmark.SAVINGS))
    document = asdict(report) | {"savings": [asdict(saving) for saving in savings]}
    if as_json:
        print(json.dumps(document, indent=2))
        return document
    headers = "kernel", "case", "torch's form", "ms", "GB/s", "GFLOP/s", "ceiling", "share", "x torch"
    print_table(_title(report), headers, [_timing_row(timing) for timing in results], labels=3)
    print(f"Queries {report.q_lens} over keys {report.kv_lens}.", end=" ")
    print(f"Ceilings: {report.ceilings.gb_per_s:.0f} GB/s from memory, {report.ceilings.gflop_per_s:.0f} GFLOP/s.")
    for saving in savings:
        times = f"{saving.seconds * 1e3:.1f} ms, {saving.baseline_seconds * 1e3:.1f} ms"
        print(f"{saving.ratio:.2f} times as fast: {saving.name} ({times}).")
    return document


def _timing_row(timing: benchmark.Timing) -> tuple[str, ...]:
    rates = f"{timing.gb_per_s:.1f}", f"{timing.gflop_per_s:.1f}" if timing.gflop_per_s else ""
    ceiling = f"{timing.ceiling_rate:.1f} {'GB/s' if timing.ceiling == 'memory' else 'GFLOP/s'}"
    ratios = f"{timing.ceiling_share:.0%}", f"{timing.torch_ratio:.2f}"
    return timing.kernel, timing.case, timing.torch_form, f"{timing.seconds * 1e3:.3f}", *rates, ceiling, *ratios


def _read(options: KernelOptions) -> tuple[Backend, Shape, tuple[str, ...]]:
    is_preset = not re.fullmatch(r"[\d\s,\[\]-]+", options.shape)
    shape = read_shape(options.shape if is_preset else _integers("--shape", options.shape))
    kernels = read_kernels(_words(",".join(options.kernels or ())))
    threads = options.threads or usable_cores()
    backend = get_backend(options.backend, options.dtype, threads=threads, quantization=options.quantization)
    limit_torch_threads(backend)
    return backend, shape, kernels


def _words(text: str) -> list[str]:
    return re.findall(r"[^\s,\[\]]+", text)


def _integers(flag: str, text: str) -> list[int]:
    try:
        return [int(word) for word in _words(text)]
    except ValueError as error:
        raise ValueError(f"{flag} is {text!r}, but takes whole numbers with commas between them.") from error


def _with_progress(items: Iterable[Item], label: str, total: int) -> list[Item]:
    # A refresh thread would take time from the kernels.
    return list(track(items, label, total, console=Console(stderr=True), transient=True, auto_refresh=False))


def _title(where: Setting) -> str:
    how = "interpreted" if where.interpreted else f"{where.threads} threads"
    shape = f"[H, R, D, E, V] = {where.shape}" + (f" in {where.groups} groups" if where.groups > 1 else "")
    types = f"{where.dtype} with {where.quantization} weights" if where.quantization else where.dtype
    return f"{where.backend} backend on {where.device}, {how}, {types}, {shape}"


def _small(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}" if value else "0"
