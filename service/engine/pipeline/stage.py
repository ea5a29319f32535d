"""The process of a pipeline stage other than the first, and starting such processes.

Each machine's first stage starts the machine's other stages, by running this module as a program.
"""

import gc
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict

import torch

from latentserve.kernels.backend import Backend
from latentserve.kernels.progress import progress_task
from latentserve.model.errors import ModelError
from latentserve.service.engine import machine
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.pipeline.executor import PipelineExecutor, create_executor
from latentserve.service.engine.pipeline.link import Link, StageLost
from latentserve.service.engine.pipeline.rendezvous import Rendezvous
from latentserve.service.engine.weights.loading import backend_for, load_model
from latentserve.service.engine.weights.registry import WeightRegistry
from latentserve.service.logs import LogSettings, configure_logging, log_settings

logger = logging.getLogger("latentserve")


@contextmanager
def join_pipeline(
    options: EngineOptions, backend: Backend, local_rank: int = 0, folder: str | None = None
) -> Iterator[Link]:
    """Connect to every other stage. A machine's first stage also starts the machine's others, and ends them.

    `folder` is where the stages of a single machine meet. The first stage makes it.
    """
    if backend.device.type == "cuda" and torch.cuda.device_count() < options.local_stages:
        raise ModelError(f"{options.local_stages} stages need a card each, and there are {torch.cuda.device_count()}.")
    rank = options.node_rank * options.local_stages + local_rank
    child_ranks = range(1, options.local_stages) if local_rank == 0 else ()
    with ExitStack() as while_linked:
        with ExitStack() as while_meeting, progress_task("Waiting for the other stages"):
            folder = folder or while_meeting.enter_context(tempfile.TemporaryDirectory(prefix="latentserve-"))
            rendezvous = Rendezvous(options, rank, folder)
            children = [while_linked.enter_context(_child(options, child_rank, folder)) for child_rank in child_ranks]
            link = rendezvous.connect(backend, children)
            link.ended.add_done_callback(lambda _: _kill(children))
            if rank == 0:
                while_linked.callback(link.close)
            link.gather(None)
        yield link


def run_stage(options: EngineOptions, local_rank: int = 0, folder: str | None = None) -> None:
    """Run a stage other than the first. The process exits when the link ends, whatever it is doing then."""
    if local_rank and torch.cuda.device_count() > local_rank:
        torch.cuda.set_device(local_rank)
    backend = backend_for(options)
    with join_pipeline(options, backend, local_rank, folder) as link:
        machine.pin_to_cores(local_rank, options.local_stages)
        torch.set_num_threads(backend.threads)
        model = load_model(options, backend, link)
        executor = create_executor(model.registry, model.memory)
        assert isinstance(executor, PipelineExecutor)
        link.ended.add_done_callback(_exit)
        machine.limit_torch_threads(backend)
        machine.trim_memory()
        gc.freeze()
        threading.Thread(target=_follow_loads, args=[model.registry, link], daemon=True).start()
        logger.info("Stage %d is ready: memory_gb=%.2f", link.rank, machine.used_memory(backend.device) / 1e9)
        with suppress(StageLost):
            executor.serve()
        _exit(link.ended)


@contextmanager
def _child(options: EngineOptions, local_rank: int, folder: str) -> Iterator[subprocess.Popen]:
    """Start a stage. It exits when its input closes, however this process ends, and Ctrl-C does not reach it."""
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, bufsize=0) as child:
        assert child.stdin
        arguments = [asdict(options), local_rank, folder, log_settings()]
        child.stdin.write(json.dumps(arguments, default=str).encode() + b"\n")
        try:
            yield child
        finally:
            _kill([child])


def _kill(children: list[subprocess.Popen]) -> None:
    for child in children:
        child.kill()
        child.wait()


def _follow_loads(registry: WeightRegistry, link: Link) -> None:
    """Load this stage's part of each checkpoint or LoRA adapter that the first stage loads."""
    while not link.ended.done():
        with suppress(Exception):  # the first stage has been told of the failure
            registry.follow_next_load()
        machine.trim_memory()


def _exit(ended: Future[str]) -> None:
    fault = ended.result()
    if fault:
        logger.error("%s", fault)
    os._exit(1 if fault else 0)


def _exit_with_parent() -> None:
    while os.read(0, 1):
        pass
    os._exit(1)


def _main() -> None:
    for signal_number in (signal.SIGTERM, signal.SIGHUP):  # every stage gets these, and the first handles shutdown
        signal.signal(signal_number, signal.SIG_IGN)
    options, local_rank, folder, settings = json.loads(sys.stdin.buffer.readline())
    configure_logging(LogSettings(*settings))
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        run_stage(EngineOptions(**options), local_rank, folder)
    except ValueError as error:
        logger.error("A stage has stopped. %s", error)
    except BaseException:
        logger.exception("A stage has stopped.")
    os._exit(1)


if __name__ == "__main__":
    _main()
