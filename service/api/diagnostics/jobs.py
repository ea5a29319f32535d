"""Where diagnostics run: in pieces between the engine's steps, or in a child process."""

import asyncio
import json
import os
import signal
import sys
from collections.abc import Coroutine, Iterator
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from subprocess import DEVNULL, PIPE
from typing import Any, TypeVar

from latentserve.service.api.http.errors import ApiError
from latentserve.service.engine.engines import EngineThread

CHILD_TIMEOUT = 300  # seconds

Item = TypeVar("Item")


class Gate:
    """Lets a few jobs in at a time, and refuses the rest."""

    def __init__(self, capacity: int) -> None:
        self.room = capacity

    async def run(self, job: Coroutine[Any, Any, Item]) -> Item:
        if not self.room:
            job.close()
            raise ApiError(
                429, "Another diagnostic is running. Try again when it has finished.", code="diagnostic_busy"
            )
        self.room -= 1
        try:
            return await job
        finally:
            self.room += 1


async def between_steps(worker: EngineThread, pieces: Iterator[Item | None]) -> Item:
    """Run a job that yields None wherever the engine may take a step, and at last its result."""
    while (result := await asyncio.wrap_future(worker.call(partial(next, pieces)))) is None:
        pass
    return result


async def in_triton_child(module: str, *arguments: object) -> Any:
    """Run one of our modules at low priority, and read the JSON that it prints."""
    if not find_spec("triton"):
        raise ApiError(400, "This needs the triton package, which is not installed. Run: pip install triton")
    environment = {name: value for name, value in os.environ.items() if name not in _our_flags()}
    command = sys.executable, "-m", module, *map(str, arguments)
    child = await asyncio.create_subprocess_exec(
        *command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, env=environment, start_new_session=True
    )
    try:
        os.setpriority(os.PRIO_PROCESS, child.pid, 19)
        output, errors = await asyncio.wait_for(child.communicate(), CHILD_TIMEOUT)
    except TimeoutError as error:
        message = f"It did not finish in {CHILD_TIMEOUT} s. Ask for fewer kernels or a smaller shape."
        raise ApiError(400, message, code="diagnostic_timeout") from error
    finally:
        if child.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # the assembler too
    if not output:
        last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise ApiError(400, f"Triton could not do that (exit status {child.returncode}): {last_line}")
    return json.loads(output)


def _our_flags() -> set[str]:
    """The server's settings, which a child would take for its own."""
    return {name for name in os.environ if name.startswith("LATENTSERVE_")} - {"LATENTSERVE_CACHE_DIR"}
