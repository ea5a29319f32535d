"""`make gpu-check`: the Triton tests and then the GPU's figures, in ten minutes, on a host with few packages.

A *figure* is the result of one benchmark in `gpu_figures.py`. Time on a GPU is short. So the most important tests and
figures go first, the report is rewritten after each result, and a benchmark that crashes or hangs costs only itself.
"""

import argparse
import json
import multiprocessing
import os
import re
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from latentserve.kernels.backend import get_backend
from latentserve.service.bench.gpu_figures import FIGURES, measure
from latentserve.service.bench.gpu_sweep import WORK, sweep
from latentserve.service.diagnostics.inventory import inventory
from latentserve.service.diagnostics.settings import SHAPES

TEST_SECONDS = 270
FIGURE_SECONDS = 90  # for any one figure
TOTAL_SECONDS = 570
MAX_TEST_WORKERS = 12  # compiling takes most of the tests' time, and each worker has its own CUDA context

TEST_LIST = Path("tests/gpu_tests.txt")
TOY_TESTS = "triton and (test_masks.py or test_recording.py)"
TEST_RESULT = re.compile(r"\] (?P<outcome>PASSED|FAILED|ERROR|SKIPPED) (?P<test>\S.*?)\s*$")


def run_tests(log: Path, *, toy: bool) -> Iterator[tuple[str, str]]:
    """Yield each test's name and outcome as it ends, and then the whole run's. pytest's output goes to `log`."""
    workers = 1 if toy else min(MAX_TEST_WORKERS, len(os.sched_getaffinity(0)))
    command = [
        *("timeout", "--signal", "INT", "--kill-after", "10", str(TEST_SECONDS)),
        *(sys.executable, "-u", "-m", "pytest", "-v", "--tb=short", "--color=no", "-p", "no:cacheprovider"),
        *("-n", str(workers), "--maxschedchunk", "1"),  # so that the workers take the tests in order
        *("--continue-on-collection-errors", "-k", TOY_TESTS if toy else "triton", f"@{TEST_LIST}"),
    ]
    with (
        log.open("w", buffering=1) as log_file,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process,
    ):
        for line in process.stdout or ():
            log_file.write(line)
            if result := TEST_RESULT.search(line):
                yield result["test"], result["outcome"].lower()
    yield "pytest", {0: "passed", 124: "out of time"}.get(process.returncode, "failed")


def take_figures(
    benchmark: Callable[[str, bool], dict[str, Any]], names: Iterable[str], deadline: float, *, toy: bool
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Run a benchmark for each name and yield its figures. A child process runs them, as a CUDA error is sticky."""
    remaining = list(names)
    while remaining and time.monotonic() < deadline:
        with multiprocessing.get_context("spawn").Pool(1) as child:
            while remaining:
                name = remaining.pop(0)
                allowed = min(FIGURE_SECONDS, deadline - time.monotonic())
                try:
                    yield name, child.apply_async(benchmark, (name, toy)).get(allowed)
                except Exception:
                    yield name, {"error": traceback.format_exc()}
                    break
    for name in remaining:
        yield name, {"error": "There was no time left."}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)  # typer needs pydantic, which the host may lack
    parser.add_argument("--out", type=Path, default="gpu-check.json", help="the report; the tests' log goes beside it")
    parser.add_argument("--toy", action="store_true", help="tiny sizes and a few tests, to try this with no GPU")
    parser.add_argument("--sweep", action="store_true", help="time every kernel's candidate tiles, and nothing else")
    arguments = parser.parse_args()
    check(arguments.out, toy=arguments.toy, only_sweep=arguments.sweep)


def check(out: Path, *, toy: bool, only_sweep: bool = False) -> None:
    if not toy and not torch.cuda.is_available():
        sys.exit("There is no GPU. To try the command itself in the interpreter, run: make gpu-check ARGS=--toy")
    deadline = time.monotonic() + TOTAL_SECONDS
    facts = asdict(inventory(get_backend("triton"), SHAPES["default"], 0))
    report = {name: facts[name] for name in ("device", "interpreted", "versions")}
    report |= {"toy": toy, "failed": [], "tests": {}, "figures": {}, "sweep": {}}

    def record(section: str, name: str, result: Any, *, failed: bool) -> None:
        report[section][name] = result
        if failed:
            report["failed"].append(name)
        out.write_text(json.dumps(report, indent=2))
        if failed or section != "tests":
            print(f"{name}: {result}", flush=True)

    log = out.with_suffix(".log")
    if only_sweep:
        for name, figures in take_figures(sweep, WORK, deadline, toy=toy):
            record("sweep", name, figures, failed="error" in figures)
    else:
        for name, outcome in run_tests(log, toy=toy):
            record("tests", name, outcome, failed=outcome not in ("passed", "skipped"))
        for name, figures in take_figures(measure, FIGURES, deadline, toy=toy):
            record("figures", name, figures, failed="error" in figures)
    print(f"Wrote {out}." if only_sweep else f"Wrote {out} and {log}.")
    sys.exit(f"{len(report['failed'])} failed." if report["failed"] else 0)


if __name__ == "__main__":
    main()
