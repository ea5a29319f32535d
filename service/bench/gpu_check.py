"""`make gpu-check`: the Triton tests and the GPU's figures, on an offline host, written as JSON."""

import json
import subprocess
import sys
import traceback
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from latentserve.kernels.backend import get_backend
from latentserve.service.bench.gpu_figures import REAL, TOY, measurements
from latentserve.service.diagnostics.inventory import inventory
from latentserve.service.diagnostics.settings import SHAPES

# Compiling is most of the tests' time, so each file has a process of its own.
KERNEL_TESTS = (
    "attention",
    "blocks",
    "dense",
    "experts",
    "grouped_attention",
    "masks",
    "recording",
    "rope",
    "sampling",
    "triton",
)
TEST_FILES = (*(f"kernels/test_{name}" for name in KERNEL_TESTS), "model/test_decoder")
TEST_FILES += ("service/test_step", "service/test_encoders", "service/test_stages")  # the last needs two cards
TEST_SECONDS = 270
NONE_CHOSEN = 5  # pytest's exit status


def run_tests(files: tuple[str, ...]) -> dict[str, Any]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-k", "triton"]
    limit = ["timeout", "--signal", "INT", "--kill-after", "10", str(TEST_SECONDS)]
    with ExitStack() as stack:
        runs = {
            name: stack.enter_context(subprocess.Popen([*limit, *command, f"tests/{name}.py"], stdout=subprocess.PIPE))
            for name in files
        }
        printed = {name: run.communicate()[0].decode(errors="replace") for name, run in runs.items()}
    return {
        name: {"passed": run.returncode in (0, NONE_CHOSEN), "output": printed[name][-8000:]}
        for name, run in runs.items()
    }


def main(
    out: Path = Path("gpu-check.json"),
    toy: Annotated[bool, typer.Option(help="Tiny sizes and one test file, to try this command with no GPU.")] = False,
) -> None:
    if not toy and not torch.cuda.is_available():
        sys.exit("There is no GPU. To try the command itself in the interpreter, run: make gpu-check ARGS=--toy")
    backend = get_backend("triton")
    facts = asdict(inventory(backend, SHAPES["default"], 0))
    report = {name: facts[name] for name in ("device", "interpreted", "versions")}
    report["toy"], report["figures"] = toy, {}
    report["tests"] = run_tests(("kernels/test_masks",) if toy else TEST_FILES)
    failed = [name for name, result in report["tests"].items() if not result["passed"]]
    for name, measure in measurements(backend, TOY if toy else REAL).items():
        try:
            report["figures"][name] = measure()
        except Exception:  # time on a GPU is short, so the other figures are still taken
            report["figures"][name] = {"error": traceback.format_exc()}
            failed.append(name)
        print(name, report["figures"][name], flush=True)
        out.write_text(json.dumps(report, indent=2))
    print(f"Wrote {out}.")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    typer.run(main)
