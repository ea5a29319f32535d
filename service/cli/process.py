"""Settings of the whole process. Only the commands change them, as the library may be running inside a trainer."""

import signal

import torch

from latentserve.kernels.progress import PROGRESS
from latentserve.service.engine import machine
from latentserve.service.engine.engines import Engines
from latentserve.service.engine.options import EngineOptions


def raise_on_interrupt() -> None:
    """Make Ctrl-C raise `KeyboardInterrupt`, for a command that must handle it. Otherwise it exits at once."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def load_engines(options: EngineOptions) -> Engines:
    """Load the models with progress bars, and set torch's threads and the process's cores to suit them."""
    num_threads = torch.get_num_threads()
    torch.set_num_threads(options.threads or machine.usable_cores())  # for packing the weights
    try:
        with PROGRESS:
            engines = Engines.load(options)
    finally:
        torch.set_num_threads(num_threads)
    machine.limit_torch_threads(engines.backend)
    if options.local_stages > 1:
        machine.pin_to_cores(0, options.local_stages)
    return engines
