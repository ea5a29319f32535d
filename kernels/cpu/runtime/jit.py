"""Compiling a Python function into a kernel that the thread pool can launch.

A kernel is `function(a, task, scratch)`. It does one of a launch's tasks, as a Triton program does one cell of a grid.
`a` is its struct of arguments (`arguments.py`), and `scratch` is the address of its thread's own memory, whose first
fp32 value is -1 when the thread starts on a launch. Helper functions are marked `@inline` or `@routine`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeAlias, TypeVar

import numba
from numba import types
from numba.core import codegen, compiler
from numba.core.ccallback import CFunc

from latentserve.kernels.cpu.runtime.arguments import Layout, StructType, Words
from latentserve.kernels.cpu.runtime.kernel_cache import KernelFile
from latentserve.kernels.cpu.simd.pointer import Numba

Arguments = TypeVar("Arguments")
Helper = TypeVar("Helper", bound=Callable[..., Any])
Kernel: TypeAlias = Callable[[Arguments, int, int], None]


class _IROnlyLibrary(codegen.JITCodeLibrary):
    codegen = SimpleNamespace(set_env=lambda *_: None)  # there is no machine code to tell of its Python environment

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class HelperCompiler(compiler.Compiler):
    """Leaves a helper function as LLVM IR until a kernel links it in, as helpers are never called from Python.

    Numba would optimise each one and make machine code of it, and then do both again within every caller.
    """

    def compile_extra(self, function: Numba) -> Numba:
        self.state.library = _IROnlyLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


KERNEL_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True}
HELPER_OPTIONS = KERNEL_OPTIONS | {"no_cfunc_wrapper": True, "pipeline_class": HelperCompiler}


def inline(function: Helper) -> Helper:
    """Mark a helper that is inlined into every caller."""
    return numba.njit(forceinline=True, **HELPER_OPTIONS)(function)


def routine(function: Helper) -> Helper:
    """Mark a helper that is too long to inline into each of its callers."""
    return numba.njit(**HELPER_OPTIONS)(function)


def c_function(function: Callable[..., None], parameters: tuple[Numba, ...], name: str) -> Numba:
    """Compile a function that C can call, or load it from the file of this name in the cache folder."""
    compiled: Numba = CFunc(function, (parameters, types.void), {}, KERNEL_OPTIONS.copy())
    compiled._cache = KernelFile(name)
    with compiled._cache.building():
        compiled.compile()
    return compiled


@functools.cache
def build(kernel: Kernel[Any], layout: Layout) -> Numba:
    """Compile a kernel for one layout of its arguments."""
    arguments = StructType(layout)
    return c_function(kernel, (arguments, types.int64, types.int64), f"{kernel.__name__}_{arguments.name}")


@dataclass(frozen=True)
class Launch:
    """A compiled kernel with its arguments, ready to run or to record."""

    function: int  # the address of the compiled kernel
    tasks: int
    scratch: int  # fp32 values that each thread needs
    words: Words

    @classmethod
    def of(cls, kernel: Kernel[Arguments], tasks: int, arguments: Arguments, scratch: int) -> "Launch":
        words = Words()
        layout = words.add(arguments)
        return cls(build(kernel, layout).address, tasks, scratch, words)
