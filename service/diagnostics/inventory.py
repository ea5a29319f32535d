"""What is running: the device, the versions, and each kernel's launch settings and calls."""

import platform
from dataclasses import dataclass
from importlib.metadata import distributions
from typing import Any

import torch

from latentserve.kernels.backend import Backend
from latentserve.kernels.operands import Shape
from latentserve.kernels.ops import KERNELS

PACKAGES = ("latentserve", "torch", "triton", "numba")


@dataclass(frozen=True)
class RunInfo:
    """Where a diagnostic ran, and at what attention shape. Most reports begin with these fields."""

    backend: str
    device: str
    interpreted: bool  # whether the kernels ran in Triton's interpreter
    dtype: str
    quantization: str | None
    threads: int
    shape: list[int]  # the fields of `Shape` but the last: H, R, D, E and V
    groups: int


@dataclass(frozen=True)
class KernelInfo:
    name: str
    backend: str
    launch: dict[str, int | bool]
    calls: int


@dataclass(frozen=True)
class Inventory(RunInfo):
    layers: int
    versions: dict[str, str]
    kernels: list[KernelInfo]


def device_name(backend: Backend) -> str:
    if backend.device.type == "cuda":
        return torch.cuda.get_device_name(backend.device)
    return f"cpu ({torch.cpu.get_capabilities().get('cpu_name', platform.machine())})"


def run_info(backend: Backend, shape: Shape) -> dict[str, Any]:
    """Return the fields of `RunInfo`, with which to make a report that extends it."""
    *sizes, groups = shape
    info = RunInfo(
        backend=backend.name,
        device=device_name(backend),
        interpreted=backend.interpreted,
        dtype=str(backend.dtype).removeprefix("torch."),
        quantization=backend.quantization,
        threads=backend.threads,
        shape=sizes,
        groups=groups,
    )
    return vars(info)


def inventory(backend: Backend, shape: Shape, layers: int) -> Inventory:
    versions = {name: installed.version for name in PACKAGES for installed in distributions(name=name)}
    versions["python"] = platform.python_version()
    calls = backend.calls.copy()
    calls["attend_grouped"] = max(0, calls["attend_grouped"] - calls["attend"])  # `attend` calls `attend_grouped`
    kernels = []
    for name in KERNELS:
        launch = backend.launch_settings(name, shape.heads // shape.groups, shape.rank, shape.rope_width)
        kernels.append(KernelInfo(name, backend.name, launch, calls[name]))
    return Inventory(**run_info(backend, shape), layers=layers, versions=versions, kernels=kernels)
