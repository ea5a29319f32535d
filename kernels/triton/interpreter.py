"""Running the kernels in Triton's interpreter, on a machine with no GPU."""

import functools
import warnings
from typing import Any

from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from latentserve.kernels.triton.launch import Launcher


class InterpretingLauncher(Launcher):
    def start(self, function: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> None:
        # If torch or transformers imported Triton first, `tl.sum` and its like were declared for the compiler.
        compiled_call, JITFunction.__call__ = JITFunction.__call__, _interpret
        try:
            # NumPy warns of the infinities in masked lanes, which a GPU computes and drops in silence.
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                super().start(function, grid, args, options)
        finally:
            JITFunction.__call__ = compiled_call


_interpreted = functools.cache(InterpretedFunction)


def _interpret(function: Any, *args: Any, **kwargs: Any) -> Any:
    return _interpreted(function.fn)(*args, **kwargs)
