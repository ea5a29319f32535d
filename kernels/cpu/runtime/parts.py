"""Compiling the functions that kernels are made of.

Numba would optimise each one and make machine code of it, and then do both again within every function that calls it.
These are never called from Python, so they stay as LLVM's IR until a kernel takes them in.
"""

from types import SimpleNamespace

from numba.core import codegen, compiler

from latentserve.kernels.cpu.simd.pointer import Numba


class _Unfinished(codegen.JITCodeLibrary):
    codegen = SimpleNamespace(set_env=lambda *_: None)  # there is no machine code to tell of its Python environment

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class PartCompiler(compiler.Compiler):
    def compile_extra(self, function: Numba) -> Numba:
        self.state.library = _Unfinished(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)
