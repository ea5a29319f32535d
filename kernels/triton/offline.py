"""The Triton backend on a card that is not there: each launch is compiled, and nothing runs.

The launches come from the backend's own methods and go through Triton's own argument handling, so what is compiled
here is what a real card would be given. The process must have imported Triton with its interpreter off.
"""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from latentserve.kernels.triton.backend import TritonBackend
from latentserve.kernels.triton.launch import Launcher
from latentserve.kernels.triton.policy import Card
from latentserve.kernels.triton.rehearsal import rehearsal


@dataclass(frozen=True)
class AbsentDriver:
    """The three questions that Triton asks a driver before it compiles."""

    arch: int

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> int:
        return self.arch  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device: int) -> int:
        return 0


@dataclass(frozen=True)
class CompilingLauncher(Launcher):
    compiled: list[Any] = field(default_factory=list)

    def start(self, function: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> None:
        triton.runtime.driver.set_active(AbsentDriver(self.card.arch))
        self.compiled.append(function.warmup(*args, grid=grid, **options))


class OfflineBackend(TritonBackend):
    device = torch.device("meta")  # tensors with a shape and no memory
    launch: CompilingLauncher

    def __init__(self, card: Card, dtype: str) -> None:
        self.card = card
        super().__init__(dtype)

    def connect(self) -> CompilingLauncher:
        return CompilingLauncher(self.card, self.dtype)


def resources(compiled: Any, card: Card) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = dict(re.findall(r"(REG|STACK):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "shared_memory": compiled.metadata.shared,
        "shared_memory_limit": card.shared_memory,
        "registers": int(usage["REG"]),
        "spills": int(usage["STACK"]),  # bytes for each thread
        "tensor_cores": bool(re.search(r"\b(mma\.sync|wgmma\.mma_async)", compiled.asm["ptx"])),
        "pipelined": "cp.async.cg" in compiled.asm["ptx"],  # 16-byte copies that run ahead of the loop
    }


def report(card: Card, shape: Sequence[int], dtype: str) -> list[dict[str, Any]]:
    """What each kernel would use. A call that launches several has an entry for each, named `call/launch`."""
    backend, entries = OfflineBackend(card, dtype), []
    for name, call in rehearsal(backend, shape).items():
        backend.launch.compiled.clear()
        call()
        for compiled in backend.launch.compiled:
            part = compiled.name.removesuffix("_kernel")
            label = name if compiled is backend.launch.compiled[0] else f"{name}/{part}"
            entries.append({"kernel": label, **resources(compiled, card)})
    return entries
