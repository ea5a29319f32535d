"""Offline compilation: the Triton backend for a GPU that is not there. Launches are compiled, and nothing runs.

The launches come from the backend's own methods and go through Triton's own argument handling, so what is compiled
here is what a real card would be given. The process must have imported Triton with its interpreter off.
"""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from latentserve.kernels.cases.case import Lengths
from latentserve.kernels.cases.catalogue import COMPILED, compile_call
from latentserve.kernels.triton.backend import TritonBackend
from latentserve.kernels.triton.runtime.launch import Launcher
from latentserve.kernels.triton.runtime.policy import Card, Phase
from latentserve.kernels.triton.runtime.sass import inner_loops

# Each sequence's q_len and kv_len, in a step of each phase
STEPS: dict[Phase, Lengths] = {"decode": [(1, 4096)] * 8, "batch": [(1, 4096)] * 64, "prompt": [(4096, 4096)]}

# Matches Triton IR that gives one tile two or more shared-memory buffers, which is the sign of software pipelining.
# An asynchronous copy alone is no such sign, as with a single buffer it overlaps with nothing.
RING_OF_TILES = re.compile(r"local_alloc : \(\) -> !ttg\.memdesc<[2-9]x\d+x\d+x")


@dataclass(frozen=True)
class AbsentDriver:
    """A stand-in for the CUDA driver, which answers the three questions that Triton asks before it compiles."""

    arch: int

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> int:
        return self.arch  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device: int) -> int:
        return 0


@dataclass(eq=False)
class CompilingLauncher(Launcher):
    """Compiles each kernel that it is asked to start, and collects the results."""

    compiled: list[Any] = field(default_factory=list)
    phase: Phase | None = None  # if set, an op that has a build for it takes that one, whatever its size

    def run_build(self, run: Callable[[Launcher, Any], None], chosen: Any, builds: Sequence[Any]) -> None:
        if self.phase is None:
            super().run_build(run, chosen, builds)
        else:
            run(self, self.phase if self.phase in builds else chosen)

    def compile(self, function: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> Any:
        triton.runtime.driver.set_active(AbsentDriver(self.card.arch))
        compiled = function.warmup(grid=grid, **arguments)
        self.kernels.add(compiled)
        return compiled

    def start(self, function: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
        self.compiled.append(self.compile(function, grid, arguments))


class OfflineBackend(TritonBackend):
    """A Triton backend whose ops only compile their kernels, for the given card."""

    device = torch.device("meta")  # tensors with a shape and no memory
    launch: CompilingLauncher

    def __init__(self, card: Card, dtype: str) -> None:
        self.card = card
        super().__init__(dtype)

    def connect(self) -> CompilingLauncher:
        return CompilingLauncher(self.card, self.dtype, self.device)

    def compile(self, call: Callable[[], object]) -> list[Any]:
        """Make a call of one of this backend's ops, and return the compiled kernels that it launches, in order."""
        self.launch.compiled.clear()
        call()
        return list(self.launch.compiled)


def dump(compiled: Any, *flags: str) -> str:
    """Run `cuobjdump` on a compiled kernel's binary. Triton ships it, beside the disassembler that it calls."""
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        environment = os.environ | {"NVDISASM_PATH": str(tool.parent)}
        return subprocess.check_output([tool, *flags, cubin.name], text=True, env=environment)


def resources(compiled: Any, card: Card) -> dict[str, Any]:
    """Read what a compiled kernel uses of the card, from its binary, its PTX and its IR."""
    usage = dict(re.findall(r"(REG|STACK):(\d+)", dump(compiled, "--dump-resource-usage")))
    tensor_cores = bool(re.search(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", compiled.asm["ptx"]))
    loops = inner_loops(dump(compiled, "--dump-sass"), compiled.metadata.num_warps) if tensor_cores else []
    return {
        "shared_memory": compiled.metadata.shared,
        "shared_memory_limit": card.shared_memory,
        "registers": int(usage["REG"]),
        "spills": int(usage["STACK"]),  # bytes for each thread
        "tensor_cores": tensor_cores,
        "pipelined": bool(RING_OF_TILES.search(compiled.asm["ttgir"])) and "cp.async" in compiled.asm["ptx"],
        "loops": [asdict(loop) for loop in loops],
    }


def report(card: Card, shape: Sequence[int], dtype: str, cases: Iterable[str] = COMPILED) -> list[dict[str, Any]]:
    """Compile example calls at this shape, (H, R, D, E, V, G), and list the `resources` of each kernel.

    The letters are those of `ops.py`. An entry is labelled with the name of its example call in `cases/`. If that call
    launches several kernels, those with another name are labelled `case/kernel`. Each call is made for each of the
    `STEPS`, and an entry's `steps` are those that run its build.
    """
    backend = OfflineBackend(card, dtype)
    entries: dict[tuple[str, str], dict[str, Any]] = {}
    for name, step in product(cases, STEPS):
        backend.launch.phase = step
        launches = dict.fromkeys(backend.compile(compile_call(backend, name, shape, STEPS[step])))
        labels = set()
        for compiled in launches:
            part = compiled.name.removesuffix("_kernel")
            label = name if name.startswith(part) or len(launches) == 1 else f"{name}/{part}"
            label = f"{label}, second" if label in labels else label
            labels.add(label)
            if (name, compiled.hash) not in entries:
                entries[name, compiled.hash] = {"kernel": label, "steps": [], **resources(compiled, card)}
            entries[name, compiled.hash]["steps"].append(step)
    return list(entries.values())
