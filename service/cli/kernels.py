"""`latentserve check`, `bench kernels` and `bench attention`. They need no model and no web packages."""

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
from latentserve.service.cli.options import AttentionBenchOptions, KernelOptions
from latentserve.service.cli.tables import print_table
from latentserve.service.diagnostics import benchmark
from latentserve.service.diagnostics.check import CheckReport, check
from latentserve.service.diagnostics.inventory import RunInfo
from latentserve.service.diagnostics.same_bits import CONFIGS, Agreement, agreements
from latentserve.service.diagnostics.settings import read_kernels, read_lengths, read_shape
from latentserve.service.diagnostics.timing import Ceilings
from latentserve.service.engine.machine import limit_torch_threads, usable_cores

Item = TypeVar("Item")


def run_check(options: KernelOptions, as_json: bool) -> bool:
    """Print the report of `latentserve check`, and return whether everything passed."""
    backend, shape, kernels = _read_options(options)
    results = _with_progress(check(backend, shape, kernels, options.seed), "Checking", len(cases_of(kernels)))
    report = CheckReport.of(backend, shape, results)
    digests: list[Agreement] = []
    if backend.name == "cpu" and backend.dtype == torch.bfloat16 and not options.kernels:
        digests = _with_progress(agreements(backend.quantization, backend.threads), "Hashing", len(CONFIGS))
    passed = report.passed and all(agreement.passed for agreement in digests)
    if as_json:
        same_bits = [asdict(agreement) | {"passed": agreement.passed} for agreement in digests]
        print(json.dumps(asdict(report) | {"passed": passed, "same_bits": same_bits}, indent=2))
    else:
        _print_check(report, digests)
    return passed


def _print_check(report: CheckReport, digests: list[Agreement]) -> None:
    rows = []
    for result in report.results:
        verdict = "ok" if result.passed else "WRONG"
        error = _format_error(result.max_abs_error)
        tolerance = _format_error(result.tolerance)
        rows.append((result.kernel, result.case, error, tolerance, verdict))
    print_table(_title(report), ("kernel", "case", "error", "tolerance", "result"), rows, labels=2)
    for result in report.results:
        if result.problem:
            print(f"{result.kernel} ({result.case}): {result.problem}")
    wrong = dict.fromkeys(result.kernel for result in report.results if not result.passed)
    print(f"Wrong: {', '.join(wrong)}" if wrong else f"All {len(report.results)} cases agree with float64.")
    for agreement in digests:
        verdict = "the release's bits" if agreement.passed else f"OTHER BITS than the release's {agreement.release}"
        print(f"The built-in model ({agreement.case}) gives {agreement.digest}: {verdict}.")


def run_benchmark(
    options: KernelOptions, q_lens: str, kv_lens: str, as_json: bool, given_ceilings: str = ""
) -> dict[str, Any]:
    """Print and return the report of `latentserve bench kernels`. `given_ceilings` is an earlier report's, as JSON."""
    backend, shape, kernels = _read_options(options)
    default = benchmark.default_lengths(backend.interpreted)
    lengths = read_lengths(_integers("--q-lens", q_lens), _integers("--kv-lens", kv_lens), default)
    inputs = Inputs(backend, shape, lengths, options.seed)
    ceilings = Ceilings(**json.loads(given_ceilings)) if given_ceilings else Ceilings.measure(backend)
    results = _with_progress(benchmark.benchmark(inputs, ceilings, kernels), "Timing", len(cases_of(kernels)))
    report = benchmark.BenchmarkReport.of(inputs, ceilings, results)
    savings: list[benchmark.Saving] = []
    if "attend" in kernels and lengths is benchmark.LENGTHS:
        savings = _with_progress(benchmark.savings(backend, shape, options.seed), "Comparing", len(benchmark.SAVINGS))
    document = asdict(report) | {"savings": [asdict(saving) for saving in savings]}
    if as_json:
        print(json.dumps(document, indent=2))
    else:
        _print_benchmark(report, savings)
    return document


def _print_benchmark(report: benchmark.BenchmarkReport, savings: list[benchmark.Saving]) -> None:
    headers = ("kernel", "case", "torch's form", "ms", "GB/s", "GFLOP/s", "ceiling", "share", "x torch")
    print_table(_title(report), headers, map(_timing_row, report.results), labels=3)
    print(f"Queries {report.q_lens} over keys {report.kv_lens}.", end=" ")
    print(f"Ceilings: {report.ceilings.gb_per_s:.0f} GB/s from memory, {report.ceilings.gflop_per_s:.0f} GFLOP/s.")
    for saving in savings:
        times = f"{saving.seconds * 1e3:.1f} ms, {saving.baseline_seconds * 1e3:.1f} ms"
        print(f"{saving.ratio:.2f} times as fast: {saving.name} ({times}).")


def _timing_row(timing: benchmark.Timing) -> tuple[str, ...]:
    ceiling_unit = "GB/s" if timing.ceiling == "memory" else "GFLOP/s"
    return (
        timing.kernel,
        timing.case,
        timing.torch_form,
        f"{timing.seconds * 1e3:.3f}",
        f"{timing.gb_per_s:.1f}",
        f"{timing.gflop_per_s:.1f}" if timing.gflop_per_s else "",
        f"{timing.ceiling_rate:.1f} {ceiling_unit}",
        f"{timing.ceiling_share:.0%}",
        f"{timing.torch_ratio:.2f}",
    )


def run_attention_benchmark(options: AttentionBenchOptions, as_json: bool) -> None:
    """Print the report of `latentserve bench attention`."""
    from latentserve.service.bench import functional

    lengths = _integers("--tokens", options.tokens)
    heads = _integers("--heads", options.heads)
    if len(heads) != 3 or min(lengths + heads) < 1:
        raise ValueError("--heads takes three numbers, such as 32,8,128. They and --tokens must be above 0.")
    torch.set_num_threads(options.threads or usable_cores())
    backend = get_backend("auto", options.dtype)
    measured = functional.measure(backend, options.batch, functional.Heads(*heads), lengths)
    timings = _with_progress(measured, "Timing", len(lengths) * functional.PROBLEMS_PER_LENGTH)
    if as_json:
        print(json.dumps([asdict(timing) | {"speedup": timing.speedup} for timing in timings], indent=2))
        return
    names = list(dict.fromkeys(name for timing in timings for name in timing.seconds))
    rows = []
    for timing in sorted(timings, key=lambda timing: timing.case):
        times = (f"{timing.seconds[name] * 1e3:.3f}" if name in timing.seconds else "" for name in names)
        megabytes = f"{timing.allocated_bytes / 1e6:.1f}"
        rows.append((timing.case, str(timing.tokens), *times, f"{timing.speedup:.2f}", megabytes))
    title = f"Milliseconds on {backend.device}, {backend.threads} threads, {backend.dtype}, a batch of {options.batch}"
    print_table(title, ("case", "tokens", *names, "x fastest peer", "our MB"), rows)


def _read_options(options: KernelOptions) -> tuple[Backend, Shape, tuple[str, ...]]:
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


def _title(run: RunInfo) -> str:
    how = "interpreted" if run.interpreted else f"{run.threads} threads"
    shape = f"[H, R, D, E, V] = {run.shape}" + (f" in {run.groups} groups" if run.groups > 1 else "")
    types = f"{run.dtype} with {run.quantization} weights" if run.quantization else run.dtype
    return f"{run.backend} backend on {run.device}, {how}, {types}, {shape}"


def _format_error(value: float | None) -> str:
    """Format an error or a tolerance."""
    if value is None:
        return "-"
    return f"{value:.1e}" if value else "0"
