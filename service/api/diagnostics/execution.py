"""Where diagnostics run: a little at a time between the engine's steps, or in a child process."""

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
LOWEST_PRIORITY = 19

Result = TypeVar("Result")


class ConcurrencyLimit:
    """Lets a few diagnostics run at a time, and refuses the rest."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.num_running = 0

    async def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        if self.num_running == self.limit:
            work.close()
            message = "Another diagnostic is running. Try again when it has finished."
            raise ApiError(429, message, code="diagnostic_busy")
        self.num_running += 1
        try:
            return await work
        finally:
            self.num_running -= 1


async def run_between_steps(engine_thread: EngineThread, work: Iterator[Result | None]) -> Result:
    """Run a generator on the engine's thread. It yields None wherever the engine may step, and then its result."""
    while True:
        result = await asyncio.wrap_future(engine_thread.call(partial(next, work)))
        if result is not None:
            return result


async def run_triton_child(module: str, *arguments: object) -> Any:
    """Run one of our modules that uses Triton in a child process, at low priority. Returns the JSON that it prints."""
    if not find_spec("triton"):
        raise ApiError(400, "This needs the triton package, which is not installed. Run: pip install triton")
    command = [sys.executable, "-m", module, *map(str, arguments)]
    child = await asyncio.create_subprocess_exec(
        *command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, env=_child_environment(), start_new_session=True
    )
    try:
        os.setpriority(os.PRIO_PROCESS, child.pid, LOWEST_PRIORITY)
        output, errors = await asyncio.wait_for(child.communicate(), CHILD_TIMEOUT)
    except TimeoutError as error:
        message = f"It did not finish in {CHILD_TIMEOUT} s. Ask for fewer kernels or a smaller shape."
        raise ApiError(400, message, code="diagnostic_timeout") from error
    finally:
        if child.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # its whole group, which may include the assembler
    if not output:
        last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise ApiError(400, f"Triton could not do that (exit status {child.returncode}): {last_line}")
    return json.loads(output)


def _child_environment() -> dict[str, str]:
    """Return the environment without the server's flags, which a child would take for its own."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("LATENTSERVE_") or name == "LATENTSERVE_CACHE_DIR"
    }
