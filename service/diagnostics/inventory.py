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
class Setting:
    """Where a diagnostic ran."""

    backend: str
    device: str
    interpreted: bool
    dtype: str
    quantization: str | None
    threads: int
    shape: list[int]  # H, R, D, E and V
    groups: int


@dataclass(frozen=True)
class KernelFacts:
    name: str
    backend: str
    launch: dict[str, int | bool]
    calls: int


@dataclass(frozen=True)
class Inventory(Setting):
    layers: int
    versions: dict[str, str]
    kernels: list[KernelFacts]


def device_name(backend: Backend) -> str:
    if backend.device.type == "cuda":
        return torch.cuda.get_device_name(backend.device)
    return f"cpu ({torch.cpu.get_capabilities().get('cpu_name', platform.machine())})"


def setting(backend: Backend, shape: Shape) -> dict[str, Any]:
    """The fields of `Setting`."""
    dtype = str(backend.dtype).removeprefix("torch.")
    *sizes, groups = shape
    return vars(
        Setting(
            backend.name,
            device_name(backend),
            backend.interpreted,
            dtype,
            backend.quantization,
            backend.threads,
            sizes,
            groups,
        )
    )


def inventory(backend: Backend, shape: Shape, layers: int) -> Inventory:
    versions = {name: found.version for name in PACKAGES for found in distributions(name=name)}
    widths = shape.heads // shape.groups, shape.rank, shape.rope_width
    calls = backend.calls.copy()
    calls["attend_grouped"] = max(0, calls["attend_grouped"] - calls["attend"])  # attend runs by calling it
    kernels = [KernelFacts(name, backend.name, backend.launch_settings(name, *widths), calls[name]) for name in KERNELS]
    versions["python"] = platform.python_version()
    return Inventory(**setting(backend, shape), layers=layers, versions=versions, kernels=kernels)
