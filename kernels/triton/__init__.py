"""The GPU path. Triton reads these settings as it is imported, so they are made before any kernel file loads."""

import os

import torch

from latentserve.kernels.cache_folder import cache_folder

os.environ.setdefault("TRITON_CACHE_DIR", str(cache_folder() / "triton"))
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
