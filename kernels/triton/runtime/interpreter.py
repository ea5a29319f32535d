"""Running the kernels in Triton's interpreter, on a machine with no GPU."""

import functools
import warnings
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from latentserve.kernels.triton.runtime.launch import Graph, Launcher

_interpreted = functools.cache(InterpretedFunction)
_set_up_and_call = InterpretedFunction.__call__


class InterpretingLauncher(Launcher):
    """Runs each kernel's Python source on the host, one program at a time."""

    captured: list[tuple[Any, ...]] | None = None  # the launches so far, while capturing

    def capture(self, run: Callable[[], Any]) -> Graph:
        """Stand in for a CUDA graph: a replay on a later batch has the same grids, scalars and addresses."""
        launches = self.captured = []

        def replay() -> None:
            for launch in launches:
                self.start(*launch)

        try:
            return Graph(replay, run(), launches)
        finally:
            self.captured = None

    def start(self, function: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
        if self.captured is not None:
            self.captured.append((function, grid, arguments))
            return
        modules_set_up = set()

        def call(helper: Any, *args: Any, **kwargs: Any) -> Any:
            """Call a helper, and patch `triton.language` only once for each module. Doing so at each call is slow."""
            if helper.fn.__module__ in modules_set_up:
                return _interpreted(helper.fn).rewrite()(*args, **kwargs)
            modules_set_up.add(helper.fn.__module__)
            return _set_up_and_call(_interpreted(helper.fn), *args, **kwargs)

        with (
            patch.object(InterpretedFunction, "__call__", call),
            # If torch or transformers imported Triton first, `tl.sum` and its like were declared for the compiler.
            patch.object(JITFunction, "__call__", call),
            # NumPy warns of the infinities in masked lanes, which a GPU computes and drops in silence.
            warnings.catch_warnings(action="ignore", category=RuntimeWarning),
        ):
            function[grid](**arguments)
