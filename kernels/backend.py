"""The choice of a backend. `contract.py` says what one is."""

import importlib
import os
import sys

import torch

from latentserve.kernels.ops import DTYPES as DTYPES
from latentserve.kernels.ops import Ops

BACKENDS = {"reference": "ReferenceBackend", "cpu": "CpuBackend", "triton": "TritonBackend"}


class Backend(Ops):
    pass


def get_backend(
    name: str = "auto",
    dtype: str = "auto",
    *,
    threads: int | None = None,
    quantization: str | None = None,
    clamp: bool = True,
) -> Backend:
    """Make a backend. `auto` is Triton with a GPU, else `cpu`. Triton with no GPU runs in its interpreter.

    `module:Class` names a backend of your own.
    """
    return (_own if ":" in name else _built_in)(name)(dtype, threads=threads, quantization=quantization, clamp=clamp)


def _built_in(name: str) -> type[Backend]:
    if name == "auto":
        name = "triton" if torch.cuda.is_available() else "cpu"
    if name not in BACKENDS:
        raise ValueError(f"Unknown backend {name!r}. Choose auto, {', '.join(BACKENDS)}, or your own as module:Class.")
    try:
        module = importlib.import_module(f"latentserve.kernels.{name}.backend")
    except ModuleNotFoundError as error:
        raise ValueError(f"The {name} backend needs the {error.name} package. Install it with pip.") from error
    return getattr(module, BACKENDS[name])


def _own(name: str) -> type[Backend]:
    module, _, attribute = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        own = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"Cannot load the backend {name}: {error}. Write it as module:Class.") from error
    if not (isinstance(own, type) and issubclass(own, Backend)):
        raise ValueError(f"{name} is not a subclass of Backend. Subclass ReferenceBackend.")
    if own.__abstractmethods__:
        lacking = ", ".join(sorted(own.__abstractmethods__))
        raise ValueError(f"The backend {name} lacks {lacking}. Subclass ReferenceBackend, which has every kernel.")
    return own
