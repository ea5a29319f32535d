"""Settings of the whole process. Only the commands change them: the library may be a guest in a trainer."""

import ctypes
import gc
import platform
import signal
from dataclasses import asdict

import torch

from latentserve.kernels.contract import Backend
from latentserve.kernels.progress import PROGRESS
from latentserve.service.engine import machine
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.options import EngineOptions


def share_cores(backend: Backend) -> None:
    """torch's idle threads spin, and would take cores from a backend that has threads of its own."""
    torch.set_num_threads(1 if backend.name in ("cpu", "triton") else backend.threads)


def raise_on_interrupt() -> None:
    """Ctrl-C ends the program at once, unless a command calls this because it has something to do first."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def load_engine(options: EngineOptions) -> Engine:
    torch.set_num_threads(options.threads or machine.usable_cores())  # for packing the weights
    with PROGRESS:
        engine = Engine.load(**asdict(options))
    share_cores(engine.decoder.backend)
    return engine


def give_back_memory() -> None:
    """glibc keeps what loading freed, which may be hundreds of megabytes."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
