"""A Triton driver whose launches run in the emulator, and the `torch.cuda` functions that go with it.

Everything above the driver is the real thing: Triton's argument handling and compiler, and the product's own launcher.
"""

import sys
import threading
import weakref
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from tests.emulator import DEVICE_NAME, graphs, ptx
from tests.emulator.device import Device
from tests.emulator.grid import run_grid

SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 90: 227 << 10}
MULTIPROCESSORS = 132
MEMORY_BYTES = 2 << 30
MAX_BLOCK_THREADS = 1024
MAX_GRID = 2**31 - 1, 65_535, 65_535
SCRATCH_POINTERS = 0, 0  # Triton adds two parameters to each kernel, for features that we do not use


class Driver:
    def __init__(self, arch, device):
        self.arch = arch
        self.device = device
        self.utils = self

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": SHARED_BYTES[self.arch]}

    def load_binary(self, name, binary, shared_bytes, device):
        """Returns a module, a function, its registers and spills, and the most threads in a block."""
        kernel = ptx.parse(binary.decode(), shared_bytes)
        return kernel, kernel, 0, 0, MAX_BLOCK_THREADS

    def unload_module(self, module):
        """Dropping the last reference to a kernel is what unloads it."""

    def launcher_cls(self, source, metadata):
        return partial(self._launch, source.signature)

    def _launch(self, signature, x, y, z, stream, kernel, metadata, launch_metadata, enter_hook, exit_hook, *args):
        grid = x, y, z
        if any(size > limit for size, limit in zip(grid, MAX_GRID, strict=True)):
            raise RuntimeError(f"{kernel.name} has a grid of {grid}, and the limit is {MAX_GRID}.")
        passed = {
            name: value for (name, kind), value in zip(signature.items(), args, strict=True) if kind != "constexpr"
        }
        tensors = {name: value for name, value in passed.items() if isinstance(value, Tensor)}
        for name, tensor in tensors.items():
            if tensor.numel() and not self.device.holds(tensor):
                raise ValueError(f"{kernel.name} was given a tensor on the host as {name}.")
            passed[name] = tensor.data_ptr()
        arguments = *passed.values(), *SCRATCH_POINTERS
        if self.device.capturing:
            launch = partial(self._run, weakref.proxy(kernel), grid, arguments)
            self.device.capturing.record(launch, [kernel, *(tensor.untyped_storage() for tensor in tensors.values())])
        else:
            self._run(kernel, grid, arguments)

    def _run(self, kernel, grid, arguments):
        run_grid(kernel, grid, arguments, self.device.sizes())


class Stream:
    """Launches run one after another, whatever their stream."""

    def __init__(self, device=None):
        self.device = device


class HostGenerator(torch.Generator):
    """The device's random numbers are drawn on the host, where its tensors are."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)


def install(arch):
    """Give this process an emulated GPU, for good."""
    if "latentserve.kernels.triton" in sys.modules or triton.knobs.runtime.interpret:
        raise RuntimeError("Install the emulator before the kernels are imported, and without TRITON_INTERPRET.")
    device = Device()
    triton.runtime.driver.set_active(Driver(arch, device))
    # The "binary" is the PTX itself, so these kernels must never share a cache with real ones.
    CUDABackend.make_cubin = lambda backend, source, *_: source.encode()
    triton.knobs.cache.dir = str(Path(__file__).parents[2] / "build" / "triton-emulated")

    name = f"{DEVICE_NAME} (sm_{arch})"
    properties = SimpleNamespace(
        name=name, major=arch // 10, minor=arch % 10, total_memory=MEMORY_BYTES, multi_processor_count=MULTIPROCESSORS
    )
    cuda_functions = {
        "is_available": lambda: True,
        "init": lambda: None,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "device": nullcontext,
        "get_device_name": lambda _=None: name,
        "get_device_properties": lambda _=None: properties,
        "mem_get_info": lambda _=None: (MEMORY_BYTES, MEMORY_BYTES),
        "memory_reserved": lambda _=None: 0,
        "memory_allocated": lambda _=None: 0,
        "synchronize": lambda _=None: device.require_no_capture("A synchronisation"),
        "is_current_stream_capturing": lambda: device.capturing is not None,
        "Stream": Stream,
        "CUDAGraph": graphs.CUDAGraph,
        "graph_pool_handle": graphs.Pool,
        "graph": partial(graphs.capture, device),
    }
    vars(torch.cuda).update(cuda_functions)
    torch.Generator = HostGenerator

    run_thread = threading.Thread.run

    def run_thread_with_device(thread):
        with device:  # a torch function mode belongs to one thread
            run_thread(thread)

    threading.Thread.run = run_thread_with_device
    device.__enter__()
