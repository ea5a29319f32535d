"""`make gpu-check`, on a host that has only a deep learning image's packages."""

import json
import os
import subprocess
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

HOST_PACKAGES = (
    *("torch", "triton", "transformers", "numba", "numpy", "safetensors", "tokenizers", "huggingface_hub", "jinja2"),
    *("regex", "tiktoken", "filelock", "psutil", "rich", "typer", "httpx", "peft", "pytest", "pytest-xdist"),
    *("hypothesis", "pillow"),
)
ABSENT = ("gguf", "llguidance", "pydantic", "fastapi")  # even where a newer release of one of those asks for them


def with_dependencies(names):
    found = {}
    wanted = list(names)
    while wanted:
        package = distribution(wanted.pop())
        if package.name not in found and package.name not in ABSENT:
            found[package.name] = package
            requirements = map(Requirement, package.requires or ())
            wanted += [need.name for need in requirements if not need.marker or need.marker.evaluate({"extra": ""})]
    return found.values()


def bare_environment(folder):
    """Make a virtual environment with links to the host's packages alone, and return its `bin` folder."""
    venv.create(folder, symlinks=True)
    site_packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for package in with_dependencies(HOST_PACKAGES):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site_packages / name).exists():
                (site_packages / name).symlink_to(package.locate_file(name))
    return folder / "bin"


def test_gpu_check_at_toy_sizes_needs_only_the_hosts_packages(tmp_path):
    programs = bare_environment(tmp_path / "host")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    for name in (*ABSENT, "latentserve"):
        assert subprocess.run([programs / "python", "-I", "-c", f"import {name}"], capture_output=True).returncode

    command = ["make", "gpu-check", f"BIN={programs}", f"ARGS=--toy --out {tmp_path}/report.json"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment)
    assert done.returncode == 0, (tmp_path / "report.log").read_text()
    report = json.loads((tmp_path / "report.json").read_text())
    assert len(report["tests"]) > 5 and set(report["tests"].values()) == {"passed"}
    assert len(report["figures"]) == 20
    assert all(value > 0 for figures in report["figures"].values() for value in figures.values())
